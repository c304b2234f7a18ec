//! A process's handle on its job.

mod any_source;
mod batch;
mod bindings;
mod blobs;
mod blocks;
mod fetch;
pub mod foreign;
mod group;
mod joining;
mod key;
mod members;
mod operation;
mod pages;
mod peers;
mod publish;
mod region;
mod registration;
mod tasks;
mod version;

use std::{collections::HashMap, fmt, net::SocketAddr, sync::Arc};

pub use any_source::RecvAny;
pub use blocks::Blocks;
pub use fetch::{Fetch, FetchFailed};
pub use group::Group;
pub(crate) use group::GroupMember;
pub use key::{Key, RequestId};
pub(crate) use members::{Distance, Process};
pub use operation::Operation;
pub use pages::Pages;
pub use publish::Publish;
pub use region::{Access, BlockRegion, Region, RegionHandle};
pub(crate) use tasks::Task;
pub use version::Version;

use crate::{
    DType, Device, Error, Failed, OperationKind, Rank, Report, Result, Subject, Tensor, TensorInfo,
    config::Settings,
    driver::{Driver, Parts},
    join::JoinRole,
    observe::Observer,
    protocol::{Handle, Member, OwnedKey, Step},
};

/// A process's handle on its job, from [`join`](crate::join), or a node with none, from
/// [`start`](crate::start). Clones are the same node.
///
/// Operations start when they are called, and any number can be in flight. None waits for a peer
/// that is dead, frozen or cut off: it fails with [`Error::PeerLost`] within the peer timeout. A
/// peer that is only busy is waited for, until the caller's own [`Operation::timeout`].
///
/// Dropping the last clone, or exiting, closes the node. That waits for completed sends to reach
/// their peers, but unlike [`close`](Self::close) it gives up the unfinished ones.
#[derive(Clone)]
pub struct Node(Arc<Inner>);

struct Inner {
    driver: Arc<Driver>,
    rank: Rank,
    member: Member,
    address: Arc<[u8]>,
    settings: Arc<Settings>,
    role: JoinRole,
    listening: parking_lot::Mutex<Option<SocketAddr>>,
    report: Report,
    observer: Observer,
    runner: Arc<tasks::Runner>,
    /// By a group's digest, how many collectives it has had.
    turns: parking_lot::Mutex<HashMap<u64, u64>>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        // A forked child must free nothing: the driver has the handle of a thread that it lacks.
        if self.driver.check().is_err() {
            std::mem::forget(self.driver.clone());
        } else {
            self.runner.close();
        }
        self.driver.shut_down();
    }
}

impl Node {
    pub(crate) fn start(
        parts: Parts,
        report: Report,
        settings: Arc<Settings>,
        role: JoinRole,
    ) -> Result<Self> {
        let rank = parts.roster.me;
        let member = parts.roster.ours().clone();
        let driver = Driver::start(parts)?;
        let address = driver.tell(|engine| engine.address().clone())?;
        let observer =
            Observer::start(&driver, rank, &settings).inspect_err(|_| driver.shut_down())?;
        let listening = Default::default();
        Ok(Self(Arc::new(Inner {
            driver,
            rank,
            member,
            address,
            settings,
            role,
            listening,
            report,
            observer,
            runner: Arc::default(),
            turns: Default::default(),
        })))
    }

    fn driver(&self) -> &Driver {
        &self.0.driver
    }

    /// Fails in a forked child.
    pub(crate) fn check(&self) -> Result<()> {
        self.driver().check()
    }

    /// This process's number in the job. With no job it is 0, unless it has chosen another.
    pub fn rank(&self) -> Rank {
        self.0.rank
    }

    /// How many ranks started the job.
    pub fn world_size(&self) -> u32 {
        self.0.settings.world_size
    }

    /// Which provider and NICs this node uses, and why.
    pub fn report(&self) -> &Report {
        &self.0.report
    }

    /// The traffic and health of each peer and path, and the operations that are waiting. It takes
    /// time in proportion to those, during which the node does nothing else.
    pub fn stats(&self) -> Result<crate::Stats> {
        self.driver().stats()
    }

    /// The node's figures in Prometheus's text format. Operations are timed from the first call on,
    /// or from the start with [`Config::metrics`](crate::Config::metrics).
    pub fn metrics(&self) -> Result<String> {
        let stats = self.stats()?;
        self.driver().start_timing();
        Ok(self.0.observer.metrics.render(&stats))
    }

    /// A tensor of zeros in the node's pool, which is the fastest memory to send from and receive
    /// into.
    pub fn alloc(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let info = TensorInfo::new(dtype, shape)?;
        Tensor::over(self.driver().pool.alloc_zeroed(info.byte_len())?, info)
    }

    /// As [`alloc`](Self::alloc), with whatever the memory held last.
    pub(crate) fn alloc_unfilled(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Tensor::pooled(&self.driver().pool, TensorInfo::new(dtype, shape)?)
    }

    /// A tensor of zeros on a GPU.
    pub fn alloc_on(&self, device: Device, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.check()?;
        Tensor::zeroed_on(device, TensorInfo::new(dtype, shape)?)
    }

    /// Sends `tensor` to `peer` under `key`. Each peer and key is first in, first out.
    ///
    /// The send completes when the tensor can be written again: at once for a small one, unless
    /// the peer already holds 4 MiB that it has not received, and otherwise when the peer has
    /// received it. So two ranks that both send must start their receives before they wait.
    ///
    /// A send to this node's own rank copies the tensor, and completes at once.
    ///
    /// Dropping the operation does not recall the tensor, which stays shared until it is taken.
    pub fn send(&self, peer: Rank, key: impl Into<Key>, tensor: &Tensor) -> Operation<Result<()>> {
        let Key(key) = key.into();
        if peer == self.rank() {
            let started = self.send_to_self(&key, tensor);
            let subject = Subject::keyed(OperationKind::Send, peer, key);
            return Operation::new(self, subject, started, operation::nothing).sending(tensor);
        }
        if tensor.device().is_some()
            && let Err(error) = Tensor::order_after_callers([tensor])
        {
            let subject = Subject::keyed(OperationKind::Send, peer, key);
            return Operation::new(self, subject, Err(error), operation::nothing);
        }
        let started =
            self.driver().try_call(|engine, rails| engine.send(peer, &key, tensor, rails));
        let subject = Subject::keyed(OperationKind::Send, peer, key);
        Operation::new(self, subject, started, operation::nothing).sending(tensor)
    }

    #[cold]
    fn send_to_self(&self, key: &OwnedKey, tensor: &Tensor) -> Result<Handle> {
        let mut copy = Tensor::pooled(&self.driver().pool, tensor.info().clone())?;
        copy.copy_from(tensor)?;
        self.driver().try_call(|engine, _| engine.send_to_self(key, copy))
    }

    /// Receives the next tensor that `peer` sends under `key`, with the sender's type and shape.
    ///
    /// Dropping the operation loses nothing: its tensor goes to the next receive of that key.
    pub fn recv(&self, peer: Rank, key: impl Into<Key>) -> Operation<Result<Tensor>> {
        self.start_recv_new(None, peer, key.into())
    }

    /// As [`recv`](Self::recv), into `tensor`, which must share its memory with nothing.
    ///
    /// If the sender's type or shape differs, the error is [`Error::Mismatch`], `tensor` comes
    /// back untouched, and the sender's can still be received. Gaps between the elements of a
    /// strided tensor are never written.
    ///
    /// Dropping the operation loses nothing but `tensor`.
    pub fn recv_into(
        &self,
        peer: Rank,
        key: impl Into<Key>,
        tensor: Tensor,
    ) -> Operation<Result<Tensor, Failed<Tensor>>> {
        self.start_recv_into(None, peer, key.into(), tensor)
    }

    /// A new id for [`recv_as`](Self::recv_as). Use it before about 130,000 later receives have
    /// started, or it expires. Once in use, it never does.
    pub fn request_id(&self) -> RequestId {
        RequestId { incarnation: self.0.member.incarnation, counter: self.driver().ids.mint() }
    }

    /// As [`recv`](Self::recv), but safe to repeat. A repeat with the same `id` joins the receive
    /// in progress, gets the result that nobody has collected, or fails at once with
    /// [`Error::DuplicateRequest`]. It never takes the next tensor.
    ///
    /// Dropping the operation leaves the request in its place in line, and its tensor is kept for
    /// a repeat until its step ends or it is [cancelled](Self::cancel).
    pub fn recv_as(
        &self,
        id: RequestId,
        peer: Rank,
        key: impl Into<Key>,
    ) -> Operation<Result<Tensor>> {
        self.start_recv_new(Some(id), peer, key.into())
    }

    /// As [`recv_into`](Self::recv_into), but safe to repeat like [`recv_as`](Self::recv_as).
    /// The request keeps its first tensor; a repeat can bring another like it, or use `recv_as`.
    pub fn recv_into_as(
        &self,
        id: RequestId,
        peer: Rank,
        key: impl Into<Key>,
        tensor: Tensor,
    ) -> Operation<Result<Tensor, Failed<Tensor>>> {
        self.start_recv_into(Some(id), peer, key.into(), tensor)
    }

    /// Ends the request `id`. If it has a tensor that nobody has collected, that goes to the next
    /// receive of its key. Operations that wait on it fail with [`Error::DuplicateRequest`].
    pub fn cancel(&self, id: RequestId) -> Result<()> {
        let id = self.counter(id)?;
        self.driver().tell(|engine| engine.cancel(id))
    }

    fn counter(&self, id: RequestId) -> Result<u64> {
        if id.incarnation != self.0.member.incarnation {
            return Err(Error::Invalid("the request id is another node's".into()));
        }
        Ok(id.counter)
    }

    fn start_recv(
        &self,
        id: Option<RequestId>,
        peer: Rank,
        Key(key): &Key,
        into: &mut Option<Tensor>,
    ) -> Result<Handle> {
        let id = id.map(|id| self.counter(id)).transpose()?;
        self.driver().try_call(|engine, _| engine.recv(peer, key, id, into))
    }

    fn start_recv_new(
        &self,
        id: Option<RequestId>,
        peer: Rank,
        key: Key,
    ) -> Operation<Result<Tensor>> {
        let started = self.start_recv(id, peer, &key, &mut None);
        let subject = Subject::keyed(OperationKind::Recv, peer, key.0);
        Operation::new(self, subject, started, operation::new_tensor)
    }

    fn start_recv_into(
        &self,
        id: Option<RequestId>,
        peer: Rank,
        key: Key,
        tensor: Tensor,
    ) -> Operation<Result<Tensor, Failed<Tensor>>> {
        let is_on_device = tensor.device().is_some();
        let mut into = Some(tensor);
        if is_on_device {
            return self.start_recv_into_device(id, peer, key, into);
        }
        let started = self.start_recv(id, peer, &key, &mut into);
        let subject = Subject::keyed(OperationKind::Recv, peer, key.0);
        Operation::new(self, subject, started, operation::own_tensor).with_spare(into)
    }

    #[inline(never)]
    fn start_recv_into_device(
        &self,
        id: Option<RequestId>,
        peer: Rank,
        key: Key,
        mut into: Option<Tensor>,
    ) -> Operation<Result<Tensor, Failed<Tensor>>> {
        let ordered = Tensor::order_after_callers(&into);
        let fences = Tensor::fences(&into);
        let started = ordered.and_then(|()| self.start_recv(id, peer, &key, &mut into));
        let subject = Subject::keyed(OperationKind::Recv, peer, key.0);
        Operation::new(self, subject, started, operation::own_tensor).with_spare(into).after(fences)
    }

    /// Ends `step` between this rank and every other. On both sides, its pending and later
    /// operations fail with [`Error::StepEnded`], and its undelivered tensors are freed. That
    /// includes this rank's part in [its broadcasts](Self::broadcast_step).
    pub fn abort_step(&self, step: u64, reason: &str) {
        self.end_step(Step::callers(step), reason);
    }

    /// As [`abort_step`](Self::abort_step), for [internal](Key::in_internal_step) keys.
    pub(crate) fn abort_internal_step(&self, step: u64, reason: &str) {
        self.end_step(Step::internal(step), reason);
    }

    fn end_step(&self, step: Step, reason: &str) {
        // A forked child has no steps to end.
        _ = self.driver().tell(|engine| engine.end_step(step, reason));
    }

    /// As [`abort_step`](Self::abort_step), for a step that is over. Call it once the peers have
    /// received what they need of it.
    pub fn close_step(&self, step: u64) {
        self.abort_step(step, "closed");
    }

    /// Leaves the job. Pending receives, fetches and batches of pages fail with [`Error::Closed`],
    /// as do broadcasts from other roots. Peers' operations that need this rank fail with
    /// [`Loss::Left`](crate::Loss::Left).
    ///
    /// It completes when this rank's own sends and broadcasts have, and the peers hold the small
    /// tensors that they have yet to receive. It fails if a peer may have been left without a
    /// tensor whose send had completed or been dropped.
    ///
    /// Dropping the operation does not stop it.
    pub fn close(&self) -> Operation<Result<()>> {
        let started = self.driver().tell(|engine| engine.close());
        Operation::new(self, Subject::of(OperationKind::Close, None), started, operation::nothing)
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank(), self.world_size())
    }
}
