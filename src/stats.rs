//! What a node is doing now, and has done so far.

use serde::{Serialize, Serializer};

use crate::{Loss, Rank};

/// A snapshot of a node, from [`Node::stats`](crate::Node::stats).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The peers in use, by rank. A process that replaces another starts from zero.
    pub peers: Vec<PeerStats>,
    /// The operations that have not finished.
    pub waiting: Vec<Waiting>,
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
}

/// The kinds of operation that wait for peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OperationKind {
    /// A send, or the notification of a batch of pages.
    Send,
    /// A receive.
    Recv,
    /// A broadcast, at its root or elsewhere.
    Broadcast,
    /// A batch of pages.
    Pages,
    /// A fetch of a version.
    Fetch,
    /// The revocation of a region.
    Revoke,
    /// The closing of the node.
    Close,
}

impl Waiting {
    pub(crate) fn new(operation: OperationKind, peers: impl IntoIterator<Item = Rank>) -> Self {
        Self { operation, peers: peers.into_iter().collect(), key: None, step: None }
    }

    pub(crate) fn under(self, key: &str, step: Option<u64>) -> Self {
        Self { key: Some(key.into()), step, ..self }
    }
}

fn as_text<S: Serializer>(loss: &Option<Loss>, serializer: S) -> Result<S::Ok, S::Error> {
    loss.as_ref().map(Loss::to_string).serialize(serializer)
}
