//! What this rank has of versions, by publishing or fetching them.

use std::{collections::BTreeMap, sync::Arc};

use smol_str::SmolStr;

use crate::{
    Rank,
    protocol::{Map, OpId, wire::versions::HoldingId},
    tensor::shard::Store,
};

pub(super) type Holdings = Map<HoldingId, Holding>;

pub(super) struct Holding {
    pub name: SmolStr,
    pub version: u64,
    pub coordinator: Rank,
    pub store: Arc<Store>,
    pub role: Role,
    pub withdrawal: Option<Withdrawal>,
    /// If we have published it, until all its other ranks have too.
    pub is_unsettled: bool,
    /// If another rank coordinates what we have published: the ranks, and our part as it was sent.
    pub part: Option<(Vec<Rank>, Vec<u8>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Fetching,
    Relay,
    /// Until it is released, fetchers may have no other source.
    Publisher {
        is_released: bool,
    },
}

/// The holding ends when no reader needs it any more.
pub(super) struct Withdrawal {
    /// Unless later versions have taken its place.
    pub op: Option<OpId>,
}

/// The versions that we have published of one name.
#[derive(Default)]
pub(super) struct Series {
    pub highest: Option<u64>,
    /// That of the highest.
    pub coordinator: Rank,
    /// Those that callers have left to us.
    pub detached: BTreeMap<u64, HoldingId>,
    /// The snapshot of the highest, if that was published for deltas.
    pub base: Option<Arc<Store>>,
}

impl Holding {
    pub fn new(
        name: SmolStr,
        version: u64,
        coordinator: Rank,
        store: Arc<Store>,
        role: Role,
    ) -> Self {
        Self {
            name,
            version,
            coordinator,
            store,
            role,
            withdrawal: None,
            is_unsettled: false,
            part: None,
        }
    }

    pub fn is_published(&self) -> bool {
        matches!(self.role, Role::Publisher { .. })
    }

    /// Whether it ends with the chunks that it has begun to serve.
    pub fn is_ending(&self) -> bool {
        self.withdrawal.is_some() && self.role != Role::Publisher { is_released: false }
    }
}
