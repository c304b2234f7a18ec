//! Answers the calls that workers and trainers make on this worker's [replica](super::replica) of
//! the ledger.

use std::time::Duration;

use serde::Serialize;
use tokio::{
    sync::{Mutex, watch},
    time::sleep_until,
};

use super::{
    Feed, FeedError, Sharding,
    connection::Connection,
    job_state::{Change, Entry, JobStatus, Stage},
    ledger::{JobId, Ledger, LedgerUpdate, Opened, Opening, WorkerId},
    liveness::Liveness,
    message::{Answer, Call, FeedSpec, Request, WorkerList},
    replica::Replica,
    view::LedgerView,
};
use crate::{Node, Rank};

pub(super) struct LedgerServer {
    node: Node,
    spec: FeedSpec,
    liveness: Liveness,
    replica: Mutex<Replica>,
    /// Readable without the replica's lock. It is none once this replica is deposed, and is sent
    /// anew whenever the ledger changes.
    worker_list: watch::Sender<Option<WorkerList>>,
}

impl LedgerServer {
    /// Every worker has one, though only those with a replica are called.
    pub fn new(feed: &Feed, liveness: &Liveness, spec: FeedSpec) -> Self {
        let replica = Replica::new(feed, liveness, spec.clone());
        let worker_list = watch::Sender::new(worker_list_of(&replica));
        let node = feed.node.clone();
        let liveness = liveness.clone();
        Self { node, spec, liveness, replica: replica.into(), worker_list }
    }

    /// Answers one caller until it leaves.
    pub async fn serve(&self, mut caller: Connection, mut call: Call) {
        let mut private_job = None;
        loop {
            if let Call::Open(Opening { name: None, trainer, .. }) = &call {
                private_job = Some(trainer.id);
            }
            self.answer(&mut caller, call).await;
            let Ok(Request::Call(next)) = caller.recv().await else { break };
            call = next;
        }
        if let Some(job) = private_job {
            let forget = |ledger: &mut Ledger| {
                ledger.forget(job);
                Ok(())
            };
            self.lead(forget).await;
        }
    }

    async fn answer(&self, caller: &mut Connection, call: Call) {
        match call {
            Call::WorkerList { known } => answer_unless_gone(caller, self.worker_list(known)).await,
            Call::AwaitConsumers { job, wait } => {
                answer_unless_gone(caller, self.await_consumers(job, wait)).await;
            }
            Call::Enlist { rank, incarnation, spec } => {
                let answer = self.enlist(rank, incarnation, &spec).await;
                caller.send(&answer);
            }
            Call::Open(opening) => {
                let answer = self.open(&opening).await;
                caller.send(&answer);
            }
            Call::Record(job, entry) => {
                let answer = self.record(job, &entry).await;
                caller.send(&answer);
            }
            Call::UnreadSplits { job, seen } => {
                let unread = |view: LedgerView| {
                    Ok(view.unread_splits(view.ledger.job_state(job)?, &seen, &self.ranks()))
                };
                let answer = self.look(unread).await;
                caller.send(&answer);
            }
            Call::PassToJoin { name, index } => {
                let answer = self.look(|view| Ok(view.pass_to_join(&name, index))).await;
                caller.send(&answer);
            }
            Call::Copy { leader, spec, update } => {
                let answer = self.follow(leader, &spec, update).await;
                caller.send(&answer);
            }
        }
    }

    async fn worker_list(&self, known: usize) -> Answer<WorkerList> {
        let mut worker_list = self.worker_list.subscribe();
        let news = worker_list
            .wait_for(|worker_list| worker_list.as_ref().is_none_or(|r| r.workers.len() > known));
        news.await.ok()?.clone().map(Ok)
    }

    async fn enlist(&self, rank: Rank, incarnation: u64, spec: &FeedSpec) -> Answer<WorkerId> {
        if let Err(refusal) = self.spec.check_same(spec) {
            return Some(Err(refusal));
        }
        self.lead(|ledger| Ok(ledger.enlist(rank, incarnation))).await
    }

    async fn open(&self, opening: &Opening) -> Answer<Opened> {
        // An earlier `read` with this index may have been given up, and be about to say so.
        let is_index_decided = |view: LedgerView| {
            let job_state = opening.name.as_ref().and_then(|name| view.ledger.named(name));
            let holder =
                job_state.and_then(|job_state| job_state.consumers.get(&opening.trainer.index));
            Ok(holder.is_none_or(|holder| {
                holder.stage != Stage::Opening
                    || holder.trainer == opening.trainer
                    || view.is_lost(holder)
            }))
        };
        _ = self.wait_until(is_index_decided).await?;
        self.lead(|ledger| ledger.open(opening)).await
    }

    async fn record(&self, job: JobId, entry: &Entry) -> Answer<JobStatus> {
        let status = self.lead(|ledger| ledger.record(job, entry)).await?;
        if let Entry::Worker(_, Change::Take { .. }) = entry
            && let Err(refusal) = self.check_quorum(job).await?
        {
            return Some(Err(refusal));
        }
        Some(status)
    }

    /// Keeps the two sides of a network partition from both handing out a job's splits.
    async fn check_quorum(&self, job: JobId) -> Answer<()> {
        let Some(since) = self.replica.lock().await.suspected_partition else {
            return Some(Ok(()));
        };
        let is_at_risk = |view: LedgerView| {
            let job_state = view.ledger.job_state(job)?;
            Ok(job_state.job_options.sharding == Sharding::Dynamic && job_state.trainers.len() > 1)
        };
        if self.look(is_at_risk).await? != Ok(true) {
            return Some(Ok(()));
        }
        // The ranks beyond a partition are all found lost within two heartbeats.
        sleep_until(since + self.node.peer_timeout() / 4).await;
        self.look(|view| view.check_quorum(view.ledger.job_state(job)?)).await
    }

    /// Waits until every consumer has come. After `wait`, fails if one never will.
    async fn await_consumers(&self, job: JobId, wait: Duration) -> Answer<()> {
        let have_all_come = |view: &LedgerView| {
            let job_state = view.ledger.job_state(job)?;
            let come =
                job_state.consumers.values().filter(|consumer| consumer.stage != Stage::Opening);
            Ok(come.count() >= job_state.job_options.consumers.unwrap_or(0) as usize)
        };
        let early = self.wait_until(|view| have_all_come(&view));
        if let Ok(answer) = tokio::time::timeout(wait, early).await {
            return answer;
        }
        self.wait_until(|view| {
            view.check_consumers(view.ledger.job_state(job)?, &self.ranks())?;
            have_all_come(&view)
        })
        .await
    }

    fn ranks(&self) -> Vec<Rank> {
        self.node.ranks().unwrap_or_default()
    }

    async fn look<T>(&self, read: impl FnOnce(LedgerView) -> Result<T, FeedError>) -> Answer<T> {
        let replica = self.replica.lock().await;
        let view = LedgerView { ledger: &replica.ledger, liveness: &self.liveness };
        (!replica.is_deposed).then(|| read(view))
    }

    /// Looks again whenever the ledger changes, or a process is lost.
    async fn wait_until(
        &self,
        is_so: impl Fn(LedgerView) -> Result<bool, FeedError>,
    ) -> Answer<()> {
        let mut changes = self.worker_list.subscribe();
        let mut losses = self.liveness.changes();
        loop {
            match self.look(&is_so).await? {
                Ok(false) => {}
                other => return Some(other.map(drop)),
            }
            tokio::select! {
                _ = changes.changed() => {}
                _ = losses.changed() => {}
            }
        }
    }

    async fn lead<T>(&self, change: impl FnOnce(&mut Ledger) -> Result<T, FeedError>) -> Answer<T> {
        let mut replica = self.replica.lock().await;
        let answer = replica.lead(change).await;
        self.worker_list.send_replace(worker_list_of(&replica));
        answer
    }

    async fn follow(&self, leader: WorkerId, spec: &FeedSpec, update: LedgerUpdate) -> Answer<()> {
        // Before the lock, since two that each list themselves first both hold theirs.
        if let Err(refusal) = spec.check_same(&self.spec) {
            return Some(Err(refusal));
        }
        let mut replica = self.replica.lock().await;
        let answer = replica.follow(leader, update);
        self.worker_list.send_replace(worker_list_of(&replica));
        answer
    }
}

fn worker_list_of(Replica { ledger, is_deposed, .. }: &Replica) -> Option<WorkerList> {
    let spec = ledger.spec.clone();
    let workers = ledger.workers().to_vec();
    (!is_deposed).then_some(WorkerList { spec, workers, is_in_use: ledger.is_in_use() })
}

async fn answer_unless_gone<T: Serialize>(
    caller: &mut Connection,
    answer: impl Future<Output = T>,
) {
    tokio::select! {
        answer = answer => caller.send(&answer),
        // A caller says nothing while it waits, so it has left.
        _ = caller.recv::<()>() => {}
    }
}
