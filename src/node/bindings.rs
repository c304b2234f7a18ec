//! What a binding needs in order to keep the promises for callers that can be interrupted at any
//! point, and that go on using their arrays afterwards. Users see these in [`foreign`](super::foreign).

use std::{
    fmt,
    sync::{Arc, atomic::AtomicBool},
};

use super::{
    Fetch, FetchFailed, Group, Key, Node, Operation, RequestId, Version, group::Broadcasting,
};
use crate::{
    Error, Rank, Result, Tensor, TensorSet,
    protocol::{Arrays, BroadcastRequest, FetchRequest, Filled, Handle, Matching, OpId, Receipt},
    tensor::{Payload, Placeholders},
};

/// Acts on an operation from outside its future.
///
/// Dropping this takes back the memory that the operation sends from. If it has yet to finish, it
/// goes on from a copy, which is made on the dropping thread.
pub struct Control {
    node: Node,
    handle: Handle,
}

impl Control {
    /// There is none for an operation that ended as it started.
    pub fn of<T>(operation: &Operation<T>) -> Option<Self> {
        let handle = operation.handle().filter(|handle| handle.op != OpId::succeeded())?;
        Some(Self { node: operation.node.clone(), handle })
    }

    /// Says that a wait has ended without a result, and takes back the memory as dropping does.
    /// The operation can still be waited for, and a broadcast can be repeated.
    pub fn interrupt(&self) {
        // A forked child has no operations.
        _ = self.node.driver().tell(|engine| engine.interrupt(self.handle));
        self.take_back();
    }

    /// Comes before a timeout is raised. If it says so, the operation has just ended, and the
    /// caller must have that result instead.
    pub fn must_collect(&self) -> bool {
        matches!(self.node.driver().tell(|engine| engine.must_collect(self.handle)), Ok(true))
    }

    fn take_back(&self) {
        let (driver, op) = (self.node.driver(), self.handle.op);
        if let Ok(Some(lent)) = driver.tell(|engine| engine.lent(op)) {
            let copy = lent.snapshot(&driver.pool);
            _ = driver.tell(|engine| engine.end_loan(op, copy));
        }
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.take_back();
    }
}

/// A broadcast whose result can be put back, if that never reaches the caller.
#[derive(Debug)]
pub struct BroadcastReceipt {
    node: Node,
    receipt: Receipt,
}

impl BroadcastReceipt {
    /// There is none for a broadcast that was refused.
    pub fn of(broadcast: &Broadcasting) -> Option<Self> {
        let (node, handle) = (broadcast.node.clone(), broadcast.handle()?);
        let Ok(Some(receipt)) = node.driver().tell(|engine| engine.receipt(handle)) else {
            return None;
        };
        Some(Self { node, receipt })
    }

    /// Makes it as if the broadcast had been given up just before it ended. It keeps a copy.
    pub fn put_back(self, result: Result<TensorSet>) -> Result<()> {
        let copy = |(name, tensor)| Ok((name, copy(&self.node, &tensor)?));
        let result = result.and_then(|set| set.into_iter().map(copy).collect());
        self.node.driver().tell(|engine| engine.put_back_broadcast(self.receipt, result))
    }
}

/// Starts a broadcast whose `tensors` stand in for those `arrays`.
pub fn broadcast(
    group: &Group,
    matching: Matching,
    root: Rank,
    tensors: Option<TensorSet>,
    arrays: Arrays,
) -> Broadcasting {
    group.start(matching, root, tensors, arrays)
}

/// As [`Node::fetch_into`]. It sets `is_written` before its first write, so that a caller that has
/// dropped it can tell whether the tensors are as they were.
pub fn fetch_into(
    node: &Node,
    name: &str,
    fetch: Fetch,
    tensors: TensorSet,
    placeholders: Placeholders,
    is_written: Arc<AtomicBool>,
) -> Operation<Result<Version, FetchFailed>> {
    node.start_fetch_into(name, FetchRequest { placeholders, is_written, ..fetch.0 }, tensors)
}

/// Copies tensors that `came` from `peer` to others, as a [`broadcast`] would have filled those.
pub fn fill(
    node: &Node,
    came: TensorSet,
    peer: Rank,
    into: TensorSet,
    arrays: Arrays,
) -> Result<TensorSet> {
    Tensor::order_after_callers(into.iter().map(|(_, tensor)| tensor))?;
    Filled::copy(came, peer, into, arrays, &node.driver().pool)
}

/// The bytes of `tensors`, one after another in the pool. It waits for their streams.
pub fn concatenate(node: &Node, tensors: Vec<Tensor>) -> Result<Tensor> {
    Tensor::order_after_callers(&tensors)?;
    Payload::source(tensors).snapshot(&node.driver().pool)
}

/// Takes this rank's turn in a broadcast that it cannot start, and tells its peers the `reason`.
pub fn refuse_broadcast(group: &Group, matching: Matching, root: Rank, reason: &str) -> Result<()> {
    let request = BroadcastRequest::new(&group.members, matching, root);
    let error = Error::Invalid(reason.into());
    group.node.driver().tell(|engine| engine.refuse_broadcast(&request, &error))
}

/// The [tag](Tensor::with_tag) of what a finished receive was sent, even if it filled its own.
pub fn sent_tag<T>(receive: &Operation<T>) -> u8 {
    receive.sent_tag()
}

/// Makes it as if the receive that got `tensor` had been given up just before. It keeps a copy.
pub fn put_back(
    node: &Node,
    peer: Rank,
    key: &Key,
    id: Option<RequestId>,
    tensor: &Tensor,
) -> Result<()> {
    let (id, tensor) = (id.map(|id| node.counter(id)).transpose()?, copy(node, tensor)?);
    node.driver().try_call(|engine, _| engine.put_back(peer, &key.0, id, tensor))
}

/// A contiguous copy in the pool, with the same tag. It waits for the stream of a tensor on a GPU.
pub fn copy(node: &Node, tensor: &Tensor) -> Result<Tensor> {
    Ok(concatenate(node, vec![tensor.clone()])?.described_as(tensor.info().clone()))
}

impl fmt::Debug for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Control").field("node", &self.node).finish_non_exhaustive()
    }
}
