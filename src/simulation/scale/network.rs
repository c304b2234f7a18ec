//! NICs around one switch, in virtual time. Reads take as long as their bytes would, and move none.
//!
//! Each NIC's link has one queue out and one in. A message or a read's request waits behind the data
//! for the same NIC. It passes data for others, as real NICs take turns among peers by the packet. A
//! same-host rail is a NIC whose bytes take no time.

use std::{cmp::Reverse, collections::BinaryHeap, sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use slotmap::{DefaultKey, SlotMap};

use crate::{
    memory::Span,
    mover::{Registry, Window},
    rail::{Event, Port, Rail, Refusal, Registration, Remote, Rest, Sizes, Watch},
};

/// 100 Gbit/s each way.
pub const BYTES_PER_SECOND: u64 = 12_500_000_000;
const LATENCY: Nanos = 15_000;
const SAME_HOST_LATENCY: Nanos = 500;
/// The shortest time between two polls of one process.
const POLL: Nanos = 5_000;
/// What the fabric adds to each message or read.
const OVERHEAD: usize = 100;
/// Those of a fabric rail on EFA.
const SIZES: Sizes =
    Sizes { message: 8 << 10, chunk: 1 << 20, min_read: 2 << 10, min_private_read: 2 << 10 };
const WINDOW: usize = 32 << 20;

type Nanos = u64;

#[derive(Clone)]
pub struct Network(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    now: Nanos,
    /// How long one NIC takes to pin a gigabyte.
    pinning: Duration,
    nics: Vec<Nic>,
    processes: Vec<Process>,
    agenda: BinaryHeap<Reverse<(Nanos, DefaultKey)>>,
    happenings: SlotMap<DefaultKey, Happening>,
}

#[derive(Default)]
struct Nic {
    process: usize,
    is_same_host: bool,
    sending_until: Nanos,
    /// When all that it has for each other NIC will have left.
    flows_until: HashMap<usize, Nanos>,
    receiving_until: Nanos,
    pinning_until: Nanos,
    arrived: Vec<Packet>,
}

#[derive(Default)]
struct Process {
    alarm: Option<Nanos>,
    next_poll: Nanos,
    usage: Usage,
}

/// What one process has asked of the network so far.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub connections: usize,
    pub messages: usize,
    pub pinned: usize,
}

enum Happening {
    /// The packet has reached the switch, and needs `length` on the link to its NIC.
    Switched {
        nic: usize,
        packet: Packet,
        length: Nanos,
    },
    Arrived {
        nic: usize,
        packet: Packet,
    },
    Alarm {
        process: usize,
    },
}

enum Packet {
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
    Pinned(Window),
}

impl Packet {
    fn is_bulk(&self) -> bool {
        matches!(self, Self::Data { .. })
    }
}

pub struct TimedRail {
    network: Network,
    nic: usize,
    /// A same-host rail has none.
    registry: Option<Registry<()>>,
}

impl Network {
    pub fn new(processes: usize, pinning: Duration) -> Self {
        let processes = Vec::from_iter((0..processes).map(|_| Process::default()));
        Self(Arc::new(Mutex::new(State { processes, pinning, ..State::default() })))
    }

    pub fn rail(&self, process: usize, is_same_host: bool) -> TimedRail {
        let nics = &mut self.0.lock().nics;
        nics.push(Nic { process, is_same_host, ..Nic::default() });
        let registry = (!is_same_host).then(|| Registry::new(WINDOW));
        TimedRail { network: self.clone(), nic: nics.len() - 1, registry }
    }

    pub fn usage(&self, process: usize) -> Usage {
        self.0.lock().processes[process].usage
    }

    /// Has [`Self::advance`] stop for `process` no later than `time`.
    pub fn set_alarm(&self, process: usize, time: Duration) {
        self.0.lock().set_alarm(process, time.as_nanos() as Nanos);
    }

    /// Lets time pass until some process has work, and returns when and which.
    pub fn advance(&self) -> (Duration, usize) {
        let state = &mut *self.0.lock();
        loop {
            let Reverse((now, key)) = state.agenda.pop().expect("every process has an alarm");
            let happening = state.happenings.remove(key).expect("it happens once");
            state.now = now;
            if let Some(process) = state.happen(happening) {
                return (Duration::from_nanos(now), process);
            }
        }
    }
}

impl State {
    fn schedule(&mut self, time: Nanos, happening: Happening) {
        self.agenda.push(Reverse((time, self.happenings.insert(happening))));
    }

    fn set_alarm(&mut self, process: usize, time: Nanos) {
        let Process { alarm, next_poll, .. } = &mut self.processes[process];
        let time = time.max(self.now).max(*next_poll);
        if alarm.is_none_or(|alarm| time < alarm) {
            *alarm = Some(time);
            self.schedule(time, Happening::Alarm { process });
        }
    }

    fn usage(&mut self, nic: usize) -> &mut Usage {
        &mut self.processes[self.nics[nic].process].usage
    }

    fn transmit(&mut self, from: usize, nic: usize, len: usize, packet: Packet) {
        if self.nics[from].is_same_host {
            return self.schedule(self.now + SAME_HOST_LATENCY, Happening::Arrived { nic, packet });
        }
        let length = (len + OVERHEAD) as u64 * 1_000_000_000 / BYTES_PER_SECOND;
        let Nic { sending_until, flows_until, .. } = &mut self.nics[from];
        let flow_until = flows_until.entry(nic).or_default();
        let start = self.now.max(if packet.is_bulk() { *sending_until } else { *flow_until });
        *sending_until = self.now.max(*sending_until) + length;
        *flow_until = start + length;
        self.schedule(start + LATENCY, Happening::Switched { nic, packet, length });
    }

    fn pin(&mut self, nic: usize, window: Window) {
        let length = self.pinning.mul_f64(window.range.len() as f64 / 1e9).as_nanos() as Nanos;
        let end = self.now.max(self.nics[nic].pinning_until) + length;
        self.nics[nic].pinning_until = end;
        self.usage(nic).pinned += window.range.len();
        self.schedule(end, Happening::Arrived { nic, packet: Packet::Pinned(window) });
    }

    /// Returns the process that has to act, if any.
    fn happen(&mut self, happening: Happening) -> Option<usize> {
        match happening {
            Happening::Switched { nic, packet, length } => {
                let end = self.now.max(self.nics[nic].receiving_until) + length;
                self.nics[nic].receiving_until = end;
                let arrival = if packet.is_bulk() { end } else { self.now + length };
                self.schedule(arrival, Happening::Arrived { nic, packet });
                None
            }
            Happening::Arrived { nic, packet: Packet::Request { reader, len, token } } => {
                self.transmit(nic, reader, len, Packet::Data { token });
                None
            }
            Happening::Arrived { nic, packet } => {
                self.nics[nic].arrived.push(packet);
                self.set_alarm(self.nics[nic].process, self.now);
                None
            }
            Happening::Alarm { process } => {
                self.processes[process].alarm.take_if(|time| *time == self.now)?;
                self.processes[process].next_poll = self.now + POLL;
                Some(process)
            }
        }
    }
}

impl Rail for TimedRail {
    fn sizes(&self) -> Sizes {
        SIZES
    }

    fn address(&self) -> Vec<u8> {
        (self.nic as u32).to_le_bytes().into()
    }

    fn connect(&mut self, address: &[u8]) -> Result<Port, String> {
        self.network.0.lock().usage(self.nic).connections += 1;
        Ok(Port(u32::from_le_bytes(address.try_into().map_err(|_| "a bad address")?)))
    }

    fn send(&mut self, to: Port, message: &[u8]) -> Result<(), Refusal> {
        let mut state = self.network.0.lock();
        state.usage(self.nic).messages += 1;
        state.transmit(self.nic, to.0 as usize, message.len(), Packet::Message(message.into()));
        Ok(())
    }

    fn pins_memory(&self) -> bool {
        self.registry.is_some()
    }

    fn register(&mut self, span: &Span) -> Registration {
        let Some(registry) = &mut self.registry else { return Registration::Ready(span.len()) };
        let registration = registry.look_up(span).into();
        if let Some(window) = registry.poll_request() {
            self.network.0.lock().pin(self.nic, window);
        }
        registration
    }

    fn expose(&mut self, _: Port, _: &Span) -> Option<Remote> {
        Some(Remote::new(0, 0))
    }

    fn read(&mut self, from: Port, _: Remote, into: &Span, token: u64) -> Result<(), Refusal> {
        let request = Packet::Request { reader: self.nic, len: into.len(), token };
        self.network.0.lock().transmit(self.nic, from.0 as usize, 0, request);
        Ok(())
    }

    fn poll(&mut self, on_event: &mut dyn FnMut(Event<'_>)) {
        let arrived = std::mem::take(&mut self.network.0.lock().nics[self.nic].arrived);
        for packet in arrived {
            match (packet, &mut self.registry) {
                (Packet::Message(message), _) => on_event(Event::Message(&message)),
                (Packet::Data { token }, _) => on_event(Event::Read(token)),
                (Packet::Pinned(window), Some(registry)) => {
                    registry.handle_answer(&window, Some(()));
                    on_event(Event::Registered);
                }
                _ => {}
            }
        }
    }

    fn is_sending(&self, _: Port) -> bool {
        false
    }

    fn rest(&mut self, _: &mut Watch) -> Rest {
        unreachable!("the network wakes its processes")
    }
}
