//! One side of a batch: which bytes of some tensors it moves, as its initiator says that.

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Dims, StridedBox, Tensor, TensorInfo, boxes::Picks};
use crate::{Error, Result, limits};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Selection {
    /// Bytes of one contiguous tensor.
    Pages { starts: Arc<[usize]>, lengths: Arc<[Lengths]> },
    /// These indices along the first axis of each tensor in turn, with the cuts made in each block.
    Blocks { numbers: Arc<[usize]>, cuts: Vec<Cut> },
}

/// The next `count` pages each have `len` bytes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Lengths {
    pub len: usize,
    pub count: usize,
}

/// Keeps every `step`th index of `range` along one of a block's dimensions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Cut {
    pub dim: usize,
    pub range: Range<usize>,
    pub step: usize,
}

impl From<Range<usize>> for Selection {
    fn from(page: Range<usize>) -> Self {
        let lengths = [Lengths { len: page.len(), count: 1 }].into();
        Self::Pages { starts: [page.start].into(), lengths }
    }
}

impl Selection {
    /// Fails unless it lies within tensors like these. An error calls them `whose`.
    pub fn check<'a>(
        &self,
        tensors: impl ExactSizeIterator<Item = &'a TensorInfo>,
        are_contiguous: bool,
        whose: &str,
    ) -> Result<()> {
        let mut total: usize = 0;
        match self {
            Self::Pages { starts, lengths } => {
                let count = tensors.len();
                let (Some(tensor), 1, true) = (tensors.last(), count, are_contiguous) else {
                    let why = format!("pages need one contiguous array, which {whose} is not");
                    return Err(Error::Invalid(why));
                };
                Error::check_limit(starts.len(), limits::PAGES, "pages in a batch")?;
                let mut rest = &starts[..];
                for &Lengths { len, count } in lengths.iter() {
                    let last = rest.split_off(..count).and_then(|starts| starts.iter().max());
                    let last = *last.ok_or_else(|| Error::Invalid("a page has no start".into()))?;
                    if last.checked_add(len).is_none_or(|end| end > tensor.byte_len()) {
                        let (page, len) = (last..last.saturating_add(len), tensor.byte_len());
                        let why = format!("bytes {page:?} lie outside {whose}, which has {len}");
                        return Err(Error::Invalid(why));
                    }
                    total = total.saturating_add(len.saturating_mul(count));
                }
            }
            Self::Blocks { numbers, cuts } => {
                Error::check_limit(numbers.len(), limits::PAGES, "blocks in a batch")?;
                Error::check_limit(cuts.len(), limits::DIMENSIONS, "slices of a block")?;
                let last = numbers.iter().max();
                for (index, tensor) in tensors.enumerate() {
                    let invalid = |why| Error::Invalid(format!("array {index} of {whose} {why}"));
                    let block = block_info(tensor, cuts).map_err(invalid)?;
                    if let Some(last) = last.filter(|&&last| last >= tensor.shape()[0]) {
                        return Err(invalid(format!("is {tensor}, which has no block {last}")));
                    }
                    total = total.saturating_add(block.byte_len().saturating_mul(numbers.len()));
                }
            }
        }
        Error::check_limit(total, isize::MAX as usize, "bytes in a batch")
    }

    /// Its boxes, each with the index of its tensor. It must have passed the [check](Self::check).
    pub(super) fn boxes(&self, tensors: &[Tensor]) -> Result<Vec<(usize, StridedBox)>> {
        let mut boxes = Vec::new();
        match self {
            Self::Pages { starts, lengths } => {
                let (origin, mut used) = (tensors[0].layout.start, 0..0);
                for &Lengths { len, count } in lengths.iter() {
                    used = used.end..used.end + count;
                    let picks = Picks { list: starts.clone(), used: used.clone(), step: 1 };
                    boxes.push((0, StridedBox::from(origin..origin + len).picked(picks)));
                }
            }
            Self::Blocks { numbers, .. } if numbers.is_empty() => {}
            Self::Blocks { numbers, cuts } => {
                for (index, tensor) in tensors.iter().enumerate() {
                    let mut block = tensor.clone().narrow(0, 0..1)?;
                    for Cut { dim, range, step } in cuts {
                        block = block.narrow_by(dim + 1, range.clone(), *step)?;
                    }
                    // With one block the stride may be anything, and is not used.
                    let bits = tensor.strides()[0] as i128 * tensor.dtype().bits() as i128;
                    let (list, step) = (numbers.clone(), (bits / 8) as isize);
                    let picks = Picks { list, used: 0..numbers.len(), step };
                    boxes.push((index, block.layout.to_box().picked(picks)));
                }
            }
        }
        Ok(boxes)
    }
}

/// What `cuts` leave of each block of a tensor, or what is wrong with that tensor.
pub(crate) fn block_info(tensor: &TensorInfo, cuts: &[Cut]) -> Result<TensorInfo, String> {
    let Some((_, shape)) = tensor.shape().split_first() else {
        return Err("is a scalar, which has no blocks".into());
    };
    if tensor.dtype().bits() < 8 && !cuts.is_empty() {
        return Err(format!("is {tensor}, whose packed elements cannot be sliced"));
    }
    let mut shape = Dims::from_slice(shape);
    for Cut { dim, range, step } in cuts {
        let fits = |size: &&mut usize| range.start <= range.end && range.end <= **size && *step > 0;
        let Some(size) = shape.get_mut(*dim).filter(fits) else {
            return Err(format!("is {tensor}, whose blocks have no {range:?} in dimension {dim}"));
        };
        *size = range.len().div_ceil(*step);
    }
    TensorInfo::new(tensor.dtype(), &shape).map_err(|error| format!("has bad blocks: {error}"))
}
