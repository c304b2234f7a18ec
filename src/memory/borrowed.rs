//! A caller's memory that must be given back on demand, and so cannot wait in quarantine.
//!
//! This process's own copies touch it under [`Borrowed::hold`]. Once it is taken back
//! they go to a stand-in, so a transfer that others count on can still finish.
//!
//! If the caller has registered the memory, NICs also fill it, each read under a [`DmaGuard`].
//! Taking it back then waits for those reads.

use std::{
    ops::Range,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::{Condvar, Mutex, RwLock, RwLockReadGuard};

use super::{
    Block, Memory,
    cache::{self, Place},
};

/// Keeps borrowed memory where it is.
pub(crate) type Hold<'a> = RwLockReadGuard<'a, Vec<u8>>;

/// The atomics are relaxed, as the locks order every use of them that matters.
pub(crate) struct Borrowed {
    start: AtomicPtr<u8>,
    len: usize,
    /// That of the array which it is part of.
    pub whole_len: usize,
    /// What NICs fill it as, whether or not the caller has registered it.
    block: Option<Arc<Block>>,
    /// Nothing from here on has been touched, so it need not be copied.
    reached: AtomicUsize,
    stand_in: RwLock<Vec<u8>>,
    dma: Mutex<Dma>,
    dma_ended: Condvar,
}

/// NICs' reads into the caller's bytes.
#[derive(Default)]
struct Dma {
    in_flight: usize,
    /// Whether the caller wants its bytes back, so that no more may start.
    is_recalled: bool,
}

/// Keeps borrowed memory from being taken back while a NIC may write to it.
#[derive(Default)]
pub(crate) struct DmaGuard(Option<Arc<Borrowed>>);

impl Borrowed {
    pub fn new(bytes: *mut [u8]) -> Self {
        Self {
            start: AtomicPtr::new(bytes.cast()),
            len: bytes.len(),
            whole_len: bytes.len(),
            block: None,
            reached: AtomicUsize::new(0),
            stand_in: RwLock::default(),
            dma: Mutex::default(),
            dma_ended: Condvar::new(),
        }
    }

    /// A part of an array of `whole_len` bytes. With `is_registered`, it is as if the caller had
    /// registered it.
    pub fn part(bytes: *mut [u8], whole_len: usize, is_registered: bool) -> Self {
        let block = is_registered.then(|| Block::new(Memory::unowned(bytes, true)));
        Self { whole_len, block, ..Self::new(bytes) }
    }

    /// A copy between two tensors holds both, and one tensor perhaps twice.
    pub fn hold(&self) -> Hold<'_> {
        self.stand_in.read_recursive()
    }

    /// A pointer to `range`, which is valid for as long as the caller's hold.
    pub fn pointer(&self, range: Range<usize>) -> *mut u8 {
        if range.end > self.reached.load(Relaxed) {
            self.reached.fetch_max(range.end, Relaxed);
        }
        self.start.load(Relaxed).wrapping_add(range.start)
    }

    /// Where `range` is registered for NICs to fill. It is looked up for each read, since the
    /// caller can end a registration at any time, and a fork replaces its block.
    pub fn place(&self, range: Range<usize>) -> Option<Place> {
        let dma = self.dma.lock();
        if dma.is_recalled {
            return None;
        }
        if let Some(block) = &self.block {
            return Some(block.place(range.start));
        }
        let start = self.start.load(Relaxed).wrapping_add(range.start);
        cache::find_writable(ptr::slice_from_raw_parts(start, range.len()))
    }

    /// Counts a read into `range` as in flight, unless the memory has been recalled.
    pub fn begin_dma(self: &Arc<Self>, range: Range<usize>) -> Option<DmaGuard> {
        let mut dma = self.dma.lock();
        if dma.is_recalled {
            return None;
        }
        dma.in_flight += 1;
        self.reached.fetch_max(range.end, Relaxed);
        Some(DmaGuard(Some(self.clone())))
    }

    /// Waits for the reads and the copy under way, and moves to a stand-in that has what `parts`
    /// have so far. The caller must not hold the node's lock, under which reads end.
    ///
    /// # Safety
    /// The bytes must still be valid.
    pub unsafe fn take_back(&self, parts: impl Iterator<Item = Range<usize>>) {
        let mut dma = self.dma.lock();
        dma.is_recalled = true;
        self.dma_ended.wait_while(&mut dma, |dma| dma.in_flight > 0);
        drop(dma);

        // Fresh pages cost nothing until they are touched.
        let mut bytes = vec![0; self.len];
        let mut stand_in = self.stand_in.write();
        let (start, reached) = (self.start.load(Relaxed), self.reached.load(Relaxed));
        for part in parts.filter(|part| part.start < reached) {
            let to = &mut bytes[part.start..part.end.min(reached)];
            // SAFETY: the part is within the stand-in, which is as long as the caller's bytes.
            unsafe { start.add(part.start).copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) };
        }
        *stand_in = bytes;
        self.start.store(stand_in.as_mut_ptr(), Relaxed);
    }
}

impl Drop for DmaGuard {
    fn drop(&mut self) {
        let Some(borrowed) = &self.0 else { return };
        let mut dma = borrowed.dma.lock();
        dma.in_flight -= 1;
        if dma.in_flight == 0 {
            borrowed.dma_ended.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::memory::cache::{CacheEntry, Caching};

    #[test]
    fn taking_back_waits_for_a_read_in_flight_and_keeps_its_bytes() {
        let mut memory = [0u8; 100];
        let bytes = &raw mut memory[..];
        let borrowed = Arc::new(Borrowed::new(bytes));
        assert!(borrowed.place(10..20).is_none(), "not registered");
        // SAFETY: the memory outlives the entry.
        let _entry = unsafe { CacheEntry::new(bytes, Caching::Explicit { is_writable: true }) };
        assert_eq!(borrowed.place(10..20).unwrap().offset, 10);

        let read = borrowed.begin_dma(10..20).unwrap();
        thread::scope(|scope| {
            // SAFETY: the memory outlives the scope.
            let taking = scope.spawn(|| unsafe { borrowed.take_back(std::iter::once(0..100)) });
            while borrowed.begin_dma(0..1).is_some() {
                thread::yield_now();
            }
            assert!(borrowed.place(10..20).is_none() && !taking.is_finished());
            // SAFETY: the guard keeps the other thread from these bytes.
            unsafe { bytes.cast::<u8>().add(10).write_bytes(7, 10) };
            drop(read);
        });
        assert_eq!(borrowed.hold()[9..21], [&[0][..], &[7; 10], &[0]].concat());
    }
}
