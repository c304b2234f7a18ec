//! Deaths and forks, with the peer in a process of its own.

use std::{
    env,
    process::{Child, Command, Stdio},
    sync::{Arc, atomic::Ordering},
};

use rustix::process::{Pid, WaitOptions, waitpid};

use super::{claim_a_piece, link, linked, open, pooled, wait_until_broken};
use crate::rail::{
    Event, Rail, Remote,
    shm::{ShmRail, board::MAX_READ},
    tests::{End, buffer, contents, for_a_while, greet, pattern, until, whole},
};

const PARENT: &str = "RAILCAST_TEST_PARENT";
const FORK: &str = "RAILCAST_TEST_FORK";

fn wait_for_stdin_to_close() {
    _ = rustix::io::read(std::io::stdin(), &mut [0]);
}

/// Offers private memory, claims a piece of the second read of it, and never finishes that.
#[test]
#[ignore = "the other process of the tests below"]
fn holder() {
    let Ok(parent) = env::var(PARENT) else { return };
    let mut end = End::new(open(0), &serde_json::from_str::<Vec<u8>>(&parent).unwrap());
    let source = whole(&buffer(pattern(1, MAX_READ)));
    let offer = (end.rail.address(), end.rail.expose(end.peer, &source).unwrap());
    end.sleep_until(|end| end.try_send(&postcard::to_stdvec(&offer).unwrap()));
    end.sleep_until(|end| !end.messages.is_empty());
    // SAFETY: the child only reads a descriptor and exits.
    if env::var_os(FORK).is_some() && unsafe { libc::fork() } == 0 {
        wait_for_stdin_to_close();
        // SAFETY: always safe.
        unsafe { libc::_exit(0) };
    }
    assert!(end.try_send(b"ready"));
    until(|| claim_a_piece(&mut end).is_some());
    assert!(end.try_send(b"claimed"));
    wait_for_stdin_to_close();
}

fn start_holder(variables: &[(&str, &str)]) -> (Child, End<ShmRail>, Remote) {
    let mut rail = open(0);
    let child = Command::new(env::current_exe().unwrap())
        .args(["--ignored", "--exact", "rail::shm::tests::processes::holder"])
        .env(PARENT, serde_json::to_string(&rail.address()).unwrap())
        .envs(variables.iter().copied())
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn();
    let mut offer: Option<(Vec<u8>, Remote)> = None;
    until(|| {
        rail.poll(&mut |event| {
            let Event::Message(message) = event else { panic!("{event:?}") };
            offer = postcard::from_bytes(message).ok();
        });
        offer.is_some()
    });
    let (address, remote) = offer.unwrap();
    (child.unwrap(), End::new(rail, &address), remote)
}

fn kill_a_claimer(variables: &[(&str, &str)]) {
    let (mut child, mut reader, remote) = start_holder(variables);
    let target = pooled(&vec![0; MAX_READ]);
    assert!(reader.try_read(remote, &whole(&target), 1));
    reader.sleep_until(|reader| reader.reads.pop().is_some());
    assert!(contents(target) == pattern(1, MAX_READ));

    assert!(reader.try_send(b"claim the next"));
    reader.sleep_until(|reader| reader.messages.pop().is_some());
    let target = pooled(&vec![0; MAX_READ]);
    assert!(reader.try_read(remote, &whole(&target), 2));
    // Not polled, or we would copy every piece ourselves.
    until(|| {
        let ring = &link(&mut reader).segment.theirs().ring;
        let [written, consumed] =
            [&ring.written, &ring.consumed].map(|at| at.load(Ordering::Relaxed));
        written > consumed
    });
    for_a_while(|| reader.poll());
    assert!(reader.reads.is_empty() && reader.broken.is_empty());
    assert_eq!(Arc::strong_count(&target), 2);

    // Waiting would close this, and so end the holder's own child.
    let _stdin = child.stdin.take();
    child.kill().unwrap();
    wait_until_broken(&mut reader);
    assert!(reader.reads.is_empty());
    assert_eq!(Arc::strong_count(&target), 1);
    child.wait().unwrap();
}

#[test]
fn a_death_is_reported_and_frees_what_the_peer_had_claimed() {
    kill_a_claimer(&[]);
}

#[test]
fn a_death_is_noticed_while_a_forked_child_keeps_the_socket_open() {
    kill_a_claimer(&[(FORK, "1")]);
}

#[test]
fn a_forked_child_that_drops_its_rails_disturbs_nothing() {
    let (mut a, mut b) = linked();
    // SAFETY: the child only frees memory, which the C library allows, and closes descriptors.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        drop((a, b));
        // SAFETY: always safe.
        unsafe { libc::_exit(0) };
    };
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
    ShmRail::probe(&a.rail.address()).unwrap();
    for_a_while(|| b.poll());
    greet(&mut a, &mut b);
    drop(a);
    assert!(wait_until_broken(&mut b).contains("closed"));
}
