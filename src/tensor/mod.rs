//! Tensors: typed, strided views of memory.

mod boxes;
pub(crate) mod copier;
mod device;
mod disjoint;
mod dtype;
mod exposed;
mod in_flight;
mod info;
mod layout;
mod overlaps;
mod payload;
mod placeholders;
mod repeats;
mod selection;
mod set;
pub(crate) mod shard;
mod strided_copy;
mod task;
mod view;

use std::{
    collections::HashMap,
    fmt,
    ops::Range,
    slice,
    sync::{Arc, atomic},
};

use boxes::StridedBox;
use copier::Slot;
use cuda::Direction;
pub use dtype::{DType, Element};
pub(crate) use exposed::Exposed;
use in_flight::InFlight;
pub(crate) use info::Dims;
pub use info::TensorInfo;
use layout::Layout;
pub(crate) use overlaps::OverlapCheck;
pub use overlaps::Overlaps;
pub(crate) use payload::Payload;
pub use placeholders::Placeholders;
pub(crate) use repeats::Repeat;
pub(crate) use selection::{Cut, Lengths, Selection, block_info};
pub use set::TensorSet;
pub use shard::Shard;
pub(crate) use task::{Relocation, Task};

use crate::{
    Error, Result,
    memory::{
        Buffer, Memory, Pool, Span,
        copy::{copy, should_stream},
    },
};

/// An element type, a shape and strides over memory from a node's pool or from the caller.
///
/// Clones and views share memory, and so does an operation that is sending the tensor. A tensor
/// can be written, or received into, only while it shares its memory with nothing.
///
/// ```
/// use railcast::Tensor;
///
/// let matrix = Tensor::from(vec![1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0]).reshape(&[2, 3])?;
/// let column = matrix.narrow(1, 2..3)?;
/// assert_eq!(column.to_vec::<f32>()?, [3.0, 6.0]);
/// # Ok::<(), railcast::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    buffer: Arc<Buffer>,
    /// Behind a pointer, since a tensor is moved many times on the path of a small message.
    layout: Arc<Layout>,
}

impl Tensor {
    /// A tensor with no dimensions and one element.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::from(vec![value]).reshape(&[]).expect("one element")
    }

    /// A read-only tensor over the bytes of `owner`, such as a mapped file, without a copy.
    pub fn from_owner(
        owner: impl AsRef<[u8]> + Send + Sync + 'static,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        Self::over(Buffer::whole(Memory::read_only(owner)), TensorInfo::new(dtype, shape)?)
    }

    /// A writable tensor over the bytes of `owner`, without a copy.
    pub fn from_owner_mut<T: AsMut<[u8]> + Send + Sync + 'static>(
        owner: T,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        let memory = Memory::writable(owner, T::as_mut);
        Self::over(Buffer::whole(memory), TensorInfo::new(dtype, shape)?)
    }

    /// A tensor of pool memory with whatever that held last.
    pub(crate) fn pooled(pool: &Arc<Pool>, info: TensorInfo) -> Result<Self> {
        Self::over(pool.alloc(info.byte_len())?, info)
    }

    /// `len` bytes of the pool to pass through, which no caller ever gets.
    pub(crate) fn scratch(pool: &Arc<Pool>, len: usize) -> Result<Self> {
        // With few sizes, one that has been freed is used again while it is in the cache.
        let room = len.next_multiple_of(len.next_power_of_two().div_ceil(4));
        Self::over(pool.alloc_staging(room)?, TensorInfo::new(DType::U8, &[room])?)?
            .narrow(0, 0..len)
    }

    /// Lets the GPU of `other`, if it has one, copy to and from [scratch](Self::scratch) by itself.
    fn pin_for(&self, other: &Self) -> Result<()> {
        other.device().map_or(Ok(()), |device| Span::new(self.buffer.clone(), 0..0).pin(device))
    }

    pub(crate) fn over(buffer: Buffer, info: TensorInfo) -> Result<Self> {
        let (needed, given) = (info.byte_len(), buffer.len());
        if needed != given {
            return Err(Error::Invalid(format!("{info} takes {needed} bytes, not {given}")));
        }
        Ok(Self { buffer: Arc::new(buffer), layout: Layout::contiguous(info, 0).into() })
    }

    /// The element type and shape.
    pub fn info(&self) -> &TensorInfo {
        &self.layout.info
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.info().dtype()
    }

    /// The size of each dimension. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        self.info().shape()
    }

    /// The tensor with a byte of the caller's own, which a receiver finds in
    /// [`TensorInfo::tag`] unless it brings a tensor to fill. Views have none.
    ///
    /// Tags 1 to 4 are reserved: they have Python make a PyTorch tensor, a CUDA one, `bytes` or a tree.
    #[must_use]
    pub fn with_tag(mut self, tag: u8) -> Self {
        Arc::make_mut(&mut self.layout).info.tag.0 = tag;
        self
    }

    /// A contiguous tensor's bytes as `info`, which must be of their size.
    pub(crate) fn described_as(self, info: TensorInfo) -> Self {
        assert!(self.is_contiguous() && info.byte_len() == self.byte_len());
        Self { layout: Layout::contiguous(info, self.layout.start).into(), ..self }
    }

    pub(crate) fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The step along each dimension, in elements.
    pub fn strides(&self) -> &[isize] {
        &self.layout.strides
    }

    /// The size of the elements together, without gaps.
    pub fn byte_len(&self) -> usize {
        self.info().byte_len()
    }

    /// Whether the elements lie in row-major order without gaps.
    pub fn is_contiguous(&self) -> bool {
        self.layout.is_contiguous()
    }

    /// The bytes of a contiguous tensor.
    pub fn as_bytes(&self) -> Result<&[u8]> {
        let range = self.host_range()?;
        // SAFETY: the range lies in the buffer, which we keep alive. Writers need the only
        // reference to a buffer, and a tensor that the fabric may write stays in its `Payload`.
        Ok(unsafe { slice::from_raw_parts(self.buffer.pointer(range.clone()), range.len()) })
    }

    /// The bytes of a contiguous tensor that shares its memory with nothing.
    pub fn as_bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.check_writable()?;
        let range = self.host_range()?;
        self.buffer.open_to_owner();
        // SAFETY: the range lies in a writable buffer, and we borrow the only reference to that.
        Ok(unsafe { slice::from_raw_parts_mut(self.buffer.pointer(range.clone()), range.len()) })
    }

    /// The elements of a contiguous, aligned tensor of `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.check_element::<T>()?;
        match self.as_bytes()? {
            [] => Ok(&[]),
            bytes => bytemuck::try_cast_slice(bytes).map_err(|_| misaligned::<T>()),
        }
    }

    /// The elements of a contiguous, aligned tensor of `T` that shares its memory with nothing.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.check_element::<T>()?;
        match self.as_bytes_mut()? {
            [] => Ok(&mut []),
            bytes => bytemuck::try_cast_slice_mut(bytes).map_err(|_| misaligned::<T>()),
        }
    }

    /// A copy of the elements' bytes in row-major order, whatever the strides.
    ///
    /// # Panics
    /// If the tensor's GPU has failed. [`to_vec`](Self::to_vec) returns that as an error.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.try_to_bytes().expect("a tensor cannot be read")
    }

    fn try_to_bytes(&self) -> Result<Vec<u8>> {
        Self::order_after_callers([self])?;
        let mut bytes = Vec::new();
        self.read(0..self.byte_len(), &mut bytes)?;
        Ok(bytes)
    }

    /// A copy of the elements in row-major order, whatever the strides.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.check_element::<T>()?;
        Ok(match self.as_bytes() {
            Ok(bytes) => bytemuck::pod_collect_to_vec(bytes),
            Err(_) => bytemuck::pod_collect_to_vec(&self.try_to_bytes()?),
        })
    }

    fn check_element<T: Element>(&self) -> Result<()> {
        if self.dtype() == T::DTYPE {
            return Ok(());
        }
        Err(Error::Invalid(format!("the tensor holds {}, not {}", self.dtype(), T::DTYPE)))
    }

    fn host_range(&self) -> Result<Range<usize>> {
        self.check_on_host()?;
        self.contiguous_range()
    }

    fn check_on_host(&self) -> Result<()> {
        if self.device().is_some() {
            return Err(Error::Invalid(format!(
                "{self:?} is not in host memory; copy it with `to_vec`"
            )));
        }
        Ok(())
    }

    fn contiguous_range(&self) -> Result<Range<usize>> {
        if self.is_contiguous() {
            return Ok(self.layout.start..self.layout.start + self.byte_len());
        }
        Err(Error::Invalid(format!("{self:?} is not contiguous; copy it with `to_vec`")))
    }

    /// Whether nothing else refers to the buffer.
    fn is_exclusive(&self) -> bool {
        self.has_owners(1)
    }

    /// Whether the buffer has that many references. There are no weak ones.
    fn has_owners(&self, count: usize) -> bool {
        let has_no_others = Arc::strong_count(&self.buffer) == count;
        // Acquire: whatever the last other owner did to the bytes comes before our use of them.
        atomic::fence(atomic::Ordering::Acquire);
        has_no_others
    }

    #[inline]
    pub(crate) fn check_writable(&mut self) -> Result<()> {
        self.check_writable_among(1)
    }

    /// Fails unless the tensors can be written, and share their memory only with each other. The
    /// caller borrows them all uniquely.
    fn check_all_writable<'a>(mut tensors: impl Iterator<Item = &'a Self> + Clone) -> Result<()> {
        let views = Self::count_views(tensors.clone());
        tensors.try_for_each(|tensor| tensor.check_writable_among(views(tensor)))
    }

    /// For any of the `tensors`, how many of them lie in its buffer.
    fn count_views<'a, I: Iterator<Item = &'a Self>>(
        tensors: I,
    ) -> impl Fn(&Self) -> usize + use<I> {
        let mut views = HashMap::<_, usize>::new();
        for tensor in tensors {
            *views.entry(Arc::as_ptr(&tensor.buffer)).or_default() += 1;
        }
        move |tensor| views[&Arc::as_ptr(&tensor.buffer)]
    }

    /// The caller has `views` tensors in this buffer, and borrows them all uniquely.
    #[inline]
    fn check_writable_among(&self, views: usize) -> Result<()> {
        self.buffer.check_ours()?;
        let is_writable = self.buffer.is_writable() && self.layout.is_injective();
        if is_writable && self.has_owners(views) {
            self.buffer.prepare_to_write()
        } else {
            Err(self.why_unwritable())
        }
    }

    #[cold]
    fn why_unwritable(&self) -> Error {
        if !self.buffer.is_writable() {
            Error::Invalid("the tensor's memory is read-only".into())
        } else if !self.layout.is_injective() {
            Error::Invalid(format!("the elements of {self:?} may overlap"))
        } else {
            Error::Shared
        }
    }

    /// Appends `bytes` of a tensor in host memory, counted in row-major order, to `out`.
    #[inline]
    pub(crate) fn gather(&self, bytes: Range<usize>, out: &mut Vec<u8>) {
        copier::append(&self.buffer, &self.layout.to_box(), bytes, out);
    }

    /// As [`Self::gather`], but it waits for a GPU if it must.
    pub(crate) fn read(&self, bytes: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        let len = bytes.len();
        out.reserve(len);
        // SAFETY: there is room for `len` more bytes, all of which a download that succeeds writes.
        unsafe {
            self.download(bytes, out.as_mut_ptr().add(out.len()))?;
            out.set_len(out.len() + len);
        }
        Ok(())
    }

    /// Fills `out` with the bytes from `start` on, counted in row-major order.
    pub(crate) fn read_at(&self, start: usize, out: &mut [u8]) -> Result<()> {
        assert!(start + out.len() <= self.byte_len());
        // SAFETY: `out` has room for those bytes.
        unsafe { self.download(start..start + out.len(), out.as_mut_ptr()) }
    }

    /// # Safety
    /// `to` must have room for the bytes. Nothing writes there once this has returned.
    unsafe fn download(&self, bytes: Range<usize>, to: *mut u8) -> Result<()> {
        Self::fences([self]).wait()?;
        let (from, mut downloads) = (self.layout.to_box(), InFlight::new(Direction::Download));
        // SAFETY: the caller's promise. The downloads end before we return, however that is.
        unsafe {
            copier::start_gather(&self.buffer, &from, bytes, Slot::Host(to), &mut downloads)?
        };
        downloads.wait()
    }

    /// Overwrites the bytes from `start` on, counted in row-major order.
    pub(crate) fn write_at(&mut self, start: usize, bytes: &[u8]) -> Result<()> {
        self.check_writable()?;
        // SAFETY: we borrow the only reference to a writable buffer.
        unsafe { self.write_shared(start, bytes) }
    }

    /// As [`Self::write_at`], while other views of the tensor live.
    ///
    /// # Safety
    /// It has passed [`Self::check_writable`], and no view made since is in use for those bytes.
    pub(crate) unsafe fn write_shared(&self, start: usize, bytes: &[u8]) -> Result<()> {
        assert!(start + bytes.len() <= self.byte_len());
        if let Some(view) = self.byte_view(start..start + bytes.len()) {
            let (to, stream) = (view.bytes_to_fill()?.cast(), should_stream(self.byte_len()));
            // SAFETY: the caller's promise, and the view is as long as the bytes.
            unsafe { copy(bytes.as_ptr(), to, bytes.len(), stream) };
            return Ok(());
        }
        Self::fences([self]).wait()?;
        let (to, mut uploads) = (self.layout.to_box(), InFlight::new(Direction::Upload));
        let (from, range) = (Slot::Host(bytes.as_ptr().cast_mut()), start..start + bytes.len());
        // SAFETY: the caller's promise, and we wait for the uploads.
        unsafe { copier::start_scatter(from, &self.buffer, &to, range, &mut uploads)? };
        uploads.wait()
    }

    /// Where a contiguous tensor in host memory lies, for one who may write it.
    pub(crate) fn bytes_to_fill(&self) -> Result<*mut [u8]> {
        let range = self.host_range()?;
        self.buffer.prepare_to_fill(range.clone());
        Ok(std::ptr::slice_from_raw_parts_mut(self.buffer.pointer(range.clone()), range.len()))
    }

    /// Calls `visit` with the tensor's bytes in row-major order, and with where each part starts.
    /// Those that are strided or on a GPU pass through one small buffer.
    pub(crate) fn for_each_part(
        &self,
        mut visit: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        const PART: usize = 256 << 10;
        let _hold = self.buffer.hold();
        if let Ok(bytes) = self.as_bytes() {
            return visit(0, bytes);
        }
        let mut part = Vec::new();
        for start in (0..self.byte_len()).step_by(PART) {
            part.clear();
            self.read(start..self.byte_len().min(start + PART), &mut part)?;
            visit(start, &part)?;
        }
        Ok(())
    }

    /// Overwrites a whole tensor in host memory with `bytes` in row-major order.
    #[inline(always)]
    pub(crate) fn fill(&mut self, bytes: &[u8]) -> Result<()> {
        self.check_writable()?;
        // SAFETY: we borrow the only reference to a writable buffer.
        unsafe { copier::scatter(bytes, &self.buffer, &self.layout.to_box(), 0) };
        Ok(())
    }

    /// Overwrites a tensor that shares its memory with nothing, with the elements' bytes of one
    /// that has as many. If either is on a GPU, this waits for the work on its stream.
    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        Self::order_after_callers([self, source])?;
        self.overwrite_with(source)
    }

    /// As [`Self::copy_from`], for an operation that has been ordered as it started.
    pub(crate) fn overwrite_with(&mut self, source: &Self) -> Result<()> {
        if self.byte_len() != source.byte_len() {
            return Err(Error::Invalid(format!("{self:?} and {source:?} differ in size")));
        }
        self.check_writable()?;
        if self.is_same_view_as(source) {
            return Ok(());
        }
        source.for_each_part(|start, part| self.write_at(start, part))
    }

    /// The tensor as [`Self::pooled`] would have made it: a copy, unless it is that already.
    pub(crate) fn into_pooled(self, pool: &Arc<Pool>) -> Result<Self> {
        if self.buffer.is_pooled() && self.is_contiguous() && self.byte_len() == self.buffer.len() {
            return Ok(self);
        }
        let mut copy = Self::pooled(pool, self.info().clone())?;
        copy.overwrite_with(&self).map(|()| copy)
    }
}

fn misaligned<T: Element>() -> Error {
    Error::Invalid(format!("the tensor is not aligned for {}; copy it with `to_vec`", T::DTYPE))
}

/// A tensor of one dimension over the vector's memory, without a copy.
impl<T: Element> From<Vec<T>> for Tensor {
    fn from(elements: Vec<T>) -> Self {
        let info = TensorInfo::new(T::DTYPE, &[elements.len()]).expect("a vector is addressable");
        let memory = Memory::writable(elements, |elements| bytemuck::cast_slice_mut(elements));
        Self::over(Buffer::whole(memory), info).expect("the shape is the vector's")
    }
}

/// Tensors are equal when their element types, shapes and elements' bytes are.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.info() == other.info()
            && match (self.as_bytes(), other.as_bytes()) {
                (Ok(ours), Ok(theirs)) => ours == theirs,
                _ => self.to_bytes() == other.to_bytes(),
            }
    }
}

impl Eq for Tensor {}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.info())?;
        if let Some(device) = self.device() {
            write!(f, " on {device}")?;
        }
        if self.is_contiguous() { Ok(()) } else { write!(f, " with strides {:?}", self.strides()) }
    }
}
