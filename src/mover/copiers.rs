//! Shares the engine's jobs between the thread that polls the node, any spare cores, and threads
//! that wait for disks.

use std::{os::unix::net::UnixDatagram, sync::Arc};

use crossbeam::queue::SegQueue;
use topology::CpuList;

use super::Workers;
use crate::protocol::{Engine, Job};

/// Enough to keep a disk's queue from running dry, and to read one disk while another is written.
const DISK_THREADS: usize = 4;

pub(crate) struct Copiers {
    workers: Workers,
    threads: usize,
    disk_workers: Workers,
    /// Wakes the node's thread, which sleeps while a job waits for a disk.
    doorbell: Arc<UnixDatagram>,
    /// The jobs that `workers` have.
    out: usize,
    /// The jobs that have had their step.
    stepped: Arc<SegQueue<Job>>,
}

impl Copiers {
    /// With no `threads`, whoever polls the node does every job that does not block.
    pub fn new(threads: usize, cpus: Option<CpuList>, doorbell: Arc<UnixDatagram>) -> Self {
        let disk_workers = Workers::new("railcast-disk", DISK_THREADS, cpus.clone());
        let workers = Workers::new("railcast-copy", threads, cpus);
        Self { workers, threads, disk_workers, doorbell, out: 0, stepped: Arc::default() }
    }

    /// Ends the threads, and drops the jobs that have yet to begin.
    pub fn close(&mut self) {
        *self = Self::new(0, None, self.doorbell.clone());
    }

    /// Whether a job has ended, or a worker has one whose end nothing but a poll tells of.
    #[inline]
    pub fn are_busy(&self) -> bool {
        self.out > 0 || !self.stepped.is_empty()
    }

    /// Gives the engine the jobs that have had their step, and says whether there were any.
    pub fn collect(&mut self, engine: &mut Engine) -> bool {
        let mut has_any = false;
        while let Some(job) = self.stepped.pop() {
            self.out -= usize::from(!job.is_blocking);
            engine.handle_job(job);
            has_any = true;
        }
        has_any
    }

    /// Returns the engine's first job for the caller to step, and hands later ones to the workers.
    /// So a lone job crosses no thread.
    pub fn take(&mut self, engine: &mut Engine) -> Option<Job> {
        let first = self.next_short_job(engine)?;
        // A second job for each keeps it from sleeping between two polls.
        while self.out < 2 * self.threads
            && let Some(job) = self.next_short_job(engine)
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

    /// Starts the blocking jobs that come before it.
    fn next_short_job(&mut self, engine: &mut Engine) -> Option<Job> {
        loop {
            let job = engine.poll_job()?;
            if !job.is_blocking {
                return Some(job);
            }
            let (stepped, doorbell) = (self.stepped.clone(), self.doorbell.clone());
            self.disk_workers.submit(move || {
                job.step();
                stepped.push(job);
                // If the socket is full, it has been rung already.
                _ = doorbell.send(&[0]);
            });
            // A stuck disk must not keep the node from closing.
            self.disk_workers.detach();
        }
    }
}
