//! Frees what a rail holds for peers that have been given up on.

use std::time::Instant;

use ofi::Provider;

use super::FabricRail;
use crate::rail::{Event, LAST_MESSAGES, Port, Traffic};

/// A poll of the endpoint reports one failure. This many cover all that a peer can have pending,
/// after the reads that its socket still held.
const DRAINING_POLLS: usize = 512;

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
            connection.abandon();
            let is_reading = connection.pending(Traffic::Read) > 0;
            // Memory that waits for a read comes before a last message, which the peer can ask for.
            let now = Instant::now();
            self.abandoned.push((port, if is_reading { now } else { now + LAST_MESSAGES }));
        }
    }

    /// Cuts off the abandoned peers whose time has come.
    #[cold]
    pub(super) fn forget_abandoned(&mut self, on_event: &mut dyn FnMut(Event<'_>)) {
        let now = Instant::now();
        while let Some(index) = self.abandoned.iter().position(|&(_, due)| due <= now) {
            let (port, _) = self.abandoned.swap_remove(index);
            let connection = &mut self.connections[port.0 as usize];
            let must_wait = match &mut self.senders {
                Some(senders) => !senders.forget(port),
                // Closing a queue pair holds up the node for seconds if its packets cannot leave.
                None => self.provider == Provider::Verbs && !connection.is_drained(),
            };
            if must_wait {
                self.abandoned.push((port, now + LAST_MESSAGES));
            } else if connection.forget(&mut self.endpoint, self.provider) {
                on_event(Event::Forgotten(port));
                self.drain(port, on_event);
            }
        }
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
