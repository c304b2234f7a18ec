//! What workers and trainers say to each other.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    FeedError, Options, Sharding,
    job_state::Entry,
    ledger::{JobId, LedgerUpdate, Opening, WorkerId, WorkerProcess},
    options::JobOptions,
};
use crate::{Rank, Result};

/// What a worker can be asked.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Turns the connection into a stream of [`Delivery`]s one way and [`Reply`]s the other, with
    /// [`Control`]s on a channel of their own.
    Subscribe(Subscription),
    Call(Call),
    /// For an empty message.
    Ping,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Subscription {
    pub job: JobId,
    pub is_named: bool,
    pub job_options: JobOptions,
    pub worker_id: WorkerId,
    pub consumer: u32,
    pub prefetch: usize,
}

impl Subscription {
    /// Repeats the trainer's check of its options, since they have come over the network.
    pub fn check(&self) -> Result<()> {
        let Self { is_named, job_options, consumer, prefetch, .. } = *self;
        Options { job: is_named.then(String::new), job_options, consumer, prefetch }.check()
    }
}

/// What a replica of the ledger can be asked. Each is safe to repeat.
#[derive(Serialize, Deserialize)]
pub(super) enum Call {
    /// For the [`WorkerList`], once that has more than `known` workers.
    WorkerList { known: usize },
    /// For a [`WorkerId`].
    Enlist { rank: Rank, incarnation: u64, spec: FeedSpec },
    /// For an [`Opened`](super::ledger::Opened).
    Open(Opening),
    /// For a [`JobStatus`](super::job_state::JobStatus).
    Record(JobId, Entry),
    /// For nothing, once every consumer has come. After `wait`, it fails if one is lost.
    AwaitConsumers { job: JobId, wait: Duration },
    /// For the splits that may lack batches, from a trainer that has read the workers in `seen`.
    UnreadSplits { job: JobId, seen: Vec<WorkerId> },
    /// For the number of a pass, if there has been one.
    PassToJoin { name: String, index: u32 },
    /// From the replica that leads, to those behind it.
    Copy { leader: WorkerId, spec: FeedSpec, update: LedgerUpdate },
}

/// A replica's answer, or none if a later one has taken the lead.
pub(super) type Answer<T> = Option<Result<T, FeedError>>;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct WorkerList {
    pub spec: FeedSpec,
    /// By id.
    pub workers: Vec<WorkerProcess>,
    /// As [`Ledger::is_in_use`](super::ledger::Ledger::is_in_use).
    pub is_in_use: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Delivery {
    /// Comes with the batch's tensors.
    Batch {
        ticket: u64,
        skipped: u64,
    },
    /// Splits that may lack batches.
    Lost(Vec<usize>),
    /// Nothing more comes before a [`Reply::Want`].
    Paused,
    End {
        ending: Ending,
        skipped: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    /// The caller has been handed the next batch, which makes room for another.
    Read,
    /// The caller is waiting for a batch.
    Want,
    /// Answers a [`Control::Recall`]: no batch that is still unacknowledged will be read.
    Returned,
    /// The same, from a trainer that wants no more.
    Leave,
}

/// What a worker tells the trainer of a shared job, which answers whatever its caller is doing.
#[derive(Serialize, Deserialize)]
pub(super) enum Control {
    /// The worker would notice the trainer leave.
    Welcome,
    /// Asks for what is unread of the batches that have been sent.
    Recall { sent: u64 },
    /// The worker needs to hear no more. Closing sooner could discard a [`Reply`].
    Release,
}

/// Why a worker makes no more batches for a job.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Ending {
    /// There is no split left for it.
    Exhausted,
    /// It has finished the splits that it took, and takes no more.
    Left,
    Failed(FeedError),
}

/// What all of a feed's workers must agree on.
///
/// A **ticket** is one split in one epoch. Tickets count through the splits, epoch after epoch.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct FeedSpec {
    pub listed: Vec<Rank>,
    pub splits: u64,
    pub is_endless: bool,
}

impl FeedSpec {
    pub fn split(&self, ticket: u64) -> usize {
        (ticket % self.splits.max(1)) as usize
    }

    pub fn epoch(&self, ticket: u64) -> u64 {
        ticket / self.splits.max(1)
    }

    /// The splits of those `tickets` that are within the job.
    pub fn splits_of(
        &self,
        job_options: &JobOptions,
        tickets: &BTreeSet<u64>,
    ) -> impl Iterator<Item = usize> {
        tickets.range(..self.tickets(job_options)).map(|&ticket| self.split(ticket))
    }

    /// How many tickets a job has.
    pub fn tickets(&self, job_options: &JobOptions) -> u64 {
        if self.is_endless {
            u64::MAX
        } else {
            self.splits.saturating_mul(job_options.epochs.into())
        }
    }

    /// The tickets after `last` that `worker` could take, up to where its splits start to repeat.
    pub fn lap(
        &self,
        job_options: &JobOptions,
        worker: Rank,
        last: Option<u64>,
    ) -> impl Iterator<Item = u64> {
        let from = last.map_or(0, |last| last.saturating_add(1));
        (from..self.tickets(job_options).min(from.saturating_add(self.splits))).filter(
            move |&ticket| {
                job_options.sharding != Sharding::Static
                    || self.listed[self.split(ticket) % self.listed.len()] == worker
            },
        )
    }

    pub fn check_same(&self, other: &Self) -> Result<(), FeedError> {
        let describe = |Self { listed, splits, is_endless }: &Self| {
            let kind = if *is_endless { "endless" } else { "finite" };
            format!("workers {listed:?} ({kind}, {splits} splits)")
        };
        if self != other {
            return Err(FeedError::FeedsDiffer { one: describe(self), other: describe(other) });
        }
        Ok(())
    }
}
