//! One job on one worker: the queue of its batches, between their producer and their trainers.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use indexmap::IndexSet;
use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::{Notify, futures::Notified, watch};

use super::{
    job_state::Change,
    message::Ending,
    options::JobOptions,
    queue::{BatchQueue, Cursor},
    recorder::Recorder,
};
use crate::TensorSet;

/// Shared by a ticket's unread batches. Dropping it tells the ledger that the ticket is finished.
pub(super) struct TicketGuard {
    pub ticket: u64,
    pub split: usize,
    is_whole: AtomicBool,
    recorder: Recorder,
}

impl TicketGuard {
    pub fn new(ticket: u64, split: usize, recorder: Recorder) -> Self {
        Self { ticket, split, is_whole: true.into(), recorder }
    }

    /// A batch will not be read.
    pub fn cut_short(&self) {
        self.is_whole.store(false, Ordering::Relaxed);
    }
}

impl Drop for TicketGuard {
    fn drop(&mut self) {
        let is_whole = *self.is_whole.get_mut();
        self.recorder.tell(Change::Finish { ticket: self.ticket, is_whole });
    }
}

pub(super) type QueuedBatch = (TensorSet, Arc<TicketGuard>);

pub(super) struct Job {
    pub job_options: JobOptions,
    pub recorder: Recorder,
    state: Mutex<State>,
    has_room: Condvar,
    has_news: Notify,
    /// Asks the streams to get their unread batches back.
    pub recalls: watch::Sender<()>,
}

pub(super) struct State {
    pub queue: BatchQueue<QueuedBatch>,
    ending: Option<Ending>,
    pub trainers: usize,
    /// The indices of coordinated reads that have joined.
    consumers: BTreeSet<u32>,
    /// Batches that have been sent to trainers, and could still come back unread.
    in_flight: usize,
    /// The splits that may lack batches, in the order in which that became known.
    lost: IndexSet<usize>,
}

/// A trainer's place in the job.
pub(super) struct Place {
    cursor: Cursor,
    /// How many of the lost splits it has been told of.
    told: usize,
}

/// What a trainer is due next.
pub(super) enum Next {
    /// With a count of batches that it will not get.
    Batch(QueuedBatch, u64),
    Lost(Vec<usize>),
    /// No more batches are made, but trainers have some that they have yet to read.
    InFlight,
    /// With such a count too.
    End(Ending, u64),
}

impl Job {
    pub fn new(job_options: JobOptions, recorder: Recorder) -> Self {
        let state = State {
            queue: BatchQueue::new(&job_options),
            ending: None,
            trainers: 0,
            consumers: BTreeSet::new(),
            in_flight: 0,
            lost: IndexSet::new(),
        };
        Self {
            job_options,
            recorder,
            state: Mutex::new(state),
            has_room: Condvar::new(),
            has_news: Notify::new(),
            recalls: watch::Sender::new(()),
        }
    }

    pub fn join(&self, consumer: u32) -> Place {
        let mut state = self.state.lock();
        state.trainers += 1;
        state.consumers.insert(consumer);
        self.has_room.notify_one();
        Place { cursor: state.queue.cursor(consumer), told: 0 }
    }

    /// Says whether that was the last trainer.
    pub fn leave(&self, place: &Place) -> bool {
        let mut state = self.state.lock();
        state.trainers -= 1;
        let is_final = state.ending.is_some();
        for (_, guard) in state.queue.leave(&place.cursor, is_final) {
            state.lose(&guard);
        }
        self.has_room.notify_one();
        self.has_news.notify_waiters();
        state.trainers == 0
    }

    /// Those of the `known` consumers that have not joined came and left before this job was freed,
    /// so rounds must not wait for them. No batch has been made yet.
    pub fn drop_earlier_consumers(&self, known: &[u32]) {
        let State { queue, consumers, .. } = &mut *self.state.lock();
        let count = self.job_options.consumers.unwrap_or(0);
        for &index in known.iter().filter(|&index| *index < count && !consumers.contains(index)) {
            queue.leave(&queue.cursor(index), false);
        }
    }

    /// Completes when [`next`](Self::next) may have another answer.
    pub fn news(&self) -> Notified<'_> {
        self.has_news.notified()
    }

    pub fn next(&self, place: &mut Place) -> Option<Next> {
        let state = &mut *self.state.lock();
        if place.told < state.lost.len() {
            let splits = state.lost[place.told..].iter().copied().collect();
            place.told = state.lost.len();
            return Some(Next::Lost(splits));
        }
        let Some((made, skipped)) = state.queue.take(&mut place.cursor) else {
            let ending = state.ending.clone()?;
            return Some(match state.in_flight {
                0 => Next::End(ending, state.queue.leftovers()),
                _ => Next::InFlight,
            });
        };
        state.in_flight += usize::from(self.job_options.takes_turns());
        if state.queue.is_low() {
            self.has_room.notify_one();
        }
        Some(Next::Batch(made, skipped))
    }

    /// A batch that was sent has been read.
    pub fn confirm(&self) {
        let mut state = self.state.lock();
        state.in_flight -= usize::from(self.job_options.takes_turns());
        if state.ending.is_some() {
            self.has_news.notify_waiters();
        }
    }

    /// Batches that were sent have not been read, and go to whoever asks next.
    pub fn put_back(&self, batches: Vec<QueuedBatch>) {
        let mut state = self.state.lock();
        state.in_flight -= batches.len();
        for batch in batches.into_iter().rev() {
            let bytes = batch.0.byte_len();
            state.queue.put_back(batch, bytes);
        }
        self.has_news.notify_waiters();
    }

    /// A batch that was sent may not have been read, and goes to nobody else.
    pub fn write_off(&self, guard: &TicketGuard) {
        let mut state = self.state.lock();
        state.in_flight -= usize::from(self.job_options.takes_turns());
        state.lose(guard);
        self.has_news.notify_waiters();
    }

    /// Passes on to the trainers what the ledger knows of losses.
    pub fn report(&self, lost: BTreeSet<usize>) {
        self.state.lock().lost.extend(lost);
        self.has_news.notify_waiters();
    }

    /// Waits for room. Returns false if the job has ended.
    pub fn push(&self, batch: TensorSet, guard: &Arc<TicketGuard>) -> bool {
        let bytes = batch.byte_len();
        let Some(mut state) = self.wait_until(|state| state.queue.has_room(bytes)) else {
            return false;
        };
        if state.queue.is_next_unwanted() {
            state.lose(guard);
        }
        state.queue.push((batch, guard.clone()), bytes);
        drop(state);
        self.has_news.notify_waiters();
        true
    }

    /// Returns none if the job has ended.
    pub fn wait_until(&self, is_ready: impl Fn(&State) -> bool) -> Option<MutexGuard<'_, State>> {
        let mut state = self.state.lock();
        self.has_room.wait_while(&mut state, |state| state.ending.is_none() && !is_ready(state));
        state.ending.is_none().then_some(state)
    }

    /// No more batches are made.
    pub fn end(&self, ending: Ending) {
        self.state.lock().ending.get_or_insert(ending);
        self.has_room.notify_one();
        self.has_news.notify_waiters();
    }

    /// Whether it has nothing more for any trainer.
    pub fn is_spent(&self) -> bool {
        let state = self.state.lock();
        let is_exhausted = matches!(state.ending, Some(Ending::Exhausted));
        state.queue.is_deserted() || (is_exhausted && state.queue.is_drained())
    }

    /// Frees its batches, and ends its thread once the user's function has returned.
    pub fn free(&self) {
        self.end(Ending::Left);
        let queue =
            std::mem::replace(&mut self.state.lock().queue, BatchQueue::new(&self.job_options));
        if !queue.is_drained() {
            for ((_, guard), _) in queue.unread() {
                guard.cut_short();
            }
        }
    }
}

impl State {
    fn lose(&mut self, guard: &TicketGuard) {
        guard.cut_short();
        self.lost.insert(guard.split);
    }
}
