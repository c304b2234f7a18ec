//! Callers' arrays as tensors: to send from, or on loan to be filled.

use std::{hash::Hash, ops::Range, ptr, slice};

use pyo3::prelude::*;
use railcast::{
    DType, Device, Node, Result, Tensor, TensorSet,
    foreign::{self, Loan},
};

use crate::{
    autograd::{self, Fill, ViewOwner},
    memory::Allocation,
    owner::Owner,
    registration,
};

/// A keyed tensor of up to this size travels inside a message.
pub const SMALL_MESSAGE: usize = 32 << 10;
/// No NIC reads less than this in place, so a shorter array is never registered.
pub const MIN_REGISTERED: usize = 2 << 10;

/// An array as `_arrays.py` describes it, which vouches that its elements are there for as long as
/// the owner lives, and writable if it is to be filled.
pub struct View {
    owner: ViewOwner,
    /// Of the first element.
    address: usize,
    dtype: DType,
    shape: Vec<usize>,
    /// In elements, unless it is contiguous.
    strides: Option<Vec<isize>>,
    tag: u8,
    /// Unless it is in host memory.
    location: Option<Location>,
}

/// CUDA's number for a GPU, and a stream of that.
#[derive(Clone, Copy, FromPyObject)]
struct Location(usize, usize);

impl FromPyObject<'_, '_> for View {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (owner, address, dtype, shape, strides, tag, location): (_, _, usize, _, _, _, _) =
            object.extract()?;
        Ok(Self { owner, address, dtype: DType::ALL[dtype], shape, strides, tag, location })
    }
}

impl Location {
    fn device(self) -> Result<Device> {
        let Self(index, stream) = self;
        // SAFETY: `_gpu.py` gives the default stream or one of PyTorch's, which are never destroyed.
        Ok(unsafe { Device::cuda(index)?.with_stream(ptr::with_exposed_provenance_mut(stream)) })
    }
}

/// An array that is being filled. Dropping this takes it back.
pub struct Sink {
    /// With none, the operation has other memory, which is copied at the end.
    loan: Option<Loan>,
    /// Dropping it tells autograd of the write.
    fill: Option<Py<Fill>>,
    view: View,
}

/// An array's bytes, kept alive.
struct OwnedBytes {
    start: usize,
    len: usize,
    _owner: Owner,
}

impl AsRef<[u8]> for OwnedBytes {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the view's promise. The library keeps only the address.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.start), self.len) }
    }
}

impl View {
    pub fn byte_len(&self) -> usize {
        self.shape.iter().product::<usize>() * (self.dtype.bits() / 8)
    }

    /// The bytes from the lowest element to the highest. CUDA keeps the addresses of GPUs apart
    /// from the host's, so an array on one is never found in a pool or among registrations.
    pub fn extent(&self) -> *mut [u8] {
        if self.shape.contains(&0) {
            return ptr::slice_from_raw_parts_mut(ptr::dangling_mut(), 0);
        }
        let (before, after) = self.reach();
        let width = self.dtype.bits() / 8;
        let start = ptr::with_exposed_provenance_mut(self.address - before * width);
        ptr::slice_from_raw_parts_mut(start, (before + after) * width)
    }

    /// How many elements of the extent precede the first, and how many follow from there on.
    fn reach(&self) -> (usize, usize) {
        if self.shape.contains(&0) {
            return (0, 0);
        }
        let Some(strides) = &self.strides else { return (0, self.shape.iter().product()) };
        let (mut before, mut after) = (0, 1);
        for (len, stride) in self.shape.iter().zip(strides) {
            let reach = (len - 1) * stride.unsigned_abs();
            if *stride < 0 {
                before += reach;
            } else {
                after += reach;
            }
        }
        (before, after)
    }

    /// Gives the extent's bytes the array's type and layout.
    fn lay_out(&self, bytes: Tensor) -> Result<Tensor> {
        let tensor = match &self.strides {
            None => bytes.reinterpret(self.dtype, &self.shape)?,
            Some(strides) => {
                let (before, after) = self.reach();
                let flat = bytes.reinterpret(self.dtype, &[before + after])?;
                flat.as_strided(&self.shape, strides, before)?
            }
        };
        Ok(tensor.with_tag(self.tag))
    }

    /// The array as a tensor for our own CPU to copy, which keeps it alive.
    pub fn source(&self, py: Python<'_>) -> Result<Tensor> {
        match self.pooled_bytes() {
            Some(bytes) => self.lay_out(bytes),
            None => self.source_by_address(py),
        }
    }

    /// As [`Self::source`], for peers to read. NICs pin it once, however often it is sent.
    pub fn cached_source(&self, py: Python<'_>) -> Result<Tensor> {
        match self.pooled_bytes() {
            Some(bytes) => self.lay_out(bytes),
            None => self.cached_source_by_address(py),
        }
    }

    fn pooled_bytes(&self) -> Option<Tensor> {
        let (memory, range) = Allocation::around(self.extent())?;
        // SAFETY: it is only sent, and the manual says to leave an array alone meanwhile.
        unsafe { memory.view(range) }
    }

    /// As [`Self::source`], but sure to follow the array even if its pages leave the pool.
    pub fn source_by_address(&self, py: Python<'_>) -> Result<Tensor> {
        let bytes = self.owned_bytes(py);
        let (address, len) = (bytes.start as u64, bytes.len);
        self.lay_out(match self.location.map(Location::device).transpose()? {
            // SAFETY: the view's promise, and the manual says to leave an array alone meanwhile.
            Some(gpu) => unsafe {
                Tensor::from_device_owner(bytes, gpu, address, DType::U8, &[len])?
            },
            None => Tensor::from_owner(bytes, DType::U8, &[len])?,
        })
    }

    fn cached_source_by_address(&self, py: Python<'_>) -> Result<Tensor> {
        if self.byte_len() < MIN_REGISTERED || self.location.is_some() {
            return self.source_by_address(py);
        }
        self.track(py);
        self.lay_out(foreign::source(self.owned_bytes(py))?)
    }

    /// The array as a tensor for a fetch or a collective to fill, and for peers to read.
    pub fn cached_destination(&self, py: Python<'_>) -> Result<Tensor> {
        if self.location.is_some() {
            return self.source_by_address(py);
        }
        if self.byte_len() >= MIN_REGISTERED {
            self.track(py);
        }
        // SAFETY: the view's promise. The tensor goes to the library, and we take no slice of it.
        self.lay_out(unsafe { foreign::destination(self.owned_bytes(py))? })
    }

    /// Dropping the result tells autograd of the write.
    pub fn take_fill(&mut self) -> Option<Py<Fill>> {
        self.owner.fill.take()
    }

    fn track(&self, py: Python<'_>) {
        if !foreign::is_cached(self.extent())
            && let Err(error) = registration::track(self.owner.object.bind(py), self.extent())
        {
            tracing::debug!(%error, "an array is registered for this call only");
        }
    }

    fn owned_bytes(&self, py: Python<'_>) -> OwnedBytes {
        let bytes = self.extent();
        let _owner = Owner::new(self.owner.object.clone_ref(py), bytes.len());
        OwnedBytes { start: bytes.expose_provenance(), len: bytes.len(), _owner }
    }

    /// Lends the array to be filled.
    pub fn sink(self) -> Result<(Sink, Tensor)> {
        match self.lend_all_in_place() {
            Some(lent) => self.on_loan(lent),
            None => self.sink_by_address(),
        }
    }

    /// Lends the array for a batch to fill those `pages` of it.
    pub fn page_sink(self, pages: impl Iterator<Item = Range<usize>>) -> Result<(Sink, Tensor)> {
        match self.lend_in_place(pages) {
            Some(lent) => self.on_loan(lent),
            None => self.batch_sink(),
        }
    }

    /// Lends the array for batches to fill parts of it. Nobody wants what a batch has brought once
    /// it is given up, so taking the array back copies nothing.
    pub fn batch_sink(self) -> Result<(Sink, Tensor)> {
        self.lend_by_address(&[])
    }

    /// As [`Self::sink`], but in memory that peers can read, so that this rank can pass it on. A
    /// registered array, or one on a GPU, is filled in place all the same, and passed on through
    /// staging slots.
    pub fn relay_sink(self, node: &Node) -> Result<(Sink, Tensor)> {
        match self.lend_all_in_place() {
            Some(lent) => self.on_loan(lent),
            None if self.location.is_some() || foreign::is_registered(self.extent()) => {
                self.sink_by_address()
            }
            None => self.displaced_sink(node),
        }
    }

    /// Pool memory to be filled in the array's place, and copied to it at the end.
    pub fn displaced_sink(self, node: &Node) -> Result<(Sink, Tensor)> {
        let tensor = foreign::scratch(node, self.dtype, &self.shape)?;
        Ok((Sink::new(None, self), tensor))
    }

    /// Equal for views of the same elements.
    pub fn identity(&self) -> impl Hash + Eq + use<> {
        (self.address, self.dtype, self.shape.clone(), self.strides.clone())
    }

    /// Lends the array for peers to write, for as long as they like.
    pub fn writable_exposure(self, py: Python<'_>) -> Result<(Sink, Tensor)> {
        let (sink, tensor) = match self.lend_all_in_place() {
            Some(lent) => self.on_loan(lent)?,
            None => self.batch_sink()?,
        };
        if let Some(fill) = &sink.fill {
            autograd::mark_each_write(py, fill, &tensor);
        }
        Ok((sink, tensor))
    }

    /// The array for peers to read, for as long as they like.
    pub fn exposure(self, py: Python<'_>) -> Result<(Option<Sink>, Tensor)> {
        // While its pages are lent, no other operation can cause them to leave the pool.
        match self.lend_all_in_place() {
            Some(lent) => self.on_loan(lent).map(|(sink, tensor)| (Some(sink), tensor)),
            None => {
                foreign::prepare_to_expose(self.extent())?;
                Ok((None, self.cached_source_by_address(py)?))
            }
        }
    }

    fn lend_all_in_place(&self) -> Option<(Loan, Tensor)> {
        self.lend_in_place(std::iter::once(0..self.extent().len()))
    }

    fn lend_in_place(&self, parts: impl Iterator<Item = Range<usize>>) -> Option<(Loan, Tensor)> {
        // Whoever owns the gaps of a strided array may be writing them.
        if self.strides.is_some() {
            return None;
        }
        let (memory, range) = Allocation::around(self.extent())?;
        // SAFETY: the tensor goes to an operation, and is dropped when that returns it.
        unsafe { memory.lend(range, &Vec::from_iter(parts)) }
    }

    fn sink_by_address(self) -> Result<(Sink, Tensor)> {
        let all = 0..self.extent().len();
        self.lend_by_address(&[all])
    }

    /// An operation that goes on when the array is taken back gets a copy of the `kept` parts.
    fn lend_by_address(self, kept: &[Range<usize>]) -> Result<(Sink, Tensor)> {
        let bytes = self.extent();
        // SAFETY: as above, and a sink drops its loan before the array's owner.
        let lent = unsafe {
            match self.location.map(Location::device).transpose()? {
                Some(gpu) => Loan::on_device(gpu, bytes.addr() as u64, bytes.len(), kept)?,
                None => Loan::new(bytes, kept)?,
            }
        };
        self.on_loan(lent)
    }

    fn on_loan(self, (loan, bytes): (Loan, Tensor)) -> Result<(Sink, Tensor)> {
        let tensor = self.lay_out(bytes)?;
        Ok((Sink::new(Some(loan), self), tensor))
    }
}

impl Sink {
    fn new(loan: Option<Loan>, mut view: View) -> Self {
        Self { loan, fill: view.take_fill(), view }
    }

    /// Takes the array back with the elements of `filled`, which the operation has returned.
    pub fn settle(self, filled: Tensor) -> Result<View> {
        if self.loan.as_ref().is_some_and(|loan| loan.holds(&filled)) {
            drop(filled);
            return Ok(self.view);
        }
        drop(self.loan);
        let (sink, mut ours) = self.view.sink_by_address()?;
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

pub fn cached_sources(py: Python<'_>, views: Vec<(String, View)>) -> Result<TensorSet> {
    views.into_iter().map(|(name, view)| Ok((name, view.cached_source(py)?))).collect()
}

/// Awaits `operation`, and then has the `sinks` that it was lent. If it is dropped, the operation
/// goes first: memory that this frees need not be copied.
pub async fn with_sinks<T, S>(lent: (railcast::Operation<T>, S)) -> (T, S) {
    let mut lent = lent;
    ((&mut lent.0).await, lent.1)
}
