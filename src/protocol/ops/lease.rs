//! What publishing or fetching a version returns.

use std::sync::Arc;

use super::{Filled, filled::Destination};
use crate::{
    Error, Rank, Result, TensorSet, memory::Pool, protocol::wire::frame::VersionId,
    tensor::Overlaps,
};

/// A caller's hold on a whole version.
pub(crate) struct Lease {
    pub(in crate::protocol) id: VersionId,
    pub version: u64,
    pub digest: blake3::Hash,
    pub tensors: TensorSet,
    pub(in crate::protocol) delivery: Delivery,
    pub(in crate::protocol) _hold: Arc<()>,
}

/// What is left to do before a fetcher has the version where it wants it.
#[derive(Default)]
pub(in crate::protocol) enum Delivery {
    #[default]
    Done,
    /// It has come into the fetcher's tensors, which stand for arrays that have these overlaps.
    Compare(Overlaps),
    /// It lies in tensors that are not for this fetcher.
    Copy(Destination),
}

impl Lease {
    pub fn publisher(&self) -> Rank {
        self.id.publisher
    }

    /// Makes `tensors` those that the fetcher asked for. This may copy them, so hold no lock.
    pub fn deliver(&mut self, pool: &Arc<Pool>) -> Result<()> {
        match std::mem::take(&mut self.delivery) {
            Delivery::Done => {}
            Delivery::Compare(overlaps) => {
                let (names, tensors): (Vec<_>, Vec<_>) = self.tensors.iter().unzip();
                let mut check = overlaps.check(names.into_iter());
                while !check.advance(|place| tensors[place])? {}
            }
            Delivery::Copy(destination) => {
                let ours = destination.tensors.as_ref();
                if let Some(name) = ours.and_then(|ours| ours.find_alias(&self.tensors)) {
                    let why = "shares memory with the version, which this rank holds already";
                    return Err(Error::Invalid(format!("the destination {name:?} {why}")));
                }
                let mut filled = Filled::of_set(self.tensors.clone(), self.publisher());
                filled.redirect(destination);
                self.tensors = filled.finish(pool)?;
            }
        }
        Ok(())
    }

    /// Gives up the hold. Only the engine may: were there a moment between this and a withdrawal,
    /// the version would be taken for dropped, and its readers failed.
    pub(in crate::protocol) fn end(self) -> (VersionId, TensorSet) {
        (self.id, self.tensors)
    }
}
