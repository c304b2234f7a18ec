//! Losses of tensors whose sends could not report them, for `close` to report.

use indexmap::IndexMap;

use crate::{Error, Rank, Result, limits};

/// The first error for each lost peer, and the first that names none, in the order of their coming.
#[derive(Default)]
pub(super) struct Undelivered(IndexMap<Option<Rank>, Error>);

impl Undelivered {
    pub fn note(&mut self, error: &Error) {
        let peer = match error {
            Error::PeerLost { peer, .. } if self.0.len() < limits::UNREAD_NEWS => Some(*peer),
            _ => None,
        };
        self.0.entry(peer).or_insert_with(|| error.clone());
    }

    /// The caller has disconnected from `peer`, and expects nothing more of it.
    pub fn forget(&mut self, peer: Rank) {
        self.0.shift_remove(&Some(peer));
    }

    pub fn check(&self) -> Result<()> {
        self.0.values().next().cloned().map_or(Ok(()), Err)
    }
}
