//! The jobs that a worker has in memory.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use tokio::sync::mpsc;

use super::{
    job::{Job, Place},
    job_state::Change,
    ledger::JobId,
    message::Subscription,
    producer::{Producer, WorkerContext},
    recorder::{Command, Recorder},
};
use crate::Result;

/// How many named jobs without a trainer keep their threads and batches, in case one comes. That
/// covers a trainer that restarts, or lags by a few epochs, beside a job for validation.
const IDLE_JOBS: usize = 4;

pub(super) struct Jobs {
    context: Arc<WorkerContext>,
    commands: mpsc::UnboundedSender<Command>,
    jobs: BTreeMap<JobId, Arc<Job>>,
    /// Those without a trainer, the longest so first.
    idle: VecDeque<JobId>,
}

impl Jobs {
    pub fn new(context: &Arc<WorkerContext>, commands: &mpsc::UnboundedSender<Command>) -> Self {
        let context = context.clone();
        let commands = commands.clone();
        Self { context, commands, jobs: BTreeMap::new(), idle: VecDeque::new() }
    }

    /// A job that was freed goes on from where the ledger says that it was.
    pub fn join(&mut self, subscription: &Subscription) -> Result<(Arc<Job>, Place)> {
        subscription.check()?;
        let Subscription { job: id, job_options, worker_id, consumer, .. } = *subscription;
        let job = self.jobs.entry(id).or_insert_with(|| {
            let recorder = Recorder { job: id, worker_id, commands: self.commands.clone() };
            let job = Arc::new(Job::new(job_options, recorder));
            Producer::start(&self.context, &job);
            job
        });
        job_options.check_same(&job.job_options)?;
        if let Some(index) = self.idle.iter().position(|&idle| idle == id) {
            self.idle.remove(index);
            job.recorder.tell(Change::Idle(false));
        }
        Ok((job.clone(), job.join(consumer)))
    }

    pub fn leave(&mut self, job: &Job, place: &Place, is_named: bool) {
        if !job.leave(place) {
            return;
        }
        job.recorder.tell(Change::Idle(true));
        if !is_named {
            self.free(job.recorder.job);
            return;
        }
        self.idle.push_back(job.recorder.job);
        for id in self.idle.clone() {
            if self.jobs[&id].is_spent() {
                self.free(id);
            }
        }
        if self.idle.len() > IDLE_JOBS {
            self.free(self.idle[0]);
        }
    }

    fn free(&mut self, id: JobId) {
        self.idle.retain(|&idle| idle != id);
        if let Some(job) = self.jobs.remove(&id) {
            job.free();
        }
    }
}

impl Drop for Jobs {
    fn drop(&mut self) {
        for job in self.jobs.values() {
            job.free();
        }
    }
}
