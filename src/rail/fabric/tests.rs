//! The rail on a real provider: tcp on 127.0.0.1, unless `RAILCAST_PROVIDER` names another. Then
//! rails take turns over its devices, or over those in `RAILCAST_NICS`.

use std::{env, net::Ipv4Addr, path::PathBuf, sync::Arc};

use ofi::Provider;
use parking_lot::Mutex;

use super::{FabricNic, FabricRail, Fabrics};
use crate::{
    memory::{Pool, PoolOptions},
    rail::{
        Rail, Refusal, Remote,
        tests::{End, buffer, conformance, drive, greet, pair, until, whole},
    },
};

fn nics() -> Vec<FabricNic> {
    let library = env::var_os("RAILCAST_LIBFABRIC").map(PathBuf::from);
    let named = env::var("RAILCAST_PROVIDER").unwrap_or_default();
    let provider = Provider::ALL.into_iter().find(|provider| provider.name() == named);
    let fabrics = Fabrics::discover(library.as_deref(), 2).unwrap();
    let (mut nics, _) = fabrics.nics(provider.unwrap_or(Provider::Tcp)).unwrap();
    nics.retain(|nic| match (nic.provider(), env::var("RAILCAST_NICS")) {
        (Provider::Tcp, _) => nic.ip() == Some(Ipv4Addr::LOCALHOST.into()),
        (_, Ok(names)) => names.split(',').any(|name| name == nic.name()),
        (_, Err(_)) => true,
    });
    nics
}

/// Tests take turns, because they share the limit on locked memory, and because a dead rail's
/// address must not pass to another test.
fn opener() -> impl Fn(usize) -> FabricRail {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock();
    let (nics, pool) = (nics(), Pool::new(PoolOptions::default()));
    move |number| {
        let _held = &turn;
        FabricRail::open(&nics[number % nics.len()], None, &pool, None).unwrap()
    }
}

conformance!(opener());

mod with_a_thread {
    use super::*;
    use crate::rail::ThreadedRail;

    fn streaming() -> impl Fn(usize) -> ThreadedRail {
        let open = opener();
        move |number| {
            let mut rail = ThreadedRail::new(open(number), None);
            rail.set_streaming(true);
            rail
        }
    }

    conformance!(streaming() =>
        messages_arrive_once_and_whole
        reads_fill_their_span_and_nothing_else
        a_sleeper_wakes_to_connect_receive_and_serve_reads
        a_freed_block_is_let_go
        a_read_from_a_dropped_peer_never_completes
    );

    #[test]
    fn reads_outlast_any_handing_over() {
        let open = streaming();
        let (mut a, mut b) = pair(&open);
        greet(&mut a, &mut b);
        let source = whole(&buffer(vec![1; 1000]));
        let remote = b.expose(&source).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        for token in 0..300 {
            a.rail.set_streaming(random.bool());
            drive(&mut a, &mut b, |a, _| a.try_read(remote, &whole(&buffer(vec![0; 1000])), token));
            a.poll();
        }
        a.rail.set_streaming(false);
        drive(&mut a, &mut b, |a, _| a.reads.len() == 300);
    }
}

/// As efa's rails are, whatever the provider.
mod with_senders {
    use super::*;
    use crate::{
        memory::{
            Borrowed, Buffer,
            cache::{CacheEntry, Caching},
        },
        rail::{
            Registration,
            fabric::Senders,
            reopen::{Reopener, SenderId},
            tests::{contents, fill, for_a_while},
        },
    };

    /// Each is like an efa rail before libfabric 2.5, whose senders must be flushed to close.
    fn opener() -> impl Fn(usize) -> FabricRail {
        let open = super::opener();
        move |number| {
            let mut rail = open(number);
            let domain = rail.registrar.lock().domain();
            rail.senders = Some(Senders::new(domain, Reopener::new(true)).unwrap());
            rail
        }
    }

    conformance!(opener());

    fn senders(end: &End<FabricRail>) -> Vec<SenderId> {
        end.rail.senders.as_ref().unwrap().open.iter().map(|sender| sender.id).collect()
    }

    #[test]
    fn a_failed_read_is_held_until_its_sender_closes_and_the_next_sender_works() {
        let open = opener();
        let (mut a, mut b) = pair(&open);
        let (address, first) = (a.rail.address(), senders(&a));
        let (source, target) = (whole(&buffer(vec![1; 100])), buffer(vec![0; 100]));
        let remote = b.expose(&source).unwrap();
        let wrong = Remote { key: remote.key ^ 0x5500, ..remote };
        drive(&mut a, &mut b, |a, _| a.try_read(wrong, &whole(&target), 0));
        drive(&mut a, &mut b, |a, _| !a.broken.is_empty());
        assert!(a.stopped.is_empty() && Arc::strong_count(&target) == 2);

        drive(&mut a, &mut b, |a, _| a.stopped == [0]);
        assert_eq!(Arc::strong_count(&target), 1);
        assert!(senders(&a).len() == 1 && senders(&a) != first && a.rail.address() == address);
        drive(&mut a, &mut b, |a, _| a.try_read(remote, &whole(&target), 1));
        drive(&mut a, &mut b, |a, _| a.reads == [1]);
        assert_eq!(contents(target), [1; 100]);
        greet(&mut a, &mut b);
        greet(&mut b, &mut a);
    }

    #[test]
    fn abandoning_a_holder_frees_our_memory_and_its_port_while_another_peer_loses_nothing() {
        let open = opener();
        let (mut reader, mut holder) = pair(&open);
        if reader.rail.provider != Provider::Tcp {
            return;
        }
        greet(&mut reader, &mut holder);
        let (source, target) = (whole(&buffer(vec![1; 100])), buffer(vec![0; 100]));
        let remote = holder.expose(&source).unwrap();
        assert!(reader.try_read(remote, &whole(&target), 0));
        let lost = reader.peer;
        reader.rail.abandon(lost);

        let mut other = End::new(open(2), &reader.rail.address());
        reader.peer = reader.rail.connect(&other.rail.address()).unwrap();
        let mut sent = 0;
        drive(&mut reader, &mut other, |reader, _| {
            sent += usize::from(reader.try_send(b"tick"));
            reader.forgotten == [lost]
        });
        assert!(reader.stopped == [0] && Arc::strong_count(&target) == 1);
        drive(&mut reader, &mut other, |_, other| other.messages.len() >= sent);
        assert!(sent > 0 && other.messages.len() == sent && reader.broken.is_empty());
        assert_eq!(reader.rail.connect(&open(3).address()), Ok(lost));
    }

    #[test]
    fn a_callers_array_is_read_into_only_if_no_frozen_peer_can_keep_a_sender_open() {
        let mut array = [0_u8; 100];
        let bytes = &raw mut array[..];
        // SAFETY: the array outlives the entry and the rails.
        let _entry = unsafe { CacheEntry::new(bytes, Caching::Explicit { is_writable: true }) };
        let open = opener();
        let (mut a, mut b) = pair(&open);
        let source = whole(&buffer(vec![1; 100]));
        let remote = b.expose(&source).unwrap();
        let target = whole(&Arc::new(Buffer::borrowed(Arc::new(Borrowed::new(bytes)), 100)));
        until(|| {
            a.poll();
            matches!(a.rail.register(&target), Registration::Ready(_))
        });
        assert_eq!(a.rail.read(a.peer, remote, &target, 0), Err(Refusal::Unsuitable));

        let domain = a.rail.registrar.lock().domain();
        a.rail.senders = Some(Senders::new(domain, Reopener::new(false)).unwrap());
        a.peer = a.rail.connect(&b.rail.address()).unwrap();
        drive(&mut a, &mut b, |a, _| a.try_read(remote, &target, 0));
        drive(&mut a, &mut b, |a, _| a.reads == [0]);
        assert_eq!(array, [1; 100]);
    }

    #[test]
    fn a_sender_is_not_closed_while_a_frozen_peer_has_yet_to_take_its_messages() {
        let open = opener();
        let (mut a, mut frozen) = pair(&open);
        if a.rail.provider != Provider::Tcp {
            return;
        }
        greet(&mut a, &mut frozen);
        let first = senders(&a)[0];
        let sent = fill(&mut a);
        a.rail.abandon(a.peer);
        until(|| {
            a.poll();
            senders(&a).len() == 2
        });
        for_a_while(|| a.poll());
        assert_eq!(senders(&a)[0], first);
        drive(&mut a, &mut frozen, |a, _| a.forgotten == [a.peer]);
        assert!(!senders(&a).contains(&first));
        drive(&mut a, &mut frozen, |_, frozen| frozen.messages.len() == sent.len());
    }
}

/// tcp stands in for a verbs device that never fails an operation, or for an unreachable one.
mod abandoning_as_over_verbs {
    use std::time::Instant;

    use super::*;
    use crate::rail::LAST_MESSAGES;

    fn abandon_until_overdue(end: &mut End<FabricRail>) {
        end.rail.provider = Provider::Verbs;
        end.rail.abandon(end.peer);
        let since = Instant::now();
        until(|| {
            end.poll();
            since.elapsed() > 2 * LAST_MESSAGES
        });
        assert!(end.stopped.is_empty() && end.forgotten.is_empty());
        end.rail.connection(end.peer).deadline = Some(Instant::now());
        until(|| {
            end.poll();
            end.forgotten == [end.peer]
        });
    }

    #[test]
    fn reads_that_never_end_are_stopped() {
        let open = opener();
        let (mut reader, mut holder) = pair(&open);
        if reader.rail.provider != Provider::Tcp {
            return;
        }
        greet(&mut reader, &mut holder);
        let (source, target) = (whole(&buffer(vec![1; 100])), buffer(vec![0; 100]));
        let remote = holder.expose(&source).unwrap();
        assert!(reader.try_read(remote, &whole(&target), 0));
        abandon_until_overdue(&mut reader);
        assert!(reader.stopped == [0] && Arc::strong_count(&target) == 1);
    }

    #[test]
    fn the_port_of_a_peer_that_was_never_reached_is_used_again() {
        let open = opener();
        let (mut a, _frozen) = pair(&open);
        if a.rail.provider != Provider::Tcp {
            return;
        }
        assert!(!a.try_send(b"hello"));
        abandon_until_overdue(&mut a);
        assert_eq!(a.rail.connect(&open(2).address()), Ok(a.peer));
    }

    #[test]
    fn a_new_peer_at_the_same_address_keeps_its_connection() {
        let open = opener();
        let (mut a, mut b) = pair(&open);
        if a.rail.provider != Provider::Tcp {
            return;
        }
        greet(&mut a, &mut b);
        let successor = a.rail.connect(&b.rail.address()).unwrap();
        abandon_until_overdue(&mut a);
        assert_eq!(a.rail.send(successor, b"at once"), Ok(()));
    }
}

#[test]
fn a_wrong_key_stops_the_read_and_the_port_recovers() {
    let open = opener();
    let (mut a, mut b) = pair(&open);
    let (source, target) = (whole(&buffer(vec![1; 100])), whole(&buffer(vec![0; 100])));
    let remote = b.expose(&source).unwrap();
    let wrong = Remote { key: remote.key ^ 0x5500, ..remote };
    drive(&mut a, &mut b, |a, _| a.try_read(wrong, &target, 0));
    drive(&mut a, &mut b, |a, _| !a.broken.is_empty());
    assert!(a.reads.is_empty());
    if !a.rail.provider.stops_on_failure() {
        drive(&mut a, &mut b, |a, _| !a.stopped.is_empty());
    }
    assert_eq!(a.stopped, [0]);
    // The provider takes a moment to drop the broken connection, and what is sent until then is lost.
    drive(&mut a, &mut b, |a, b| {
        _ = a.rail.send(a.peer, b"probe");
        !b.messages.is_empty()
    });
    drive(&mut a, &mut b, |a, _| a.try_read(remote, &target, 1));
    drive(&mut a, &mut b, |a, _| a.reads == [1]);
}

/// More than the sockets hold, so that reads of it stop halfway when one end is not polled.
const LONG: usize = 64 << 20;

#[test]
fn the_poll_after_abandoning_a_frozen_holder_lets_go_of_our_memory() {
    let open = opener();
    let (mut reader, mut holder) = pair(&open);
    if reader.rail.provider != Provider::Tcp {
        return;
    }
    greet(&mut reader, &mut holder);
    let (source, target) = (whole(&buffer(vec![1; LONG])), buffer(vec![0; LONG]));
    let remote = holder.expose(&source).unwrap();
    assert!((0..3).all(|token| reader.try_read(remote, &whole(&target), token)));
    for _ in 0..3 {
        holder.poll();
        reader.poll();
    }
    assert!(reader.reads.is_empty() && Arc::strong_count(&target) == 4);

    reader.rail.abandon(reader.peer);
    reader.poll();
    assert_eq!(Arc::strong_count(&target), 1);
    assert_eq!(reader.forgotten, [reader.peer]);
    assert!(reader.broken.is_empty() && reader.closed.is_empty());

    // The holder wakes and calls again, and the old port serves the next peer.
    drive(&mut reader, &mut holder, |_, holder| !holder.closed.is_empty());
    greet(&mut holder, &mut reader);
    assert_eq!(reader.rail.connect(&open(2).address()), Ok(reader.peer));
}

#[test]
fn an_abandoned_reader_is_served_no_further() {
    let open = opener();
    let (mut reader, mut holder) = pair(&open);
    if reader.rail.provider != Provider::Tcp {
        return;
    }
    greet(&mut reader, &mut holder);
    let (source, target) = (whole(&buffer(vec![1; LONG])), buffer(vec![0; LONG]));
    let remote = holder.expose(&source).unwrap();
    assert!(reader.try_read(remote, &whole(&target), 0));
    holder.poll();
    holder.rail.abandon(holder.peer);
    until(|| {
        holder.poll();
        !holder.forgotten.is_empty()
    });
    assert_eq!(holder.rail.endpoint.receives_at_risk(), 0);
    drive(&mut reader, &mut holder, |reader, _| reader.stopped == [0]);
    assert!(reader.reads.is_empty());
}

/// The provider reports no failure for a read whose request it could not send.
#[test]
fn a_read_on_a_connection_that_has_just_ended_is_stopped() {
    let open = opener();
    let (mut reader, mut holder) = pair(&open);
    if reader.rail.provider != Provider::Tcp {
        return;
    }
    greet(&mut reader, &mut holder);
    let (source, target) = (whole(&buffer(vec![1; 1 << 20])), buffer(vec![0; 1 << 20]));
    let remote = holder.expose(&source).unwrap();
    drop(holder);
    // The first request draws a reset, on which the others fail.
    assert!((0..4).all(|token| reader.try_read(remote, &whole(&target), token)));
    reader.sleep_until(|reader| reader.stopped.len() == 4);
    assert_eq!(Arc::strong_count(&target), 1);
}

#[test]
fn a_poll_has_no_favourite_among_senders() {
    const WINDOW: usize = 64;
    let open = opener();
    let (mut a, mut first) = pair(&open);
    if a.rail.provider == Provider::Tcp {
        let mut last = End::new(open(2), &a.rail.address());
        [&mut first, &mut last].into_iter().for_each(|sender| greet(sender, &mut a));
        for (sender, message) in [(&mut first, b"early"), (&mut last, b"later")] {
            assert!((0..WINDOW).all(|_| sender.try_send(message)));
        }
        // Long enough for loopback to deliver. A poll that came sooner would rightly find less.
        std::thread::sleep(std::time::Duration::from_millis(300));
        a.poll();
        assert_eq!(a.messages.len(), 2 * WINDOW);
    }
}

#[test]
fn only_over_tcp_that_paces_is_a_read_cut_where_its_operation_would_end_in_a_tiny_packet() {
    const KIB: usize = 1 << 10;
    let open = opener();
    let (mut a, mut b) = pair(&open);
    let fitted = |a: &End<FabricRail>, kib| a.rail.fit_read(a.peer, kib * KIB) / KIB;
    a.rail.is_paced = false;
    assert_eq!(fitted(&a, 1024), 1024);
    if a.rail.provider != Provider::Tcp {
        return;
    }
    a.rail.is_paced = true;
    assert_eq!([1024, 1000, 32].map(|kib| fitted(&a, kib)), [992, 1000, 32]);

    greet(&mut a, &mut b);
    let source = whole(&buffer(vec![1; 32 * KIB]));
    let remote = b.expose(&source).unwrap();
    // The first goes alone, and the others wait for a fourth.
    for token in 0..4 {
        assert_eq!(fitted(&a, 32), 32);
        assert!(a.try_read(remote, &whole(&buffer(vec![0; 32 * KIB])), token));
    }
    assert_eq!([32, 16, 96].map(|kib| fitted(&a, kib)), [16, 16, 64]);
    drive(&mut a, &mut b, |a, _| a.reads.len() == 4);
}

#[test]
fn a_long_read_does_not_overtake_a_short_one_that_waits() {
    let open = opener();
    let (mut a, mut b) = pair(&open);
    if a.rail.provider == Provider::Tcp {
        greet(&mut a, &mut b);
        let source = whole(&buffer(vec![1; 500_000]));
        let remote = b.expose(&source).unwrap();
        for (token, len) in (0..).zip([500_000, 100, 500_000]) {
            assert!(a.try_read(remote, &whole(&buffer(vec![0; len])), token));
        }
        drive(&mut a, &mut b, |a, _| a.reads.len() == 3);
        assert_eq!(a.reads, [0, 1, 2]);
    }
}

#[test]
fn the_keys_that_we_choose_vary_in_every_bit() {
    let open = opener();
    let (mut a, _b) = pair(&open);
    if a.rail.provider == Provider::Tcp {
        let spans = Vec::from_iter((0..64).map(|_| whole(&buffer(vec![0; 100]))));
        let keys = Vec::from_iter(spans.iter().map(|s| a.expose(s).unwrap().key));
        assert_eq!(keys.iter().fold(0, |varied, key| varied | (key ^ keys[0])), u64::MAX);
    }
}

#[test]
fn a_peer_with_other_buffers_is_refused_with_the_cure() {
    let open = opener();
    let mut rail = open(0);
    let mut address = rail.address();
    address[..4].copy_from_slice(&512_u32.to_le_bytes());
    assert!(rail.connect(&address).unwrap_err().contains("FI_OFI_RXM_BUFFER_SIZE=512"));
    assert!(rail.connect(&[]).is_err());
}

/// Under a low limit, tensors must leave the room that the provider locks at its first send.
#[test]
fn memory_is_registered_up_to_the_limit_and_messages_still_flow() {
    const BLOCK: usize = 128 << 10;
    const TOTAL: usize = 16 << 20;
    let open = opener();
    let (mut a, mut b) = pair(&open);
    let spans: Vec<_> = (0..TOTAL / BLOCK).map(|_| whole(&buffer(vec![0; BLOCK]))).collect();
    let refused = spans.iter().filter(|span| a.expose(span).is_none());
    let refused = refused.last();
    match ofi::locked_memory_limit().filter(|_| a.rail.provider.locks_memory()) {
        None => assert!(refused.is_none()),
        Some(limit) if limit <= TOTAL => {
            let anywhere = Remote::new(0, 0);
            assert_eq!(
                a.rail.read(a.peer, anywhere, refused.unwrap(), 0),
                Err(Refusal::Unsuitable)
            );
            let third =
                FabricRail::open(&nics()[0], None, &Pool::new(PoolOptions::default()), None);
            let why = third.err().unwrap();
            assert!(
                why.contains(&format!("{} KiB", limit >> 10)) && why.contains("ulimit -l"),
                "{why}"
            );
        }
        Some(_) => {}
    }
    greet(&mut a, &mut b);
    greet(&mut b, &mut a);
}
