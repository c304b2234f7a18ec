//! Owned and lent parts of blocks.

use std::{any::Any, io, ops::Range, sync::Arc};

use super::{Alias, Block, Borrowed, HUGE_PAGE, Hold, Memory, Pool};

/// A part of a block that no other buffer overlaps, unless one is a [part](Self::part) of it.
pub(crate) struct Buffer {
    block: Arc<Block>,
    range: Range<usize>,
    origin: Origin,
}

enum Origin {
    /// It is all of its block.
    Whole,
    Pool(Arc<Pool>),
    /// It lies in another buffer, which this keeps.
    Part(Arc<dyn Any + Send + Sync>),
    /// Its block is empty, since no rail may register or lend these bytes.
    Borrowed(Arc<Borrowed>),
}

impl Buffer {
    pub fn whole(memory: Memory) -> Self {
        Self { range: 0..memory.len(), block: Block::new(memory), origin: Origin::Whole }
    }

    pub(super) fn pooled(block: Arc<Block>, range: Range<usize>, pool: Arc<Pool>) -> Self {
        Self { block, range, origin: Origin::Pool(pool) }
    }

    pub fn borrowed(borrowed: Arc<Borrowed>, len: usize) -> Self {
        let block = Block::new(Memory::writable([0; 0], |nothing| nothing));
        Self { block, range: 0..len, origin: Origin::Borrowed(borrowed) }
    }

    /// `range` as a buffer of its own. `keeper` must keep `self`, and settle who writes where.
    pub fn part(&self, range: Range<usize>, keeper: Arc<dyn Any + Send + Sync>) -> Self {
        Self {
            block: self.block.clone(),
            range: self.within_block(range),
            origin: Origin::Part(keeper),
        }
    }

    /// Maps `pages` a second time, if they lie in a file.
    pub fn alias(&self, pages: Range<usize>) -> Option<io::Result<Alias>> {
        Some(Alias::new(self.block.memory().shareable_file()?, self.within_block(pages)))
    }

    fn within_block(&self, range: Range<usize>) -> Range<usize> {
        assert!(range.start <= range.end && range.end <= self.len());
        self.range.start + range.start..self.range.start + range.end
    }

    pub fn is_kept_by<T>(&self, keeper: &Arc<T>) -> bool {
        match &self.origin {
            Origin::Part(ours) => std::ptr::addr_eq(&**ours, &**keeper),
            Origin::Borrowed(ours) => std::ptr::addr_eq(&**ours, &**keeper),
            Origin::Whole | Origin::Pool(_) => false,
        }
    }

    pub fn len(&self) -> usize {
        self.range.len()
    }

    pub fn block(&self) -> &Arc<Block> {
        &self.block
    }

    pub fn is_pooled(&self) -> bool {
        matches!(self.origin, Origin::Pool(_))
    }

    /// Fails in a forked child, whose writes to pool memory could reach its parent.
    pub fn check_ours(&self) -> crate::Result<()> {
        if let Origin::Pool(pool) = &self.origin { pool.generation.check() } else { Ok(()) }
    }

    pub fn is_writable(&self) -> bool {
        self.block.memory().is_writable()
    }

    /// Keeps [pointers](Self::pointer) valid, if the memory is of the kind that can be taken back.
    pub fn hold(&self) -> Option<Hold<'_>> {
        if let Origin::Borrowed(borrowed) = &self.origin { Some(borrowed.hold()) } else { None }
    }

    /// A pointer to `range` of this buffer. Panics if that is out of bounds.
    pub fn pointer(&self, range: Range<usize>) -> *mut u8 {
        let range = self.within_block(range);
        match &self.origin {
            Origin::Borrowed(borrowed) => borrowed.pointer(range),
            _ => self.block.memory().as_ptr().wrapping_add(range.start),
        }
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
        if let Origin::Pool(pool) = &self.origin {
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

    /// Whether only our own CPUs may touch it, and only under a [hold](Self::hold).
    pub fn is_borrowed(&self) -> bool {
        matches!(self.buffer.origin, Origin::Borrowed(_))
    }

    /// See [`Buffer::hold`].
    pub fn hold(&self) -> Option<Hold<'_>> {
        self.buffer.hold()
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.buffer.pointer(self.range.clone())
    }
}
