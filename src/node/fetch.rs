//! Fetching versions, into new tensors or into any shards.

use std::sync::Arc;

use super::{Node, Operation, Version};
use crate::{
    Error, OperationKind, Result, Shard, Subject, Tensor, TensorSet,
    protocol::{FetchRequest, Handle, Outcome, Returned, Wanted},
};

/// What [`Node::fetch_into`] fetches. A number converts to that version, and `None` to the latest.
///
/// ```no_run
/// # use railcast::*;
/// # async fn example(node: &Node, current: Version) -> Result<()> {
/// let options = Fetch::following(&current).base(current.number());
/// let options = options.shard("w", Shard::at(&[0, 384]));
/// let next = node.fetch_into("policy", options, current.withdraw().await?).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Fetch(pub(super) FetchRequest);

/// Why a fetch into the caller's tensors has failed, and what has become of those.
#[derive(Debug, thiserror::Error)]
#[error("{error}{}", if *is_incomplete { "; the tensors are incomplete" } else { "" })]
#[non_exhaustive]
pub struct FetchFailed {
    /// Why it failed.
    pub error: Error,
    /// The tensors. Only a forked child does not get them back.
    pub returned: Option<TensorSet>,
    /// Whether some of them may have been written. If not, they are as they were.
    pub is_incomplete: bool,
}

impl Fetch {
    fn of(wanted: Wanted) -> Self {
        Self(FetchRequest { wanted, ..FetchRequest::default() })
    }

    /// The latest version.
    pub fn latest() -> Self {
        Self::of(Wanted::Latest)
    }

    /// The latest version, as soon as that is above `known`.
    pub fn after(known: u64) -> Self {
        Self::of(Wanted::After(known))
    }

    /// As [`Self::after`] that version's number. But if its lowest publisher has been restarted, the
    /// latest of the new process, which may have gone back to an earlier number.
    pub fn following(known: &Version) -> Self {
        let mut fetch = Self::after(known.number());
        fetch.0.numbered_by = Some((known.publisher(), known.lease().incarnation));
        fetch
    }

    /// Says that the tensors hold `version`. If the one that is fetched is a
    /// [delta](super::Publish::delta) from that, only changes travel. A wrong base costs only time.
    pub fn base(mut self, version: u64) -> Self {
        self.0.base = Some(version);
        self
    }

    /// Says that the set's tensor of that `name` is a shard.
    pub fn shard(mut self, name: impl Into<String>, shard: Shard) -> Self {
        self.0.shards.insert(name.into(), shard);
        self
    }
}

impl<T: Into<Option<u64>>> From<T> for Fetch {
    fn from(version: T) -> Self {
        Self::of(version.into().map_or(Wanted::Latest, Wanted::Exactly))
    }
}

impl From<FetchFailed> for Error {
    fn from(failed: FetchFailed) -> Self {
        failed.error
    }
}

impl Node {
    /// Gets that `version` of `name`, or with `None` the latest, from its publishers and from the
    /// ranks that hold it. The result is one whole version, checked against its checksums.
    ///
    /// Like a receive, it waits for a name or version that has yet to be published. One that has
    /// been withdrawn or passed over is [`Error::NoSuchVersion`]. It fails with
    /// [`Error::PeerLost`] if it needs a publisher that is lost, or no rank is left to become one.
    ///
    /// Dropping the operation ends the fetch.
    pub fn fetch(&self, name: &str, version: impl Into<Fetch>) -> Operation<Result<Version>> {
        let started = self.start_fetch(name, version.into().0, &mut None);
        let subject = Subject::named(OperationKind::Fetch, name);
        Operation::new(self, subject, started, |outcome, node| Ok(conclude(outcome, node)?))
    }

    /// As [`fetch`](Self::fetch), but it fills `tensors` and gets nothing else. They may share memory
    /// only with each other. They become the version's, and [`Version::withdraw`] returns them.
    ///
    /// Each needs the shape that was published under its name, unless it is a [shard](Fetch::shard).
    /// `f32`, `f16` and `bf16` are cast to one another, and other types must be equal. If any does
    /// not fit, none is written. Dropping the operation loses them.
    pub fn fetch_into(
        &self,
        name: &str,
        version: impl Into<Fetch>,
        tensors: TensorSet,
    ) -> Operation<Result<Version, FetchFailed>> {
        let request = FetchRequest { is_written: Arc::default(), ..version.into().0 };
        self.start_fetch_into(name, request, tensors)
    }

    pub(super) fn start_fetch_into(
        &self,
        name: &str,
        request: FetchRequest,
        tensors: TensorSet,
    ) -> Operation<Result<Version, FetchFailed>> {
        let ready = super::version::check_shards(&request.shards, &tensors)
            .and_then(|()| Tensor::order_after_callers(tensors.iter().map(|(_, tensor)| tensor)));
        let mut into = Some(tensors);
        let started = ready.and_then(|()| self.start_fetch(name, request, &mut into));
        let subject = Subject::named(OperationKind::Fetch, name);
        Operation::new(
            self,
            subject,
            started.map_err(|error| Outcome::failed(error, into)),
            conclude,
        )
    }

    fn start_fetch(
        &self,
        name: &str,
        request: FetchRequest,
        into: &mut Option<TensorSet>,
    ) -> Result<Handle> {
        // Any other rank sees arrivals only while it has rank 0 as a peer.
        let expects_arrivals =
            self.rank() == 0 && self.0.settings.is_elastic && self.0.settings.hub_address.is_some();
        self.driver().try_call(|engine, _| engine.fetch(name, request, into, expects_arrivals))
    }
}

fn conclude(outcome: Outcome, node: &Node) -> Result<Version, FetchFailed> {
    let (error, returned, is_incomplete) = match outcome.unpack() {
        (Ok(()), Returned::Version(lease)) => return Ok(Version::new(node, None, *lease)),
        (Ok(()), _) => unreachable!("a fetch ends with a version"),
        (Err(error), Returned::Set(set)) => (error, Some(*set), false),
        (Err(error), Returned::Incomplete(set)) => (error, Some(*set), true),
        (Err(error), _) => (error, None, false),
    };
    Err(FetchFailed { error, returned, is_incomplete })
}
