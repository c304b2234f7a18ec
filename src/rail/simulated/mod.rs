//! An in-memory rail that is as unkind as EFA may be, by the throw of a seeded die.
//!
//! Messages hold 8 KiB, and arrive in any order or not at all. Reads land in any order, and one
//! that has failed may land long after. Queues are short, any call may be refused as busy, a read
//! may be cut short, and a key outlives its use. Memory is registered slowly, in short windows, and
//! some of it not at all. On some networks a read moves only when its holder is polled.
//!
//! Some networks have the [`ordered`] delivery of libfabric's efa provider instead.

mod ordered;

use std::{ops::Range, sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;

use self::ordered::{Place, Senders, Streams};
use super::{
    Event, Port, Rail, Refusal, Registration, Remote, Rest, Sizes, Traffic, Watch, reopen::SenderId,
};
use crate::{
    memory::{Memory, Span},
    mover::{Lookup, Registry, Window},
};

const MESSAGE: usize = 8 << 10;
/// What is on its way arrives within this many polls, unless the way is cut.
const MAX_DELAY: u8 = 3;

/// What all the rails of one simulation share. Their addresses count up from 0.
#[derive(Clone)]
pub(crate) struct Network(Arc<Mutex<State>>);

struct State {
    die: Rng,
    now: Duration,
    delivery: Delivery,
    /// The longest read.
    chunk: usize,
    min_read: usize,
    window: usize,
    /// The chance that a poll ends the registration under way.
    registering: f32,
    /// Whether a read needs a poll by its holder, as EFA's emulated ones do.
    are_reads_emulated: bool,
    /// How many messages, and how many reads, a rail can have on their way to one peer.
    queue: usize,
    /// The chance that a call is refused for no reason.
    busy: f32,
    /// The chance that a message or read fails on a way that is open.
    loss: f32,
    /// The chance that a failed read is not stopped.
    straying: f32,
    /// Whether a rail ever learns that a peer's is gone.
    tells_of_death: bool,
    /// The reader and the holder of each read that has strayed since they were last taken.
    strayed: Vec<(usize, usize)>,
    /// By address. A rail that has been dropped has none.
    endpoints: Vec<Option<Endpoint>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Delivery {
    Unordered,
    Ordered { close_waits_for_peers: bool },
}

#[derive(Default)]
struct Endpoint {
    inbox: Vec<Message>,
    streams: Streams,
    /// By key. None is ever closed, so a late read finds whatever the memory holds by then.
    regions: Vec<(Arc<Memory>, Range<usize>)>,
    polls: u64,
    /// Whether its rail had any, after its last poll.
    has_strays: bool,
    /// By address, whether the way from there to here is cut.
    is_cut_from: Vec<bool>,
}

struct Message {
    from: usize,
    bytes: Vec<u8>,
    delay: u8,
    /// Where delivery is ordered.
    place: Option<Place>,
}

struct Read {
    from: usize,
    source: Remote,
    into: Span,
    token: u64,
    delay: u8,
    /// How often its holder had been polled when it began.
    holders_polls: Option<u64>,
    sender: Option<SenderId>,
}

pub(crate) struct SimulatedRail {
    network: Network,
    address: usize,
    /// With each region's key.
    registry: Registry<u64>,
    reads: Vec<Read>,
    /// Reads that have failed, and can land for as long as the rail lives.
    strays: Vec<Read>,
    /// Ports whose messages have failed since the last poll.
    broken: Vec<Port>,
    /// Where delivery is ordered.
    senders: Option<Senders>,
}

impl Network {
    /// A network that has yet to lose anything.
    pub fn new(seed: u64) -> Self {
        let mut die = Rng::with_seed(seed);
        Self(Arc::new(Mutex::new(State {
            chunk: 16 << die.u8(10..15),
            min_read: die.choice([2 << 10, 16 << 10, 256 << 10]).unwrap(),
            window: die.choice([50_000, 1 << 20, usize::MAX]).unwrap(),
            registering: die.choice([0.2, 1.0]).unwrap(),
            are_reads_emulated: die.bool(),
            queue: 8 << die.u8(..5),
            busy: die.f32() / 3.0,
            loss: 0.0,
            straying: die.choice([0.0, 0.5]).unwrap(),
            tells_of_death: die.bool(),
            now: Duration::ZERO,
            delivery: match die.u8(..6) {
                0 => Delivery::Ordered { close_waits_for_peers: false },
                1 => Delivery::Ordered { close_waits_for_peers: true },
                _ => Delivery::Unordered,
            },
            strayed: Vec::new(),
            endpoints: Vec::new(),
            die,
        })))
    }

    pub fn rail(&self) -> SimulatedRail {
        let mut state = self.0.lock();
        state.endpoints.push(Some(Endpoint::default()));
        SimulatedRail {
            network: self.clone(),
            address: state.endpoints.len() - 1,
            registry: Registry::new(state.window),
            reads: Vec::new(),
            strays: Vec::new(),
            broken: Vec::new(),
            senders: match state.delivery {
                Delivery::Unordered => None,
                Delivery::Ordered { close_waits_for_peers } => {
                    Some(Senders::new(close_waits_for_peers))
                }
            },
        }
    }

    pub fn set_time(&self, now: Duration) {
        self.0.lock().now = now;
    }

    /// Whether the rail at `address` holds the memory of a read that closing a sender would stop.
    pub fn has_unstopped_reads(&self, address: usize) -> bool {
        let state = &mut *self.0.lock();
        state.delivery != Delivery::Unordered && state.endpoint(address).has_strays
    }

    pub fn set_loss(&self, chance: f32) {
        self.0.lock().loss = chance;
    }

    /// Cuts the ways from one address to another that `is_cut` names, and mends the rest.
    pub fn set_cuts(&self, is_cut: impl Fn(usize, usize) -> bool) {
        let endpoints = &mut self.0.lock().endpoints;
        let addresses = 0..endpoints.len();
        for (to, endpoint) in endpoints.iter_mut().enumerate() {
            if let Some(endpoint) = endpoint {
                endpoint.is_cut_from = addresses.clone().map(|from| is_cut(from, to)).collect();
            }
        }
    }

    /// The addresses at both ends of each read that has strayed since the last call.
    pub fn take_strayed(&self) -> Vec<(usize, usize)> {
        std::mem::take(&mut self.0.lock().strayed)
    }
}

impl State {
    fn throw(&mut self, chance: f32) -> bool {
        self.die.f32() < chance
    }

    fn endpoint(&mut self, address: usize) -> &mut Endpoint {
        self.endpoints[address].as_mut().expect("its rail is alive")
    }

    fn is_open(&self, from: usize, to: usize) -> bool {
        self.endpoints[to].as_ref().is_some_and(|to| to.is_cut_from.get(from) != Some(&true))
    }

    fn is_open_both_ways(&self, a: usize, b: usize) -> bool {
        self.is_open(a, b) && self.is_open(b, a)
    }

    /// Decides whether a call is accepted, with `queued` of its kind already on their way.
    fn admit(&mut self, from: usize, to: usize, queued: usize) -> Result<(), Refusal> {
        if queued >= self.queue || self.throw(self.busy) {
            Err(Refusal::Busy)
        } else if !self.is_open(from, to) && self.throw(0.2) {
            Err(Refusal::Broken("there is no way".into()))
        } else {
            Ok(())
        }
    }

    fn polls(&self, address: usize) -> Option<u64> {
        Some(self.endpoints[address].as_ref()?.polls)
    }

    /// Copies the first `len` bytes of a read whose holder is alive.
    fn land(&mut self, Read { from, source, into, .. }: &Read, len: usize) {
        let (memory, window) = &self.endpoint(*from).regions[source.key as usize];
        let start = window.start + source.address as usize;
        assert!(start + into.len() <= window.end, "a read leaves its region");
        // SAFETY: the source is within memory that the region keeps mapped, and the caller of
        // `read` lets us write the span for as long as we hold it.
        unsafe { memory.as_ptr().add(start).copy_to(into.as_ptr(), len) };
    }

    fn land_in_part(&mut self, read: &Read, reader: usize) {
        if self.is_open_both_ways(reader, read.from) {
            let len = self.die.usize(..=read.into.len());
            self.land(read, len);
        }
    }
}

/// Counts down each item's delay, and takes out those that are due, in any order.
fn take_due<T>(items: &mut Vec<T>, delay: fn(&mut T) -> &mut u8, die: &mut Rng) -> Vec<T> {
    let is_due = |item: &mut T| {
        let left = delay(item);
        let is_due = *left == 0;
        *left = left.saturating_sub(1);
        is_due
    };
    let mut due = Vec::from_iter(items.extract_if(.., is_due));
    die.shuffle(&mut due);
    due
}

impl SimulatedRail {
    fn post_send(&mut self, port: Port, sender: Option<SenderId>, bytes: &[u8], state: &mut State) {
        let place = self.senders.as_mut().zip(sender).map(|(all, id)| all.number_send(id, port));
        let (from, to) = (self.address, port.0 as usize);
        let message =
            Message { from, bytes: bytes.into(), delay: state.die.u8(..MAX_DELAY), place };
        if state.endpoints[to].is_some() && !state.throw(state.loss) {
            state.endpoint(to).inbox.push(message);
        } else if place.is_some() {
            state.complete_send(&message, to, false);
        } else if state.throw(0.3) {
            self.broken.push(port);
        }
    }

    fn deliver_messages(&self, state: &mut State, on_event: &mut dyn FnMut(Event<'_>)) {
        let mut inbox = std::mem::take(&mut state.endpoint(self.address).inbox);
        for message in take_due(&mut inbox, |message| &mut message.delay, &mut state.die) {
            if state.is_open(message.from, self.address) {
                if message.place.is_some() {
                    state.deliver_in_order(message, self.address, on_event);
                } else {
                    on_event(Event::Message(&message.bytes));
                }
            } else if state.throw(0.9) {
                inbox.push(message);
            } else {
                state.complete_send(&message, self.address, false);
            }
        }
        state.endpoint(self.address).inbox = inbox;
    }

    fn finish_reads(&mut self, state: &mut State, on_event: &mut dyn FnMut(Event<'_>)) {
        for read in take_due(&mut self.reads, |read| &mut read.delay, &mut state.die) {
            let (is_open, token) = (state.is_open_both_ways(self.address, read.from), read.token);
            if is_open && state.are_reads_emulated && state.polls(read.from) == read.holders_polls {
                self.reads.push(read);
            } else if is_open && !state.throw(state.loss) {
                state.land(&read, read.into.len());
                self.note_end_of_read(&read, true);
                drop(read);
                on_event(Event::Read(token));
            } else if !is_open && state.throw(0.9) {
                self.reads.push(read);
            } else if read.sender.is_some() {
                self.fail_read_until_closed(read, state, on_event);
            } else if state.throw(state.straying) {
                if state.throw(0.8) {
                    on_event(Event::Broken(Port(read.from as u32), "a read has failed".into()));
                }
                state.strayed.push((self.address, read.from));
                self.strays.push(read);
            } else {
                state.land_in_part(&read, self.address);
                drop(read);
                on_event(Event::ReadStopped(token));
            }
        }
    }

    fn finish_registering(&mut self, state: &mut State, on_event: &mut dyn FnMut(Event<'_>)) {
        if state.throw(state.registering)
            && let Some(window) = self.registry.poll_request()
        {
            let Window { memory, range, .. } = &window;
            let regions = &mut state.endpoint(self.address).regions;
            regions.push((memory.clone(), range.clone()));
            self.registry.handle_answer(&window, Some(regions.len() as u64 - 1));
            on_event(Event::Registered);
        }
    }

    fn report_failures(&mut self, state: &State, on_event: &mut dyn FnMut(Event<'_>)) {
        for port in self.broken.drain(..) {
            let peer = port.0 as usize;
            if state.tells_of_death && state.endpoints[peer].is_none() {
                self.strays.extend(self.reads.extract_if(.., |read| read.from == peer));
                on_event(Event::Dead(port, "it has exited".into()));
            } else {
                on_event(Event::Broken(port, "a message was lost".into()));
            }
        }
    }
}

impl Rail for SimulatedRail {
    fn sizes(&self) -> Sizes {
        let State { chunk, min_read, .. } = *self.network.0.lock();
        Sizes { message: MESSAGE, chunk, min_read, min_private_read: min_read }
    }

    fn address(&self) -> Vec<u8> {
        (self.address as u32).to_le_bytes().into()
    }

    fn connect(&mut self, address: &[u8]) -> Result<Port, String> {
        let port = Port(u32::from_le_bytes(address.try_into().map_err(|_| "a bad address")?));
        if let Some(senders) = &mut self.senders {
            senders.reopener.restore(port);
        }
        Ok(port)
    }

    fn send(&mut self, port: Port, message: &[u8]) -> Result<(), Refusal> {
        assert!(message.len() <= MESSAGE);
        let network = self.network.clone();
        let (state, from, to) = (&mut *network.0.lock(), self.address, port.0 as usize);
        let sender = self.senders.as_mut().map(|senders| senders.choose(port)).transpose()?;
        let inbox = state.endpoints[to].iter().flat_map(|endpoint| &endpoint.inbox);
        state.admit(from, to, inbox.filter(|message| message.from == from).count())?;
        self.post_send(port, sender, message, state);
        Ok(())
    }

    fn abandon(&mut self, port: Port) {
        if let Some(senders) = &mut self.senders {
            senders.reopener.abandon(port);
        }
    }

    fn pins_memory(&self) -> bool {
        true
    }

    /// Which memory is refused goes by its length, which replays.
    fn register(&mut self, span: &Span) -> Registration {
        if Rng::with_seed((span.buffer_len() + self.address) as u64).u8(..8) == 0 {
            return Registration::Refused;
        }
        self.registry.look_up(span).into()
    }

    fn expose(&mut self, _: Port, span: &Span) -> Option<Remote> {
        let Lookup::Found { region, range } = self.registry.look_up(span) else { return None };
        Some(Remote::new(*region, range.start as u64))
    }

    fn fit_read(&self, _: Port, len: usize) -> usize {
        let die = &mut self.network.0.lock().die;
        if die.u8(..8) == 0 { die.usize(1..=len) } else { len }
    }

    fn read(&mut self, port: Port, source: Remote, into: &Span, token: u64) -> Result<(), Refusal> {
        assert_eq!(self.register(into), Registration::Ready(into.len()));
        let (state, from) = (&mut *self.network.0.lock(), port.0 as usize);
        assert!(into.len() <= state.chunk);
        let queued = self.reads.iter().filter(|read| read.from == from).count();
        let sender = self.senders.as_mut().map(|senders| senders.choose(port)).transpose()?;
        state.admit(self.address, from, queued)?;
        if let Some((senders, id)) = self.senders.as_mut().zip(sender) {
            senders.reopener.handle_post(id, port, Traffic::Read);
        }
        let delay = state.die.u8(..MAX_DELAY);
        self.reads.push(Read {
            from,
            source,
            into: into.clone(),
            token,
            delay,
            holders_polls: state.polls(from),
            sender,
        });
        Ok(())
    }

    fn poll(&mut self, on_event: &mut dyn FnMut(Event<'_>)) {
        let network = self.network.clone();
        let state = &mut *network.0.lock();
        state.endpoint(self.address).polls += 1;
        self.finish_registering(state, on_event);
        self.report_failures(state, on_event);
        if let Some(stray) = state.die.choice(&self.strays).filter(|_| state.throw(0.3)) {
            state.land_in_part(stray, self.address);
        }
        self.finish_reads(state, on_event);
        self.deliver_messages(state, on_event);
        self.poll_senders(state, on_event);
        state.endpoint(self.address).has_strays = !self.strays.is_empty();
    }

    fn is_sending(&self, _: Port) -> bool {
        false
    }

    fn rest(&mut self, _: &mut Watch) -> Rest {
        Rest::Polled
    }
}

/// It vanishes without a word, though what it has sent still arrives.
impl Drop for SimulatedRail {
    fn drop(&mut self) {
        let state = &mut *self.network.0.lock();
        let endpoint = state.endpoints[self.address].take().expect("its rail was alive");
        for message in &endpoint.inbox {
            state.complete_send(message, self.address, false);
        }
    }
}
