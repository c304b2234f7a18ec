//! One job's part of the [ledger](super::ledger): who holds which of its splits, and who reads it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{FeedError, ledger::WorkerId, message::FeedSpec, options::JobOptions};
use crate::Rank;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct JobState {
    pub name: Option<String>,
    pub job_options: JobOptions,
    /// The ledger's version when this last changed.
    pub changed: u64,
    /// How many workers there were when it began. A job with fixed workers keeps to those.
    pub worker_count: usize,
    /// The ranks that have read it.
    pub trainers: BTreeSet<Rank>,
    /// For coordinated reads, by index.
    pub consumers: BTreeMap<u32, Consumer>,
    pub worker_progress: BTreeMap<WorkerId, WorkerProgress>,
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
pub(super) struct WorkerProgress {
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
    Worker(WorkerId, Change),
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

/// The state of a job, and of the progress record that an entry was about.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct JobStatus {
    pub progress: WorkerProgress,
    pub handed_out: u64,
    pub lost: BTreeSet<usize>,
    /// In answer to a [`Change::Start`], the consumers that every worker has heard of.
    pub known_consumers: Vec<u32>,
}

impl JobState {
    pub fn new(name: Option<String>, job_options: JobOptions, worker_count: usize) -> Self {
        Self {
            name,
            job_options,
            changed: 0,
            worker_count,
            trainers: BTreeSet::new(),
            consumers: BTreeMap::new(),
            worker_progress: BTreeMap::new(),
            handed_out: 0,
            lost: BTreeSet::new(),
        }
    }

    pub fn admit(&mut self, job_options: &JobOptions, trainer: Trainer) -> Result<(), FeedError> {
        job_options.check_same(&self.job_options)?;
        if job_options.consumers.is_some() {
            let consumer = Consumer { trainer, stage: Stage::Opening };
            if self.consumers.entry(trainer.index).or_insert(consumer).trainer != trainer {
                return Err(FeedError::ConsumerTaken { index: trainer.index });
            }
        }
        self.trainers.insert(trainer.rank);
        Ok(())
    }

    pub fn record(&mut self, spec: &FeedSpec, entry: &Entry) -> JobStatus {
        let progress = match *entry {
            Entry::Worker(worker_id, change) => self.change_progress(spec, worker_id, change),
            Entry::Consumer(trainer, stage) => {
                self.change_consumer(trainer, stage);
                WorkerProgress::default()
            }
        };
        let mut known_consumers = Vec::new();
        if let Entry::Worker(_, Change::Start) = entry {
            let known = self.consumers.values().filter(|known| known.stage != Stage::Opening);
            known_consumers.extend(known.map(|known| known.trainer.index));
        }
        JobStatus {
            progress,
            handed_out: self.handed_out,
            lost: self.lost.clone(),
            known_consumers,
        }
    }

    fn change_progress(
        &mut self,
        spec: &FeedSpec,
        worker_id: WorkerId,
        change: Change,
    ) -> WorkerProgress {
        let progress = self.worker_progress.entry(worker_id).or_default();
        match change {
            Change::Start => {
                self.lost.extend(spec.splits_of(&self.job_options, &progress.held));
                progress.held.clear();
                progress.is_idle = false;
            }
            Change::Take { last, own } => {
                if last == progress.last && progress.closed_after.is_none() {
                    let ticket = own.unwrap_or(self.handed_out);
                    if own.is_none() {
                        self.handed_out = self.handed_out.saturating_add(1);
                    }
                    progress.last = Some(ticket);
                    progress.held.insert(ticket);
                }
            }
            Change::Finish { ticket, is_whole } => {
                if progress.held.remove(&ticket) && !is_whole {
                    self.lost.insert(spec.split(ticket));
                }
            }
            Change::Idle(is_idle) => progress.is_idle = is_idle,
            Change::Close { batches } => {
                progress.closed_after = Some(progress.closed_after.unwrap_or(batches).min(batches));
            }
        }
        progress.clone()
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
        self.worker_progress
            .values()
            .all(|progress| progress.is_idle || progress.closed_after.is_some())
    }
}
