//! Callers' arrays as tensors: to send from, or on loan to be filled.

use std::{hash::Hash, ops::Range, ptr, slice};

use pyo3::prelude::*;
use railcast::{
    DType, Node, Result, Tensor, TensorSet,
    foreign::{self, Loan},
};

use crate::{
    autograd::{self, Fill, ViewOwner},
    memory::Allocation,
    owner::Owner,
};

/// An array as `_arrays.py` describes it, which vouches that its elements are there for as long as
/// the owner lives, and writable if it is to be filled.
#[derive(FromPyObject)]
pub struct View(
    /// The owner.
    ViewOwner,
    /// The first element's address.
    usize,
    /// The element type's index.
    usize,
    /// The shape.
    Vec<usize>,
    /// The strides in elements, unless it is contiguous.
    Option<Vec<isize>>,
    /// The tag.
    u8,
);

/// An array that is being filled. Dropping this takes it back.
pub struct Sink {
    /// With none, the operation has other memory, which is copied at the end.
    loan: Option<Loan>,
    /// Dropping it tells autograd of the write.
    fill: Option<Py<Fill>>,
    view: View,
}

/// An array's bytes, kept alive.
struct Kept {
    start: usize,
    len: usize,
    _owner: Owner,
}

impl AsRef<[u8]> for Kept {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the view's promise. The library keeps only the address.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.start), self.len) }
    }
}

impl View {
    fn dtype(&self) -> DType {
        DType::ALL[self.2]
    }

    /// The bytes from the lowest element to the highest, and how many elements precede the first.
    fn extent(&self) -> (*mut [u8], usize) {
        let Self(_, address, _, shape, strides, _) = self;
        let (before, after) = match strides {
            _ if shape.contains(&0) => {
                return (ptr::slice_from_raw_parts_mut(ptr::dangling_mut(), 0), 0);
            }
            None => (0, shape.iter().product()),
            Some(strides) => {
                shape.iter().zip(strides).fold((0, 1), |(before, after), (n, step)| {
                    let reach = (n - 1) * step.unsigned_abs();
                    if *step < 0 { (before + reach, after) } else { (before, after + reach) }
                })
            }
        };
        let width = self.dtype().bits() / 8;
        let start = ptr::with_exposed_provenance_mut(address - before * width);
        (ptr::slice_from_raw_parts_mut(start, (before + after) * width), before)
    }

    /// Gives the extent's bytes the array's type and layout.
    fn lay_out(&self, bytes: Tensor) -> Result<Tensor> {
        let (Self(_, _, _, shape, strides, tag), dtype) = (self, self.dtype());
        let tensor = match strides {
            None => bytes.reinterpret(dtype, shape),
            Some(strides) => {
                let elements = bytes.byte_len() * 8 / dtype.bits();
                bytes.reinterpret(dtype, &[elements])?.as_strided(shape, strides, self.extent().1)
            }
        };
        Ok(tensor?.with_tag(*tag))
    }

    /// The array as a tensor to send, which keeps it alive.
    pub fn source(&self, py: Python<'_>) -> Result<Tensor> {
        let pooled = Allocation::around(self.extent().0).and_then(|(memory, range)| {
            // SAFETY: it is only sent, and the manual says to leave an array alone meanwhile.
            unsafe { memory.view(range) }
        });
        pooled.map_or_else(|| self.source_by_address(py), |bytes| self.lay_out(bytes))
    }

    /// As [`Self::source`], but sure to follow the array even if its pages leave the pool.
    pub fn source_by_address(&self, py: Python<'_>) -> Result<Tensor> {
        let bytes = self.extent().0;
        let _owner = Owner::new(self.0.object.clone_ref(py), bytes.len());
        let kept = Kept { start: bytes.expose_provenance(), len: bytes.len(), _owner };
        self.lay_out(Tensor::from_owner(kept, DType::U8, &[bytes.len()])?)
    }

    /// Lends the array to be filled: all of it, or only `parts` of its bytes.
    pub fn sink(self, parts: Option<&[Range<usize>]>) -> Result<(Sink, Tensor)> {
        match self.lend_in_place(parts) {
            Some(lent) => self.on_loan(lent),
            None => self.sink_by_copy(parts),
        }
    }

    /// As [`Self::sink`], but in memory that peers can read, so that this rank can pass it on.
    pub fn relay_sink(self, node: &Node) -> Result<(Sink, Tensor)> {
        match self.lend_in_place(None) {
            Some(lent) => self.on_loan(lent),
            None => self.displaced_sink(node),
        }
    }

    /// Pool memory to be filled in the array's place, and copied to it at the end.
    pub fn displaced_sink(self, node: &Node) -> Result<(Sink, Tensor)> {
        let tensor = foreign::scratch(node, self.dtype(), &self.3)?;
        Ok((Sink::new(None, self), tensor))
    }

    /// Equal for views of the same elements.
    pub fn identity(&self) -> impl Hash + Eq + use<> {
        (self.1, self.2, self.3.clone(), self.4.clone())
    }

    /// Lends the array for peers to write, for as long as they like.
    pub fn writable_exposure(self, py: Python<'_>) -> Result<(Sink, Tensor)> {
        let (sink, tensor) = self.sink(None)?;
        if let Some(fill) = &sink.fill {
            autograd::mark_each_write(py, fill, &tensor);
        }
        Ok((sink, tensor))
    }

    /// The array for peers to read, for as long as they like.
    pub fn exposure(self, py: Python<'_>) -> Result<(Option<Sink>, Tensor)> {
        // While its pages are lent, no other operation can cause them to leave the pool.
        match self.lend_in_place(None) {
            Some(lent) => self.on_loan(lent).map(|(sink, tensor)| (Some(sink), tensor)),
            None => {
                foreign::prepare_to_expose(self.extent().0)?;
                Ok((None, self.source_by_address(py)?))
            }
        }
    }

    fn lend_in_place(&self, parts: Option<&[Range<usize>]>) -> Option<(Loan, Tensor)> {
        // Whoever owns the gaps of a strided array may be writing them.
        let (memory, range) = Allocation::around(self.extent().0).filter(|_| self.4.is_none())?;
        let all = 0..range.len();
        // SAFETY: the tensor goes to an operation, and is dropped when that returns it.
        unsafe { memory.lend(range, parts.unwrap_or(slice::from_ref(&all))) }
    }

    fn sink_by_copy(self, parts: Option<&[Range<usize>]>) -> Result<(Sink, Tensor)> {
        let bytes = self.extent().0;
        // SAFETY: as above, and a sink drops its loan before the array's owner.
        self.on_loan(unsafe {
            Loan::new(bytes, parts.unwrap_or(slice::from_ref(&(0..bytes.len()))))
        }?)
    }

    fn on_loan(self, (loan, bytes): (Loan, Tensor)) -> Result<(Sink, Tensor)> {
        let tensor = self.lay_out(bytes)?;
        Ok((Sink::new(Some(loan), self), tensor))
    }
}

impl Sink {
    fn new(loan: Option<Loan>, mut view: View) -> Self {
        Self { loan, fill: view.0.fill.take(), view }
    }

    /// Takes the array back with the elements of `filled`, which the operation has returned.
    pub fn settle(self, filled: Tensor) -> Result<View> {
        if self.loan.as_ref().is_some_and(|loan| loan.holds(&filled)) {
            drop(filled);
            return Ok(self.view);
        }
        drop(self.loan);
        let (sink, mut ours) = self.view.sink_by_copy(None)?;
        ours.copy_from(&filled)?;
        drop(ours);
        Ok(sink.into_view())
    }

    /// Takes the array back as it is.
    pub fn into_view(self) -> View {
        self.view
    }
}

pub fn sources(py: Python<'_>, views: Vec<(String, View)>) -> Result<TensorSet> {
    views.into_iter().map(|(name, view)| Ok((name, view.source(py)?))).collect()
}

/// Awaits `operation`, and then has the `sinks` that it was lent. If it is dropped, the operation
/// goes first: memory that this frees need not be copied.
pub async fn with_sinks<T, S>(lent: (railcast::Operation<T>, S)) -> (T, S) {
    let mut lent = lent;
    ((&mut lent.0).await, lent.1)
}
