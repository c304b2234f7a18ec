//! Pool memory through which bytes pass when they cannot be read, or read into, where they lie.

use std::sync::Arc;

use crate::{
    Result,
    memory::{Pool, Span},
    tensor::Payload,
};

/// Small enough to be still in the cache when it is copied out.
const SLOT: usize = 256 << 10;
/// Large enough that starting a GPU's copy costs little beside making it.
const DEVICE_SLOT: usize = 1 << 20;
/// Once a node has this many of those in use, a peer gets only one in each direction. So staging
/// takes little more than 128 MiB, and frozen peers cannot starve the others.
const DEVICE_SLOTS: usize = 128;

/// Counts slots in use. One peer's in one direction are counted apart, so that a slow peer ties up
/// only its own.
#[derive(Default)]
pub(super) struct SlotCount(Arc<()>);

pub(super) struct Slot {
    pub span: Span,
    _counted: Arc<()>,
    _counted_for_devices: Option<Arc<()>>,
}

/// Where a node's slots come from.
pub(super) struct Slots {
    pub pool: Arc<Pool>,
    for_devices: SlotCount,
}

/// The longest slot for this payload's bytes.
pub(super) fn slot_len(payload: &Payload) -> usize {
    if payload.has_device_memory() { DEVICE_SLOT } else { SLOT }
}

impl SlotCount {
    fn in_use(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

impl Slots {
    pub fn new(pool: Arc<Pool>) -> Self {
        Self { pool, for_devices: SlotCount::default() }
    }

    /// Whether a peer that may have `limit` slots can take one more for `payload`.
    pub fn has_room(&self, payload: &Payload, count: &SlotCount, limit: usize) -> bool {
        let is_crowded = payload.has_device_memory() && self.for_devices.in_use() >= DEVICE_SLOTS;
        count.in_use() < if is_crowded { 1 } else { limit }
    }

    /// A slot for `len` bytes of `payload`, or for as many as one can have.
    pub fn allocate(&self, payload: &Payload, len: usize, count: &SlotCount) -> Result<Slot> {
        let len = len.min(slot_len(payload));
        let is_for_device = payload.has_device_memory();
        let buffer =
            if is_for_device { self.pool.alloc_staging(len) } else { self.pool.alloc(len) };
        Ok(Slot {
            span: Span::new(Arc::new(buffer?), 0..len),
            _counted: count.0.clone(),
            _counted_for_devices: is_for_device.then(|| self.for_devices.0.clone()),
        })
    }
}
