//! Paths that no shell has expanded, as in `cast f '~/m/{rank}'`.

#![cfg(target_os = "linux")]

use std::{fs, path::Path, process::Command};

use crate::{
    command::{self, Exit, Process, launch, program, railcast, run, tree::Tree},
    ranks,
};

/// A source at `home/src`, and an empty `cwd` to run in.
fn site() -> Tree {
    let dir = Tree::new();
    dir.file("home/src", 1000);
    dir.dir("cwd");
    dir
}

fn at_home(dir: &Tree, arguments: &str) -> Command {
    let mut command = railcast(&dir.join("cwd"), arguments);
    command.env("HOME", dir.join("home")).env("EMPTY", "").env_remove("UNSET");
    command
}

fn cast_to(dir: &Tree, dest: &str) -> Exit {
    run(at_home(dir, "cast ~/src").arg(dest).env("QUOTED", "~/q/{rank}"))
}

#[track_caller]
fn assert_has(dir: &Tree, copy: &str) {
    assert_eq!(dir.snapshot(copy), dir.snapshot("home/src"), "{copy}");
}

#[test]
fn each_rank_has_its_own_home() {
    let dir = site();
    // What an earlier release left behind changes nothing.
    dir.dir("cwd/~");
    let script = "[ $RAILCAST_RANK = 0 ] || HOME=$HOME-1; exec $RAILCAST cast '~/src' '~/m/{rank}'";
    run(launch(&dir.join("cwd"), "-n 2", script).env("HOME", dir.join("home"))).succeeded();
    assert_has(&dir, "home/m/0");
    assert_has(&dir, "home-1/m/1");
    assert_eq!(dir.snapshot("cwd").len(), 2);
}

#[test]
fn a_dest_means_what_it_would_to_a_shell() {
    for (dest, copy) in [
        ("~/", "home/src"),
        ("~/a/", "home/a/src"),
        ("$HOME/b{rank}", "home/b0"),
        ("${HOME}c/{rank}", "homec/0"),
        ("$QUOTED", "home/q/0"),
        ("./~", "cwd/~"),
        ("d/~/e~", "cwd/d/~/e~"),
        ("share$/", "cwd/share$/src"),
    ] {
        let dir = site();
        cast_to(&dir, dest).succeeded();
        assert_has(&dir, copy);
        assert!(copy.starts_with("cwd") || dir.snapshot("cwd").len() == 1, "{dest}");
    }
}

#[test]
fn a_mistake_makes_no_directory() {
    let dir = site();
    let before = dir.snapshot("");
    let braces = ["{Rank}", "{rnak}", "{ rank }", "{rank", "rank}", "{{rank}}", "{rank:02}", "{}"];
    let dollars = ["$UNSET", "${EMPTY}", "${rank}", "${UNSET:-x}", "$(hostname)", "`id`", "$$"];
    for (names, reason) in [(&braces[..], "only {rank}"), (&dollars[..], "unset or empty")] {
        for name in names {
            cast_to(&dir, &format!("out/{name}/copy")).exited(1, &[name, reason]);
        }
    }
    cast_to(&dir, "~no-such-user/m").exited(1, &["no user \"no-such-user\""]);
    run(at_home(&dir, "cast ../home/src ~/m").env("HOME", "home")).exited(1, &["not an absolute"]);
    run(&mut at_home(&dir, "fetch {Rank} --addr 127.0.0.1:1")).exited(1, &["only {rank}"]);
    let exit = run(&mut launch(&dir, "-n 2", "exec $RAILCAST cast 'src{rank}' out"));
    assert_eq!(exit.exited(1, &[]).stderr.matches("cannot expand \"src{rank}\"").count(), 2);
    assert_eq!(dir.snapshot(""), before);
}

#[test]
fn a_name_that_exists_is_taken_as_it_is() {
    let dir = site();
    for name in ["{{project}}", "Outer$Inner", "~backup"] {
        dir.dir(&format!("cwd/{name}"));
        cast_to(&dir, &format!("{name}/{{rank}}")).succeeded();
        run(&mut at_home(&dir, &format!("cast {name}/0 copy"))).succeeded();
        assert_has(&dir, "cwd/copy");
    }
}

/// These only read, since the homes are real ones.
#[test]
fn the_user_database_knows_other_homes_and_ours_without_the_variable() {
    let dir = site();
    let ask = |script| run(program("sh", &dir).args(["-c", script])).succeeded().stdout;
    let entry = ask("getent passwd $(id -u) || true");
    let [user, _, _, _, _, home, ..] = Vec::from_iter(entry.split(':'))[..] else {
        run(at_home(&dir, "cast ~/absent out").env_remove("HOME")).exited(1, &["HOME is not set"]);
        return;
    };
    let expected = format!("cannot read {:?}", Path::new(home).join("railcast-absent"));
    run(&mut at_home(&dir, &format!("cast ~{user}/railcast-absent out"))).exited(1, &[&expected]);
    run(at_home(&dir, "cast ~/railcast-absent out").env_remove("HOME")).exited(1, &[&expected]);
    run(at_home(&dir, "cast ~/railcast-absent out").env("HOME", "")).exited(1, &[&expected]);
}

#[test]
fn serve_and_fetch_expand_too() {
    let (dir, (_port, addr)) = (site(), ranks::reserve_port());
    let _server = Process::start(&mut at_home(&dir, &format!("serve ~/src --addr {addr}")));
    run(&mut at_home(&dir, &format!("fetch ~/m/{{rank}} --addr {addr}"))).succeeded();
    assert_has(&dir, "home/m/1");
}

#[test]
fn so_do_topo_launch_and_the_path_of_libfabric() {
    let dir = site();
    fs::copy("topology/tests/machines/two-packages.xml", dir.join("home/host.xml")).unwrap();
    run(&mut at_home(&dir, "topo --xml ~/host.xml")).succeeded();
    dir.link("home/railcast", command::RAILCAST);
    run(&mut at_home(&dir, "launch -n 1 -- ~/railcast --version")).succeeded();

    let library = dir.join("home/absent.so").display().to_string();
    let cast = "cast ~/src out --provider tcp";
    run(at_home(&dir, cast).args(["--libfabric", "~/absent.so"])).exited(2, &[&library]);
    run(at_home(&dir, cast).env("RAILCAST_LIBFABRIC", "$HOME/absent.so")).exited(2, &[&library]);
    run(at_home(&dir, cast).env("RAILCAST_LIBFABRIC", "$UNSET/a.so"))
        .exited(2, &["RAILCAST_LIBFABRIC: cannot expand"]);
    let report = run(&mut at_home(&dir, "doctor --libfabric ~/absent.so")).stdout;
    assert!(report.contains(&library) && !report.contains("~/absent.so"), "{report}");
}
