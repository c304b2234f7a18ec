//! The one planner: it says who reads which bytes from whom.
//!
//! A reader's plan is a list of stripes, each with its sources in order of preference. Broadcasts,
//! versions and the files that travel as either are all fetched by such a list.

pub(super) mod broadcast;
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
