//! What every kind of rail must do. A kind runs these with [`conformance!`].

use std::{
    ops::Range,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use super::{Event, Port, Rail, Refusal, Registration, Remote, Rest, Watch};
use crate::memory::{Buffer, Memory, Span};

/// Defines a test for each check. `$open` is called once in each, and returns a function that
/// opens the rail with a given number.
macro_rules! conformance {
    ($open:expr) => {
        $crate::rail::tests::conformance!($open =>
            messages_arrive_once_and_whole
            a_message_can_come_from_a_stranger
            reads_fill_their_span_and_nothing_else
            a_full_rail_is_busy_and_loses_nothing
            a_frozen_peer_blocks_no_other
            a_sleeper_wakes_to_connect_receive_and_serve_reads
            an_idle_rail_sleeps
            a_freed_block_is_let_go
            a_sent_message_outlives_its_sender
            a_read_from_a_dropped_peer_never_completes
            a_dead_address_leaves_the_rail_working
        );
    };
    ($open:expr => $($check:ident)*) => {
        $(#[test]
        fn $check() {
            $crate::rail::tests::$check(&$open);
        })*
    };
}
pub(super) use conformance;

/// Only a hang takes this long, even in an emulator.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long to watch for something that must not happen.
const A_WHILE: Duration = Duration::from_millis(300);
/// Small enough for two to be registered under a locked-memory limit of 8 MiB.
const SMALL: usize = 256 << 10;

/// A rail, and what has happened on it.
pub(super) struct End<R> {
    pub rail: R,
    /// The other end of the pair.
    pub peer: Port,
    pub messages: Vec<Vec<u8>>,
    pub reads: Vec<u64>,
    pub confirmed: Vec<u64>,
    pub stopped: Vec<u64>,
    pub broken: Vec<Port>,
    pub closed: Vec<Port>,
    pub forgotten: Vec<Port>,
}

impl<R: Rail> End<R> {
    pub fn new(mut rail: R, peer: &[u8]) -> Self {
        let peer = rail.connect(peer).unwrap();
        Self {
            rail,
            peer,
            messages: Vec::new(),
            reads: Vec::new(),
            confirmed: Vec::new(),
            stopped: Vec::new(),
            broken: Vec::new(),
            closed: Vec::new(),
            forgotten: Vec::new(),
        }
    }

    pub fn poll(&mut self) {
        self.rail.poll(&mut |event| match event {
            Event::Message(message) => self.messages.push(message.to_vec()),
            Event::Read(token) => self.reads.push(token),
            Event::ConfirmedRead(token) => {
                self.reads.push(token);
                self.confirmed.push(token);
            }
            Event::ReadStopped(token) => self.stopped.push(token),
            Event::Broken(port, _) | Event::NotListening(port, _) | Event::Dead(port, _) => {
                self.broken.push(port);
            }
            Event::Registered | Event::Served | Event::Blocked(_) => {}
            Event::Closed(port) => self.closed.push(port),
            Event::Forgotten(port) => self.forgotten.push(port),
        });
    }

    pub fn try_send(&mut self, message: &[u8]) -> bool {
        accepted(self.rail.send(self.peer, message))
    }

    fn register(&mut self, span: &Span) {
        while let Registration::Pending(_) = self.rail.register(span) {
            self.poll();
            thread::yield_now();
        }
    }

    pub fn expose(&mut self, span: &Span) -> Option<Remote> {
        self.register(span);
        self.rail.expose(self.peer, span)
    }

    pub fn try_read(&mut self, source: Remote, into: &Span, token: u64) -> bool {
        self.register(into);
        accepted(self.rail.read(self.peer, source, into, token))
    }

    /// Sleeps as the driver would. Returns false if `limit` passed with the descriptor quiet.
    fn sleep(&mut self, limit: Duration) -> bool {
        let mut watch = Watch::default();
        match self.rail.rest(&mut watch) {
            Rest::NotYet => {}
            Rest::For(nap) => thread::sleep(nap),
            Rest::Polled => thread::yield_now(),
            Rest::OnWatch => return watch.wait(limit),
        }
        true
    }

    pub fn sleep_until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        until(|| {
            self.poll();
            done(self) || {
                assert!(self.sleep(PATIENCE), "the rail never woke");
                false
            }
        });
    }
}

fn accepted(answer: Result<(), Refusal>) -> bool {
    assert!(matches!(answer, Ok(()) | Err(Refusal::Busy)), "{answer:?}");
    answer.is_ok()
}

pub(super) fn until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "no progress");
    }
}

pub(super) fn for_a_while(mut step: impl FnMut()) {
    let start = Instant::now();
    while start.elapsed() < A_WHILE {
        step();
    }
}

pub(super) fn pair<R: Rail>(open: &impl Fn(usize) -> R) -> (End<R>, End<R>) {
    let (a, b) = (open(0), open(1));
    let (at_a, at_b) = (a.address(), b.address());
    (End::new(a, &at_b), End::new(b, &at_a))
}

/// Polls both ends until `done`.
pub(super) fn drive<R: Rail>(
    a: &mut End<R>,
    b: &mut End<R>,
    mut done: impl FnMut(&mut End<R>, &mut End<R>) -> bool,
) {
    until(|| {
        done(a, b) || {
            a.poll();
            b.poll();
            false
        }
    });
}

/// Sends one message from `a`, and waits until both ends are done with it.
pub(super) fn greet<R: Rail>(a: &mut End<R>, b: &mut End<R>) {
    drive(a, b, |a, _| a.try_send(b"hello"));
    drive(a, b, |a, b| !b.messages.is_empty() && !a.rail.is_sending(a.peer));
    assert_eq!(std::mem::take(&mut b.messages), [b"hello"]);
}

/// Bytes that differ with their place and with `seed`.
pub(super) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

pub(super) fn buffer(bytes: Vec<u8>) -> Arc<Buffer> {
    Arc::new(Buffer::whole(Memory::writable(bytes, |bytes| bytes)))
}

pub(super) fn whole(buffer: &Arc<Buffer>) -> Span {
    Span::new(buffer.clone(), 0..buffer.len())
}

pub(super) fn contents(buffer: Arc<Buffer>) -> Vec<u8> {
    let buffer = Arc::into_inner(buffer).expect("the rail still holds a span");
    // SAFETY: the buffer is ours alone.
    unsafe { std::slice::from_raw_parts(buffer.pointer(0..buffer.len()), buffer.len()) }.to_vec()
}

fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

/// Sends full messages until the rail has stayed busy for a while, and returns them.
pub(super) fn fill<R: Rail>(end: &mut End<R>) -> Vec<Vec<u8>> {
    let (mut sent, mut last) = (Vec::new(), Instant::now());
    let size = end.rail.sizes().message;
    while last.elapsed() < A_WHILE {
        let message = pattern(sent.len(), size);
        if end.try_send(&message) {
            sent.push(message);
            last = Instant::now();
        }
        assert!(sent.len() * size < 256 << 20, "the rail takes messages without bound");
        end.poll();
    }
    sent
}

pub(super) fn messages_arrive_once_and_whole<R: Rail>(open: &impl Fn(usize) -> R) {
    let (mut a, mut b) = pair(open);
    let longest = a.rail.sizes().message;
    let lengths = [1, 8, 64, 65, 1000, longest - 1, longest].into_iter().cycle();
    let sent: Vec<_> =
        lengths.take(500).enumerate().map(|(seed, len)| pattern(seed, len)).collect();
    // Both ends start at once, so their connections cross.
    let mut unsent = [sent.iter().peekable(), sent.iter().peekable()];
    drive(&mut a, &mut b, |a, b| {
        for (end, unsent) in [&mut *a, &mut *b].into_iter().zip(&mut unsent) {
            while unsent.next_if(|message| end.try_send(message)).is_some() {}
        }
        a.messages.len() >= sent.len() && b.messages.len() >= sent.len()
    });
    let sent = sorted(sent);
    assert!(sorted(a.messages) == sent && sorted(b.messages) == sent);
}

pub(super) fn a_message_can_come_from_a_stranger<R: Rail>(open: &impl Fn(usize) -> R) {
    let mut listener = open(0);
    let mut stranger = End::new(open(1), &listener.address());
    let (mut sent, mut heard) = (false, None);
    until(|| {
        sent = sent || stranger.try_send(b"hello");
        stranger.poll();
        listener.poll(&mut |event| heard = Some(matches!(event, Event::Message(b"hello"))));
        heard.is_some()
    });
    assert_eq!(heard, Some(true));
}

pub(super) fn reads_fill_their_span_and_nothing_else<R: Rail>(open: &impl Fn(usize) -> R) {
    const SKIPPED: usize = 7;
    let (mut a, mut b) = pair(open);
    let theirs = pattern(1, SMALL);
    let source = Arc::new(Buffer::whole(Memory::read_only(theirs.clone())));
    let exposed = Span::new(source, SKIPPED..SMALL);
    let remote = b.expose(&exposed).unwrap();

    let (target, mut expected) = (buffer(vec![0; SMALL]), vec![0; SMALL]);
    let longest = a.rail.sizes().chunk.min(SMALL / 2);
    let pieces: [Range<usize>; 3] = [0..1, 3..5000, 6001..6001 + longest];
    for (token, piece) in (0..).zip(pieces) {
        expected[piece.clone()].copy_from_slice(&theirs[SKIPPED..][piece.clone()]);
        let from = Remote { address: remote.address + piece.start as u64, ..remote };
        let into = Span::new(target.clone(), piece);
        drive(&mut a, &mut b, |a, _| a.try_read(from, &into, token));
    }
    drive(&mut a, &mut b, |a, _| a.reads.len() == 3);
    assert_eq!(sorted(a.reads), [0, 1, 2]);
    assert!(contents(target) == expected);
}

pub(super) fn a_full_rail_is_busy_and_loses_nothing<R: Rail>(open: &impl Fn(usize) -> R) {
    let (mut a, mut b) = pair(open);
    greet(&mut a, &mut b);
    let sent = fill(&mut a);
    drive(&mut a, &mut b, |a, b| b.messages.len() >= sent.len() && !a.rail.is_sending(a.peer));
    assert!(sorted(std::mem::take(&mut b.messages)) == sorted(sent));
    greet(&mut a, &mut b);
}

/// The only check with three rails, which is one too many for verbs with 8 MiB of locked memory.
pub(super) fn a_frozen_peer_blocks_no_other<R: Rail>(open: &impl Fn(usize) -> R) {
    let (mut a, mut frozen) = pair(open);
    greet(&mut a, &mut frozen);
    fill(&mut a);
    let mut third = End::new(open(2), &a.rail.address());
    a.peer = a.rail.connect(&third.rail.address()).unwrap();
    greet(&mut a, &mut third);
}

pub(super) fn a_sleeper_wakes_to_connect_receive_and_serve_reads<R: Rail>(
    open: &impl Fn(usize) -> R,
) {
    let (mut a, mut b) = pair(open);
    let (source, target) = (whole(&buffer(pattern(1, SMALL))), buffer(vec![0; SMALL]));
    let remote = b.expose(&source).unwrap();
    let into = Span::new(target.clone(), 0..a.rail.sizes().chunk.min(SMALL));
    thread::scope(|scope| {
        scope.spawn(|| {
            b.sleep_until(|b| !b.messages.is_empty());
            b.sleep_until(|b| b.try_send(b"pong"));
            b.sleep_until(|b| b.messages.len() == 2);
            b.sleep_until(|b| b.try_send(b"bye"));
            b.sleep_until(|b| !b.rail.is_sending(b.peer));
        });
        thread::sleep(A_WHILE);
        a.sleep_until(|a| a.try_send(b"ping"));
        a.sleep_until(|a| !a.messages.is_empty());
        // More than a socket holds, and not taken at first, so the server must wait for room.
        for token in 0..48 {
            a.sleep_until(|a| a.try_read(remote, &into, token));
        }
        thread::sleep(A_WHILE);
        a.sleep_until(|a| a.reads.len() == 48);
        a.sleep_until(|a| a.try_send(b"done"));
        a.sleep_until(|a| a.messages.len() == 2);
    });
    let len = into.len();
    drop(into);
    assert!(contents(target)[..len] == pattern(1, SMALL)[..len]);
}

/// A descriptor that stayed readable would turn the driver's sleep into a spin.
pub(super) fn an_idle_rail_sleeps<R: Rail>(open: &impl Fn(usize) -> R) {
    let settle = |end: &mut End<R>| {
        until(|| {
            end.poll();
            matches!(end.rail.rest(&mut Watch::default()), Rest::For(_) | Rest::Polled)
                || !end.sleep(A_WHILE)
        });
    };
    let (mut a, mut b) = pair(open);
    settle(&mut a);
    greet(&mut a, &mut b);
    settle(&mut a);
    settle(&mut b);
    drop(b);
    settle(&mut a);
    assert!(a.messages.is_empty());
}

pub(super) fn a_freed_block_is_let_go<R: Rail>(open: &impl Fn(usize) -> R) {
    let (mut a, mut b) = pair(open);
    // Together these pass any small limit on locked memory.
    for token in 0..40 {
        let bytes: Arc<[u8]> = pattern(token, SMALL).into();
        let source = whole(&Arc::new(Buffer::whole(Memory::read_only(bytes.clone()))));
        let remote = b.expose(&source).unwrap();
        let target = buffer(vec![0; 100]);
        drive(&mut a, &mut b, |a, _| a.try_read(remote, &whole(&target), 0));
        drive(&mut a, &mut b, |a, _| a.reads.pop().is_some());
        assert_eq!(contents(target), bytes[..100]);
        drop(source);
        drive(&mut a, &mut b, |_, _| Arc::strong_count(&bytes) == 1);
    }
}

pub(super) fn a_sent_message_outlives_its_sender<R: Rail>(open: &impl Fn(usize) -> R) {
    let (mut a, mut b) = pair(open);
    greet(&mut a, &mut b);
    drive(&mut a, &mut b, |a, _| a.try_send(b"farewell"));
    for_a_while(|| a.poll());
    drive(&mut a, &mut b, |a, _| !a.rail.is_sending(a.peer));
    drop(a);
    b.sleep_until(|b| !b.messages.is_empty());
    assert_eq!(b.messages, [b"farewell"]);
}

pub(super) fn a_read_from_a_dropped_peer_never_completes<R: Rail>(open: &impl Fn(usize) -> R) {
    let (mut a, mut b) = pair(open);
    greet(&mut a, &mut b);
    let (source, target) = (whole(&buffer(pattern(1, 100))), buffer(vec![0; 100]));
    let remote = b.expose(&source).unwrap();
    drop(b);
    // A peer may die in silence, so any answer will do.
    a.register(&whole(&target));
    let _ = a.rail.read(a.peer, remote, &whole(&target), 0);
    for_a_while(|| a.poll());
    assert!(a.reads.is_empty() && a.broken.iter().all(|&port| port == a.peer));
    drop(a);
    assert_eq!(contents(target), [0; 100]);
}

pub(super) fn a_dead_address_leaves_the_rail_working<R: Rail>(open: &impl Fn(usize) -> R) {
    let mut rail = open(0);
    let dead = rail.connect(&open(1).address()).unwrap();
    for_a_while(|| {
        let _ = rail.send(dead, b"anyone there?");
        rail.poll(&mut |event| match event {
            Event::Broken(port, _) | Event::NotListening(port, _) | Event::Dead(port, _) => {
                assert_eq!(port, dead);
            }
            Event::Blocked(_) => {}
            _ => panic!("{event:?}"),
        });
    });
    rail.abandon(dead);
    let mut b = End::new(open(1), &rail.address());
    let mut a = End::new(rail, &b.rail.address());
    greet(&mut a, &mut b);
}
