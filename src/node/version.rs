//! A rank's hold on a version that it has published or fetched.

use std::{collections::HashMap, fmt};

use smol_str::SmolStr;

use super::{Node, Operation, operation};
use crate::{
    Error, OperationKind, Rank, Result, Shard, Subject, TensorSet,
    protocol::{Lease, OpId},
};

/// What this node has of one version of a set of tensors. It serves that to others for as long as
/// the value lives. Until then, the tensors are shared and cannot be written.
///
/// Dropping it stops that at once. Ranks that were fetching from here turn to another source, or
/// fail if there is none.
pub struct Version {
    node: Node,
    /// The name, if we have published it.
    published: Option<SmolStr>,
    /// Taken only as the value ends.
    lease: Option<Lease>,
}

/// Fails if a shard is described that the set lacks.
pub(super) fn check_shards(shards: &HashMap<String, Shard>, tensors: &TensorSet) -> Result<()> {
    match shards.keys().find(|name| tensors.get(name).is_none()) {
        Some(name) => Err(Error::Invalid(format!("the set has no tensor for the shard {name:?}"))),
        None => Ok(()),
    }
}

impl Version {
    pub(super) fn new(node: &Node, published: Option<&str>, lease: Lease) -> Self {
        Self { node: node.clone(), published: published.map(SmolStr::from), lease: Some(lease) }
    }

    pub(super) fn lease(&self) -> &Lease {
        self.lease.as_ref().expect("the value has not ended")
    }

    fn subject(&self, operation: OperationKind) -> Subject {
        Subject::named(operation, self.published.as_deref().unwrap_or_default())
    }

    pub(crate) fn has_readers(&self) -> bool {
        self.node.driver().tell(|engine| engine.has_readers(self.lease())).unwrap_or(false)
    }

    /// The version's number.
    pub fn number(&self) -> u64 {
        self.lease().version
    }

    /// The rank that published it, or the lowest of those that did.
    pub fn publisher(&self) -> Rank {
        self.lease().publisher
    }

    /// Stands for the process of that [`publisher`](Self::publisher), and is the same on every node.
    /// A restarted publisher may use its numbers again, but has a new origin.
    pub fn origin(&self) -> u64 {
        self.lease().incarnation
    }

    /// The tensors, or their snapshots if those were published.
    pub fn tensors(&self) -> &TensorSet {
        &self.lease().tensors
    }

    /// Waits until all of its ranks have published it, and fails as a fetch would if their parts do
    /// not fit. Dropping the operation has no effect.
    pub fn ready(&self) -> Operation<Result<()>> {
        let started = match &self.published {
            Some(name) => self.node.driver().try_call(|engine, _| engine.probe(name, self.lease())),
            None => Ok(OpId::succeeded().into()),
        };
        Operation::new(
            &self.node,
            self.subject(OperationKind::Publish),
            started,
            operation::nothing,
        )
    }

    /// Leaves a version that this node has published to the node, which keeps the latest two such
    /// of each name. An older one is withdrawn, and freed when its readers have finished.
    ///
    /// For a version that was fetched, this is the same as dropping it.
    pub fn detach(mut self) {
        let lease = self.lease.take().expect("the value has not ended");
        _ = self.node.driver().tell(|engine| engine.detach_version(lease));
    }

    /// Takes no new readers, waits for those that have started, and returns the tensors. A rank that
    /// has only fetched it waits for the chunks under way, and its readers go on from others.
    ///
    /// Dropping the operation fails those readers, as dropping the version does.
    pub fn withdraw(mut self) -> Operation<Result<TensorSet>> {
        let lease = self.lease.take().expect("the value has not ended");
        let started = self.node.driver().tell(|engine| engine.withdraw(lease));
        let subject = self.subject(OperationKind::Withdraw);
        Operation::new(&self.node, subject, started, |outcome, node| {
            Ok(operation::set(outcome, node)?)
        })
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
