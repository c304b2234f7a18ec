//! The conformance suite, and what is particular to this rail.

mod joining;
mod processes;
mod reading;

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, atomic::Ordering},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{ShmRail, State, board::OpenPiece, link::Link, ring::Ring};
use crate::{
    memory::{Buffer, Pool, PoolOptions},
    rail::{
        Rail, Refusal, Rest, Watch,
        tests::{End, conformance, fill, greet, pair, until},
    },
};

const KEY: [u8; 32] = [7; 32];

fn open(_number: usize) -> ShmRail {
    let mut rail = ShmRail::open().unwrap();
    rail.admit(KEY, |_| true).unwrap();
    rail
}

conformance!(open);

fn linked() -> (End<ShmRail>, End<ShmRail>) {
    let (mut a, mut b) = pair(&open);
    greet(&mut a, &mut b);
    (a, b)
}

fn link(end: &mut End<ShmRail>) -> &mut Link {
    let State::Linked(link) = end.rail.state(end.peer) else { panic!("not linked") };
    link
}

/// A buffer in a shareable pool of its own.
fn pooled(bytes: &[u8]) -> Arc<Buffer> {
    let pool = Pool::new(PoolOptions { shareable: true, numa_node: None });
    let buffer = pool.alloc_zeroed(bytes.len()).unwrap();
    // SAFETY: the buffer is new, and this long.
    unsafe { buffer.pointer(0..bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) };
    Arc::new(buffer)
}

/// Does what a holder has done if it freezes in the middle of a piece.
fn claim_a_piece(holder: &mut End<ShmRail>) -> Option<OpenPiece> {
    let board = &link(holder).segment.theirs().board;
    board.open_piece().filter(|open_piece| board.claim(open_piece))
}

fn wait_until_broken(end: &mut End<ShmRail>) -> String {
    end.sleep_until(|end| !end.broken.is_empty());
    assert_eq!(end.broken, [end.peer]);
    let Err(Refusal::Dead(reason)) = end.rail.send(end.peer, b"") else { panic!("not broken") };
    reason
}

fn is_readable(fd: BorrowedFd<'_>) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

/// Polls until there is nothing to do, and returns a check of whether a sleeper would have woken.
fn fall_asleep(end: &mut End<ShmRail>) -> impl Fn() -> bool + use<> {
    loop {
        end.poll();
        if let Rest::OnWatch = end.rail.rest(&mut Watch::default())
            && let fd = end.rail.poller.descriptor()
            && !is_readable(fd)
        {
            let fd = fd.try_clone_to_owned().unwrap();
            return move || is_readable(fd.as_fd());
        }
    }
}

#[test]
fn a_sender_rings_only_a_sleeper_and_only_once() {
    let (mut a, mut b) = linked();
    let bytes_on_socket = |end: &mut _| rustix::io::ioctl_fionread(&link(end).socket).unwrap();
    assert!(a.try_send(b"awake"));
    assert_eq!(bytes_on_socket(&mut b), 0);

    let is_woken = fall_asleep(&mut b);
    assert!(a.try_send(b"one") && a.try_send(b"two"));
    assert!(is_woken());
    assert_eq!(bytes_on_socket(&mut b), 1);
}

#[test]
fn a_sleeper_wakes_even_if_another_thread_took_the_bell() {
    let (mut a, mut b) = linked();
    let is_woken = fall_asleep(&mut b);
    assert!(a.try_send(b"one"));
    b.poll();
    assert!(is_woken());
}

#[test]
fn a_sender_sleeps_until_there_is_room() {
    let (mut a, mut b) = linked();
    fill(&mut a);
    let is_woken = fall_asleep(&mut a);
    b.poll();
    assert!(is_woken());
}

#[test]
fn a_corrupt_ring_breaks_the_port() {
    fn announce(ring: &Ring, len: u32, advance: u64) {
        ring.copy_in(ring.written.load(Ordering::Relaxed), &len.to_ne_bytes());
        ring.written.fetch_add(advance, Ordering::Relaxed);
    }
    let (far_ahead, backwards, unaligned) = ((8, 1 << 40), (8, 64u64.wrapping_neg()), (8, 13));
    let (too_long, past_the_end) = ((100_000, 128 << 10), (1000, 64));
    for (len, advance) in [far_ahead, backwards, unaligned, too_long, past_the_end] {
        let (mut a, mut b) = linked();
        announce(&link(&mut a).segment.ours().ring, len, advance);
        assert!(wait_until_broken(&mut b).contains("corrupt"));
        assert!(b.messages.is_empty());
    }
}

#[test]
fn consuming_what_was_never_written_breaks_the_port() {
    let (mut a, mut b) = linked();
    link(&mut b).segment.theirs().ring.consumed.store(1 << 40, Ordering::Relaxed);
    until(|| !a.try_send(&[0; 1000]));
    assert!(wait_until_broken(&mut a).contains("corrupt"));
}

#[test]
fn a_frozen_peer_that_is_abandoned_is_forgotten_and_finds_that_out_on_waking() {
    let (mut a, mut frozen) = linked();
    a.rail.abandon(a.peer);
    assert!(a.try_send(b"last"));
    until(|| {
        a.poll();
        !a.forgotten.is_empty()
    });
    assert!(a.forgotten == [a.peer] && a.broken.is_empty() && a.rail.live.is_empty());
    assert!(wait_until_broken(&mut frozen).contains("closed"));
    assert_eq!(frozen.messages, [b"last"]);

    let mut next = End::new(open(2), &a.rail.address());
    assert_eq!(a.rail.connect(&next.rail.address()), Ok(a.peer));
    greet(&mut a, &mut next);
}

#[test]
fn messages_pass_both_ways_after_a_peer_is_abandoned() {
    let (mut a, mut b) = pair(&open);
    a.rail.abandon(a.peer);
    greet(&mut a, &mut b);
    greet(&mut b, &mut a);
}
