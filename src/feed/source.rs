//! A trainer's stream from one worker.

use std::{collections::BTreeSet, sync::Arc};

use tokio::sync::oneshot;

use super::{
    Batch, FeedError, Offer, Options, Sharding,
    connection::Connection,
    error::is_departure,
    job_state::{Change, Entry, JobStatus},
    ledger::WorkerId,
    message::{Call, Control, Delivery, Ending, Reply, Request, Subscription},
    offer::Acknowledger,
    pass::Pass,
};
use crate::Error;

pub(super) struct Source {
    pass: Arc<Pass>,
    worker_id: WorkerId,
    connection: Connection,
    acknowledger: Arc<Acknowledger>,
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
pub(super) struct SourceEnd {
    /// Why the job is unfinished, unless this worker has seen its end.
    pub departure: Option<Error>,
    /// An error that the caller must see.
    pub failure: Option<Error>,
    pub cut_short: BTreeSet<usize>,
    /// Rounds that this consumer had from the worker, and another did not.
    pub surplus: u64,
}

impl Source {
    pub fn open(pass: &Arc<Pass>, worker_id: WorkerId, mut connection: Connection) -> Self {
        let Options { job_options, consumer, prefetch, .. } = pass.options;
        let job = pass.job;
        let is_named = pass.options.job.is_some();
        connection.prefetch = prefetch;
        let subscription =
            Subscription { job, is_named, job_options, worker_id, consumer, prefetch };
        connection.send(&Request::Subscribe(subscription));
        let acknowledger = Arc::new(Acknowledger::new(&connection));
        let (alive, dropped) = oneshot::channel();
        let welcome = pass.background.as_ref().map(|background| {
            let (welcomed, welcome) = oneshot::channel();
            let control = connection.control();
            let acknowledger = acknowledger.clone();
            let responder =
                Responder { control, acknowledger, is_consumer: job_options.consumers.is_some() };
            background.spawn(responder.run(welcomed, dropped));
            welcome
        });
        Self {
            pass: pass.clone(),
            worker_id,
            connection,
            acknowledger,
            batches: 0,
            skipped: 0,
            lost: Vec::new(),
            welcome,
            _alive: alive,
        }
    }

    /// The future must not be dropped, other than with the source.
    pub async fn next(&mut self) -> Result<Offer, SourceEnd> {
        let worker = self.connection.peer();
        let (error, has_delivered_all) = loop {
            match self.connection.recv_with().await {
                Ok((Delivery::Batch { ticket, skipped }, tensors)) => {
                    let split = self.pass.spec.split(ticket);
                    let epoch = self.pass.spec.epoch(ticket);
                    let offer = Offer::new(
                        Batch { tensors, worker, split, epoch },
                        self.batches,
                        &self.acknowledger,
                    );
                    self.batches += 1;
                    self.skipped = skipped;
                    return Ok(offer);
                }
                Ok((Delivery::Lost(splits), _)) => self.lost.extend(splits),
                // This future runs only while the caller waits for a batch.
                Ok((Delivery::Paused, _)) => self.connection.send(&Reply::Want),
                Ok((Delivery::End { ending, skipped }, _)) => {
                    self.skipped = skipped;
                    break match ending {
                        Ending::Exhausted => return Err(SourceEnd::default()),
                        Ending::Left => (FeedError::WorkerStopped { worker }.into(), true),
                        Ending::Failed(error) => (error.into(), false),
                    };
                }
                Err(error) => break (error, false),
            }
        };
        Err(self.finish(error, has_delivered_all).await)
    }

    /// Closes the worker's progress record, and reads from it what is missing.
    async fn finish(&mut self, error: Error, has_delivered_all: bool) -> SourceEnd {
        let Pass { spec, job, options: Options { job_options, .. }, .. } = &*self.pass;
        let worker = self.connection.peer();
        let close = Entry::Worker(self.worker_id, Change::Close { batches: self.batches });
        let status = self.pass.call(Call::Record(*job, close)).await;
        let failure = (!is_departure(&error)).then(|| error.clone());
        let departure = match &error {
            // A worker's failure is reported once. After that it has merely stopped.
            Error::Feed(_) => FeedError::WorkerStopped { worker }.into(),
            other => other.clone(),
        };
        let Ok(JobStatus { progress, handed_out, mut lost, .. }) = status else {
            // With no ledger, nobody can say what is missing.
            return SourceEnd {
                departure: Some(departure),
                failure: Some(error),
                ..SourceEnd::default()
            };
        };
        let tickets = spec.tickets(job_options);
        if !has_delivered_all {
            lost.extend(spec.splits_of(job_options, &progress.held));
        }
        let (owed, is_over) = match job_options.sharding {
            Sharding::Dynamic => (Vec::new(), handed_out >= tickets),
            // The others have all its splits, so one that never started is not missed.
            Sharding::Off if progress.last.is_none() => (Vec::new(), false),
            Sharding::Off | Sharding::Static => {
                let owed = Vec::from_iter(spec.lap(job_options, worker, progress.last));
                // Without sharding, another worker can make up even for the last split.
                let is_over = owed.is_empty()
                    && (lost.is_empty() || job_options.sharding == Sharding::Static);
                (owed, is_over)
            }
        };
        lost.extend(owed.into_iter().map(|ticket| spec.split(ticket)));
        let fewest = progress.closed_after.filter(|_| job_options.consumers.is_some());
        SourceEnd {
            departure: (!is_over).then_some(departure),
            failure,
            cut_short: lost,
            surplus: fewest.map_or(0, |fewest| self.batches.saturating_sub(fewest)),
        }
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        // In a forked child, the acknowledger's lock may be held by a thread that does not exist.
        if self.pass.feed.node.check().is_ok() {
            self.acknowledger.leave();
        }
    }
}

/// Answers a worker's recalls, and keeps the connection open until the worker has heard all.
struct Responder {
    control: Connection,
    acknowledger: Arc<Acknowledger>,
    is_consumer: bool,
}

impl Responder {
    async fn run(mut self, welcomed: oneshot::Sender<()>, dropped: oneshot::Receiver<()>) {
        let acknowledger = self.acknowledger.clone();
        let is_consumer = self.is_consumer;
        let has_nothing_to_tell = async {
            _ = dropped.await;
            // Otherwise the worker may not even be serving yet.
            if is_consumer || acknowledger.has_read() {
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
            self.acknowledger.give_back(sent);
        }
    }
}
