//! All that a collective needs of its node. The simulator has its own, in virtual time.

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};

use crate::{DType, Key, Node, Rank, Result, Tensor};

/// An operation that has started. Dropping it gives it up.
pub(crate) type Started<T> = BoxFuture<'static, Result<T>>;

/// The steps are internal ones.
pub(crate) trait Transport: Send + Sync {
    fn send(&self, peer: Rank, step: u64, key: &str, tensor: &Tensor) -> Started<()>;

    fn recv(&self, peer: Rank, step: u64, key: &str, into: Option<Tensor>) -> Started<Tensor>;

    fn abort_step(&self, step: u64, reason: &str);

    /// A tensor with whatever its memory held last.
    fn alloc(&self, dtype: DType, shape: &[usize]) -> Result<Tensor>;

    /// That of the process which has `rank` now.
    fn incarnation_of(&self, rank: Rank) -> Option<u64>;

    /// Whether memory must be pinned for NICs to fill it, which costs more than a copy.
    fn pins_memory(&self) -> bool;

    /// Whether neighbours can copy straight from what [`Self::alloc`] returns.
    fn has_shm(&self) -> bool;
}

impl Transport for Node {
    fn send(&self, peer: Rank, step: u64, key: &str, tensor: &Tensor) -> Started<()> {
        self.send(peer, Key::from(key).in_internal_step(step), tensor).boxed()
    }

    fn recv(&self, peer: Rank, step: u64, key: &str, into: Option<Tensor>) -> Started<Tensor> {
        let key = Key::from(key).in_internal_step(step);
        match into {
            Some(into) => self.recv_into(peer, key, into).err_into().boxed(),
            None => self.recv(peer, key).boxed(),
        }
    }

    fn abort_step(&self, step: u64, reason: &str) {
        self.abort_internal_step(step, reason);
    }

    fn alloc(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.alloc_unfilled(dtype, shape)
    }

    fn incarnation_of(&self, rank: Rank) -> Option<u64> {
        self.incarnation_of(rank)
    }

    fn pins_memory(&self) -> bool {
        self.pins_memory()
    }

    fn has_shm(&self) -> bool {
        self.has_shm()
    }
}
