//! What publishing or fetching a version returns.

use std::sync::Arc;

use crate::{Rank, TensorSet, protocol::wire::frame::VersionId};

/// A caller's hold on a whole version.
pub(crate) struct Lease {
    pub(in crate::protocol) id: VersionId,
    pub version: u64,
    pub digest: blake3::Hash,
    pub tensors: TensorSet,
    pub(in crate::protocol) _hold: Arc<()>,
}

impl Lease {
    pub fn publisher(&self) -> Rank {
        self.id.publisher
    }

    /// Gives up the hold. Only the engine may: were there a moment between this and a withdrawal,
    /// the version would be taken for dropped, and its readers failed.
    pub(in crate::protocol) fn end(self) -> (VersionId, TensorSet) {
        (self.id, self.tensors)
    }
}
