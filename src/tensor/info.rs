//! What a receiver learns about a tensor.

use std::{fmt, hash};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::DType;
use crate::{Error, Result, limits};

/// One number per dimension, kept inline for the usual few.
pub(crate) type Dims<T> = SmallVec<[T; 4]>;

/// A tensor's element type and shape.
#[derive(Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "(DType, Dims<usize>, u8)")]
pub struct TensorInfo {
    dtype: DType,
    shape: Dims<usize>,
    pub(super) tag: Tag,
    /// Kept because every step of a message asks for it.
    #[serde(skip)]
    byte_len: usize,
}

/// A byte that takes no part in comparisons.
#[derive(Clone, Copy, Debug, Eq, Serialize)]
#[serde(transparent)]
pub(super) struct Tag(pub u8);

impl PartialEq for Tag {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl hash::Hash for Tag {
    fn hash<H: hash::Hasher>(&self, _: &mut H) {}
}

impl TensorInfo {
    pub(crate) fn new(dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::tagged(dtype, Dims::from_slice(shape), 0)
    }

    #[inline]
    pub(crate) fn tagged(dtype: DType, shape: Dims<usize>, tag: u8) -> Result<Self> {
        Error::check_limit(shape.len(), limits::DIMENSIONS, "dimensions in a tensor")?;
        match byte_len(dtype, &shape) {
            Ok(byte_len) => Ok(Self { dtype, shape, tag: Tag(tag), byte_len }),
            Err(why) => Err(invalid(dtype, &shape, why)),
        }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// What [`Tensor::with_tag`](crate::Tensor::with_tag) gave it, or 0. Comparisons ignore this.
    /// The Python package keeps the kind of array here.
    pub fn tag(&self) -> u8 {
        self.tag.0
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size of the elements together, without gaps.
    pub fn byte_len(&self) -> usize {
        self.byte_len
    }

    /// Whether both describe the same data, so that its bytes mean the same in `other`.
    ///
    /// One shape must come from the other by merging neighbouring axes, with axes of length 1 left
    /// out. Or else one of the two is flat raw bytes.
    pub(crate) fn can_fill(&self, other: &Self) -> bool {
        if self.byte_len != other.byte_len {
            return false;
        }
        let (ours, theirs) = (self.boundaries(), other.boundaries());
        let is_raw =
            |info: &Self, boundaries: &[usize]| info.dtype == DType::U8 && boundaries.len() <= 1;
        let is_merged =
            |coarse: &[usize], fine: &[usize]| coarse.iter().all(|it| fine.contains(it));
        is_raw(self, &ours)
            || is_raw(other, &theirs)
            || (self.dtype == other.dtype
                && (is_merged(&ours, &theirs) || is_merged(&theirs, &ours)))
    }

    /// For each axis longer than 1, how many slices it and those before it cut the tensor into.
    fn boundaries(&self) -> Dims<usize> {
        let mut boundaries = Dims::new();
        for &size in self.shape.iter().filter(|&&size| size != 1) {
            boundaries.push(boundaries.last().unwrap_or(&1) * size);
        }
        boundaries
    }
}

#[inline]
fn byte_len(dtype: DType, shape: &[usize]) -> Result<usize, &'static str> {
    // Empty dimensions count as one, since strides are products of the others.
    let (mut bits, mut is_empty) = (dtype.bits(), false);
    for &size in shape {
        (bits, is_empty) = (bits.saturating_mul(size.max(1)), is_empty | (size == 0));
    }
    match bits {
        _ if isize::try_from(bits).is_err() => Err("is too large to address"),
        _ if is_empty => Ok(0),
        _ if bits.is_multiple_of(8) => Ok(bits / 8),
        _ => Err("does not fill a whole number of bytes"),
    }
}

#[cold]
fn invalid(dtype: DType, shape: &[usize], why: &str) -> Error {
    Error::Invalid(format!("{dtype}{shape:?} {why}"))
}

impl TryFrom<(DType, Dims<usize>, u8)> for TensorInfo {
    type Error = Error;

    fn try_from((dtype, shape, tag): (DType, Dims<usize>, u8)) -> Result<Self> {
        Self::tagged(dtype, shape, tag)
    }
}

/// A derived one would push the dimensions one by one.
impl Clone for TensorInfo {
    fn clone(&self) -> Self {
        Self { shape: Dims::from_slice(&self.shape), ..*self }
    }
}

impl fmt::Display for TensorInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shapes_fit_only_by_merging_axes_or_as_flat_bytes() {
        let fits = |a: (DType, &[usize]), b: (DType, &[usize])| {
            let (a, b) = (TensorInfo::new(a.0, a.1).unwrap(), TensorInfo::new(b.0, b.1).unwrap());
            assert_eq!(a.can_fill(&b), b.can_fill(&a));
            a.can_fill(&b)
        };
        let (f32, u8) = (DType::F32, DType::U8);
        for shape in [&[24][..], &[6, 4], &[2, 12], &[1, 2, 1, 3, 4, 1]] {
            assert!(fits((f32, &[2, 3, 4]), (f32, shape)), "{shape:?}");
        }
        for shape in [&[4, 3, 2][..], &[3, 2, 4], &[2, 4, 3], &[4, 6], &[12, 2], &[23]] {
            assert!(!fits((f32, &[2, 3, 4]), (f32, shape)), "{shape:?}");
        }
        assert!(!fits((f32, &[2, 12]), (f32, &[6, 4])));
        assert!(fits((f32, &[]), (f32, &[1, 1])) && fits((f32, &[]), (u8, &[4])));
        assert!(fits((f32, &[2, 3]), (u8, &[24])) && fits((f32, &[2, 3]), (u8, &[1, 24])));
        assert!(!fits((f32, &[2, 3]), (u8, &[3, 8])) && !fits((u8, &[2, 3]), (u8, &[3, 2])));
        assert!(!fits((f32, &[6]), (DType::I32, &[6])));
    }
}
