//! Pool memory through which bytes pass when they cannot be read, or read into, where they lie.

use std::sync::Arc;

use crate::memory::{Pool, Span};

/// Small enough to be still in the cache when it is copied out.
pub(super) const SLOT: usize = 256 << 10;

/// Counts the slots in use for one peer in one direction, so that a slow peer ties up only its own.
#[derive(Default)]
pub(super) struct SlotCount(Arc<()>);

pub(super) struct Slot {
    pub span: Span,
    _counted: Arc<()>,
}

impl SlotCount {
    pub fn in_use(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }

    /// A slot of `len` bytes, or of [`SLOT`] if that is less, unless memory has run out.
    pub fn allocate(&self, len: usize, pool: &Arc<Pool>) -> Option<Slot> {
        let len = len.min(SLOT);
        let span = Span::new(Arc::new(pool.alloc(len).ok()?), 0..len);
        Some(Slot { span, _counted: self.0.clone() })
    }
}
