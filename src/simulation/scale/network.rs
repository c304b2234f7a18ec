//! Hosts around one switch, in virtual time. Reads take as long as their bytes would, and move none.
//!
//! Each host's link has one queue out and one in, which messages share with bulk data in the order
//! of coming. That is harsher than a NIC, which lets a short message pass between packets.

use std::{cmp::Reverse, collections::BinaryHeap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use slotmap::{DefaultKey, SlotMap};

use crate::{
    memory::Span,
    rail::{Event, Port, Rail, Refusal, Remote, Rest, Sizes, Watch},
};

/// 100 Gbit/s each way.
pub const BYTES_PER_SECOND: u64 = 12_500_000_000;
const LATENCY: Nanos = 15_000;
/// What the fabric adds to each message or read.
const OVERHEAD: usize = 100;
/// Those of a fabric rail on EFA.
const SIZES: Sizes = Sizes { message: 8 << 10, chunk: 1 << 20 };

type Nanos = u64;

#[derive(Clone)]
pub struct Network(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    now: Nanos,
    hosts: Vec<Host>,
    agenda: BinaryHeap<Reverse<(Nanos, DefaultKey)>>,
    happenings: SlotMap<DefaultKey, (usize, Happening)>,
}

#[derive(Default)]
struct Host {
    sending_until: Nanos,
    receiving_until: Nanos,
    alarm: Option<Nanos>,
    arrived: Option<Cargo>,
    usage: Usage,
}

/// What one host has asked of the network so far.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub connections: usize,
    pub messages: usize,
}

enum Happening {
    /// The cargo has reached the switch, and needs this long on the link to its host.
    Switched(Cargo, Nanos),
    Arrived(Cargo),
    Alarm,
}

enum Cargo {
    Message(Box<[u8]>),
    /// The NIC answers this by itself.
    Request {
        reader: usize,
        len: usize,
        token: u64,
    },
    Data {
        token: u64,
    },
}

pub struct TimedRail {
    network: Network,
    host: usize,
}

impl Network {
    pub fn new(hosts: usize) -> Self {
        let hosts = Vec::from_iter((0..hosts).map(|_| Host::default()));
        Self(Arc::new(Mutex::new(State { hosts, ..State::default() })))
    }

    pub fn rail(&self, host: usize) -> TimedRail {
        TimedRail { network: self.clone(), host }
    }

    pub fn usage(&self, host: usize) -> Usage {
        self.0.lock().hosts[host].usage
    }

    /// Has [`Self::advance`] stop for `host` no later than `time`.
    pub fn set_alarm(&self, host: usize, time: Duration) {
        let state = &mut *self.0.lock();
        let time = state.now.max(time.as_nanos() as Nanos);
        if state.hosts[host].alarm.is_none_or(|alarm| time < alarm) {
            state.hosts[host].alarm = Some(time);
            state.schedule(time, host, Happening::Alarm);
        }
    }

    /// Lets time pass until some host has work, and returns when and which.
    pub fn advance(&self) -> (Duration, usize) {
        let state = &mut *self.0.lock();
        loop {
            let Reverse((now, key)) = state.agenda.pop().expect("every host has an alarm");
            let (host, happening) = state.happenings.remove(key).expect("it happens once");
            state.now = now;
            if state.happen(host, happening) {
                return (Duration::from_nanos(now), host);
            }
        }
    }
}

impl State {
    fn schedule(&mut self, time: Nanos, host: usize, happening: Happening) {
        self.agenda.push(Reverse((time, self.happenings.insert((host, happening)))));
    }

    fn transmit(&mut self, from: usize, to: usize, len: usize, cargo: Cargo) {
        let length = (len + OVERHEAD) as u64 * 1_000_000_000 / BYTES_PER_SECOND;
        let start = self.now.max(self.hosts[from].sending_until);
        self.hosts[from].sending_until = start + length;
        self.schedule(start + LATENCY, to, Happening::Switched(cargo, length));
    }

    /// Says whether the host's process has to act.
    fn happen(&mut self, host: usize, happening: Happening) -> bool {
        match happening {
            Happening::Switched(cargo, length) => {
                let end = self.now.max(self.hosts[host].receiving_until) + length;
                self.hosts[host].receiving_until = end;
                self.schedule(end, host, Happening::Arrived(cargo));
                false
            }
            Happening::Arrived(Cargo::Request { reader, len, token }) => {
                self.transmit(host, reader, len, Cargo::Data { token });
                false
            }
            Happening::Arrived(cargo) => {
                self.hosts[host].arrived = Some(cargo);
                true
            }
            Happening::Alarm => self.hosts[host].alarm.take_if(|time| *time == self.now).is_some(),
        }
    }
}

impl Rail for TimedRail {
    fn sizes(&self) -> Sizes {
        SIZES
    }

    fn address(&self) -> Vec<u8> {
        (self.host as u32).to_le_bytes().into()
    }

    fn connect(&mut self, address: &[u8]) -> Result<Port, String> {
        self.network.0.lock().hosts[self.host].usage.connections += 1;
        Ok(Port(u32::from_le_bytes(address.try_into().map_err(|_| "a bad address")?)))
    }

    fn send(&mut self, to: Port, message: &[u8]) -> Result<(), Refusal> {
        let mut state = self.network.0.lock();
        state.hosts[self.host].usage.messages += 1;
        state.transmit(self.host, to.0 as usize, message.len(), Cargo::Message(message.into()));
        Ok(())
    }

    fn expose(&mut self, _: Port, _: &Span) -> Option<Remote> {
        Some(Remote { key: 0, address: 0 })
    }

    fn read(&mut self, from: Port, _: Remote, into: &Span, token: u64) -> Result<(), Refusal> {
        let request = Cargo::Request { reader: self.host, len: into.len(), token };
        self.network.0.lock().transmit(self.host, from.0 as usize, 0, request);
        Ok(())
    }

    fn poll(&mut self, on_event: &mut dyn FnMut(Event<'_>)) {
        let arrived = self.network.0.lock().hosts[self.host].arrived.take();
        match arrived {
            Some(Cargo::Message(message)) => on_event(Event::Message(&message)),
            Some(Cargo::Data { token }) => on_event(Event::Read(token)),
            Some(Cargo::Request { .. }) | None => {}
        }
    }

    fn is_sending(&self, _: Port) -> bool {
        false
    }

    fn rest(&mut self, _: &mut Watch) -> Rest {
        unreachable!("the network wakes its hosts")
    }
}
