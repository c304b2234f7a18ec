//! Ranks that broadcast among themselves.

use super::{Node, Operation};
use crate::{Failed, Rank, TensorSet, protocol::Members};

/// Some of a job's ranks, made by [`Node::group`]. A group is known by the processes that have
/// those ranks at the time, so making one takes no communication, and two alike are the same.
#[derive(Clone, Debug)]
pub struct Group {
    pub(super) node: Node,
    pub(super) members: Members,
}

impl Group {
    /// The group's ranks, in order.
    pub fn ranks(&self) -> &[Rank] {
        &self.members.ranks
    }

    /// As [`Node::broadcast`], among this group's ranks. `root` is a rank of the job.
    pub fn broadcast(
        &self,
        root: Rank,
        tensors: impl Into<Option<TensorSet>>,
    ) -> Operation<Result<TensorSet, Failed<TensorSet>>> {
        self.node.broadcast_among(Ok(&self.members), root, tensors.into())
    }
}
