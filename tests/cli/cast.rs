//! `railcast cast` on all kinds of sources and destinations.

use std::{
    ffi::OsStr,
    fs,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
};

use serde_json::Value;

use crate::command::{self, Exit, launch, program, railcast, run, tree::Tree};

const MIB: usize = 1 << 20;

fn cast(dir: &Tree, ranks: u32, arguments: &str) -> Exit {
    let exit =
        run(&mut launch(dir, &format!("-n {ranks}"), &format!("exec $RAILCAST cast {arguments}")));
    assert!(dir.staging().is_empty(), "{:?} after {exit:?}", dir.staging());
    exit
}

/// A small directory at `src`, which like a model's snapshot is partly made of links.
fn model() -> Tree {
    let dir = Tree::new();
    dir.file("blobs/weights", 300_000);
    dir.link("src/weights", "../blobs/weights");
    dir.link("src/linked", "../blobs");
    dir.file("src/sub/config", 100);
    dir.dir("src/sub/empty");
    dir
}

#[test]
fn every_rank_gets_the_tree_and_reports() {
    let dir = model();
    dir.file("src/a-whole-window", 2 * MIB);
    dir.file("src/large", 17 * MIB + 1);
    dir.file("src/nothing", 0);
    dir.file(OsStr::from_bytes(b"src/\xff \n\x1b"), 5);
    dir.chmod("src/large", 0o751);
    dir.chmod("src/sub", 0o770);
    dir.chmod("src", 0o750);
    let exit = cast(&dir, 4, "--json --sync src out/{rank}/copy").succeeded();
    let mut results: Vec<Value> = exit.stdout.lines().map(|line| line.parse().unwrap()).collect();
    results.sort_by_key(|result| result["rank"].as_u64());
    assert_eq!(results.len(), 4);
    for (rank, result) in results.iter().enumerate() {
        assert_eq!(dir.snapshot(&format!("out/{rank}/copy")), dir.resolved("src"));
        assert_eq!((&result["files"], &result["bytes"]), (&7.into(), &(19 * MIB + 600_106).into()));
        assert!(command::provider() == "auto" || result["providers"][0] == command::provider());
    }
}

#[test]
fn dest_names_the_copy_or_with_a_slash_its_parent() {
    let dir = model();
    for (src, dest, copy) in [
        ("src/weights", "a/{rank}-{rank}", "a/1-1"),
        ("src/weights", "b{rank}/", "b1/weights"),
        ("src/sub/", "c{rank}/", "c1/sub"),
        ("src/sub/empty/..", "d{rank}/", "d1/sub"),
        ("src/sub/empty", "e{rank}", "e1"),
    ] {
        cast(&dir, 2, &format!("{src} {dest}")).succeeded();
        assert_eq!(dir.snapshot(copy), dir.resolved(src), "{src} to {dest}");
    }
}

#[test]
fn one_rank_needs_no_launcher_and_no_utf8() {
    let (dir, name) = (Tree::new(), OsStr::from_bytes(b"\xfe"));
    dir.file(name, 1000);
    let exit =
        run(railcast(&dir, "cast").arg(name).arg(OsStr::from_bytes(b"\xff{rank}/"))).succeeded();
    assert!(exit.stdout.starts_with("rank 0: 1 file at ") && exit.stdout.contains("1.00 kB in "));
    let copy = dir.join(OsStr::from_bytes(b"\xff0/\xfe"));
    assert_eq!(fs::read(copy).unwrap(), fs::read(dir.join(name)).unwrap());
}

#[test]
fn many_files_need_few_descriptors() {
    let dir = Tree::new();
    (0..3000).for_each(|n| dir.file(format!("src/{}/{n}", n % 300), n % 50));
    run(&mut launch(&dir, "-n 2", "ulimit -n 128; exec $RAILCAST cast src out{rank}")).succeeded();
    assert_eq!(dir.snapshot("out1"), dir.snapshot("src"));
}

#[test]
fn other_files_stay_and_links_are_replaced_not_followed() {
    let dir = model();
    dir.file("real/sub/config", 7);
    dir.file("real/sub/other", 7);
    dir.file("outside/precious", 7);
    dir.link("real/weights", "../outside/precious");
    dir.chmod("real", 0o711);
    dir.link("out", "real");
    let (outside, mut expected) = (dir.snapshot("outside"), dir.snapshot("real"));
    expected.extend(dir.resolved("src").into_iter().skip(1));
    cast(&dir, 2, "src out").succeeded();
    assert_eq!(dir.snapshot("real"), expected);
    assert_eq!(dir.snapshot("outside"), outside);
}

/// The bytes sent and skipped, which all ranks must agree on.
fn traffic(exit: Exit) -> [Value; 2] {
    let results = exit.stdout.lines().map(|line| line.parse::<Value>().unwrap());
    let traffic =
        |result: Value| ["bytes_sent", "bytes_skipped"].map(|field| result[field].clone());
    let mut all: Vec<_> = results.map(traffic).collect();
    all.dedup();
    assert_eq!(all.len(), 1, "{exit:?}");
    all.remove(0)
}

#[test]
fn a_file_is_sent_only_if_some_rank_lacks_its_contents() {
    let dir = Tree::new();
    for (name, len) in [("edited", 1), ("lost", 20), ("mode", 300), ("same", 4_000_000)] {
        dir.file(format!("src/{name}"), len);
    }
    let again = || traffic(cast(&dir, 3, "--json src out/{rank}").succeeded());
    let inodes =
        || ["out/1/mode", "out/1/same"].map(|path| dir.join(path).metadata().unwrap().ino());
    assert_eq!(again(), [4_000_321, 0]);
    let before = inodes();
    assert_eq!(again(), [0, 4_000_321]);

    fs::write(dir.join("out/0/edited"), [!fs::read(dir.join("src/edited")).unwrap()[0]]).unwrap();
    fs::remove_file(dir.join("out/2/lost")).unwrap();
    dir.chmod("out/1/mode", 0o4700);
    assert_eq!(again(), [21, 4_000_300]);
    assert_eq!(inodes(), before);
    for rank in 0..3 {
        assert_eq!(dir.snapshot(&format!("out/{rank}")), dir.snapshot("src"));
    }
}

#[test]
fn a_match_through_a_link_never_changes_the_other_file() {
    let dir = Tree::new();
    dir.file("src/hard", 10);
    dir.file("src/soft", 10);
    cast(&dir, 1, "src cache").succeeded();
    dir.chmod("cache/hard", 0o400);
    dir.link("out/soft", "../cache/soft");
    fs::hard_link(dir.join("cache/hard"), dir.join("out/hard")).unwrap();
    let cache = dir.snapshot("cache");
    assert_eq!(traffic(cast(&dir, 2, "--json src out").succeeded()), [20, 0]);
    assert_eq!([dir.snapshot("out"), dir.snapshot("cache")], [dir.snapshot("src"), cache]);
}

#[test]
fn a_conflict_is_found_before_anything_moves() {
    type Obstacle = fn(&Tree);
    let cases: [(Obstacle, &str, &str); 6] = [
        (|dir| dir.dir("out/weights"), "out", "out/weights\": it is a directory"),
        (|dir| dir.file("out/sub", 1), "out", "out/sub\": it is a file"),
        (|dir| dir.fifo("out/weights"), "out", "out/weights\": it is a pipe"),
        (|dir| dir.link("out/sub", "../blobs"), "out", "out/sub\": it is a symbolic link"),
        (|dir| dir.link("out/src", "../blobs"), "out/", "out/src\": it is a symbolic link"),
        (|dir| dir.file("out", 1), "out/a/b", "out/a/b\": Not a directory"),
    ];
    for (obstruct, dest, message) in cases {
        let dir = model();
        obstruct(&dir);
        let before = dir.snapshot("");
        cast(&dir, 2, &format!("src {dest}")).exited(1, &[message, "did not reach ranks 0, 1"]);
        assert_eq!(dir.snapshot(""), before);
    }
}

#[test]
fn a_bad_source_is_named_by_every_rank() {
    type Flaw = fn(&Tree);
    let cases: [(Flaw, &str); 5] = [
        (|dir| fs::remove_dir_all(dir.join("src")).unwrap(), "cannot read \"src\": No such file"),
        (|dir| dir.link("src/sub/up", ".."), "\"src/sub/up\" is a symbolic link that loops"),
        (|dir| dir.link("src/self", "self"), "cannot follow the symbolic link \"src/self\""),
        (|dir| dir.link("src/lost", "gone"), "symbolic link \"src/lost\" to \"gone\""),
        (|dir| dir.fifo("src/\x1b[2J"), r#""src/\u{1b}[2J" is a pipe"#),
    ];
    for (spoil, message) in cases {
        let dir = model();
        spoil(&dir);
        let exit = cast(&dir, 3, "src out/{rank}").exited(1, &[]);
        assert_eq!(exit.stderr.matches(message).count(), 3, "{}", exit.stderr);
        assert!(!dir.join("out").exists());
    }
}

#[test]
fn ranks_share_a_read_only_tree_and_replace_it() {
    let dir = model();
    for _ in 0..3 {
        dir.chmod("src/sub", 0o755);
        for n in 0..200 {
            let path = format!("src/sub/{n}");
            _ = fs::remove_file(dir.join(&path));
            dir.file(&path, 10);
            dir.chmod(&path, 0o444);
        }
        ["src/sub/empty", "src/sub", "src"].iter().for_each(|path| dir.chmod(path, 0o555));
        cast(&dir, 4, "src out").succeeded();
        assert_eq!(dir.snapshot("out"), dir.resolved("src"));
    }
}

#[test]
fn a_dest_that_is_the_source_is_left_alone() {
    let dir = model();
    let before = dir.snapshot("");
    for arguments in ["src src", "src ./", "src/weights src/weights", "src/weights blobs/weights"] {
        cast(&dir, 3, arguments).succeeded();
        assert_eq!(dir.snapshot(""), before, "{arguments}");
    }
}

#[test]
fn a_copy_is_not_merged_into_its_source() {
    let dir = Tree::new();
    dir.dir("model/model");
    dir.file("model/weights", 100);
    dir.file("model/model/weights", 200);
    let before = dir.snapshot("");
    cast(&dir, 2, "model .").exited(1, &["/model\": it is the source"]);
    cast(&dir, 2, "model absent/..").exited(1, &["cannot use \"absent/..\": No such file"]);
    assert_eq!(dir.snapshot(""), before);
}

#[test]
fn a_dest_within_the_source_gets_the_source_as_it_was() {
    let dir = model();
    let before = dir.resolved("src");
    cast(&dir, 3, "src src/sub/copy{rank}").succeeded();
    for rank in 0..3 {
        let copy = format!("src/sub/copy{rank}");
        assert_eq!(dir.snapshot(&copy), before);
        fs::remove_dir_all(dir.join(copy)).unwrap();
    }
    assert_eq!(dir.resolved("src"), before);
}

#[test]
fn a_rank_that_cannot_write_does_not_stop_the_others() {
    let dir = Tree::new();
    dir.sparse("src/large", 80 * MIB as u64);
    for victim in [0, 1] {
        // In blocks of 512 bytes: too little for the file, but enough for a node's shared memory.
        let script = format!(
            "[ $RAILCAST_RANK = {victim} ] && ulimit -f 140000; exec $RAILCAST cast src {victim}/{{rank}}"
        );
        let words = [&format!("did not reach rank {victim}\n"), "large\": File too large"];
        run(&mut launch(&dir, "-n 3", &script)).exited(1, &words);
        assert!(!dir.join(format!("{victim}/{victim}")).exists() && dir.staging().is_empty());
        for survivor in [1 - victim, 2] {
            assert_eq!(dir.snapshot(&format!("{victim}/{survivor}")), dir.snapshot("src"));
        }
    }
}

#[test]
fn mount_points_work_until_they_are_full() {
    let dir = model();
    let with_mounts = |script| run(program("unshare", &dir).args(["-rm", "sh", "-ec", script]));
    if with_mounts("mount -t tmpfs none blobs").code != Some(0) {
        return eprintln!("skipped: this user may not mount file systems");
    }
    ["out/0", "out/1", "out/2", "bound"].iter().for_each(|path| dir.dir(path));
    let script =
        "mount -t tmpfs none out/0; mount -t tmpfs -o size=64k none out/1; mount --bind bound out/2
        ! $RAILCAST launch -n 3 -- $RAILCAST cast src out/{rank} >&2
        diff -r src out/0; diff -r src out/2; ls -A out/1
        mount -t tmpfs none out/0/sub
        $RAILCAST cast src out/0 && exit 1
        mount --bind /proc/version out/2/weights
        ! $RAILCAST cast src out/2";
    let words = [
        "did not reach rank 1\n",
        "weights\": No space left",
        "sub\": it is a mount point",
        "weights\": it is a mount point",
    ];
    assert_eq!(with_mounts(script).exited(0, &words).stdout, "");
}
