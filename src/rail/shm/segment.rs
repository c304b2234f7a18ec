//! The memory that a pair of peers shares: one [`Side`] for each.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::{AtomicU32, AtomicU64, Ordering, fence},
};

use crossbeam::utils::CachePadded;

use super::{board::Board, pipe::Pipe, process::Mark, ring::Ring};
use crate::memory::{Borrower, SharedMap, sealed_file};

/// What a sleeper asks to be woken for: a message, a piece finished, or all blocks announced.
pub(super) const WORK: u32 = 1;
/// Or room in the ring or the pipe that it writes.
pub(super) const ROOM: u32 = 2;

/// One peer's messages, reads and state. Any bytes at all are a valid `Side`, and zeros are a
/// fresh one.
#[repr(C)]
pub(super) struct Side {
    pub ring: Ring,
    pub board: Board,
    /// For this side's reads.
    pub pipe: Pipe,
    wake_for: CachePadded<AtomicU32>,
    mark_address: AtomicU64,
    mark_value: AtomicU64,
    announced_all: AtomicU32,
    revoked: AtomicU32,
    take_backs: AtomicU64,
}

impl Side {
    /// The caller must look for work once more before it sleeps.
    pub fn ask_to_be_woken(&self, reasons: u32) {
        self.wake_for.store(reasons, Ordering::Relaxed);
        // With the fence below: either the sleeper sees the work, or its peer sees the request.
        fence(Ordering::SeqCst);
    }

    /// Whether this side asked to be woken for what its peer has just done. True once per request.
    pub fn take_wake_request(&self, reason: u32) -> bool {
        // Pairs with the fence above.
        fence(Ordering::SeqCst);
        self.wake_for.load(Ordering::Relaxed) & reason != 0
            && self.wake_for.swap(0, Ordering::Relaxed) != 0
    }

    pub fn set_mark(&self, mark: Mark) {
        // Relaxed: `set_announced_all` publishes these. One that is read too early just fails to
        // match.
        self.mark_address.store(mark.address, Ordering::Relaxed);
        self.mark_value.store(mark.value, Ordering::Relaxed);
    }

    pub fn mark(&self) -> Mark {
        let address = self.mark_address.load(Ordering::Relaxed);
        Mark { address, value: self.mark_value.load(Ordering::Relaxed) }
    }

    pub fn set_announced_all(&self, announced_all: bool) {
        // Release: whoever sees `true` finds the mark here and the packets on the socket.
        self.announced_all.store(announced_all.into(), Ordering::Release);
    }

    /// Whether this side has set its mark, and sent the descriptor of all that it has exposed.
    pub fn has_announced_all(&self) -> bool {
        // Acquire: pairs with `set_announced_all`.
        self.announced_all.load(Ordering::Acquire) != 0
    }

    /// Says that what this side has exposed may change from now on.
    pub fn revoke(&self) {
        self.revoked.store(1, Ordering::Relaxed);
        // As in a sequence lock: a copy that saw any later write also sees the flag.
        fence(Ordering::SeqCst);
    }

    /// Whether the bytes that were copied from this side until now may be wrong.
    pub fn has_revoked(&self) -> bool {
        // Keeps the copy's loads before this one.
        fence(Ordering::Acquire);
        self.revoked.load(Ordering::Relaxed) != 0
    }

    /// How often this side has taken back memory that its peer was told to read. If that has not
    /// changed since a grant, the bytes that were copied until now are right.
    pub fn take_backs(&self) -> u64 {
        // Keeps the copy's loads before this one.
        fence(Ordering::Acquire);
        self.take_backs.load(Ordering::Relaxed)
    }
}

impl Borrower for Segment {
    fn warn(&self) {
        self.ours().take_backs.fetch_add(1, Ordering::Relaxed);
        // As in `revoke`.
        fence(Ordering::SeqCst);
    }
}

pub(super) struct Segment {
    map: SharedMap,
    our_side: usize,
}

impl Segment {
    const LEN: usize = size_of::<[Side; 2]>();

    /// Returns the file too, for the peer to [`adopt`](Self::adopt).
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file = sealed_file(Self::LEN)?;
        Ok((Self { map: SharedMap::new(file.as_fd())?, our_side: 0 }, file))
    }

    pub fn adopt(file: BorrowedFd<'_>) -> io::Result<Self> {
        let map = SharedMap::new(file)?;
        if map.len() != Self::LEN {
            return Err(io::Error::other("the file has the wrong size"));
        }
        Ok(Self { map, our_side: 1 })
    }

    pub fn ours(&self) -> &Side {
        &self.sides()[self.our_side]
    }

    pub fn theirs(&self) -> &Side {
        &self.sides()[1 - self.our_side]
    }

    fn sides(&self) -> &[Side; 2] {
        // SAFETY: the mapping is aligned and has this size for good. A `Side` is all atomics and
        // cells of plain bytes, so the peer may write anything there at any time.
        unsafe { &*self.map.as_ptr().cast() }
    }
}
