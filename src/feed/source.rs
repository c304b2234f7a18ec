//! A trainer's stream from one worker.

use std::{collections::BTreeSet, sync::Arc};

use tokio::sync::Mutex;

use super::{
    Batch, Feed, FeedError, Options, Sharding,
    connection::Connection,
    error::is_departure,
    keeper::Desk,
    ledger::{Entry, JobId, Seat, Statement},
    message::{Call, Delivery, Ending, Request, Shape, Subscription},
};
use crate::{Error, Result};

/// A trainer's part in a job, which its sources share.
pub(super) struct Pass {
    pub feed: Feed,
    pub shape: Shape,
    pub job: JobId,
    pub options: Options,
    pub desk: Mutex<Desk>,
}

pub(super) struct Source {
    pass: Arc<Pass>,
    seat: Seat,
    connection: Connection,
    batches: u64,
    /// Batches that the worker has passed over, and the reader has yet to count.
    pub skipped: u64,
}

/// What a worker left undone.
#[derive(Default)]
pub(super) struct Parting {
    /// Why the job is unfinished, unless this worker has seen its end.
    pub departure: Option<Error>,
    /// An error that the caller must see.
    pub failure: Option<Error>,
    pub cut_short: BTreeSet<usize>,
    /// Rounds that this consumer had from the worker, and another did not.
    pub surplus: u64,
}

impl Source {
    pub fn open(pass: &Arc<Pass>, seat: Seat, mut connection: Connection) -> Self {
        let (Options { terms, consumer, prefetch, .. }, job) =
            (pass.options.clone(), pass.job.clone());
        connection.prefetch = prefetch;
        connection.send(&Request::Subscribe(Subscription { job, terms, seat, consumer, prefetch }));
        Self { pass: pass.clone(), seat, connection, batches: 0, skipped: 0 }
    }

    /// For a consumer of coordinated reads, waits until the worker would notice it leave.
    pub async fn await_welcome(&mut self) {
        // A failure shows again in `next`.
        _ = self.connection.recv::<()>().await;
    }

    /// The future must not be dropped, other than with the source.
    pub async fn next(&mut self) -> Result<Batch, Parting> {
        let worker = self.connection.peer();
        let (error, has_delivered_all) = match self.connection.recv_with().await {
            Ok((Delivery::Batch { ticket, skipped }, tensors)) => {
                self.connection.acknowledge();
                (self.batches, self.skipped) = (self.batches + 1, skipped);
                let (split, epoch) = (self.pass.shape.split(ticket), self.pass.shape.epoch(ticket));
                return Ok(Batch { tensors, worker, split, epoch });
            }
            Ok((Delivery::End { ending, skipped }, _)) => {
                self.skipped = skipped;
                match ending {
                    Ending::Exhausted => return Err(Parting::default()),
                    Ending::Left => (FeedError::WorkerStopped { worker }.into(), true),
                    Ending::Failed(error) => (error.into(), false),
                }
            }
            Err(error) => (error, false),
        };
        Err(self.part(error, has_delivered_all).await)
    }

    /// Closes the worker's account, and reads from it what is missing.
    async fn part(&mut self, error: Error, has_delivered_all: bool) -> Parting {
        let Pass { shape, job, options: Options { terms, .. }, desk, .. } = &*self.pass;
        let worker = self.connection.peer();
        let close =
            Call::Record(job.clone(), Entry::Close { seat: self.seat, batches: self.batches });
        let statement = desk.lock().await.call(close).await;
        let failure = (!is_departure(&error)).then(|| error.clone());
        let departure = match &error {
            // A worker's failure is reported once. After that it has merely stopped.
            Error::Feed(_) => FeedError::WorkerStopped { worker }.into(),
            other => other.clone(),
        };
        let Ok(Statement { account, handed_out, .. }) = statement else {
            // With no ledger, nobody can say what is missing.
            return Parting {
                departure: Some(departure),
                failure: Some(error),
                ..Parting::default()
            };
        };
        let tickets = shape.tickets(terms);
        let mut held = account.held;
        held.retain(|&ticket| !has_delivered_all && ticket < tickets);
        let (owed, is_over) = match terms.sharding {
            Sharding::Dynamic => (Vec::new(), handed_out >= tickets),
            // The others have all its splits, so one that never started is not missed.
            Sharding::Off if account.last.is_none() => (Vec::new(), false),
            Sharding::Off | Sharding::Static => {
                let owed = Vec::from_iter(shape.lap(terms, worker, account.last));
                // Without sharding, another worker can make up even for the last split.
                let is_over =
                    owed.is_empty() && (held.is_empty() || terms.sharding == Sharding::Static);
                (owed, is_over)
            }
        };
        let fewest = account.closed_after.filter(|_| terms.consumers.is_some());
        Parting {
            departure: (!is_over).then_some(departure),
            failure,
            cut_short: held.into_iter().chain(owed).map(|ticket| shape.split(ticket)).collect(),
            surplus: fewest.map_or(0, |fewest| self.batches.saturating_sub(fewest)),
        }
    }
}
