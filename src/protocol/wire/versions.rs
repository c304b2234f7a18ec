//! What publishers, fetchers and a version's coordinator say to each other.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::{
    Rank,
    tensor::shard::{Piece, PieceHeader},
};

/// Numbers a rank's publications and fetches. It starts at random, so that those of a restarted
/// rank are not taken for the old ones.
pub(crate) type HoldingId = u64;

/// One publication or fetch, and so a place to get pieces from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Holder {
    pub rank: Rank,
    pub holding: HoldingId,
}

/// One request for pieces. Their bytes are a transfer from one holder to one reader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ChunkId {
    pub reader: Holder,
    pub number: u64,
}

/// Which version a fetch is for.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) enum Wanted {
    #[default]
    Latest,
    /// The latest, once that is above this one.
    After(u64),
    Exactly(u64),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum VersionFrame {
    /// The coordinator is the one to ask for versions of this name.
    Publishes { name: SmolStr, coordinator: Rank },
    /// The sender has lost the process that last announced this name, or been told so.
    PublisherLost { name: SmolStr, publisher: Rank, incarnation: u64 },

    /// From each of `ranks` to the lowest, which coordinates the version. The tail lists its shards.
    Part { name: SmolStr, version: u64, ranks: Vec<Rank>, holding: HoldingId },
    /// To each of a version's `ranks` whose part has yet to come.
    Awaits { name: SmolStr, version: u64 },
    /// From a rank that another coordinator counts among this version's publishers.
    Disagrees { name: SmolStr, version: u64, coordinator: Rank },
    /// To each publisher: no more parts are awaited.
    Settled { holding: HoldingId },
    /// Asks for a version, when there is one. A probe only wants to know that there is.
    Fetch { holding: HoldingId, name: SmolStr, wanted: Wanted, is_probe: bool },
    /// The answer to `Fetch`. If the version was found, the tail is its sharding, which these
    /// `publishers` number.
    Found { holding: HoldingId, version: Result<u64, Unavailable>, publishers: Vec<Rank> },
    /// The fetcher is ready to pass on what it needs, which the tail lists.
    Join { holding: HoldingId, version: u64 },
    /// The answer to `Join`. The tail has the needs of each of these earlier fetchers.
    Relays { holding: HoldingId, relays: Vec<Holder> },
    /// To the coordinator: the fetch has all that it needs.
    Whole { holding: HoldingId },
    /// To the coordinator: the fetch has ended, or the holding is withdrawn.
    Leave { holding: HoldingId },
    /// To each publisher: the version is withdrawn, and no fetch of it is left.
    Release { holding: HoldingId },

    /// Asks a holding for pieces, when it has them all. With `is_delta`, patches will do.
    Want { fetch: HoldingId, number: u64, holding: HoldingId, pieces: Vec<Piece>, is_delta: bool },
    /// The answer to `Want`. Unless it is a refusal, the chunk can now be pulled.
    Chunk { fetch: HoldingId, number: u64, headers: Result<Vec<PieceHeader>, Refusal> },
    /// The reader has no more use for the chunk.
    Cancel { fetch: HoldingId, number: u64 },

    /// To the lowest rank that is left, now and then: the fetch has yet to hear of a publisher.
    Unheard { holding: HoldingId },
    /// The answer to `Unheard`, if a founder of the job has gone.
    FounderLost { holding: HoldingId, rank: Rank },
}

/// Why a version cannot be fetched.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Unavailable {
    /// It was withdrawn or passed over.
    Gone,
    /// This rank was lost before it published its part.
    Lost(Rank),
    /// Its parts do not fit together.
    Inconsistent(String),
}

/// Why a holder does not supply a chunk.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Refusal {
    Withdrawn,
    /// Its tensors are not what they were.
    Changed,
    Failed(String),
    /// The holding was that of an earlier process with its rank.
    Replaced,
}

impl VersionFrame {
    /// The name of the versions, which its receiver may come to keep.
    pub fn name(&self) -> &str {
        match self {
            Self::Publishes { name, .. }
            | Self::PublisherLost { name, .. }
            | Self::Part { name, .. }
            | Self::Awaits { name, .. }
            | Self::Fetch { name, .. } => name,
            _ => "",
        }
    }
}
