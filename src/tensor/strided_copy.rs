//! The copier's inner loops, between a strided pattern in host memory and flat bytes.

use std::{mem::MaybeUninit, ops::Range};

use cuda::Direction;
use smallvec::SmallVec;

use super::boxes::Axis;

/// An axis, as both ends of a copy have it. Steps are in bytes.
#[derive(Clone, Copy)]
struct Loop {
    count: usize,
    from_step: isize,
    to_step: isize,
}

/// Where a copy reads and writes.
#[derive(Clone, Copy)]
struct Ends {
    from: *const u8,
    to: *mut u8,
}

impl Ends {
    #[inline(always)]
    fn new(strided: *mut u8, flat: *mut u8, direction: Direction) -> Self {
        match direction {
            Direction::Download => Self { from: strided, to: flat },
            Direction::Upload => Self { from: flat, to: strided },
        }
    }

    #[inline(always)]
    fn at(self, along: Loop, index: usize) -> Self {
        Self {
            from: self.from.wrapping_offset(along.from_step * index.cast_signed()),
            to: self.to.wrapping_offset(along.to_step * index.cast_signed()),
        }
    }
}

/// Copies these `bytes` of the pattern at `strided`: a download to `flat`, or an upload from it.
///
/// # Safety
/// The pattern's runs and as many flat bytes are valid, and lie apart. The destination is writable.
#[inline(always)]
pub(super) unsafe fn copy(
    strided: *mut u8,
    (run, axes): (usize, &[Axis]),
    bytes: Range<usize>,
    flat: *mut u8,
    direction: Direction,
) {
    // SAFETY: the caller's promise.
    unsafe {
        if axes.is_empty() {
            let Ends { from, to } = Ends::new(strided.add(bytes.start), flat, direction);
            from.copy_to_nonoverlapping(to, bytes.len());
        } else {
            copy_slices(strided, (run, axes), bytes, flat, direction);
        }
    }
}

/// Cuts `bytes` along the outermost axis, into whole slices and the parts of two others.
///
/// # Safety
/// As for [`copy`].
unsafe fn copy_slices(
    strided: *mut u8,
    (run, axes): (usize, &[Axis]),
    mut bytes: Range<usize>,
    mut flat: *mut u8,
    direction: Direction,
) {
    let (outer, inner) = (axes[0], &axes[1..]);
    let slice_len = inner.iter().fold(run, |len, axis| len * axis.count);
    while !bytes.is_empty() {
        let (index, offset) = (bytes.start / slice_len, bytes.start % slice_len);
        let slice = strided.wrapping_offset(outer.step * index.cast_signed());
        let count = if offset == 0 { bytes.len() / slice_len } else { 0 };
        let len = if count > 0 { count * slice_len } else { bytes.len().min(slice_len - offset) };
        // SAFETY: either way these are `len` of the caller's bytes.
        unsafe {
            if count > 0 {
                let loops = loops(Axis { count, ..outer }, inner, run, direction);
                copy_nest(Ends::new(slice, flat, direction), &loops, run);
            } else {
                copy(slice, (run, inner), offset..offset + len, flat, direction);
            }
        }
        bytes.start += len;
        flat = flat.wrapping_add(len);
    }
}

/// The loops for a whole pattern, outermost first. The last two are those along which the strided
/// end and the flat end move least, unless that is one and the same.
fn loops(outer: Axis, inner: &[Axis], run: usize, direction: Direction) -> SmallVec<[Loop; 4]> {
    let (mut loops, mut flat_step) = (SmallVec::<[Loop; 4]>::new(), run.cast_signed());
    let (mut nearest, mut nearest_step) = (0, usize::MAX);
    for &Axis { count, step } in inner.iter().rev().chain([&outer]) {
        if count > 1 && step.unsigned_abs() < nearest_step {
            (nearest, nearest_step) = (loops.len(), step.unsigned_abs());
        }
        loops.push(match direction {
            Direction::Download => Loop { count, from_step: step, to_step: flat_step },
            Direction::Upload => Loop { count, from_step: flat_step, to_step: step },
        });
        flat_step *= count.cast_signed();
    }
    if nearest > 1 {
        loops[1..=nearest].rotate_right(1);
    }
    loops.reverse();
    loops
}

/// # Safety
/// Every run that the loops reach is valid at both ends.
unsafe fn copy_nest(ends: Ends, loops: &[Loop], run: usize) {
    // SAFETY: the caller's promise. Each arm goes through the same runs.
    unsafe {
        match (loops, run) {
            (&[a, b], 1) if are_crossed(a, b) => transpose::<1, 64>(ends, a, b),
            (&[a, b], 2) if are_crossed(a, b) => transpose::<2, 32>(ends, a, b),
            (&[a, b], 4) if are_crossed(a, b) => transpose::<4, 16>(ends, a, b),
            (&[a, b], 8) if are_crossed(a, b) => transpose::<8, 8>(ends, a, b),
            (&[a, b], 16) if are_crossed(a, b) => transpose::<16, 8>(ends, a, b),
            // With a constant length, a single element takes no call.
            (&[row], 1) => copy_row(ends, row, 1),
            (&[row], 2) => copy_row(ends, row, 2),
            (&[row], 4) => copy_row(ends, row, 4),
            (&[row], 8) => copy_row(ends, row, 8),
            (&[row], _) => copy_row(ends, row, run),
            _ => {
                for index in 0..loops[0].count {
                    copy_nest(ends.at(loops[0], index), &loops[1..], run);
                }
            }
        }
    }
}

/// Whether the source moves least along one, and the destination along the other.
fn are_crossed(a: Loop, b: Loop) -> bool {
    let from_prefers_a = a.from_step.unsigned_abs() < b.from_step.unsigned_abs();
    let to_prefers_a = a.to_step.unsigned_abs() < b.to_step.unsigned_abs();
    a.count > 1 && from_prefers_a != to_prefers_a
}

/// # Safety
/// As for [`copy_nest`].
#[inline(always)]
unsafe fn copy_row(ends: Ends, row: Loop, run: usize) {
    for index in 0..row.count {
        let Ends { from, to } = ends.at(row, index);
        // SAFETY: the caller's promise.
        unsafe { from.copy_to_nonoverlapping(to, run) };
    }
}

/// Copies elements of `WIDTH` bytes in square tiles, a cache line to a side. Each passes through the
/// stack, so that either end uses a whole line at once: lines a power of two apart evict each other.
///
/// # Safety
/// As for [`copy_nest`].
unsafe fn transpose<const WIDTH: usize, const SIDE: usize>(ends: Ends, outer: Loop, inner: Loop) {
    let reads_along_outer = outer.from_step.unsigned_abs() < inner.from_step.unsigned_abs();
    let mut tile = MaybeUninit::<[[[u8; WIDTH]; SIDE]; SIDE]>::uninit();
    let tile = tile.as_mut_ptr().cast::<u8>();
    let (element, line) = (WIDTH.cast_signed(), (SIDE * WIDTH).cast_signed());
    // The strided end, which is likely not in the cache, moves least along the outer loop.
    for j in (0..inner.count).step_by(SIDE) {
        for i in (0..outer.count).step_by(SIDE) {
            let corner = ends.at(inner, j).at(outer, i);
            let a = Loop { count: SIDE.min(outer.count - i), ..outer };
            let b = Loop { count: SIDE.min(inner.count - j), ..inner };
            let (read, write) = if reads_along_outer { (a, b) } else { (b, a) };
            let (load, store) = (Ends { to: tile, ..corner }, Ends { from: tile, ..corner });
            // SAFETY: the caller's promise. The tile has room for these elements, and the second
            // loop reads from it only what the first wrote.
            unsafe {
                for index in 0..write.count {
                    let ends = load.at(Loop { to_step: line, ..write }, index);
                    if read.count == SIDE && read.from_step == element {
                        ends.from.copy_to_nonoverlapping(ends.to, SIDE * WIDTH);
                    } else {
                        copy_row(ends, Loop { to_step: element, ..read }, WIDTH);
                    }
                }
                for index in 0..read.count {
                    let ends = store.at(Loop { from_step: element, ..read }, index);
                    if write.count == SIDE && write.to_step == element {
                        // All is constant, so this is unrolled.
                        copy_row(
                            ends,
                            Loop { count: SIDE, from_step: line, to_step: element },
                            WIDTH,
                        );
                    } else {
                        copy_row(ends, Loop { from_step: line, ..write }, WIDTH);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::StridedBox;

    /// Axes in any order, with gaps and reversals, whose runs lie apart.
    fn any_axes(run: usize, random: &mut fastrand::Rng) -> Vec<Axis> {
        let (mut axes, mut step) = (Vec::new(), run * random.usize(1..3));
        let dimensions = random.usize(1..5);
        for _ in 0..dimensions {
            let count = random.usize(1..[300, 150, 24, 9][dimensions - 1]);
            let sign = if random.u8(..5) == 0 { -1 } else { 1 };
            axes.push(Axis { count, step: sign * step.cast_signed() });
            step = step * count + random.usize(..2);
        }
        random.shuffle(&mut axes);
        axes
    }

    #[test]
    fn any_part_of_any_pattern_is_copied_as_a_walk_by_runs_would() {
        let mut random = fastrand::Rng::with_seed(20);
        for _ in 0..600 {
            let run = random.choice([1, 2, 3, 4, 8, 16, 24]).unwrap();
            let axes = any_axes(run, &mut random);
            let (before, after) = StridedBox::new(0, run, axes.iter().copied()).reach();
            let strided = StridedBox::new(before, run, axes.iter().copied());
            let first = random.usize(..=strided.len()) / random.usize(1..9);
            let bytes = first..strided.len() - random.usize(..=strided.len() - first) / 4;
            let mut places = Vec::new();
            strided.for_each_run(bytes.clone(), |run| places.extend(run));

            let mut memory = Vec::from_iter((0..before + after).map(|_| random.u8(1..)));
            let (mut flat, mut blank) = (vec![0; bytes.len()], vec![0; memory.len()]);
            let copies = [(&mut memory, Direction::Download), (&mut blank, Direction::Upload)];
            for (buffer, direction) in copies {
                let start = buffer.as_mut_ptr().wrapping_add(before);
                // SAFETY: each buffer has all that the pattern reaches, and `flat` has the bytes.
                unsafe { copy(start, (run, &axes), bytes.clone(), flat.as_mut_ptr(), direction) };
            }
            assert!(flat.iter().eq(places.iter().map(|&place| &memory[place])));
            let mut expected = vec![0; memory.len()];
            places.iter().for_each(|&place| expected[place] = memory[place]);
            assert!(blank == expected);
        }
    }
}
