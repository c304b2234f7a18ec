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
    book::{Change, Entry, Stage, Statement},
    census::Census,
    connection::Connection,
    ledger::{Excerpt, JobId, Ledger, Opened, Opening, Seat},
    liveness::Liveness,
    message::{Answer, Call, Request, Roll, Shape},
    replica::Replica,
};
use crate::{Node, Rank};

pub(super) struct Keeper {
    node: Node,
    shape: Shape,
    liveness: Liveness,
    replica: Mutex<Replica>,
    /// Can be had while the replica is locked. It is none once this keeper is deposed, and is sent
    /// anew whenever the ledger changes.
    roll: watch::Sender<Option<Roll>>,
}

impl Keeper {
    /// Every worker has one, though only the keepers' are called.
    pub fn new(feed: &Feed, liveness: &Liveness, shape: Shape) -> Self {
        let replica = Replica::new(feed, liveness, shape.clone());
        let roll = watch::Sender::new(roll_of(&replica));
        let (node, liveness) = (feed.node.clone(), liveness.clone());
        Self { node, shape, liveness, replica: replica.into(), roll }
    }

    /// Answers one caller until it leaves.
    pub async fn attend(&self, mut caller: Connection, mut call: Call) {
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
            Call::Roll { known } => answer_unless_gone(caller, self.roll(known)).await,
            Call::AwaitConsumers { job, patience } => {
                answer_unless_gone(caller, self.await_consumers(job, patience)).await;
            }
            Call::Enlist { rank, incarnation, shape } => {
                let answer = self.enlist(rank, incarnation, &shape).await;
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
                let unread = |census: Census| {
                    Ok(census.unread_splits(census.ledger.book(job)?, &seen, &self.ranks()))
                };
                let answer = self.look(unread).await;
                caller.send(&answer);
            }
            Call::PassToJoin { name, index } => {
                let answer = self.look(|census| Ok(census.pass_to_join(&name, index))).await;
                caller.send(&answer);
            }
            Call::Copy { leader, shape, excerpt } => {
                let answer = self.follow(leader, &shape, excerpt).await;
                caller.send(&answer);
            }
        }
    }

    async fn roll(&self, known: usize) -> Answer<Roll> {
        let mut roll = self.roll.subscribe();
        let news = roll.wait_for(|roll| roll.as_ref().is_none_or(|r| r.workers.len() > known));
        news.await.ok()?.clone().map(Ok)
    }

    async fn enlist(&self, rank: Rank, incarnation: u64, shape: &Shape) -> Answer<Seat> {
        if let Err(refusal) = self.shape.check_same(shape) {
            return Some(Err(refusal));
        }
        self.lead(|ledger| Ok(ledger.enlist(rank, incarnation))).await
    }

    async fn open(&self, opening: &Opening) -> Answer<Opened> {
        // An earlier `read` with this index may have been given up, and be about to say so.
        let is_settled = |census: Census| {
            let book = opening.name.as_ref().and_then(|name| census.ledger.named(name));
            let holder = book.and_then(|book| book.consumers.get(&opening.trainer.index));
            Ok(holder.is_none_or(|holder| {
                holder.stage != Stage::Opening
                    || holder.trainer == opening.trainer
                    || census.is_lost(holder)
            }))
        };
        _ = self.wait_until(is_settled).await?;
        self.lead(|ledger| ledger.open(opening)).await
    }

    async fn record(&self, job: JobId, entry: &Entry) -> Answer<Statement> {
        let statement = self.lead(|ledger| ledger.record(job, entry)).await?;
        if let Entry::Worker(_, Change::Take { .. }) = entry
            && let Err(refusal) = self.check_quorum(job).await?
        {
            return Some(Err(refusal));
        }
        Some(statement)
    }

    /// Keeps the two sides of a network partition from both handing out a job's splits.
    async fn check_quorum(&self, job: JobId) -> Answer<()> {
        let Some(since) = self.replica.lock().await.suspected_partition else {
            return Some(Ok(()));
        };
        let is_at_risk = |census: Census| {
            let book = census.ledger.book(job)?;
            Ok(book.terms.sharding == Sharding::Dynamic && book.trainers.len() > 1)
        };
        if self.look(is_at_risk).await? != Ok(true) {
            return Some(Ok(()));
        }
        // The ranks beyond a partition are all found lost within two heartbeats.
        sleep_until(since + self.node.peer_timeout() / 4).await;
        self.look(|census| census.check_quorum(census.ledger.book(job)?)).await
    }

    /// Waits until every consumer has come. After `patience`, fails if one never will.
    async fn await_consumers(&self, job: JobId, patience: Duration) -> Answer<()> {
        let have_all_come = |census: &Census| {
            let book = census.ledger.book(job)?;
            let come = book.consumers.values().filter(|consumer| consumer.stage != Stage::Opening);
            Ok(come.count() >= book.terms.consumers.unwrap_or(0) as usize)
        };
        let early = self.wait_until(|census| have_all_come(&census));
        if let Ok(answer) = tokio::time::timeout(patience, early).await {
            return answer;
        }
        self.wait_until(|census| {
            census.check_consumers(census.ledger.book(job)?, &self.ranks())?;
            have_all_come(&census)
        })
        .await
    }

    fn ranks(&self) -> Vec<Rank> {
        self.node.ranks().unwrap_or_default()
    }

    async fn look<T>(&self, read: impl FnOnce(Census) -> Result<T, FeedError>) -> Answer<T> {
        let replica = self.replica.lock().await;
        let census = Census { ledger: &replica.ledger, liveness: &self.liveness };
        (!replica.is_deposed).then(|| read(census))
    }

    /// Looks again whenever the ledger changes, or a process is lost.
    async fn wait_until(&self, is_so: impl Fn(Census) -> Result<bool, FeedError>) -> Answer<()> {
        let (mut changes, mut losses) = (self.roll.subscribe(), self.liveness.changes());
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
        self.roll.send_replace(roll_of(&replica));
        answer
    }

    async fn follow(&self, leader: Seat, shape: &Shape, excerpt: Excerpt) -> Answer<()> {
        // Before the lock, since two that each list themselves first both hold theirs.
        if let Err(refusal) = shape.check_same(&self.shape) {
            return Some(Err(refusal));
        }
        let mut replica = self.replica.lock().await;
        let answer = replica.follow(leader, excerpt);
        self.roll.send_replace(roll_of(&replica));
        answer
    }
}

fn roll_of(Replica { ledger, is_deposed, .. }: &Replica) -> Option<Roll> {
    let (shape, workers) = (ledger.shape.clone(), ledger.workers().to_vec());
    (!is_deposed).then_some(Roll { shape, workers, is_in_use: ledger.is_in_use() })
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
