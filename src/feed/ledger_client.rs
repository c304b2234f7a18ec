//! Calls the ledger, at whichever of its [servers](super::ledger_server) leads.

use std::collections::{BTreeMap, VecDeque};

use futures_util::{StreamExt, stream::FuturesUnordered};
use serde::de::DeserializeOwned;

use super::{
    Feed, FeedError, background,
    connection::Connection,
    error::is_departure,
    ledger::{WorkerId, WorkerProcess, leader_order, replicas},
    message::{Answer, Call, Request, WorkerList},
};
use crate::{Error, Loss, Rank, Result};

pub(super) struct LedgerClient {
    feed: Feed,
    /// The replicas that are known and not yet lost, in the order in which they lead.
    replicas: VecDeque<(WorkerId, WorkerProcess)>,
    /// To the first of those.
    connection: Option<Connection>,
    /// The process of each replica's rank that has been heard of.
    known: BTreeMap<Rank, Option<u64>>,
    /// The last replica to be lost, and how.
    departure: Option<(WorkerId, Error)>,
}

impl LedgerClient {
    pub fn new(feed: &Feed) -> Self {
        Self {
            feed: feed.clone(),
            replicas: VecDeque::new(),
            connection: None,
            known: BTreeMap::new(),
            departure: None,
        }
    }

    /// Another client, which need not look for the replicas again.
    pub fn fork(&self) -> Self {
        Self {
            feed: self.feed.clone(),
            replicas: self.replicas.clone(),
            connection: None,
            known: self.known.clone(),
            departure: self.departure.clone(),
        }
    }

    /// A client whose call has been dropped must not be used again.
    pub async fn call<T: DeserializeOwned>(&mut self, call: Call) -> Result<T> {
        let request = Request::Call(call);
        loop {
            if self.replicas.is_empty() {
                self.find_replicas().await?;
            }
            let (worker_id, (rank, incarnation)) = self.replicas[0];
            let connection =
                self.connection.get_or_insert_with(|| self.feed.connect_to(rank, incarnation));
            connection.send(&request);
            let departure = match connection.recv::<Answer<T>>().await {
                Ok(Some(answer)) => return Ok(answer?),
                Ok(None) => FeedError::WorkerStopped { worker: rank }.into(),
                // That replica lives and goes on without us, so no other may take over for us.
                Err(error @ Error::PeerLost { cause: Loss::GaveUp, .. }) => return Err(error),
                Err(error) if is_departure(&error) => error,
                Err(error) => return Err(error),
            };
            self.replicas.pop_front();
            self.connection = None;
            self.departure = Some((worker_id, departure));
        }
    }

    /// Asks the processes of the replicas' ranks that are new to this client who has the ledger.
    async fn find_replicas(&mut self) -> Result<()> {
        let node = &self.feed.node;
        let listed = &self.feed.listed;
        let mut strangers = Vec::new();
        for &rank in replicas(listed) {
            let incarnation = node.incarnation_of(rank);
            if self.known.insert(rank, incarnation) != Some(incarnation) {
                strangers.push(self.feed.connect_to(rank, incarnation));
            }
        }
        let worker_list = match &self.departure {
            None => first_worker_list(listed, strangers).await,
            Some((_, departure)) if strangers.is_empty() => return Err(departure.clone()),
            // A process that was given the ledger is serving, so it answers promptly.
            Some(_) => tokio::select! {
                worker_list = first_worker_list(listed, strangers) => worker_list,
                () = background::sleep(node.peer_timeout()) => None,
            },
        };
        self.replicas = match (worker_list, &self.departure) {
            (Some(worker_list), _) => {
                leader_order(&worker_list.spec.listed, &worker_list.workers).collect()
            }
            // Nobody has a ledger, so the first that is there starts one.
            (None, None) => replicas(listed).iter().map(|&rank| (rank, None)).enumerate().collect(),
            (None, Some(_)) => VecDeque::new(),
        };
        for (_, (rank, incarnation)) in &mut self.replicas {
            *incarnation = incarnation.or(self.known.get(rank).copied().flatten());
        }
        // A process that the worker list lacks may yet be given the ledger.
        let is_listed =
            |process| self.replicas.iter().any(|&(_, ledger_server)| ledger_server == process);
        if self.departure.is_none() {
            self.known.retain(|&rank, &mut incarnation| is_listed((rank, incarnation)));
        }
        if let Some((lost, departure)) = &self.departure {
            self.replicas.retain(|(worker_id, _)| worker_id > lost);
            if self.replicas.is_empty() {
                return Err(departure.clone());
            }
        }
        Ok(())
    }
}

/// The worker list of the first of `workers` that has a ledger, or that lists other workers than we
/// do.
async fn first_worker_list(listed: &[Rank], workers: Vec<Connection>) -> Option<WorkerList> {
    let mut worker_lists = FuturesUnordered::from_iter(workers.into_iter().map(worker_list_of));
    while let Some(worker_list) = worker_lists.next().await {
        let Some(worker_list) = worker_list else { continue };
        let has_replicas =
            leader_order(&worker_list.spec.listed, &worker_list.workers).next().is_some();
        if has_replicas && (worker_list.is_in_use || worker_list.spec.listed != listed) {
            return Some(worker_list);
        }
    }
    None
}

/// Waits until that worker serves the feed, or is gone.
pub(super) async fn worker_list_of(mut worker: Connection) -> Option<WorkerList> {
    worker.send(&Request::Call(Call::WorkerList { known: 0 }));
    match worker.recv::<Answer<WorkerList>>().await {
        Ok(Some(Ok(worker_list))) => Some(worker_list),
        _ => None,
    }
}
