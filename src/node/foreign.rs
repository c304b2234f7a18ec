//! For bindings to languages whose arrays cannot be handed over.
//!
//! An operation owns its tensor, and keeps it in quarantine if it must. The owner of a NumPy array
//! goes on using it whatever became of the operation. So such memory is lent: dropping the
//! [`Loan`] takes it back, after which nothing writes there, though the transfer goes on.
//!
//! Such an array is a new tensor at each call. NICs pin it only once if it is [`Tracked`] or has a
//! [`Registration`].

use std::{
    fmt,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use cuda::Address;
use parking_lot::Mutex;
use rangemap::RangeSet;

pub use super::{
    bindings::{
        BroadcastReceipt, Control, broadcast, concatenate, copy, fetch_into, fill, put_back,
        refuse_broadcast, sent_tag,
    },
    registration::{Registration, Tracked, destination, is_cached, is_registered, source},
};
use crate::{
    DType, Device, Error, Node, Result, Tensor, TensorInfo,
    fork::Generation,
    memory::{self, Alias, Borrowed, Buffer, DeviceMemory, Pool, Span},
};
pub use crate::{
    protocol::{Arrays, Matching},
    tensor::{Overlaps, Placeholders},
};

/// How many ranges of pool pages a process may have lent or detached. Detaching one costs up to
/// two mappings, of which Linux allows 65,530 by default, and cannot be allowed to fail.
const MAX_RANGES: usize = 8192;
static SPARE_RANGES: AtomicUsize = AtomicUsize::new(MAX_RANGES);

/// Memory that a tensor has the use of, until this is dropped.
///
/// If an operation still has the tensor by then, dropping this copies what was lent. If the memory
/// has a [`Registration`], it first waits for the reads that NICs have in flight into it. If it is on
/// a GPU, it waits likewise for the copies in flight.
pub struct Loan {
    /// The tensor's memory holds the only other reference.
    lender: Lender,
    parts: RangeSet<usize>,
    generation: Generation,
}

enum Lender {
    Caller(Arc<Borrowed>),
    Pool(Arc<Lendable>),
    /// With its length.
    Device(Arc<DeviceMemory>, usize),
}

/// Zeroed pool memory whose owner may use it at any time, and can lend it with no loss of speed.
#[derive(Clone)]
pub struct Lendable(Arc<Pages>);

struct Pages {
    /// Without one, nothing can be lent.
    alias: Option<Alias>,
    buffer: Arc<Buffer>,
    /// Where the first whole page starts in the buffer.
    start: usize,
    len: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    lent: RangeSet<usize>,
    /// Pages at which the owner no longer sees the pool's.
    detached: RangeSet<usize>,
    /// Ranges that touch count apart, since their mappings need not merge.
    detachments: usize,
}

impl Loan {
    /// Lends `bytes` as a tensor of `u8`. An operation that outlasts the loan keeps a copy of `parts`.
    ///
    /// What comes over a fabric is copied once more, unless the memory has a [`Registration`].
    /// What is passed on to peers is always copied first.
    ///
    /// # Safety
    /// The bytes must stay valid and writable until the loan is dropped. Until then the tensor and
    /// its views may be given to operations and copied to, but no slice of them may be taken.
    pub unsafe fn new(bytes: *mut [u8], parts: &[Range<usize>]) -> Result<(Self, Tensor)> {
        let borrowed = Arc::new(Borrowed::new(bytes));
        let tensor = raw(Buffer::borrowed(borrowed.clone(), bytes.len()))?;
        Ok((Self::of(Lender::Caller(borrowed), as_set(parts)), tensor))
    }

    /// As [`Self::new`], for a [byte view](Tensor::byte_view). With `is_registered`, it is as if that
    /// had a [`Registration`]. An operation that outlasts the loan keeps nothing.
    ///
    /// # Safety
    /// The view's memory must be writable, outlive the loan, and not be used otherwise meanwhile.
    pub(crate) unsafe fn of_view(view: &Tensor, is_registered: bool) -> Result<(Self, Tensor)> {
        let (bytes, whole_len) = (view.bytes_to_fill()?, view.buffer().len());
        let borrowed = Arc::new(Borrowed::part(bytes, whole_len, is_registered));
        let tensor = raw(Buffer::borrowed(borrowed.clone(), bytes.len()))?;
        Ok((Self::of(Lender::Caller(borrowed), RangeSet::new()), tensor))
    }

    /// As [`Self::new`], for `len` bytes of a GPU from `address` on.
    ///
    /// # Safety
    /// The bytes must stay valid and writable until the loan is dropped.
    pub unsafe fn on_device(
        device: Device,
        address: u64,
        len: usize,
        parts: &[Range<usize>],
    ) -> Result<(Self, Tensor)> {
        if len > 0 {
            device.check_owns(Address(address))?;
        }
        let memory = Arc::new(DeviceMemory::new(device, Address(address)));
        let tensor = raw(Buffer::on_device((), memory.clone(), len))?;
        Ok((Self::of(Lender::Device(memory, len), as_set(parts)), tensor))
    }

    fn of(lender: Lender, parts: RangeSet<usize>) -> Self {
        Self { lender, parts, generation: Generation::current() }
    }

    /// Whether `tensor` lies in this loan's memory. An operation that had to leave the tensor that
    /// it was given in quarantine returns a copy, which does not.
    pub fn holds(&self, tensor: &Tensor) -> bool {
        match &self.lender {
            Lender::Caller(borrowed) => tensor.buffer().is_kept_by(borrowed),
            Lender::Pool(lendable) => tensor.buffer().is_kept_by(lendable),
            Lender::Device(memory, _) => tensor.buffer().is_kept_by(memory),
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        // In a forked child nothing is under way, and locks may be held for ever.
        if self.generation.check().is_err() {
            return;
        }
        match &mut self.lender {
            Lender::Caller(borrowed) => {
                if Arc::get_mut(borrowed).is_none() {
                    // SAFETY: whoever made the loan keeps the bytes until it has been dropped.
                    unsafe { borrowed.take_back(self.parts.iter().cloned()) };
                }
            }
            Lender::Pool(lendable) => {
                let is_quiet = Arc::get_mut(lendable).is_some();
                lendable.0.take_back(&self.parts, is_quiet);
            }
            Lender::Device(memory, len) => {
                if Arc::get_mut(memory).is_none() {
                    // SAFETY: as above.
                    unsafe { memory.take_back(*len, self.parts.iter().cloned()) };
                }
            }
        }
    }
}

impl Lendable {
    /// Allocates `len` bytes for `node`'s operations.
    pub fn new(node: &Node, len: usize) -> Result<Self> {
        Self::in_pool(&node.driver().pool, len)
    }

    fn in_pool(pool: &Arc<Pool>, len: usize) -> Result<Self> {
        let page = rustix::param::page_size();
        let room = len.saturating_add(2 * page);
        let buffer = Arc::new(pool.shareable().alloc_zeroed(room)?);
        let start = buffer.pointer(0..0).align_offset(page);
        let alias = buffer.alias(start..start + len.max(1).next_multiple_of(page)).transpose();
        let alias = alias.map_err(|error| Error::os(format!("map {len} bytes"), error))?;
        Ok(Self(Arc::new(Pages { alias, buffer, start, len, state: Mutex::default() })))
    }

    /// The memory, which is aligned to a page and valid for as long as `self`.
    pub fn bytes(&self) -> *mut [u8] {
        let Pages { alias, buffer, start, len, .. } = &*self.0;
        let first = alias.as_ref().map_or_else(|| buffer.pointer(*start..*start), Alias::as_ptr);
        std::ptr::slice_from_raw_parts_mut(first, *len)
    }

    /// `range` as a tensor of `u8` to send from, unless some of it has left the pool.
    ///
    /// # Safety
    /// The tensor must not be written, and no slice of it may be in use while the bytes change.
    pub unsafe fn view(&self, range: Range<usize>) -> Option<Tensor> {
        if !self.is_in_pool(&range) {
            return None;
        }
        self.0.tensor(range, self.0.clone())
    }

    /// `range` in the pool's own mapping, unless some of it has left the pool.
    pub(super) fn pooled_span(&self, range: Range<usize>) -> Option<Span> {
        if !self.is_in_pool(&range) {
            return None;
        }
        let Pages { buffer, start, .. } = &*self.0;
        Some(Span::new(buffer.clone(), start + range.start..start + range.end))
    }

    fn is_in_pool(&self, range: &Range<usize>) -> bool {
        self.0.buffer.check_ours().is_ok() && !self.0.state.lock().detached.overlaps(range)
    }

    /// As [`Loan::new`] for `range`, but peers and the fabric reach the memory directly. `parts`
    /// count from the range's start.
    ///
    /// It declines unless they are whole pages, or end where the memory does, and are neither lent
    /// already nor have left the pool. Pages leave it when taken back from an operation. It also
    /// declines once the process has thousands of ranges in either state.
    ///
    /// # Safety
    /// The tensor and its views may be given to operations, but no slice of them may be taken.
    pub unsafe fn lend(
        &self,
        range: Range<usize>,
        parts: &[Range<usize>],
    ) -> Option<(Loan, Tensor)> {
        if self.0.buffer.check_ours().is_err() || self.0.alias.is_none() {
            return None;
        }
        // Merging more than could ever be lent would only delay the refusal.
        if parts.len() > 2 * MAX_RANGES {
            return None;
        }
        let keeper = Arc::new(self.clone());
        let tensor = self.0.tensor(range.clone(), keeper.clone())?;
        let mut pages = RangeSet::new();
        for part in parts.iter().filter(|part| !part.is_empty()) {
            if part.end > range.len() {
                return None;
            }
            pages.insert(range.start + part.start..range.start + part.end);
        }

        let mut state = self.0.state.lock();
        let is_edge = |at: usize| at.is_multiple_of(rustix::param::page_size()) || at == self.0.len;
        let is_free = |pages| !state.lent.overlaps(pages) && !state.detached.overlaps(pages);
        if !pages.iter().all(|pages| is_edge(pages.start) && is_edge(pages.end) && is_free(pages)) {
            return None;
        }
        SPARE_RANGES.fetch_update(Relaxed, Relaxed, |spare| spare.checked_sub(pages.len())).ok()?;
        state.lent.extend(pages.iter().cloned());
        Some((Loan::of(Lender::Pool(keeper), pages), tensor))
    }
}

impl Pages {
    /// `keeper` must keep `self`.
    fn tensor(
        &self,
        range: Range<usize>,
        keeper: Arc<impl Send + Sync + 'static>,
    ) -> Option<Tensor> {
        if range.start > range.end || range.end > self.len {
            return None;
        }
        raw(self.buffer.part(self.start + range.start..self.start + range.end, keeper)).ok()
    }

    fn take_back(&self, parts: &RangeSet<usize>, is_quiet: bool) {
        let mut state = self.state.lock();
        for part in parts.iter().cloned() {
            state.lent.remove(part.clone());
            if let Some(alias) = self.alias.as_ref().filter(|_| !is_quiet) {
                let pages = part.start..part.end.next_multiple_of(rustix::param::page_size());
                alias.detach(pages).expect("out of memory, with an array that peers can write");
                state.detached.insert(part);
                state.detachments += 1;
            } else {
                SPARE_RANGES.fetch_add(1, Relaxed);
            }
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        SPARE_RANGES.fetch_add(self.state.get_mut().detachments, Relaxed);
    }
}

/// A tensor of pool memory with whatever that held last, to receive into and then copy from.
pub fn scratch(node: &Node, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    Tensor::pooled(&node.driver().pool, TensorInfo::new(dtype, shape)?)
}

/// The bytes of a contiguous tensor that has been received, for an owner who may write them at any
/// time. They are valid for as long as the tensor. A forked child keeps the values of the fork.
pub fn hand_over(tensor: &Tensor) -> Result<*mut [u8]> {
    let bytes = std::ptr::from_ref(tensor.as_bytes()?).cast_mut();
    tensor.buffer().open_to_owner();
    Ok(bytes)
}

/// Must come before `bytes` are exposed by address, if their owner may write them meanwhile.
///
/// A fork remaps memory that was [handed over](hand_over), and a NIC would go on reading the old
/// pages. So this remaps it beforehand. It does nothing to other memory.
pub fn prepare_to_expose(bytes: *const [u8]) -> Result<()> {
    memory::make_private_at(bytes.addr()).map_err(|error| Error::os("remap an array", error))
}

/// Drops tensors that an operation has returned. A rail's registration would keep their owners
/// until its next poll, so this has them closed now.
pub fn release(node: &Node, tensors: impl IntoIterator<Item = Tensor>) {
    let memory_of = |tensor: Tensor| tensor.buffer().callers_memory().cloned();
    // With these references, the owners are dropped on this thread even if another does the closing.
    let memories = Vec::from_iter(tensors.into_iter().filter_map(memory_of));
    if memories.iter().any(|memory| Arc::strong_count(memory) > 1) {
        // A forked child has no rails to poll.
        _ = node.driver().try_call(|engine, rails| Ok(rails.poll(engine)));
    }
}

/// Has `watcher` called before each batch of pages is written to a lent tensor. It runs under the
/// node's lock, so it must not wait or use the node.
pub fn watch_writes(tensor: &Tensor, watcher: impl Fn() + Send + Sync + 'static) {
    tensor.buffer().watch_writes(Box::new(watcher));
}

fn as_set(parts: &[Range<usize>]) -> RangeSet<usize> {
    parts.iter().filter(|part| !part.is_empty()).cloned().collect()
}

fn raw(buffer: Buffer) -> Result<Tensor> {
    let info = TensorInfo::new(DType::U8, &[buffer.len()])?;
    Tensor::over(buffer, info)
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan").field("parts", &self.parts).finish_non_exhaustive()
    }
}

impl fmt::Debug for Lendable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lendable").field("len", &self.0.len).finish_non_exhaustive()
    }
}

#[cfg(all(test, linux))]
mod tests {
    use super::*;

    fn pages(count: usize) -> (Lendable, usize) {
        let page = rustix::param::page_size();
        (Lendable::in_pool(&Pool::new(Default::default()), count * page).unwrap(), page)
    }

    fn lend(memory: &Lendable, parts: &[Range<usize>]) -> Option<(Loan, Tensor)> {
        // SAFETY: the tests only copy to the tensor.
        unsafe { memory.lend(0..memory.bytes().len(), parts) }
    }

    fn fill(tensor: &mut Tensor, byte: u8) {
        tensor.copy_from(&Tensor::from(vec![byte; tensor.byte_len()])).unwrap();
    }

    #[test]
    fn a_callers_memory_is_not_touched_once_it_is_taken_back() {
        let mut bytes = vec![0u8; 100];
        // SAFETY: the bytes outlive the loan, and the tensor is only copied.
        let (loan, mut tensor) =
            unsafe { Loan::new(&raw mut bytes[..], &[0..10, 90..100]) }.unwrap();
        fill(&mut tensor, 1);
        assert!(loan.holds(&tensor));
        drop(loan);
        let mut kept = Tensor::from(vec![0u8; 100]);
        kept.copy_from(&tensor).unwrap();
        assert_eq!(kept, Tensor::from([&[1u8; 10][..], &[0; 80], &[1; 10]].concat()));
        fill(&mut tensor, 2);
        assert_eq!(bytes, [1; 100]);
        drop(bytes);
        fill(&mut tensor, 3);
    }

    #[test]
    fn pages_that_are_taken_from_an_operation_leave_the_pool_with_their_bytes() {
        let (memory, page) = pages(3);
        let ends = [0..page, 2 * page..3 * page];
        assert!(lend(&memory, &[0..1, page..2 * page]).is_none(), "not a whole page");
        let (loan, tensor) = lend(&memory, &ends).unwrap();
        assert!(lend(&memory, &ends[1..]).is_none(), "lent already");
        drop((tensor, loan));

        let (loan, mut tensor) = lend(&memory, &ends).unwrap();
        fill(&mut tensor, 1);
        drop(loan);
        fill(&mut tensor, 2);
        // SAFETY: nothing writes there any more.
        let seen = unsafe { &*memory.bytes() };
        assert!(seen == [1, 2, 1].map(|byte| vec![byte; page]).concat());
        assert!(lend(&memory, &ends[1..]).is_none(), "out of the pool");
        drop(memory);
        fill(&mut tensor, 3);
    }

    #[test]
    fn a_process_lends_no_more_ranges_than_it_can_detach() {
        let ((first, page), (second, _)) = (pages(2 * MAX_RANGES), pages(2 * MAX_RANGES));
        let scattered =
            Vec::from_iter((0..MAX_RANGES / 2 + 1).map(|n| 2 * n * page..(2 * n + 1) * page));
        let (loan, tensor) = lend(&first, &scattered).unwrap();
        drop((loan, tensor));
        assert!(lend(&second, &scattered).is_none());
        drop(first);
        for _ in 0..2 {
            let (loan, tensor) = lend(&second, &scattered).unwrap();
            drop((tensor, loan));
        }
    }
}
