//! One job's part of the [ledger](super::ledger): who holds which of its splits, and who reads it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{FeedError, ledger::Seat, message::Shape, options::Terms};
use crate::Rank;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Book {
    pub name: Option<String>,
    pub terms: Terms,
    /// The ledger's version when this last changed.
    pub changed: u64,
    /// How many there were when it began. A job with fixed workers keeps to those.
    pub seats: usize,
    /// The ranks that have read it.
    pub trainers: BTreeSet<Rank>,
    /// For coordinated reads, by index.
    pub consumers: BTreeMap<u32, Consumer>,
    pub accounts: BTreeMap<Seat, Account>,
    /// Under dynamic sharding, the next ticket.
    handed_out: u64,
    /// The splits of which a batch is known not to have been read.
    pub lost: BTreeSet<usize>,
}

/// One `read` of a job.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Trainer {
    pub id: u64,
    pub rank: Rank,
    pub incarnation: u64,
    /// Its index in coordinated reads.
    pub index: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Consumer {
    pub trainer: Trainer,
    pub stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Stage {
    /// Its `read` may yet be given up.
    Opening,
    /// Every worker knows of it, and would notice it leave.
    Reading,
    Left,
}

/// One worker's part in a job.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Account {
    /// The last ticket that it took.
    pub last: Option<u64>,
    /// Its tickets that have batches still to be read.
    pub held: BTreeSet<u64>,
    /// Whether no trainer of the job reads from it.
    pub is_idle: bool,
    /// Set once a trainer has lost it: the fewest batches that such a trainer had from it.
    pub closed_after: Option<u64>,
}

/// Recording an entry twice is the same as recording it once.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Entry {
    Worker(Seat, Change),
    /// A consumer reaches a stage or, with none, gives its index back.
    Consumer(Trainer, Option<Stage>),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Change {
    /// The worker starts on the job. If it has had the job before, it has freed what it held.
    Start,
    /// It takes the ticket that follows its `last`: its `own`, or else the job's next.
    Take {
        last: Option<u64>,
        own: Option<u64>,
    },
    /// None of the ticket's batches is left to read.
    Finish {
        ticket: u64,
        is_whole: bool,
    },
    Idle(bool),
    /// A trainer has lost the worker, which may take no more.
    Close {
        batches: u64,
    },
}

/// The state of a job, and of the account that an entry was about.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Statement {
    pub account: Account,
    pub handed_out: u64,
    pub lost: BTreeSet<usize>,
    /// In answer to a [`Change::Start`], the consumers that every worker has heard of.
    pub known_consumers: Vec<u32>,
}

impl Book {
    pub fn new(name: Option<String>, terms: Terms, seats: usize) -> Self {
        let (trainers, consumers, accounts, lost) = Default::default();
        Self { name, terms, changed: 0, seats, trainers, consumers, accounts, handed_out: 0, lost }
    }

    pub fn admit(&mut self, terms: &Terms, trainer: Trainer) -> Result<(), FeedError> {
        terms.check_same(&self.terms)?;
        if terms.consumers.is_some() {
            let consumer = Consumer { trainer, stage: Stage::Opening };
            if self.consumers.entry(trainer.index).or_insert(consumer).trainer != trainer {
                return Err(FeedError::ConsumerTaken { index: trainer.index });
            }
        }
        self.trainers.insert(trainer.rank);
        Ok(())
    }

    pub fn record(&mut self, shape: &Shape, entry: &Entry) -> Statement {
        let account = match *entry {
            Entry::Worker(seat, change) => self.change_account(shape, seat, change),
            Entry::Consumer(trainer, stage) => {
                self.change_consumer(trainer, stage);
                Account::default()
            }
        };
        let mut known_consumers = Vec::new();
        if let Entry::Worker(_, Change::Start) = entry {
            let known = self.consumers.values().filter(|known| known.stage != Stage::Opening);
            known_consumers.extend(known.map(|known| known.trainer.index));
        }
        Statement { account, handed_out: self.handed_out, lost: self.lost.clone(), known_consumers }
    }

    fn change_account(&mut self, shape: &Shape, seat: Seat, change: Change) -> Account {
        let account = self.accounts.entry(seat).or_default();
        match change {
            Change::Start => {
                self.lost.extend(shape.splits_of(&self.terms, &account.held));
                account.held.clear();
                account.is_idle = false;
            }
            Change::Take { last, own } => {
                if last == account.last && account.closed_after.is_none() {
                    let ticket = own.unwrap_or(self.handed_out);
                    self.handed_out = self.handed_out.saturating_add(own.is_none().into());
                    account.last = Some(ticket);
                    account.held.insert(ticket);
                }
            }
            Change::Finish { ticket, is_whole } => {
                if account.held.remove(&ticket) && !is_whole {
                    self.lost.insert(shape.split(ticket));
                }
            }
            Change::Idle(is_idle) => account.is_idle = is_idle,
            Change::Close { batches } => {
                account.closed_after = Some(account.closed_after.unwrap_or(batches).min(batches));
            }
        }
        account.clone()
    }

    fn change_consumer(&mut self, trainer: Trainer, stage: Option<Stage>) {
        if self.consumers.get(&trainer.index).is_some_and(|holder| holder.trainer == trainer) {
            match stage {
                Some(stage) => self.consumers.insert(trainer.index, Consumer { trainer, stage }),
                None => self.consumers.remove(&trainer.index),
            };
        }
    }

    /// Whether no worker has a trainer of this job.
    pub fn is_idle(&self) -> bool {
        self.accounts.values().all(|account| account.is_idle || account.closed_after.is_some())
    }
}
