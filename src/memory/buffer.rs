//! Owned and lent parts of blocks.

use std::{ops::Range, sync::Arc};

use super::{Block, HUGE_PAGE, Memory, Pool};

/// A part of a block that no other buffer overlaps.
pub(crate) struct Buffer {
    block: Arc<Block>,
    range: Range<usize>,
    pool: Option<Arc<Pool>>,
}

impl Buffer {
    pub fn whole(memory: Memory) -> Self {
        Self { range: 0..memory.len(), block: Block::new(memory), pool: None }
    }

    pub(super) fn pooled(block: Arc<Block>, range: Range<usize>, pool: Arc<Pool>) -> Self {
        Self { block, range, pool: Some(pool) }
    }

    pub fn len(&self) -> usize {
        self.range.len()
    }

    pub fn is_pooled(&self) -> bool {
        self.pool.is_some()
    }

    /// Fails in a forked child, whose writes to pool memory could reach its parent.
    pub fn check_ours(&self) -> crate::Result<()> {
        self.pool.as_ref().map_or(Ok(()), |pool| pool.generation.check())
    }

    pub fn is_writable(&self) -> bool {
        self.block.memory().is_writable()
    }

    /// A pointer to `range` of this buffer. Panics if that is out of bounds.
    pub fn pointer(&self, range: Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len());
        self.block.memory().as_ptr().wrapping_add(self.range.start + range.start)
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
        if let Some(pool) = &self.pool {
            pool.release(self.block.id(), self.range.clone());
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
        Self { buffer, range }
    }

    pub fn block(&self) -> &Block {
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
        self.buffer.len()
    }

    /// See [`Buffer::prepare_to_fill`].
    pub fn prepare_to_fill(&self) {
        self.buffer.prepare_to_fill(self.range.clone());
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.buffer.pointer(self.range.clone())
    }
}
