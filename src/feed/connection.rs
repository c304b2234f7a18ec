//! An ordered stream of messages between two ranks, or within one process.
//!
//! Between ranks, a connection is a key in a step of its own. Ending the step closes it: whatever
//! waits at either end fails, and what was on its way is freed.

use std::{
    collections::VecDeque,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::mpsc;

use super::{
    FeedError,
    keys::{self, Channel},
    message::Reply,
};
use crate::{Error, Key, Loss, Node, Operation, Rank, Result, Tensor, TensorSet, limits};

/// A message comes before its tensors, with their names.
fn header(message: &impl Serialize, names: &[String]) -> Tensor {
    postcard::to_stdvec(&(message, names)).expect("a vector can grow").into()
}

/// Sends in progress. While they are kept, losing their peer is no failure of [`Node::close`].
type Receipt = Vec<Operation<Result<()>>>;

pub(super) struct Connection {
    peer: Rank,
    pub sender: Sender,
    receiver: Receiver,
    /// How many messages arrive while nobody waits for them.
    pub prefetch: usize,
    /// The batches that a worker keeps in case they come back unread. Within a process both ends
    /// share this, so that a trainer can drop the copy of a batch before it writes to that.
    pub retained: Arc<Mutex<VecDeque<TensorSet>>>,
    /// For each message with tensors that the peer may have yet to take, oldest first.
    pub receipts: VecDeque<Receipt>,
    /// The first failure is final.
    failure: Option<Error>,
}

/// Sending never waits, so callers bound what they send. A failure shows in the next receive.
#[derive(Clone)]
pub(super) enum Sender {
    Local(mpsc::UnboundedSender<Tensor>),
    Remote { node: Node, peer: Rank, key: Key },
}

enum Receiver {
    Local { messages: mpsc::UnboundedReceiver<Tensor>, control: Option<Box<Connection>> },
    Remote(Box<Remote>),
}

struct Remote {
    step: Arc<Step>,
    key: Key,
    /// Each is a request with an id of its own, which keeps its place until it is collected.
    receives: VecDeque<Operation<Result<Tensor>>>,
    /// Nothing is sent for this. It fails when the peer is lost, even if a new process has its
    /// rank before the next receive starts, and when the step that it watches ends.
    alarm: Operation<Result<Tensor>>,
    tensors_per_message: usize,
}

/// Ends when the last of a connection's channels is dropped.
struct Step {
    node: Node,
    number: u64,
    watched: u64,
    has_peer_closed: AtomicBool,
}

impl Connection {
    /// Both ends of a connection within the process of `rank`.
    pub fn pair(rank: Rank) -> [Self; 2] {
        let controls = Self::local_channel(rank, [None, None]);
        let [ours, mut theirs] = Self::local_channel(rank, controls.map(|end| Some(Box::new(end))));
        theirs.retained = ours.retained.clone();
        [ours, theirs]
    }

    fn local_channel(rank: Rank, [a, b]: [Option<Box<Self>>; 2]) -> [Self; 2] {
        let (to_b, from_a) = mpsc::unbounded_channel();
        let (to_a, from_b) = mpsc::unbounded_channel();
        [
            Self::new(rank, Sender::Local(to_b), Receiver::Local { messages: from_b, control: a }),
            Self::new(rank, Sender::Local(to_a), Receiver::Local { messages: from_a, control: b }),
        ]
    }

    /// A connection in `step`, which also fails if the step `watched` ends.
    pub fn remote(node: &Node, peer: Rank, step: u64, watched: u64) -> Self {
        let step =
            Step { node: node.clone(), number: step, watched, has_peer_closed: false.into() };
        Self::remote_channel(peer, Arc::new(step), Channel::Main)
    }

    fn remote_channel(peer: Rank, step: Arc<Step>, channel: Channel) -> Self {
        let alarm = step.node.recv(peer, keys::key(Channel::Alarm, step.watched));
        let key = keys::key(channel, step.number);
        let sender = Sender::Remote { node: step.node.clone(), peer, key: key.clone() };
        let remote = Remote { step, key, receives: VecDeque::new(), alarm, tensors_per_message: 1 };
        Self::new(peer, sender, Receiver::Remote(remote.into()))
    }

    fn new(peer: Rank, sender: Sender, receiver: Receiver) -> Self {
        Self {
            peer,
            sender,
            receiver,
            prefetch: 1,
            retained: Arc::default(),
            receipts: VecDeque::new(),
            failure: None,
        }
    }

    /// A second channel, whose messages overtake this one's. Call this only once.
    pub fn control(&mut self) -> Self {
        let mut control = match &mut self.receiver {
            Receiver::Local { control, .. } => *control.take().expect("it is asked for once"),
            Receiver::Remote(remote) => {
                Self::remote_channel(self.peer, remote.step.clone(), Channel::Control)
            }
        };
        control.failure = self.failure.clone();
        control
    }

    pub fn peer(&self) -> Rank {
        self.peer
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Makes every receive fail, as if the peer had been lost.
    pub fn lose(&mut self, cause: Loss) {
        self.failure.get_or_insert(Error::lost(self.peer, cause));
    }

    pub fn send(&self, message: &impl Serialize) {
        // After a loss, it could reach the rank's next process.
        if !self.has_failed() {
            self.sender.send(message);
        }
    }

    pub fn send_with(&mut self, message: &impl Serialize, tensors: TensorSet) {
        let (names, tensors): (Vec<_>, Vec<_>) = tensors.into_iter().unzip();
        let parts = [header(message, &names)].into_iter().chain(tensors);
        self.receipts.push_back(parts.filter_map(|tensor| self.sender.post(tensor)).collect());
    }

    /// Dropping the future loses nothing.
    pub async fn recv<M: DeserializeOwned>(&mut self) -> Result<M> {
        Ok(self.recv_with().await?.0)
    }

    /// Dropping the future may lose a part of the message.
    pub async fn recv_with<M: DeserializeOwned>(&mut self) -> Result<(M, TensorSet)> {
        let header = self.next_tensor().await?;
        let garbled = Error::lost(self.peer, Loss::Protocol("a garbled message of a feed"));
        let decoded = postcard::from_bytes::<(M, Vec<String>)>(header.as_bytes()?).ok();
        let (message, names) =
            decoded.filter(|(_, names)| names.len() <= limits::BATCH_TENSORS).ok_or(garbled)?;
        if let Receiver::Remote(remote) = &mut self.receiver {
            remote.tensors_per_message = remote.tensors_per_message.max(1 + names.len());
        }
        let mut tensors = TensorSet::new();
        for name in names {
            tensors.insert(name, self.next_tensor().await?);
        }
        Ok((message, tensors))
    }

    async fn next_tensor(&mut self) -> Result<Tensor> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let stopped = Error::Feed(FeedError::WorkerStopped { worker: self.peer });
        let received = match &mut self.receiver {
            Receiver::Local { messages, .. } => messages.recv().await.ok_or(stopped),
            Receiver::Remote(remote) => match remote.next_tensor(self.peer, self.prefetch).await {
                Err(Error::StepEnded { .. }) => {
                    remote.step.has_peer_closed.store(true, Ordering::Relaxed);
                    Err(stopped)
                }
                other => other,
            },
        };
        if let Err(error) = &received {
            self.failure = Some(error.clone());
        }
        received
    }
}

impl Sender {
    pub fn send(&self, message: &impl Serialize) {
        self.post(header(message, &[]));
    }

    /// Sends [`Reply::Read`], which for each batch is worth encoding only once.
    pub fn acknowledge(&self) -> Option<Operation<Result<()>>> {
        static READ: LazyLock<Tensor> = LazyLock::new(|| header(&Reply::Read, &[]));
        self.post(READ.clone())
    }

    fn post(&self, tensor: Tensor) -> Option<Operation<Result<()>>> {
        match self {
            Self::Local(sender) => {
                _ = sender.send(tensor);
                None
            }
            Self::Remote { node, peer, key } => Some(node.send(*peer, key, &tensor)),
        }
    }
}

impl Remote {
    async fn next_tensor(&mut self, peer: Rank, prefetch: usize) -> Result<Tensor> {
        // One more than the messages take, since the first is about to be collected.
        while self.receives.len() <= prefetch * self.tensors_per_message {
            self.receives.push_back(self.step.node.recv(peer, &self.key));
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

impl Drop for Step {
    fn drop(&mut self) {
        // Ending a step tells every peer, so only the end that closes first does it.
        if !*self.has_peer_closed.get_mut() {
            keys::end_step(&self.node, self.number);
        }
    }
}
