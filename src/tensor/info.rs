//! What a receiver learns about a tensor.

use std::{fmt, hash};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::DType;
use crate::{Error, Result, limits};

/// One number per dimension, kept inline for the usual few.
pub(super) type Dims<T> = SmallVec<[T; 4]>;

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
        Self::checked(dtype, Dims::from_slice(shape), Tag(0))
    }

    #[inline]
    fn checked(dtype: DType, shape: Dims<usize>, tag: Tag) -> Result<Self> {
        Error::check_limit(shape.len(), limits::DIMENSIONS, "dimensions in a tensor")?;
        let info = Self { dtype, shape, tag, byte_len: 0 };
        let shape = info.shape();
        // Empty dimensions count as one, since strides are products of the others.
        let bits = shape.iter().try_fold(dtype.bits(), |bits, &size| bits.checked_mul(size.max(1)));
        if bits.is_none_or(|bits| isize::try_from(bits).is_err()) {
            return Err(Error::Invalid(format!("{info} is too large to address")));
        }
        let bits = info.len() * dtype.bits();
        if !bits.is_multiple_of(8) {
            return Err(Error::Invalid(format!("{info} does not fill a whole number of bytes")));
        }
        Ok(Self { byte_len: bits / 8, ..info })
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
}

impl TryFrom<(DType, Dims<usize>, u8)> for TensorInfo {
    type Error = Error;

    fn try_from((dtype, shape, tag): (DType, Dims<usize>, u8)) -> Result<Self> {
        Self::checked(dtype, shape, Tag(tag))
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
