//! A trainer's stream from one worker.

use std::{collections::BTreeSet, sync::Arc};

use tokio::sync::oneshot;

use super::{
    Batch, FeedError, Offer, Options, Sharding,
    book::{Change, Entry, Statement},
    connection::Connection,
    error::is_departure,
    ledger::Seat,
    message::{Call, Control, Delivery, Ending, Reply, Request, Subscription},
    offer::Tally,
    pass::Pass,
};
use crate::Error;

pub(super) struct Source {
    pass: Arc<Pass>,
    seat: Seat,
    connection: Connection,
    tally: Arc<Tally>,
    batches: u64,
    /// Batches that the worker has passed over, and the reader has yet to count.
    pub skipped: u64,
    /// Splits that the worker says may lack batches, and the reader has yet to list.
    pub lost: Vec<usize>,
    /// In a shared job, this ends once the worker would notice the trainer leave.
    pub welcome: Option<oneshot::Receiver<()>>,
    _alive: oneshot::Sender<()>,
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
        let Options { terms, consumer, prefetch, .. } = pass.options;
        let (job, is_named) = (pass.job, pass.options.job.is_some());
        connection.prefetch = prefetch;
        let subscription = Subscription { job, is_named, terms, seat, consumer, prefetch };
        connection.send(&Request::Subscribe(subscription));
        let tally = Arc::new(Tally::new(&connection));
        let (alive, dropped) = oneshot::channel();
        let welcome = pass.background.as_ref().map(|background| {
            let (welcomed, welcome) = oneshot::channel();
            let (control, tally) = (connection.control(), tally.clone());
            let responder = Responder { control, tally, is_consumer: terms.consumers.is_some() };
            background.spawn(responder.run(welcomed, dropped));
            welcome
        });
        Self {
            pass: pass.clone(),
            seat,
            connection,
            tally,
            batches: 0,
            skipped: 0,
            lost: Vec::new(),
            welcome,
            _alive: alive,
        }
    }

    /// The future must not be dropped, other than with the source.
    pub async fn next(&mut self) -> Result<Offer, Parting> {
        let worker = self.connection.peer();
        let (error, has_delivered_all) = loop {
            match self.connection.recv_with().await {
                Ok((Delivery::Batch { ticket, skipped }, tensors)) => {
                    let (split, epoch) =
                        (self.pass.shape.split(ticket), self.pass.shape.epoch(ticket));
                    let offer = Offer::new(
                        Batch { tensors, worker, split, epoch },
                        self.batches,
                        &self.tally,
                    );
                    (self.batches, self.skipped) = (self.batches + 1, skipped);
                    return Ok(offer);
                }
                Ok((Delivery::Lost(splits), _)) => self.lost.extend(splits),
                // This future runs only while the caller waits for a batch.
                Ok((Delivery::Paused, _)) => self.connection.send(&Reply::Want),
                Ok((Delivery::End { ending, skipped }, _)) => {
                    self.skipped = skipped;
                    break match ending {
                        Ending::Exhausted => return Err(Parting::default()),
                        Ending::Left => (FeedError::WorkerStopped { worker }.into(), true),
                        Ending::Failed(error) => (error.into(), false),
                    };
                }
                Err(error) => break (error, false),
            }
        };
        Err(self.part(error, has_delivered_all).await)
    }

    /// Closes the worker's account, and reads from it what is missing.
    async fn part(&mut self, error: Error, has_delivered_all: bool) -> Parting {
        let Pass { shape, job, options: Options { terms, .. }, .. } = &*self.pass;
        let worker = self.connection.peer();
        let close = Entry::Worker(self.seat, Change::Close { batches: self.batches });
        let statement = self.pass.call(Call::Record(*job, close)).await;
        let failure = (!is_departure(&error)).then(|| error.clone());
        let departure = match &error {
            // A worker's failure is reported once. After that it has merely stopped.
            Error::Feed(_) => FeedError::WorkerStopped { worker }.into(),
            other => other.clone(),
        };
        let Ok(Statement { account, handed_out, mut lost, .. }) = statement else {
            // With no ledger, nobody can say what is missing.
            return Parting {
                departure: Some(departure),
                failure: Some(error),
                ..Parting::default()
            };
        };
        let tickets = shape.tickets(terms);
        if !has_delivered_all {
            lost.extend(shape.splits_of(terms, &account.held));
        }
        let (owed, is_over) = match terms.sharding {
            Sharding::Dynamic => (Vec::new(), handed_out >= tickets),
            // The others have all its splits, so one that never started is not missed.
            Sharding::Off if account.last.is_none() => (Vec::new(), false),
            Sharding::Off | Sharding::Static => {
                let owed = Vec::from_iter(shape.lap(terms, worker, account.last));
                // Without sharding, another worker can make up even for the last split.
                let is_over =
                    owed.is_empty() && (lost.is_empty() || terms.sharding == Sharding::Static);
                (owed, is_over)
            }
        };
        lost.extend(owed.into_iter().map(|ticket| shape.split(ticket)));
        let fewest = account.closed_after.filter(|_| terms.consumers.is_some());
        Parting {
            departure: (!is_over).then_some(departure),
            failure,
            cut_short: lost,
            surplus: fewest.map_or(0, |fewest| self.batches.saturating_sub(fewest)),
        }
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        // In a forked child, the tally's lock may be held by a thread that does not exist.
        if self.pass.feed.node.check().is_ok() {
            self.tally.leave();
        }
    }
}

/// Answers a worker's recalls, and keeps the connection open until the worker has heard all.
struct Responder {
    control: Connection,
    tally: Arc<Tally>,
    is_consumer: bool,
}

impl Responder {
    async fn run(mut self, welcomed: oneshot::Sender<()>, dropped: oneshot::Receiver<()>) {
        let tally = self.tally.clone();
        let is_consumer = self.is_consumer;
        let has_nothing_to_tell = async {
            _ = dropped.await;
            // Otherwise the worker may not even be serving yet.
            if is_consumer || tally.has_read() {
                std::future::pending().await
            }
        };
        tokio::select! {
            () = self.respond(welcomed) => {}
            () = has_nothing_to_tell => {}
        }
    }

    async fn respond(&mut self, welcomed: oneshot::Sender<()>) {
        let Ok(Control::Welcome) = self.control.recv().await else { return };
        drop(welcomed);
        while let Ok(Control::Recall { sent }) = self.control.recv().await {
            self.tally.give_back(sent);
        }
    }
}
