//! An ordered stream of messages between two ranks, or within one process.
//!
//! Between ranks, a connection is a key in a step of its own. Ending the step closes it: whatever
//! waits at either end fails, and what was on its way is freed.

use std::{collections::VecDeque, sync::LazyLock};

use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::mpsc;

use super::FeedError;
use crate::{Error, Key, Loss, Node, Operation, Rank, Result, Tensor, TensorSet, limits};

/// Why a step of a feed was ended. With one reason for all, consecutive ones are remembered as one.
pub(super) const CLOSED: &str = "a feed's connection was closed";

/// By its name, a message that a lost peer never got is no failure of [`Node::close`].
pub(super) fn key(step: u64) -> Key {
    Key::from("railcast.feed").in_step(step)
}

/// A message comes before its tensors, with their names.
fn header(message: &impl Serialize, names: &[String]) -> Tensor {
    postcard::to_stdvec(&(message, names)).expect("a vector can grow").into()
}

/// Sends in progress. While they are kept, losing their peer is no failure of [`Node::close`].
pub(super) type Receipt = Vec<Operation<Result<()>>>;

pub(super) struct Connection {
    peer: Rank,
    pipe: Pipe,
    /// How many messages arrive while nobody waits for them.
    pub prefetch: usize,
    /// The first failure is final.
    failure: Option<Error>,
}

enum Pipe {
    Local(mpsc::UnboundedSender<Tensor>, mpsc::UnboundedReceiver<Tensor>),
    Remote(Box<Remote>),
}

struct Remote {
    node: Node,
    step: u64,
    /// Each is a request with an id of its own, which keeps its place until it is collected.
    receives: VecDeque<Operation<Result<Tensor>>>,
    /// Nothing is sent for this. It fails when the peer is lost, even if a new process has its
    /// rank before the next receive starts, and when the step that it watches ends.
    alarm: Operation<Result<Tensor>>,
    tensors_per_message: usize,
}

impl Connection {
    /// Both ends of a connection within the process of `rank`.
    pub fn pair(rank: Rank) -> [Self; 2] {
        let ((to_b, from_a), (to_a, from_b)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        [Pipe::Local(to_b, from_b), Pipe::Local(to_a, from_a)].map(|pipe| Self::over(rank, pipe))
    }

    /// A connection in `step`, which also fails if the step `watched` ends.
    pub fn remote(node: &Node, peer: Rank, step: u64, watched: u64) -> Self {
        let alarm = node.recv(peer, Key::from("railcast.alarm").in_step(watched));
        let (node, receives) = (node.clone(), VecDeque::new());
        let remote = Remote { node, step, receives, alarm, tensors_per_message: 1 };
        Self::over(peer, Pipe::Remote(remote.into()))
    }

    fn over(peer: Rank, pipe: Pipe) -> Self {
        Self { peer, pipe, prefetch: 1, failure: None }
    }

    pub fn peer(&self) -> Rank {
        self.peer
    }

    /// Makes every receive fail, as if the peer had been lost.
    pub fn lose(&mut self, cause: Loss) {
        self.failure.get_or_insert(Error::PeerLost { peer: self.peer, cause });
    }

    /// Never waits, so callers bound what they send. A failure shows in the next receive.
    pub fn send(&self, message: &impl Serialize) {
        self.send_with(message, TensorSet::new());
    }

    pub fn send_with(&self, message: &impl Serialize, tensors: TensorSet) -> Receipt {
        let (names, tensors): (Vec<_>, Vec<_>) = tensors.into_iter().unzip();
        self.post([header(message, &names)].into_iter().chain(tensors))
    }

    /// As sending `()`, which for each batch is worth encoding only once.
    pub fn acknowledge(&self) {
        static NOTHING: LazyLock<Tensor> = LazyLock::new(|| header(&(), &[]));
        self.post([NOTHING.clone()]);
    }

    fn post(&self, tensors: impl IntoIterator<Item = Tensor>) -> Receipt {
        let send = |tensor| match &self.pipe {
            Pipe::Local(sender, _) => sender.send(tensor).ok().and(None),
            Pipe::Remote(remote) => Some(remote.node.send(self.peer, key(remote.step), &tensor)),
        };
        tensors.into_iter().filter_map(send).collect()
    }

    /// Dropping the future loses nothing.
    pub async fn recv<M: DeserializeOwned>(&mut self) -> Result<M> {
        Ok(self.recv_with().await?.0)
    }

    /// Dropping the future may lose a part of the message.
    pub async fn recv_with<M: DeserializeOwned>(&mut self) -> Result<(M, TensorSet)> {
        let header = self.next_tensor().await?;
        let garbled = Error::PeerLost {
            peer: self.peer,
            cause: Loss::Protocol("a garbled message of a feed"),
        };
        let decoded = postcard::from_bytes::<(M, Vec<String>)>(header.as_bytes()?).ok();
        let (message, names) =
            decoded.filter(|(_, names)| names.len() <= limits::BATCH_TENSORS).ok_or(garbled)?;
        if let Pipe::Remote(remote) = &mut self.pipe {
            remote.tensors_per_message = remote.tensors_per_message.max(1 + names.len());
        }
        let mut tensors = TensorSet::new();
        for name in names {
            tensors.insert(name, self.next_tensor().await?);
        }
        Ok((message, tensors))
    }

    async fn next_tensor(&mut self) -> Result<Tensor> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let stopped = Error::Feed(FeedError::WorkerStopped { worker: self.peer });
        let received = match &mut self.pipe {
            Pipe::Local(_, receiver) => receiver.recv().await.ok_or(stopped),
            Pipe::Remote(remote) => match remote.next_tensor(self.peer, self.prefetch).await {
                Err(Error::StepEnded { .. }) => Err(stopped),
                other => other,
            },
        };
        received.inspect_err(|error| self.failure = Some(error.clone()))
    }
}

impl Remote {
    async fn next_tensor(&mut self, peer: Rank, prefetch: usize) -> Result<Tensor> {
        // One more than the messages take, since the first is about to be collected.
        while self.receives.len() <= prefetch * self.tensors_per_message {
            self.receives.push_back(self.node.recv(peer, key(self.step)));
        }
        let received = tokio::select! {
            biased;
            received = &mut self.receives[0] => received,
            failure = &mut self.alarm => failure,
        };
        self.receives.pop_front();
        received
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Ending a step tells every peer, so only the end that closes first does it.
        if let Pipe::Remote(remote) = &self.pipe
            && !matches!(self.failure, Some(Error::Feed(_)))
        {
            remote.node.abort_step(remote.step, CLOSED);
        }
    }
}
