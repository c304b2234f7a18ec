//! The same-host rail: messages through rings in shared memory, and reads that both ends copy.
//!
//! A pair of peers shares one [`segment`] and one [`socket`], made on first use by a
//! [`handshake`]. The socket carries only descriptors, wake-ups and the news of a death. No lock
//! is shared, and nothing that a peer writes is believed unchecked. `docs/same-host.md` has more.

mod blocks;
mod board;
#[cfg(any(test, fuzzing))]
pub(super) mod fuzz;
mod handshake;
mod link;
mod pipe;
mod poller;
mod process;
mod reads;
mod ring;
mod segment;
mod socket;
#[cfg(test)]
mod tests;

use std::{
    collections::VecDeque,
    io, mem,
    os::fd::OwnedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use indexmap::IndexMap;
use rustix::io::Errno;

use self::{
    blocks::Lent,
    board::MAX_READ,
    handshake::{Acceptor, Credentials, Dial},
    link::Link,
    poller::{Poller, Source, Watched},
    process::MarkPage,
    ring::MAX_MESSAGE,
    segment::Segment,
    socket::{Name, Packet},
};
use super::{Event, LAST_MESSAGES, Port, Rail, Refusal, Remote, Rest, Sizes, Watch};
use crate::{
    fork::Generation,
    memory::{Retired, Span},
};

/// How long to wait on what no descriptor reports, such as a full backlog. It is rare, and this
/// keeps a sleeper's cost under 1% of a core.
const RETRY: Duration = Duration::from_millis(10);

/// Below this, the grant and the turn on the board cost more than a second copy.
const MIN_READ: usize = 16 << 10;
/// Private memory is copied twice anyway, so a slot need only spare it a few grants.
const MIN_PRIVATE_READ: usize = 64 << 10;

const GIVEN_UP: &str = "it has been given up on";

pub(crate) struct ShmRail {
    name: Name,
    /// The listener, until [`Self::admit`] makes an acceptor of it.
    listener: Option<OwnedFd>,
    acceptor: Option<Acceptor>,
    poller: Poller,
    /// A port is an index here. The place of a peer that is gone and not known goes to the next.
    peers: IndexMap<Name, Peer>,
    /// The peers that are not gone, in the order of their next turns.
    live: VecDeque<Port>,
    unreported: Vec<(Port, String)>,
    /// The ports that are to be forgotten, and since when.
    abandoned: IndexMap<Port, Instant>,
    retired: Arc<Retired>,
    inbox: Box<[u8; MAX_MESSAGE]>,
    mark_page: MarkPage,
    generation: Generation,
}

struct Peer {
    state: State,
    /// Whether the caller has been given its port. Until then, no event may name the port.
    known: bool,
}

enum State {
    Dialling { dial: Dial, lent: Lent, abandoned: bool },
    Linked(Box<Link>),
    Gone(String),
}

impl ShmRail {
    /// The rail can be probed from now on, but answers nobody before [`Self::admit`].
    pub fn open() -> io::Result<Self> {
        let mut name = Name([0; 16]);
        getrandom::fill(&mut name.0)?;
        Ok(Self {
            name,
            listener: Some(socket::listen(name)?),
            acceptor: None,
            poller: Poller::new()?,
            peers: IndexMap::new(),
            live: VecDeque::new(),
            unreported: Vec::new(),
            abandoned: IndexMap::new(),
            retired: Arc::default(),
            inbox: Box::new([0; MAX_MESSAGE]),
            mark_page: MarkPage::new()?,
            generation: Generation::current(),
        })
    }

    /// Starts to accept, and allows connecting to, rails that have the same key and whose user id
    /// passes `is_trusted`. Call it once.
    pub fn admit(&mut self, key: [u8; 32], is_trusted: fn(u32) -> bool) -> io::Result<()> {
        let listener = self.listener.take().expect("a rail is given one key");
        let listener = self.poller.watch(listener, Source::Acceptor)?;
        self.acceptor =
            Some(Acceptor::new(Credentials { name: self.name, key, is_trusted }, listener));
        Ok(())
    }

    /// Finds whether this process can reach the rail at `address`, which need not be polling.
    pub fn probe(address: &[u8]) -> Result<(), String> {
        match socket::connect(Name::parse(address)?) {
            // Only a listener has a backlog to be full.
            Ok(_) | Err(Errno::AGAIN) => Ok(()),
            Err(Errno::CONNREFUSED) => {
                Err("its Unix socket is not in this network namespace, or it has exited".into())
            }
            Err(error) => Err(format!("cannot connect to its Unix socket: {error}")),
        }
    }

    fn state(&mut self, port: Port) -> &mut State {
        &mut self.peers[port.0 as usize].state
    }

    /// Finds a peer, or adds it as one that is yet to be dialled.
    fn port_of(&mut self, name: Name) -> Port {
        if let Some(port) = self.find(name) {
            return port;
        }
        let is_vacant = |peer: &Peer| !peer.known && matches!(peer.state, State::Gone(_));
        if let Some(index) = self.peers.values().position(is_vacant) {
            self.peers.replace_index(index, name).expect("the name is new");
        }
        let dial = Dial::default();
        let lent = Lent::new(&self.retired);
        let peer = Peer { state: State::Dialling { dial, lent, abandoned: false }, known: false };
        let port = Port(self.peers.insert_full(name, peer).0 as u32);
        self.live.push_back(port);
        port
    }

    /// Takes a peer's name from the port of a link that is ending, so that it can have a new link.
    fn retire(&mut self, port: Port) {
        let unnamed = Name(u128::from(port.0).to_le_bytes());
        self.peers.replace_index(port.0 as usize, unnamed).expect("names are random");
    }

    fn find(&self, name: Name) -> Option<Port> {
        self.peers.get_index_of(&name).map(|index| Port(index as u32))
    }

    /// The link to a peer, for a call that needs one.
    fn link(&mut self, port: Port) -> Result<&mut Link, Refusal> {
        match &mut self.peers[port.0 as usize].state {
            State::Linked(link) => Ok(link),
            State::Gone(reason) => Err(Refusal::Dead(reason.clone())),
            State::Dialling { .. } => {
                self.poller.look_soon();
                Err(Refusal::Busy)
            }
        }
    }

    fn look_at_sockets(&mut self) {
        for source in self.poller.look() {
            match source {
                Source::Latch => {}
                Source::Acceptor => self.accept_connections(),
                Source::Peer(port) => match self.state(port) {
                    State::Linked(link) => link.handle_readable(),
                    _ => self.advance_dial(port),
                },
            }
        }
        // Backwards, because a dial that fails leaves the list.
        for index in (0..self.live.len()).rev() {
            let port = self.live[index];
            match self.state(port) {
                State::Linked(link) => link.flush_if_needed(),
                State::Dialling { dial, .. } if dial.is_stalled() => self.advance_dial(port),
                _ => {}
            }
        }
    }

    fn accept_connections(&mut self) {
        let Some(acceptor) = &mut self.acceptor else { return };
        let credentials = acceptor.credentials;
        for (name, socket) in acceptor.answer(&self.poller) {
            if let Some(port) = self.find(name) {
                match self.state(port) {
                    State::Dialling { .. } => {}
                    // A peer hangs up before it dials again. Its last messages are still delivered.
                    State::Linked(link) if link.has_stopped() => self.retire(port),
                    State::Gone(_) => self.retire(port),
                    State::Linked(_) => {
                        _ = socket::send(&socket, &Packet::Refused, None);
                        continue;
                    }
                }
            }
            let crossed = self.peers.contains_key(&name);
            let port = self.port_of(name);
            // When both ends dial at once, the lower name's dial wins.
            if crossed && self.name < name {
                continue;
            }
            let assigned = socket.reassign(Source::Peer(port));
            match assigned.and_then(|()| credentials.welcome(name, &socket)) {
                Ok(segment) => self.establish(port, socket, segment),
                Err(error) => self.lose(port, format!("cannot share memory with it: {error}")),
            }
        }
    }

    fn advance_dial(&mut self, port: Port) {
        let (&name, peer) = self.peers.get_index_mut(port.0 as usize).expect("a port of this rail");
        let (State::Dialling { dial, .. }, Some(acceptor)) = (&mut peer.state, &self.acceptor)
        else {
            return;
        };
        match dial.advance(&acceptor.credentials, name, port, &self.poller) {
            Ok(Some((socket, segment))) => self.establish(port, socket, segment),
            Ok(None) => {}
            Err(reason) => self.lose(port, reason),
        }
    }

    fn establish(&mut self, port: Port, socket: Watched, segment: Segment) {
        let state = mem::replace(self.state(port), State::Gone(String::new()));
        let State::Dialling { lent, abandoned, .. } = state else { unreachable!("linked twice") };
        let mut link = Box::new(Link::new(socket, segment, lent, self.mark_page.mark));
        link.watch_exit(&self.poller, port);
        if abandoned {
            link.abandon();
        }
        *self.state(port) = State::Linked(link);
    }

    fn lose(&mut self, port: Port, reason: String) {
        self.live.retain(|&other| other != port);
        let peer = &mut self.peers[port.0 as usize];
        if peer.known {
            self.unreported.push((port, reason.clone()));
        }
        if let State::Linked(link) = mem::replace(&mut peer.state, State::Gone(reason)) {
            link.close();
        }
    }

    /// Ends an abandoned port's link at once, to make way for a new one.
    fn cut_off(&mut self, port: Port) {
        self.lose(port, GIVEN_UP.into());
        self.retire(port);
    }

    /// Closes the links to abandoned peers whose time has come. One that froze in the middle of a
    /// piece may yet write to our memory, so its link stays until it has finished or died.
    fn forget_abandoned(&mut self, on_event: &mut dyn FnMut(Event<'_>)) {
        for index in (0..self.abandoned.len()).rev() {
            let port = self.abandoned.keys()[index];
            let is_due = self.abandoned[index].elapsed() >= LAST_MESSAGES;
            let can_go = match self.state(port) {
                State::Dialling { .. } => is_due,
                State::Linked(link) => is_due && link.is_quiet(),
                State::Gone(_) => true,
            };
            if can_go {
                self.abandoned.swap_remove_index(index);
                self.peers[port.0 as usize].known = false;
                self.unreported.retain(|&(other, _)| other != port);
                self.lose(port, GIVEN_UP.into());
                on_event(Event::Forgotten(port));
            }
        }
    }

    fn forget_retired_blocks(&mut self) {
        while let Some(block) = self.retired.pop() {
            for port in &self.live {
                match &mut self.peers[port.0 as usize].state {
                    State::Dialling { lent, .. } => lent.retire(block),
                    State::Linked(link) => link.retire(block),
                    State::Gone(_) => {}
                }
            }
        }
    }

    /// Gives each link a turn, until a chunk's worth has moved. The next call goes on from there.
    fn take_turns(&mut self, on_event: &mut dyn FnMut(Event<'_>)) {
        let mut moved = 0;
        for (index, &port) in self.live.iter().enumerate() {
            let State::Linked(link) = &mut self.peers[port.0 as usize].state else { continue };
            match link.turn(&mut self.inbox, on_event) {
                Ok(bytes) => moved += bytes,
                Err(reason) => {
                    self.lose(port, reason);
                    return;
                }
            }
            if moved >= MAX_READ {
                self.live.rotate_left(index + 1);
                return;
            }
        }
    }
}

impl Rail for ShmRail {
    fn sizes(&self) -> Sizes {
        Sizes {
            message: MAX_MESSAGE,
            chunk: MAX_READ,
            min_read: MIN_READ,
            min_private_read: MIN_PRIVATE_READ,
        }
    }

    fn address(&self) -> Vec<u8> {
        self.name.0.to_vec()
    }

    fn connect(&mut self, address: &[u8]) -> Result<Port, String> {
        let name = Name::parse(address)?;
        if self.acceptor.is_none() {
            return Err("the same-host rail has not been given its key".into());
        }
        if name == self.name {
            return Err("the same-host rail cannot connect to itself".into());
        }
        match self.find(name) {
            Some(port) if self.abandoned.contains_key(&port) => self.cut_off(port),
            Some(port) if matches!(self.state(port), State::Gone(_)) => self.retire(port),
            _ => {}
        }
        let port = self.port_of(name);
        self.peers[port.0 as usize].known = true;
        self.advance_dial(port);
        self.poller.wake_sleeper();
        Ok(port)
    }

    fn abandon(&mut self, port: Port) {
        self.abandoned.entry(port).or_insert_with(Instant::now);
        match self.state(port) {
            State::Dialling { abandoned, .. } => *abandoned = true,
            State::Linked(link) => link.abandon(),
            State::Gone(_) => {}
        }
    }

    fn send(&mut self, to: Port, message: &[u8]) -> Result<(), Refusal> {
        let result = self.link(to)?.send(message);
        if result.is_err() {
            // A sleeping thread has not asked to be woken for room in this ring, so wake it now.
            self.poller.wake_sleeper();
        }
        result
    }

    fn expose(&mut self, reader: Port, span: &Span) -> Option<Remote> {
        match self.state(reader) {
            State::Dialling { lent, .. } => Some(lent.lend(span)),
            State::Linked(link) => Some(link.expose(span)),
            State::Gone(_) => None,
        }
    }

    fn map(&mut self, from: Port, source: Remote, len: usize) -> Option<Span> {
        self.link(from).ok()?.map(source, len)
    }

    fn read(&mut self, from: Port, source: Remote, into: &Span, token: u64) -> Result<(), Refusal> {
        // The copying is done by polls.
        self.poller.wake_sleeper();
        self.link(from)?.read(source, into, token)
    }

    fn poll(&mut self, on_event: &mut dyn FnMut(Event<'_>)) {
        if self.poller.is_time_to_look() {
            self.forget_abandoned(on_event);
            self.forget_retired_blocks();
            self.look_at_sockets();
        }
        self.take_turns(on_event);
        while let Some((port, reason)) = self.unreported.pop() {
            on_event(Event::Dead(port, reason));
        }
    }

    /// The peer can read its ring after we are gone.
    fn is_sending(&self, _port: Port) -> bool {
        false
    }

    fn rest(&mut self, watch: &mut Watch) -> Rest {
        self.forget_retired_blocks();
        let mut idle = self.unreported.is_empty();
        let mut stalled = self.acceptor.as_ref().is_some_and(|acceptor| acceptor.is_accept_failing);
        for port in &self.live {
            match &mut self.peers[port.0 as usize].state {
                State::Dialling { dial, .. } => stalled |= dial.is_stalled(),
                State::Linked(link) => {
                    idle = idle && link.prepare_to_sleep();
                    stalled |= link.is_stalled();
                }
                State::Gone(_) => {}
            }
        }
        if !idle {
            return Rest::NotYet;
        }
        self.poller.look_soon();
        if stalled {
            return Rest::For(RETRY);
        }
        self.poller.prepare_to_sleep();
        watch.add(self.poller.descriptor());
        Rest::OnWatch
    }
}

impl Drop for ShmRail {
    fn drop(&mut self) {
        // In a forked child, the sockets and segments are still in use by the parent.
        if self.generation.check().is_ok() {
            if let Some(acceptor) = &self.acceptor {
                acceptor.close();
            }
            for (_, peer) in self.peers.drain(..) {
                if let State::Linked(link) = peer.state {
                    link.close();
                }
            }
        }
    }
}
