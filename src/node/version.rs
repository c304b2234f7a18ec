//! Versions of named tensor sets, for ranks that fetch them when they please.

use std::fmt;

use super::{Node, Operation, operation};
use crate::{
    Error, Failed, Rank, Result, Tensor, TensorSet,
    protocol::{Handle, Lease, Outcome, Returned},
    tensor::Overlaps,
};

/// One whole version of a set of tensors, which this node serves to others for as long as the
/// value lives. Until then, the tensors are shared and cannot be written.
///
/// Dropping it stops that at once. Ranks that were fetching from here turn to the publisher or,
/// if this is the publisher, fail.
pub struct Version {
    node: Node,
    /// Taken only as the value ends.
    lease: Option<Lease>,
}

fn digest(tensors: &TensorSet) -> Result<blake3::Hash> {
    let mut hasher = blake3::Hasher::new();
    for (_, tensor) in tensors.iter() {
        tensor.for_each_part(|_, part| {
            hasher.update(part);
            Ok(())
        })?;
    }
    Ok(hasher.finalize())
}

impl Node {
    /// Offers `tensors` to every rank, present and future, as that `version` of `name`. Versions
    /// of a name must rise, and should all come from one rank.
    ///
    /// This reads every byte for a checksum, on the calling thread. So it waits for the streams of
    /// tensors that are on a GPU.
    pub fn publish(&self, name: &str, version: u64, tensors: TensorSet) -> Result<Version> {
        Tensor::order_after_callers(tensors.iter().map(|(_, tensor)| tensor))?;
        let digest = digest(&tensors)?;
        let lease =
            self.driver().try_call(|engine, _| engine.publish(name, version, &tensors, digest))?;
        Ok(Version { node: self.clone(), lease: Some(lease) })
    }

    /// Gets that `version` of `name`, or with `None` the latest, from its publisher and from the
    /// ranks that hold it. The result is one whole version, checked against the publisher's
    /// checksum on the task that awaits it.
    ///
    /// Like a receive, it waits for a name or version that has yet to be published. One that has
    /// been withdrawn or passed over is [`Error::NoSuchVersion`]. It fails with
    /// [`Error::PeerLost`] if the name's publisher is lost, or no rank is left to become that.
    ///
    /// Dropping the operation frees what it has fetched, once that is whole.
    pub fn fetch(&self, name: &str, version: impl Into<Option<u64>>) -> Operation<Result<Version>> {
        let started = self.start_fetch(name, version.into(), &mut None, Overlaps::default());
        Operation::new(self, started, |outcome, node| Ok(verified(outcome, node)?))
    }

    /// As [`fetch`](Self::fetch), into `tensors`, which must share their memory with nothing. They
    /// become the version's, and [`Version::withdraw`] returns them.
    ///
    /// Unless they have the version's names, element types and shapes, the error is
    /// [`Error::Mismatch`] and none is written. Dropping the operation loses them.
    pub fn fetch_into(
        &self,
        name: &str,
        version: impl Into<Option<u64>>,
        tensors: TensorSet,
    ) -> Operation<Result<Version, Failed<TensorSet>>> {
        self.start_fetch_into(name, version.into(), tensors, Overlaps::default())
    }

    pub(super) fn start_fetch_into(
        &self,
        name: &str,
        version: Option<u64>,
        tensors: TensorSet,
        overlaps: Overlaps,
    ) -> Operation<Result<Version, Failed<TensorSet>>> {
        let all = || tensors.iter().map(|(_, tensor)| tensor);
        let ordered = Tensor::order_after_callers(all());
        let fences = Tensor::fences(all());
        let mut into = Some(tensors);
        let started = ordered.and_then(|()| self.start_fetch(name, version, &mut into, overlaps));
        let started = started.map_err(|error| Outcome::failed(error, into));
        Operation::new(self, started, verified).after(fences)
    }

    fn start_fetch(
        &self,
        name: &str,
        version: Option<u64>,
        into: &mut Option<TensorSet>,
        overlaps: Overlaps,
    ) -> Result<Handle> {
        // Any other rank sees arrivals only while it has rank 0 as a peer.
        let expects_arrivals = self.rank() == 0 && self.0.admitter.upgrade().is_some();
        self.driver()
            .try_call(|engine, _| engine.fetch(name, version, expects_arrivals, into, overlaps))
    }
}

fn verified(outcome: Outcome, node: &Node) -> Result<Version, Failed<TensorSet>> {
    let mut lease = match outcome.unpack() {
        (Ok(()), Returned::Version(lease)) => *lease,
        (Ok(()), _) => unreachable!("a fetch ends with a version"),
        (Err(error), Returned::Set(set)) => return Err(Failed { error, returned: Some(*set) }),
        (Err(error), _) => return Err(Failed { error, returned: None }),
    };
    let published = lease.digest;
    let ours = lease.deliver(&node.driver().pool).and_then(|()| digest(&lease.tensors));
    let version = Version { node: node.clone(), lease: Some(lease) };
    match ours {
        Ok(ours) if ours == published => Ok(version),
        Ok(_) => Err(Failed { error: Error::Corrupt, returned: None }),
        Err(error) => Err(Failed { error, returned: None }),
    }
}

impl Version {
    fn lease(&self) -> &Lease {
        self.lease.as_ref().expect("the value has not ended")
    }

    /// The version's number.
    pub fn number(&self) -> u64 {
        self.lease().version
    }

    /// The rank that published it.
    pub fn publisher(&self) -> Rank {
        self.lease().publisher()
    }

    /// The tensors.
    pub fn tensors(&self) -> &TensorSet {
        &self.lease().tensors
    }

    /// Leaves a version that this node has published to the node, which keeps the latest two such
    /// of each name. An older one is withdrawn, and freed when its readers have finished.
    ///
    /// For a version that was fetched, this is the same as dropping it.
    pub fn detach(mut self) {
        let lease = self.lease.take().expect("the value has not ended");
        _ = self.node.driver().tell(|engine| engine.detach_version(lease));
    }

    /// Takes no new readers, waits for those that have started, and returns the tensors.
    ///
    /// Dropping the operation fails those readers, as dropping the version does.
    pub fn withdraw(mut self) -> Operation<Result<TensorSet>> {
        let lease = self.lease.take().expect("the value has not ended");
        let started = self.node.driver().tell(|engine| engine.withdraw(lease));
        Operation::new(&self.node, started, |outcome, node| Ok(operation::set(outcome, node)?))
    }
}

impl Drop for Version {
    fn drop(&mut self) {
        if let Some(lease) = self.lease.take() {
            _ = self.node.driver().tell(|engine| engine.release_version(lease));
        }
    }
}

impl fmt::Debug for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Version")
            .field("number", &self.number())
            .field("tensors", self.tensors())
            .finish()
    }
}
