//! The thread that runs the user's function for one job.

use std::{
    collections::BTreeSet,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use tokio::sync::oneshot;

use super::{
    BoxError, FeedError, Sharding,
    error::portable,
    job::{Job, State, TicketGuard},
    job_state::{Change, JobStatus, WorkerProgress},
    message::{Ending, FeedSpec},
};
use crate::{Error, Rank, Result, TensorSet, limits};

type Batches = Box<dyn Iterator<Item = Result<TensorSet, BoxError>>>;

/// The user's splits and function.
pub(super) struct Dataset {
    pub splits: usize,
    batches: Box<dyn Fn(usize) -> Result<Batches, BoxError> + Send + Sync>,
}

impl Dataset {
    pub fn new<S, I>(
        splits: impl IntoIterator<Item = S>,
        batches: impl Fn(S) -> Result<I, BoxError> + Send + Sync + 'static,
    ) -> Self
    where
        S: Clone + Send + Sync + 'static,
        I: IntoIterator<Item = Result<TensorSet, BoxError>> + 'static,
    {
        let splits = Vec::from_iter(splits);
        Self {
            splits: splits.len(),
            batches: Box::new(move |index| {
                Ok(Box::new(batches(splits[index].clone())?.into_iter()))
            }),
        }
    }
}

/// What all of a worker's jobs have in common.
pub(super) struct WorkerContext {
    pub rank: Rank,
    pub spec: FeedSpec,
    pub dataset: Dataset,
    pub is_leaving: AtomicBool,
}

type Pending = oneshot::Receiver<Result<JobStatus>>;

pub(super) struct Producer {
    context: Arc<WorkerContext>,
    job: Arc<Job>,
}

impl Producer {
    pub fn start(context: &Arc<WorkerContext>, job: &Arc<Job>) {
        // Asked here, so that it precedes every other entry of this job.
        let start = job.recorder.ask(Change::Start);
        let producer = Self { context: context.clone(), job: job.clone() };
        let run = move || producer.job.end(producer.run(start).unwrap_or_else(Ending::Failed));
        if let Err(error) = std::thread::Builder::new().name("railcast-job".into()).spawn(run) {
            job.end(Ending::Failed(portable(Error::os("start a thread", error))));
        }
    }

    fn run(&self, start: Pending) -> Result<Ending, FeedError> {
        let WorkerContext { rank, spec, .. } = &*self.context;
        let job_options = &self.job.job_options;
        let Some(WorkerProgress { mut last, .. }) = self.await_progress(start)? else {
            return Ok(Ending::Left);
        };
        let share = spec.lap(job_options, *rank, None).count();
        let mut empty_splits = BTreeSet::new();
        loop {
            let own = spec.lap(job_options, *rank, last).next();
            if own.is_none() {
                return Ok(Ending::Exhausted);
            }
            let own = own.filter(|_| job_options.sharding != Sharding::Dynamic);
            let Some(ticket) = self.take(last, own)? else { return Ok(Ending::Left) };
            let split = spec.split(ticket);
            let guard = Arc::new(TicketGuard::new(ticket, split, self.job.recorder.clone()));
            if ticket >= spec.tickets(job_options) {
                return Ok(Ending::Exhausted);
            }
            last = Some(ticket);
            match self.make(split, &guard) {
                Ok(0) => {
                    empty_splits.insert(split);
                }
                Ok(_) => empty_splits.clear(),
                Err(error) => {
                    guard.cut_short();
                    return Err(error);
                }
            }
            if spec.is_endless && empty_splits.len() == share {
                return Err(self.failed(split, "the feed is endless, but no split yields a batch"));
            }
        }
    }

    /// Gets the next ticket once its batches are wanted, or none if this worker is to stop.
    fn take(&self, last: Option<u64>, own: Option<u64>) -> Result<Option<u64>, FeedError> {
        let is_wanted = |state: &State| state.trainers > 0 && state.queue.wants_split();
        let Some(state) = self.job.wait_until(is_wanted) else { return Ok(None) };
        if self.context.is_leaving.load(Ordering::Relaxed) {
            return Ok(None);
        }
        // Under the lock, so that the job is not freed and started again before this is asked.
        let pending = self.job.recorder.ask(Change::Take { last, own });
        drop(state);
        let taken = self.await_progress(pending)?.and_then(|progress| progress.last);
        Ok(taken.filter(|_| taken != last))
    }

    /// Returns none if the worker has stopped.
    fn await_progress(&self, pending: Pending) -> Result<Option<WorkerProgress>, FeedError> {
        let Ok(status) = pending.blocking_recv() else { return Ok(None) };
        let JobStatus { progress, lost, known_consumers, .. } = status.map_err(portable)?;
        self.job.drop_earlier_consumers(&known_consumers);
        self.job.report(lost);
        Ok(Some(progress))
    }

    /// Puts the batches of one split in the queue, and counts them.
    fn make(&self, split: usize, guard: &Arc<TicketGuard>) -> Result<u64, FeedError> {
        let failed = |error: BoxError| self.failed(split, &format!("{error:#}"));
        let make = || {
            let batches = (self.context.dataset.batches)(split).map_err(failed)?;
            let mut count = 0;
            for batch in batches {
                let batch = batch.map_err(failed)?;
                Error::check_limit(batch.len(), limits::BATCH_TENSORS, "tensors in a batch")
                    .map_err(|error| failed(error.into()))?;
                self.push(batch, guard)?;
                count += 1;
            }
            Ok(count)
        };
        catch_unwind(AssertUnwindSafe(make)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            Err(self.failed(split, text.or(panic.downcast_ref().copied()).unwrap_or("it panicked")))
        })
    }

    fn push(&self, batch: TensorSet, guard: &Arc<TicketGuard>) -> Result<(), FeedError> {
        let bytes = batch.byte_len();
        if let Some(cache) = self.job.job_options.cache.filter(|&cache| bytes > cache) {
            return Err(FeedError::BatchExceedsCache { batch: bytes, cache });
        }
        if !self.job.push(batch, guard) {
            return Err(FeedError::WorkerStopped { worker: self.context.rank });
        }
        Ok(())
    }

    fn failed(&self, split: usize, message: &str) -> FeedError {
        let message = message[..message.floor_char_boundary(limits::TEXT)].into();
        FeedError::SplitFailed { worker: self.context.rank, split, message }
    }
}
