//! One job on one worker: a thread that runs the user's function, and the window that it fills.

use std::{
    collections::BTreeSet,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::{Notify, mpsc, oneshot};

use super::{
    BoxError, FeedError, Sharding,
    error::portable,
    ledger::{Entry, JobId, Seat, Statement},
    message::{Ending, Shape},
    options::Terms,
    window::{Cursor, Window},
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

/// An entry for the ledger, and where its answer goes.
pub(super) type Errand = (JobId, Entry, Option<oneshot::Sender<Result<Statement>>>);

/// What all of a worker's jobs have in common.
pub(super) struct Workshop {
    pub rank: Rank,
    pub shape: Shape,
    pub recipe: Recipe,
    pub errands: mpsc::UnboundedSender<Errand>,
    pub is_leaving: AtomicBool,
}

/// A ticket whose batches are on their way. When the last of them lets go, the ledger is told.
pub(super) struct Hold {
    pub ticket: u64,
    finish: Mutex<Option<Errand>>,
    errands: mpsc::UnboundedSender<Errand>,
}

impl Hold {
    /// A batch will not be read, so the ticket stays in the ledger.
    pub fn cut_short(&self) {
        self.finish.lock().take();
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        _ = self.finish.get_mut().take().map(|finish| self.errands.send(finish));
    }
}

pub(super) type Made = (TensorSet, Arc<Hold>);

/// Dropping it ends its thread, once the user's function has returned.
pub(super) struct Job(Arc<Shelf>, Terms);

struct Shelf {
    state: Mutex<State>,
    has_room: Condvar,
    has_news: Notify,
}

struct State {
    window: Window<Made>,
    ending: Option<Ending>,
}

/// What a trainer is due next. Each comes with a count of batches that it will not get.
pub(super) enum Next {
    Batch(Made, u64),
    End(Ending, u64),
}

impl Job {
    pub fn start(workshop: &Arc<Workshop>, id: JobId, terms: Terms, seat: Seat) -> Self {
        let state = State { window: Window::new(&terms), ending: None }.into();
        let shelf = Arc::new(Shelf { state, has_room: Condvar::new(), has_news: Notify::new() });
        let maker = Maker { workshop: workshop.clone(), shelf: shelf.clone(), id, terms, seat };
        let run = move || maker.shelf.end(maker.run().unwrap_or_else(Ending::Failed));
        if let Err(error) = std::thread::Builder::new().name("railcast-job".into()).spawn(run) {
            shelf.end(Ending::Failed(portable(Error::os("start a thread", error))));
        }
        Self(shelf, terms)
    }

    pub fn join(&self, terms: &Terms, consumer: u32) -> Result<Cursor, FeedError> {
        terms.check_same(&self.1).map(|()| self.0.state.lock().window.cursor(consumer))
    }

    pub fn leave(&self, cursor: &Cursor) {
        self.0.state.lock().window.leave(cursor);
        self.0.has_room.notify_one();
    }

    /// Dropping the future loses nothing.
    pub async fn next(&self, cursor: &mut Cursor) -> Next {
        loop {
            let news = self.0.has_news.notified();
            if let Some(next) = self.try_next(cursor) {
                return next;
            }
            news.await;
        }
    }

    fn try_next(&self, cursor: &mut Cursor) -> Option<Next> {
        let State { window, ending } = &mut *self.0.state.lock();
        let Some((made, skipped)) = window.take(cursor) else {
            return Some(Next::End(ending.clone()?, window.leftovers()));
        };
        if window.is_low() {
            self.0.has_room.notify_one();
        }
        Some(Next::Batch(made, skipped))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.0.end(Ending::Left);
        self.0.state.lock().window.unread().for_each(|((_, hold), _)| hold.cut_short());
    }
}

impl Shelf {
    fn end(&self, ending: Ending) {
        self.state.lock().ending.get_or_insert(ending);
        self.has_room.notify_one();
        self.has_news.notify_waiters();
    }

    /// Returns none if the job has been dropped.
    fn wait_until(
        &self,
        is_ready: impl Fn(&Window<Made>) -> bool,
    ) -> Option<MutexGuard<'_, State>> {
        let mut state = self.state.lock();
        self.has_room.wait_while(&mut state, |s| s.ending.is_none() && !is_ready(&s.window));
        state.ending.is_none().then_some(state)
    }
}

struct Maker {
    workshop: Arc<Workshop>,
    shelf: Arc<Shelf>,
    id: JobId,
    terms: Terms,
    seat: Seat,
}

impl Maker {
    fn run(&self) -> Result<Ending, FeedError> {
        let (Workshop { rank, shape, .. }, terms) = (&*self.workshop, &self.terms);
        let share = shape.lap(terms, *rank, None).count();
        let (mut last, mut empty_splits) = (None, BTreeSet::new());
        loop {
            let own = shape.lap(terms, *rank, last).next();
            if own.is_none() {
                return Ok(Ending::Exhausted);
            }
            let own = own.filter(|_| terms.sharding != Sharding::Dynamic);
            let Some(hold) = self.take(last, own)? else { return Ok(Ending::Left) };
            if hold.ticket >= shape.tickets(terms) {
                return Ok(Ending::Exhausted);
            }
            last = Some(hold.ticket);
            let split = shape.split(hold.ticket);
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
    fn take(&self, last: Option<u64>, own: Option<u64>) -> Result<Option<Arc<Hold>>, FeedError> {
        let (Workshop { errands, is_leaving, .. }, seat) = (&*self.workshop, self.seat);
        if self.shelf.wait_until(Window::wants_split).is_none()
            || is_leaving.load(Ordering::Relaxed)
        {
            return Ok(None);
        }
        let (reply, answer) = oneshot::channel();
        _ = errands.send((self.id.clone(), Entry::Take { seat, last, own }, Some(reply)));
        let Ok(statement) = answer.blocking_recv() else { return Ok(None) };
        let taken = statement.map_err(portable)?.account.last;
        Ok(taken.filter(|_| taken != last).map(|ticket| {
            let finish = Some((self.id.clone(), Entry::Finish { seat, ticket }, None)).into();
            Arc::new(Hold { ticket, finish, errands: errands.clone() })
        }))
    }

    /// Shelves the batches of one split, and counts them.
    fn make(&self, split: usize, hold: &Arc<Hold>) -> Result<u64, FeedError> {
        let failed = |error: BoxError| self.failed(split, &format!("{error:#}"));
        let make = || {
            let mut batches = (self.workshop.recipe.batches)(split).map_err(failed)?;
            batches.try_fold(0, |count, batch| {
                let batch = batch.map_err(failed)?;
                Error::check_limit(batch.len(), limits::BATCH_TENSORS, "tensors in a batch")
                    .map_err(|error| failed(error.into()))?;
                self.shelve(batch, hold).map(|()| count + 1)
            })
        };
        catch_unwind(AssertUnwindSafe(make)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            Err(self.failed(split, text.or(panic.downcast_ref().copied()).unwrap_or("it panicked")))
        })
    }

    fn shelve(&self, batch: TensorSet, hold: &Arc<Hold>) -> Result<(), FeedError> {
        let bytes = batch.byte_len();
        if let Some(cache) = self.terms.cache.filter(|&cache| bytes > cache) {
            return Err(FeedError::BatchExceedsCache { batch: bytes, cache });
        }
        let stopped = FeedError::WorkerStopped { worker: self.workshop.rank };
        let state = self.shelf.wait_until(|window| window.has_room(bytes));
        state.ok_or(stopped)?.window.push((batch, hold.clone()), bytes);
        self.shelf.has_news.notify_waiters();
        Ok(())
    }

    fn failed(&self, split: usize, message: &str) -> FeedError {
        let message = message[..message.floor_char_boundary(limits::TEXT)].into();
        FeedError::SplitFailed { worker: self.workshop.rank, split, message }
    }
}
