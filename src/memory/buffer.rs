//! Owned and lent parts of blocks.

use std::{
    any::Any,
    io,
    ops::Range,
    sync::{Arc, OnceLock},
};

use super::{
    Alias, Block, Borrowed, Device, DeviceMemory, DmaGuard, GpuSlot, GpuSlots, HUGE_PAGE, Hold,
    Memory, cache::Place, pool::Lease, received::Received,
};
use crate::{Error, Result};

/// A part of a block that no other buffer overlaps, unless one is a [part](Self::part) of it.
pub(crate) struct Buffer {
    block: Arc<Block>,
    range: Range<usize>,
    backing: Backing,
    write_watcher: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

enum Backing {
    /// It is all of its block.
    Whole,
    Pool(Lease),
    /// It lies in another buffer, which this keeps.
    Part(Arc<dyn Any + Send + Sync>),
    /// Its block is empty, since no rail may lend these bytes, or register them unasked.
    Borrowed(Arc<Borrowed>),
    /// The block is empty, and only keeps the owner.
    Device(Arc<DeviceMemory>),
    /// The block is empty.
    GpuSlot(Box<GpuSlot>),
}

impl Buffer {
    fn new(block: Arc<Block>, range: Range<usize>, backing: Backing) -> Self {
        Self { block, range, backing, write_watcher: OnceLock::new() }
    }

    pub fn whole(memory: Memory) -> Self {
        let range = 0..memory.len();
        Self::new(Block::new(memory), range, Backing::Whole)
    }

    /// As [`Self::whole`], but rails register it at `place` in the cache, if it has one.
    pub fn cached(memory: Memory, place: Option<Place>) -> Self {
        let range = 0..memory.len();
        Self::new(Block::registered_at(memory, place), range, Backing::Whole)
    }

    pub(super) fn pooled(block: Arc<Block>, range: Range<usize>, lease: Lease) -> Self {
        Self::new(block, range, Backing::Pool(lease))
    }

    pub fn borrowed(borrowed: Arc<Borrowed>, len: usize) -> Self {
        let block = Block::new(Memory::writable([0; 0], |nothing| nothing));
        Self::new(block, 0..len, Backing::Borrowed(borrowed))
    }

    pub fn on_device(
        owner: impl Send + Sync + 'static,
        memory: Arc<DeviceMemory>,
        len: usize,
    ) -> Self {
        let block = Block::new(Memory::writable(owner, |_| &mut []));
        Self::new(block, 0..len, Backing::Device(memory))
    }

    pub(super) fn in_gpu_slot(slot: GpuSlot, len: usize) -> Self {
        Self::new(slot.slots.block.clone(), 0..len, Backing::GpuSlot(slot.into()))
    }

    #[inline]
    pub fn device(&self) -> Option<&DeviceMemory> {
        if let Backing::Device(memory) = &self.backing { Some(memory) } else { None }
    }

    /// Where it starts, as a number. CUDA keeps the addresses of the host and of all GPUs apart.
    pub fn address(&self) -> usize {
        let Some(memory) = self.device() else { return self.pointer(0..0).addr() };
        match &*memory.hold() {
            None => memory.start.0 as usize,
            Some(stand_in) => stand_in.as_ref().map_or(0, Self::address),
        }
    }

    /// `range` as a buffer of its own. `keeper` must keep `self`, and settle who writes where.
    pub fn part(&self, range: Range<usize>, keeper: Arc<dyn Any + Send + Sync>) -> Self {
        assert!(self.received().is_none(), "a part would not follow pages that become private");
        Self::new(self.block.clone(), self.within_block(range), Backing::Part(keeper))
    }

    /// Maps `pages` a second time, if they lie in a file.
    pub fn alias(&self, pages: Range<usize>) -> Option<io::Result<Alias>> {
        self.is_in_file().then(|| Alias::new(self.block.memory().clone(), self.within_block(pages)))
    }

    fn is_staging(&self) -> bool {
        matches!(&self.backing, Backing::Pool(lease) if lease.is_staging)
    }

    fn is_in_file(&self) -> bool {
        self.block.memory().shareable_file().is_some()
    }

    fn received(&self) -> Option<&Arc<Received>> {
        if let Backing::Pool(lease) = &self.backing { lease.received.as_ref() } else { None }
    }

    fn within_block(&self, range: Range<usize>) -> Range<usize> {
        assert!(range.start <= range.end && range.end <= self.len());
        self.range.start + range.start..self.range.start + range.end
    }

    pub fn is_kept_by<T>(&self, keeper: &Arc<T>) -> bool {
        match &self.backing {
            Backing::Part(ours) => std::ptr::addr_eq(&**ours, &**keeper),
            Backing::Borrowed(ours) => std::ptr::addr_eq(&**ours, &**keeper),
            Backing::Device(ours) => std::ptr::addr_eq(&**ours, &**keeper),
            Backing::Whole | Backing::Pool(_) | Backing::GpuSlot(_) => false,
        }
    }

    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// The blocks that rails may know it by.
    pub fn blocks(&self) -> impl Iterator<Item = Arc<Block>> + use<> {
        self.device().is_none().then(|| self.block.clone()).into_iter().chain(self.private_block())
    }

    /// The block that new spans lie in, if a fork has taken the buffer out of the pool's file.
    pub fn private_block(&self) -> Option<Arc<Block>> {
        self.received()?.private_block()
    }

    /// The memory, if it is a caller's and all of it is this buffer.
    pub fn callers_memory(&self) -> Option<&Arc<Memory>> {
        matches!(self.backing, Backing::Whole).then(|| self.block.memory())
    }

    /// Whether it is as [`Pool::alloc`](super::Pool::alloc) makes them.
    pub fn is_pooled(&self) -> bool {
        matches!(&self.backing, Backing::Pool(lease) if lease.received.is_some() || !self.is_in_file())
    }

    /// Fails in a forked child, whose writes to pool memory could reach its parent.
    pub fn check_ours(&self) -> Result<()> {
        if let Backing::Pool(lease) = &self.backing { lease.check_ours() } else { Ok(()) }
    }

    /// Keeps the coming writes from forked children. Whoever has the only reference to the buffer
    /// must call it before writing, or having a rail write.
    #[inline]
    pub fn prepare_to_write(&self) -> Result<()> {
        let Some(received) = self.received() else { return Ok(()) };
        received.prepare_to_write().map_err(|e| Error::os("unshare memory from a forked child", e))
    }

    /// Notes that the owner may write at any time, until [`Self::prepare_to_write`] is next called.
    /// No rail may be filling the buffer.
    pub fn open_to_owner(&self) {
        if let Some(received) = self.received()
            && self.check_ours().is_ok()
        {
            received.open();
        }
    }

    /// Sets what [`Self::announce_write`] calls, unless that is set already.
    pub fn watch_writes(&self, watcher: Box<dyn Fn() + Send + Sync>) {
        self.write_watcher.get_or_init(|| watcher);
    }

    /// Says that a batch of pages is about to be written.
    pub fn announce_write(&self) {
        if let Some(watcher) = self.write_watcher.get() {
            watcher();
        }
    }

    pub fn is_writable(&self) -> bool {
        self.block.memory().is_writable()
    }

    /// Keeps [pointers](Self::pointer) valid, if the memory is of the kind that can be taken back.
    pub fn hold(&self) -> Option<Hold<'_>> {
        if let Backing::Borrowed(borrowed) = &self.backing { Some(borrowed.hold()) } else { None }
    }

    /// A pointer to `range` of this buffer. Panics if that is out of bounds.
    pub fn pointer(&self, range: Range<usize>) -> *mut u8 {
        let range = self.within_block(range);
        match &self.backing {
            Backing::Borrowed(borrowed) => borrowed.pointer(range),
            Backing::Device(_) | Backing::GpuSlot(_) => {
                unreachable!("the CPU cannot reach a GPU's memory")
            }
            Backing::Pool(Lease { received: Some(received), .. }) => {
                received.as_ptr().wrapping_add(range.start - self.range.start)
            }
            _ => self.block.memory().as_ptr().wrapping_add(range.start),
        }
    }

    /// A hint that `range` is about to be written. A large buffer then gets huge pages there; a
    /// small one does not, so that a small job stays small.
    pub fn prepare_to_fill(&self, range: Range<usize>) {
        if self.len() >= HUGE_PAGE / 2 {
            let start = self.range.start;
            self.block.memory().prefer_huge_pages(start + range.start..start + range.end);
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Backing::Pool(lease) = &self.backing {
            lease.end(self.block.id(), self.range.start);
        }
    }
}

/// A contiguous part of a buffer. While it lives, the buffer is neither freed, nor reused, nor
/// written by its owner.
#[derive(Clone)]
pub(crate) struct Span {
    buffer: Arc<Buffer>,
    range: Range<usize>,
}

impl Span {
    pub fn new(buffer: Arc<Buffer>, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= buffer.len());
        // Rails must not be sent to the pool's file for a buffer that has left it.
        let buffer = match buffer.private_block() {
            Some(block) => Arc::new(Buffer::new(block, 0..buffer.len(), Backing::Part(buffer))),
            None => buffer,
        };
        Self { buffer, range }
    }

    /// Keeps only the first `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        self.range.end = self.range.end.min(self.range.start + len);
    }

    /// Leaves out the first `len` bytes.
    pub fn advance(&mut self, len: usize) {
        self.range.start = self.range.end.min(self.range.start + len);
    }

    /// Where NICs register the span. Borrowed memory has a place only while they may fill it.
    pub fn place(&self) -> Option<Place> {
        match &self.buffer.backing {
            Backing::Borrowed(borrowed) => borrowed.place(self.range.clone()),
            Backing::Device(_) | Backing::GpuSlot(_) => None,
            _ => Some(self.block().place(self.offset())),
        }
    }

    /// What a NIC's read into the span must keep until it has ended. There is none for borrowed
    /// memory that has been taken back.
    pub fn begin_dma(&self) -> Option<DmaGuard> {
        match &self.buffer.backing {
            Backing::Borrowed(borrowed) => borrowed.begin_dma(self.range.clone()),
            _ => Some(DmaGuard::default()),
        }
    }

    pub fn block(&self) -> &Arc<Block> {
        &self.buffer.block
    }

    /// Where the span starts within its block.
    pub fn offset(&self) -> usize {
        self.buffer.range.start + self.range.start
    }

    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// The length of the whole buffer that the span is part of.
    pub fn buffer_len(&self) -> usize {
        match &self.buffer.backing {
            Backing::Borrowed(borrowed) => borrowed.whole_len,
            _ => self.buffer.len(),
        }
    }

    /// See [`Buffer::prepare_to_fill`].
    pub fn prepare_to_fill(&self) {
        self.buffer.prepare_to_fill(self.range.clone());
    }

    /// Whether no neighbour can map it.
    pub fn is_private(&self) -> bool {
        !self.buffer.is_in_file()
    }

    /// Whether no peer may be told of it, and our CPUs may touch it only under a [hold](Self::hold).
    pub fn is_borrowed(&self) -> bool {
        matches!(self.buffer.backing, Backing::Borrowed(_))
    }

    /// Overwrites a new slot, which nothing else refers to.
    pub fn fill(&mut self, bytes: &[u8]) {
        assert!(Arc::get_mut(&mut self.buffer).is_some() && self.buffer.is_staging());
        assert_eq!(bytes.len(), self.len());
        // SAFETY: the pool's memory is writable, and we have the only hold on this part of it.
        unsafe { self.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    /// Appends a slot that we have finished filling to `out`.
    pub fn append_to(&self, out: &mut Vec<u8>) {
        assert!(self.buffer.is_staging());
        out.reserve(self.len());
        // SAFETY: the span is mapped, and there is room for it. No reference to its bytes is made.
        unsafe {
            self.as_ptr().copy_to_nonoverlapping(out.as_mut_ptr().add(out.len()), self.len());
            out.set_len(out.len() + self.len());
        }
    }

    /// The GPU of the tensor that it is part of, if that has one. No rail can use such a span.
    pub fn device(&self) -> Option<Device> {
        self.buffer.device().map(|memory| memory.device)
    }

    /// The slots of a GPU that it lies in, if it does, and where.
    #[inline]
    pub fn in_gpu_slots(&self) -> Option<(&'static GpuSlots, usize)> {
        let Backing::GpuSlot(slot) = &self.buffer.backing else { return None };
        Some((slot.slots, slot.offset() + self.range.start))
    }

    /// Lets GPUs copy to and from a [staging slot](super::Pool::alloc_staging) by themselves. The
    /// first slot of an arena takes milliseconds. It does nothing to other memory.
    pub fn pin(&self, device: Device) -> Result<()> {
        if self.buffer.is_staging() { self.block().memory().pin(device) } else { Ok(()) }
    }

    /// See [`Buffer::hold`].
    pub fn hold(&self) -> Option<Hold<'_>> {
        self.buffer.hold()
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.buffer.pointer(self.range.clone())
    }
}
