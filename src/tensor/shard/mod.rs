//! Parts of tensors, as the ranks that share a version hold them and pass them on.
//!
//! A rank keeps its shards in a [`Store`]. A [`Grid`] cuts each into blocks, which have checksums.
//! A store may have a [`Blob`] in their place, as those of files do.
//!
//! Readers ask for [`Piece`]s, which a holder packs into a chunk and the reader unpacks.

mod blob;
mod bounds;
pub(crate) mod cast;
mod changes;
mod pack;
mod publication;
mod store;
mod unpack;

pub(crate) use blob::{Blob, Storage};
pub(crate) use bounds::{Bounds, CELL, Grid};
pub(crate) use pack::{Packed, PieceHeader, pack_in_place};
pub(crate) use publication::{Described, Publication, Snapshot};
pub(crate) use store::{Block, HeldShard, Located, Lookup, Piece, Store, TensorKey};

use super::{DType, Tensor, TensorInfo};
use crate::{Error, Result};

/// Says which part of a whole tensor a tensor is.
///
/// ```
/// // Rows 512 to 1023 of a matrix, if the tensor has 512 rows.
/// let shard = railcast::Shard::at(&[512, 0]).within(&[2048, 768]);
/// ```
#[derive(Clone, Debug)]
pub struct Shard {
    pub(crate) name: Option<String>,
    offset: Option<Vec<usize>>,
    pub(crate) shape: Option<Vec<usize>>,
}

impl Shard {
    /// The whole tensor.
    pub const WHOLE: Self = Self { name: None, offset: None, shape: None };

    /// The box whose first element has these indices in the whole tensor.
    pub fn at(offset: &[usize]) -> Self {
        Self { offset: Some(offset.into()), ..Self::WHOLE }
    }

    /// Gives the shape of the whole tensor. A publisher must. For a fetcher it is checked.
    #[must_use]
    pub fn within(self, shape: &[usize]) -> Self {
        Self { shape: Some(shape.into()), ..self }
    }

    /// Names the whole tensor, if that has another name than the shard has in its set. So one set can
    /// have several shards of a tensor.
    #[must_use]
    pub fn of(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.offset.is_none()
    }

    /// Where `part` lies in the [sliceable](TensorInfo::sliceable) form of `whole`.
    pub(crate) fn locate(
        &self,
        name: &str,
        part: &TensorInfo,
        whole: &TensorInfo,
    ) -> Result<Bounds> {
        let zeros = || vec![0; part.shape().len()];
        let offset = self.offset.clone().unwrap_or_else(zeros);
        let (bounds, all) = (Bounds::at(&offset, part.shape()), Bounds::whole(whole.shape()));
        if offset.len() != part.shape().len() || !all.contains(&bounds) {
            return Err(Error::Sharding(format!(
                "{name:?} is {whole}, which has no shard of shape {:?} at {offset:?}",
                part.shape()
            )));
        }
        if bounds == all {
            return Ok(Bounds::whole(whole.sliceable().shape()));
        }
        if whole.dtype().bits() < 8 {
            return Err(Error::Sharding(format!(
                "{name:?} is {whole}, whose packed elements cannot be sharded"
            )));
        }
        Ok(bounds)
    }
}

impl TensorInfo {
    /// The same bytes with at least one axis, and with elements of whole bytes.
    pub(crate) fn sliceable(&self) -> Self {
        let flat = match self.dtype() {
            dtype if dtype.bits() < 8 => Self::new(DType::U8, &[self.byte_len()]),
            dtype if self.shape().is_empty() => Self::new(dtype, &[1]),
            _ => return self.clone(),
        };
        flat.expect("it has the same size")
    }
}

impl Tensor {
    fn sliceable(&self) -> Self {
        let info = self.info().sliceable();
        if info == *self.info() { self.clone() } else { self.clone().described_as(info) }
    }
}

/// It guards against accidents, and not against an attacker.
pub(crate) fn checksum(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes)
}
