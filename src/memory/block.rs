//! Whole allocations: ours or the caller's.

use std::{
    any::Any,
    ops::Range,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::NonNull,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use crossbeam::queue::SegQueue;
use memmap2::MmapRaw;
use parking_lot::Mutex;

use super::{Device, Offloaded, cache::Place};
use crate::Result;

/// Bytes that stay mapped, at one address, for as long as this value lives, unless it is
/// [unowned](Self::unowned).
pub(crate) struct Memory {
    /// Relaxed, as a node sets and reads it under its lock.
    is_lent: AtomicBool,
    borrowers: Mutex<Vec<Weak<dyn Borrower>>>,
    start: NonNull<u8>,
    len: usize,
    writable: bool,
    file: Option<OwnedFd>,
    pinning: Mutex<Option<Box<Pinning>>>,
    owner: Arc<dyn Any + Send + Sync>,
}

/// With the memory's owner, which must outlast it.
type Pinning = Offloaded<(cuda::Pinned, Arc<dyn Any + Send + Sync>)>;

/// A reader that can be told at once, with no message, that memory has been taken back.
pub(crate) trait Borrower: Send + Sync {
    fn warn(&self);
}

// SAFETY: the pointer refers to bytes kept by the owner, which is `Send` and `Sync`. `Memory`
// gives out only raw pointers to them.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    fn new(
        start: NonNull<u8>,
        len: usize,
        writable: bool,
        file: Option<OwnedFd>,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        let (is_lent, borrowers, pinning) = Default::default();
        Self { is_lent, borrowers, start, len, writable, file, pinning, owner }
    }

    pub fn mapped(map: MmapRaw) -> Self {
        let start = NonNull::new(map.as_mut_ptr()).expect("mappings are not null");
        Self::new(start, map.len(), true, None, Arc::new(map))
    }

    /// Zeroed memory that other processes can map.
    #[cfg(linux)]
    pub fn shareable(len: usize) -> std::io::Result<Self> {
        let file = super::sealed_file(len)?;
        let map = super::SharedMap::new(file.as_fd())?;
        let start = NonNull::new(map.as_ptr()).expect("mappings are not null");
        super::inheritance::copy_on_fork(map.as_ptr(), file.as_fd(), 0..len);
        Ok(Self::new(start, len, true, Some(file), Arc::new(map)))
    }

    /// A neighbour's file, which it may write at any time.
    #[cfg(linux)]
    pub fn neighbours(map: super::SharedMap) -> Self {
        let start = NonNull::new(map.as_ptr()).expect("mappings are not null");
        Self::new(start, map.len(), true, None, Arc::new(map))
    }

    /// `range` of an alias, as memory that lies in no file.
    pub(super) fn aliased(alias: &Arc<super::Alias>, range: Range<usize>) -> Self {
        let start = alias.as_ptr().wrapping_add(range.start);
        let start = NonNull::new(start).expect("mappings are not null");
        Self::new(start, range.len(), true, None, alias.clone())
    }

    /// Bytes that are only to be registered. Nothing reads or writes through this value, and a
    /// transfer that uses the registration keeps the bytes by other means.
    pub fn unowned(bytes: *mut [u8], writable: bool) -> Self {
        let start = NonNull::new(bytes.cast()).expect("allocations are not null");
        Self::new(start, bytes.len(), writable, None, Arc::new(()))
    }

    /// The owner is borrowed once, at its final address, and then left alone until it is dropped.
    pub fn read_only<T: AsRef<[u8]> + Send + Sync + 'static>(owner: T) -> Self {
        let owner = Arc::new(owner);
        let bytes = NonNull::from((*owner).as_ref());
        Self::new(bytes.cast(), bytes.len(), false, None, owner)
    }

    /// As [`Self::read_only`], with `borrow` finding the owner's bytes.
    pub fn writable<T: Send + Sync + 'static>(owner: T, borrow: fn(&mut T) -> &mut [u8]) -> Self {
        let mut owner = Arc::new(owner);
        let bytes = NonNull::from(borrow(Arc::get_mut(&mut owner).expect("just made")));
        Self::new(bytes.cast(), bytes.len(), true, None, owner)
    }

    /// # Safety
    /// The bytes may be written, whatever the borrow of their owner said.
    pub unsafe fn assume_writable(mut self) -> Self {
        self.writable = true;
        self
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Whether a rail has exposed it since it was last taken back. If not, its owner may have
    /// unmapped its pages, so only the kernel can safely try to read them.
    pub fn is_lent(&self) -> bool {
        self.is_lent.load(Ordering::Relaxed)
    }

    pub fn mark_lent(&self) {
        self.is_lent.store(true, Ordering::Relaxed);
    }

    /// Has `borrower` told whenever some of this memory is taken back.
    pub fn add_borrower(&self, borrower: &Arc<impl Borrower + 'static>) {
        let mut borrowers = self.borrowers.lock();
        if !borrowers.iter().any(|known| std::ptr::addr_eq(known.as_ptr(), Arc::as_ptr(borrower))) {
            // Memory can outlive many peers.
            borrowers.retain(|known| known.strong_count() > 0);
            borrowers.push(Arc::downgrade(borrower) as _);
        }
    }

    /// Must come before its owner can change bytes that a peer has been told to read.
    pub fn take_back(&self) {
        self.is_lent.store(false, Ordering::Relaxed);
        for borrower in self.borrowers.lock().iter().filter_map(Weak::upgrade) {
            borrower.warn();
        }
    }

    /// The file that another process can map to see these bytes, from its offset 0. Its size is
    /// sealed.
    pub fn shareable_file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }

    /// Pins it for GPUs, unless that has been done. It must be a mapping that is never replaced.
    pub(super) fn pin(&self, device: Device) -> Result<()> {
        let mut pinning = self.pinning.lock();
        if pinning.is_none() {
            let bytes = std::ptr::slice_from_raw_parts_mut(self.as_ptr(), self.len);
            // SAFETY: the owner keeps the pages, and is dropped only once they are unpinned.
            let pinned = unsafe { device.gpu().pin(bytes)? };
            *pinning = Some(Box::new(Offloaded::new((pinned, self.owner.clone()))));
        }
        Ok(())
    }

    /// Asks for huge pages, for the kind of memory that does not get them by itself.
    #[cfg(linux)]
    pub(super) fn prefer_huge_pages(&self, range: Range<usize>) {
        if let Some(map) = self.owner.downcast_ref::<super::SharedMap>() {
            map.collapse(range);
        }
    }

    #[cfg(not(linux))]
    pub(super) fn prefer_huge_pages(&self, _range: Range<usize>) {}
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.file.is_some() {
            super::inheritance::forget(self.as_ptr(), self.len);
        }
        super::deferral::defer(&self.owner);
    }
}

/// Names a block for ever. Addresses recur, so registrations are looked up by this instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct BlockId(pub u64);

/// Where a rail learns that blocks it has registered are out of use.
pub(crate) type Retired = SegQueue<BlockId>;

/// Memory that is in use, as opposed to kept alive by a registration that has yet to be closed.
pub(crate) struct Block {
    id: BlockId,
    memory: Arc<Memory>,
    /// Where rails register these bytes instead, if they lie in a block of the cache.
    cached: Option<Place>,
    watchers: Mutex<Vec<Weak<Retired>>>,
}

impl Block {
    pub fn new(memory: Memory) -> Arc<Self> {
        Self::registered_at(memory, None)
    }

    pub(super) fn registered_at(memory: Memory, cached: Option<Place>) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let id = BlockId(NEXT.fetch_add(1, Ordering::Relaxed));
        Arc::new(Self { id, memory: Arc::new(memory), cached, watchers: Mutex::default() })
    }

    pub fn id(&self) -> BlockId {
        self.id
    }

    pub fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    /// Where rails register the bytes from `offset` on.
    pub(super) fn place(self: &Arc<Self>, offset: usize) -> Place {
        match &self.cached {
            Some(place) => Place { block: place.block.clone(), offset: place.offset + offset },
            None => Place { block: self.clone(), offset },
        }
    }

    /// Asks for this block's id to be pushed to `retired` once the block is out of use. That can
    /// happen on any thread, whereas a registration must be closed by the rail that made it.
    pub fn watch(&self, retired: &Arc<Retired>) {
        let mut watchers = self.watchers.lock();
        // A block can outlive many nodes.
        watchers.retain(|watcher| watcher.strong_count() > 0);
        watchers.push(Arc::downgrade(retired));
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        for retired in self.watchers.get_mut().iter().filter_map(Weak::upgrade) {
            retired.push(self.id);
        }
    }
}
