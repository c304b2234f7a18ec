//! What workers and trainers say to each other.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    FeedError, Options, Sharding,
    book::Entry,
    ledger::{Excerpt, JobId, Occupant, Opening, Seat},
    options::Terms,
};
use crate::{Rank, Result};

/// What a worker can be asked.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Turns the connection into a stream of [`Delivery`]s one way and [`Reply`]s the other, with
    /// [`Control`]s on a lane of their own.
    Subscribe(Subscription),
    Call(Call),
    /// For an empty message.
    Ping,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Subscription {
    pub job: JobId,
    pub is_named: bool,
    pub terms: Terms,
    pub seat: Seat,
    pub consumer: u32,
    pub prefetch: usize,
}

impl Subscription {
    /// Refuses what its sender should have.
    pub fn check(&self) -> Result<()> {
        let Self { is_named, terms, consumer, prefetch, .. } = *self;
        Options { job: is_named.then(String::new), terms, consumer, prefetch }.check()
    }
}

/// What a keeper of the ledger can be asked. Each is safe to repeat.
#[derive(Serialize, Deserialize)]
pub(super) enum Call {
    /// For the [`Roll`], once that has more than `known` workers.
    Roll { known: usize },
    /// For a [`Seat`].
    Enlist { rank: Rank, incarnation: u64, shape: Shape },
    /// For an [`Opened`](super::ledger::Opened).
    Open(Opening),
    /// For a [`Statement`](super::book::Statement).
    Record(JobId, Entry),
    /// For nothing, once every consumer has come. After `patience`, it fails if one is lost.
    AwaitConsumers { job: JobId, patience: Duration },
    /// For the splits that may lack batches, from a trainer that has read the workers in `seen`.
    UnreadSplits { job: JobId, seen: Vec<Seat> },
    /// For the number of a pass, if there has been one.
    PassToJoin { name: String, index: u32 },
    /// From the keeper that leads, to those behind it.
    Copy { leader: Seat, shape: Shape, excerpt: Excerpt },
}

/// A keeper's answer, or none if a later one has taken the lead.
pub(super) type Answer<T> = Option<Result<T, FeedError>>;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Roll {
    pub shape: Shape,
    /// By seat.
    pub workers: Vec<Occupant>,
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
pub(super) struct Shape {
    pub listed: Vec<Rank>,
    pub splits: u64,
    pub is_endless: bool,
}

impl Shape {
    pub fn split(&self, ticket: u64) -> usize {
        (ticket % self.splits.max(1)) as usize
    }

    pub fn epoch(&self, ticket: u64) -> u64 {
        ticket / self.splits.max(1)
    }

    /// The splits of those `tickets` that are within the job.
    pub fn splits_of(&self, terms: &Terms, tickets: &BTreeSet<u64>) -> impl Iterator<Item = usize> {
        tickets.range(..self.tickets(terms)).map(|&ticket| self.split(ticket))
    }

    /// How many tickets a job has.
    pub fn tickets(&self, terms: &Terms) -> u64 {
        if self.is_endless { u64::MAX } else { self.splits.saturating_mul(terms.epochs.into()) }
    }

    /// The tickets after `last` that `worker` could take, up to where its splits start to repeat.
    pub fn lap(&self, terms: &Terms, worker: Rank, last: Option<u64>) -> impl Iterator<Item = u64> {
        let from = last.map_or(0, |last| last.saturating_add(1));
        (from..self.tickets(terms).min(from.saturating_add(self.splits))).filter(move |&ticket| {
            terms.sharding != Sharding::Static
                || self.listed[self.split(ticket) % self.listed.len()] == worker
        })
    }

    pub fn check_same(&self, other: &Self) -> Result<(), FeedError> {
        let describe = |Self { listed, splits, is_endless }: &Self| {
            let kind = if *is_endless { "endless" } else { "finite" };
            format!("workers {listed:?} ({kind}, {splits} splits)")
        };
        let differ = || FeedError::FeedsDiffer { one: describe(self), other: describe(other) };
        (self == other).then_some(()).ok_or_else(differ)
    }
}
