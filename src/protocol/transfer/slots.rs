//! Pool memory through which bytes pass when they cannot be read, or read into, where they lie.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::{
    DevicePath, Result,
    memory::{Pool, Span},
    tensor::Payload,
};

/// A slot in host memory counts once for each of these that it has begun.
const UNIT: usize = 256 << 10;
/// A longer slot would spare few more messages, and be out of the cache when it is copied out.
const MAX_UNITS: usize = 4;
/// A transfer has at least this many slots before they grow, so that its copies overlap.
const MIN_SLOTS: usize = 8;
/// Slots fall this much short of whole units. Over tcp, those would end in a tiny packet.
const SHORTFALL: usize = 32 << 10;
/// Large enough that starting a GPU's copy costs little beside making it.
const DEVICE_SLOT: usize = 1 << 20;
/// Once a node has this many of those in use, a peer gets only one in each direction. So staging
/// takes little more than 128 MiB, and frozen peers cannot starve the others.
const DEVICE_SLOTS: usize = 128;

/// A copy within a GPU is so fast that only one of this size pays for its grant.
const IPC_SLOT: usize = 4 << 20;

/// Counts slots in use. One peer's in one direction are counted apart, so that a slow peer ties up
/// only its own.
#[derive(Default)]
pub(super) struct SlotCount(Arc<AtomicUsize>);

/// One slot's part of a count, which publishes nothing.
struct Counted(Arc<AtomicUsize>, usize);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

pub(super) struct Slot {
    pub span: Span,
    _counted: Counted,
    _counted_for_devices: Option<Counted>,
}

/// Where a node's slots come from.
pub(super) struct Slots {
    pub pool: Arc<Pool>,
    for_devices: SlotCount,
}

/// The longest slot for this payload's bytes, if they take that path.
pub(super) fn slot_len(payload: &Payload, path: DevicePath) -> usize {
    match path {
        DevicePath::Ipc => IPC_SLOT,
        _ if payload.has_device_memory() => DEVICE_SLOT,
        _ => (payload.len() / (MIN_SLOTS * UNIT)).clamp(1, MAX_UNITS) * UNIT - SHORTFALL,
    }
}

impl SlotCount {
    fn in_use(&self) -> usize {
        self.0.load(Relaxed)
    }

    fn add(&self, units: usize) -> Counted {
        self.0.fetch_add(units, Relaxed);
        Counted(self.0.clone(), units)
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

    /// The path for `run` to or from a peer that has `path`. Only one GPU has slots.
    pub fn path_for(&self, run: &Span, path: DevicePath) -> DevicePath {
        let gpus = run.device().zip(self.pool.gpu_slots());
        if gpus.is_some_and(|(device, slots)| device.gpu() == slots.gpu) {
            path
        } else {
            DevicePath::Staged
        }
    }

    /// A slot for up to `len` bytes on that path, unless the peer must first give one back.
    pub fn take(
        &self,
        payload: &Payload,
        len: usize,
        path: DevicePath,
        count: &SlotCount,
        limit: usize,
    ) -> Result<Option<Slot>> {
        if !self.has_room(payload, count, limit) {
            return Ok(None);
        }
        if let Some(slots) = self.pool.gpu_slots().filter(|_| path != DevicePath::Staged) {
            // Half of them are kept for peers that have few.
            if slots.are_half_taken() && count.in_use() >= 2 {
                return Ok(None);
            }
            if let Some(buffer) = slots.take(len.min(slot_len(payload, path))) {
                let len = buffer.len();
                let span = Span::new(Arc::new(buffer), 0..len);
                return Ok(Some(Slot { span, _counted: count.add(1), _counted_for_devices: None }));
            }
            // The others may be frozen, so a peer that has none makes do with the host.
            if count.in_use() > 0 {
                return Ok(None);
            }
        }
        self.allocate(payload, len, count).map(Some)
    }

    /// A slot in host memory for `len` bytes of `payload`, or for as many as one can have.
    pub fn allocate(&self, payload: &Payload, len: usize, count: &SlotCount) -> Result<Slot> {
        let len = len.min(slot_len(payload, DevicePath::Staged));
        let is_for_device = payload.has_device_memory();
        let buffer =
            if is_for_device { self.pool.alloc_staging(len) } else { self.pool.alloc(len) };
        Ok(Slot {
            span: Span::new(Arc::new(buffer?), 0..len),
            _counted: count.add(if is_for_device { 1 } else { len.div_ceil(UNIT) }),
            _counted_for_devices: is_for_device.then(|| self.for_devices.add(1)),
        })
    }
}
