//! The callers' side of regions and versions: memory that peers use with no call by its owner.

use super::{Engine, Handle, Kind};
use crate::{
    Error, Result, Tensor, TensorSet, limits,
    protocol::{
        Base, FetchRequest, Lease, Owner, PageBatch, PublishRequest, share::regions::Landed,
    },
    tensor::Exposed,
};

impl Engine {
    /// Takes the tensors, unless it fails.
    pub fn expose(&mut self, tensors: &mut Vec<Tensor>, is_writable: bool) -> Result<u64> {
        self.check_usable()?;
        self.regions.expose(tensors, is_writable)
    }

    /// Us, as the handles of our regions name us.
    pub fn as_owner(&self) -> Owner {
        let incarnation = self.roster().ours().incarnation;
        Owner { rank: self.cx.me, incarnation, address: self.address().clone() }
    }

    pub fn exposed(&self, region: u64) -> &Exposed {
        self.regions.exposed(region)
    }

    pub fn revoke(&mut self, region: u64) -> Handle {
        let op = self.cx.ops.start();
        self.regions.revoke(region, op, &mut self.cx);
        Handle { op, kind: Kind::Revoke { region } }
    }

    /// Starts a batch between `tensors` and a peer's region. Takes the tensors, unless it fails.
    /// Our side of the batch must have passed its check.
    pub fn access(
        &mut self,
        owner: &Owner,
        batch: PageBatch,
        tensors: &mut Vec<Tensor>,
    ) -> Result<Handle> {
        let is_read = !batch.access.is_write;
        self.check_usable()?;
        let owner = self.reach_owner(owner)?;
        self.cx.links.check_staying(owner)?;
        if let Some((key, _)) = &batch.notification {
            self.check_keyed(owner, key)?;
            self.cx.check_open(key.step, owner)?;
        }
        let exposed = Exposed::open(tensors, is_read)?;
        let payload = exposed.payload(&batch.local, is_read)?;
        let op = self.cx.ops.start();
        if payload.len() == 0 {
            drop(payload);
            self.cx.ops.set_aside(op, exposed.reclaim().filter(|_| is_read).into());
            self.finish_batch(Landed { op, owner, is_read, notification: batch.notification });
            return Ok(op.into());
        }
        let number = self.regions.start(op, owner, batch, exposed, payload, &mut self.cx);
        Ok(Handle { op, kind: if is_read { Kind::Read(number) } else { Kind::Lasting } })
    }

    /// What remains of the batch is a send at most.
    pub(super) fn finish_batch(&mut self, Landed { op, owner, is_read, notification }: Landed) {
        let Some((key, tensor)) = notification else { return self.cx.ops.finish(op, Ok(())) };
        if let Err(error) =
            self.cx.check_open(key.step, owner).and(self.cx.links.check_staying(owner))
        {
            return self.cx.ops.finish(op, error);
        }
        if !is_read {
            return self.enqueue(op, owner, key, &tensor, None);
        }
        // A read that waited for its notification to be taken could time out, and yet notify.
        self.cx.ops.finish(op, Ok(()));
        let send = self.cx.ops.start();
        self.cx.ops.detach(send);
        self.enqueue(send, owner, key, &tensor, None);
    }

    /// What a delta of `name` would be found from.
    pub fn base(&self, name: &str) -> Option<Base> {
        self.versions.base(name)
    }

    pub fn publish(&mut self, name: &str, version: u64, request: PublishRequest) -> Result<Lease> {
        self.check_usable()?;
        Error::check_limit(name.len(), limits::TEXT, "bytes in a name")?;
        self.versions.publish(name.into(), version, request, &mut self.cx)
    }

    /// With `expects_arrivals`, it waits for a publisher even when every peer has gone. It takes the
    /// tensors to be filled, unless it fails.
    pub fn fetch(
        &mut self,
        name: &str,
        request: FetchRequest,
        into: &mut Option<TensorSet>,
        expects_arrivals: bool,
    ) -> Result<Handle> {
        self.check_usable()?;
        Error::check_limit(name.len(), limits::TEXT, "bytes in a name")?;
        into.as_mut().map_or(Ok(()), TensorSet::check_writable)?;
        let op = self.cx.ops.start();
        let id = self.versions.fetch(
            op,
            name.into(),
            request,
            into.take(),
            expects_arrivals,
            &mut self.cx,
        );
        Ok(Handle { op, kind: Kind::Fetch(id) })
    }

    /// Waits for the version of `name` that the lease is on to exist.
    pub fn probe(&mut self, name: &str, lease: &Lease) -> Result<Handle> {
        self.check_usable()?;
        let op = self.cx.ops.start();
        let id = self.versions.probe(op, name.into(), lease.version, lease.publisher, &mut self.cx);
        Ok(Handle { op, kind: Kind::Fetch(id) })
    }

    /// Whether anybody has asked for chunks of the lease, and has yet to get them.
    pub fn has_readers(&self, lease: &Lease) -> bool {
        self.versions.has_readers(lease.holding)
    }

    /// Ends the lease. The caller gets its tensors back when the version's readers end.
    pub fn withdraw(&mut self, Lease { holding, tensors, .. }: Lease) -> Handle {
        let op = self.cx.ops.start();
        self.cx.ops.set_aside(op, Some(tensors).into());
        self.versions.withdraw(holding, op, &mut self.cx);
        Handle { op, kind: Kind::Withdraw(holding) }
    }

    /// Leaves a version that we publish to us, until later ones take its place.
    pub fn detach_version(&mut self, lease: Lease) {
        self.versions.detach(lease.holding, &mut self.cx);
    }

    /// Ends the lease, and waits for no reader.
    pub fn release_version(&mut self, lease: Lease) {
        self.versions.release(lease.holding, &mut self.cx);
    }
}
