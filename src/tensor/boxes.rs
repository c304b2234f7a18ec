//! The one description of bytes in a buffer. A tensor is a strided box, and a batch of pages is a
//! list of them.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

/// Runs of bytes, all of one length, that lie at regular steps. The box's own bytes are counted
/// through the runs in row-major order, without the gaps.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StridedBox {
    /// Where the first run starts in the buffer.
    start: usize,
    run: usize,
    /// The outermost first. A box of one run has none.
    axes: SmallVec<[Axis; 1]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Axis {
    pub count: usize,
    /// In bytes.
    pub step: isize,
}

impl From<Range<usize>> for StridedBox {
    #[inline]
    fn from(bytes: Range<usize>) -> Self {
        Self { start: bytes.start, run: bytes.len(), axes: SmallVec::new() }
    }
}

impl StridedBox {
    pub(super) fn new(start: usize, run: usize, axes: impl Iterator<Item = Axis>) -> Self {
        Self { start, run, axes: axes.collect() }
    }

    /// The same bytes in the same order. Pages of one length at regular steps share a box.
    pub fn of_pages(pages: &[Range<usize>]) -> Vec<Self> {
        let mut boxes: Vec<Self> = Vec::new();
        let mut rest = pages;
        while let Some(first) = rest.first() {
            let step_to = |pair: &[Range<usize>]| pair[1].start.wrapping_sub(pair[0].start);
            let step = rest.get(..2).map_or(0, step_to);
            let is_regular =
                |pair: &&[Range<usize>]| pair[1].len() == first.len() && step_to(pair) == step;
            let count = 1 + rest.windows(2).take_while(is_regular).count();
            let mut strided = Self::from(first.clone());
            if count > 1 {
                strided.axes = smallvec![Axis { count, step: step.cast_signed() }];
            }
            boxes.push(strided);
            rest = &rest[count..];
        }
        boxes
    }

    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.axes.is_empty()
    }

    /// The length of each run.
    pub fn run(&self) -> usize {
        self.run
    }

    /// How many runs there are. Like [`Self::len`], it saturates for a box that a peer made up.
    pub fn runs(&self) -> usize {
        self.axes.iter().fold(1, |runs, axis| runs.saturating_mul(axis.count))
    }

    pub fn len(&self) -> usize {
        self.run.saturating_mul(self.runs())
    }

    /// The bytes of the buffer from the lowest to the highest, unless there are no such addresses.
    pub fn extent(&self) -> Option<Range<usize>> {
        let mut extent = self.start..self.start.checked_add(self.run)?;
        for Axis { count, step } in &self.axes {
            let reach = count.checked_sub(1)?.checked_mul(step.unsigned_abs())?;
            if *step < 0 {
                extent.start = extent.start.checked_sub(reach)?;
            } else {
                extent.end = extent.end.checked_add(reach)?;
            }
        }
        Some(extent)
    }

    /// The box of a buffer that has `bytes` more at its start.
    pub(super) fn shifted(&self, bytes: usize) -> Self {
        Self { start: self.start + bytes, ..self.clone() }
    }

    /// The part of the buffer from the box's byte `offset` to the end of that byte's run.
    #[inline]
    pub fn rest_of_run(&self, offset: usize) -> Range<usize> {
        if self.is_contiguous() {
            return self.start + offset..self.start + self.run;
        }
        let (mut earlier_runs, mut start) = (offset / self.run, self.start);
        for Axis { count, step } in self.axes.iter().rev() {
            start = start.wrapping_add_signed(step * (earlier_runs % count).cast_signed());
            earlier_runs /= count;
        }
        start + offset % self.run..start + self.run
    }

    /// Calls `visit` with the parts of the buffer that hold these `bytes` of the box, in order.
    #[inline]
    pub fn for_each_run(&self, bytes: Range<usize>, mut visit: impl FnMut(Range<usize>)) {
        assert!(bytes.end <= self.len());
        let Some(&Axis { count, step }) = self.axes.last() else {
            return visit(self.start + bytes.start..self.start + bytes.end);
        };
        let mut next = bytes.start;
        while next < bytes.end {
            // Only the first run along the innermost axis takes divisions to find.
            let mut run = self.rest_of_run(next);
            let row = count * self.run;
            let row_end = bytes.end.min((next / row + 1) * row);
            while next < row_end {
                let len = run.len().min(row_end - next);
                visit(run.start..run.start + len);
                next += len;
                // After the row's last run this may wrap, and is then not used.
                run.end = run.end.wrapping_add_signed(step);
                run.start = run.end.wrapping_sub(self.run);
            }
        }
    }

    /// As [`Self::for_each_run`], but whole runs along the innermost axis come together: `visit`
    /// gets the first, and the axis along which it repeats.
    pub(super) fn try_for_each_row<E>(
        &self,
        bytes: Range<usize>,
        mut visit: impl FnMut(Range<usize>, Axis) -> Result<(), E>,
    ) -> Result<(), E> {
        assert!(bytes.end <= self.len());
        let innermost = self.axes.last().copied().unwrap_or(Axis { count: 1, step: 0 });
        let mut next = bytes.start;
        while next < bytes.end {
            let mut run = self.rest_of_run(next);
            run.end = run.end.min(run.start + (bytes.end - next));
            let mut count = 1;
            if run.len() == self.run {
                let left_in_row = innermost.count - next / self.run % innermost.count;
                count = left_in_row.min((bytes.end - next) / self.run);
            }
            next += count * run.len();
            visit(run, Axis { count, step: innermost.step })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes_of(boxes: &[StridedBox]) -> Vec<usize> {
        let mut bytes = Vec::new();
        for strided in boxes {
            strided.for_each_run(0..strided.len(), |run| bytes.extend(run));
        }
        bytes
    }

    #[test]
    fn any_pages_keep_their_bytes_and_order() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..2000 {
            let mut page = |_| {
                let start = 4 * random.usize(..4);
                start..start + random.usize(1..3)
            };
            let pages = Vec::from_iter((0..12).map(&mut page));
            let boxes = StridedBox::of_pages(&pages);
            assert_eq!(bytes_of(&boxes), Vec::from_iter(pages.iter().cloned().flatten()));
            assert_eq!(boxes.iter().map(StridedBox::runs).sum::<usize>(), pages.len());
        }
    }

    #[test]
    fn regular_pages_are_sent_in_a_few_bytes() {
        let pages = Vec::from_iter((0..100_000).rev().map(|page| page * 512..page * 512 + 256));
        let boxes = StridedBox::of_pages(&pages);
        assert!(postcard::to_stdvec(&boxes).unwrap().len() < 16);
        assert_eq!(boxes[0].extent(), Some(0..pages[0].end));
    }

    #[test]
    fn a_box_that_leaves_the_address_space_has_no_extent() {
        let with_axis = |count, step| StridedBox::new(8, 1, [Axis { count, step }].into_iter());
        assert_eq!(with_axis(9, -1).extent(), Some(0..9));
        assert_eq!(with_axis(10, -1).extent(), None);
        assert_eq!(with_axis(4, isize::MAX).extent(), None);
        assert_eq!(with_axis(0, 1).extent(), None);
    }
}
