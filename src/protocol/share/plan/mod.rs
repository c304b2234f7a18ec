//! The one planner: it says who reads which bytes from whom.
//!
//! A broadcast's readers all want the same bytes at once. Each gets a list of stripes, with their
//! sources in order of preference.
//!
//! A version's readers come one at a time, and each wants its own boxes. The publishers' parts are
//! put together ([`assembly`]) as a [`sharding`], and the [`swarm`] names earlier readers that can
//! relay. From those, each reader makes its own [`schedule`], and leaves a relay that loses a [`race`].

pub(super) mod assembly;
pub(super) mod broadcast;
pub(super) mod race;
pub(super) mod schedule;
pub(super) mod sharding;
pub(super) mod swarm;
mod tree;

use crate::protocol::wire::frame::{Stripe, Violation};

/// Checks that the stripes tile the bytes.
pub(super) fn check_stripes(stripes: &[Stripe], bytes: usize) -> Result<(), Violation> {
    let covered = stripes.iter().try_fold(0, |end, Stripe { range, .. }| {
        (range.start == end && !range.is_empty()).then_some(range.end)
    });
    if covered == Some(bytes) { Ok(()) } else { Err("a bad plan") }
}
