//! Reaching peers through a connection to each, as tcp does.
//!
//! The provider's own datagram endpoints differ between releases, and wait for each other in
//! silence. rxm would bridge that, but it cuts a burst into a system call for each 16 KiB, and adds
//! a microsecond to each message.
//!
//! An address is a listener's, followed by a secret. A caller greets with the callee's address and
//! then its own, so a stranger gets no connection, and one connection serves both ways.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use indexmap::{IndexMap, IndexSet};

use crate::address::Address;
use crate::completion::{CompletionQueue, Completions};
use crate::events::{Event, Events};
use crate::fid::{Fid, call};
use crate::info::Info;
use crate::strangers::{self, Strangers};
use crate::{CallError, Error, Notice, Peer, Result, Wait, sockets};

const SECRET: usize = 16;
/// Looking for callers costs a system call, so a busy endpoint does it only this often.
const LOOK: Duration = Duration::from_millis(1);
/// Polls between two looks at the clock.
const POLLS: u8 = 8;
/// After a call or an event more is likely to follow, so this many polls look at once.
const EAGER_POLLS: u16 = 256;
/// The most events taken in one look, so that a crowd of callers cannot hold up a poll.
const EVENTS: usize = 64;
/// A call is then made again. If its answer was lost in an outage, no timer of TCP's is running.
const UNANSWERED: Duration = Duration::from_secs(5);
/// What a member is rejected with, so that it does not take us for gone.
const TRY_AGAIN: &[u8] = b"again";

/// Fields drop in order: the endpoints, then what is bound to them.
#[doc(alias = "FI_EP_MSG")]
pub(crate) struct Connections {
    /// A [`Peer`] is an index here, and so is the context of each of its connections.
    peers: IndexMap<Address, Entry>,
    listener: Fid<sys::fid_pep>,
    strangers: Strangers,
    /// Holds the receives of all connections.
    pub receiver: Fid<sys::fid_ep>,
    events: Events,
    completions: CompletionQueue,
    pub address: Address,
    pub notices: IndexSet<(Peer, Notice)>,
    /// How many connections are up.
    pub up: usize,
    /// Whether a connection has begun or changed since the last poll.
    is_poll_owed: bool,
    eager_polls: u16,
    last_look: Instant,
    polls: u8,
}

/// Its place goes to another address once it has no connection and has not been added.
#[derive(Default)]
struct Entry {
    /// Posts go to the last that is up. An earlier one stays until the provider reports its end, as
    /// it may have operations pending.
    connections: Vec<Connection>,
    /// Whether the endpoint's owner has its number. One that has only called us is not added.
    is_added: bool,
}

struct Connection {
    endpoint: Fid<sys::fid_ep>,
    state: State,
    since: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Calling,
    Answering,
    Up,
    /// We have shut it down, and the provider has yet to report its end.
    Ending,
}

impl Connection {
    /// How long this call of ours has waited for its answer.
    fn waited(&self) -> Option<Duration> {
        (self.state == State::Calling).then(|| self.since.elapsed())
    }

    /// Unlike closing, this reaches the peer even while a forked child has a copy of the socket.
    #[doc(alias = "fi_shutdown")]
    fn shut_down(&mut self, completions: &Completions) {
        self.state = State::Ending;
        let endpoint = self.endpoint.as_ptr();
        let is_reading = completions.readers().any(|reader| reader == endpoint.addr());
        if !(is_reading && completions.queue.domain.is_old_tcp()) {
            // SAFETY: the endpoint is open, and has no read that the provider would free twice.
            _ = unsafe { call!("fi_shutdown", endpoint, cm.shutdown(0)) };
            return;
        }
        // SAFETY: the endpoint is open. One that has no peer any more is ending by itself.
        let ends = unsafe { (Address::of(endpoint), Address::of_peer(endpoint)) };
        if let (Ok(local), Ok(remote)) = ends {
            sockets::break_between(&local, &remote);
        }
    }
}

impl Connections {
    #[doc(alias("fi_passive_ep", "fi_listen", "fi_srx_context"))]
    pub fn open(
        completions: CompletionQueue,
        ports: Option<RangeInclusive<u16>>,
    ) -> Result<Self, CallError> {
        let domain = &completions.domain;
        let events = Events::open(domain, sys::FI_WAIT_FD)?;
        let (fabric, parent, info) = (domain.fabric(), domain.as_ptr(), domain.info().as_ptr());
        let mut secret = [0; SECRET];
        getrandom::fill(&mut secret).map_err(|error| {
            CallError::new("getrandom", error.raw_os_error().unwrap_or(libc::EIO))
        })?;
        // SAFETY: the info is libfabric's own answer. Each object drops before those opened earlier,
        // both here and in `Self`.
        unsafe {
            let receiver = Fid::open(|out| {
                call!("fi_srx_context", parent, ops.srx_ctx((*info).rx_attr, out, null_mut()))
            })?;
            let listener = domain.listen_at(ports, |info| {
                let listener = Fid::<sys::fid_pep>::open(|out| {
                    call!("fi_passive_ep", fabric, ops.passive_ep(info.as_ptr(), out, null_mut()))
                })?;
                call!("fi_pep_bind", listener.base(), ops.bind(events.queue.object.base(), 0))?;
                call!("fi_listen", listener.as_ptr(), cm.listen())?;
                Ok(listener)
            })?;
            let socket = Address::of(listener.as_ptr().cast())?;
            let address = [&socket[..], &secret].concat();
            Ok(Self {
                peers: IndexMap::new(),
                listener,
                strangers: Strangers::new(socket),
                receiver,
                events,
                completions,
                address: Address::new(&address).expect("a socket's address is short"),
                notices: IndexSet::new(),
                up: 0,
                is_poll_owed: false,
                eager_polls: 0,
                last_look: Instant::now(),
                polls: 0,
            })
        }
    }

    pub fn add_peer(&mut self, address: Address) -> Result<Peer> {
        let peer = self.find_or_insert(address)?;
        self.peers[peer.0 as usize].is_added = true;
        Ok(peer)
    }

    fn find_or_insert(&mut self, address: Address) -> Result<Peer> {
        const FAMILY: usize = 2;
        if address.len() != self.address.len() || address[..FAMILY] != self.address[..FAMILY] {
            return Err(Error::ForeignAddress);
        }
        let is_vacant = |entry: &Entry| !entry.is_added && entry.connections.is_empty();
        if let Some(index) = self.peers.values().position(is_vacant) {
            // This changes nothing if the address has a place already.
            _ = self.peers.replace_index(index, address);
        }
        let entry = self.peers.entry(address);
        let peer = Peer(entry.index() as u64);
        entry.or_default();
        Ok(peer)
    }

    /// Ends the peer's connections. A poll must follow.
    pub fn remove_peer(&mut self, peer: Peer, completions: &Completions) {
        let entry = &mut self.peers[peer.0 as usize];
        entry.is_added = false;
        entry.connections.retain(|it| matches!(it.state, State::Up | State::Ending));
        for connection in entry.connections.iter_mut().filter(|it| it.state == State::Up) {
            connection.shut_down(completions);
            self.up -= 1;
        }
        self.notices.retain(|(about, _)| *about != peer);
        (self.is_poll_owed, self.eager_polls) = (true, EAGER_POLLS);
    }

    pub fn remove_all_peers(&mut self, completions: &Completions) {
        for index in 0..self.peers.len() {
            self.remove_peer(Peer(index as u64), completions);
        }
    }

    /// The endpoint that posts to `peer`. If there is none it calls the peer, and is busy.
    #[inline]
    pub fn to(&mut self, peer: Peer) -> Result<*mut sys::fid_ep, CallError> {
        let connections = &mut self.peers[peer.0 as usize].connections;
        if let Some(connection) = connections.iter().rfind(|it| it.state == State::Up) {
            return Ok(connection.endpoint.as_ptr());
        }
        connections.retain(|it| it.waited() < Some(UNANSWERED));
        if connections.iter().all(|it| it.state == State::Ending) {
            self.connect(peer, None)?;
        }
        Err(CallError::new("fi_connect", libc::EAGAIN))
    }

    /// Accepts the peer's `request`, or with none calls the peer.
    #[cold]
    #[doc(alias("fi_connect", "fi_accept"))]
    fn connect(&mut self, peer: Peer, request: Option<Info<'_>>) -> Result<(), CallError> {
        let (index, domain) = (peer.0 as usize, &self.completions.domain);
        let (address, entry) = self.peers.get_index_mut(index).expect("one of our peers");
        let others = [self.events.queue.object.base(), self.receiver.base()];
        // SAFETY: connections drop before all that is bound here. The provider copies the greeting.
        let connection = unsafe {
            let info = request.unwrap_or(domain.info());
            let endpoint = domain.open_endpoint(info, index, others, &self.completions)?;
            if request.is_some() {
                call!("fi_accept", endpoint.as_ptr(), cm.accept(null_mut(), 0))?;
                Connection { endpoint, state: State::Answering, since: Instant::now() }
            } else {
                let greeting = [&address[..], &self.address[..]].concat();
                let (to, start) = (address.as_raw(), greeting.as_ptr().cast());
                call!("fi_connect", endpoint.as_ptr(), cm.connect(to, start, greeting.len()))?;
                Connection { endpoint, state: State::Calling, since: Instant::now() }
            }
        };
        entry.connections.push(connection);
        (self.is_poll_owed, self.eager_polls) = (true, EAGER_POLLS);
        Ok(())
    }

    /// Call it after each poll, to make and end connections.
    #[inline]
    pub fn tend(&mut self, is_urgent: bool, completions: &mut Completions) {
        (self.polls, self.is_poll_owed) = ((self.polls + 1) % POLLS, false);
        let is_due = || self.polls == 0 && self.last_look.elapsed() >= LOOK;
        if is_urgent || self.eager_polls > 0 || is_due() {
            self.eager_polls = self.eager_polls.saturating_sub(1);
            self.look(completions);
        }
    }

    /// Handles events.
    fn look(&mut self, completions: &mut Completions) {
        self.last_look = Instant::now();
        for _ in 0..EVENTS {
            self.strangers.note_caller();
            let Some(event) = self.events.next() else {
                // Only now has every request that the provider has read become a connection.
                if self.strangers.is_search_due(self.last_look) {
                    self.close_strangers();
                }
                break;
            };
            (self.is_poll_owed, self.eager_polls) = (true, EAGER_POLLS);
            match event {
                Event::Request(infos, greeting) => {
                    self.answer(infos.iter().next().expect("a request has its info"), &greeting);
                }
                // SAFETY: an event names an open object.
                Event::Connected(object) => unsafe { self.bring_up(object) },
                Event::Ended(object) | Event::Refused(object) => {
                    // SAFETY: as above.
                    unsafe { self.close(object, matches!(event, Event::Refused(_)), completions) };
                    // 1.17 must poll before it is given the same descriptor for a new connection.
                    break;
                }
            }
        }
    }

    /// A caller with the secret is a stranger too, if it has not been added after a while.
    #[cold]
    fn close_strangers(&mut self) {
        let (mut peers, mut is_any_pending) = (HashSet::new(), false);
        for entry in self.peers.values() {
            for connection in &entry.connections {
                if entry.is_added || connection.since.elapsed() < strangers::PATIENCE {
                    is_any_pending |= !entry.is_added;
                    // SAFETY: the endpoint is open.
                    peers.extend(unsafe { Address::of_peer(connection.endpoint.as_ptr()) });
                }
            }
        }
        self.strangers.search(&peers);
        if is_any_pending {
            self.strangers.search_within(strangers::PATIENCE);
        }
    }

    /// Accepts or rejects a request.
    #[doc(alias = "fi_reject")]
    fn answer(&mut self, request: Info<'_>, greeting: &[u8]) {
        let caller = greeting.strip_prefix(&self.address[..]).and_then(Address::new);
        let peer = caller.and_then(|caller| self.find_or_insert(caller).ok()).filter(|peer| {
            // When both ends call at once, the call from the lower address stands while it is fresh.
            let is_calling = |it: &Connection| it.waited().is_some_and(|time| time < UNANSWERED);
            let connections = &self.peers[peer.0 as usize].connections;
            caller <= Some(self.address) || !connections.iter().any(is_calling)
        });
        let peer = peer.filter(|_| self.strangers.admit(request.destination()));
        match peer.map(|peer| self.connect(peer, Some(request))) {
            Some(Ok(())) => return,
            Some(Err(error)) => {
                tracing::warn!(%error, "cannot accept a peer's connection");
                // Releases differ in whether this has freed the handle.
                if error.call == "fi_accept" {
                    return;
                }
            }
            None => {}
        }
        let reason = if caller.is_some() { TRY_AGAIN } else { &[] };
        // SAFETY: the handle stays ours unless the request is accepted. The reason is copied.
        unsafe {
            let (handle, start) = ((*request.as_ptr()).handle, reason.as_ptr().cast());
            _ = call!("fi_reject", self.listener.as_ptr(), cm.reject(handle, start, reason.len()));
        }
    }

    /// It moves to the end, so that if a pair has two, both ends choose the same. It must be open.
    unsafe fn bring_up(&mut self, object: *mut sys::fid) {
        // SAFETY: the caller's promise.
        if let Some((peer, connection)) = unsafe { self.take(object) } {
            self.peers[peer].connections.push(Connection { state: State::Up, ..connection });
            self.up += 1;
        }
    }

    /// Closes a connection that has ended. `object` must be open.
    unsafe fn close(&mut self, object: *mut sys::fid, is_refused: bool, pending: &mut Completions) {
        // SAFETY: the caller's promise.
        let Some((index, connection)) = (unsafe { self.take(object) }) else { return };
        pending.orphan(connection.endpoint.as_ptr());
        let Entry { connections, is_added } = &self.peers[index];
        if !is_added || connections.iter().any(|it| it.state == State::Up) {
            return;
        }
        let notice = match connection.state {
            State::Up => Notice::Closed,
            State::Calling if is_refused => Notice::Refused,
            _ => return,
        };
        self.notices.insert((Peer(index as u64), notice));
    }

    /// Takes a connection off its peer's list. `object` must be open.
    unsafe fn take(&mut self, object: *mut sys::fid) -> Option<(usize, Connection)> {
        // SAFETY: the caller's promise.
        let peer = unsafe { object.as_ref() }?.context.addr();
        let (_, Entry { connections, .. }) = self.peers.get_index_mut(peer)?;
        let position = connections.iter().position(|it| it.endpoint.base() == object)?;
        let connection = connections.remove(position);
        self.up -= usize::from(connection.state == State::Up);
        Some((peer, connection))
    }

    pub fn prepare_to_wait(
        &mut self,
        watch: &mut Vec<libc::pollfd>,
        completions: &mut Completions,
    ) -> Wait {
        if !self.is_poll_owed {
            self.look(completions);
        }
        if self.is_poll_owed || completions.has_orphans() {
            return Wait::Ready;
        }
        match self.completions.prepare_to_wait(watch) {
            // The event queue would wake us at once, for a caller that cannot be accepted.
            Wait::OnDescriptors if self.strangers.is_jammed => Wait::OnDescriptors,
            Wait::OnDescriptors => self.events.queue.prepare_to_wait(watch),
            other => other,
        }
    }

    pub fn break_dead(&self) {
        let socket = ..self.address.len() - SECRET;
        let connected = self.peers.iter().filter(|(_, entry)| !entry.connections.is_empty());
        let peers = connected.map(|(address, _)| &address[socket]).collect();
        sockets::break_dead(&self.address[socket], &peers);
    }
}
