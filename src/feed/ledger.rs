//! Who works on a feed, and which jobs it has. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{
    FeedError,
    book::{Book, Entry, Statement, Trainer},
    message::Shape,
    options::Terms,
};
use crate::{Rank, limits};

/// Each costs every split a round trip, and lets the feed outlive one more of its first workers.
const KEEPERS: usize = 4;

/// A worker's place in the ledger. The listed ones come first, and each process has its own.
pub(super) type Seat = usize;

/// Who has a seat: a rank, and its incarnation once that has enlisted.
pub(super) type Occupant = (Rank, Option<u64>);

/// The id of the trainer that began the job, so no two jobs have the same, even under one name.
pub(super) type JobId = u64;

/// The ranks that keep the ledger.
pub(super) fn keepers(listed: &[Rank]) -> &[Rank] {
    &listed[..listed.len().min(KEEPERS)]
}

/// The seats of those ranks, in the order in which they lead. A new process comes last.
pub(super) fn succession(
    listed: &[Rank],
    workers: &[Occupant],
) -> impl Iterator<Item = (Seat, Occupant)> {
    workers.iter().copied().enumerate().filter(|(_, (rank, _))| keepers(listed).contains(rank))
}

pub(super) struct Ledger {
    pub shape: Shape,
    /// Counts the changes.
    version: u64,
    /// By seat.
    workers: Vec<Occupant>,
    books: BTreeMap<JobId, Book>,
    names: BTreeMap<String, JobId>,
    /// The jobs that have changed since the last commit.
    changed: BTreeSet<JobId>,
}

/// A trainer's request to start or join a job.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Opening {
    pub name: Option<String>,
    /// The job that had this name when the trainer's process last read it.
    pub earlier: Option<JobId>,
    pub terms: Terms,
    pub trainer: Trainer,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Opened {
    pub job: JobId,
    /// As [`Book::seats`].
    pub seats: usize,
}

/// All that one change has touched, or the whole ledger.
#[derive(Serialize, Deserialize)]
pub(super) struct Excerpt {
    version: u64,
    workers: Vec<Occupant>,
    books: Vec<(JobId, Option<Book>)>,
    is_whole: bool,
}

impl Ledger {
    pub fn new(shape: Shape) -> Self {
        let workers = shape.listed.iter().map(|&rank| (rank, None)).collect();
        let (books, names, changed) = Default::default();
        Self { shape, version: 0, workers, books, names, changed }
    }

    /// Whether any keeper has written in it. A new process has a blank one until it gets a copy.
    pub fn is_in_use(&self) -> bool {
        self.version > 0
    }

    pub fn workers(&self) -> &[Occupant] {
        &self.workers
    }

    /// The seat that a process has, or that awaits it.
    pub fn seat_of(&self, rank: Rank, incarnation: u64) -> Option<Seat> {
        let fits =
            |&seated: &Occupant| seated == (rank, Some(incarnation)) || seated == (rank, None);
        self.workers.iter().position(fits)
    }

    pub fn enlist(&mut self, rank: Rank, incarnation: u64) -> Seat {
        let seat = self.seat_of(rank, incarnation).unwrap_or_else(|| {
            self.workers.push((rank, None));
            self.workers.len() - 1
        });
        self.workers[seat] = (rank, Some(incarnation));
        seat
    }

    pub fn book(&self, job: JobId) -> Result<&Book, FeedError> {
        self.books.get(&job).ok_or(FeedError::JobForgotten)
    }

    pub fn books(&self) -> impl Iterator<Item = &Book> {
        self.books.values()
    }

    pub fn named(&self, name: &str) -> Option<&Book> {
        self.books.get(self.names.get(name)?)
    }

    /// The job `NAME/n` with the highest n.
    pub fn latest_pass(&self, name: &str) -> Option<(u64, &Book)> {
        let prefix = format!("{name}/");
        let following = self.names.range(prefix.clone()..);
        let suffixes = following.map_while(|(name, job)| Some((name.strip_prefix(&prefix)?, job)));
        let (pass, job) = suffixes.filter_map(|(n, job)| Some((n.parse().ok()?, job))).max()?;
        Some((pass, self.books.get(job)?))
    }

    /// Opening twice is the same as opening once.
    pub fn open(&mut self, opening: &Opening) -> Result<Opened, FeedError> {
        let Opening { name, earlier, terms, trainer } = opening;
        let named = name.as_ref().and_then(|name| self.names.get(name).copied());
        let job = named.unwrap_or(trainer.id);
        if earlier.is_some_and(|earlier| earlier != job) {
            return Err(FeedError::JobForgotten);
        }
        if !self.books.contains_key(&job) {
            self.make_room()?;
            self.replace(job, Some(Book::new(name.clone(), *terms, self.workers.len())));
        }
        let book = self.book_to_change(job)?;
        book.admit(terms, *trainer)?;
        Ok(Opened { job, seats: book.seats })
    }

    /// At the limit, forgets the job that has gone unread for longest.
    fn make_room(&mut self) -> Result<(), FeedError> {
        if self.books.len() >= limits::FEED_JOBS {
            let idle = self.books.iter().filter(|(_, book)| book.is_idle());
            let oldest = idle.min_by_key(|(_, book)| book.changed).ok_or(FeedError::TooManyJobs)?;
            self.forget(*oldest.0);
        }
        Ok(())
    }

    pub fn forget(&mut self, job: JobId) {
        self.replace(job, None);
        self.changed.insert(job);
    }

    pub fn record(&mut self, job: JobId, entry: &Entry) -> Result<Statement, FeedError> {
        let shape = self.shape.clone();
        Ok(self.book_to_change(job)?.record(&shape, entry))
    }

    fn book_to_change(&mut self, job: JobId) -> Result<&mut Book, FeedError> {
        let book = self.books.get_mut(&job).ok_or(FeedError::JobForgotten)?;
        book.changed = self.version;
        self.changed.insert(job);
        Ok(book)
    }

    fn replace(&mut self, job: JobId, book: Option<Book>) {
        if let Some(name) = self.books.remove(&job).and_then(|old| old.name) {
            self.names.remove(&name);
        }
        if let Some(book) = book {
            self.names.extend(book.name.clone().map(|name| (name, job)));
            self.books.insert(job, book);
        }
    }

    /// Ends a change.
    pub fn commit(&mut self) -> Excerpt {
        self.version = self.version.saturating_add(1);
        let changed = std::mem::take(&mut self.changed);
        self.excerpt(changed.iter(), false)
    }

    pub fn snapshot(&self) -> Excerpt {
        self.excerpt(self.books.keys(), true)
    }

    fn excerpt<'a>(&self, jobs: impl Iterator<Item = &'a JobId>, is_whole: bool) -> Excerpt {
        let books = jobs.map(|job| (*job, self.books.get(job).cloned())).collect();
        Excerpt { version: self.version, workers: self.workers.clone(), books, is_whole }
    }

    /// Takes over another ledger's change, unless that ledger is behind.
    pub fn copy(&mut self, excerpt: Excerpt) -> bool {
        if excerpt.version < self.version {
            return false;
        }
        if excerpt.is_whole {
            self.books.clear();
            self.names.clear();
        }
        (self.version, self.workers) = (excerpt.version, excerpt.workers);
        for (job, book) in excerpt.books {
            self.replace(job, book);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::feed::{Options, book::Change};

    fn ledger() -> Ledger {
        Ledger::new(Shape { listed: vec![4, 5], splits: 9, is_endless: false })
    }

    fn open(ledger: &mut Ledger, name: &str, id: u64) -> Result<JobId, FeedError> {
        let trainer = Trainer { id, rank: 0, incarnation: 0, index: 0 };
        let (name, terms) = (Some(name.into()), Options::new().terms);
        let opened = ledger.open(&Opening { name, earlier: None, terms, trainer });
        ledger.commit();
        Ok(opened?.job)
    }

    #[test]
    fn a_copy_answers_a_repeated_take_as_the_lost_original_did() {
        let (mut first, mut second) = (ledger(), ledger());
        let job = open(&mut first, "a", 1).unwrap();
        let take = |ledger: &mut Ledger, seat, last| {
            let entry = Entry::Worker(seat, Change::Take { last, own: None });
            ledger.record(job, &entry).unwrap().account.last
        };
        assert_eq!([take(&mut first, 0, None), take(&mut first, 1, None)], [Some(0), Some(1)]);
        assert!(second.copy(first.commit()));
        assert_eq!([take(&mut second, 1, None), take(&mut second, 1, Some(1))], [Some(1), Some(2)]);

        let closed = second.record(job, &Entry::Worker(0, Change::Close { batches: 3 })).unwrap();
        assert_eq!(Vec::from_iter(closed.account.held), [0]);
        assert_eq!(take(&mut second, 0, Some(0)), Some(0), "a closed account takes no more");
        assert!(!second.copy(ledger().commit()), "a blank ledger cannot lead");
    }

    #[test]
    fn a_full_ledger_forgets_the_job_that_has_gone_unread_for_longest() {
        let mut ledger = ledger();
        let running = open(&mut ledger, "running", u64::MAX).unwrap();
        ledger.record(running, &Entry::Worker(0, Change::Start)).unwrap();
        for pass in 0..=limits::FEED_JOBS as u64 {
            open(&mut ledger, &format!("a/{pass}"), pass).unwrap();
        }
        assert_eq!([ledger.books.len(), ledger.names.len()], [limits::FEED_JOBS; 2]);
        let is_kept = |name| ledger.named(name).is_some();
        assert_eq!(["running", "a/0", "a/1", "a/2"].map(is_kept), [true, false, false, true]);
        assert_eq!(ledger.latest_pass("a").unwrap().0, limits::FEED_JOBS as u64);
    }
}
