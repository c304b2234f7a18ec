//! Memory that several ranks read: broadcasts, published versions and exposed regions.

pub(super) mod broadcast;
mod plan;
pub(super) mod regions;
pub(super) mod versions;
