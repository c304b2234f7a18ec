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
    book::{Account, Change, Statement},
    error::portable,
    job::{Hold, Job, State},
    message::{Ending, Shape},
};
use crate::{Error, Rank, Result, TensorSet, limits};

type Batches = Box<dyn Iterator<Item = Result<TensorSet, BoxError>>>;

/// The user's splits and function.
pub(super) struct Recipe {
    pub splits: usize,
    batches: Box<dyn Fn(usize) -> Result<Batches, BoxError> + Send + Sync>,
}

impl Recipe {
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
pub(super) struct Workshop {
    pub rank: Rank,
    pub shape: Shape,
    pub recipe: Recipe,
    pub is_leaving: AtomicBool,
}

type Pending = oneshot::Receiver<Result<Statement>>;

pub(super) struct Maker {
    workshop: Arc<Workshop>,
    job: Arc<Job>,
}

impl Maker {
    pub fn start(workshop: &Arc<Workshop>, job: &Arc<Job>) {
        // Asked here, so that it precedes every other entry of this job.
        let start = job.recorder.ask(Change::Start);
        let maker = Self { workshop: workshop.clone(), job: job.clone() };
        let run = move || maker.job.end(maker.run(start).unwrap_or_else(Ending::Failed));
        if let Err(error) = std::thread::Builder::new().name("railcast-job".into()).spawn(run) {
            job.end(Ending::Failed(portable(Error::os("start a thread", error))));
        }
    }

    fn run(&self, start: Pending) -> Result<Ending, FeedError> {
        let (Workshop { rank, shape, .. }, terms) = (&*self.workshop, &self.job.terms);
        let Some(Account { mut last, .. }) = self.await_account(start)? else {
            return Ok(Ending::Left);
        };
        let share = shape.lap(terms, *rank, None).count();
        let mut empty_splits = BTreeSet::new();
        loop {
            let own = shape.lap(terms, *rank, last).next();
            if own.is_none() {
                return Ok(Ending::Exhausted);
            }
            let own = own.filter(|_| terms.sharding != Sharding::Dynamic);
            let Some(ticket) = self.take(last, own)? else { return Ok(Ending::Left) };
            let split = shape.split(ticket);
            let hold = Arc::new(Hold::new(ticket, split, self.job.recorder.clone()));
            if ticket >= shape.tickets(terms) {
                return Ok(Ending::Exhausted);
            }
            last = Some(ticket);
            match self.make(split, &hold).inspect_err(|_| hold.cut_short())? {
                0 => _ = empty_splits.insert(split),
                _ => empty_splits.clear(),
            }
            if shape.is_endless && empty_splits.len() == share {
                return Err(self.failed(split, "the feed is endless, but no split yields a batch"));
            }
        }
    }

    /// Gets the next ticket once its batches are wanted, or none if this worker is to stop.
    fn take(&self, last: Option<u64>, own: Option<u64>) -> Result<Option<u64>, FeedError> {
        let is_wanted = |state: &State| state.trainers > 0 && state.window.wants_split();
        let Some(state) = self.job.wait_until(is_wanted) else { return Ok(None) };
        if self.workshop.is_leaving.load(Ordering::Relaxed) {
            return Ok(None);
        }
        // Under the lock, so that the job is not freed and started again before this is asked.
        let pending = self.job.recorder.ask(Change::Take { last, own });
        drop(state);
        let taken = self.await_account(pending)?.and_then(|account| account.last);
        Ok(taken.filter(|_| taken != last))
    }

    /// Returns none if the worker has stopped.
    fn await_account(&self, pending: Pending) -> Result<Option<Account>, FeedError> {
        let Ok(statement) = pending.blocking_recv() else { return Ok(None) };
        let Statement { account, lost, known_consumers, .. } = statement.map_err(portable)?;
        self.job.drop_earlier_consumers(&known_consumers);
        self.job.report(lost);
        Ok(Some(account))
    }

    /// Puts the batches of one split in the window, and counts them.
    fn make(&self, split: usize, hold: &Arc<Hold>) -> Result<u64, FeedError> {
        let failed = |error: BoxError| self.failed(split, &format!("{error:#}"));
        let make = || {
            let mut batches = (self.workshop.recipe.batches)(split).map_err(failed)?;
            batches.try_fold(0, |count, batch| {
                let batch = batch.map_err(failed)?;
                Error::check_limit(batch.len(), limits::BATCH_TENSORS, "tensors in a batch")
                    .map_err(|error| failed(error.into()))?;
                self.push(batch, hold).map(|()| count + 1)
            })
        };
        catch_unwind(AssertUnwindSafe(make)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            Err(self.failed(split, text.or(panic.downcast_ref().copied()).unwrap_or("it panicked")))
        })
    }

    fn push(&self, batch: TensorSet, hold: &Arc<Hold>) -> Result<(), FeedError> {
        let bytes = batch.byte_len();
        if let Some(cache) = self.job.terms.cache.filter(|&cache| bytes > cache) {
            return Err(FeedError::BatchExceedsCache { batch: bytes, cache });
        }
        if !self.job.push(batch, hold) {
            return Err(FeedError::WorkerStopped { worker: self.workshop.rank });
        }
        Ok(())
    }

    fn failed(&self, split: usize, message: &str) -> FeedError {
        let message = message[..message.floor_char_boundary(limits::TEXT)].into();
        FeedError::SplitFailed { worker: self.workshop.rank, split, message }
    }
}
