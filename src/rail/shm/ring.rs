//! A queue of messages in shared memory, from one process to one other.
//!
//! A record is a length and that many bytes, and starts on a cache line. Each end keeps its own
//! position privately and only publishes it, so all that it must check of the other is one
//! position and the lengths.

use std::{
    cell::UnsafeCell,
    ptr,
    sync::atomic::{AtomicU64, Ordering},
};

use crossbeam::utils::CachePadded;

/// Long enough to spread the cost of a message thin, short enough that the reader can copy one
/// out while the writer copies the next in.
pub(super) const MAX_MESSAGE: usize = 32 << 10;
/// Small enough to stay in a core's own cache, and to have for each pair of many ranks.
const CAPACITY: usize = 256 << 10;
const HEADER: usize = size_of::<u32>();
const CACHE_LINE: usize = 64;

#[repr(C)]
pub(super) struct Ring {
    pub written: CachePadded<AtomicU64>,
    pub consumed: CachePadded<AtomicU64>,
    bytes: UnsafeCell<[u8; CAPACITY]>,
}

/// The other end has published something impossible.
#[derive(Debug)]
pub(super) struct Corrupt;

fn record_len(message_len: usize) -> u64 {
    (HEADER + message_len).next_multiple_of(CACHE_LINE) as u64
}

impl Ring {
    /// Where `position` lies, and how many of the `len` bytes from there come before the wrap.
    fn locate(&self, position: u64, len: usize) -> (*mut u8, usize) {
        assert!(len <= CAPACITY);
        let offset = (position % CAPACITY as u64) as usize;
        (self.bytes.get().cast::<u8>().wrapping_add(offset), len.min(CAPACITY - offset))
    }

    /// Where the length lies of the record at `position`. Starting a cache line, it never wraps.
    fn header(&self, position: u64) -> *mut u32 {
        self.locate(position & !(CACHE_LINE as u64 - 1), HEADER).0.cast()
    }

    fn message_len(&self, position: u64) -> usize {
        // SAFETY: as in `copy_out`, and a cache line is aligned.
        unsafe { self.header(position).read_volatile() as usize }
    }

    #[inline]
    pub fn copy_in(&self, position: u64, from: &[u8]) {
        let (start, first) = self.locate(position, from.len());
        let (head, tail) = from.split_at(first);
        // SAFETY: both parts are within the ring, to whose bytes there is never a reference.
        unsafe {
            ptr::copy_nonoverlapping(head.as_ptr(), start, head.len());
            if !tail.is_empty() {
                ptr::copy_nonoverlapping(tail.as_ptr(), self.bytes.get().cast(), tail.len());
            }
        }
    }

    #[inline]
    fn copy_out(&self, position: u64, to: &mut [u8]) {
        let (start, first) = self.locate(position, to.len());
        let (head, tail) = to.split_at_mut(first);
        // SAFETY: as in `copy_in`. A peer that writes out of turn can only garble the copy.
        unsafe {
            ptr::copy_nonoverlapping(start, head.as_mut_ptr(), head.len());
            if !tail.is_empty() {
                ptr::copy_nonoverlapping(self.bytes.get().cast(), tail.as_mut_ptr(), tail.len());
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Writer {
    position: u64,
    /// Free bytes when last we looked. Looking costs a cache miss, so it waits until they run out.
    room: u64,
}

impl Writer {
    pub fn has_room(&mut self, ring: &Ring, message_len: usize) -> Result<bool, Corrupt> {
        if self.room < record_len(message_len) {
            // Acquire: the reader has finished with what we are about to overwrite.
            let unread = self.position.wrapping_sub(ring.consumed.load(Ordering::Acquire));
            self.room = (CAPACITY as u64).checked_sub(unread).ok_or(Corrupt)?;
        }
        Ok(self.room >= record_len(message_len))
    }

    /// Returns whether there was room.
    pub fn push(&mut self, ring: &Ring, message: &[u8]) -> Result<bool, Corrupt> {
        assert!(message.len() <= MAX_MESSAGE);
        if !self.has_room(ring, message.len())? {
            return Ok(false);
        }
        // SAFETY: as in `copy_in`, and a cache line is aligned.
        unsafe { ring.header(self.position).write_volatile(message.len() as u32) };
        ring.copy_in(self.position + HEADER as u64, message);
        self.position += record_len(message.len());
        self.room -= record_len(message.len());
        // Release: publishes the record.
        ring.written.store(self.position, Ordering::Release);
        Ok(true)
    }
}

#[derive(Default)]
pub(super) struct Reader {
    position: u64,
}

impl Reader {
    pub fn has_messages(&self, ring: &Ring) -> bool {
        // Relaxed: `drain` loads it again.
        ring.written.load(Ordering::Relaxed) != self.position
    }

    /// Delivers what was written before this call, and returns the bytes of ring that it freed.
    /// Each message goes through `inbox`, where the peer cannot change it while it is parsed.
    pub fn drain(
        &mut self,
        ring: &Ring,
        inbox: &mut [u8; MAX_MESSAGE],
        mut deliver: impl FnMut(&[u8]),
    ) -> Result<usize, Corrupt> {
        // A new record is two cache misses, for the position and the bytes. This overlaps them.
        ring.message_len(self.position);
        // Acquire: pairs with `push`.
        let written = ring.written.load(Ordering::Acquire);
        let unread = written.wrapping_sub(self.position);
        if unread > CAPACITY as u64 {
            return Err(Corrupt);
        }
        while self.position != written {
            let message = inbox.get_mut(..ring.message_len(self.position)).ok_or(Corrupt)?;
            if record_len(message.len()) > written - self.position {
                return Err(Corrupt);
            }
            ring.copy_out(self.position + HEADER as u64, message);
            self.position += record_len(message.len());
            // Release: pairs with `has_room`.
            ring.consumed.store(self.position, Ordering::Release);
            deliver(message);
        }
        Ok(unread as usize)
    }
}
