//! The batches that a worker has made for one job, and who gets which. It does no I/O.
//!
//! Batches are numbered as they are made. Those from the *frontier* on are still to be read, and
//! are bounded by making no more. Those before it are dropped, at once or when a cache is full.

use std::collections::VecDeque;

use super::options::JobOptions;
use crate::limits;

/// How far the making of batches may run ahead of their reading. Two rounds always may.
const AHEAD: usize = 32;
const AHEAD_BYTES: usize = 64 << 20;
/// The same where running ahead has a price: no other worker can have a split that is started, and
/// a cache drops an old batch for each new one.
const CLOSE_AHEAD: usize = 8;
/// Waking the producer costs as much as half of a 1 MiB batch, so it sleeps until this many are
/// left.
const LOW: usize = 4;

pub(super) struct BatchQueue<T> {
    /// With their sizes.
    batches: VecDeque<(T, usize)>,
    first: u64,
    frontier: u64,
    bytes: usize,
    sharing: Sharing,
}

enum Sharing {
    /// Whoever asks gets the batch at the frontier.
    Turns,
    /// The next round of each consumer that has not left. The frontier is the slowest one's.
    Rounds(Vec<Option<u64>>),
    /// Everybody gets every batch that is still here. The frontier is the fastest trainer's.
    Cache(usize),
}

/// A trainer's place in the queue.
pub(super) struct Cursor {
    consumer: usize,
    next: u64,
}

impl<T: Clone> BatchQueue<T> {
    pub fn new(job_options: &JobOptions) -> Self {
        let rounds =
            job_options.consumers.map(|count| Sharing::Rounds(vec![Some(0); count as usize]));
        let sharing = rounds.or(job_options.cache.map(Sharing::Cache)).unwrap_or(Sharing::Turns);
        Self { batches: VecDeque::new(), first: 0, frontier: 0, bytes: 0, sharing }
    }

    pub fn cursor(&self, consumer: u32) -> Cursor {
        Cursor { consumer: consumer as usize, next: self.first }
    }

    fn end(&self) -> u64 {
        self.first + self.batches.len() as u64
    }

    fn round_len(&self) -> usize {
        if let Sharing::Rounds(consumers) = &self.sharing { consumers.len() } else { 1 }
    }

    pub fn unread(&self) -> impl ExactSizeIterator<Item = &(T, usize)> {
        self.batches.range((self.frontier - self.first) as usize..)
    }

    /// The batches of a round that is not whole.
    pub fn leftovers(&self) -> u64 {
        self.end() % self.round_len() as u64
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        let count = self.unread().len();
        let bytes = || bytes + self.unread().map(|(_, bytes)| bytes).sum::<usize>();
        let ahead = match self.sharing {
            Sharing::Cache(capacity) if bytes() > capacity => return false,
            Sharing::Cache(_) => CLOSE_AHEAD,
            Sharing::Turns | Sharing::Rounds(_) => AHEAD,
        };
        count < 2 * self.round_len() || (count < ahead && bytes() <= AHEAD_BYTES)
    }

    pub fn wants_split(&self) -> bool {
        self.has_room(0) && self.unread().len() < CLOSE_AHEAD.max(2 * self.round_len())
    }

    /// Whether enough has been read to be worth waking the producer for.
    pub fn is_low(&self) -> bool {
        self.unread().len() <= LOW.max(2 * self.round_len())
    }

    pub fn push(&mut self, batch: T, bytes: usize) {
        self.batches.push_back((batch, bytes));
        self.bytes += bytes;
        self.trim();
    }

    /// The trainer's next batch if that is ready, and how many it has missed since its last.
    pub fn take(&mut self, cursor: &mut Cursor) -> Option<(T, u64)> {
        let end = self.end();
        let round_len = self.round_len() as u64;
        let (number, skipped) = match &mut self.sharing {
            Sharing::Turns => (self.frontier, 0),
            Sharing::Cache(_) => {
                (cursor.next.max(self.first), self.first.saturating_sub(cursor.next))
            }
            Sharing::Rounds(rounds) => {
                let next = rounds[cursor.consumer].as_mut();
                let round = next.filter(|round| (**round + 1) * round_len <= end)?;
                *round += 1;
                ((*round - 1) * round_len + cursor.consumer as u64, 0)
            }
        };
        let (batch, _) = self.batches.get((number - self.first) as usize)?.clone();
        cursor.next = number + 1;
        self.advance(cursor.next);
        Some((batch, skipped))
    }

    /// Where trainers take turns, makes a batch that was taken the next again.
    pub fn put_back(&mut self, batch: T, bytes: usize) {
        self.batches.push_front((batch, bytes));
        self.bytes += bytes;
        self.first -= 1;
        self.frontier -= 1;
    }

    /// Rounds go on without a consumer that has left. Returns its batches, which nobody will read.
    /// If the queue `is_final`, its [leftovers](Self::leftovers) are nobody's.
    pub fn leave(&mut self, cursor: &Cursor, is_final: bool) -> Vec<T> {
        let round_len = self.round_len();
        let len = self.batches.len() - if is_final { self.leftovers() as usize } else { 0 };
        let Sharing::Rounds(rounds) = &mut self.sharing else { return Vec::new() };
        let Some(round) = rounds[cursor.consumer].take() else { return Vec::new() };
        let next = round as usize * round_len + cursor.consumer - self.first as usize;
        let unread = self.batches.range(..len).skip(next).step_by(round_len);
        let unread = unread.map(|(batch, _)| batch.clone()).collect();
        self.advance(0);
        unread
    }

    /// Whether the next batch to be made is for a consumer that has left.
    pub fn is_next_unwanted(&self) -> bool {
        let Sharing::Rounds(rounds) = &self.sharing else { return false };
        rounds[self.leftovers() as usize].is_none()
    }

    /// Whether every consumer has come and left.
    pub fn is_deserted(&self) -> bool {
        matches!(&self.sharing, Sharing::Rounds(rounds) if rounds.iter().all(Option::is_none))
    }

    /// Whether no whole round is left to read.
    pub fn is_drained(&self) -> bool {
        self.unread().len() < self.round_len()
    }

    fn advance(&mut self, read: u64) {
        let frontier = match &self.sharing {
            Sharing::Rounds(rounds) => {
                let whole_rounds = self.end() / rounds.len() as u64;
                rounds.iter().flatten().min().unwrap_or(&whole_rounds) * rounds.len() as u64
            }
            Sharing::Turns | Sharing::Cache(_) => read,
        };
        self.frontier = self.frontier.max(frontier);
        self.trim();
    }

    fn trim(&mut self) {
        let is_spare = |queue: &Self| match queue.sharing {
            Sharing::Cache(capacity) => {
                queue.bytes > capacity || queue.batches.len() > limits::CACHED_BATCHES
            }
            Sharing::Turns | Sharing::Rounds(_) => true,
        };
        while self.first < self.frontier && is_spare(self) {
            let (_, bytes) = self.batches.pop_front().expect("the frontier is not past the end");
            self.first += 1;
            self.bytes -= bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::feed::Options;

    #[test]
    fn a_cache_keeps_to_its_bytes_and_its_fastest_trainer_misses_nothing() {
        const CAPACITY: usize = 1000;
        let mut queue = BatchQueue::new(&Options::new().cache(CAPACITY).job_options);
        let mut trainers = [(); 3].map(|()| (queue.cursor(0), 0));
        let (mut random, mut made) = (fastrand::Rng::with_seed(1), 0u64);
        for _ in 0..10_000 {
            let bytes = random.usize(..=CAPACITY) >> random.u8(..4);
            if queue.has_room(bytes) {
                queue.push(made, bytes);
                made += 1;
            }
            assert!(queue.batches.iter().map(|(_, bytes)| bytes).sum::<usize>() <= CAPACITY);
            let fastest = trainers.iter().map(|(_, next)| *next).max().unwrap();
            let (cursor, next) = &mut trainers[random.usize(..9).isqrt()];
            if let Some((batch, skipped)) = queue.take(cursor) {
                assert_eq!(batch, *next + skipped);
                assert!(batch <= fastest, "batch {fastest} was dropped before anybody had it");
                *next = batch + 1;
            }
        }
        assert!(made > 1000);
    }
}
