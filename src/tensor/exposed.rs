//! A tensor whose pages several transfers may use at once.

use std::ops::Range;

use super::{Payload, StridedBox, Tensor};
use crate::{Error, Result, limits};

/// A contiguous tensor, addressed by byte. If it is writable it was ours alone, and is given back
/// only when it is again: so in between, nobody holds a reference to its bytes.
pub(crate) struct Exposed {
    tensor: Tensor,
    is_writable: bool,
}

impl Exposed {
    /// Takes the tensor, unless it fails.
    pub fn open(tensor: &mut Option<Tensor>, is_writable: bool) -> Result<Self> {
        let given = tensor.as_mut().expect("a tensor is given");
        let range = given.contiguous_range()?;
        if given.device().is_none() {
            // Peers may read what nobody has written, so a loan must count all of it as touched.
            given.buffer.pointer(range);
        }
        if is_writable {
            given.check_writable()?;
        }
        Ok(Self { tensor: tensor.take().expect("just seen"), is_writable })
    }

    pub fn len(&self) -> usize {
        self.tensor.byte_len()
    }

    pub fn as_ptr(&self) -> Result<*mut u8> {
        let start = self.tensor.host_range()?.start;
        Ok(self.tensor.buffer.pointer(start..start))
    }

    /// The bytes of `boxes`, one after another, to be received if `is_sink` and otherwise sent.
    pub fn payload(&self, boxes: &[StridedBox], is_sink: bool) -> Result<Payload> {
        if is_sink && !self.is_writable {
            return Err(Error::Invalid("the region is read-only".into()));
        }
        let mut pages: usize = 0;
        for strided in boxes {
            let extent = strided.extent().unwrap_or(0..usize::MAX);
            Self::check_page(&extent, self.len(), "the tensor")?;
            pages = pages.saturating_add(strided.runs());
        }
        Error::check_limit(pages, limits::PAGES, "pages in a batch")?;
        if is_sink {
            self.tensor.buffer.announce_write();
        }
        Ok(Payload::of_exposed(self.tensor.clone(), boxes, is_sink))
    }

    /// The tensor, unless the fabric may still write to it.
    pub fn reclaim(self) -> Option<Tensor> {
        (!self.is_writable || self.tensor.is_exclusive()).then_some(self.tensor)
    }

    pub fn check_page(range: &Range<usize>, len: usize, whole: &str) -> Result<()> {
        if range.start <= range.end && range.end <= len {
            return Ok(());
        }
        Err(Error::Invalid(format!("bytes {range:?} lie outside {whole}, which has {len}")))
    }
}
