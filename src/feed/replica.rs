//! Keeps the ledger alive when workers die.
//!
//! The first listed workers each keep a *replica* of the ledger. Callers go to the first that they
//! can reach, which thereby *leads*: it copies each change to the replicas behind it before it
//! answers. A replica that has led takes no more copies from earlier ones, so two never both
//! answer. A new process of a replica's rank is sent the whole ledger as it enlists, and is then
//! last in line.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::{
    Feed, FeedError,
    connection::Connection,
    error::is_departure,
    ledger::{Ledger, LedgerUpdate, WorkerId, WorkerProcess, leader_order},
    liveness::Liveness,
    message::{Answer, Call, FeedSpec, Request},
};
use crate::{Error, Loss};

pub(super) struct Replica {
    feed: Feed,
    liveness: Liveness,
    pub ledger: Ledger,
    /// The latest replica that is known to have led.
    leader: WorkerId,
    /// Whether the others go on without this one.
    pub is_deposed: bool,
    followers: BTreeMap<WorkerId, Follower>,
    /// When a replica was last lost in a way that a network partition could explain.
    pub suspected_partition: Option<Instant>,
}

struct Follower {
    incarnation: Option<u64>,
    connection: Connection,
    has_snapshot: bool,
}

impl Replica {
    pub fn new(feed: &Feed, liveness: &Liveness, spec: FeedSpec) -> Self {
        Self {
            feed: feed.clone(),
            liveness: liveness.clone(),
            ledger: Ledger::new(spec),
            leader: 0,
            is_deposed: false,
            followers: BTreeMap::new(),
            suspected_partition: None,
        }
    }

    /// Makes a change and has it copied. The future must not be dropped.
    pub async fn lead<T>(
        &mut self,
        change: impl FnOnce(&mut Ledger) -> Result<T, FeedError>,
    ) -> Answer<T> {
        let worker_id = self.ledger.id_of(self.feed.node.rank(), self.feed.node.incarnation())?;
        if self.is_deposed || self.leader > worker_id {
            return None;
        } else if self.leader < worker_id {
            self.take_over(worker_id).await;
        }
        let result = change(&mut self.ledger);
        let update = self.ledger.commit();
        let copy = self.copy_of(update);
        // In order, so that no replica knows more than one that would lead before it.
        for (worker_id, process) in
            self.replicas().into_iter().filter(|&(other, _)| other > worker_id)
        {
            match self.send_copy(worker_id, process, &copy).await {
                Some(Ok(())) => {}
                Some(Err(refusal)) => return Some(Err(refusal)),
                None => {
                    self.is_deposed = true;
                    return None;
                }
            }
        }
        Some(result)
    }

    pub fn follow(&mut self, leader: WorkerId, update: LedgerUpdate) -> Answer<()> {
        if self.is_deposed || leader < self.leader || !self.ledger.copy(update) {
            return None;
        }
        self.leader = leader;
        Some(Ok(()))
    }

    fn replicas(&self) -> Vec<(WorkerId, WorkerProcess)> {
        leader_order(&self.ledger.spec.listed, self.ledger.workers()).collect()
    }

    fn copy_of(&self, update: LedgerUpdate) -> Request {
        Request::Call(Call::Copy { leader: self.leader, spec: self.ledger.spec.clone(), update })
    }

    /// A caller has lost the earlier replicas. Those on other hosts may only be cut off.
    async fn take_over(&mut self, worker_id: WorkerId) {
        for (_, (rank, incarnation)) in self.replicas().into_iter().filter(|&(s, _)| s < worker_id)
        {
            if incarnation.is_some() && !self.feed.node.shares_host_with(rank) {
                let mut ledger_server = self.feed.connect_to(rank, incarnation);
                ledger_server.send(&Request::Ping);
                if let Err(error) = ledger_server.recv::<()>().await {
                    self.note_loss(&error);
                }
            }
        }
        self.leader = worker_id;
    }

    /// Succeeds too if that replica is gone.
    async fn send_copy(
        &mut self,
        worker_id: WorkerId,
        process: WorkerProcess,
        copy: &Request,
    ) -> Answer<()> {
        let (rank, enlisted) = process;
        let current = self.feed.node.incarnation_of(rank);
        if enlisted.is_some() && enlisted != current {
            self.followers.remove(&worker_id);
            return Some(Ok(()));
        }
        let known = self.followers.remove(&worker_id);
        let known = known.filter(|known| enlisted.is_none() || known.incarnation == enlisted);
        let mut follower = known.unwrap_or_else(|| {
            let connection = self.feed.connect_to(rank, current);
            Follower { incarnation: current, connection, has_snapshot: false }
        });
        let answer = self.update(&mut follower, copy).await;
        self.followers.insert(worker_id, follower);
        answer
    }

    async fn update(&mut self, follower: &mut Follower, copy: &Request) -> Answer<()> {
        if follower.connection.has_failed() {
            return Some(Ok(()));
        } else if follower.has_snapshot {
            follower.connection.send(copy);
        } else {
            follower.connection.send(&self.copy_of(self.ledger.snapshot()));
            follower.has_snapshot = true;
        }
        match follower.connection.recv().await {
            Ok(answer) => answer,
            // It took us for lost, perhaps while this process was frozen, and leads in our place.
            Err(Error::PeerLost { cause: Loss::GaveUp, .. }) => None,
            Err(error) if is_departure(&error) => {
                self.note_loss(&error);
                Some(Ok(()))
            }
            // Our own node is closing.
            Err(_) => None,
        }
    }

    fn note_loss(&mut self, error: &Error) {
        if let Error::PeerLost { peer, cause, .. } = error
            && self.liveness.may_be_partition(*peer, cause)
        {
            self.suspected_partition = Some(Instant::now());
        }
    }
}
