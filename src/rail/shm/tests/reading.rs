//! Who copies, and when a span is let go.

use std::{fs, sync::Arc};

use memmap2::MmapMut;
use rustix::mm::{MprotectFlags, mprotect};

use super::{claim_a_piece, fall_asleep, link, linked, open, pooled, wait_until_broken};
use crate::{
    memory::{Buffer, Memory, Span},
    rail::{
        Rail, Refusal, Remote,
        shm::{
            ShmRail,
            board::{MAX_READ, PIECE, ReadRequest},
            pipe::{Inlet, Label},
        },
        tests::{End, buffer, contents, drive, for_a_while, pair, pattern, until, whole},
    },
};

/// Has `reader` start to read all of `source` into a new pool buffer.
fn start_read(
    reader: &mut End<ShmRail>,
    holder: &mut End<ShmRail>,
    source: &Arc<Buffer>,
) -> Arc<Buffer> {
    let target = pooled(&vec![0; source.len()]);
    let remote = holder.rail.expose(holder.peer, &whole(source)).unwrap();
    assert!(reader.try_read(remote, &whole(&target), 0));
    target
}

fn is_held(buffer: &Arc<Buffer>) -> bool {
    Arc::strong_count(buffer) > 1
}

#[test]
fn any_mix_of_memory_is_read_while_both_ends_copy() {
    const LEN: usize = 20 << 20;
    let bytes = pattern(1, LEN);
    let private = |bytes: &[u8]| buffer(bytes.to_vec());
    let kinds = [pooled, private];
    for (source, target) in kinds.into_iter().flat_map(|source| kinds.map(|to| (source, to))) {
        let (mut reader, mut holder) = pair(&open);
        let (source, target) = (whole(&source(&bytes)), target(&vec![0; LEN]));
        let remote = holder.rail.expose(holder.peer, &source).unwrap();
        let serving = std::thread::spawn(move || {
            until(|| {
                holder.poll();
                !holder.broken.is_empty()
            });
        });
        let (mut random, mut start, mut started) = (fastrand::Rng::with_seed(2), 0, 0);
        while start < LEN {
            let end = LEN.min(start + random.usize(..=MAX_READ));
            let from = Remote { address: remote.address + start as u64, ..remote };
            let into = Span::new(target.clone(), start..end);
            reader.sleep_until(|reader| reader.try_read(from, &into, 0));
            (start, started) = (end, started + 1);
        }
        reader.sleep_until(|reader| reader.reads.len() == started);
        assert!(contents(target) == bytes);
        drop(reader);
        serving.join().unwrap();
    }
}

#[test]
fn a_read_that_comes_before_the_holder_is_ready_is_woken_when_it_is() {
    let mut reader = open(0);
    let mut holder = End::new(open(1), &reader.address());
    let (source, target) = (whole(&buffer(vec![1; 100])), whole(&buffer(vec![0; 100])));
    let remote = holder.rail.expose(holder.peer, &source).unwrap();
    reader.poll(&mut |event| panic!("{event:?}"));
    let mut reader = End::new(reader, &holder.rail.address());
    assert!(!reader.try_read(remote, &target, 0));

    let is_woken = fall_asleep(&mut reader);
    holder.poll();
    assert!(is_woken() && reader.try_read(remote, &target, 0));
}

#[test]
fn a_holder_that_polls_first_copies_the_second_half() {
    let (mut reader, mut holder) = linked();
    let bytes = pattern(1, MAX_READ - 5);
    let source = pooled(&bytes);
    let target = start_read(&mut reader, &mut holder, &source);
    until(|| {
        holder.poll();
        link(&mut holder).segment.theirs().board.open_piece().is_none()
    });
    reader.poll();
    assert_eq!(reader.reads, [0]);
    assert!(contents(target) == bytes);
}

#[test]
fn a_holder_that_never_polls_delays_nothing() {
    let (mut reader, mut holder) = linked();
    let bytes = pattern(1, MAX_READ);
    let source = pooled(&bytes);
    let target = start_read(&mut reader, &mut holder, &source);
    (0..2).for_each(|_half| reader.poll());
    assert_eq!(reader.reads, [0]);
    assert!(contents(target) == bytes);
}

#[test]
fn a_frozen_claimer_keeps_the_span_until_it_finishes_even_past_the_rail() {
    let (mut reader, mut holder) = linked();
    let source = pooled(&pattern(1, MAX_READ));
    let target = start_read(&mut reader, &mut holder, &source);
    let claimed = claim_a_piece(&mut holder).unwrap();
    let unclaimed_target = start_read(&mut reader, &mut holder, &source);

    reader.rail.abandon(reader.peer);
    assert!(!is_held(&unclaimed_target));
    assert!(claim_a_piece(&mut holder).is_none());
    for_a_while(|| reader.poll());
    assert!(reader.reads.is_empty());
    drop(reader);
    for_a_while(|| assert!(is_held(&target)));

    link(&mut holder).segment.theirs().board.finish(&claimed);
    until(|| !is_held(&target));
}

#[test]
fn a_claim_on_a_read_that_has_since_ended_fails() {
    let (mut reader, mut holder) = linked();
    let source = pooled(&pattern(1, MAX_READ));
    start_read(&mut reader, &mut holder, &source);
    let stale = link(&mut holder).segment.theirs().board.open_piece().unwrap();
    (0..2).for_each(|_half| reader.poll());
    start_read(&mut reader, &mut holder, &source);
    assert!(!link(&mut holder).segment.theirs().board.claim(&stale));
}

#[test]
fn a_read_fails_if_the_holder_gives_up_before_it_ends() {
    let (mut reader, mut holder) = linked();
    let source = pooled(&pattern(1, MAX_READ));
    let target = start_read(&mut reader, &mut holder, &source);
    holder.rail.abandon(holder.peer);
    assert!(wait_until_broken(&mut reader).contains("withdrew"));
    assert!(reader.reads.is_empty() && !is_held(&target));
}

#[test]
fn neither_end_copies_beyond_a_block() {
    let (mut reader, mut holder) = linked();
    let (source, target) = (whole(&pooled(&[1; PIECE])), whole(&pooled(&[0; PIECE])));
    let from = holder.rail.expose(holder.peer, &source).unwrap();
    let to = reader.rail.expose(reader.peer, &target).unwrap();
    for_a_while(|| holder.poll());
    let near_the_end = source.block().memory().len() as u64 - 1;
    for (serial, address) in (1..).zip([near_the_end, u64::MAX]) {
        let (bad_from, bad_to) = (Remote { address, ..from }, Remote { address, ..to });
        assert_eq!(reader.rail.read(reader.peer, bad_from, &target, 0), Err(Refusal::Unsuitable));
        for (source, target) in [(bad_from, to), (from, bad_to)] {
            let board = &link(&mut reader).segment.ours().board;
            let request = ReadRequest { source, target: Some(target), len: PIECE, stream: false };
            board.post(0, serial, request, 1);
            holder.poll();
            assert_eq!(board.take(0, 1), 1);
        }
    }
}

#[test]
fn retired_blocks_are_unmapped_at_the_peer_however_many() {
    let (mut reader, mut holder) = linked();
    let inode = |buffer: &Arc<Buffer>| {
        let span = whole(buffer);
        rustix::fs::fstat(span.block().memory().shareable_file().unwrap()).unwrap().st_ino
    };
    // More than the socket holds, so that some descriptors must wait.
    let sources: Vec<_> = (0..320).map(|_| pooled(b"data")).collect();
    let inodes: Vec<_> = sources.iter().map(|source| inode(source).to_string()).collect();
    let remotes = sources.iter().map(|source| holder.rail.expose(holder.peer, &whole(source)));
    let last = remotes.collect::<Vec<_>>().pop().unwrap().unwrap();
    let target = buffer(vec![0; 4]);
    drive(&mut reader, &mut holder, |reader, _| reader.try_read(last, &whole(&target), 0));
    drive(&mut reader, &mut holder, |reader, _| !reader.reads.is_empty());
    assert_eq!(contents(target), b"data");

    drop(sources);
    drive(&mut reader, &mut holder, |_, _| {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let ours = maps.lines().filter(|line| line.contains("memfd:railcast"));
        !ours.filter_map(|line| line.split_whitespace().nth(4)).any(|i| inodes.contains(&i.into()))
    });
}

/// Has `reader` start to read private memory into private memory, and returns both.
fn start_piped_read(
    reader: &mut End<ShmRail>,
    holder: &mut End<ShmRail>,
    len: usize,
) -> (Span, Arc<Buffer>) {
    let (source, target) = (whole(&buffer(pattern(1, len))), buffer(vec![0; len]));
    let remote = holder.rail.expose(holder.peer, &source).unwrap();
    assert!(reader.try_read(remote, &whole(&target), 0));
    (source, target)
}

/// Shows that the reader gets private memory only from its holder.
fn check_that_the_holder_copies(reader: &mut End<ShmRail>, holder: &mut End<ShmRail>) {
    for len in [100, MAX_READ - 5] {
        let is_woken = fall_asleep(holder);
        let (_source, target) = start_piped_read(reader, holder, len);
        for_a_while(|| reader.poll());
        assert!(reader.reads.is_empty() && is_woken());
        let is_woken = fall_asleep(reader);
        holder.poll();
        assert!(is_woken());
        drive(reader, holder, |reader, _| reader.reads.pop().is_some());
        assert!(contents(target) == pattern(1, len));
    }
}

#[test]
fn private_memory_of_a_process_without_the_mark_is_not_read() {
    let (mut reader, mut holder) = linked();
    let mut mark = holder.rail.mark_page.mark;
    mark.value ^= 1;
    link(&mut holder).segment.ours().set_mark(mark);
    check_that_the_holder_copies(&mut reader, &mut holder);
}

#[test]
fn a_holder_that_freezes_with_a_piped_piece_delays_nothing_and_spoils_no_later_read() {
    let (mut reader, mut holder) = linked();
    let (_source, target) = start_piped_read(&mut reader, &mut holder, MAX_READ);
    let claimed = claim_a_piece(&mut holder).unwrap();
    reader.sleep_until(|reader| reader.reads.pop().is_some());
    assert!(contents(target) == pattern(1, MAX_READ));

    let (_source, target) = start_piped_read(&mut reader, &mut holder, MAX_READ);
    let late = Label { serial: claimed.serial(), piece: claimed.piece.into(), has_bytes: true };
    Inlet::default().push(&link(&mut holder).segment.theirs().pipe, late);
    reader.sleep_until(|reader| reader.reads.pop().is_some());
    assert!(contents(target) == pattern(1, MAX_READ));
}

#[test]
fn a_holder_sleeps_while_the_pipe_is_full() {
    let (mut reader, mut holder) = linked();
    let reads = [(); 2].map(|()| start_piped_read(&mut reader, &mut holder, MAX_READ));
    let is_woken = fall_asleep(&mut holder);
    reader.poll();
    assert!(is_woken());
    drive(&mut reader, &mut holder, |reader, _| reader.reads.len() == 2);
    assert!(reads.into_iter().all(|(_, target)| contents(target) == pattern(1, MAX_READ)));
}

#[test]
fn a_source_that_its_holder_has_unmapped_stops_only_that_read() {
    const PAGE: usize = 64 << 10;
    let (mut reader, mut holder) = linked();
    let kinds = [pooled, |bytes: &[u8]| buffer(bytes.to_vec())];
    for hole in [0, PAGE, 3 * PIECE + PAGE, MAX_READ - PAGE] {
        let memory = Memory::mapped(MmapMut::map_anon(MAX_READ).unwrap().into());
        // SAFETY: the page is of a new mapping, which nothing in this process reads.
        unsafe { mprotect(memory.as_ptr().add(hole).cast(), PAGE, MprotectFlags::empty()) }
            .unwrap();
        let source = whole(&Arc::new(Buffer::whole(memory)));
        let remote = holder.rail.expose(holder.peer, &source).unwrap();
        for target in kinds.map(|kind| kind(&vec![0; MAX_READ])) {
            assert!(reader.try_read(remote, &whole(&target), 7));
            reader.sleep_until(|reader| reader.stopped.pop() == Some(7));
            assert!(reader.reads.is_empty() && reader.broken.is_empty() && !is_held(&target));
        }
    }
    let source = buffer(pattern(1, MAX_READ));
    let target = start_read(&mut reader, &mut holder, &source);
    reader.sleep_until(|reader| reader.reads == [0]);
    assert!(contents(target) == pattern(1, MAX_READ));
}

#[test]
fn a_holder_does_not_help_with_a_source_that_was_taken_back() {
    let (mut reader, mut holder) = linked();
    let source =
        Arc::new(Buffer::whole(Memory::mapped(MmapMut::map_anon(MAX_READ).unwrap().into())));
    let (span, target) = (whole(&source), start_read(&mut reader, &mut holder, &source));
    span.block().memory().take_back();
    // SAFETY: the pages are of a mapping of this test's own, and a read of them is the failure.
    unsafe { mprotect(span.as_ptr().cast(), MAX_READ, MprotectFlags::empty()) }.unwrap();
    for_a_while(|| holder.poll());
    reader.sleep_until(|reader| reader.stopped == [0]);
    assert!(!is_held(&target));
}

#[test]
fn a_read_is_confirmed_only_if_nothing_was_taken_back_since_its_grant() {
    let (mut reader, mut holder) = linked();
    for source in [pooled(&[1; 100]), buffer(vec![1; 100])] {
        let (source, target) = (whole(&source), whole(&pooled(&[0; 100])));
        let mut read = |remote| {
            reader.sleep_until(|reader| reader.try_read(remote, &target, 0));
            reader.sleep_until(|reader| reader.reads.pop().is_some());
            reader.confirmed.pop().is_some()
        };
        let grant = holder.expose(&source).unwrap();
        assert!(read(grant));
        assert!(!read(Remote { take_backs: None, ..grant }));
        source.block().memory().take_back();
        assert!(!read(grant));
        assert!(read(holder.expose(&source).unwrap()));
        assert!(!read(grant), "a later grant has revived an earlier one");
    }
}

/// Makes `process_vm_readv` fail on this thread, as a container's profile does.
fn forbid_cross_process_copies() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_process_vm_readv as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the filter outlives the call, which copies it.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter) }, 0);
}

#[test]
fn where_cross_process_copies_are_forbidden_the_holder_copies_private_memory() {
    let test = || {
        let (mut reader, mut holder) = linked();
        forbid_cross_process_copies();
        check_that_the_holder_copies(&mut reader, &mut holder);

        let (source, target) = start_piped_read(&mut reader, &mut holder, MAX_READ);
        source.block().memory().take_back();
        drive(&mut reader, &mut holder, |reader, _| reader.stopped.pop().is_some());
        assert!(contents(target) == vec![0; MAX_READ]);

        let source = pooled(&[2; 100]);
        let target = start_read(&mut reader, &mut holder, &source);
        reader.poll();
        assert_eq!(contents(target), [2; 100]);
    };
    std::thread::spawn(test).join().unwrap();
}

#[test]
fn a_ban_that_comes_later_stops_one_read_and_not_the_link() {
    let test = || {
        let (mut reader, mut holder) = linked();
        let _read = start_piped_read(&mut reader, &mut holder, MAX_READ);
        forbid_cross_process_copies();
        reader.sleep_until(|reader| reader.stopped.pop().is_some());
        check_that_the_holder_copies(&mut reader, &mut holder);
    };
    std::thread::spawn(test).join().unwrap();
}
