//! What workers and trainers say to each other.

use serde::{Deserialize, Serialize};

use super::{
    FeedError, Options, Sharding,
    ledger::{Entry, Excerpt, JobId, Occupant, Seat},
    options::Terms,
};
use crate::{Rank, Result};

/// What a worker can be asked.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Turns the connection into a stream of [`Delivery`]s. The trainer answers each batch with an
    /// empty message as it hands that to its caller, which makes room for another. A consumer
    /// of coordinated reads first gets an empty message, which says that the worker knows of it.
    Subscribe(Subscription),
    Call(Call),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Subscription {
    pub job: JobId,
    pub terms: Terms,
    pub seat: Seat,
    pub consumer: u32,
    pub prefetch: usize,
}

impl Subscription {
    /// Refuses what its sender should have.
    pub fn check(&self) -> Result<()> {
        let Self { terms, consumer, prefetch, .. } = *self;
        let job = if let JobId::Named(name) = &self.job { Some(name.clone()) } else { None };
        Options { job, terms, consumer, prefetch }.check()
    }
}

/// What a keeper of the ledger can be asked. Each is safe to repeat.
#[derive(Serialize, Deserialize)]
pub(super) enum Call {
    /// For the [`Roll`], once that has more than `known` workers.
    Roll { known: usize },
    /// For a [`Seat`].
    Enlist { rank: Rank, incarnation: u64, shape: Shape },
    /// For a [`Statement`](super::ledger::Statement).
    Record(JobId, Entry),
    /// From the keeper that leads, to those behind it.
    Copy { leader: Seat, shape: Shape, excerpt: Excerpt },
}

/// A keeper's answer, or none if a later one has taken the lead.
pub(super) type Answer<T> = Option<Result<T, FeedError>>;

#[derive(Serialize, Deserialize)]
pub(super) struct Roll {
    pub shape: Shape,
    /// By seat.
    pub workers: Vec<Occupant>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Delivery {
    /// Comes with the batch's tensors.
    Batch {
        ticket: u64,
        skipped: u64,
    },
    End {
        ending: Ending,
        skipped: u64,
    },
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
