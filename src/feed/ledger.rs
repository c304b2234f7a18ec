//! Who works on a feed, and which jobs it has. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{
    FeedError,
    job_state::{Entry, JobState, JobStatus, Trainer},
    message::FeedSpec,
    options::JobOptions,
};
use crate::{Rank, limits};

/// Each replica adds a round trip to every split, and lets the feed survive one more failure.
const REPLICAS: usize = 4;

/// A worker's place in the ledger. The listed ones come first, and each process has its own.
pub(super) type WorkerId = usize;

/// A worker's rank, and its incarnation once it has enlisted.
pub(super) type WorkerProcess = (Rank, Option<u64>);

/// The id of the trainer that began the job, so no two jobs have the same, even under one name.
pub(super) type JobId = u64;

/// The ranks that keep the ledger.
pub(super) fn replicas(listed: &[Rank]) -> &[Rank] {
    &listed[..listed.len().min(REPLICAS)]
}

/// The ids of those ranks, in the order in which they lead. A new process comes last.
pub(super) fn leader_order(
    listed: &[Rank],
    workers: &[WorkerProcess],
) -> impl Iterator<Item = (WorkerId, WorkerProcess)> {
    workers.iter().copied().enumerate().filter(|(_, (rank, _))| replicas(listed).contains(rank))
}

pub(super) struct Ledger {
    pub spec: FeedSpec,
    /// Counts the changes.
    version: u64,
    /// By id.
    workers: Vec<WorkerProcess>,
    job_states: BTreeMap<JobId, JobState>,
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
    pub job_options: JobOptions,
    pub trainer: Trainer,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Opened {
    pub job: JobId,
    /// As [`JobState::worker_count`].
    pub worker_count: usize,
}

/// All that one change has touched, or the whole ledger.
#[derive(Serialize, Deserialize)]
pub(super) struct LedgerUpdate {
    version: u64,
    workers: Vec<WorkerProcess>,
    job_states: Vec<(JobId, Option<JobState>)>,
    is_whole: bool,
}

impl Ledger {
    pub fn new(spec: FeedSpec) -> Self {
        let workers = spec.listed.iter().map(|&rank| (rank, None)).collect();
        Self {
            spec,
            version: 0,
            workers,
            job_states: BTreeMap::new(),
            names: BTreeMap::new(),
            changed: BTreeSet::new(),
        }
    }

    /// Whether any replica has written in it. A new process has a blank one until it gets a copy.
    pub fn is_in_use(&self) -> bool {
        self.version > 0
    }

    pub fn workers(&self) -> &[WorkerProcess] {
        &self.workers
    }

    /// The id that a process has, or that awaits it.
    pub fn id_of(&self, rank: Rank, incarnation: u64) -> Option<WorkerId> {
        let fits = |&process: &WorkerProcess| {
            process == (rank, Some(incarnation)) || process == (rank, None)
        };
        self.workers.iter().position(fits)
    }

    pub fn enlist(&mut self, rank: Rank, incarnation: u64) -> WorkerId {
        let worker_id = self.id_of(rank, incarnation).unwrap_or_else(|| {
            self.workers.push((rank, None));
            self.workers.len() - 1
        });
        self.workers[worker_id] = (rank, Some(incarnation));
        worker_id
    }

    pub fn job_state(&self, job: JobId) -> Result<&JobState, FeedError> {
        self.job_states.get(&job).ok_or(FeedError::JobForgotten)
    }

    pub fn job_states(&self) -> impl Iterator<Item = &JobState> {
        self.job_states.values()
    }

    pub fn named(&self, name: &str) -> Option<&JobState> {
        self.job_states.get(self.names.get(name)?)
    }

    /// The job `NAME/n` with the highest n.
    pub fn latest_pass(&self, name: &str) -> Option<(u64, &JobState)> {
        let prefix = format!("{name}/");
        let following = self.names.range(prefix.clone()..);
        let suffixes = following.map_while(|(name, job)| Some((name.strip_prefix(&prefix)?, job)));
        let (pass, job) = suffixes.filter_map(|(n, job)| Some((n.parse().ok()?, job))).max()?;
        Some((pass, self.job_states.get(job)?))
    }

    /// Opening twice is the same as opening once.
    pub fn open(&mut self, opening: &Opening) -> Result<Opened, FeedError> {
        let Opening { name, earlier, job_options, trainer } = opening;
        let named = name.as_ref().and_then(|name| self.names.get(name).copied());
        let job = named.unwrap_or(trainer.id);
        if earlier.is_some_and(|earlier| earlier != job) {
            return Err(FeedError::JobForgotten);
        }
        if !self.job_states.contains_key(&job) {
            self.make_room()?;
            self.replace(job, Some(JobState::new(name.clone(), *job_options, self.workers.len())));
        }
        let job_state = self.job_state_mut(job)?;
        job_state.admit(job_options, *trainer)?;
        Ok(Opened { job, worker_count: job_state.worker_count })
    }

    /// At the limit, forgets the job that has gone unread for longest.
    fn make_room(&mut self) -> Result<(), FeedError> {
        if self.job_states.len() >= limits::FEED_JOBS {
            let idle = self.job_states.iter().filter(|(_, job_state)| job_state.is_idle());
            let oldest = idle
                .min_by_key(|(_, job_state)| job_state.changed)
                .ok_or(FeedError::TooManyJobs)?;
            self.forget(*oldest.0);
        }
        Ok(())
    }

    pub fn forget(&mut self, job: JobId) {
        self.replace(job, None);
        self.changed.insert(job);
    }

    pub fn record(&mut self, job: JobId, entry: &Entry) -> Result<JobStatus, FeedError> {
        let spec = self.spec.clone();
        Ok(self.job_state_mut(job)?.record(&spec, entry))
    }

    fn job_state_mut(&mut self, job: JobId) -> Result<&mut JobState, FeedError> {
        let job_state = self.job_states.get_mut(&job).ok_or(FeedError::JobForgotten)?;
        job_state.changed = self.version;
        self.changed.insert(job);
        Ok(job_state)
    }

    fn replace(&mut self, job: JobId, job_state: Option<JobState>) {
        if let Some(name) = self.job_states.remove(&job).and_then(|old| old.name) {
            self.names.remove(&name);
        }
        if let Some(job_state) = job_state {
            if let Some(name) = &job_state.name {
                self.names.insert(name.clone(), job);
            }
            self.job_states.insert(job, job_state);
        }
    }

    /// Ends a change.
    pub fn commit(&mut self) -> LedgerUpdate {
        self.version = self.version.saturating_add(1);
        let changed = std::mem::take(&mut self.changed);
        self.update(changed.iter(), false)
    }

    pub fn snapshot(&self) -> LedgerUpdate {
        self.update(self.job_states.keys(), true)
    }

    fn update<'a>(&self, jobs: impl Iterator<Item = &'a JobId>, is_whole: bool) -> LedgerUpdate {
        let job_states = jobs.map(|job| (*job, self.job_states.get(job).cloned())).collect();
        LedgerUpdate { version: self.version, workers: self.workers.clone(), job_states, is_whole }
    }

    /// Takes over another ledger's change, unless that ledger is behind.
    pub fn copy(&mut self, update: LedgerUpdate) -> bool {
        if update.version < self.version {
            return false;
        }
        if update.is_whole {
            self.job_states.clear();
            self.names.clear();
        }
        self.version = update.version;
        self.workers = update.workers;
        for (job, job_state) in update.job_states {
            self.replace(job, job_state);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::feed::{Options, job_state::Change};

    fn ledger() -> Ledger {
        Ledger::new(FeedSpec { listed: vec![4, 5], splits: 9, is_endless: false })
    }

    fn open(ledger: &mut Ledger, name: &str, id: u64) -> Result<JobId, FeedError> {
        let trainer = Trainer { id, rank: 0, incarnation: 0, index: 0 };
        let (name, job_options) = (Some(name.into()), Options::new().job_options);
        let opened = ledger.open(&Opening { name, earlier: None, job_options, trainer });
        ledger.commit();
        Ok(opened?.job)
    }

    #[test]
    fn a_copy_answers_a_repeated_take_as_the_lost_original_did() {
        let (mut first, mut second) = (ledger(), ledger());
        let job = open(&mut first, "a", 1).unwrap();
        let take = |ledger: &mut Ledger, worker_id, last| {
            let entry = Entry::Worker(worker_id, Change::Take { last, own: None });
            ledger.record(job, &entry).unwrap().progress.last
        };
        assert_eq!([take(&mut first, 0, None), take(&mut first, 1, None)], [Some(0), Some(1)]);
        assert!(second.copy(first.commit()));
        assert_eq!([take(&mut second, 1, None), take(&mut second, 1, Some(1))], [Some(1), Some(2)]);

        let closed = second.record(job, &Entry::Worker(0, Change::Close { batches: 3 })).unwrap();
        assert_eq!(Vec::from_iter(closed.progress.held), [0]);
        assert_eq!(take(&mut second, 0, Some(0)), Some(0), "a closed worker takes no more");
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
        assert_eq!([ledger.job_states.len(), ledger.names.len()], [limits::FEED_JOBS; 2]);
        let is_kept = |name| ledger.named(name).is_some();
        assert_eq!(["running", "a/0", "a/1", "a/2"].map(is_kept), [true, false, false, true]);
        assert_eq!(ledger.latest_pass("a").unwrap().0, limits::FEED_JOBS as u64);
    }
}
