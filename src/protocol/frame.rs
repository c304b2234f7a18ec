//! What peers say to each other.
//!
//! A small tensor is a [`Parcel`](super::parcel::Parcel). Anything else is a [`Frame`] in postcard's
//! encoding, then a tail of raw bytes that only some kinds have.

use std::ops::{Range, RangeInclusive};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use smol_str::SmolStr;

use super::{Remote, keyed::OwnedKey};
use crate::{Rank, TensorInfo, limits, tensor::Repeat};

/// Changes with any release that changes messages, frames or the join.
pub(crate) const VERSION: u32 = 1;

/// A peer's breach of the protocol.
pub(super) type Violation = &'static str;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Frame {
    /// A large tensor, which stays with its sender until the receiver is `Done` with it.
    Offer {
        key: OwnedKey,
        info: TensorInfo,
        number: u64,
        descriptor: Descriptor,
    },
    /// Gives back credit, for tensors that were delivered or discarded.
    Credit(usize),
    /// Whether tensors are waiting at the sender for lack of credit.
    Starved(bool),
    /// Asks a starved sender for one tensor of a key, beyond its credit.
    Request {
        key: OwnedKey,
        id: u64,
    },
    /// The answer of a closing sender to a request that it will never fill.
    Lacks {
        key: OwnedKey,
    },
    /// The request needs no answer any more.
    Withdraw {
        key: OwnedKey,
        id: u64,
    },
    EndSteps {
        steps: RangeInclusive<u64>,
        reason: String,
    },

    /// Asks for part of a transfer, as the holder comes to have it. If `staged`, only as `Bytes`.
    Pull {
        id: TransferId,
        range: Range<usize>,
        staged: bool,
    },
    /// Says where part of a transfer can be read.
    Grant {
        id: TransferId,
        range: Range<usize>,
        descriptor: Descriptor,
    },
    /// Part of a transfer, in the tail.
    Bytes {
        id: TransferId,
        offset: usize,
    },
    /// The holder will grant no more of this transfer. What it has granted stays readable.
    Refuse {
        id: TransferId,
    },
    /// The reader has no read of this transfer in flight, and will start none.
    Done {
        id: TransferId,
        complete: bool,
    },

    /// From a rank that has started a broadcast, to the rank that it takes for the root.
    Expect {
        id: BroadcastId,
    },
    /// From a rank that will send no plan: it is not the root, or it is and has a `failure`.
    Disown {
        id: BroadcastId,
        failure: Option<String>,
    },
    /// From the root to each other rank. The tail is the manifest.
    Plan {
        id: BroadcastId,
        chunk: usize,
        part: Part,
        repeats: Vec<Repeat>,
    },
    /// From the root: this rank is gone, so do not wait for it to relay.
    Bypass {
        id: BroadcastId,
        rank: Rank,
    },
    /// From each other rank to the root.
    Report {
        id: BroadcastId,
        verdict: Verdict,
    },

    /// Starts the transfer of these ranges of a region: to its owner if `is_write`, else from it.
    Access {
        number: u64,
        region: u64,
        is_write: bool,
        ranges: Vec<Range<usize>>,
    },

    /// The sender is the one to ask for versions of this name.
    Publishes {
        name: SmolStr,
    },
    /// Asks for a version, or the latest, when there is one.
    Fetch {
        number: u64,
        name: SmolStr,
        version: Option<u64>,
    },
    /// The fetch needs no answer any more.
    Forgo {
        number: u64,
        name: SmolStr,
    },
    /// The answer to `Fetch`. With a loan, the tail is the manifest.
    Lend {
        number: u64,
        loan: Option<Loan>,
    },
    /// To the publisher: the sender now has the whole version, or serves it no more.
    Holds {
        serial: u64,
        holds: bool,
    },

    /// The sender will start nothing more and receive nothing more, but still serves what it sent.
    Closing,
    /// The last frame.
    Bye,
}

/// Where some bytes can be read, for each of their holder's rails that has exposed them.
pub(super) type Descriptor = SmallVec<[(u8, Remote); 1]>;

/// The same on every rank that takes part in a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum TransferId {
    Tensor { sender: Rank, number: u64 },
    Broadcast { id: BroadcastId, root: Rank },
    Pages { initiator: Rank, number: u64 },
    Version(VersionId),
}

impl TransferId {
    /// Whether anyone may pull it from anyone, as opposed to one reader from one holder.
    pub fn is_relayed(self) -> bool {
        matches!(self, Self::Broadcast { .. } | Self::Version(_))
    }
}

/// One publication. The serial is random, so a restarted publisher's are not taken for the old.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct VersionId {
    pub publisher: Rank,
    pub serial: u64,
}

/// A publisher's answer to a fetch.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Loan {
    pub serial: u64,
    pub version: u64,
    pub digest: blake3::Hash,
    /// Who is to serve it. The publisher is the last resort.
    pub source: Rank,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct BroadcastId {
    pub group: u64,
    /// How many broadcasts the group started before this one.
    pub number: u64,
}

/// One rank's part in a broadcast.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Part {
    pub stripes: Vec<Stripe>,
    /// The ranks that have this one among their sources.
    pub dependants: Vec<Rank>,
}

/// Some bytes of a transfer, and whom one rank should ask for it, in order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Stripe {
    pub range: Range<usize>,
    pub sources: SmallVec<[Rank; 3]>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Verdict {
    Received,
    WrongRoot,
    Failed(String),
}

impl Frame {
    /// The key or name, which its receiver may come to keep.
    fn name(&self) -> &str {
        match self {
            Self::Offer { key, .. } | Self::Request { key, .. } => &key.name,
            Self::Publishes { name } | Self::Fetch { name, .. } => name,
            _ => "",
        }
    }

    pub fn encode(&self, stream: &mut Vec<u8>) {
        *stream = postcard::to_extend(self, std::mem::take(stream)).expect("a vector can grow");
    }

    /// Returns the tail too.
    pub fn decode(bytes: &[u8]) -> Result<(Self, &[u8]), Violation> {
        let decoded = postcard::take_from_bytes::<Self>(bytes);
        let (frame, tail) = decoded.map_err(|_| "a frame is malformed")?;
        (frame.name().len() <= limits::TEXT).then_some((frame, tail)).ok_or("a name is too long")
    }
}
