//! What batches of pages and of blocks have in common.

use std::ops::Range;

use super::{Access, Node, RegionHandle, foreign};
use crate::{
    Error, OperationKind, Result, Subject, Tensor,
    protocol::{self, Handle, Notification, Outcome, PageBatch},
    tensor::Selection,
};

/// A batch between some tensors and a peer's region.
pub(super) trait Batch {
    /// Our side and the region's, unless they do not fit those or each other.
    fn select(&self, region: &RegionHandle, tensors: &[Tensor], is_write: bool) -> Result<Sides>;

    fn notification(&self) -> &Option<Notification>;
}

pub(super) struct Sides {
    pub local: Selection,
    pub remote: Selection,
}

impl Sides {
    pub fn check(&self, region: &RegionHandle, tensors: &[Tensor], ours: &str) -> Result<()> {
        self.remote.check(region.arrays().iter(), region.0.are_contiguous, "the region")?;
        let are_contiguous = tensors.iter().all(Tensor::is_contiguous);
        self.local.check(tensors.iter().map(Tensor::info), are_contiguous, ours)
    }
}

impl Node {
    pub(super) fn batch_subject(&self, region: &RegionHandle) -> Subject {
        let owner = &region.0.owner;
        let peer = self.driver().tell(|engine| engine.roster().find(owner.rank, owner.incarnation));
        Subject::of(OperationKind::Pages, peer.ok().flatten())
    }

    /// If it is refused, the outcome has the tensors.
    pub(super) fn start_read(
        &self,
        region: &RegionHandle,
        batch: &impl Batch,
        mut tensors: Vec<Tensor>,
    ) -> Result<Handle, Outcome> {
        let started = self.start_batch(region, batch, &mut tensors, false);
        started.map_err(|error| Outcome::failed(error, Some(tensors)))
    }

    /// Takes the tensors, unless it fails.
    pub(super) fn start_batch(
        &self,
        handle @ RegionHandle(region): &RegionHandle,
        batch: &impl Batch,
        tensors: &mut Vec<Tensor>,
        is_write: bool,
    ) -> Result<Handle> {
        if is_write && region.access == Access::Read {
            return Err(Error::Invalid("the region is read-only".into()));
        }
        let Sides { local, remote } = batch.select(handle, tensors, is_write)?;
        let mut notification = batch.notification().clone();
        // A read's may leave after the read has ended, and nothing keeps kernels from changing it.
        if let Some((_, tensor)) =
            notification.as_mut().filter(|(_, it)| !is_write && it.device().is_some())
        {
            *tensor = foreign::copy(self, tensor)?;
        }
        let notified = notification.iter().map(|(_, tensor)| tensor);
        Tensor::order_after_callers(tensors.iter().chain(notified))?;
        let batch = PageBatch {
            access: protocol::Access { region: region.number, is_write, selection: remote },
            local,
            notification,
        };
        self.driver().try_call(|engine, _| engine.access(&region.owner, batch, tensors))
    }
}

/// Two moves that would put different things in one place.
pub(super) struct Collision {
    pub sources: [usize; 2],
    pub place: usize,
}

/// Looks among the moves of ranges that start at `from` to the places `to`.
pub(super) fn find_collision(
    from: &[usize],
    to: impl Iterator<Item = Range<usize>> + Clone,
) -> Option<Collision> {
    if are_plainly_apart(to.clone(), from.len()) {
        return None;
    }
    let mut moves = Vec::from_iter(to.zip(from).map(|(to, &from)| (to.start, to.end, from)));
    moves.sort_unstable_by_key(|&(start, ..)| start);
    let mut furthest: (usize, usize, usize) = (0, 0, 0);
    for next @ (start, end, source) in moves {
        let (other_start, other_end, other_source) = furthest;
        if start < other_end && source != other_source.wrapping_add(start - other_start) {
            return Some(Collision { sources: [other_source, source], place: start });
        }
        if end > other_end {
            furthest = next;
        }
    }
    None
}

/// Sorting would be most of the time to start a large batch. Pages usually lie on a grid that is
/// not much larger than their `count`, where a bit for each cell shows that none is used twice.
fn are_plainly_apart(ranges: impl Iterator<Item = Range<usize>> + Clone, count: usize) -> bool {
    let (mut bits, mut end) = (1 << (usize::BITS - 1), 0);
    for range in ranges.clone() {
        bits |= range.start | range.end;
        end = end.max(range.end);
    }
    let shift = bits.trailing_zeros();
    let words = (end >> shift).div_ceil(64);
    if words > count {
        return false;
    }
    let mut used = vec![0u64; words];
    for range in ranges {
        for cell in range.start >> shift..range.end >> shift {
            let (word, bit) = (&mut used[cell / 64], 1 << (cell % 64));
            if *word & bit != 0 {
                return false;
            }
            *word |= bit;
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn a_collision_is_found_exactly_when_one_place_has_two_sources() {
        let (mut random, mut collisions) = (fastrand::Rng::with_seed(3), 0);
        for _ in 0..5000 {
            let (unit, gap) = (random.usize(1..5), random.choice([1, 1, 101]).unwrap());
            let starts = Vec::from_iter((0..4).map(|_| random.usize(..12) * unit * gap));
            let to = Vec::from_iter(starts.iter().map(|&at| at..at + unit * random.usize(1..3)));
            let from = Vec::from_iter(starts.iter().map(|at| at + random.usize(..2)));
            let mut sources = HashMap::new();
            let mut bytes = to.iter().zip(&from).flat_map(|(to, &from)| to.clone().zip(from..));
            let collides = bytes.any(|(to, from)| *sources.entry(to).or_insert(from) != from);
            assert_eq!(find_collision(&from, to.iter().cloned()).is_some(), collides);
            collisions += usize::from(collides);
        }
        assert!((1000..4000).contains(&collisions));
    }
}
