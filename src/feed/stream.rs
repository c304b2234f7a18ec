//! A worker's stream of one job's batches to one trainer.
//!
//! Where trainers take turns, a batch that one has prefetched is not yet its own. It comes back if
//! that trainer leaves, or if another has run out and *recalls* it. So no trainer is told that the
//! job is over while a batch could still go unread, and none waits for another's caller.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use tokio::time::{Instant, sleep_until};

use super::{
    FeedError,
    connection::Connection,
    job::{Job, Next, Place, TicketGuard},
    message::{Control, Delivery, Ending, Reply, Subscription},
};
use crate::{Error, Loss};

/// How long a trainer that has run out waits before it recalls. That doubles until it reads a
/// batch, so that two trainers cannot take one from each other for ever.
const FIRST_BACKOFF: Duration = Duration::from_millis(1);

pub(super) struct Stream<'a> {
    job: &'a Job,
    trainer: &'a mut Connection,
    control: &'a Connection,
    prefetch: usize,
    /// Whether other trainers can have the batches that this one does not read.
    is_returnable: bool,
    /// The batches that it has been sent, and has yet to hand to its caller.
    unread: VecDeque<Arc<TicketGuard>>,
    sent: u64,
    state: State,
    backoff: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Sending,
    /// The trainer has been asked to return what it has not read.
    Recalling,
    /// It has no batch, and gets none until its caller asks for one.
    Paused,
    /// Its caller has asked. Unless a batch comes first, the others' are recalled at that time.
    Wanting(Instant),
}

impl<'a> Stream<'a> {
    pub fn new(
        job: &'a Job,
        subscription: &Subscription,
        trainer: &'a mut Connection,
        control: &'a Connection,
    ) -> Self {
        Self {
            job,
            trainer,
            control,
            prefetch: subscription.prefetch,
            is_returnable: subscription.is_named && job.job_options.takes_turns(),
            unread: VecDeque::new(),
            sent: 0,
            state: State::Sending,
            backoff: FIRST_BACKOFF,
        }
    }

    /// Runs until the trainer has been sent the end, or has gone.
    pub async fn run(mut self, place: &mut Place) {
        let job = self.job;
        let mut recalls = self.job.recalls.subscribe();
        loop {
            let news = job.news();
            if let Some((ending, skipped)) = self.send_what_is_due(place) {
                return self.trainer.send(&Delivery::End { ending, skipped });
            }
            let recall_at = if let State::Wanting(at) = self.state { Some(at) } else { None };
            let has_room = self.has_room();
            let reply = tokio::select! {
                biased;
                () = news, if has_room => continue,
                _ = recalls.changed() => {
                    self.recall();
                    continue;
                }
                () = async { sleep_until(recall_at.expect("it is checked")).await },
                    if recall_at.is_some() =>
                {
                    job.recalls.send_replace(());
                    self.backoff = self.backoff.saturating_mul(2);
                    self.state = State::Sending;
                    continue;
                }
                reply = self.trainer.recv() => reply,
            };
            match reply {
                Ok(Reply::Read) => self.confirm(),
                Ok(Reply::Want) => {
                    // It has taken and discarded the batches that it returned.
                    self.trainer.receipts.clear();
                    self.state = State::Wanting(Instant::now() + self.backoff);
                }
                Ok(Reply::Returned) => {
                    self.put_back();
                    self.pause();
                }
                // After these, every batch that the trainer read has been acknowledged.
                Ok(Reply::Leave)
                | Err(Error::Feed(FeedError::WorkerStopped { .. }))
                | Err(Error::PeerLost { cause: Loss::Left, .. }) => return self.put_back(),
                Err(error) => return self.warn_of_unread(&error),
            }
        }
    }

    /// The job may have no other trainer left to tell.
    fn warn_of_unread(&self, error: &Error) {
        let is_lost = matches!(error, Error::PeerLost { .. });
        if is_lost && !self.unread.is_empty() && self.job.job_options.cache.is_none() {
            let splits = BTreeSet::from_iter(self.unread.iter().map(|guard| guard.split));
            tracing::warn!("a feed's trainer may not have read all of splits {splits:?}: {error}");
        }
    }

    fn has_room(&self) -> bool {
        matches!(self.state, State::Sending | State::Wanting(_))
            && self.unread.len() < self.prefetch
    }

    /// Returns the end, once that is due.
    fn send_what_is_due(&mut self, place: &mut Place) -> Option<(Ending, u64)> {
        while self.has_room() {
            match self.job.next(place)? {
                Next::Batch((tensors, guard), skipped) => {
                    if self.is_returnable {
                        self.trainer.retained.lock().push_back(tensors.clone());
                    }
                    let header = Delivery::Batch { ticket: guard.ticket, skipped };
                    self.trainer.send_with(&header, tensors);
                    self.unread.push_back(guard);
                    self.sent += 1;
                    self.state = State::Sending;
                }
                Next::Lost(splits) => self.trainer.send(&Delivery::Lost(splits)),
                Next::InFlight if self.unread.is_empty() && self.state == State::Sending => {
                    self.pause();
                }
                Next::End(ending, skipped) if self.unread.is_empty() => {
                    return Some((ending, skipped));
                }
                Next::InFlight | Next::End(..) => break,
            }
        }
        None
    }

    fn pause(&mut self) {
        self.trainer.send(&Delivery::Paused);
        self.state = State::Paused;
    }

    fn recall(&mut self) {
        if self.is_returnable && self.state == State::Sending && !self.unread.is_empty() {
            self.control.send(&Control::Recall { sent: self.sent });
            self.state = State::Recalling;
        }
    }

    fn confirm(&mut self) {
        if self.unread.pop_front().is_some() {
            self.job.confirm();
        }
        self.trainer.receipts.pop_front();
        self.backoff = FIRST_BACKOFF;
        // A trainer in this process has dropped the copy already.
        let mut retained = self.trainer.retained.lock();
        if retained.len() > self.unread.len() {
            retained.pop_front();
        }
    }

    /// The trainer will read none of the batches that it has.
    fn put_back(&mut self) {
        if self.is_returnable {
            let tensors = std::mem::take(&mut *self.trainer.retained.lock());
            self.job.put_back(tensors.into_iter().zip(self.unread.drain(..)).collect());
        }
    }
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        // A cache's other trainers have these batches too.
        if self.job.job_options.cache.is_none() {
            for guard in &self.unread {
                self.job.write_off(guard);
            }
        }
    }
}
