//! What follows for a job from the ledger and from the processes that are lost.

use std::collections::BTreeSet;

use super::{
    FeedError, Sharding,
    job_state::{Consumer, JobState, Stage},
    ledger::{Ledger, WorkerId, replicas},
    liveness::Liveness,
};
use crate::Rank;

pub(super) struct LedgerView<'a> {
    pub ledger: &'a Ledger,
    pub liveness: &'a Liveness,
}

impl LedgerView<'_> {
    pub fn is_lost(&self, consumer: &Consumer) -> bool {
        self.liveness.is_lost(consumer.trainer.rank, Some(consumer.trainer.incarnation))
    }

    /// Fails if rounds would wait for a consumer that is lost, and of which the workers have not
    /// all heard. `ranks` are all those of the job.
    pub fn check_consumers(&self, job_state: &JobState, ranks: &[Rank]) -> Result<(), FeedError> {
        let mut unknown = Vec::new();
        for index in 0..job_state.job_options.consumers.unwrap_or(0) {
            let lost = match job_state.consumers.get(&index) {
                Some(consumer) if consumer.stage == Stage::Opening && self.is_lost(consumer) => {
                    Some(consumer.trainer.rank)
                }
                Some(_) => None,
                None => {
                    let expected = self.last_holder(job_state, index);
                    if expected.is_none() {
                        unknown.push(index);
                    }
                    // A new process of that rank is waited for.
                    expected.filter(|&rank| self.liveness.is_lost(rank, None))
                }
            };
            if let Some(rank) = lost {
                return Err(FeedError::ConsumerLost { index, rank });
            }
        }
        // Nobody knows who has these indices, but too few ranks may be left to take them.
        let (lost, alive): (Vec<_>, Vec<_>) = self
            .possible_consumers(job_state, ranks)
            .partition(|&r| self.liveness.is_lost(r, None));
        match (unknown.get(alive.len()), lost.last()) {
            (Some(&index), Some(&rank)) => Err(FeedError::ConsumerLost { index, rank }),
            _ => Ok(()),
        }
    }

    /// The rank that had `index` when one of this job's consumers last read with as many others.
    fn last_holder(&self, job_state: &JobState, index: u32) -> Option<Rank> {
        let alike = self.ledger.job_states().filter(|other| {
            other.job_options.consumers == job_state.job_options.consumers
                && !other.trainers.is_disjoint(&job_state.trainers)
        });
        let holders = alike.filter_map(|other| Some((other.changed, other.consumers.get(&index)?)));
        Some(holders.max_by_key(|(changed, _)| *changed)?.1.trainer.rank)
    }

    /// The ranks that do not read the job. Workers count only if one of them reads it.
    fn possible_consumers(
        &self,
        job_state: &JobState,
        ranks: &[Rank],
    ) -> impl Iterator<Item = Rank> {
        let workers = BTreeSet::from_iter(self.ledger.workers().iter().map(|&(rank, _)| rank));
        let do_workers_read = !workers.is_disjoint(&job_state.trainers);
        let present = BTreeSet::from_iter(job_state.consumers.values().map(|c| c.trainer.rank));
        let absent = ranks.iter().copied().filter(move |rank| !present.contains(rank));
        absent.filter(move |rank| do_workers_read || !workers.contains(rank))
    }

    /// The splits that may lack batches, as far as the workers in `seen` cannot tell a trainer.
    pub fn unread_splits(
        &self,
        job_state: &JobState,
        seen: &[WorkerId],
        ranks: &[Rank],
    ) -> BTreeSet<usize> {
        let lacks_consumer = self.check_consumers(job_state, ranks).is_err();
        let mut splits = job_state.lost.clone();
        for (worker_id, progress) in &job_state.worker_progress {
            let worker = self.ledger.workers().get(*worker_id);
            let is_stranded = progress.is_idle
                || progress.closed_after.is_some()
                || worker.is_some_and(|&(rank, process)| self.liveness.is_lost(rank, process));
            let is_unseen =
                job_state.job_options.sharding == Sharding::Dynamic && !seen.contains(worker_id);
            if lacks_consumer || (is_unseen && is_stranded) {
                splits.extend(self.ledger.spec.splits_of(&job_state.job_options, &progress.held));
            }
        }
        splits
    }

    /// The latest pass under `name`, or the next if a consumer of that index cannot join it.
    pub fn pass_to_join(&self, name: &str, index: u32) -> Option<u64> {
        let (pass, job_state) = self.ledger.latest_pass(name)?;
        let has_gone =
            |consumer: &Consumer| consumer.stage == Stage::Left || self.is_lost(consumer);
        let is_deserted =
            !job_state.consumers.is_empty() && job_state.consumers.values().all(has_gone);
        let is_closed = is_deserted || job_state.consumers.contains_key(&index);
        Some(pass.saturating_add(is_closed.into()))
    }

    /// Fails if the job may be going on beyond a network partition, where most of its ranks are.
    pub fn check_quorum(&self, job_state: &JobState) -> Result<(), FeedError> {
        let replicas = replicas(&self.ledger.spec.listed);
        let workers = job_state
            .worker_progress
            .keys()
            .filter_map(|&worker_id| self.ledger.workers().get(worker_id));
        let workers = Vec::from_iter(workers.map(|&(rank, _)| rank));
        let is_unreachable = |rank| self.liveness.is_unreachable(rank);
        if is_outvoted(replicas, &job_state.trainers, &workers, is_unreachable) {
            let reason = "most of its ranks cannot be reached, and may be going on with it".into();
            return Err(FeedError::Halted { reason });
        }
        Ok(())
    }
}

/// Whether the unreachable ranks could go on with a job, and outnumber the others. In a tie, the
/// side with the lowest rank goes on.
fn is_outvoted(
    replicas: &[Rank],
    trainers: &BTreeSet<Rank>,
    workers: &[Rank],
    is_unreachable: impl Fn(Rank) -> bool,
) -> bool {
    let voters = BTreeSet::from_iter(replicas.iter().chain(trainers).chain(workers).copied());
    let (theirs, ours): (Vec<_>, Vec<_>) = voters.into_iter().partition(|&r| is_unreachable(r));
    let could_go_on = theirs.iter().any(|rank| replicas.contains(rank))
        && theirs.iter().any(|rank| trainers.contains(rank));
    could_go_on && (theirs.len() > ours.len() || (theirs.len() == ours.len() && theirs < ours))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_two_sides_that_could_go_on_with_a_job_exactly_one_does() {
        let (replicas, workers, trainers) = ([1, 2, 3], [2, 4], BTreeSet::from([0, 3, 5]));
        for split in 0..64u32 {
            let goes_on = |side| {
                let is_ours = |rank: &Rank| split >> rank & 1 == side;
                let can = replicas.iter().any(is_ours) && trainers.iter().any(is_ours);
                (can, can && !is_outvoted(&replicas, &trainers, &workers, |rank| !is_ours(&rank)))
            };
            let [(can_a, a), (can_b, b)] = [0, 1].map(goes_on);
            assert!(!(a && b) && (a || b) == (can_a || can_b), "with sides {split:06b}");
        }
    }
}
