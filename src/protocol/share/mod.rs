//! Memory that several ranks read: broadcasts, published versions and exposed regions.

pub(super) mod broadcast;
mod plan;
pub(super) mod regions;
pub(super) mod versions;

/// The steps of planning a version, for their benchmark.
#[cfg(test)]
pub(crate) mod planning {
    pub(crate) use super::plan::{
        assembly::{Assembly, encode_part},
        schedule::Schedule,
        sharding::Sharding,
        swarm::Swarm,
    };
    pub(crate) use crate::protocol::wire::versions::Holder;
}
