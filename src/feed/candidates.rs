//! The workers that a trainer knows of, and does not read from yet.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use super::{
    Feed,
    connection::Connection,
    ledger::{WorkerId, WorkerProcess},
    ledger_client::worker_list_of,
};
use crate::{
    Rank, Result,
    node::{Distance, Process},
};

pub(super) struct Candidates {
    feed: Feed,
    known: Vec<Candidate>,
    /// Latecomers that are in the ledger, but rank 0 has yet to tell this node of.
    unheard: Vec<(WorkerId, WorkerProcess)>,
    /// How much of the worker list has been seen.
    pub worker_count: usize,
}

struct Candidate {
    worker_id: WorkerId,
    rank: Rank,
    incarnation: Option<u64>,
    /// Whether this node knows it as the process that has its rank.
    is_current: bool,
    distance: Distance,
}

impl Candidates {
    /// With `is_fixed`, only the latest process of each listed rank, in the list's order.
    pub fn new(feed: &Feed, worker_list: &[WorkerProcess], is_fixed: bool) -> Result<Self> {
        let mut this = Self { feed: feed.clone(), known: vec![], unheard: vec![], worker_count: 0 };
        if !is_fixed {
            this.extend(worker_list)?;
            return Ok(this);
        }
        let processes = feed.node.processes()?;
        let latest = BTreeMap::from_iter(worker_list.iter().map(|&(rank, _)| rank).zip(0..));
        let ids = feed.listed.iter().filter_map(|rank| latest.get(rank));
        this.known.extend(
            ids.map(|&worker_id| Candidate::find(&processes, worker_id, worker_list[worker_id])),
        );
        Ok(this)
    }

    /// Takes in the workers that are new in `worker_list`, and the processes that are new to this
    /// node.
    pub fn extend(&mut self, worker_list: &[WorkerProcess]) -> Result<()> {
        self.unheard.extend(worker_list.iter().copied().enumerate().skip(self.worker_count));
        self.worker_count = self.worker_count.max(worker_list.len());
        let processes = self.feed.node.processes()?;
        self.unheard.retain(|&(worker_id, process)| {
            let found = Candidate::find(&processes, worker_id, process);
            // A listed worker that is gone counts too, so that its loss is reported.
            let counts = found.is_current || worker_id < self.feed.listed.len();
            if counts {
                self.known.push(found);
            }
            !counts
        });
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.known.is_empty() && self.unheard.is_empty()
    }

    pub fn nearest(&self) -> Distance {
        self.known.iter().map(|candidate| candidate.distance).min().unwrap_or(Distance::Network)
    }

    /// Waits until each serves the feed, or is gone.
    pub async fn await_service(&self) {
        join_all(self.known.iter().map(|candidate| worker_list_of(candidate.connect(&self.feed))))
            .await;
    }

    /// Takes out those within `reach`.
    pub fn connect(&mut self, reach: Distance) -> impl Iterator<Item = (WorkerId, Connection)> {
        let within = self.known.extract_if(.., move |candidate| candidate.distance <= reach);
        within.map(|candidate| (candidate.worker_id, candidate.connect(&self.feed)))
    }
}

impl Candidate {
    fn find(processes: &[Process], worker_id: WorkerId, process: WorkerProcess) -> Self {
        let (rank, enlisted) = process;
        let index = processes.binary_search_by_key(&rank, |process| process.rank);
        let process = index.ok().map(|index| &processes[index]);
        let incarnation = enlisted.or(process.map(|process| process.incarnation));
        let is_current = process.is_some_and(|process| Some(process.incarnation) == incarnation);
        let distance = process.map_or(Distance::Network, |process| process.distance);
        Self { worker_id, rank, incarnation, is_current, distance }
    }

    fn connect(&self, feed: &Feed) -> Connection {
        feed.connect_to(self.rank, self.incarnation)
    }
}
