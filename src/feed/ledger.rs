//! Who works on a feed, which jobs it has, and who holds which of their splits. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{FeedError, options::Terms};
use crate::{Rank, limits};

/// A worker's place in the ledger. The listed ones come first, and each process has its own.
pub(super) type Seat = usize;

/// Who has a seat: a rank, and its incarnation once that has enlisted.
pub(super) type Occupant = (Rank, Option<u64>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum JobId {
    Named(String),
    /// One trainer's own, which ends when that leaves.
    Private(u64),
}

pub(super) struct Ledger {
    /// Counts the changes.
    version: u64,
    /// By seat.
    workers: Vec<Occupant>,
    books: BTreeMap<JobId, Book>,
}

/// One job's part of the ledger.
#[derive(Clone, Serialize, Deserialize)]
struct Book {
    terms: Terms,
    /// How many there were when it began. A job with fixed workers keeps to those.
    seats: usize,
    /// For coordinated reads, the trainer that has each index.
    consumers: BTreeMap<u32, u64>,
    /// Under dynamic sharding, the next ticket.
    handed_out: u64,
    accounts: BTreeMap<Seat, Account>,
}

/// One worker's part in a job.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Account {
    /// The last ticket that it took.
    pub last: Option<u64>,
    /// Its tickets whose batches have not all been read.
    pub held: BTreeSet<u64>,
    /// Set once a trainer has lost it: the fewest batches that such a trainer had from it.
    pub closed_after: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Entry {
    /// A trainer starts or joins the job.
    Open {
        terms: Terms,
        trainer: u64,
        consumer: u32,
    },
    /// A worker takes the ticket that follows its `last`: its `own`, or else the job's next.
    Take {
        seat: Seat,
        last: Option<u64>,
        own: Option<u64>,
    },
    /// All the ticket's batches have been read.
    Finish {
        seat: Seat,
        ticket: u64,
    },
    /// A trainer has lost the worker, which may take no more.
    Close {
        seat: Seat,
        batches: u64,
    },
    Forget,
}

/// The state of the account that an entry was about.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Statement {
    pub account: Account,
    pub handed_out: u64,
    pub seats: usize,
}

/// All that one change can have touched.
#[derive(Serialize, Deserialize)]
pub(super) struct Excerpt {
    version: u64,
    workers: Vec<Occupant>,
    book: Option<(JobId, Option<Book>)>,
}

impl Ledger {
    pub fn new(listed: &[Rank]) -> Self {
        let workers = listed.iter().map(|&rank| (rank, None)).collect();
        Self { version: 0, workers, books: BTreeMap::new() }
    }

    pub fn workers(&self) -> Vec<Occupant> {
        self.workers.clone()
    }

    pub fn enlist(&mut self, rank: Rank, incarnation: u64) -> Seat {
        let worker = (rank, Some(incarnation));
        let seat =
            self.workers.iter().position(|&seated| seated == worker || seated == (rank, None));
        let seat = seat.unwrap_or(self.workers.len());
        self.workers.resize(self.workers.len().max(seat + 1), worker);
        self.workers[seat] = worker;
        seat
    }

    /// Recording an entry twice is the same as recording it once.
    pub fn record(&mut self, job: &JobId, entry: &Entry) -> Result<Statement, FeedError> {
        let (seat, book) = match *entry {
            Entry::Open { terms, trainer, consumer } => {
                return self.open(job, terms, (consumer, trainer));
            }
            Entry::Forget => {
                self.books.remove(job);
                return Ok(Statement::default());
            }
            Entry::Take { seat, .. } | Entry::Finish { seat, .. } | Entry::Close { seat, .. } => {
                let forgotten =
                    || FeedError::Halted { reason: "the first worker lost its trainer".into() };
                (seat, self.books.get_mut(job).ok_or_else(forgotten)?)
            }
        };
        let account = book.accounts.entry(seat).or_default();
        match *entry {
            Entry::Take { last, own, .. }
                if last == account.last && account.closed_after.is_none() =>
            {
                let ticket = own.unwrap_or(book.handed_out);
                book.handed_out = book.handed_out.saturating_add(own.is_none().into());
                account.last = Some(ticket);
                account.held.insert(ticket);
            }
            Entry::Finish { ticket, .. } => _ = account.held.remove(&ticket),
            Entry::Close { batches, .. } => {
                account.closed_after = Some(account.closed_after.unwrap_or(batches).min(batches));
            }
            _ => {}
        }
        Ok(Statement { account: account.clone(), handed_out: book.handed_out, seats: book.seats })
    }

    fn open(
        &mut self,
        job: &JobId,
        terms: Terms,
        (index, trainer): (u32, u64),
    ) -> Result<Statement, FeedError> {
        if self.books.len() >= limits::FEED_JOBS && !self.books.contains_key(job) {
            return Err(FeedError::TooManyJobs);
        }
        let (consumers, accounts) = Default::default();
        let book = Book { terms, seats: self.workers.len(), consumers, handed_out: 0, accounts };
        let book = self.books.entry(job.clone()).or_insert(book);
        terms.check_same(&book.terms)?;
        if terms.consumers.is_some() && *book.consumers.entry(index).or_insert(trainer) != trainer {
            return Err(FeedError::ConsumerTaken { index });
        }
        Ok(Statement { seats: book.seats, ..Statement::default() })
    }

    /// Ends a change to the workers, or to `job`.
    pub fn commit(&mut self, job: Option<&JobId>) -> Excerpt {
        self.version = self.version.saturating_add(1);
        let book = job.map(|job| (job.clone(), self.books.get(job).cloned()));
        Excerpt { version: self.version, workers: self.workers.clone(), book }
    }

    /// Takes over another ledger's change, unless that ledger is behind, as a restarted rank's is.
    pub fn copy(&mut self, Excerpt { version, workers, book }: Excerpt) -> bool {
        if version < self.version {
            return false;
        }
        (self.version, self.workers) = (version, workers);
        match book {
            Some((job, Some(book))) => _ = self.books.insert(job, book),
            Some((job, None)) => _ = self.books.remove(&job),
            None => {}
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::feed::Options;

    #[test]
    fn a_copy_answers_a_repeated_take_as_the_lost_original_did() {
        let (job, terms) = (JobId::Private(1), Options::new().terms);
        let (mut first, mut second) = (Ledger::new(&[4, 5]), Ledger::new(&[4, 5]));
        let take = |ledger: &mut Ledger, seat, last| {
            ledger.record(&job, &Entry::Take { seat, last, own: None }).unwrap().account.last
        };
        first.record(&job, &Entry::Open { terms, trainer: 1, consumer: 0 }).unwrap();
        first.commit(Some(&job));
        assert_eq!([take(&mut first, 0, None), take(&mut first, 1, None)], [Some(0), Some(1)]);
        assert!(second.copy(first.commit(Some(&job))));
        assert_eq!([take(&mut second, 1, None), take(&mut second, 1, Some(1))], [Some(1), Some(2)]);

        let closed = second.record(&job, &Entry::Close { seat: 0, batches: 3 }).unwrap();
        assert_eq!(Vec::from_iter(closed.account.held), [0]);
        assert_eq!(take(&mut second, 0, Some(0)), Some(0), "a closed account takes no more");
        assert!(!second.copy(Ledger::new(&[4, 5]).commit(None)), "a restarted rank cannot lead");
    }
}
