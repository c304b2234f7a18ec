//! Futures that go on while nobody polls them.
//!
//! Handing each one to a thread would cost more than a small collective takes. So a caller that waits
//! polls the future itself, and the node's thread takes over only those that have been left alone.

use std::{
    mem::take,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll, Wake, Waker},
    thread,
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Node;
use crate::{Error, Result};

/// A task that could go on is taken over when its caller has left it for one or two of these.
const TICK: Duration = Duration::from_millis(1);

/// A node's thread for tasks. It starts with the first, and ends with the node.
#[derive(Default)]
pub(super) struct Runner {
    queues: Mutex<Queues>,
    bell: Condvar,
}

#[derive(Default)]
struct Queues {
    /// Those that the thread is to poll.
    ready: Vec<Weak<dyn Run>>,
    /// Those that their callers should poll, each with how often they had done so.
    watched: Vec<(Weak<dyn Run>, u64)>,
    has_thread: bool,
    /// Whether the thread has stopped ticking.
    is_asleep: bool,
    is_closed: bool,
}

trait Run: Send + Sync {
    fn run(self: Arc<Self>);

    /// Leaves it to the thread, unless its caller has polled it more often than that.
    fn take_over(self: Arc<Self>, polls: u64);
}

/// Dropping it drops the future, after any poll that is under way.
pub(crate) struct Task<T> {
    node: Node,
    shared: Arc<Shared<T>>,
}

struct Shared<T> {
    runner: Arc<Runner>,
    state: Mutex<State<T>>,
    caller: Mutex<Caller>,
}

enum State<T> {
    Running(BoxFuture<'static, Result<T>>),
    Finished(Result<T>),
    Over,
}

#[derive(Default)]
struct Caller {
    waker: Option<Waker>,
    polls: u64,
    /// Whether the thread has the task, and not the caller.
    is_away: bool,
    /// Whether the task has been woken since its last poll.
    is_woken: bool,
}

impl Node {
    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        future: BoxFuture<'static, Result<T>>,
    ) -> Task<T> {
        let runner = self.0.runner.clone();
        let started = self.check().and_then(|()| runner.start());
        let is_running = started.is_ok();
        let state =
            started.map_or_else(|error| State::Finished(Err(error)), |()| State::Running(future));
        let shared = Arc::new(Shared { runner, state: state.into(), caller: Mutex::default() });
        if is_running {
            shared.wake_by_ref();
        }
        Task { node: self.clone(), shared }
    }
}

impl Runner {
    fn start(self: &Arc<Self>) -> Result<()> {
        let mut queues = self.queues.lock();
        if !queues.has_thread {
            let runner = self.clone();
            let started =
                thread::Builder::new().name("railcast-tasks".into()).spawn(move || runner.work());
            started.map_err(|error| Error::os("start a thread", error))?;
            queues.has_thread = true;
        }
        Ok(())
    }

    pub fn close(&self) {
        self.queues.lock().is_closed = true;
        self.bell.notify_one();
    }

    fn work(&self) {
        let (mut queues, mut next_tick) = (self.queues.lock(), Instant::now());
        let mut overdue: Vec<(Weak<dyn Run>, u64)> = Vec::new();
        while !queues.is_closed {
            if Instant::now() >= next_tick {
                let due = std::mem::replace(&mut overdue, take(&mut queues.watched));
                MutexGuard::unlocked(&mut queues, || {
                    for (task, polls) in due {
                        task.upgrade().into_iter().for_each(|task| task.take_over(polls));
                    }
                });
                next_tick = Instant::now() + TICK;
            } else if !queues.ready.is_empty() {
                let ready = take(&mut queues.ready);
                MutexGuard::unlocked(&mut queues, || {
                    ready.iter().filter_map(Weak::upgrade).for_each(Run::run);
                });
            } else {
                queues.is_asleep = overdue.is_empty() && queues.watched.is_empty();
                if queues.is_asleep {
                    self.bell.wait(&mut queues);
                } else {
                    self.bell.wait_until(&mut queues, next_tick);
                }
            }
        }
    }

    fn enqueue(&self, task: Weak<dyn Run>) {
        self.queues.lock().ready.push(task);
        self.bell.notify_one();
    }

    fn watch(&self, task: Weak<dyn Run>, polls: u64) {
        let mut queues = self.queues.lock();
        queues.watched.push((task, polls));
        if take(&mut queues.is_asleep) {
            self.bell.notify_one();
        }
    }
}

impl<T: Send + 'static> Shared<T> {
    fn advance(self: &Arc<Self>, state: &mut State<T>) {
        self.caller.lock().is_woken = false;
        let waker = Waker::from(self.clone());
        if let State::Running(future) = state
            && let Poll::Ready(result) = future.as_mut().poll(&mut Context::from_waker(&waker))
        {
            *state = State::Finished(result);
        }
    }
}

impl<T: Send + 'static> Wake for Shared<T> {
    fn wake(self: Arc<Self>) {
        let mut caller = self.caller.lock();
        if std::mem::replace(&mut caller.is_woken, true) {
            return;
        }
        let (task, polls) = (Arc::downgrade(&self), caller.polls);
        if caller.is_away {
            drop(caller);
            self.runner.enqueue(task);
        } else {
            let waker = caller.waker.clone();
            drop(caller);
            self.runner.watch(task, polls);
            waker.into_iter().for_each(Waker::wake);
        }
    }
}

impl<T: Send + 'static> Run for Shared<T> {
    fn run(self: Arc<Self>) {
        let mut state = self.state.lock();
        self.advance(&mut state);
        let is_finished = matches!(*state, State::Finished(_));
        // The caller may be waiting for the lock, in order to give up.
        MutexGuard::unlock_fair(state);
        if is_finished {
            let waker = self.caller.lock().waker.take();
            waker.into_iter().for_each(Waker::wake);
        }
    }

    fn take_over(self: Arc<Self>, polls: u64) {
        let mut caller = self.caller.lock();
        if caller.polls == polls {
            caller.is_away = true;
            drop(caller);
            self.run();
        }
    }
}

impl<T: Send + 'static> Future for Task<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        self.node.check()?;
        let mut caller = self.shared.caller.lock();
        (caller.waker, caller.is_away) = (Some(cx.waker().clone()), false);
        caller.polls += 1;
        drop(caller);

        let mut state = self.shared.state.lock();
        self.shared.advance(&mut state);
        match std::mem::replace(&mut *state, State::Over) {
            State::Finished(result) => Poll::Ready(result),
            State::Over => panic!("a task was polled after it had finished"),
            running => {
                *state = running;
                Poll::Pending
            }
        }
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        // In a forked child, the lock may be held for ever.
        if self.node.check().is_ok() {
            *self.shared.state.lock() = State::Over;
        }
    }
}
