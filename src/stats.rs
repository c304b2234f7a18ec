//! What a node is doing now, and has done so far.

use std::{fmt, time::Duration};

use serde::{Serialize, Serializer};

use crate::{Loss, OperationKind, Rank, protocol::Step};

/// A snapshot of a node, from [`Node::stats`](crate::Node::stats).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The peers in use, by rank. A process that replaces another starts from zero.
    pub peers: Vec<PeerStats>,
    /// The operations that have not finished.
    pub waiting: Vec<Waiting>,
    /// The keys under which tensors have come that no receive has asked for.
    pub unread: Vec<Unread>,
    /// The versions that it publishes, relays or is fetching.
    pub versions: Vec<HeldVersion>,
    /// The regions that it exposes.
    pub regions: Vec<HeldRegion>,
    /// Bytes that the pool has mapped, in use or not. Those that were never touched cost nothing.
    pub pool_bytes: u64,
    /// Bytes of the pool that are set apart to be pinned, for copies to and from GPUs.
    pub pinned_bytes: u64,
    /// Bytes that have been taken back, and stay mapped until their readers know that or are lost.
    pub quarantined_bytes: u64,
    /// How often memory has been registered with a NIC for transfers. Each NIC counts, and over
    /// RDMA each window of 32 MiB.
    pub registrations: u64,
    /// Bytes that are registered for transfers now, counted once for each NIC.
    pub registered_bytes: u64,
    /// Bytes that were read into a bounce buffer, and copied from there to their destination.
    pub bounced_bytes: u64,
}

/// The link to one peer.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PeerStats {
    /// The peer.
    pub rank: Rank,
    /// [`Health::Dead`] if it is lost, and otherwise the health of its best path.
    pub health: Health,
    /// How it was lost, if it is.
    #[serde(serialize_with = "as_text")]
    pub loss: Option<Loss>,
    /// Bytes sent to it, in messages or by its reading them.
    pub bytes_sent: u64,
    /// Bytes that came from it, in messages or by our reading them.
    pub bytes_received: u64,
    /// How the bytes of our GPU go to and from it.
    pub device_path: DevicePath,
    /// Bytes of a GPU, sent or received, that took that path if it is a direct one.
    pub direct_bytes: u64,
    /// Messages that were sent again, as they may have been lost.
    pub resent_messages: u64,
    /// Messages that came again, and were dropped.
    pub duplicate_messages: u64,
    /// Repeated receive requests, ours or its, that were joined to the first or refused.
    pub duplicate_requests: u64,
    /// Tensors from it that no receive has asked for yet.
    pub unreceived_tensors: u64,
    /// The pairs of rails that have been tried.
    pub paths: Vec<PathStats>,
}

/// One of our rails and one of a peer's. A rail does not see the reads that it serves, so those
/// count only at the reader.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PathStats {
    /// Our rail, by its place in [`Report::rails`](crate::Report::rails).
    pub rail: usize,
    /// The peer's rail, as a person would name it.
    pub far_end: String,
    /// Whether it works.
    pub health: Health,
    /// Bytes of messages sent, headers included.
    pub bytes_sent: u64,
    /// Bytes of messages received, headers included.
    pub bytes_received: u64,
    /// Bytes read from the peer's memory.
    pub bytes_read: u64,
    /// Messages that came by it, and had come before by any path.
    pub duplicate_messages: u64,
    /// Messages that were sent again by it.
    pub resent_messages: u64,
    /// Reads that failed, and whose bytes were asked for again.
    pub retried_reads: u64,
    /// How often it has failed.
    pub failures: u64,
}

/// The way of a GPU's bytes to and from a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DevicePath {
    /// Through pinned host memory.
    Staged,
    /// From GPU to GPU within a host, by CUDA IPC.
    Ipc,
    /// Between our GPU and our NICs, by GPUDirect RDMA.
    GpuDirect,
}

/// Whether a peer or a path works, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Health {
    /// It answers.
    Up,
    /// It is silent or has stalled, and is being probed.
    Doubted,
    /// Its rail has reported an error, or the peer answers only elsewhere. It is being probed.
    Failed,
    /// Nothing has come from it yet.
    Unheard,
    /// It will never be used again.
    Dead,
}

/// An unfinished operation.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Waiting {
    /// What it is.
    pub operation: OperationKind,
    /// The peers that it waits for. A fetch has none until somebody publishes its name.
    pub peers: Vec<Rank>,
    /// The key of a send or receive, or the name of a version.
    pub key: Option<String>,
    /// The key's step.
    pub step: Option<u64>,
    /// How long ago it started, to within a second.
    #[serde(serialize_with = "as_seconds")]
    pub age: Duration,
    /// How many of its bytes have come, if it receives any.
    pub bytes_received: u64,
    /// How many bytes it moves, once that is known. A fetch does not say.
    pub bytes: Option<u64>,
    #[serde(skip)]
    pub(crate) op: slotmap::KeyData,
    /// Changes whenever it makes progress.
    #[serde(skip)]
    pub(crate) activity: u64,
    /// Whether a layer of the library has started it.
    #[serde(skip)]
    pub(crate) is_internal: bool,
}

/// Tensors that have come under one key, and that no receive has asked for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Unread {
    /// Their sender.
    pub peer: Rank,
    /// Their key.
    pub key: String,
    /// The key's step.
    pub step: Option<u64>,
    /// How many there are.
    pub tensors: u64,
}

/// What a node has of a version.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct HeldVersion {
    /// Its name.
    pub name: String,
    /// Its number.
    pub number: u64,
    /// Whether this node has published it, and not fetched it.
    pub is_published: bool,
    /// The size of this node's shards.
    pub bytes: u64,
}

/// A region that a node exposes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct HeldRegion {
    /// Its size.
    pub bytes: u64,
    /// Whether peers may write to it.
    pub is_writable: bool,
    /// How many batches of peers are under way in it.
    pub batches: u64,
}

/// How far an operation has come.
#[derive(Clone, Copy, Default)]
pub(crate) struct Progress {
    pub received: usize,
    pub len: Option<usize>,
    /// Changes whenever it moves. A holder sees no read, but it hears from its readers.
    pub activity: u64,
}

impl Waiting {
    pub(crate) fn new(
        op: impl slotmap::Key,
        operation: OperationKind,
        peers: impl IntoIterator<Item = Rank>,
    ) -> Self {
        let (op, peers) = (op.data(), peers.into_iter().collect());
        let (key, step, age, bytes_received, bytes, activity, is_internal) = Default::default();
        Self { operation, peers, key, step, age, bytes_received, bytes, op, activity, is_internal }
    }

    pub(crate) fn under(self, key: &str, step: Option<Step>) -> Self {
        let waiting = self.in_step(step);
        // A layer names its keys like this if their waits are its own business, and not its caller's.
        let is_internal = waiting.is_internal && key.starts_with("railcast.");
        Self { key: Some(key.into()), is_internal, ..waiting }
    }

    pub(crate) fn in_step(self, step: Option<Step>) -> Self {
        let is_internal = step.is_some_and(Step::is_internal);
        Self { step: step.map(|step| step.number), is_internal, ..self }
    }

    pub(crate) fn with(self, Progress { received, len, activity }: Progress) -> Self {
        Self { bytes_received: received as u64, bytes: len.map(|len| len as u64), activity, ..self }
    }
}

/// As errors name it, such as `recv "grads" of step 3 from rank 1`.
impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        crate::error::describe(f, self.operation, self.key.as_deref(), self.step, &self.peers)
    }
}

fn as_seconds<S: Serializer>(age: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    age.as_secs().serialize(serializer)
}

fn as_text<S: Serializer>(loss: &Option<Loss>, serializer: S) -> Result<S::Ok, S::Error> {
    loss.as_ref().map(Loss::to_string).serialize(serializer)
}
