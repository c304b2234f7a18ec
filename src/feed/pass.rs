//! A trainer's part in a job, and how it gets one.

use std::{collections::VecDeque, hash::BuildHasher};

use tokio::sync::{Mutex, oneshot};

use super::{
    Feed, Options,
    background::Background,
    job_state::{Entry, JobStatus, Stage, Trainer},
    ledger::{JobId, Opened, Opening},
    ledger_client::LedgerClient,
    message::{Call, FeedSpec},
    unique,
};
use crate::{Error, Result};

/// What a trainer's sources share.
pub(super) struct Pass {
    pub feed: Feed,
    pub spec: FeedSpec,
    pub job: JobId,
    pub options: Options,
    pub client: Mutex<LedgerClient>,
    /// If other trainers depend on what this one reads, this speaks for it while its caller is
    /// busy.
    pub background: Option<Background>,
}

/// An index of coordinated reads. It is given back unless it is [kept](Self::keep).
pub(super) struct Claim(oneshot::Sender<ClaimSignals>);

struct ClaimSignals {
    welcomes: Vec<oneshot::Receiver<()>>,
    recorded: oneshot::Sender<()>,
    left: oneshot::Receiver<()>,
}

/// Dropping it tells the ledger that the consumer has left.
pub(super) struct Membership {
    /// Ends once the ledger knows that the consumer is reading.
    pub recorded: Option<oneshot::Receiver<()>>,
    _left: oneshot::Sender<()>,
}

impl Pass {
    /// Starts or joins the job. Also returns how many workers it began with.
    pub async fn open(
        feed: &Feed,
        spec: FeedSpec,
        options: Options,
        mut client: LedgerClient,
    ) -> Result<(Self, usize, Option<Claim>)> {
        let Options { job: name, job_options, consumer: index, .. } = options.clone();
        let rank = feed.node.rank();
        let incarnation = feed.node.incarnation();
        let trainer = Trainer { id: unique(), rank, incarnation, index };
        // An endless job repeats its batches anyway.
        let key = name.as_ref().filter(|_| !spec.is_endless).map(|name| history_key(feed, name));
        let opening = Opening { name, earlier: key.and_then(earlier_job), job_options, trainer };

        let background = if options.is_shared() { Some(Background::start()?) } else { None };
        let (opened, claim) = match background.as_ref().filter(|_| job_options.consumers.is_some())
        {
            Some(background) => {
                let (reply, answer) = oneshot::channel();
                let (claim, signals) = oneshot::channel();
                background.spawn(hold_index(client.fork(), opening, reply, signals));
                let opened = answer.await.map_err(|_| Error::Closed)?;
                (opened?, Some(Claim(claim)))
            }
            None => (client.call::<Opened>(Call::Open(opening)).await?, None),
        };
        if let Some(key) = key {
            remember_job(key, opened.job);
        }
        let feed = feed.clone();
        let job = opened.job;
        let client = client.into();
        Ok((Self { feed, spec, job, options, client, background }, opened.worker_count, claim))
    }

    pub async fn call<T: serde::de::DeserializeOwned>(&self, call: Call) -> Result<T> {
        self.client.lock().await.call(call).await
    }
}

impl Claim {
    /// Each of the `welcomes` ends once a worker knows of this consumer.
    pub fn keep(self, welcomes: Vec<oneshot::Receiver<()>>) -> Membership {
        let (recorded, has_recorded) = oneshot::channel();
        let (leave, left) = oneshot::channel();
        _ = self.0.send(ClaimSignals { welcomes, recorded, left });
        Membership { recorded: Some(has_recorded), _left: leave }
    }
}

/// Takes a consumer's index, and keeps the ledger told of it, whenever the `read` is given up.
async fn hold_index(
    mut client: LedgerClient,
    opening: Opening,
    reply: oneshot::Sender<Result<Opened>>,
    signals: oneshot::Receiver<ClaimSignals>,
) {
    let trainer = opening.trainer;
    let opened = client.call::<Opened>(Call::Open(opening)).await;
    let job = opened.as_ref().ok().map(|opened| opened.job);
    _ = reply.send(opened);
    let Some(job) = job else { return };
    // If the ledger is lost, so is the job, and the reader finds that out by itself.
    let record = |stage| Call::Record(job, Entry::Consumer(trainer, stage));
    let Ok(ClaimSignals { welcomes, recorded, left }) = signals.await else {
        _ = client.call::<JobStatus>(record(None)).await;
        return;
    };
    futures_util::future::join_all(welcomes).await;
    _ = client.call::<JobStatus>(record(Some(Stage::Reading))).await;
    drop(recorded);
    _ = left.await;
    _ = client.call::<JobStatus>(record(Some(Stage::Left))).await;
}

/// The latest named jobs that this process has read. If the workers forget one, its name is then
/// refused, where it would otherwise start over and repeat its batches.
static HISTORY: parking_lot::Mutex<VecDeque<(u64, JobId)>> =
    parking_lot::Mutex::new(VecDeque::new());
const HISTORY_LEN: usize = 4096;

fn history_key(feed: &Feed, job: &str) -> u64 {
    foldhash::quality::FixedState::default().hash_one((feed.node.incarnation(), &*feed.name, job))
}

fn earlier_job(key: u64) -> Option<JobId> {
    HISTORY.lock().iter().find(|(known, _)| *known == key).map(|&(_, job)| job)
}

fn remember_job(key: u64, job: JobId) {
    let mut history = HISTORY.lock();
    history.retain(|(known, _)| *known != key);
    history.push_front((key, job));
    history.truncate(HISTORY_LEN);
}
