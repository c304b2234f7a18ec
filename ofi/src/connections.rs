//! Reaching peers through a connection to each, as tcp does.
//!
//! The provider's own datagram endpoints differ between releases, and wait for each other in
//! silence. rxm would bridge that, but it cuts a burst into a system call for each 16 KiB, and adds
//! a microsecond to each message.
//!
//! An address is a listener's, followed by a secret. A caller greets with the callee's address and
//! then its own, so a stranger gets no connection, and one connection serves both ways.

use std::collections::HashMap;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use crate::address::Address;
use crate::completion::Completions;
use crate::events::{Event, Events};
use crate::fid::{Fid, call};
use crate::info::Info;
use crate::wait::{Wait, Waitable};
use crate::{CallError, Domain, Error, Peer, Result};

const SECRET: usize = 16;
/// Looking for callers costs a system call, so a busy endpoint does it only this often.
const LOOK: Duration = Duration::from_millis(1);
/// Polls between two looks at the clock.
const POLLS: u8 = 8;
/// After a call or an event more is likely to follow, so this many polls look at once.
const EAGER_POLLS: u16 = 256;
/// The most events taken in one look, so that a crowd of callers cannot hold up a poll.
const EVENTS: usize = 64;

/// Fields drop in order: the endpoints, then what is bound to them.
#[doc(alias = "FI_EP_MSG")]
pub(crate) struct Connections {
    /// A [`Peer`] is an index here, and so is the context of each of its connections.
    peers: Vec<Contact>,
    listener: Fid<sys::fid_pep>,
    /// Holds the receives of all connections.
    pub receiver: Fid<sys::fid_ep>,
    events: Events,
    waitable: Waitable,
    pub address: Address,
    numbers: HashMap<Address, Peer>,
    /// How many connections are up.
    pub up: usize,
    eager_polls: u16,
    last_look: Instant,
    polls: u8,
    domain: Domain,
}

struct Contact {
    address: Address,
    /// Posts go to the last that is up. An earlier one stays until the provider reports its end,
    /// as it may have operations pending.
    connections: Vec<Connection>,
}

struct Connection {
    endpoint: Fid<sys::fid_ep>,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Calling,
    Answering,
    Up,
}

impl Connections {
    #[doc(alias("fi_passive_ep", "fi_listen", "fi_srx_context"))]
    pub fn open(domain: &Domain) -> Result<Self, CallError> {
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
            let listener = Fid::open(|out| {
                call!("fi_passive_ep", fabric, ops.passive_ep(info, out, null_mut()))
            })?;
            call!("fi_pep_bind", listener.base(), ops.bind(events.base(), 0))?;
            call!("fi_listen", listener.as_ptr(), cm.listen())?;
            let address = [&Address::of(listener.as_ptr().cast())?[..], &secret].concat();
            Ok(Self {
                peers: Vec::new(),
                listener,
                receiver,
                waitable: Waitable::new(domain, events.base(), sys::FI_WAIT_FD),
                events,
                address: Address::new(&address).expect("a socket's address is short"),
                numbers: HashMap::new(),
                up: 0,
                eager_polls: 0,
                last_look: Instant::now(),
                polls: 0,
                domain: domain.clone(),
            })
        }
    }

    pub fn add_peer(&mut self, address: Address) -> Result<Peer> {
        const FAMILY: usize = 2;
        if address.len() != self.address.len() || address[..FAMILY] != self.address[..FAMILY] {
            return Err(Error::ForeignAddress);
        }
        Ok(*self.numbers.entry(address).or_insert_with(|| {
            self.peers.push(Contact { address, connections: Vec::new() });
            Peer(self.peers.len() as u64 - 1)
        }))
    }

    /// The endpoint that posts to `peer`. If there is none it calls the peer, and is busy.
    ///
    /// # Safety
    /// `completions` must be of this domain, and outlive `self`.
    #[inline]
    pub unsafe fn to(
        &mut self,
        peer: Peer,
        completions: &Completions,
    ) -> Result<*mut sys::fid_ep, CallError> {
        let connections = &self.peers[peer.0 as usize].connections;
        if let Some(connection) = connections.iter().rfind(|it| it.state == State::Up) {
            return Ok(connection.endpoint.as_ptr());
        }
        if connections.is_empty() {
            // SAFETY: the caller's promise.
            unsafe { self.connect(peer, None, completions) }?;
        }
        Err(CallError::new("fi_connect", libc::EAGAIN))
    }

    /// Accepts the peer's `request`, or with none calls the peer. Its rule is that of [`Self::to`].
    #[cold]
    #[doc(alias("fi_connect", "fi_accept"))]
    unsafe fn connect(
        &mut self,
        peer: Peer,
        request: Option<Info<'_>>,
        completions: &Completions,
    ) -> Result<(), CallError> {
        let (contact, info) = (&mut self.peers[peer.0 as usize], self.domain.info());
        let others = [self.events.base(), self.receiver.base()];
        // SAFETY: connections drop before all that is bound here. The provider copies the greeting.
        let connection = unsafe {
            let info = request.unwrap_or(info);
            let endpoint = self.domain.open_endpoint(info, peer.0 as usize, others, completions)?;
            if request.is_some() {
                call!("fi_accept", endpoint.as_ptr(), cm.accept(null_mut(), 0))?;
                Connection { endpoint, state: State::Answering }
            } else {
                let greeting = [&contact.address[..], &self.address[..]].concat();
                let (to, start) = (contact.address.as_raw(), greeting.as_ptr().cast());
                call!("fi_connect", endpoint.as_ptr(), cm.connect(to, start, greeting.len()))?;
                Connection { endpoint, state: State::Calling }
            }
        };
        contact.connections.push(connection);
        self.eager_polls = EAGER_POLLS;
        Ok(())
    }

    /// Call it with each poll, to make and end connections.
    ///
    /// # Safety
    /// `completions` must be of this domain, and outlive `self`.
    #[inline]
    pub unsafe fn tend(&mut self, is_urgent: bool, completions: &Completions) {
        self.polls = (self.polls + 1) % POLLS;
        let is_due = || self.polls == 0 && self.last_look.elapsed() >= LOOK;
        if is_urgent || self.eager_polls > 0 || is_due() {
            self.eager_polls = self.eager_polls.saturating_sub(1);
            // SAFETY: the caller's promise.
            unsafe { self.look(completions) };
        }
    }

    /// Handles events, unless a poll is owed for the last. Says whether one is owed now.
    ///
    /// # Safety
    /// `completions` must be of this domain, and outlive `self`.
    pub unsafe fn look(&mut self, completions: &Completions) -> bool {
        if self.eager_polls == EAGER_POLLS {
            return true;
        }
        self.last_look = Instant::now();
        for count in 0..EVENTS {
            let Some(event) = self.events.next() else { return count > 0 };
            self.eager_polls = EAGER_POLLS;
            // SAFETY: the caller's promise, and an event names an open object.
            unsafe {
                match event {
                    Event::Request(infos, greeting) => {
                        let request = infos.iter().next().expect("a request has its info");
                        self.answer(request, &greeting, completions);
                    }
                    Event::Connected(object) => self.bring_up(object),
                    // 1.17 must poll before it is given the same descriptor for a new connection.
                    Event::Ended(object) => {
                        drop(self.take(object));
                        break;
                    }
                }
            }
        }
        true
    }

    /// Accepts or rejects a request. Its rule is that of [`Self::to`].
    #[doc(alias = "fi_reject")]
    unsafe fn answer(&mut self, request: Info<'_>, greeting: &[u8], completions: &Completions) {
        let caller = greeting.strip_prefix(&self.address[..]).and_then(Address::new);
        let peer = caller.and_then(|caller| self.add_peer(caller).ok()).filter(|peer| {
            // When both ends call at once, the call from the lower address stands.
            let Contact { address, connections } = &self.peers[peer.0 as usize];
            *address <= self.address || connections.iter().all(|it| it.state != State::Calling)
        });
        // SAFETY: the caller's promise. The handle stays ours unless the request is accepted.
        unsafe {
            match peer.map(|peer| self.connect(peer, Some(request), completions)) {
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
            let handle = (*request.as_ptr()).handle;
            _ = call!("fi_reject", self.listener.as_ptr(), cm.reject(handle, null_mut(), 0));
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

    /// Takes a connection off its peer's list. `object` must be open.
    unsafe fn take(&mut self, object: *mut sys::fid) -> Option<(usize, Connection)> {
        // SAFETY: the caller's promise.
        let peer = unsafe { object.as_ref() }?.context.addr();
        let connections = &mut self.peers.get_mut(peer)?.connections;
        let position = connections.iter().position(|it| it.endpoint.base() == object)?;
        let connection = connections.remove(position);
        self.up -= usize::from(connection.state == State::Up);
        Some((peer, connection))
    }

    pub fn prepare_to_wait(&mut self, watch: &mut Vec<libc::pollfd>) -> Wait {
        // SAFETY: the queue is open.
        unsafe { self.waitable.prepare(watch) }
    }

    #[cfg(target_os = "linux")]
    pub fn break_dead(&self) {
        let socket = ..self.address.len() - SECRET;
        let peers = self.peers.iter().map(|peer| &peer.address[socket]).collect();
        crate::sockets::break_dead(&self.address[socket], &peers);
    }
}
