//! Everything that can go wrong, as data.

mod feed;
mod subject;

use std::{fmt, io, sync::Arc, time::Duration};

use crate::{Rank, TensorInfo, inert::inert};
pub use feed::FeedError;
use subject::During;
pub(crate) use subject::describe;
pub use subject::{OperationKind, Subject};

/// The result of a railcast call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting has a value that cannot be used.
    #[error("{name}: {reason}")]
    #[non_exhaustive]
    Setting {
        /// The setting's variable, such as `RAILCAST_RANK`.
        name: &'static str,
        /// What is wrong with it.
        reason: String,
    },
    /// A provider or NIC that the job needs cannot be used on this host.
    #[error("{0}")]
    Unavailable(String),
    /// The ranks could not form a job.
    #[error("cannot join the job: {0}")]
    Join(String),
    /// Some ranks did not come within the join timeout.
    #[error(
        "cannot join the job: {} did not come in time ({}{})",
        Ranks(missing),
        format_args!("RAILCAST_JOIN_TIMEOUT is {after:?}"),
        detail.as_ref().map_or(String::new(), |detail| format!("; {detail}"))
    )]
    #[non_exhaustive]
    JoinTimeout {
        /// The ranks that never came.
        missing: Vec<Rank>,
        /// This rank's join timeout.
        after: Duration,
        /// Why rank 0 could not be reached, if that is the trouble.
        detail: Option<String>,
    },
    /// The operation needs a peer that is gone.
    #[error("rank {peer} {cause}{}", During(during))]
    #[non_exhaustive]
    PeerLost {
        /// The peer.
        peer: Rank,
        /// How it was lost.
        cause: Loss,
        /// The operation that has failed.
        during: Option<Box<Subject>>,
    },
    /// The caller's deadline passed.
    #[error("timed out after {after:?}{}{}", During(during), if *goes_on { ", but the operation goes on" } else { "" })]
    #[non_exhaustive]
    Timeout {
        /// The time that the caller allowed.
        after: Duration,
        /// Whether the operation still runs, so that starting it again would do it twice.
        goes_on: bool,
        /// The operation that has failed.
        during: Option<Box<Subject>>,
    },
    /// The tensor that was sent does not fit the one that was to receive it.
    #[error(transparent)]
    Mismatch(Box<Mismatch>),
    /// Two tensors that were to be filled share memory, and the values sent for them differ.
    #[error("{:?} and {:?} share memory here, but were sent different values", names[0], names[1])]
    #[non_exhaustive]
    Overlap {
        /// Their names.
        names: Box<[String; 2]>,
    },
    /// A wait for an earlier broadcast of this group was given up, so this call could mean that
    /// one or the next. It has not counted as either.
    #[error(
        "an earlier broadcast of this group was given up, and this call could mean that one or the \
         next. Resume it with `resume=True` (in Rust, `resume_broadcast`), or skip it with \
         `skip_broadcast()`. A broadcast with `step=` can simply be repeated"
    )]
    BroadcastGivenUp,
    /// The request id has had its result, or been cancelled.
    #[error("the request is a duplicate: it has been delivered or cancelled")]
    DuplicateRequest,
    /// The request id is too old for the node to know whether it was used.
    #[error("the request id has expired: too many newer ones have been used")]
    ExpiredRequest,
    /// The operation belongs to a step that one of its two ends has aborted or closed.
    #[error("rank {by} ended step {step}: {reason:?}")]
    #[non_exhaustive]
    StepEnded {
        /// The step.
        step: u64,
        /// The rank that ended it.
        by: Rank,
        /// The reason that it gave.
        reason: Arc<str>,
    },
    /// Two ranks named different roots for one broadcast.
    #[error("rank {peer} does not agree that rank {root} is the root of this broadcast")]
    #[non_exhaustive]
    WrongRoot {
        /// The root that this rank named.
        root: Rank,
        /// A rank that named another.
        peer: Rank,
    },
    /// A broadcast or a cast reached some ranks only. Its root gets this error.
    #[error("the data did not reach {}", Failures(failures))]
    #[non_exhaustive]
    Incomplete {
        /// Each rank that lacks the data, and why. All others have it.
        failures: Vec<(Rank, Error)>,
    },
    /// The region has been revoked, or its owner replaced by a new process.
    #[error("the handle is stale: rank {peer} does not expose that region any more")]
    #[non_exhaustive]
    StaleHandle {
        /// The region's owner.
        peer: Rank,
    },
    /// The version has been withdrawn, or was passed over.
    #[error("rank {publisher} does not publish version {version} of {name:?}")]
    #[non_exhaustive]
    NoSuchVersion {
        /// The rank that publishes the name.
        publisher: Rank,
        /// The name.
        name: String,
        /// The version that was asked for.
        version: u64,
    },
    /// What was fetched does not have its publisher's checksum.
    #[error(
        "the fetched tensors do not have their publisher's checksum: it may have changed them \
         since it published them"
    )]
    Corrupt,
    /// A group's members have called different collectives, or with tensors that do not fit each
    /// other. The text names two of them.
    #[error("{0}")]
    Disagreement(String),
    /// Shards do not make up their tensor, disagree on it, or lie outside it. The text names it.
    #[error("{0}")]
    Sharding(String),
    /// A peer could not do its part of the operation.
    #[error("rank {peer} failed: {}{}", inert(reason), During(during))]
    #[non_exhaustive]
    PeerFailed {
        /// The peer.
        peer: Rank,
        /// Its own error message.
        reason: String,
        /// The operation that has failed.
        during: Option<Box<Subject>>,
    },
    /// A feed was refused, or could not go on.
    #[error(transparent)]
    Feed(#[from] FeedError),
    /// Files cannot be read or put in place. The text names the file and the cause.
    #[error("{0}")]
    Files(String),
    /// A documented limit would be passed.
    #[error("more than {limit} {what}")]
    #[non_exhaustive]
    Limit {
        /// What was counted.
        what: &'static str,
        /// The most that is allowed.
        limit: usize,
    },
    /// An argument makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// A tensor cannot be written, because something else can still read it.
    #[error(
        "the tensor's memory is shared with a clone, a view, an operation or a read that may not have stopped"
    )]
    Shared,
    /// The node has been closed.
    #[error("the node is closed")]
    Closed,
    /// The node belongs to the process that this one was forked from.
    #[error("the node cannot be used in a forked child")]
    Forked,
    /// A GPU or its driver is missing, or has failed.
    #[error("{0}")]
    Device(String),
    /// The operating system refused something.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    Os {
        /// What was tried.
        action: String,
        /// The system's answer.
        cause: Arc<io::Error>,
    },
}

impl Error {
    pub(crate) fn lost(peer: Rank, cause: Loss) -> Self {
        Self::PeerLost { peer, cause, during: None }
    }

    /// Has a timeout or a peer's failure name the operation that it has ended.
    #[cold]
    pub(crate) fn note_subject(&mut self, subject: &Subject) {
        if let Self::PeerLost { during, .. }
        | Self::PeerFailed { during, .. }
        | Self::Timeout { during, .. } = self
            && !subject.is_internal()
        {
            *during = Some(subject.clone().into());
        }
    }

    pub(crate) fn os(action: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        Self::Os { action: action.into(), cause: Arc::new(cause.into()) }
    }

    /// Refuses a `count` of `what` that passes `limit`.
    pub(crate) fn check_limit(count: usize, limit: usize, what: &'static str) -> Result<()> {
        if count > limit { Err(Self::Limit { what, limit }) } else { Ok(()) }
    }
}

impl From<cuda::Error> for Error {
    fn from(error: cuda::Error) -> Self {
        match error {
            cuda::Error::Forked => Self::Forked,
            error => Self::Device(error.to_string()),
        }
    }
}

/// How a peer was lost.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Loss {
    /// It closed its node, or disconnected from this one.
    #[error("has left")]
    Left,
    /// This node has disconnected from it.
    #[error("was disconnected by this node")]
    Dismissed,
    /// It stopped answering for the peer timeout.
    #[error("was silent for {0:?}: it is dead, frozen or cut off")]
    Silent(Duration),
    /// It never answered at the given addresses.
    #[error("never answered at {0}: it has exited, is frozen or cannot be reached there")]
    Unreachable(String),
    /// The connection to it broke.
    #[error("was disconnected: {0}")]
    Disconnected(String),
    /// It took this rank for lost.
    #[error("has given up on this rank")]
    GaveUp,
    /// A new process has taken its rank.
    #[error("has been replaced by a new process")]
    Replaced,
    /// It sent something that the protocol does not allow.
    #[error("broke the protocol: {0}")]
    Protocol(&'static str),
}

/// How a tensor that was sent differs from the one that was to receive it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "rank {peer} sent {} as {name:?}, but the receiver expects {}",
    Described(sent),
    Described(expected)
)]
#[non_exhaustive]
pub struct Mismatch {
    /// The sender.
    pub peer: Rank,
    /// The key, or the tensor's name in its set.
    pub name: String,
    /// What the sender has under that name, if anything.
    pub sent: Option<TensorInfo>,
    /// What the receiver has under that name, if anything.
    pub expected: Option<TensorInfo>,
}

/// The error of an operation that was given memory, with that memory if it is safe to reuse.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Failed<T> {
    /// Why the operation failed.
    pub error: Error,
    /// What the operation was given, unless the operation or the fabric still has it.
    pub returned: Option<T>,
}

impl<T> From<Failed<T>> for Error {
    fn from(failed: Failed<T>) -> Self {
        failed.error
    }
}

struct Described<'a>(&'a Option<TensorInfo>);

impl fmt::Display for Described<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(info) => write!(f, "{info} ({} bytes)", info.byte_len()),
            None => f.write_str("nothing"),
        }
    }
}

struct Ranks<'a>(&'a [Rank]);

impl fmt::Display for Ranks<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.0.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
            [first, _, .., last] => format!("{first} to {last}"),
            _ => run.iter().map(Rank::to_string).collect::<Vec<_>>().join(", "),
        });
        let plural = if self.0.len() == 1 { "" } else { "s" };
        write!(f, "rank{plural} {}", runs.collect::<Vec<_>>().join(", "))
    }
}

struct Failures<'a>(&'a [(Rank, Error)]);

impl fmt::Display for Failures<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks: Vec<Rank> = self.0.iter().map(|(rank, _)| *rank).collect();
        write!(f, "{}", Ranks(&ranks))?;
        self.0.iter().take(8).try_for_each(|(_, error)| write!(f, "; {error}"))
    }
}
