//! What peers say to each other.
//!
//! A small tensor is a [`Eager`](super::eager::Eager). Anything else is a [`Frame`] in postcard's
//! encoding, then a tail of raw bytes that only some kinds have.

use std::{
    hash::{Hash, Hasher},
    ops::{Range, RangeInclusive},
};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{
    Remote,
    key::{OwnedKey, Step},
    member::Member,
    versions::{ChunkId, VersionFrame},
};
use crate::{
    Rank, TensorInfo, limits,
    tensor::{Repeat, Selection},
};

/// Changes with any release that changes messages, frames or the join.
pub(crate) const VERSION: u32 = 2;

/// A peer's breach of the protocol.
pub(crate) type Violation = &'static str;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Frame {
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
        steps: RangeInclusive<Step>,
        reason: String,
    },

    /// Asks for part of a transfer, as the holder comes to have it. If inline, only as `Bytes`.
    Pull {
        attempt: Attempt,
        range: Range<usize>,
        is_inline: bool,
    },
    /// Says where part of a transfer can be read. A slot is to be checked as soon as it has been.
    Grant {
        attempt: Attempt,
        range: Range<usize>,
        descriptor: Descriptor,
        is_slot: bool,
    },
    /// As a grant of a slot, which lies at `offset` among those that the holder shares by CUDA IPC.
    IpcGrant {
        attempt: Attempt,
        range: Range<usize>,
        offset: usize,
    },
    /// Part of a transfer, in the tail. It needs no check, unless a relay is passing it on early.
    Bytes {
        attempt: Attempt,
        offset: usize,
        is_confirmed: bool,
    },
    /// The reader has these bytes, and asks whether their memory is still lent.
    Check {
        attempt: Attempt,
        range: Range<usize>,
    },
    /// The answer to a check: the bytes are right.
    Confirm {
        attempt: Attempt,
        range: Range<usize>,
    },
    /// The holder will grant and confirm no more in this attempt, but would in another.
    Recall {
        attempt: Attempt,
    },
    /// The holder will grant and confirm no more of this transfer.
    Refuse {
        attempt: Attempt,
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
    Decline {
        id: BroadcastId,
        failure: Option<String>,
    },
    /// From the root to each other rank. The tail is the manifest.
    Plan {
        id: BroadcastId,
        chunk: usize,
        part: Part,
        repeats: Vec<Repeat>,
        /// The member whose rank last got a new process, as far as the root knows.
        restarted: Option<Rank>,
    },
    /// From the root: this rank is gone, so do not wait for it to relay.
    Bypass {
        id: BroadcastId,
        rank: Rank,
    },
    /// From each other rank to the root.
    Report {
        id: BroadcastId,
        status: BroadcastStatus,
    },

    /// Starts the transfer of these bytes of a region: to its owner if `is_write`, else from it.
    Access {
        number: u64,
        region: u64,
        is_write: bool,
        selection: Selection,
    },

    Version(VersionFrame),

    /// Says who has this number in the next frame of another kind. With no member, it has gone.
    Introduce {
        number: Rank,
        member: Option<Box<Member>>,
    },
    /// The sender's application has connected to the receiver.
    Connect,
    /// The answer to that.
    Connected,
    /// The sender will start nothing more and receive nothing more, but still serves what it sent.
    Closing,
    /// The last frame.
    Bye,
}

/// Where some bytes can be read, for each of their holder's rails that has exposed them.
pub(crate) type Descriptor = SmallVec<[(u8, Remote); 1]>;

/// Names a transfer on every node that takes part. A broadcast's root goes by its incarnation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum TransferId {
    Tensor { sender: Rank, number: u64 },
    Broadcast { id: BroadcastId, root: u64 },
    Pages { initiator: Rank, number: u64 },
    Chunk(ChunkId),
}

/// One word, since each read looks its transfer up several times.
impl Hash for TransferId {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let (rank, number) = match *self {
            Self::Tensor { sender: rank, number } | Self::Pages { initiator: rank, number } => {
                (rank, number)
            }
            Self::Chunk(id) => (id.reader.rank, id.reader.holding << 24 ^ id.number),
            Self::Broadcast { id, root } => {
                let (Turn::Nth(turn) | Turn::Step(turn)) = id.turn;
                (root as Rank, id.group.label ^ turn)
            }
        };
        hasher.write_u64(number ^ (u64::from(rank) << 48));
    }
}

impl TransferId {
    /// Whether anyone may pull it from anyone, as opposed to one reader from one holder.
    pub fn is_relayed(self) -> bool {
        matches!(self, Self::Broadcast { .. })
    }

    /// Whether its reader verifies the bytes, and so needs no holder to confirm them.
    pub fn has_checksums(self) -> bool {
        matches!(self, Self::Chunk(_))
    }
}

/// One reader's try at a transfer from one holder. Frames of an attempt that has ended are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub id: TransferId,
    /// The reader chooses it.
    pub number: u64,
}

impl Attempt {
    /// The attempt that an offer starts.
    pub fn offered(id: TransferId) -> Self {
        Self { id, number: 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct BroadcastId {
    pub group: GroupId,
    pub turn: Turn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct GroupId {
    /// A hash of its name and its members' seats.
    pub label: u64,
    /// A hash of the incarnations that had those seats when it was made.
    pub processes: u64,
}

impl GroupId {
    /// The groups with this label.
    pub fn alike(self) -> RangeInclusive<Self> {
        Self { processes: 0, ..self }..=Self { processes: u64::MAX, ..self }
    }

    pub fn broadcasts(self) -> RangeInclusive<BroadcastId> {
        let at = |turn| BroadcastId { group: self, turn };
        at(Turn::Nth(0))..=at(Turn::Step(u64::MAX))
    }
}

/// Tells a group's broadcasts apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Turn {
    /// How many with no step the group started before this one.
    Nth(u64),
    Step(u64),
}

impl Turn {
    pub fn step(self) -> Option<Step> {
        if let Self::Step(number) = self { Some(Step::callers(number)) } else { None }
    }

    pub fn is_within(self, steps: &RangeInclusive<Step>) -> bool {
        self.step().is_some_and(|step| steps.contains(&step))
    }
}

/// One rank's part in a broadcast.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Part {
    pub stripes: Vec<Stripe>,
    /// The ranks that have this one among their sources.
    pub dependants: Vec<Rank>,
}

/// Some bytes of a transfer, and whom one rank should ask for it, in order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stripe {
    pub range: Range<usize>,
    pub sources: SmallVec<[Rank; 3]>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum BroadcastStatus {
    Received,
    WrongRoot,
    Failed(String),
    /// The rank made its group on the other side of this member's restart.
    OtherGroup {
        restarted: Rank,
    },
}

impl Frame {
    /// The key or name, which its receiver may come to keep.
    fn name(&self) -> &str {
        match self {
            Self::Offer { key, .. } | Self::Request { key, .. } => &key.name,
            Self::Version(frame) => frame.name(),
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
        if frame.name().len() > limits::TEXT {
            return Err("a name is too long");
        }
        Ok((frame, tail))
    }
}
