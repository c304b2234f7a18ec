//! The moment at which a batch becomes its trainer's.

use std::{collections::VecDeque, fmt, sync::Arc};

use futures_util::FutureExt;
use parking_lot::Mutex;

use super::{
    connection::{Connection, Sender},
    message::Reply,
};
use crate::{Error, Rank, TensorSet};

/// Some tensors of a feed, and where they are from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Batch {
    /// What the worker's function yielded. From this rank's own worker, it is not copied.
    pub tensors: TensorSet,
    /// The worker that made it.
    pub worker: Rank,
    /// Its split's position in the feed's list.
    pub split: usize,
    /// How many times the job had been through the splits before, from 0.
    pub epoch: u64,
}

/// A batch that has come, but does not count as read. [`Reader::offer`](super::Reader::offer)
/// makes one. Dropping it loses nothing: the batch is offered again.
#[derive(Clone)]
pub struct Offer {
    batch: Arc<Mutex<Option<Batch>>>,
    /// Its place among the batches from that worker.
    number: u64,
    acknowledger: Arc<Acknowledger>,
}

impl Offer {
    pub(super) fn new(batch: Batch, number: u64, acknowledger: &Arc<Acknowledger>) -> Self {
        Self {
            batch: Arc::new(Mutex::new(Some(batch))),
            number,
            acknowledger: acknowledger.clone(),
        }
    }

    /// The batch, with its tensors shared, unless the offer has lapsed.
    pub fn peek(&self) -> Option<Batch> {
        self.batch.lock().clone().filter(|_| self.acknowledger.is_open(self.number))
    }

    /// Counts the batch as read, and returns it. The offer has lapsed if the batch has been
    /// accepted already, or has gone back to the job for another trainer.
    pub fn accept(&self) -> Option<Batch> {
        let mut batch = self.batch.lock();
        let batch = batch.take()?;
        if self.acknowledger.acknowledge(self.number) { Some(batch) } else { None }
    }

    pub(super) fn is_open(&self) -> bool {
        self.batch.lock().is_some() && self.acknowledger.is_open(self.number)
    }
}

impl fmt::Debug for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Offer").field(&self.peek()).finish()
    }
}

/// Tells a worker which batches are read and which are returned. No batch is ever both.
pub(super) struct Acknowledger {
    state: Mutex<State>,
    retained: Arc<Mutex<VecDeque<TensorSet>>>,
}

struct State {
    /// None once the trainer has left.
    worker: Option<Sender>,
    /// The batches before this number are read or returned.
    settled: u64,
    has_read: bool,
}

impl Acknowledger {
    pub fn new(connection: &Connection) -> Self {
        let state = State { worker: Some(connection.sender.clone()), settled: 0, has_read: false };
        Self { state: state.into(), retained: connection.retained.clone() }
    }

    fn is_open(&self, number: u64) -> bool {
        let state = self.state.lock();
        state.worker.is_some() && number >= state.settled
    }

    fn acknowledge(&self, number: u64) -> bool {
        let state = &mut *self.state.lock();
        let Some(worker) = state.worker.as_ref().filter(|_| number >= state.settled) else {
            return false;
        };
        self.retained.lock().pop_front();
        // The worker gives a closed node's unacknowledged batches to other trainers.
        let sent = worker.acknowledge().and_then(FutureExt::now_or_never);
        state.settled = number + 1;
        state.has_read = true;
        !matches!(sent, Some(Err(Error::Closed)))
    }

    /// Returns what is unread of the first `sent` batches.
    pub fn give_back(&self, sent: u64) {
        let mut state = self.state.lock();
        state.settled = state.settled.max(sent);
        if let Some(worker) = &state.worker {
            worker.send(&Reply::Returned);
        }
    }

    /// Returns all that is unread.
    pub fn leave(&self) {
        if let Some(worker) = self.state.lock().worker.take() {
            worker.send(&Reply::Leave);
        }
    }

    pub fn has_read(&self) -> bool {
        self.state.lock().has_read
    }
}
