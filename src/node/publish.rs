//! Publishing versions, whole or in shards.

use std::collections::HashMap;

use super::{Node, Version};
use crate::{
    DType, Error, Rank, Result, Shard, TensorSet,
    protocol::PublishRequest,
    tensor::shard::{Publication, Snapshot},
};

/// How [`Node::publish_with`] publishes.
///
/// ```no_run
/// # use railcast::*;
/// # fn example(node: &Node, step: u64, rows: Tensor) -> Result<()> {
/// let shard = Shard::at(&[512 * node.rank() as usize, 0]).within(&[1024, 768]);
/// let options = Publish::new().ranks([0, 1]).dtype(DType::BF16).shard("w", shard);
/// node.publish_with("policy", step, [("w", rows)].into(), &options)?.detach();
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Publish {
    ranks: Option<Vec<Rank>>,
    shards: HashMap<String, Shard>,
    dtype: Option<DType>,
    is_delta: bool,
    is_copy: bool,
}

impl Publish {
    /// Whole tensors, from this rank alone, with no copy.
    pub fn new() -> Self {
        Self::default()
    }

    /// The ranks that each publish a part, this one among them. The version exists once all have.
    pub fn ranks(self, ranks: impl IntoIterator<Item = Rank>) -> Self {
        Self { ranks: Some(ranks.into_iter().collect()), ..self }
    }

    /// Says that the set's tensor of that `name` is a shard.
    pub fn shard(mut self, name: impl Into<String>, shard: Shard) -> Self {
        self.shards.insert(name.into(), shard);
        self
    }

    /// Publishes a snapshot, so that the tensors can be changed at once.
    pub fn copy(self) -> Self {
        Self { is_copy: true, ..self }
    }

    /// As [`copy`](Self::copy), and casts each tensor of `f32`, `f16` or `bf16` to another of those.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self.copy() }
    }

    /// As [`copy`](Self::copy), and notes which elements differ from the last version, if that was
    /// published like this too. The node keeps the snapshot until the next.
    pub fn delta(self) -> Self {
        Self { is_delta: true, ..self.copy() }
    }
}

impl Node {
    /// Offers `tensors` to every rank, present and future, as that `version` of `name`. Versions
    /// of a name must rise, and should all come from one rank.
    ///
    /// This reads every byte for checksums, on the calling thread. So it waits for the streams of
    /// tensors that are on a GPU.
    pub fn publish(&self, name: &str, version: u64, tensors: TensorSet) -> Result<Version> {
        self.publish_with(name, version, tensors, &Publish::new())
    }

    /// As [`publish`](Self::publish), for shards and snapshots. It waits for no other rank.
    ///
    /// If the ranks' shards leave a gap or disagree, fetches and [`Version::ready`] fail with
    /// [`Error::Sharding`].
    pub fn publish_with(
        &self,
        name: &str,
        version: u64,
        tensors: TensorSet,
        options: &Publish,
    ) -> Result<Version> {
        let Publish { ranks, shards, dtype, is_delta, is_copy } = options;
        if let Some(dtype) = dtype.filter(|dtype| !dtype.is_castable()) {
            return Err(Error::Invalid(format!(
                "tensors can be cast to f32, f16 or bf16, and not to {dtype}"
            )));
        }
        super::version::check_shards(shards, &tensors)?;
        let base = self.driver().tell(|engine| engine.base(name))?.filter(|_| *is_delta);
        let (pool, base_store) = (&self.driver().pool, base.as_ref().map(|base| &*base.store));
        let snapshot = is_copy.then_some(Snapshot { pool, dtype: *dtype, base: base_store });
        let publication = Publication::new(tensors, shards, snapshot)?;
        let ranks = ranks.clone().unwrap_or_else(|| vec![self.rank()]);
        let request = PublishRequest::new(
            publication,
            ranks,
            base.as_ref().map(|base| base.version),
            *is_delta,
        )?;
        let lease = self.driver().try_call(|engine, _| engine.publish(name, version, request))?;
        Ok(Version::new(self, Some(name), lease))
    }
}
