//! Batches of blocks: indices along the first axis of many arrays at once, as a KV cache has them.

use std::ops::Range;

use super::{
    Key, Node, Operation, RegionHandle,
    batch::{Batch, Collision, Sides, find_collision},
    operation,
};
use crate::{
    Error, Failed, Result, Tensor, TensorInfo,
    protocol::Notification,
    tensor::{Cut, Selection, block_info},
};

/// A batch of blocks to move between some arrays and those of a peer's region.
///
/// The first axis of each array counts blocks. The same blocks move in every array.
#[derive(Clone, Debug, Default)]
pub struct Blocks {
    local: Vec<usize>,
    remote: Vec<usize>,
    cuts: Vec<Cut>,
    notification: Option<Notification>,
}

impl Blocks {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Pairs block `local` of our arrays with block `remote` of the region's.
    pub fn add(&mut self, local: usize, remote: usize) -> &mut Self {
        self.local.push(local);
        self.remote.push(remote);
        self
    }

    /// Moves only the part of each remote block whose index along `dim` lies in `range`. A block's
    /// dimension 0 is its array's dimension 1. Our own blocks have the shape of that part.
    pub fn narrow(&mut self, dim: usize, range: Range<usize>) -> &mut Self {
        self.narrow_by(dim, range, 1)
    }

    /// As [`Self::narrow`], with only every `step`th index.
    pub fn narrow_by(&mut self, dim: usize, range: Range<usize>, step: usize) -> &mut Self {
        self.cuts.push(Cut { dim, range, step });
        self
    }

    /// Has `tensor` sent to the region's owner under `key`, once, when all the blocks of all the
    /// arrays have landed. The owner gets it with [`Node::recv`].
    pub fn notify(&mut self, key: impl Into<Key>, tensor: &Tensor) -> &mut Self {
        self.notification = Some((key.into().0, tensor.clone()));
        self
    }

    /// Refuses arrays whose blocks' bytes would mean something else at the other end.
    fn check_fit(&self, ours: &[Tensor], theirs: &[TensorInfo]) -> Result<()> {
        if ours.len() != theirs.len() {
            let (ours, theirs) = (ours.len(), theirs.len());
            return Err(Error::Invalid(format!(
                "the number of arrays is {theirs} in the region, and {ours} in the call"
            )));
        }
        for (index, (ours, theirs)) in ours.iter().zip(theirs).enumerate() {
            let ours = block_info(ours.info(), &[]).map_err(Error::Invalid)?;
            let theirs = block_info(theirs, &self.cuts).map_err(Error::Invalid)?;
            if !theirs.can_fill(&ours) {
                let what = if self.cuts.is_empty() { "it is" } else { "the part is" };
                return Err(Error::Invalid(format!(
                    "a block of array {index} is {ours} here, and {what} {theirs} in the region"
                )));
            }
        }
        Ok(())
    }
}

impl Batch for Blocks {
    fn select(&self, region: &RegionHandle, tensors: &[Tensor], is_write: bool) -> Result<Sides> {
        let sides = Sides {
            local: Selection::Blocks { numbers: self.local[..].into(), cuts: Vec::new() },
            remote: Selection::Blocks { numbers: self.remote[..].into(), cuts: self.cuts.clone() },
        };
        sides.check(region, tensors, "the call")?;
        self.check_fit(tensors, region.arrays())?;
        let (from, to) =
            if is_write { (&self.local, &self.remote) } else { (&self.remote, &self.local) };
        let to = to.iter().map(|&block| block..block.saturating_add(1));
        if let Some(Collision { sources: [a, b], place }) = find_collision(from, to) {
            return Err(Error::Invalid(format!(
                "blocks {a} and {b} would both be put in block {place}"
            )));
        }
        if !is_write {
            Tensor::check_disjoint(tensors)?;
        }
        Ok(sides)
    }

    fn notification(&self) -> &Option<Notification> {
        &self.notification
    }
}

impl Node {
    /// Writes `blocks` of `arrays` to the arrays of a peer's region, each to the one at its place in
    /// the list. It completes when all have landed. Everything is checked before anything moves.
    ///
    /// Dropping the operation does not stop it, and the arrays stay shared until it ends.
    pub fn write_blocks(
        &self,
        region: &RegionHandle,
        blocks: &Blocks,
        arrays: &[Tensor],
    ) -> Operation<Result<()>> {
        let started = self.start_batch(region, blocks, &mut arrays.to_vec(), true);
        Operation::new(self, self.batch_subject(region), started, operation::nothing)
    }

    /// Reads `blocks` of a peer's region into `arrays`, and returns those. They may be views of one
    /// tensor, if they have no element in common and nothing else shares it.
    ///
    /// Dropping the operation does not stop it, and the arrays are freed only when it ends.
    /// It then sends no notification, unless it had all its bytes already.
    pub fn read_blocks(
        &self,
        region: &RegionHandle,
        blocks: &Blocks,
        arrays: Vec<Tensor>,
    ) -> Operation<Result<Vec<Tensor>, Failed<Vec<Tensor>>>> {
        Operation::new(
            self,
            self.batch_subject(region),
            self.start_read(region, blocks, arrays),
            operation::own_tensors,
        )
    }
}
