//! Which operation an error or a warning is about.

use std::fmt;

use serde::Serialize;

use crate::{Rank, protocol::OwnedKey};

/// The kinds of operation that wait for peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OperationKind {
    /// A send, or the notification of a batch of pages.
    Send,
    /// A receive.
    Recv,
    /// A broadcast, at its root or elsewhere.
    Broadcast,
    /// A barrier, a reduction or another collective.
    Collective,
    /// A batch of pages.
    Pages,
    /// A fetch of a version.
    Fetch,
    /// The wait for all parts of a version.
    Publish,
    /// The withdrawal of a version.
    Withdraw,
    /// The revocation of a region.
    Revoke,
    /// The wait for a new peer's answer.
    Connect,
    /// The parting from a peer.
    Disconnect,
    /// The closing of the node.
    Close,
}

impl OperationKind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::Recv => "recv",
            Self::Broadcast => "broadcast",
            Self::Collective => "collective",
            Self::Pages => "pages",
            Self::Fetch => "fetch",
            Self::Publish => "publish",
            Self::Withdraw => "withdraw",
            Self::Revoke => "revoke",
            Self::Connect => "connect",
            Self::Disconnect => "disconnect",
            Self::Close => "close",
        }
    }
}

/// An operation as a message names it, such as `recv "grads" of step 3 from rank 1`.
#[derive(Clone, Debug)]
pub struct Subject {
    /// Or a version's name. A broadcast has only the step.
    key: OwnedKey,
    /// Or a broadcast's root.
    peer: Rank,
    operation: OperationKind,
}

/// No peer has this number. An `Option` would make every operation a word longer.
const NOBODY: Rank = Rank::MAX;

impl Subject {
    #[inline]
    pub(crate) fn keyed(operation: OperationKind, peer: Rank, key: OwnedKey) -> Self {
        Self { key, peer, operation }
    }

    pub(crate) fn named(operation: OperationKind, name: &str) -> Self {
        Self::keyed(operation, NOBODY, OwnedKey { step: None, name: name.into() })
    }

    pub(crate) fn of(operation: OperationKind, peer: impl Into<Option<Rank>>) -> Self {
        Self { peer: peer.into().unwrap_or(NOBODY), ..Self::named(operation, "") }
    }

    pub(crate) fn operation(&self) -> OperationKind {
        self.operation
    }

    /// Whether a layer of the library has started it, so that its key would mean nothing to a user.
    pub(crate) fn is_internal(&self) -> bool {
        self.key.is_internal()
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, step) = self.key.parts();
        if self.operation == OperationKind::Broadcast {
            describe(f, self.operation, None, step, &[])?;
            return write!(f, " whose root is rank {}", self.peer);
        }
        let peers = Vec::from_iter((self.peer != NOBODY).then_some(self.peer));
        describe(f, self.operation, (!name.is_empty()).then_some(name), step, &peers)
    }
}

pub(crate) fn describe(
    f: &mut fmt::Formatter<'_>,
    operation: OperationKind,
    key: Option<&str>,
    step: Option<u64>,
    peers: &[Rank],
) -> fmt::Result {
    let preposition = match operation {
        OperationKind::Send | OperationKind::Connect => "to",
        OperationKind::Recv | OperationKind::Fetch | OperationKind::Disconnect => "from",
        _ => "with",
    };
    f.write_str(operation.name())?;
    if let Some(key) = key {
        write!(f, " {key:?}")?;
    }
    if let Some(step) = step {
        write!(f, " of step {step}")?;
    }
    if peers.is_empty() { Ok(()) } else { write!(f, " {preposition} {}", super::Ranks(peers)) }
}

/// The end of an error's message.
pub(super) struct During<'a>(pub &'a Option<Box<Subject>>);

impl fmt::Display for During<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.as_ref().map_or(Ok(()), |subject| write!(f, " (in {subject})"))
    }
}
