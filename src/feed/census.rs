//! What follows for a job from the ledger and from the processes that are lost.

use std::collections::BTreeSet;

use super::{
    FeedError, Sharding,
    book::{Book, Consumer, Stage},
    ledger::{Ledger, Seat, keepers},
    liveness::Liveness,
};
use crate::Rank;

pub(super) struct Census<'a> {
    pub ledger: &'a Ledger,
    pub liveness: &'a Liveness,
}

impl Census<'_> {
    pub fn is_lost(&self, consumer: &Consumer) -> bool {
        self.liveness.is_lost(consumer.trainer.rank, Some(consumer.trainer.incarnation))
    }

    /// Fails if rounds would wait for a consumer that is lost, and of which the workers have not
    /// all heard. `ranks` are all those of the job.
    pub fn check_consumers(&self, book: &Book, ranks: &[Rank]) -> Result<(), FeedError> {
        let mut unknown = Vec::new();
        for index in 0..book.terms.consumers.unwrap_or(0) {
            let lost = match book.consumers.get(&index) {
                Some(consumer) if consumer.stage == Stage::Opening && self.is_lost(consumer) => {
                    Some(consumer.trainer.rank)
                }
                Some(_) => None,
                None => {
                    let expected = self.last_holder(book, index);
                    unknown.extend(expected.is_none().then_some(index));
                    // A new process of that rank is waited for.
                    expected.filter(|&rank| self.liveness.is_lost(rank, None))
                }
            };
            if let Some(rank) = lost {
                return Err(FeedError::ConsumerLost { index, rank });
            }
        }
        // Nobody knows who has these indices, but too few ranks may be left to take them.
        let (lost, alive): (Vec<_>, Vec<_>) =
            self.possible_consumers(book, ranks).partition(|&r| self.liveness.is_lost(r, None));
        match (unknown.get(alive.len()), lost.last()) {
            (Some(&index), Some(&rank)) => Err(FeedError::ConsumerLost { index, rank }),
            _ => Ok(()),
        }
    }

    /// The rank that had `index` when one of this job's consumers last read with as many others.
    fn last_holder(&self, book: &Book, index: u32) -> Option<Rank> {
        let alike = self.ledger.books().filter(|other| {
            other.terms.consumers == book.terms.consumers
                && !other.trainers.is_disjoint(&book.trainers)
        });
        let holders = alike.filter_map(|other| Some((other.changed, other.consumers.get(&index)?)));
        Some(holders.max_by_key(|(changed, _)| *changed)?.1.trainer.rank)
    }

    /// The ranks that do not read the job. Workers count only if one of them reads it.
    fn possible_consumers(&self, book: &Book, ranks: &[Rank]) -> impl Iterator<Item = Rank> {
        let workers = BTreeSet::from_iter(self.ledger.workers().iter().map(|&(rank, _)| rank));
        let do_workers_read = !workers.is_disjoint(&book.trainers);
        let present = BTreeSet::from_iter(book.consumers.values().map(|c| c.trainer.rank));
        let absent = ranks.iter().copied().filter(move |rank| !present.contains(rank));
        absent.filter(move |rank| do_workers_read || !workers.contains(rank))
    }

    /// The splits that may lack batches, as far as the workers in `seen` cannot tell a trainer.
    pub fn unread_splits(&self, book: &Book, seen: &[Seat], ranks: &[Rank]) -> BTreeSet<usize> {
        let lacks_consumer = self.check_consumers(book, ranks).is_err();
        let mut splits = book.lost.clone();
        for (seat, account) in &book.accounts {
            let worker = self.ledger.workers().get(*seat);
            let is_stranded = account.is_idle
                || account.closed_after.is_some()
                || worker.is_some_and(|&(rank, process)| self.liveness.is_lost(rank, process));
            let is_unseen = book.terms.sharding == Sharding::Dynamic && !seen.contains(seat);
            if lacks_consumer || (is_unseen && is_stranded) {
                splits.extend(self.ledger.shape.splits_of(&book.terms, &account.held));
            }
        }
        splits
    }

    /// The latest pass under `name`, or the next if a consumer of that index cannot join it.
    pub fn pass_to_join(&self, name: &str, index: u32) -> Option<u64> {
        let (pass, book) = self.ledger.latest_pass(name)?;
        let has_gone =
            |consumer: &Consumer| consumer.stage == Stage::Left || self.is_lost(consumer);
        let is_deserted = !book.consumers.is_empty() && book.consumers.values().all(has_gone);
        let is_closed = is_deserted || book.consumers.contains_key(&index);
        Some(pass.saturating_add(is_closed.into()))
    }

    /// Fails if the job may be going on beyond a network partition, where most of its ranks are.
    pub fn check_quorum(&self, book: &Book) -> Result<(), FeedError> {
        let keepers = keepers(&self.ledger.shape.listed);
        let workers = book.accounts.keys().filter_map(|&seat| self.ledger.workers().get(seat));
        let workers = Vec::from_iter(workers.map(|&(rank, _)| rank));
        let is_unreachable = |rank| self.liveness.is_unreachable(rank);
        if is_outvoted(keepers, &book.trainers, &workers, is_unreachable) {
            let reason = "most of its ranks cannot be reached, and may be going on with it".into();
            return Err(FeedError::Halted { reason });
        }
        Ok(())
    }
}

/// Whether the unreachable ranks could go on with a job, and outnumber the others. In a tie, the
/// side with the lowest rank goes on.
fn is_outvoted(
    keepers: &[Rank],
    trainers: &BTreeSet<Rank>,
    workers: &[Rank],
    is_unreachable: impl Fn(Rank) -> bool,
) -> bool {
    let voters = BTreeSet::from_iter(keepers.iter().chain(trainers).chain(workers).copied());
    let (theirs, ours): (Vec<_>, Vec<_>) = voters.into_iter().partition(|&r| is_unreachable(r));
    let could_go_on = theirs.iter().any(|rank| keepers.contains(rank))
        && theirs.iter().any(|rank| trainers.contains(rank));
    could_go_on && (theirs.len() > ours.len() || (theirs.len() == ours.len() && theirs < ours))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_two_sides_that_could_go_on_with_a_job_exactly_one_does() {
        let (keepers, workers, trainers) = ([1, 2, 3], [2, 4], BTreeSet::from([0, 3, 5]));
        for split in 0..64u32 {
            let goes_on = |side| {
                let is_ours = |rank: &Rank| split >> rank & 1 == side;
                let can = keepers.iter().any(is_ours) && trainers.iter().any(is_ours);
                (can, can && !is_outvoted(&keepers, &trainers, &workers, |rank| !is_ours(&rank)))
            };
            let [(can_a, a), (can_b, b)] = [0, 1].map(goes_on);
            assert!(!(a && b) && (a || b) == (can_a || can_b), "with sides {split:06b}");
        }
    }
}
