//! How a task waits for an operation: it spins, then yields, then sleeps.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use super::{Background, Core, Driver};
use crate::{
    Error,
    protocol::{Flush, Goods, Handle, OpId, Outcome},
};

/// A task keeps polling for this long after the last activity: several round trips over tcp, and
/// a few times the cost of the two wake-ups that sleeping takes.
const SPIN: Duration = Duration::from_micros(200);
/// And for this long while bulk data moves, since serving a read takes polls but shows no events.
const BULK_SPIN: Duration = Duration::from_millis(20);
/// Past a round trip within a host, the peer may be waiting for our core, so we offer it.
const YIELD_AFTER: Duration = Duration::from_micros(3);
/// A yield this slow means that another thread wanted the core, so bulk spinning stops.
const CONTENDED: Duration = Duration::from_micros(100);
/// The longest that one poll keeps the executor from its other tasks.
const SLICE: Duration = Duration::from_micros(50);
/// An operation that is ready at once polls the rails only if nobody has for this long.
const FRESH: Duration = Duration::from_micros(20);

/// Only one waiting task spins, or thousands would crowd the executor. The newest takes over.
#[derive(Default)]
pub(super) struct Spinner {
    current: Option<OpId>,
    /// The one that it took over from, which goes on if it finishes first.
    previous: Option<OpId>,
}

/// One future's wait for its operation.
pub(crate) struct Wait {
    handle: Handle,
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
        let (op, start) = (wait.handle.op, self.now());
        let (mut now, mut is_contended, mut has_woken) = (start, false, false);
        let mut core = self.lock();
        if core.last_attended.is_none_or(|attended| now > attended + FRESH) {
            core.attend(now);
        } else if std::mem::take(&mut core.is_in_burst) {
            core.flush(now, Flush::Everything);
        }
        loop {
            if let Some(outcome) = core.collect(wait.handle, now) {
                let successor = core.retire(op).and_then(|next| core.wakers.remove(&next));
                self.unlock(core);
                successor.into_iter().flatten().for_each(std::task::Waker::wake);
                return Poll::Ready(outcome);
            }
            let patience =
                if core.engine.has_transfers() && !is_contended { BULK_SPIN } else { SPIN };
            let is_spinner = core.spinner.claim(op, std::mem::take(&mut wait.is_new));
            if !is_spinner || now > core.last_activity + patience {
                core.park(op, is_spinner, cx);
                self.unlock(core);
                return Poll::Pending;
            }
            if has_woken || now > start + SLICE {
                self.unlock(core);
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            let is_idle = now > core.last_activity + YIELD_AFTER;
            has_woken = self.unlock(core);
            if is_idle {
                let before = self.now();
                std::thread::yield_now();
                is_contended = self.now() > before + CONTENDED;
            }
            core = self.lock();
            now = self.now();
            core.attend(now);
        }
    }

    /// Stops waiting, and returns the memory that can go back to the caller at once.
    pub fn give_up(&self, wait: &Wait) -> Goods {
        if self.check().is_err() {
            return Goods::None;
        }
        let mut core = self.lock();
        let wakers = core.wakers.remove(&wait.handle.op);
        let successor = core.retire(wait.handle.op).and_then(|next| core.wakers.remove(&next));
        drop(core);
        // Other futures may have joined the same request. Woken, they will register again.
        wakers.into_iter().chain(successor).flatten().for_each(std::task::Waker::wake);
        self.call(|engine, _| engine.give_up(wait.handle))
    }
}

impl Spinner {
    fn claim(&mut self, op: OpId, is_new: bool) -> bool {
        if self.current != Some(op) && (is_new || self.current.is_none()) {
            // Each is owed one turn. Otherwise a long wait would be woken after every short one.
            self.previous = self.current.replace(op).filter(|_| is_new);
        }
        self.current == Some(op)
    }
}

impl Core {
    fn attend(&mut self, now: Duration) {
        self.turn(now);
        self.last_attended = Some(now);
    }

    fn collect(&mut self, handle: Handle, now: Duration) -> Option<Outcome> {
        let Some(outcome) = self.engine.collect(handle) else {
            // Only a panic ends the background thread with operations unfinished.
            return matches!(self.background, Background::Gone).then(|| Error::Closed.into());
        };
        // Delivery may have freed credit.
        self.flush(now, Flush::Everything);
        Some(outcome)
    }

    /// Ends `op`'s turn as the spinner, and returns whose turn it is now.
    fn retire(&mut self, op: OpId) -> Option<OpId> {
        self.spinner.current.take_if(|current| *current == op)?;
        self.spinner.previous.take()
    }

    fn park(&mut self, op: OpId, is_spinner: bool, cx: &Context<'_>) {
        if is_spinner {
            (self.spinner, self.last_attended) = Default::default();
        }
        let wakers = self.wakers.entry(op).or_default();
        if !wakers.iter().any(|waker| waker.will_wake(cx.waker())) {
            wakers.push(cx.waker().clone());
        }
    }
}
