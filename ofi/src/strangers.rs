//! Closes the connections to a tcp listener that never become a peer's.
//!
//! The provider accepts a socket without a word, and keeps it until it has said something. So we
//! watch the listener, and after it has had callers we search the process for their sockets. One
//! that is shut down is closed by the provider. A member that is hit calls again.
//!
//! libfabric 2.x loses track of a socket on which it has read a header and found nothing after it,
//! and then never closes it. So callers inherit a low-water mark from the listener, which hides
//! them from the provider until they have sent more than a header, or have been shut down.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::ffi::c_int;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use crate::address::Address;
use crate::sockets;

/// How long a caller has to become a peer.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);
/// The same when the process is out of descriptors.
const SHORT_PATIENCE: Duration = Duration::from_millis(100);
/// The most that a search leaves waiting, and the most callers between two searches.
const MAX_WAITING: usize = 32;
/// The size of `ofi_ctrl_hdr`, with which a request to connect begins.
const HEADER: c_int = 32;

pub(crate) struct Strangers {
    /// The provider's socket, which is open for as long as its passive endpoint.
    listener: Option<RawFd>,
    address: Address,
    /// Callers since the last search.
    callers: usize,
    /// The addresses of those that it left waiting, the newest first.
    spared: Vec<Address>,
    next_search: Option<Instant>,
    /// Whether a caller waits that there is no descriptor for, so that the listener stays readable.
    pub is_jammed: bool,
}

impl Strangers {
    /// The provider must listen at `address` for as long as the result is used.
    pub fn new(address: Address) -> Self {
        let is_it = |&fd: &RawFd| sockets::is_bound_to(fd, &address) && sockets::is_listening(fd);
        let listener = sockets::descriptors().into_iter().find(is_it);
        match listener {
            Some(listener) => {
                sockets::prepare_listener(listener);
                sockets::set_low_water_mark(listener, HEADER + 1);
            }
            None => tracing::debug!("cannot find the listener, so idle connections to it are kept"),
        }
        let spared = Vec::new();
        Self { listener, address, callers: 0, spared, next_search: None, is_jammed: false }
    }

    /// Call it before each read of the event queue, which accepts one caller.
    pub fn note_caller(&mut self) {
        self.is_jammed = false;
        if let Some(listener) = self.listener.filter(|&fd| sockets::is_readable(fd)) {
            self.callers += 1;
            self.is_jammed = sockets::copy(listener).is_none();
            self.search_within(self.patience());
        }
    }

    /// Lifts the low-water mark of the caller from that address, which would hide its short
    /// messages. Returns false if its socket is not found, and it must then not be accepted.
    pub fn admit(&self, caller: &[u8]) -> bool {
        if self.listener.is_none() {
            return true;
        }
        let is_it = |&fd: &RawFd| {
            *sockets::peer_address(fd, self.address.len()) == *caller
                && sockets::is_bound_to(fd, &self.address)
        };
        // The newest socket is likely to have the highest number.
        let Some(fd) = sockets::descriptors().into_iter().rfind(is_it) else { return false };
        sockets::set_low_water_mark(fd, 1);
        true
    }

    fn patience(&self) -> Duration {
        if self.is_jammed { SHORT_PATIENCE } else { PATIENCE }
    }

    pub fn search_within(&mut self, time: Duration) {
        let due = Instant::now() + time;
        self.next_search = Some(self.next_search.map_or(due, |earlier| earlier.min(due)));
    }

    pub fn is_search_due(&self, now: Instant) -> bool {
        self.callers >= MAX_WAITING || self.next_search.is_some_and(|due| due <= now)
    }

    /// Shuts down the callers that have waited too long, and the oldest of too many, apart from
    /// those whose addresses are among `peers`.
    pub fn search(&mut self, peers: &HashSet<Address>) {
        (self.callers, self.next_search) = (0, None);
        let address = self.address;
        let is_stranger = |fd| {
            sockets::is_bound_to(fd, &address)
                && !sockets::is_listening(fd)
                && !peers.contains(&sockets::peer_address(fd, address.len()))
        };
        let found = sockets::descriptors().into_iter().filter(|&fd| is_stranger(fd));
        let with_address = |fd| (fd, sockets::peer_address(fd, address.len()));
        let mut waiting = Vec::from_iter(found.map(with_address));
        // The newest first. The kernel's times cannot tell, since hundreds may come in one tick.
        let known = std::mem::take(&mut self.spared);
        waiting
            .sort_by_key(|(fd, caller)| (known.iter().position(|it| it == caller), Reverse(*fd)));
        for (younger, (fd, caller)) in waiting.into_iter().enumerate() {
            let waited = sockets::time_since_sending(fd);
            // One that has just spoken may be a member that waited in the backlog.
            let is_spared = younger < MAX_WAITING && waited < self.patience();
            if is_spared || sockets::is_readable(fd) {
                self.spared.push(caller);
                self.search_within(self.patience().saturating_sub(waited).max(PATIENCE / 5));
            } else {
                sockets::shut_down_if(fd, is_stranger);
            }
        }
    }
}
