//! Shares the engine's jobs between the thread that polls the node and any spare cores.

use std::sync::Arc;

use crossbeam::queue::SegQueue;
use topology::CpuList;

use super::Workers;
use crate::protocol::{Engine, Job};

pub(crate) struct Copiers {
    workers: Workers,
    threads: usize,
    /// The jobs that workers have, and those of them that have had their step.
    out: usize,
    stepped: Arc<SegQueue<Job>>,
}

impl Copiers {
    /// With no `threads`, whoever polls the node does every job.
    pub fn new(threads: usize, cpus: Option<CpuList>) -> Self {
        let workers = Workers::new("railcast-copy", threads, cpus);
        Self { workers, threads, out: 0, stepped: Arc::default() }
    }

    /// Whether a worker has a job. Nothing but a poll tells of its end.
    #[inline]
    pub fn are_busy(&self) -> bool {
        self.out > 0
    }

    /// Gives the engine the jobs that have had their step, and says whether there were any.
    pub fn collect(&mut self, engine: &mut Engine) -> bool {
        let before = self.out;
        while let Some(job) = self.stepped.pop() {
            self.out -= 1;
            engine.handle_job(job);
        }
        self.out < before
    }

    /// Returns the engine's first job for the caller to step, and hands later ones to the workers.
    /// So a lone job crosses no thread.
    pub fn take(&mut self, engine: &mut Engine) -> Option<Job> {
        let first = engine.poll_job()?;
        // A second job for each keeps it from sleeping between two polls.
        while self.out < 2 * self.threads
            && let Some(job) = engine.poll_job()
        {
            let stepped = self.stepped.clone();
            self.out += 1;
            self.workers.submit(move || {
                job.step();
                stepped.push(job);
            });
        }
        Some(first)
    }
}
