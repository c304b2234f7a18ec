//! Other ways to look at a tensor's memory.

use std::ops::Range;

use super::{DType, Layout, Tensor, TensorInfo};
use crate::{Error, Result};

/// Views copy nothing. Each consumes its tensor, so that the view can be written; clone the
/// tensor first to keep both.
impl Tensor {
    /// The same elements of a contiguous tensor, in another shape.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        let dtype = self.dtype();
        self.reinterpret(dtype, shape)
    }

    /// The same bytes of a contiguous tensor, as another element type and shape.
    pub fn reinterpret(self, dtype: DType, shape: &[usize]) -> Result<Self> {
        let (range, info) = (self.contiguous_range()?, TensorInfo::new(dtype, shape)?);
        if info.byte_len() != range.len() {
            return Err(Error::Invalid(format!("{self:?} and {info} differ in size")));
        }
        Ok(Self { layout: Layout::contiguous(info, range.start).into(), ..self })
    }

    /// The tensor with dimensions `a` and `b` swapped.
    pub fn transpose(self, a: usize, b: usize) -> Result<Self> {
        self.size(a.max(b))?;
        let (mut shape, mut strides) = (self.shape().to_vec(), self.layout.strides.clone());
        shape.swap(a, b);
        strides.swap(a, b);
        let start = self.layout.start;
        self.relaid(&shape, &strides, start)
    }

    /// The part of the tensor whose index along `dim` lies in `range`.
    pub fn narrow(self, dim: usize, range: Range<usize>) -> Result<Self> {
        self.narrow_by(dim, range, 1)
    }

    /// As [`Self::narrow`], with only every `step`th index.
    pub(super) fn narrow_by(self, dim: usize, range: Range<usize>, step: usize) -> Result<Self> {
        if range.start > range.end || range.end > self.size(dim)? {
            return Err(Error::Invalid(format!("{range:?} is not in dimension {dim} of {self:?}")));
        }
        let (mut shape, mut strides) = (self.shape().to_vec(), self.layout.strides.clone());
        shape[dim] = range.len().div_ceil(step);
        let skipped = if range.is_empty() { 0 } else { range.start as i128 * strides[dim] as i128 };
        let start = self.byte_position(self.layout.start, skipped)?;
        if shape[dim] > 1 {
            strides[dim] *= step.cast_signed();
        }
        self.relaid(&shape, &strides, start)
    }

    /// Any view of the tensor's whole memory, including what its present view leaves out.
    /// `strides` and `offset` count elements, and `offset` starts where the memory does.
    pub fn as_strided(self, shape: &[usize], strides: &[isize], offset: usize) -> Result<Self> {
        let start = self.byte_position(0, offset as i128)?;
        self.relaid(shape, strides, start)
    }

    /// Those of its bytes, if it has them, and they lie together where slices of them can be taken.
    pub(crate) fn byte_view(&self, range: Range<usize>) -> Option<Self> {
        if !self.is_contiguous() || self.device().is_some() || self.buffer.hold().is_some() {
            return None;
        }
        self.clone().reinterpret(DType::U8, &[self.byte_len()]).ok()?.narrow(0, range).ok()
    }

    fn size(&self, dim: usize) -> Result<usize> {
        let size = self.shape().get(dim).copied();
        size.ok_or_else(|| Error::Invalid(format!("{self:?} has no dimension {dim}")))
    }

    fn byte_position(&self, start: usize, elements: i128) -> Result<usize> {
        let bits = elements * self.dtype().bits() as i128;
        let position = usize::try_from(start as i128 + bits / 8).ok().filter(|_| bits % 8 == 0);
        position.ok_or_else(|| {
            Error::Invalid(format!("element {elements} of {self:?} is not at an addressable byte"))
        })
    }

    fn relaid(self, shape: &[usize], strides: &[isize], start: usize) -> Result<Self> {
        let info = TensorInfo::new(self.dtype(), shape)?;
        Ok(Self {
            layout: Layout::strided(info, strides, start, self.buffer.len())?.into(),
            ..self
        })
    }
}
