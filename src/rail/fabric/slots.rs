//! Registered buffers for messages.

use std::{ops::Range, slice, sync::Arc};

use ofi::{Access, Domain, Local};

use super::locked::Locked;
use crate::memory::{Buffer, Pool};

/// Slots are registered this many at a time: the first receives, and as many sends, take one slab.
const SLAB: usize = 128;
/// Or as many as fit in this.
const SLAB_BYTES: usize = 2 << 20;

/// The sole right to one buffer.
pub(super) struct Slot(usize);

/// Buffers of one size. They grow in number with the messages in flight, and are never freed.
pub(super) struct Slots {
    size: usize,
    per_slab: usize,
    slabs: Vec<Locked<Buffer>>,
    /// The last one freed is reused first, so that few are ever touched.
    free: Vec<Slot>,
    can_grow: bool,
    domain: Domain,
    pool: Arc<Pool>,
}

impl Slots {
    /// The result must outlive the domain's endpoint.
    pub fn new(domain: Domain, pool: Arc<Pool>, size: usize) -> Result<Self, String> {
        let per_slab = (SLAB_BYTES / size).clamp(1, SLAB);
        let mut slots = Self {
            size,
            per_slab,
            slabs: Vec::new(),
            free: Vec::new(),
            can_grow: true,
            domain,
            pool,
        };
        slots.grow()?;
        Ok(slots)
    }

    fn grow(&mut self) -> Result<(), String> {
        let len = self.per_slab * self.size;
        let buffer = self.pool.alloc(len).map_err(|error| error.to_string())?;
        let start = buffer.pointer(0..len);
        // SAFETY: the buffer owns the bytes, and is kept until after the endpoint is dropped.
        let slab = unsafe { Locked::new(&self.domain, buffer, start, len, Access::MESSAGES) };
        let first = self.slabs.len() * self.per_slab;
        self.slabs.push(slab.map_err(|why| why.to_string())?);
        self.free.extend((first..first + self.per_slab).rev().map(Slot));
        Ok(())
    }

    pub fn take(&mut self) -> Option<Slot> {
        if self.free.is_empty() && self.can_grow {
            self.can_grow = self.grow().is_ok();
        }
        self.free.pop()
    }

    /// Takes a slot and copies `message` to its start.
    pub fn take_filled(&mut self, message: &[u8]) -> Option<Slot> {
        let slot = self.take()?;
        let (slab, range) = self.locate(&slot, message.len());
        // SAFETY: the range is within the slot, which was free, so nothing else is using it.
        unsafe {
            slab.owner.pointer(range).copy_from_nonoverlapping(message.as_ptr(), message.len())
        };
        Some(slot)
    }

    pub fn give_back(&mut self, slot: Slot) {
        self.free.push(slot);
    }

    /// Names the first `len` bytes of a slot for posting.
    pub fn local(&self, slot: &Slot, len: usize) -> Local<'_> {
        let (slab, range) = self.locate(slot, len);
        slab.region.local(range)
    }

    /// # Safety
    /// The slot must not be posted while the result lives.
    pub unsafe fn bytes(&self, slot: &Slot, len: usize) -> &[u8] {
        let (slab, range) = self.locate(slot, len);
        // SAFETY: the range is within the slot, and the caller says that the fabric is not using it.
        unsafe { slice::from_raw_parts(slab.owner.pointer(range), len) }
    }

    fn locate(&self, slot: &Slot, len: usize) -> (&Locked<Buffer>, Range<usize>) {
        assert!(len <= self.size, "a message is longer than the rail's size");
        let start = slot.0 % self.per_slab * self.size;
        (&self.slabs[slot.0 / self.per_slab], start..start + len)
    }
}
