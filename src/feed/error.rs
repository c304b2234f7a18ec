//! How feeds sort the errors that they meet.

use crate::Error;
pub use crate::error::FeedError;

/// Whether the error means that the other end has gone, and not that something is wrong here.
pub(super) fn is_departure(error: &Error) -> bool {
    matches!(error, Error::PeerLost { .. } | Error::Feed(FeedError::WorkerStopped { .. }))
}

/// An error in a form that can be sent.
pub(super) fn portable(error: Error) -> FeedError {
    match error {
        Error::Feed(error) => error,
        other => FeedError::Halted { reason: other.to_string() },
    }
}
