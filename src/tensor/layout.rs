//! Where a tensor's elements lie in its buffer.

use std::ops::Range;

use super::{StridedBox, TensorInfo, boxes::Axis, info::Dims};
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(super) struct Layout {
    pub info: TensorInfo,
    /// In elements.
    pub strides: Dims<isize>,
    /// Where the first element lies, in bytes.
    pub start: usize,
    /// The dimensions from this one on form one gapless run.
    inner: usize,
}

impl Layout {
    pub fn contiguous(info: TensorInfo, start: usize) -> Self {
        let mut strides: Dims<isize> = Dims::from_elem(1, info.shape().len());
        for dim in (1..strides.len()).rev() {
            strides[dim - 1] = strides[dim] * info.shape()[dim].max(1) as isize;
        }
        Self { info, strides, start, inner: 0 }
    }

    /// A layout whose every element lies within a buffer of `capacity` bytes.
    pub fn strided(
        info: TensorInfo,
        strides: &[isize],
        start: usize,
        capacity: usize,
    ) -> Result<Self> {
        let invalid = |why| Error::Invalid(format!("{info} with strides {strides:?} {why}"));
        if strides.len() != info.shape().len() {
            return Err(invalid("needs one stride per dimension"));
        }
        if info.is_empty() {
            return Ok(Self::contiguous(info, 0));
        }
        let (mut inner, mut run) = (strides.len(), 1);
        while inner > 0 && (info.shape()[inner - 1] == 1 || strides[inner - 1] == run) {
            inner -= 1;
            run *= info.shape()[inner] as isize;
        }
        let bits = info.dtype().bits() as i128;
        if inner > 0 && bits < 8 {
            return Err(invalid("has packed elements, so it must be contiguous"));
        }
        let reach = info.shape().iter().zip(strides).map(|(&n, &s)| (n as i128 - 1) * s as i128);
        let lowest: i128 = reach.clone().filter(|&reach| reach < 0).sum();
        let highest: i128 = reach.filter(|&reach| reach > 0).sum();
        let in_bytes = |elements: i128| start as i128 + elements.saturating_mul(bits) / 8;
        if in_bytes(lowest) < 0 || in_bytes(highest + 1) > capacity as i128 {
            return Err(invalid(&format!("reaches outside its {capacity} bytes of memory")));
        }
        Ok(Self { info, strides: strides.into(), start, inner })
    }

    pub fn is_contiguous(&self) -> bool {
        self.inner == 0
    }

    /// Whether the elements are certain to lie apart, as they must to be written.
    #[inline]
    pub fn is_injective(&self) -> bool {
        self.is_contiguous() || self.strides_nest()
    }

    #[inline(never)]
    fn strides_nest(&self) -> bool {
        let nest = |extent, (stride, size): (usize, usize)| {
            (stride >= extent).then(|| extent + stride * (size - 1))
        };
        self.dimensions_by_stride().into_iter().try_fold(1, nest).is_some()
    }

    /// The length of the stride, and the size, of each dimension of more than one element.
    pub fn dimensions_by_stride(&self) -> Dims<(usize, usize)> {
        let strides = self.strides.iter().map(|stride| stride.unsigned_abs());
        let sizes = self.info.shape().iter().copied();
        let mut dimensions: Dims<_> = strides.zip(sizes).filter(|(_, size)| *size > 1).collect();
        dimensions.sort_unstable();
        dimensions
    }

    /// The bytes of the buffer from the lowest element to the highest.
    pub fn extent(&self) -> Range<usize> {
        self.to_box().extent()
    }

    /// Whether an element has that byte of its [extent](Self::extent). It must be injective.
    pub fn covers(&self, byte: usize) -> bool {
        if self.is_contiguous() {
            return true;
        }
        let mut element = (byte - self.extent().start) / self.info.dtype().width();
        for (stride, size) in self.dimensions_by_stride().into_iter().rev() {
            element -= (element / stride.max(1)).min(size - 1) * stride;
        }
        element == 0
    }

    /// Where the tensor's bytes lie.
    #[inline]
    pub fn to_box(&self) -> StridedBox {
        if self.is_contiguous() {
            (self.start..self.start + self.info.byte_len()).into()
        } else {
            self.to_strided_box()
        }
    }

    #[inline(never)]
    fn to_strided_box(&self) -> StridedBox {
        let width = self.info.dtype().width();
        let (outer, inner) = self.info.shape().split_at(self.inner);
        // A dimension of one may have any stride.
        let dimensions = outer.iter().zip(&self.strides).filter(|(count, _)| **count > 1);
        let axes = dimensions.map(|(&count, stride)| Axis { count, step: stride * width as isize });
        StridedBox::new(self.start, inner.iter().product::<usize>() * width, axes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    #[test]
    fn runs_agree_with_plain_indexing() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut accepted = 0;
        for _ in 0..5000 {
            let shape: Vec<_> = (0..random.usize(..5)).map(|_| random.usize(1..5)).collect();
            let strides: Vec<_> = shape.iter().map(|_| random.isize(-6..12)).collect();
            let info = TensorInfo::new(DType::U16, &shape).unwrap();
            let positions: Vec<isize> = (0..info.byte_len())
                .map(|byte| {
                    let (mut element, mut at) = (byte / 2, 40 + byte as isize % 2);
                    for (size, stride) in shape.iter().zip(&strides).rev() {
                        at += (element % size) as isize * stride * 2;
                        element /= size;
                    }
                    at
                })
                .collect();
            let layout = Layout::strided(info, &strides, 40, 128);
            assert_eq!(layout.is_ok(), positions.iter().all(|at| (0..128).contains(at)));
            let Ok(layout) = layout else { continue };
            accepted += 1;

            let start = random.usize(..=positions.len());
            let bytes = start..random.usize(start..=positions.len());
            let mut visited = Vec::new();
            layout
                .to_box()
                .for_each_run(bytes.clone(), |run| visited.extend(run.map(|at| at as isize)));
            assert_eq!(visited, positions[bytes.clone()]);
            visited.clear();
            let Ok(()) = layout.to_box().try_for_each_row(bytes.clone(), |run, axis| {
                for shift in (0..axis.count as isize).map(|index| index * axis.step) {
                    visited.extend(run.clone().map(|at| at as isize + shift));
                }
                Ok::<_, std::convert::Infallible>(())
            });
            assert_eq!(visited, positions[bytes]);
            let distinct: std::collections::HashSet<_> = positions.iter().collect();
            assert!(!layout.is_injective() || distinct.len() == positions.len());
            let (lowest, highest) =
                (positions.iter().min().unwrap(), positions.iter().max().unwrap());
            assert_eq!(layout.extent(), *lowest as usize..*highest as usize + 1);
            let is_right = |byte| layout.covers(byte) == distinct.contains(&(byte as isize));
            assert!(!layout.is_injective() || layout.extent().all(is_right));
        }
        assert!(accepted > 1000);
    }
}
