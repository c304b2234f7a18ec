//! The callers' side of regions and versions: memory that peers use with no call by its owner.

use super::{Engine, Handle, Kind};
use crate::{
    Error, Rank, Result, Tensor, TensorSet, limits,
    protocol::{Lease, Notification, OpId, PageBatch, ops::filled::Destination},
    tensor::{Exposed, Overlaps},
};

impl Engine {
    fn check_usable(&self) -> Result<()> {
        self.cx.check_open(None, self.cx.me)?;
        self.cx.ops.check_room()
    }

    /// Takes the tensor, unless it fails.
    pub fn expose(&mut self, tensor: &mut Option<Tensor>, is_writable: bool) -> Result<u64> {
        self.check_usable()?;
        self.regions.expose(tensor, is_writable)
    }

    pub fn exposed(&self, region: u64) -> &Exposed {
        self.regions.exposed(region)
    }

    pub fn revoke(&mut self, region: u64) -> Handle {
        let op = self.cx.ops.start();
        self.regions.revoke(region, op, &mut self.cx);
        Handle { op, kind: Kind::Revoke { region } }
    }

    /// Starts a batch between `tensor` and a peer's region. Takes the tensor, unless it fails.
    pub fn access(&mut self, batch: PageBatch, tensor: &mut Option<Tensor>) -> Result<Handle> {
        let owner = batch.owner;
        let is_read = !batch.access.is_write;
        self.check_usable()?;
        self.check_peer(owner)?;
        if self.cx.links.roster.member(owner).incarnation != batch.incarnation {
            return Err(Error::StaleHandle { peer: owner });
        }
        self.cx.links.check_staying(owner)?;
        if let Some((key, _)) = &batch.notification {
            self.check_keyed(owner, key)?;
            self.cx.check_open(key.step, owner)?;
        }
        let exposed = Exposed::open(tensor, is_read)?;
        let op = self.cx.ops.start();
        if batch.local.is_empty() {
            self.cx.ops.set_aside(op, exposed.reclaim().filter(|_| is_read).into());
            self.finish_batch(op, owner, batch.notification);
        } else {
            let payload = exposed.payload(&batch.local, is_read)?;
            self.regions.start(op, batch, exposed, payload, &mut self.cx);
        }
        Ok(op.into())
    }

    /// Every byte of a batch has landed, so what remains of it is a send at most.
    pub(super) fn finish_batch(
        &mut self,
        op: OpId,
        owner: Rank,
        notification: Option<Notification>,
    ) {
        let Some((key, tensor)) = notification else { return self.cx.ops.finish(op, Ok(())) };
        match self.cx.check_open(key.step, owner).and(self.cx.links.check_staying(owner)) {
            Ok(()) => self.enqueue(op, owner, key, &tensor, None),
            Err(error) => self.cx.ops.finish(op, error),
        }
    }

    pub fn publish(
        &mut self,
        name: &str,
        version: u64,
        tensors: &TensorSet,
        digest: blake3::Hash,
    ) -> Result<Lease> {
        self.check_usable()?;
        Error::check_limit(name.len(), limits::TEXT, "bytes in a name")?;
        self.versions.publish(name.into(), version, tensors, digest, &mut self.cx)
    }

    /// With `expects_arrivals`, it waits for a publisher even when every peer has gone. It takes the
    /// tensors to be filled, unless it fails.
    pub fn fetch(
        &mut self,
        name: &str,
        version: Option<u64>,
        expects_arrivals: bool,
        into: &mut Option<TensorSet>,
        overlaps: Overlaps,
    ) -> Result<Handle> {
        self.check_usable()?;
        Error::check_limit(name.len(), limits::TEXT, "bytes in a name")?;
        let Destination { tensors, overlaps, .. } = Destination::take(into, overlaps)?;
        let op = self.cx.ops.start();
        self.cx.ops.set_aside(op, tensors.into());
        self.versions.fetch(op, name.into(), version, expects_arrivals, overlaps, &mut self.cx);
        Ok(op.into())
    }

    /// Ends the lease. The caller gets its tensors back when the version's readers end.
    pub fn withdraw(&mut self, lease: Lease) -> Handle {
        let (id, tensors) = lease.end();
        let op = self.cx.ops.start();
        self.cx.ops.set_aside(op, Some(tensors).into());
        self.versions.withdraw(id, op, &mut self.cx);
        Handle { op, kind: Kind::Withdraw(id) }
    }

    /// Leaves a version that we publish to us, until later ones take its place.
    pub fn detach_version(&mut self, lease: Lease) {
        self.versions.detach(lease, &mut self.cx);
    }

    /// Ends the lease, and waits for no reader.
    pub fn release_version(&mut self, lease: Lease) {
        let (id, _) = lease.end();
        self.versions.drop_if_unused(id, &mut self.cx);
    }
}
