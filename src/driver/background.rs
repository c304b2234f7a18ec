//! The node's own thread, which serves peers and heartbeats while the application computes.

use std::{
    os::unix::net::UnixDatagram, sync::atomic::Ordering::Relaxed, task::Waker, time::Duration,
};

use topology::CpuList;

use super::{
    Driver,
    courtesy::{Courtesy, timed_yield},
    wait::BUSY_SPIN,
    wake_finished,
};
use crate::{mover::bind_this_thread, rail::Watch};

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
struct WakeAllOnExit<'a>(&'a Driver);

impl Drop for WakeAllOnExit<'_> {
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
        let _wake_all = WakeAllOnExit(self);
        bind_this_thread(cpus.as_ref());
        let mut watch = Watch::default();
        // Not the waiters' own: the caller that keeps us from a core has that core when it waits.
        let mut courtesy = Courtesy::default();
        loop {
            let mut core = self.lock();
            let now = core.clock.read();
            if core.engine.is_closed() {
                return;
            }
            watch.clear();
            let (state, sleep) = if self.is_attended.swap(false, Relaxed) {
                (Background::Dozing, TAKEOVER)
            } else {
                core.poll_rails();
                if core.has_jobs() {
                    core.background = Background::Awake;
                    core = self.step_jobs(core);
                }
                core.end_burst();
                let spin = if courtesy.are_cores_busy(now) { BUSY_SPIN } else { SPIN };
                if core.clock.idle() < spin || core.has_jobs() || core.engine.is_closed() {
                    (Background::Awake, Duration::ZERO)
                } else {
                    let due = core.engine.deadline(now).saturating_sub(now);
                    let are_bytes_moving = core.are_bytes_moving();
                    (Background::Asleep, core.rails.rest(&mut watch, are_bytes_moving).min(due))
                }
            };
            core.background = if sleep.is_zero() { Background::Awake } else { state };
            let is_dozing = matches!(core.background, Background::Dozing);
            wake_finished(core);
            if sleep.is_zero() {
                // Whoever we have woken, or whoever waits for the lock, may need our core.
                if !courtesy.are_cores_busy(now) {
                    courtesy.note_yield(now, timed_yield());
                }
                continue;
            }
            watch.add(bell);
            // For as long as tasks keep polling, we need not even take the lock.
            while !watch.wait(sleep) && is_dozing && self.is_attended.swap(false, Relaxed) {}
            if watch.is_last_ready() {
                while bell.recv(&mut [0]).is_ok() {}
            }
        }
    }
}
