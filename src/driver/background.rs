//! The node's own thread, which serves peers and heartbeats while the application computes.

use std::{os::unix::net::UnixDatagram, task::Waker, time::Duration};

use rustix::event::{PollFd, PollFlags, Timespec};
use smallvec::SmallVec;
use topology::CpuList;

use super::{Driver, wake_finished};

/// We take over when no task has polled the rails for this long. Until then we keep off their
/// descriptors, or every message would wake two threads.
const TAKEOVER: Duration = Duration::from_millis(1);
/// How long we keep polling after an event: long enough for a reply to its reply.
const SPIN: Duration = Duration::from_micros(50);

pub(super) enum Background {
    Awake,
    /// Sleeping only on a timer, since a task is polling the rails.
    Dozing,
    /// Sleeping on the rails' descriptors.
    Asleep,
    Gone,
}

/// Wakes everybody when the thread ends, even by a panic, so that nobody waits for it.
struct Farewell<'a>(&'a Driver);

impl Drop for Farewell<'_> {
    fn drop(&mut self) {
        let mut core = self.0.lock();
        core.background = Background::Gone;
        let wakers = std::mem::take(&mut core.wakers);
        drop(core);
        wakers.into_values().flatten().for_each(Waker::wake);
    }
}

impl Driver {
    pub(super) fn run_background(&self, bell: &UnixDatagram, cpus: Option<CpuList>) {
        let _farewell = Farewell(self);
        if let Some(Err(error)) = cpus.as_ref().map(topology::bind_this_thread) {
            tracing::warn!("the node's thread runs away from its NIC: {error}");
        }
        let mut descriptors = Vec::new();
        loop {
            let mut core = self.lock();
            let now = core.clock.read();
            if core.engine.is_closed() {
                return;
            }
            descriptors.clear();
            let (state, sleep) = if std::mem::take(&mut core.is_attended) {
                (Background::Dozing, TAKEOVER)
            } else {
                core.poll_rails();
                core.end_burst();
                if core.clock.idle() < SPIN || core.engine.is_closed() {
                    (Background::Awake, Duration::ZERO)
                } else {
                    let due = core.engine.deadline(now).saturating_sub(now);
                    (Background::Asleep, core.rails.rest(&mut descriptors).min(due))
                }
            };
            core.background = if sleep.is_zero() { Background::Awake } else { state };
            wake_finished(core);
            if sleep.is_zero() {
                std::thread::yield_now();
                continue;
            }
            let rails = descriptors.iter().map(|descriptor| PollFd::new(descriptor, PollFlags::IN));
            let mut all: SmallVec<[_; 8]> =
                rails.chain([PollFd::new(bell, PollFlags::IN)]).collect();
            // An interruption only makes the next turn early.
            _ = rustix::event::poll(&mut all, Timespec::try_from(sleep).ok().as_ref());
            if all.last().is_some_and(|bell| !bell.revents().is_empty()) {
                while bell.recv(&mut [0]).is_ok() {}
            }
        }
    }
}
