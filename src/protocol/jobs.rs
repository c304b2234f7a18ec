//! Work on bytes, which the engine emits and others do off its lock.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;

use super::wire::frame::TransferId;
use crate::{Error, Rank, Result, tensor::Task};

/// A task for any thread to [step](Self::step), and then to give back to the engine.
pub(crate) struct Job {
    pub(super) purpose: Purpose,
    /// Whether it may wait for a disk, and so must keep off the threads that poll.
    pub is_blocking: bool,
    shared: Arc<Shared>,
}

/// Who is to hear that a job has ended.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Gather {
        id: TransferId,
        reader: Rank,
    },
    Scatter {
        id: TransferId,
        source: Rank,
    },
    /// A wait for callers' streams.
    Order(TransferId),
    /// A copy of a small tensor from its GPU, which can then go in a frame.
    Download {
        id: TransferId,
        receiver: Rank,
    },
    Relocate(TransferId),
    /// Work for whoever has that transfer, or is about to.
    Owner(TransferId),
}

/// The engine's hold on a job. Dropping it cancels the job, and waits for a step that is under way
/// and for the copies that a GPU has begun. So the job's memory can be handed back at once. A blocking
/// job has no caller's memory, and is not waited for.
pub(super) struct JobHandle(Arc<Shared>);

struct Shared {
    /// None once the job has finished or been cancelled.
    task: Mutex<Option<Task>>,
    result: OnceLock<Result<()>>,
}

/// The jobs that nobody has taken, oldest first.
#[derive(Default)]
pub(super) struct Jobs(pub VecDeque<Job>);

impl Jobs {
    pub fn start(&mut self, purpose: Purpose, task: Task) -> JobHandle {
        let is_blocking = task.is_blocking();
        let shared = Arc::new(Shared { task: Mutex::new(Some(task)), result: OnceLock::new() });
        self.0.push_back(Job { purpose, is_blocking, shared: shared.clone() });
        JobHandle(shared)
    }
}

impl Job {
    /// Handles a few megabytes at most, and says whether the job is over.
    pub fn step(&self) -> bool {
        let (mut locked, mut taken) = (self.shared.task.lock(), None);
        let task = if self.is_blocking {
            std::mem::swap(&mut taken, &mut *locked);
            drop(locked);
            &mut taken
        } else {
            &mut *locked
        };
        let result = match task.as_mut().map(Task::step) {
            None => return true,
            Some(Ok(false)) => return false,
            Some(result) => result.map(drop),
        };
        *task = None;
        self.shared.result.get_or_init(|| result);
        true
    }

    /// Why it has failed, if it has.
    pub(super) fn error(&self) -> Option<&Error> {
        self.shared.result.get()?.as_ref().err()
    }

    pub(super) fn is_over(&self) -> bool {
        self.shared.task.try_lock().is_some_and(|task| task.is_none())
    }
}

impl JobHandle {
    /// How the job has ended, if it has.
    pub fn result(&self) -> Option<&Result<()>> {
        self.0.result.get()
    }

    pub fn has_succeeded(&self) -> bool {
        matches!(self.result(), Some(Ok(())))
    }
}

impl Drop for JobHandle {
    fn drop(&mut self) {
        *self.0.task.lock() = None;
    }
}
