//! What publishing or fetching a version returns.

use crate::{Rank, TensorSet, protocol::wire::versions::HoldingId};

/// A caller's hold on what this rank has of a version. Only the engine can end it.
pub(crate) struct Lease {
    pub(in crate::protocol) holding: HoldingId,
    pub version: u64,
    /// The lowest, if there are several.
    pub publisher: Rank,
    /// That publisher's.
    pub incarnation: u64,
    pub tensors: TensorSet,
}
