//! `railcast launch`, and the conventions that all commands share.

use std::{collections::HashSet, fs, io};

use rustix::process::Signal;

use crate::command::{Process, launch, railcast, run, tree::Tree, wait_until};

/// Each rank starts a process, prints its id, and waits.
const PARENT: &str = "sleep 600 & echo $!; wait";

fn wait_until_gone(ids: &[String]) {
    let is_gone = |id| {
        fs::read_to_string(format!("/proc/{id}/stat")).map_or(true, |stat| stat.contains(") Z "))
    };
    wait_until("the ranks' children are gone", || ids.iter().all(is_gone));
}

#[test]
fn ranks_get_their_settings_and_each_job_its_own_token() {
    let script = "echo $RAILCAST_RANK $RAILCAST_WORLD_SIZE $RAILCAST_NICS $RAILCAST_PEER_TIMEOUT \
                  ${RAILCAST_ADDR%:*} $RAILCAST_TOKEN";
    let (dir, mut tokens) = (Tree::new(), HashSet::new());
    for _ in 0..2 {
        let mut job = launch(&dir, "-n 3 --nics lo --peer-timeout 2.5", script);
        let exit = run(job.env_remove("RAILCAST_TOKEN")).succeeded();
        let mut lines: Vec<_> =
            exit.stdout.lines().map(|line| line.rsplit_once(' ').unwrap()).collect();
        lines.sort();
        assert_eq!(lines.len(), 3);
        for (rank, (settings, token)) in lines.into_iter().enumerate() {
            assert_eq!(settings, format!("{rank} 3 lo 2.5 127.0.0.1"));
            tokens.insert(token.to_owned());
        }
    }
    assert_eq!(tokens.len(), 2);
}

#[test]
fn jobs_keep_a_token_that_is_set_so_that_they_can_connect() {
    let dir = Tree::new();
    let mut job = launch(&dir, "-n 1", "echo $RAILCAST_TOKEN");
    let exit = run(job.env("RAILCAST_TOKEN", "inherited")).succeeded();
    assert!(exit.stdout.trim_end().ends_with("inherited"), "{}", exit.stdout);
}

#[test]
fn the_port_is_held_for_rank_0() {
    let dir = Tree::new();
    let job = Process::start(&mut launch(&dir, "-n 1", "echo $RAILCAST_ADDR; sleep 600"));
    let addr = job.lines(1)[0].parse().unwrap();
    let taken = tokio::net::TcpSocket::new_v4().unwrap().bind(addr);
    assert_eq!(taken.unwrap_err().kind(), io::ErrorKind::AddrInUse);
    std::net::TcpListener::bind(addr).unwrap();
}

#[test]
fn failures_are_named_and_the_others_get_time() {
    let script = "case $RAILCAST_RANK in
        0) until grep -q 'rank 1' /dev/stderr && grep -q 'rank 2' /dev/stderr; do sleep 0.01; done; echo finished;;
        1) exit 3;;
        2) kill -KILL $$;;
    esac";
    let words = ["rank 1 exited with status 3", "rank 2 was killed by signal 9", "2 of 3 ranks"];
    let exit = run(&mut launch(&Tree::new(), "-n 3 --grace inf", script)).exited(1, &words);
    assert_eq!(exit.stdout, "finished\n");
}

#[test]
fn ranks_that_wait_for_a_dead_job_or_are_frozen_are_ended() {
    let script = "case $RAILCAST_RANK in
        1) exit 3;;
        2) kill -STOP $$;;
        *) exec $RAILCAST cast . out;;
    esac";
    let words = ["rank 1 exited with status 3", "ending the other ranks", "1 of 4 ranks"];
    run(&mut launch(&Tree::new(), "-n 4 --grace 0.5", script)).exited(1, &words);
}

#[test]
fn a_frozen_rank_is_ended_once_the_others_have_exited() {
    let script = "case $RAILCAST_RANK in
        1) kill -STOP $$;;
        2) sleep 2; echo finished;;
    esac";
    let words = ["rank 1 is frozen", "1 of 3 ranks"];
    let exit = run(&mut launch(&Tree::new(), "-n 3 --grace 0.5", script)).exited(1, &words);
    assert_eq!(exit.stdout, "finished\n");
}

#[test]
fn a_rank_at_work_outlasts_the_grace_period() {
    let script = "[ $RAILCAST_RANK = 1 ] && exit 3
        for _ in $(seq 40); do kill -URG $RAILCAST_LAUNCHER; sleep 0.1; done; echo finished";
    let exit = run(&mut launch(&Tree::new(), "-n 2 --grace 3", script)).exited(1, &["rank 1"]);
    assert_eq!(exit.stdout, "finished\n");
}

#[test]
fn signals_are_forwarded() {
    let script = "trap 'echo INT; exit' INT; trap 'echo TERM; exit' TERM; echo; while :; do sleep 0.05; done";
    for (signal, name) in [(Signal::INT, "INT"), (Signal::TERM, "TERM")] {
        let dir = Tree::new();
        let job = Process::start(&mut launch(&dir, "-n 2", script));
        job.lines(2);
        job.signal(signal);
        assert_eq!(job.wait().exited(1, &["interrupted"]).stdout, format!("\n\n{name}\n{name}\n"));
    }
}

#[test]
fn nothing_outlives_a_killed_launcher() {
    let dir = Tree::new();
    let job = Process::start(&mut launch(&dir, "-n 2", &format!("trap '' TERM; {PARENT}")));
    let children = job.lines(2);
    job.signal(Signal::KILL);
    wait_until_gone(&children);
}

#[test]
fn nothing_outlives_a_finished_job() {
    let dir = Tree::new();
    let job = Process::start(&mut launch(&dir, "-n 2", "sleep 600 & echo $!"));
    let children = job.lines(2);
    job.wait().succeeded();
    wait_until_gone(&children);
}

#[test]
fn a_missing_command_is_one_message() {
    let exit = run(&mut railcast(&Tree::new(), "launch -n 4 -- no-such-command"));
    assert_eq!(exit.exited(1, &["cannot run \"no-such-command\""]).stderr.lines().count(), 1);
}

#[test]
fn wrong_usage_exits_2() {
    let dir = Tree::new();
    for (arguments, word) in [
        ("launch -n 0 -- true", "0"),
        ("launch -n 2", "CMD"),
        ("launch -n 2 --provider carrier-pigeon -- true", "RAILCAST_PROVIDER"),
        ("cast only-one", "DEST"),
        ("cast a b --peer-timeout -1", "RAILCAST_PEER_TIMEOUT"),
    ] {
        assert_eq!(run(&mut railcast(&dir, arguments)).exited(2, &[word]).stdout, "");
    }
    run(railcast(&dir, "cast a b").env("RAILCAST_RANK", "first")).exited(2, &["RAILCAST_RANK"]);
}

#[test]
fn closed_output_is_no_failure() {
    let dir = Tree::new();
    dir.file("a", 1);
    let (_, closed) = io::pipe().unwrap();
    let mut cast = railcast(&dir, "cast a b");
    cast.env("RUST_LOG", "trace").stdout(closed.try_clone().unwrap()).stderr(closed);
    assert!(cast.status().unwrap().success());
}
