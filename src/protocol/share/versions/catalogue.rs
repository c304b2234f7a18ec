//! The versions that a publisher has of one name.

use std::collections::BTreeMap;

use crate::{Rank, protocol::Lease};

/// One name's versions.
#[derive(Default)]
pub(super) struct Catalogue {
    /// The serial of each version that can be fetched.
    pub versions: BTreeMap<u64, u64>,
    /// The leases that callers have left to us, by version.
    pub detached: BTreeMap<u64, Lease>,
    /// The highest that has ever been published.
    pub highest: Option<u64>,
    /// Fetches of a version that is still to come.
    pub waiting: Vec<WaitingFetch>,
}

pub(super) struct WaitingFetch {
    pub peer: Rank,
    pub number: u64,
    pub version: Option<u64>,
}

pub(super) enum Lookup {
    Found(u64),
    NotYet,
    Gone,
}

impl Catalogue {
    pub fn look_up(&self, version: Option<u64>) -> Lookup {
        let serial = version.map_or(self.versions.values().next_back(), |v| self.versions.get(&v));
        match serial {
            Some(&serial) => Lookup::Found(serial),
            None if version.is_none() || version > self.highest => Lookup::NotYet,
            None => Lookup::Gone,
        }
    }
}
