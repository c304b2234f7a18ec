//! Frees what a rail holds for peers that have been given up on.

use std::time::{Duration, Instant};

use ofi::Provider;

use super::{FabricRail, connection::Connection};
use crate::rail::{Event, LAST_MESSAGES, Port, Traffic};

/// A poll of the endpoint reports one failure. This many cover all that a peer can have pending,
/// after the reads that its socket still held.
const DRAINING_POLLS: usize = 512;
/// How long a verbs device has to fail what is pending with an abandoned peer, which is more than
/// its retries take. Closing the queue pair also does that, but can hold up the node for seconds.
const DEVICE_RETRIES: Duration = Duration::from_secs(30);

impl FabricRail {
    pub(super) fn start_abandoning(&mut self, port: Port) {
        self.gathered.remove(&port);
        self.doubted.shift_remove(&port);
        if let Some(senders) = &mut self.senders {
            senders.reopener.abandon(port);
        }
        let connection = &mut self.connections[port.0 as usize];
        if connection.is_silent() {
            self.endpoint.note_silent_reader();
        }
        if !connection.is_abandoned() {
            connection.deadline = Some(Instant::now() + DEVICE_RETRIES);
            let is_reading = connection.pending(Traffic::Read) > 0;
            // Memory that waits for a read comes before a last message, which the peer can ask for.
            let now = Instant::now();
            self.abandoned.push((port, if is_reading { now } else { now + LAST_MESSAGES }));
        }
    }

    /// Puts the abandoned port that has this address back in use, if the rail has senders. A new
    /// port would not know which of those have failed it, and so can never reach it.
    pub(super) fn restore(&mut self, address: &[u8]) -> Option<Port> {
        let senders = self.senders.as_mut()?;
        let has_it = |&(port, _): &(Port, Instant)| senders.address(port) == Some(address);
        let (port, _) = self.abandoned.swap_remove(self.abandoned.iter().position(has_it)?);
        senders.reopener.restore(port);
        self.connection(port).deadline = None;
        Some(port)
    }

    /// Adds an address to the endpoint. Over tcp, an abandoned port that still has it would soon
    /// end its connection, so that port lets go now.
    pub(super) fn take_over(&mut self, address: &[u8]) -> ofi::Result<ofi::Peer> {
        let peer = self.endpoint.add_peer(address)?;
        if self.provider != Provider::Tcp {
            return Ok(peer);
        }
        let mut is_removed = false;
        for (port, due) in &mut self.abandoned {
            let old = &mut self.connections[port.0 as usize];
            if old.is_in_endpoint() && old.peer == Some(peer) {
                if old.pending(Traffic::Read) > 0 {
                    // SAFETY: over tcp, a peer can be removed at any time.
                    unsafe { old.remove(&mut self.endpoint) };
                    is_removed = true;
                }
                old.let_go();
                *due = Instant::now();
            }
        }
        if is_removed { self.endpoint.add_peer(address) } else { Ok(peer) }
    }

    /// Cuts off the abandoned peers whose time has come.
    #[cold]
    pub(super) fn forget_abandoned(&mut self, on_event: &mut dyn FnMut(Event<'_>)) {
        let now = Instant::now();
        while let Some(index) = self.abandoned.iter().position(|&(_, due)| due <= now) {
            let (port, _) = self.abandoned.swap_remove(index);
            if self.try_to_remove(port) {
                self.connection(port).forget();
                on_event(Event::Forgotten(port));
                self.drain(port, on_event);
            } else {
                self.abandoned.push((port, now + LAST_MESSAGES));
            }
        }
    }

    /// Removes what the provider has for an abandoned peer. Returns false to be called again later.
    fn try_to_remove(&mut self, port: Port) -> bool {
        if let Some(senders) = &mut self.senders {
            return senders.forget(port);
        }
        if self.provider == Provider::Verbs {
            return self.try_to_remove_from_verbs(port);
        }
        // SAFETY: over tcp, a peer can be removed at any time.
        unsafe { self.connections[port.0 as usize].remove(&mut self.endpoint) };
        true
    }

    fn try_to_remove_from_verbs(&mut self, port: Port) -> bool {
        let is_shared = self.shares_its_address(port);
        let connection = &mut self.connections[port.0 as usize];
        if !connection.is_drained() {
            if connection.is_overdue() {
                self.doubted.insert(port);
            }
            return false;
        }
        if connection.was_accepted() && !is_shared {
            // SAFETY: the last post was accepted, and no other connection uses the peer.
            unsafe { connection.remove(&mut self.endpoint) };
        }
        // An address that cannot be removed stays in the provider, for the next peer that has it.
        !connection.is_in_endpoint() || connection.is_overdue()
    }

    /// Over verbs, a new process that listens where a lost one did has the same [`ofi::Peer`].
    fn shares_its_address(&self, port: Port) -> bool {
        let peer = self.connections[port.0 as usize].peer;
        let has_it = |it: &&Connection| it.is_in_endpoint() && it.peer == peer;
        self.connections.iter().filter(has_it).count() > 1
    }

    /// Closes the queue pair of an abandoned peer whose device has not failed its operations in
    /// time. The provider then fails them itself.
    ///
    /// # Safety
    /// The endpoint's last call must have been a poll that found nothing.
    pub(super) unsafe fn close_if_overdue(&mut self, port: Port) {
        let connection = &self.connections[port.0 as usize];
        if !connection.is_overdue() || connection.is_drained() || self.shares_its_address(port) {
            return;
        }
        let began = Instant::now();
        // SAFETY: an operation is pending after that poll, and no other connection uses the peer.
        unsafe { self.connections[port.0 as usize].remove(&mut self.endpoint) };
        self.blocked += began.elapsed();
    }

    /// Takes the failures of what was pending, so that its memory is let go in this poll.
    fn drain(&mut self, port: Port, on_event: &mut dyn FnMut(Event<'_>)) {
        for _ in 0..DRAINING_POLLS {
            if self.connection(port).is_drained() {
                break;
            }
            self.poll_once(on_event);
        }
    }
}
