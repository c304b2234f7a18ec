//! A receiver's tensors: whether they fit the root's, and how they go back to the caller.

use std::{collections::HashSet, sync::Arc};

use crate::{
    Error, Mismatch, Rank, Result, Tensor, TensorInfo, TensorSet,
    memory::Pool,
    protocol::wire::manifest::Manifest,
    tensor::{Overlaps, Payload, Placeholders},
};

/// What a receiver brings to a broadcast.
#[derive(Default)]
pub(in crate::protocol) struct Destination {
    /// With none, it gets new ones.
    pub tensors: Option<TensorSet>,
    pub arrays: Arrays,
}

/// What a binding knows of the arrays that a receiver's tensors stand in for.
#[derive(Debug, Default)]
pub struct Arrays {
    /// Where these share memory, they must be sent the same values.
    pub overlaps: Overlaps,
    /// What it has no arrays for.
    pub placeholders: Placeholders,
}

/// The tensors that a broadcast has filled, or was filling.
pub(crate) struct Filled {
    manifest: Manifest,
    payload: Payload,
    root: Rank,
    /// Where a repeated call wants them.
    repeat: Option<Destination>,
}

impl Destination {
    /// Takes the tensors, unless one cannot be written.
    pub fn take(tensors: &mut Option<TensorSet>, arrays: Arrays) -> Result<Self> {
        for (_, tensor) in tensors.iter_mut().flat_map(TensorSet::iter_mut) {
            tensor.check_writable()?;
        }
        Ok(Self { tensors: tensors.take(), arrays })
    }

    /// Gives up the tensors in the manifest's order, or keeps them all if any does not fit.
    pub fn arrange(
        &mut self,
        manifest: &Manifest,
        root: Rank,
        pool: &Arc<Pool>,
    ) -> Result<Vec<Tensor>> {
        let Some(into) = &mut self.tensors else { return manifest.allocate(pool) };
        let mismatch = |name: &str, sent: Option<&TensorInfo>| {
            let expected = into.get(name).map(|tensor| tensor.info().clone());
            let mismatch =
                Mismatch { peer: root, name: name.into(), sent: sent.cloned(), expected };
            Err(Error::Mismatch(mismatch.into()))
        };
        for (name, sent) in manifest.iter() {
            let is_new = || self.arrays.placeholders.cover(name);
            if !into.get(name).map_or_else(is_new, |ours| sent.can_fill(ours.info())) {
                return mismatch(name, Some(sent));
            }
        }
        let sent: HashSet<_> = manifest.iter().map(|(name, _)| name).collect();
        if let Some((extra, _)) = into.iter().find(|(name, _)| !sent.contains(name)) {
            return mismatch(extra, None);
        }
        if sent.len() < manifest.iter().count() {
            return Err(Error::PeerFailed {
                peer: root,
                reason: "sent one name twice".into(),
                during: None,
            });
        }
        let lacking = manifest.iter().filter(|(name, _)| into.get(name).is_none());
        let new = lacking.map(|(name, info)| Ok((name, Tensor::pooled(pool, info.clone())?)));
        let mut new: TensorSet = new.collect::<Result<_>>()?;
        let take = |(name, _)| into.swap_remove(name).or_else(|| new.swap_remove(name));
        Ok(manifest.iter().filter_map(take).collect())
    }
}

impl Filled {
    pub(in crate::protocol) fn new(manifest: Manifest, payload: Payload, root: Rank) -> Self {
        Self { manifest, payload, root, repeat: None }
    }

    pub(in crate::protocol) fn of_set(set: TensorSet, root: Rank) -> Self {
        let manifest = Manifest::of(&set);
        Self::new(manifest, Payload::source(set.into_iter().map(|(_, it)| it).collect()), root)
    }

    pub(in crate::protocol) fn redirect(&mut self, repeat: Destination) {
        self.repeat = Some(repeat);
    }

    /// Copies tensors that have come from `peer` to a receiver's own, as a broadcast would fill them.
    pub fn copy(
        came: TensorSet,
        peer: Rank,
        into: TensorSet,
        arrays: Arrays,
        pool: &Arc<Pool>,
    ) -> Result<TensorSet> {
        let mut filled = Self::of_set(came, peer);
        filled.redirect(Destination::take(&mut Some(into), arrays)?);
        filled.finish(pool)
    }

    /// The tensors of a broadcast that has failed, unless the fabric may still write to one.
    pub fn reclaim(self) -> Option<TensorSet> {
        Some(self.manifest.into_names().into_iter().zip(self.payload.reclaim()?).collect())
    }

    /// The tensors of a broadcast that has succeeded. This may copy them, so hold no lock.
    pub fn finish(self, pool: &Arc<Pool>) -> Result<TensorSet> {
        let mut tensors = self.payload.into_whole()?;
        if let Some(mut repeat) = self.repeat {
            let mut into = repeat.arrange(&self.manifest, self.root, pool)?;
            let mut check =
                repeat.arrays.overlaps.check(self.manifest.iter().map(|(name, _)| name));
            while !check.advance(|place| &tensors[place])? {}
            for (into, came) in into.iter_mut().zip(&tensors) {
                into.overwrite_with(came)?;
            }
            tensors = into;
        }
        Ok(self.manifest.into_names().into_iter().zip(tensors).collect())
    }
}
