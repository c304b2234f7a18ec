//! How connections to a worker are made.
//!
//! A worker's door is a step that follows from the feed's name and the worker's rank. A caller
//! sends the step of a new connection through it. Since the node remembers a step that has ended,
//! callers can tell a worker that has stopped from one that has yet to start.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use super::{
    Feed,
    connection::{CLOSED, Connection, key},
};
use crate::{Error, Loss, Rank, Result, Tensor};

/// Feeds keep to the steps that have this bit, far from those that programs count.
const RESERVED: u64 = 1 << 63;

/// A node's incarnation, and a feed's name.
type Address = (u64, Arc<str>);

/// A rank cannot send to itself, so its own callers find its doors here.
static OWN_DOORS: Mutex<BTreeMap<Address, mpsc::UnboundedSender<Connection>>> =
    Mutex::new(BTreeMap::new());

impl Feed {
    fn door(&self, worker: Rank) -> u64 {
        let hash = blake3::hash(format!("{worker} {}", self.name).as_bytes());
        RESERVED | u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash is longer"))
    }

    fn own_door(&self) -> Address {
        (self.node.incarnation(), self.name.clone())
    }

    pub(super) fn is_served_here(&self) -> bool {
        OWN_DOORS.lock().contains_key(&self.own_door())
    }

    /// If the worker is gone, the connection's first receive fails.
    pub(super) fn connect(&self, worker: Rank) -> Connection {
        static CONNECTIONS: AtomicU64 = AtomicU64::new(0);
        let node = &self.node;
        if worker == node.rank() {
            let [ours, theirs] = Connection::pair(worker);
            if let Some(door) = OWN_DOORS.lock().get(&self.own_door()) {
                _ = door.send(theirs);
            }
            return ours;
        }
        let count = CONNECTIONS.fetch_add(1, Ordering::Relaxed);
        let (step, door) = (RESERVED | node.incarnation().wrapping_add(count), self.door(worker));
        // It was gone before this process came. Asked first, as the rank may return at any time.
        let is_gone = node.incarnation_of(worker).is_none() && node.check().is_ok();
        drop(node.send(worker, key(door), &Tensor::scalar(step)));
        let mut connection = Connection::remote(node, worker, step, door);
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

pub(super) struct Door {
    feed: Feed,
    own_callers: mpsc::UnboundedReceiver<Connection>,
    knocks: FuturesUnordered<BoxFuture<'static, (Rank, Result<Tensor>)>>,
    /// The incarnations that we listen to, or did until they were lost.
    known: BTreeSet<u64>,
    admissions: watch::Receiver<()>,
}

impl Door {
    pub fn open(feed: &Feed) -> Result<Self> {
        // Checked before the lock is taken, which a forked child must not do.
        feed.node.check()?;
        let (mut doors, (door, own_callers)) = (OWN_DOORS.lock(), mpsc::unbounded_channel());
        if doors.contains_key(&feed.own_door()) {
            let name = &feed.name;
            return Err(Error::Invalid(format!(
                "this node has served feed {name:?} already: serve it under a new name"
            )));
        }
        doors.insert(feed.own_door(), door);
        let (mut admissions, (knocks, known)) = (feed.node.admissions(), Default::default());
        admissions.mark_changed();
        Ok(Self { feed: feed.clone(), own_callers, knocks, known, admissions })
    }

    /// Fails once the node is closed. Dropping the future loses nothing.
    pub async fn accept(&mut self) -> Result<Connection> {
        loop {
            tokio::select! {
                Some(connection) = self.own_callers.recv() => return Ok(connection),
                Ok(()) = self.admissions.changed() => self.listen_to_newcomers()?,
                Some((peer, knock)) = self.knocks.next() => match knock {
                    Ok(step) => {
                        self.listen(peer);
                        if let Ok(&[step]) = step.as_slice() {
                            return Ok(Connection::remote(&self.feed.node, peer, step, step));
                        }
                    }
                    Err(Error::PeerLost { .. }) => {}
                    Err(error) => return Err(error),
                },
            }
        }
    }

    fn listen_to_newcomers(&mut self) -> Result<()> {
        for process in self.feed.node.processes()? {
            if process.rank != self.feed.node.rank() && self.known.insert(process.incarnation) {
                self.listen(process.rank);
            }
        }
        Ok(())
    }

    fn listen(&self, peer: Rank) {
        let node = &self.feed.node;
        let knock = node.recv(peer, key(self.feed.door(node.rank())));
        self.knocks.push(knock.map(move |knock| (peer, knock)).boxed());
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        let node = &self.feed.node;
        node.abort_step(self.feed.door(node.rank()), CLOSED);
    }
}
