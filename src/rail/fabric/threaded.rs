//! A fabric rail that a thread of its own serves while bulk data streams. So several rails move
//! their bytes in parallel, each near its NIC and off the node's lock.
//!
//! At other times the caller polls it as any other, and a small message crosses no thread.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use crossbeam::queue::SegQueue;
use ofi::Provider;
use parking_lot::{Mutex, MutexGuard};
use topology::CpuList;

use super::{FabricRail, registrar::Registrar, tcp};
use crate::{
    memory::Span,
    mover::Workers,
    rail::{Event, Port, Rail, Refusal, Registered, Registration, Remote, Rest, Sizes, Watch},
};

pub(crate) struct ThreadedRail {
    /// First, so that the thread has ended before the rail is dropped.
    worker: Workers,
    shared: Arc<Shared>,
    registrar: Arc<Mutex<Registrar>>,
    provider: Provider,
    sizes: Sizes,
    /// Whether the thread has been started, and its last report has yet to be taken.
    is_served: bool,
}

struct Shared {
    /// The thread holds this for one poll at a time.
    rail: Mutex<Served>,
    /// Relaxed, since the queues order all that depends on it.
    is_streaming: AtomicBool,
    /// Reads for the thread to post. Posting them ourselves would wait for its poll.
    reads: SegQueue<Read>,
    reports: SegQueue<Report>,
}

struct Served {
    rail: FabricRail,
    /// Reads that have been taken from the queue, and that the rail has yet to accept.
    unposted: VecDeque<Read>,
}

struct Read {
    from: Port,
    source: Remote,
    into: Span,
    token: u64,
}

enum Report {
    Message(Vec<u8>),
    Event(Event<'static>),
    /// The thread polls no more.
    Stopped,
}

impl ThreadedRail {
    pub fn new(rail: FabricRail, cpus: Option<CpuList>) -> Self {
        Self {
            worker: Workers::new("railcast-rail", 1, cpus),
            registrar: rail.registrar.clone(),
            provider: rail.provider,
            sizes: rail.sizes,
            shared: Arc::new(Shared {
                rail: Mutex::new(Served { rail, unposted: VecDeque::new() }),
                is_streaming: AtomicBool::new(false),
                reads: SegQueue::new(),
                reports: SegQueue::new(),
            }),
            is_served: false,
        }
    }

    fn lock(&self) -> MutexGuard<'_, Served> {
        self.shared.rail.lock()
    }
}

impl Shared {
    fn serve(&self) {
        while self.is_streaming.load(Relaxed) {
            let mut served = self.rail.lock();
            self.poll(&mut served, &mut |event| self.reports.push(Report::of(event)));
            // A message that waits to be sent gets the next turn.
            MutexGuard::unlock_fair(served);
            std::thread::yield_now();
        }
        self.reports.push(Report::Stopped);
    }

    fn poll(&self, served: &mut Served, on_event: &mut dyn FnMut(Event<'_>)) {
        let Served { rail, unposted } = served;
        unposted.extend(std::iter::from_fn(|| self.reads.pop()));
        for _ in 0..unposted.len() {
            let read = unposted.pop_front().expect("it was counted");
            let (port, token) = (read.from, read.token);
            let refusal = match rail.read(port, read.source, &read.into, token) {
                Ok(()) => continue,
                Err(Refusal::Busy) => {
                    unposted.push_back(read);
                    continue;
                }
                Err(refusal) => refusal,
            };
            drop(read);
            on_event(Event::ReadStopped(token));
            if let Refusal::Broken(why) | Refusal::Dead(why) = refusal {
                on_event(Event::Broken(port, why));
            }
        }
        rail.poll(on_event);
    }

    /// Stops the reads from a peer in trouble that have yet to be posted, as the rail does its own.
    fn stop_unposted(&self, served: &mut Served, port: Port) {
        served.unposted.extend(std::iter::from_fn(|| self.reads.pop()));
        for read in std::mem::take(&mut served.unposted) {
            if read.from == port {
                let token = read.token;
                drop(read);
                self.reports.push(Report::Event(Event::ReadStopped(token)));
            } else {
                served.unposted.push_back(read);
            }
        }
    }
}

impl Report {
    fn of(event: Event<'_>) -> Self {
        Self::Event(match event {
            Event::Message(message) => return Self::Message(message.to_vec()),
            Event::Read(token) => Event::Read(token),
            Event::ConfirmedRead(token) => Event::ConfirmedRead(token),
            Event::ReadStopped(token) => Event::ReadStopped(token),
            Event::Registered => Event::Registered,
            Event::Served => Event::Served,
            Event::Blocked(waited) => Event::Blocked(waited),
            Event::Broken(port, why) => Event::Broken(port, why),
            Event::Closed(port) => Event::Closed(port),
            Event::NotListening(port, why) => Event::NotListening(port, why),
            Event::Dead(port, why) => Event::Dead(port, why),
            Event::Forgotten(port) => Event::Forgotten(port),
        })
    }
}

impl Rail for ThreadedRail {
    fn sizes(&self) -> Sizes {
        self.sizes
    }

    fn address(&self) -> Vec<u8> {
        self.lock().rail.address()
    }

    fn label(&self) -> Option<String> {
        self.lock().rail.label()
    }

    fn connect(&mut self, address: &[u8]) -> Result<Port, String> {
        // The caller may have yet to hear that the thread has forgotten a port.
        let may_reuse_port = !self.is_served && self.shared.reports.is_empty();
        self.lock().rail.add_peer(address, may_reuse_port)
    }

    fn revive(&mut self, port: Port) {
        let mut served = self.lock();
        self.shared.stop_unposted(&mut served, port);
        served.rail.revive(port);
    }

    fn abandon(&mut self, port: Port) {
        let mut served = self.lock();
        self.shared.stop_unposted(&mut served, port);
        served.rail.abandon(port);
    }

    fn send(&mut self, to: Port, message: &[u8]) -> Result<(), Refusal> {
        self.lock().rail.send(to, message)
    }

    fn pins_memory(&self) -> bool {
        self.provider.locks_memory()
    }

    fn register(&mut self, span: &Span) -> Registration {
        self.registrar.lock().look_up(span).into()
    }

    fn registered(&self) -> Registered {
        self.registrar.lock().registered()
    }

    fn expose(&mut self, _reader: Port, span: &Span) -> Option<Remote> {
        self.registrar.lock().remote(span)
    }

    fn chunk(&self, planned: usize, speed: Option<f64>) -> usize {
        if self.provider == Provider::Tcp { tcp::chunk(planned, speed) } else { planned }
    }

    /// Which reads will share an operation is not known here, so only long ones are fitted.
    fn fit_read(&self, _from: Port, len: usize) -> usize {
        let is_paced = self.provider == Provider::Tcp && *tcp::IS_PACED;
        if is_paced && len == self.sizes.chunk { tcp::avoid_tiny_packet(0, len) } else { len }
    }

    fn read(&mut self, from: Port, source: Remote, into: &Span, token: u64) -> Result<(), Refusal> {
        if !self.is_served {
            return self.lock().rail.read(from, source, into, token);
        }
        self.shared.reads.push(Read { from, source, into: into.clone(), token });
        Ok(())
    }

    fn poll(&mut self, on_event: &mut dyn FnMut(Event<'_>)) {
        for _ in 0..self.shared.reports.len() {
            match self.shared.reports.pop().expect("only we take them") {
                Report::Message(message) => on_event(Event::Message(&message)),
                Report::Event(event) => on_event(event),
                Report::Stopped => self.is_served = false,
            }
        }
        if self.is_served {
            return;
        }
        self.shared.poll(&mut self.lock(), on_event);
        if self.shared.is_streaming.load(Relaxed) {
            let shared = self.shared.clone();
            self.is_served = true;
            self.worker.submit(move || shared.serve());
        }
    }

    fn set_streaming(&mut self, is_streaming: bool) {
        self.shared.is_streaming.store(is_streaming, Relaxed);
    }

    fn is_sending(&self, port: Port) -> bool {
        self.lock().rail.is_sending(port)
    }

    fn rest(&mut self, watch: &mut Watch) -> Rest {
        if self.is_served || !self.shared.reports.is_empty() {
            return Rest::Polled;
        }
        let mut served = self.lock();
        if served.unposted.is_empty() { served.rail.rest(watch) } else { Rest::Polled }
    }
}

impl Drop for ThreadedRail {
    fn drop(&mut self) {
        self.set_streaming(false);
    }
}
