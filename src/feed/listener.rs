//! How connections to a worker are made.
//! A worker listens in a step that follows from the feed's name and the worker's rank. A caller
//! sends the step of a new connection there. Since the node remembers a step that has ended,
//! callers can tell a worker that has stopped from one that has yet to start.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use super::{
    Feed,
    connection::Connection,
    keys::{self, Channel},
    liveness::Liveness,
};
use crate::{Error, Loss, Rank, Result, Tensor, node::Process};

/// A node's incarnation, and a feed's name.
type Address = (u64, Arc<str>);

/// A rank cannot send to itself, so its own callers find its listeners here.
static OWN_LISTENERS: Mutex<BTreeMap<Address, mpsc::UnboundedSender<Connection>>> =
    Mutex::new(BTreeMap::new());

impl Feed {
    fn listen_step(&self, worker: Rank) -> u64 {
        keys::listen_step(&self.name, worker)
    }

    fn own_address(&self) -> Address {
        (self.node.incarnation(), self.name.clone())
    }

    pub(super) fn is_served_here(&self) -> bool {
        OWN_LISTENERS.lock().contains_key(&self.own_address())
    }

    /// If the worker is gone, the connection's first receive fails.
    fn connect(&self, worker: Rank) -> Connection {
        let node = &self.node;
        if worker == node.rank() {
            let [ours, theirs] = Connection::pair(worker);
            if let Some(listener) = OWN_LISTENERS.lock().get(&self.own_address()) {
                _ = listener.send(theirs);
            }
            return ours;
        }
        let step = keys::new_step(node);
        let listen_step = self.listen_step(worker);
        // It was gone before this process came. Asked first, as the rank may return at any time.
        let is_gone = node.incarnation_of(worker).is_none() && node.check().is_ok();
        drop(node.send(worker, keys::key(Channel::Main, listen_step), &Tensor::scalar(step)));
        let mut connection = Connection::remote(node, worker, step, listen_step);
        if is_gone {
            connection.lose(Loss::Left);
        }
        connection
    }

    /// As [`connect`](Self::connect), but not to the rank's next process, which may never serve.
    pub(super) fn connect_to(&self, worker: Rank, incarnation: Option<u64>) -> Connection {
        // First, since from then on the connection notices a replacement by itself.
        let mut connection = self.connect(worker);
        if self.node.incarnation_of(worker) != incarnation {
            connection.lose(Loss::Replaced);
        }
        connection
    }
}

pub(super) struct Listener {
    feed: Feed,
    own_callers: mpsc::UnboundedReceiver<Connection>,
    requests: FuturesUnordered<BoxFuture<'static, ConnectRequest>>,
    /// The incarnation of each rank that we listen to, or did until it was lost.
    known: BTreeMap<Rank, u64>,
    liveness: Liveness,
    admissions: watch::Receiver<()>,
}

struct ConnectRequest {
    peer: Rank,
    incarnation: u64,
    /// The step of a new connection.
    step: Result<Tensor>,
}

impl Listener {
    /// Tells `liveness` of each peer that is lost.
    pub fn open(feed: &Feed, liveness: Liveness) -> Result<Self> {
        // Checked before the lock is taken, which a forked child must not do.
        feed.node.check()?;
        let mut listeners = OWN_LISTENERS.lock();
        let (listener, own_callers) = mpsc::unbounded_channel();
        if listeners.contains_key(&feed.own_address()) {
            let name = &feed.name;
            return Err(Error::Invalid(format!(
                "this node has served feed {name:?} already: serve it under a new name"
            )));
        }
        listeners.insert(feed.own_address(), listener);
        let mut admissions = feed.node.admissions();
        admissions.mark_changed();
        Ok(Self {
            feed: feed.clone(),
            own_callers,
            requests: FuturesUnordered::new(),
            known: BTreeMap::new(),
            liveness,
            admissions,
        })
    }

    /// Fails once the node is closed. Dropping the future loses nothing.
    pub async fn accept(&mut self) -> Result<Connection> {
        loop {
            tokio::select! {
                Some(connection) = self.own_callers.recv() => return Ok(connection),
                Ok(()) = self.admissions.changed() => self.listen_to_newcomers()?,
                Some(ConnectRequest { peer, incarnation, step }) = self.requests.next() => match step {
                    Ok(step) => {
                        self.listen(peer, self.feed.node.incarnation_of(peer).unwrap_or(incarnation));
                        if let Ok(&[step]) = step.as_slice() {
                            return Ok(Connection::remote(&self.feed.node, peer, step, step));
                        }
                    }
                    Err(Error::PeerLost { cause, .. }) => self.liveness.record(peer, incarnation, cause),
                    Err(error) => return Err(error),
                },
            }
        }
    }

    fn listen_to_newcomers(&mut self) -> Result<()> {
        for Process { rank, incarnation, .. } in self.feed.node.processes()? {
            let is_new = self.known.insert(rank, incarnation) != Some(incarnation);
            if is_new && rank != self.feed.node.rank() {
                self.listen(rank, incarnation);
            }
        }
        Ok(())
    }

    fn listen(&self, peer: Rank, incarnation: u64) {
        let node = &self.feed.node;
        let request = node.recv(peer, keys::key(Channel::Main, self.feed.listen_step(node.rank())));
        self.requests
            .push(request.map(move |step| ConnectRequest { peer, incarnation, step }).boxed());
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let node = &self.feed.node;
        keys::end_step(node, self.feed.listen_step(node.rank()));
    }
}
