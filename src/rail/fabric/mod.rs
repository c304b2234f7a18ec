//! A rail over one libfabric endpoint, and on efa over its [senders](senders) too.
//!
//! This is where posting becomes safe: each operation's memory waits in a table until the fabric
//! has finished with it, and the endpoint is closed before that table is dropped.

mod abandon;
mod connection;
mod discovery;
mod locked;
mod posting;
mod reads;
mod registrar;
mod senders;
mod slots;
mod tcp;
#[cfg(test)]
mod tests;
mod threaded;

use std::{
    mem,
    ops::RangeInclusive,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use indexmap::IndexSet;
use ofi::{Completion, Domain, Endpoint, Notice, Peer, Provider, Wait};
use parking_lot::Mutex;
use slotmap::{DefaultKey, Key, KeyData, SlotMap};
use topology::CpuList;

use self::{
    connection::Connection,
    locked::{Claim, Unregistered},
    posting::{Post, Target},
    reads::Pieces,
    registrar::Registrar,
    senders::Senders,
    slots::{Slot, Slots},
};
pub(crate) use self::{
    discovery::{FabricNic, Fabrics},
    threaded::ThreadedRail,
};
use super::{
    Event, Port, Rail, Refusal, Registered, Registration, Remote, Rest, Sizes, Traffic, Watch,
    reopen::{Reopener, SenderId},
};
use crate::memory::{Pool, Span};

/// Receives kept posted: one round's worth. Providers hold back what comes beyond that.
const RECEIVES: usize = 64;
/// Or fewer, if they would not stay in the cache.
const RECEIVE_BYTES: usize = 1 << 20;
/// The most that are added for those that frozen peers could tie up.
const SPARE_RECEIVES: usize = 1024;
/// This many rounds of a poll take all that as many links can have in flight as there are receives.
const ROUNDS: usize = 64;
/// Sends, reads and spare receives pending at once, which is what verbs allows by default.
const TRANSMITS: usize = 2048;
/// Long enough to hide the cost of a read, and short enough for rails to share a tensor evenly.
/// Soft-RoCE stalls in retries on reads of 8 MiB.
const CHUNK: usize = 1 << 20;
/// A NIC reads this much in about the time that it takes to post the read.
const MIN_RDMA_READ: usize = 2 << 10;
/// Locked memory set aside for a device's own queues.
const DEVICE_QUEUES: usize = 512 << 10;
/// How long to sleep when no descriptor will say that there is work.
const NAP: Duration = Duration::from_millis(1);
/// The least time between two searches for dead connections.
const SOCKET_SCAN_INTERVAL: Duration = Duration::from_millis(200);

/// An operation, with the memory that the fabric is using for it.
enum Operation {
    Receive(Slot),
    Send(Post, Slot),
    Read(Post, Pieces),
    /// It may still write, so its memory is in quarantine until its sender is closed.
    FailedRead(Post, Pieces),
}

impl Operation {
    fn sender(&self) -> Option<SenderId> {
        match self {
            Self::Receive(_) => None,
            Self::Send(post, _) | Self::Read(post, _) | Self::FailedRead(post, _) => post.sender,
        }
    }
}

pub(crate) struct FabricRail {
    /// The endpoints come first, so that they close before any memory that they might touch is let go.
    endpoint: Endpoint,
    /// Where the provider needs them, sends and reads go from these.
    senders: Option<Senders>,
    operations: SlotMap<DefaultKey, Operation>,
    slots: Slots,
    /// With a lock of its own, so that asking it never waits for a [thread](ThreadedRail)'s poll.
    registrar: Arc<Mutex<Registrar>>,
    connections: Vec<Connection>,
    /// Short reads that wait for the next poll, so that several can share an operation.
    gathered: HashMap<Port, Pieces>,
    /// Receive buffers that are waiting to be posted again.
    unposted: Vec<Slot>,
    /// How many receive buffers there are at first, and how many have been added.
    receives: usize,
    spare_receives: usize,
    /// Kept between polls for its capacity.
    completions: Vec<Completion>,
    /// The ports to look at when a poll next finds nothing.
    doubted: IndexSet<Port>,
    /// The ports that are to be forgotten, and when.
    abandoned: Vec<(Port, Instant)>,
    /// How long attempts to connect have held us up, since the last poll.
    blocked: Duration,
    last_revived: Instant,
    provider: Provider,
    sizes: Sizes,
    max_inject: usize,
    max_pieces: usize,
    /// Whether its sockets pace their packets.
    is_paced: bool,
    _providers_share: Claim,
}

impl FabricRail {
    /// Opens a rail on `nic`, at one of `ports` if they are given, with message buffers from `pool`.
    /// Its threads belong on `cpus`. If the pool has slots on a GPU, it fails unless the NIC reaches those.
    pub fn open(
        nic: &FabricNic,
        ports: Option<RangeInclusive<u16>>,
        pool: &Arc<Pool>,
        cpus: Option<CpuList>,
    ) -> Result<Self, String> {
        Self::try_open(nic, ports, pool, cpus)
            .map_err(|why| format!("cannot open {} with {}: {why}", nic.name(), nic.provider()))
    }

    fn try_open(
        nic: &FabricNic,
        ports: Option<RangeInclusive<u16>>,
        pool: &Arc<Pool>,
        cpus: Option<CpuList>,
    ) -> Result<Self, Box<dyn std::error::Error>> {
        let limits = nic.offer.limits;
        let min_read = if nic.provider() == Provider::Tcp { tcp::MIN_READ } else { MIN_RDMA_READ };
        let sizes = Sizes {
            message: limits.eager,
            chunk: CHUNK.min(limits.transfer),
            min_read,
            min_private_read: min_read,
        };
        let open = if pool.gpu_slots().is_some() { Domain::open_for_gpus } else { Domain::open };
        let domain = open(nic.libfabric, &nic.offer)?;
        let providers_share = Claim::new(&domain, limits.locked + DEVICE_QUEUES)?;
        let mut slots = Slots::new(domain.clone(), pool.clone(), sizes.message)?;
        let receives = (RECEIVE_BYTES / sizes.message).clamp(1, RECEIVES);
        let endpoint = open_endpoint(&domain, ports)?;
        let senders = if nic.provider().failed_sends_leave_gaps() {
            Some(Senders::new(domain.clone(), Reopener::new(endpoint.close_waits_for_peers()))?)
        } else {
            None
        };
        let mut rail = Self {
            endpoint,
            senders,
            operations: SlotMap::new(),
            unposted: (0..receives).map_while(|_| slots.take()).collect(),
            receives,
            spare_receives: 0,
            slots,
            registrar: Arc::new(Registrar::new(domain, cpus).into()),
            is_paced: nic.provider() == Provider::Tcp && *tcp::IS_PACED,
            connections: Vec::new(),
            gathered: HashMap::default(),
            completions: Vec::new(),
            doubted: IndexSet::new(),
            abandoned: Vec::new(),
            blocked: Duration::ZERO,
            last_revived: Instant::now(),
            provider: nic.provider(),
            sizes,
            max_pieces: limits.pieces,
            // Only a socket is certain to deliver what it was given, if it is closed at once.
            max_inject: if nic.provider() == Provider::Tcp { limits.inject } else { 0 },
            _providers_share: providers_share,
        };
        if let Some(slots) = pool.gpu_slots() {
            if rail.provider == Provider::Efa && rail.endpoint.emulates_reads() {
                return Err("the device has no RDMA reads, so it cannot reach a GPU".into());
            }
            rail.registrar.lock().add_gpu_slots(slots)?;
        }
        rail.post_receives()?;
        Ok(rail)
    }

    fn connection(&mut self, port: Port) -> &mut Connection {
        &mut self.connections[port.0 as usize]
    }

    /// With `may_reuse_port`, the peer can get the port of one that has been forgotten.
    fn add_peer(&mut self, address: &[u8], may_reuse_port: bool) -> Result<Port, String> {
        let (theirs, address) = address.split_first_chunk().ok_or("the address is too short")?;
        let (ours, theirs) = (self.sizes.message, u32::from_le_bytes(*theirs) as usize);
        if ours != theirs {
            return Err(format!(
                "its {} buffers hold {theirs} bytes and ours {ours}; give every rank the same \
                 locked-memory limit (`ulimit -l`), or set FI_OFI_RXM_BUFFER_SIZE={} for all",
                self.provider,
                ours.min(theirs)
            ));
        }
        if let Some(port) = self.restore(address) {
            return Ok(port);
        }
        let vacant = self.connections.iter().position(|it| may_reuse_port && it.is_vacant());
        let port = Port(vacant.unwrap_or(self.connections.len()) as u32);
        let peer = match &mut self.senders {
            Some(_) if address.len() != self.endpoint.address().len() => {
                return Err(ofi::Error::ForeignAddress.to_string());
            }
            Some(senders) => {
                senders.add_peer(port, address);
                None
            }
            None => Some(self.take_over(address).map_err(|error| error.to_string())?),
        };
        match vacant {
            Some(index) => self.connections[index] = Connection::new(peer),
            None => self.connections.push(Connection::new(peer)),
        }
        Ok(port)
    }

    fn post_receives(&mut self) -> Result<(), ofi::CallError> {
        let at_risk = self.endpoint.receives_at_risk().min(SPARE_RECEIVES);
        while self.spare_receives > at_risk
            && let Some(slot) = self.unposted.pop()
        {
            self.slots.give_back(slot);
            self.spare_receives -= 1;
        }
        while self.spare_receives < at_risk
            && let Some(slot) = self.slots.take()
        {
            self.unposted.push(slot);
            self.spare_receives += 1;
        }
        while let Some(slot) = self.unposted.pop() {
            let into = self.slots.local(&slot, self.sizes.message);
            let key = self.operations.insert(Operation::Receive(slot));
            // SAFETY: the table keeps the slot until the receive completes.
            if let Err(error) = unsafe { self.endpoint.receive(into, key.data().as_ffi()) } {
                self.release(key);
                return if error.is_busy() { Ok(()) } else { Err(error) };
            }
        }
        Ok(())
    }

    /// Lets go of the memory of an operation that is over, or never began.
    fn release(&mut self, key: DefaultKey) {
        match self.operations.remove(key) {
            Some(Operation::Receive(slot)) => self.unposted.push(slot),
            Some(Operation::Send(_, slot)) => self.slots.give_back(slot),
            Some(Operation::Read(..) | Operation::FailedRead(..)) | None => {}
        }
    }

    /// Returns how many receives were used.
    fn poll_once(&mut self, on_event: &mut dyn FnMut(Event<'_>)) -> usize {
        let mut completions = mem::take(&mut self.completions);
        // Not as each receive completes, where it would delay the answer.
        let posted = self.post_receives();
        let polled = self.endpoint.poll(&mut completions);
        if polled.is_ok()
            && completions.is_empty()
            && let Some(port) = self.doubted.shift_remove_index(0)
        {
            let connection = &mut self.connections[port.0 as usize];
            // SAFETY: the poll has found nothing. The first call leaves an abandoned peer alone, and
            // the second any other.
            unsafe {
                connection.reconnect_if_stuck(&mut self.endpoint, &mut self.blocked);
                self.close_if_overdue(port);
            }
        }
        for done in completions.drain(..) {
            self.complete(done, on_event);
        }
        self.completions = completions;
        // These errors name no peer. If they matter, heartbeats will find the ones affected.
        if let Err(error) = polled.and(posted) {
            tracing::warn!(%error, provider = %self.provider, "the endpoint reported an error");
        }
        self.unposted.len()
    }

    fn complete(&mut self, done: Completion, on_event: &mut dyn FnMut(Event<'_>)) {
        let key = KeyData::from_ffi(done.token).into();
        let (post, traffic) = match self.operations[key] {
            Operation::Receive(ref slot) => {
                match done.result {
                    // An empty message only flushes its sender.
                    Ok(0) => {}
                    // SAFETY: the receive is over, and the slot is posted again only after this.
                    Ok(len) => on_event(Event::Message(unsafe { self.slots.bytes(slot, len) })),
                    // The sender is unknown, and will learn of this or be found silent.
                    Err(error) => tracing::debug!(%error, "a message was lost"),
                }
                self.release(key);
                return;
            }
            Operation::Send(post, _) => (post, Traffic::Send),
            Operation::Read(post, _) => (post, Traffic::Read),
            Operation::FailedRead(..) => unreachable!("an operation completes once"),
        };
        let is_ok = done.result.is_ok();
        self.connection(post.port).completed(traffic, is_ok);
        if let (Some(senders), Some(id)) = (&mut self.senders, post.sender) {
            senders.reopener.handle_completion(id, post.port, traffic, is_ok);
        }
        match &mut self.operations[key] {
            Operation::Read(_, pieces) if !is_ok && post.sender.is_some() => {
                self.operations[key] = Operation::FailedRead(post, mem::take(pieces));
            }
            // Without senders, a failed read has stopped with its connection.
            Operation::Read(_, pieces) => {
                let tokens = reads::tokens(pieces);
                self.release(key);
                for token in tokens {
                    on_event(if is_ok { Event::Read(token) } else { Event::ReadStopped(token) });
                }
            }
            // A message is one packet, so it is over once it has failed.
            _ => self.release(key),
        }
        if let Err(error) = done.result {
            let connection = &mut self.connections[post.port.0 as usize];
            connection.reconnect_if_drained(&mut self.endpoint, &mut self.blocked);
            let why = connection.fail(error);
            if !connection.is_abandoned() {
                on_event(Event::Broken(post.port, why));
            }
        }
    }

    #[cold]
    fn report(&mut self, peer: Peer, notice: Notice, on_event: &mut dyn FnMut(Event<'_>)) {
        let is_its =
            |connection: &Connection| connection.peer == Some(peer) && !connection.is_abandoned();
        let Some(index) = self.connections.iter().position(is_its) else { return };
        let port = Port(index as u32);
        match notice {
            Notice::Closed => on_event(Event::Closed(port)),
            Notice::Refused if self.connection(port).note_refusal() => {
                let why = "connection refused: it has exited, or a firewall blocks that port \
                           (RAILCAST_PORTS sets the range)";
                on_event(Event::NotListening(port, why.into()));
            }
            Notice::Refused => {}
        }
    }
}

fn open_endpoint(domain: &Domain, ports: Option<RangeInclusive<u16>>) -> Result<Endpoint, String> {
    Endpoint::open_at(domain, RECEIVES + TRANSMITS, ports.clone()).map_err(|error| {
        let Some((first, last)) = ports.map(RangeInclusive::into_inner) else {
            return Unregistered::from(error).to_string();
        };
        match error.code {
            libc::EADDRINUSE => format!(
                "every port from {first} to {last} is in use; widen RAILCAST_PORTS, since each \
                 rank of a host needs a port of its own"
            ),
            libc::EACCES => format!("this user may not listen at port {first} of RAILCAST_PORTS"),
            _ => Unregistered::from(error).to_string(),
        }
    })
}

impl Rail for FabricRail {
    fn sizes(&self) -> Sizes {
        self.sizes
    }

    /// The message size comes first: rxm would refuse a peer with another, and not say why.
    fn address(&self) -> Vec<u8> {
        [&(self.sizes.message as u32).to_le_bytes(), self.endpoint.address()].concat()
    }

    fn label(&self) -> Option<String> {
        let (nic, address) = (self.endpoint.offer().nic(), self.endpoint.socket_address()?);
        Some(format!("{} on {nic} ({address})", self.provider))
    }

    fn connect(&mut self, address: &[u8]) -> Result<Port, String> {
        self.add_peer(address, true)
    }

    /// One search serves every port, and takes a few system calls for each open descriptor.
    fn revive(&mut self, port: Port) {
        self.connection(port).doubt();
        self.doubted.insert(port);
        if self.last_revived.elapsed() >= SOCKET_SCAN_INTERVAL {
            self.endpoint.break_dead_connections();
            self.last_revived = Instant::now();
        }
    }

    fn abandon(&mut self, port: Port) {
        self.start_abandoning(port);
    }

    fn send(&mut self, to: Port, message: &[u8]) -> Result<(), Refusal> {
        self.post_send(to, None, message)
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

    fn fit_read(&self, from: Port, len: usize) -> usize {
        self.fit(from, len)
    }

    fn read(&mut self, from: Port, source: Remote, into: &Span, token: u64) -> Result<(), Refusal> {
        self.start_read(from, source, into, token)
    }

    fn poll(&mut self, on_event: &mut dyn FnMut(Event<'_>)) {
        // Before any registration is closed, as those keep the memory that such a peer was reading.
        if !self.abandoned.is_empty() {
            self.forget_abandoned(on_event);
        }
        self.post_gathered(on_event);
        self.poll_senders(on_event);
        // The provider may give every receive to its first connections. Nothing is acknowledged
        // meanwhile, so going on while they run out comes to the others' turn.
        let rounds = ROUNDS * (1 + self.spare_receives / RECEIVES);
        for _ in 0..rounds {
            if self.poll_once(on_event) < self.receives {
                break;
            }
        }
        while let Some((peer, notice)) = self.endpoint.next_notice() {
            self.report(peer, notice, on_event);
        }
        if self.registrar.lock().poll() {
            on_event(Event::Registered);
        }
        if !self.blocked.is_zero() {
            on_event(Event::Blocked(mem::take(&mut self.blocked)));
        }
    }

    fn is_sending(&self, port: Port) -> bool {
        self.connections[port.0 as usize].pending(Traffic::Send) > 0
    }

    fn rest(&mut self, watch: &mut Watch) -> Rest {
        // An error will come again at the next poll, which reports it.
        _ = self.post_receives();
        // efa has nothing to sleep on.
        if self.senders.is_some() {
            return Rest::Polled;
        }
        let must_poll = !self.unposted.is_empty()
            || !self.gathered.is_empty()
            || self.registrar.lock().is_busy()
            || self.connections.iter().any(Connection::needs_polling);
        match self.endpoint.prepare_to_wait(&mut watch.0) {
            Wait::Ready => Rest::NotYet,
            Wait::OnDescriptors if !must_poll => Rest::OnWatch,
            Wait::OnDescriptors => Rest::For(NAP),
            Wait::Unsupported => Rest::Polled,
        }
    }
}
