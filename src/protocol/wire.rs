//! What the protocol asks of the network.

use serde::{Deserialize, Serialize};

/// Where one rail can read a peer's memory. Adding to `address` moves along that memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Remote {
    pub key: u64,
    pub address: u64,
}

/// Why a message or read was not started.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// Not now: a queue is full, or a connection is being made.
    Busy,
    /// Not with this memory: the bytes must be staged through messages.
    Unsuitable,
    /// Not to this peer, ever.
    Broken(String),
}
