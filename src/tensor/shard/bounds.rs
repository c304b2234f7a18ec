//! Boxes of a tensor's elements, and the grid that cuts them to size.

use std::{fmt, ops::Range};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{TensorInfo, tensor::Dims};

/// The most bytes in a cell. One stays in the cache while it is copied, cast and checksummed.
pub(crate) const CELL: usize = 256 << 10;

/// A box of elements: a range of indices along each axis of the whole tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Bounds(SmallVec<[Range<usize>; 2]>);

/// Cuts a tensor into cells of consecutive elements. Every rank cuts it alike, whatever part it has.
#[derive(Clone)]
pub(crate) struct Grid {
    shape: Dims<usize>,
    /// A cell has one index along the axes before this one, and all along those after it.
    axis: usize,
    /// How many indices a cell has along that axis.
    step: usize,
}

impl Bounds {
    pub fn whole(shape: &[usize]) -> Self {
        Self(shape.iter().map(|&size| 0..size).collect())
    }

    pub fn at(offset: &[usize], shape: &[usize]) -> Self {
        let range = |(&start, &size): (&usize, &usize)| start..start.saturating_add(size);
        Self(offset.iter().zip(shape).map(range).collect())
    }

    pub fn axes(&self) -> &[Range<usize>] {
        &self.0
    }

    pub fn shape(&self) -> Dims<usize> {
        self.0.iter().map(Range::len).collect()
    }

    /// How many elements it has. It saturates for a box that a peer made up.
    pub fn len(&self) -> usize {
        self.0.iter().fold(1, |len, axis| len.saturating_mul(axis.len()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().any(Range::is_empty)
    }

    pub fn contains(&self, inner: &Self) -> bool {
        let fits = |(ours, inner): (&Range<usize>, &Range<usize>)| {
            ours.start <= inner.start && inner.start <= inner.end && inner.end <= ours.end
        };
        self.0.len() == inner.0.len() && self.0.iter().zip(&inner.0).all(fits)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let meet = |(a, b): (&Range<usize>, &Range<usize>)| a.start.max(b.start) < a.end.min(b.end);
        self.0.len() == other.0.len() && self.0.iter().zip(&other.0).all(meet)
    }

    /// The elements that both have, if there are any.
    pub fn intersection(&self, other: &Self) -> Option<Self> {
        let common =
            |(a, b): (&Range<usize>, &Range<usize>)| a.start.max(b.start)..a.end.min(b.end);
        self.overlaps(other).then(|| Self(self.0.iter().zip(&other.0).map(common).collect()))
    }

    /// Boxes that have each of its elements once, except those of `hole`, which lies inside it.
    pub fn without(&self, hole: &Self) -> Vec<Self> {
        let (mut rest, mut parts) = (self.clone(), Vec::new());
        for (axis, hole) in hole.0.iter().enumerate() {
            let ours = &self.0[axis];
            for side in [ours.start..hole.start, hole.end..ours.end] {
                if !side.is_empty() {
                    rest.0[axis] = side;
                    parts.push(rest.clone());
                }
            }
            rest.0[axis] = hole.clone();
        }
        parts
    }

    /// Takes in `next` if that goes on from it in row-major order, and says whether it has.
    pub fn append(&mut self, next: &Self) -> bool {
        let Some(axis) = self.0.iter().zip(&next.0).position(|(ours, theirs)| ours != theirs)
        else {
            return false;
        };
        let follows = self.0[..axis].iter().all(|outer| outer.len() == 1)
            && self.0[axis].end == next.0[axis].start
            && self.0[axis + 1..] == next.0[axis + 1..];
        if follows {
            self.0[axis].end = next.0[axis].end;
        }
        follows
    }

    /// Where the element at `position` of this box is in `other`, both in row-major order.
    pub fn translate(&self, mut position: usize, other: &Self) -> Option<usize> {
        let (mut translated, mut stride) = (0, 1);
        for (ours, theirs) in self.0.iter().zip(&other.0).rev() {
            let index = ours.start + position % ours.len();
            if !theirs.contains(&index) {
                return None;
            }
            translated += (index - theirs.start) * stride;
            position /= ours.len();
            stride *= theirs.len();
        }
        Some(translated)
    }
}

impl fmt::Display for Bounds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axes = Vec::from_iter(self.0.iter().map(|axis| format!("{}:{}", axis.start, axis.end)));
        write!(f, "[{}]", axes.join(", "))
    }
}

impl Grid {
    /// The grid of a whole tensor in its [sliceable](TensorInfo::sliceable) form.
    pub fn of(whole: &TensorInfo) -> Self {
        let shape = Dims::from_slice(whole.shape());
        let (mut axis, mut bytes) = (shape.len() - 1, whole.dtype().width());
        while axis > 0 && bytes * shape[axis] <= CELL {
            bytes *= shape[axis].max(1);
            axis -= 1;
        }
        Self { shape, axis, step: CELL / bytes }
    }

    /// The number of the cell that has the first element of `bounds`.
    pub fn number(&self, bounds: &Bounds) -> usize {
        let outer =
            (0..self.axis).fold(0, |sum, axis| sum * self.shape[axis] + bounds.0[axis].start);
        outer * self.shape[self.axis].div_ceil(self.step) + bounds.0[self.axis].start / self.step
    }

    /// The part of `bounds` in the first cell that has any.
    pub fn first(&self, bounds: &Bounds) -> Bounds {
        let mut part = bounds.clone();
        for range in &mut part.0[..self.axis] {
            range.end = range.start + 1;
        }
        part.0[self.axis] = self.span(bounds.0[self.axis].start, bounds);
        part
    }

    /// The part of `bounds` in the cell after that of `part`.
    pub fn next(&self, bounds: &Bounds, part: &Bounds) -> Option<Bounds> {
        let axis = (0..=self.axis).rfind(|&axis| part.0[axis].end < bounds.0[axis].end)?;
        let (mut next, start) = (self.first(bounds), part.0[axis].end);
        next.0[..axis].clone_from_slice(&part.0[..axis]);
        next.0[axis] = if axis == self.axis { self.span(start, bounds) } else { start..start + 1 };
        Some(next)
    }

    /// The part of `bounds`, which must not be empty, in each cell.
    pub fn cut<'a>(&'a self, bounds: &'a Bounds) -> impl Iterator<Item = Bounds> + 'a {
        std::iter::successors(Some(self.first(bounds)), |part| self.next(bounds, part))
    }

    /// Along the axis that is cut, from `start` to the end of its cell or of `bounds`.
    fn span(&self, start: usize, bounds: &Bounds) -> Range<usize> {
        start..bounds.0[self.axis].end.min((start / self.step + 1) * self.step)
    }
}

/// Copies the elements that two boxes share. Each box is in row-major order in its slice.
pub(super) fn copy_shared(from: &[u8], from_bounds: &Bounds, to: &mut [u8], to_bounds: &Bounds) {
    copy_rows(from, &from_bounds.0, to, &to_bounds.0);
}

fn copy_rows(from: &[u8], from_axes: &[Range<usize>], to: &mut [u8], to_axes: &[Range<usize>]) {
    let (source, target) = (&from_axes[0], &to_axes[0]);
    let shared = source.start.max(target.start)..source.end.min(target.end);
    let (from_row, to_row) = (from.len() / source.len(), to.len() / target.len());
    let from = &from[(shared.start - source.start) * from_row..][..shared.len() * from_row];
    let to = &mut to[(shared.start - target.start) * to_row..][..shared.len() * to_row];
    if from_axes[1..] == to_axes[1..] {
        to.copy_from_slice(from);
        return;
    }
    for (from, to) in from.chunks_exact(from_row).zip(to.chunks_exact_mut(to_row)) {
        copy_rows(from, &from_axes[1..], to, &to_axes[1..]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    fn any_box(shape: &[usize], random: &mut fastrand::Rng) -> Bounds {
        let range = |&size: &usize| {
            let start = random.usize(..size);
            start..random.usize(start + 1..=size)
        };
        Bounds(shape.iter().map(range).collect())
    }

    /// The places of its elements in the whole tensor.
    fn places(bounds: &Bounds, shape: &[usize]) -> Vec<usize> {
        let whole = Bounds::whole(shape);
        (0..bounds.len()).map(|position| bounds.translate(position, &whole).unwrap()).collect()
    }

    #[test]
    fn boxes_meet_and_part_as_their_elements_do() {
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..2000 {
            let shape = Vec::from_iter((0..random.usize(1..4)).map(|_| random.usize(1..6)));
            let (a, b) = (any_box(&shape, &mut random), any_box(&shape, &mut random));
            let (ours, theirs) = (places(&a, &shape), places(&b, &shape));
            let (shared, own): (Vec<usize>, Vec<_>) =
                ours.iter().partition(|it| theirs.contains(it));
            let Some(common) = a.intersection(&b) else {
                assert!(shared.is_empty());
                continue;
            };
            assert_eq!(places(&common, &shape), shared);
            let parts = a.without(&common);
            let mut rest = Vec::from_iter(parts.iter().flat_map(|part| places(part, &shape)));
            rest.sort_unstable();
            assert_eq!(rest, own);

            let mut copy = vec![u8::MAX; b.len()];
            copy_shared(&Vec::from_iter(ours.iter().map(|&at| at as u8)), &a, &mut copy, &b);
            let expected = |at: &usize| if shared.contains(at) { *at as u8 } else { u8::MAX };
            assert!(copy.into_iter().eq(theirs.iter().map(expected)));
        }
    }

    #[test]
    fn cells_have_each_element_once_and_are_the_same_for_every_box() {
        let mut random = fastrand::Rng::with_seed(7);
        for shape in [&[100_000][..], &[300, 500], &[3, 40_000], &[2, 3, 50, 900], &[7, 1, 3]] {
            let grid = Grid::of(&TensorInfo::new(DType::F64, shape).unwrap());
            let cells = Vec::from_iter(grid.cut(&Bounds::whole(shape)));
            assert!(cells.iter().all(|cell| cell.len() * 8 <= CELL));
            assert!(cells.iter().map(|cell| grid.number(cell)).eq(0..cells.len()));
            for _ in 0..5 {
                let bounds = any_box(shape, &mut random);
                assert!(grid.cut(&bounds).all(|part| cells[grid.number(&part)].contains(&part)));
                let all = grid.cut(&bounds).flat_map(|part| places(&part, shape));
                assert!(all.eq(places(&bounds, shape)));
            }
        }
    }
}
