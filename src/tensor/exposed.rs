//! Tensors whose pages or blocks several transfers may use at once.

use std::mem;

use super::{Payload, Selection, Tensor};
use crate::{Error, Result};

/// If the tensors are writable they were ours alone, and are given back only when they are again:
/// so in between, nobody holds a reference to their bytes.
pub(crate) struct Exposed {
    tensors: Vec<Tensor>,
    is_writable: bool,
}

impl Exposed {
    pub fn byte_len(&self) -> usize {
        self.tensors.iter().map(Tensor::byte_len).sum()
    }

    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// Takes the tensors, unless it fails.
    pub fn open(tensors: &mut Vec<Tensor>, is_writable: bool) -> Result<Self> {
        for tensor in tensors.iter().filter(|tensor| tensor.device().is_none()) {
            // Peers may read what nobody has written, so a loan must count all of it as touched.
            tensor.buffer.pointer(tensor.layout.extent());
        }
        if is_writable {
            Tensor::check_all_writable(tensors.iter())?;
        }
        Ok(Self { tensors: mem::take(tensors), is_writable })
    }

    /// The first element of one of the tensors.
    pub fn as_ptr(&self, index: usize) -> Result<*mut u8> {
        let tensor = self.tensor(index)?;
        tensor.check_on_host()?;
        Ok(tensor.buffer.pointer(tensor.layout.start..tensor.layout.start))
    }

    fn tensor(&self, index: usize) -> Result<&Tensor> {
        let missing = || Error::Invalid(format!("the region has no array {index}"));
        self.tensors.get(index).ok_or_else(missing)
    }

    /// The selected bytes, to be received if `is_sink` and otherwise sent.
    pub fn payload(&self, selection: &Selection, is_sink: bool) -> Result<Payload> {
        self.select(self.tensors.clone(), selection, is_sink)
    }

    /// As [`Self::payload`], of only one of the tensors.
    pub fn payload_of(
        &self,
        index: usize,
        selection: &Selection,
        is_sink: bool,
    ) -> Result<Payload> {
        self.select(vec![self.tensor(index)?.clone()], selection, is_sink)
    }

    fn select(
        &self,
        tensors: Vec<Tensor>,
        selection: &Selection,
        is_sink: bool,
    ) -> Result<Payload> {
        if is_sink && !self.is_writable {
            return Err(Error::Invalid("the region is read-only".into()));
        }
        let are_contiguous = tensors.iter().all(Tensor::is_contiguous);
        selection.check(tensors.iter().map(Tensor::info), are_contiguous, "the region")?;
        let boxes = selection.boxes(&tensors)?;
        if is_sink {
            for tensor in &tensors {
                tensor.buffer.announce_write();
            }
        }
        Ok(Payload::of_exposed(tensors, boxes.into_iter(), is_sink))
    }

    /// The tensors, unless the fabric may still write to one.
    pub fn reclaim(self) -> Option<Vec<Tensor>> {
        let views = Tensor::count_views(self.tensors.iter());
        let are_quiet = self.tensors.iter().all(move |tensor| tensor.has_owners(views(tensor)));
        (are_quiet || !self.is_writable).then_some(self.tensors)
    }
}
