//! A caller's memory that must be given back on demand, and so cannot wait in quarantine.
//!
//! Only this process's own copies touch it, each under [`Borrowed::hold`]. Once it is taken back
//! they go to a stand-in, so a transfer that others count on can still finish.

use std::{
    ops::Range,
    sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed},
};

use parking_lot::{RwLock, RwLockReadGuard};

/// Keeps borrowed memory where it is.
pub(crate) type Hold<'a> = RwLockReadGuard<'a, Vec<u8>>;

/// The atomics are relaxed, as the lock orders every use of them that matters.
pub(crate) struct Borrowed {
    start: AtomicPtr<u8>,
    len: usize,
    /// Nothing from here on has been touched, so it need not be copied.
    reached: AtomicUsize,
    stand_in: RwLock<Vec<u8>>,
}

impl Borrowed {
    pub fn new(bytes: *mut [u8]) -> Self {
        let (reached, stand_in) = Default::default();
        Self { start: AtomicPtr::new(bytes.cast()), len: bytes.len(), reached, stand_in }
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

    /// Waits for the copy under way, and moves to a stand-in that has what `parts` have so far.
    ///
    /// # Safety
    /// The bytes must still be valid.
    pub unsafe fn take_back(&self, parts: impl Iterator<Item = Range<usize>>) {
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
