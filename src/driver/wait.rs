//! How a task waits for an operation: it spins, then yields, then sleeps.

use std::{
    sync::atomic::Ordering::Relaxed,
    task::{Context, Poll},
    time::Duration,
};

use super::{Background, Core, Driver, Locked, courtesy::timed_yield};
use crate::{
    Error,
    protocol::{Flush, Handle, OpId, Outcome, Returned},
};

/// A task keeps polling for this long after the last activity: several round trips over tcp, and
/// a few times the cost of the two wake-ups that sleeping takes.
const SPIN: Duration = Duration::from_micros(200);
/// And for this long while bulk data moves, since serving a read takes polls but shows no events.
const BULK_SPIN: Duration = Duration::from_millis(20);
/// And only for this long while others want the cores.
pub(super) const BUSY_SPIN: Duration = Duration::from_micros(20);
/// After a yield this slow, another thread needs the core more than bulk spinning does.
const CONTENDED: Duration = Duration::from_micros(100);
/// The longest that one poll keeps the executor from its other tasks.
const SLICE: Duration = Duration::from_micros(100);
/// Polls between two looks at the clock, unless bulk data is moving.
const POLLS: usize = 12;
/// Of the operations that are ready at once, one in this many polls the rails.
const UNPOLLED: u32 = 8;

/// Only one waiting task spins, or thousands would crowd the executor. The newest takes over.
#[derive(Default)]
pub(super) struct Spinner {
    current: Option<OpId>,
    /// The one that it took over from, which goes on if it finishes first.
    previous: Option<OpId>,
}

/// What one poll has seen of its spinning.
#[derive(Default)]
struct Spin {
    start: Option<Duration>,
    is_contended: bool,
}

/// One future's wait for its operation.
pub(crate) struct Wait {
    pub handle: Handle,
    /// Whether it has yet to be polled.
    is_new: bool,
}

impl From<Handle> for Wait {
    fn from(handle: Handle) -> Self {
        Self { handle, is_new: true }
    }
}

impl Wait {
    /// Whether the operation goes on when its caller gives up.
    pub fn outlives_caller(&self) -> bool {
        self.handle.outlives_caller()
    }
}

impl Driver {
    pub fn poll(&self, wait: &mut Wait, cx: &mut Context<'_>) -> Poll<Outcome> {
        if let Err(error) = self.check() {
            return Poll::Ready(error.into());
        }
        let (op, mut core) = (wait.handle.op, self.lock());
        core.unpolled += 1;
        if core.unpolled >= UNPOLLED {
            core = self.attend(core, 1);
        }
        if core.is_in_burst {
            core.end_burst();
        }
        let mut spin: Option<Spin> = None;
        loop {
            if let Some(outcome) = core.collect(wait.handle) {
                let successor = core.retire(op).and_then(|next| core.wakers.remove(&next));
                self.unlock(core);
                successor.into_iter().flatten().for_each(std::task::Waker::wake);
                return Poll::Ready(outcome);
            }
            if !core.spinner.claim(op, std::mem::take(&mut wait.is_new)) {
                core.flush(Flush::Everything);
                return self.park(core, op, cx);
            }
            let has_transfers = core.engine.has_transfers();
            if let Some(spin) = &mut spin {
                let now = core.clock.read();
                core.end_burst();
                let (start, idle) = (*spin.start.get_or_insert(now), core.clock.idle());
                let limit = if core.courtesy.are_cores_busy(now) {
                    BUSY_SPIN
                } else if has_transfers && !spin.is_contended {
                    BULK_SPIN
                } else {
                    SPIN
                };
                if idle > limit {
                    core.spinner = Spinner::default();
                    self.hand_over(&mut core);
                    return self.park(core, op, cx);
                }
                let is_slice_over = now > start + SLICE;
                let must_yield = core.courtesy.is_yield_due(now, idle);
                if self.unlock(core) || is_slice_over {
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                let away = must_yield.then(timed_yield);
                core = self.lock();
                if let Some(away) = away {
                    core.courtesy.note_yield(now, away);
                    spin.is_contended = away > CONTENDED;
                }
            }
            spin.get_or_insert_default();
            core = self.attend(core, if has_transfers { 1 } else { POLLS });
        }
    }

    /// Polls the rails up to that many times, until something happens, and then steps a job.
    #[inline(always)]
    fn attend<'a>(&'a self, mut core: Locked<'a>, polls: usize) -> Locked<'a> {
        if !self.is_attended.load(Relaxed) {
            self.is_attended.store(true, Relaxed);
            // The background thread leaves the clock to us as well.
            core.clock.read();
        }
        core.unpolled = 0;
        for _ in 0..polls {
            if core.poll_rails() {
                break;
            }
        }
        if core.has_jobs() { self.step_jobs(core) } else { core }
    }

    fn park(&self, mut core: Locked<'_>, op: OpId, cx: &Context<'_>) -> Poll<Outcome> {
        let wakers = core.wakers.entry(op).or_default();
        if !wakers.iter().any(|waker| waker.will_wake(cx.waker())) {
            wakers.push(cx.waker().clone());
        }
        self.unlock(core);
        Poll::Pending
    }

    /// Stops waiting, and returns the memory that can go back to the caller at once.
    pub fn give_up(&self, wait: &Wait) -> Returned {
        if self.check().is_err() {
            return Returned::None;
        }
        let mut core = self.lock();
        let wakers = core.wakers.remove(&wait.handle.op);
        let successor = core.retire(wait.handle.op).and_then(|next| core.wakers.remove(&next));
        drop(core);
        // Other futures may have joined the same request. Woken, they will register again.
        wakers.into_iter().chain(successor).flatten().for_each(std::task::Waker::wake);
        self.call(|engine, _| engine.give_up(wait.handle, !wait.is_new))
    }
}

impl Spinner {
    fn claim(&mut self, op: OpId, is_new: bool) -> bool {
        if self.current != Some(op) && (is_new || self.current.is_none()) {
            // Only a new wait hands the role back when it ends. If every wait did, a long one would
            // be woken after each short one.
            self.previous = self.current.replace(op).filter(|_| is_new);
        }
        self.current == Some(op)
    }
}

impl Core {
    fn collect(&mut self, handle: Handle) -> Option<Outcome> {
        let Some(outcome) = self.engine.collect(handle) else {
            // Only a panic ends the background thread with operations unfinished.
            return matches!(self.background, Background::Gone).then(|| Error::Closed.into());
        };
        // Delivery may have freed credit.
        self.flush(Flush::Everything);
        Some(outcome)
    }

    /// Ends `op`'s turn as the spinner, and returns whose turn it is now.
    fn retire(&mut self, op: OpId) -> Option<OpId> {
        self.spinner.current.take_if(|current| *current == op)?;
        self.spinner.previous.take()
    }
}
