//! The one description of bytes in a buffer. A tensor is a strided box. So are pages of one length,
//! and the same slice of some blocks of an array.

use std::{convert::Infallible, ops::Range, sync::Arc};

use smallvec::SmallVec;

/// A run is followed through at most this many picks, so that finding its end stays cheap.
const MAX_MERGED_PICKS: usize = 4096;

/// Runs of bytes, all of one length, that lie at regular steps. That pattern may be repeated at
/// [picked](Picks) places. The box's own bytes are counted through the runs in row-major order,
/// without the gaps.
#[derive(Clone, Debug)]
pub(super) struct StridedBox {
    /// Where the first run starts in the buffer, or would if 0 were picked.
    start: usize,
    run: usize,
    /// The outermost first. A pattern of one run has none.
    axes: SmallVec<[Axis; 1]>,
    picks: Option<Picks>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Axis {
    pub count: usize,
    /// In bytes.
    pub step: isize,
}

/// An outermost axis of which only the listed indices count, in the order of the list.
#[derive(Clone, Debug)]
pub(super) struct Picks {
    /// Boxes share it, so that many blocks of many arrays take no more than their sum.
    pub list: Arc<[usize]>,
    /// The part of the list that is this box's.
    pub used: Range<usize>,
    /// In bytes.
    pub step: isize,
}

impl From<Range<usize>> for StridedBox {
    #[inline]
    fn from(bytes: Range<usize>) -> Self {
        Self { start: bytes.start, run: bytes.len(), axes: SmallVec::new(), picks: None }
    }
}

impl StridedBox {
    pub fn new(start: usize, run: usize, axes: impl Iterator<Item = Axis>) -> Self {
        Self { start, run, axes: axes.collect(), picks: None }
    }

    /// The pattern, repeated at each of the `picks`.
    pub fn picked(self, picks: Picks) -> Self {
        Self { picks: Some(picks), ..self }
    }

    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.axes.is_empty() && self.picks.is_none()
    }

    /// The length of each run.
    pub fn run(&self) -> usize {
        self.run
    }

    pub fn axes(&self) -> &[Axis] {
        &self.axes
    }

    pub fn pattern_len(&self) -> usize {
        self.axes.iter().fold(self.run, |len, axis| len * axis.count)
    }

    pub fn len(&self) -> usize {
        self.pattern_len() * self.picks.as_ref().map_or(1, |picks| picks.used.len())
    }

    /// How many bytes of the buffer the pattern reaches before its first run, and from there on.
    pub fn reach(&self) -> (usize, usize) {
        let (mut before, mut after) = (0, self.run);
        for Axis { count, step } in &self.axes {
            let reach = (count - 1) * step.unsigned_abs();
            if *step < 0 {
                before += reach;
            } else {
                after += reach;
            }
        }
        (before, after)
    }

    /// The bytes of the buffer from the lowest to the highest, of a box with no picks.
    pub fn extent(&self) -> Range<usize> {
        assert!(self.picks.is_none());
        let (before, after) = self.reach();
        self.start - before..self.start + after
    }

    /// Where the pattern starts for the `nth` time.
    #[inline]
    fn start_of(&self, nth: usize) -> usize {
        let Some(Picks { list, used, step }) = &self.picks else { return self.start };
        self.start.wrapping_add_signed(list[used.start + nth].cast_signed() * step)
    }

    /// The part of the buffer from the box's byte `offset` to the end of that byte's run.
    #[inline]
    pub fn rest_of_run(&self, offset: usize) -> Range<usize> {
        if self.is_contiguous() {
            return self.start + offset..self.start + self.run;
        }
        let (mut earlier_runs, mut shift) = (offset / self.run, 0);
        for Axis { count, step } in self.axes.iter().rev() {
            shift += step * (earlier_runs % count).cast_signed();
            earlier_runs /= count;
        }
        let start = self.start_of(earlier_runs).wrapping_add_signed(shift);
        start + offset % self.run..start + self.run
    }

    /// The part of the buffer that holds the first of these `bytes`, for as far as it has no gap.
    #[inline]
    pub fn first_run(&self, bytes: Range<usize>) -> Range<usize> {
        let mut run = self.rest_of_run(bytes.start);
        if self.picks.is_some() && self.axes.is_empty() {
            let later = bytes.start / self.run + 1..bytes.end.div_ceil(self.run);
            for nth in later.take(MAX_MERGED_PICKS) {
                if self.start_of(nth) != run.end {
                    break;
                }
                run.end += self.run;
            }
        }
        run.start..run.end.min(run.start + bytes.len())
    }

    /// For each time that the pattern has some of these `bytes`: where it starts, and which of its
    /// own bytes they are.
    #[inline]
    pub fn patterns(&self, bytes: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        assert!(bytes.end <= self.len());
        let len = self.pattern_len().max(1);
        let end = if bytes.is_empty() { 0 } else { bytes.end.div_ceil(len) };
        (bytes.start / len..end).map(move |nth| {
            let first = nth * len;
            (self.start_of(nth), bytes.start.saturating_sub(first)..len.min(bytes.end - first))
        })
    }

    /// Calls `visit` with the parts of the buffer that hold these `bytes` of the box, in order.
    pub fn for_each_run(&self, bytes: Range<usize>, mut visit: impl FnMut(Range<usize>)) {
        let Ok(()) = self.try_for_each_row::<Infallible>(bytes, |run, axis| {
            for index in 0..axis.count.cast_signed() {
                let start = run.start.wrapping_add_signed(index * axis.step);
                visit(start..start + run.len());
            }
            Ok(())
        });
    }

    /// As [`Self::for_each_run`], but whole runs at regular steps come together: `visit` gets the
    /// first, and the axis along which it repeats.
    pub fn try_for_each_row<E>(
        &self,
        bytes: Range<usize>,
        mut visit: impl FnMut(Range<usize>, Axis) -> Result<(), E>,
    ) -> Result<(), E> {
        assert!(bytes.end <= self.len());
        let mut next = bytes.start;
        while next < bytes.end {
            let mut run = self.rest_of_run(next);
            run.end = run.end.min(run.start + (bytes.end - next));
            let whole_runs = if run.len() == self.run { (bytes.end - next) / self.run } else { 1 };
            let row = self.row_from(next / self.run, whole_runs);
            next += row.count * run.len();
            visit(run, row)?;
        }
        Ok(())
    }

    /// The runs that lie at regular steps from the `nth` on, up to `most` of them.
    fn row_from(&self, nth: usize, most: usize) -> Axis {
        if let Some(&Axis { count, step }) = self.axes.last() {
            return Axis { count: most.min(count - nth % count), step };
        }
        if most == 1 {
            return Axis { count: 1, step: 0 };
        }
        let step_to = |nth: usize| self.start_of(nth).wrapping_sub(self.start_of(nth - 1));
        let step = step_to(nth + 1);
        let regular = (nth + 1..nth + most).take_while(|&next| step_to(next) == step);
        Axis { count: 1 + regular.count(), step: step.cast_signed() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pages(len: usize, starts: &[usize]) -> StridedBox {
        StridedBox::from(0..len).picked(Picks {
            list: starts.into(),
            used: 0..starts.len(),
            step: 1,
        })
    }

    #[test]
    fn any_pages_keep_their_bytes_and_order() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..2000 {
            let len = random.usize(1..4);
            let starts = Vec::from_iter((0..12).map(|_| 2 * random.usize(..4)));
            let expected = Vec::from_iter(starts.iter().flat_map(|&start| start..start + len));
            let first = random.usize(..expected.len());
            let bytes = first..random.usize(first..expected.len()) + 1;
            let (strided, expected) = (pages(len, &starts), &expected[bytes.clone()]);

            let mut visited = Vec::new();
            strided.for_each_run(bytes.clone(), |run| visited.extend(run));
            assert_eq!(visited, expected);
            let gapless = expected.chunk_by(|a, b| a + 1 == *b).next().unwrap();
            assert_eq!(Vec::from_iter(strided.first_run(bytes)), gapless);
        }
    }

    #[test]
    fn regular_pages_are_one_row() {
        let strided = pages(256, &Vec::from_iter((0..1000).rev().map(|page| page * 512)));
        let mut rows = Vec::new();
        let Ok(()) = strided.try_for_each_row::<Infallible>(0..strided.len(), |run, axis| {
            rows.push((run.start, axis.count, axis.step));
            Ok(())
        });
        assert_eq!(rows, [(999 * 512, 1000, -512)]);
    }
}
