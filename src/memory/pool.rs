//! A best-fit allocator over a few large mappings, so that rails register little and seldom.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    ops::Range,
    sync::{Arc, Once, OnceLock},
};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use super::{Block, BlockId, Buffer, HUGE_PAGE, Memory};
use crate::{Error, Result};

/// A cache line, which also suits every element type and vector unit.
const ALIGN: usize = 64;
/// Arenas grow with the pool, between these sizes, which keeps them few. A registration pins a
/// whole arena, so the first is small.
const MIN_ARENA: usize = 32 << 20;
const MAX_ARENA: usize = 1 << 30;
/// Empty arenas are kept up to this size in all: faulting in and registering fresh memory costs
/// more than the transfer that fills it.
const MAX_IDLE: usize = 1 << 30;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PoolOptions {
    /// Whether other processes on this host must be able to map the memory.
    pub shareable: bool,
    pub numa_node: Option<u32>,
}

pub(crate) struct Pool {
    options: PoolOptions,
    /// A forked child shares our mappings but not our books, so it must not use them.
    pub(super) generation: crate::fork::Generation,
    state: Mutex<State>,
    shareable: OnceLock<Arc<Self>>,
}

#[derive(Default)]
struct State {
    arenas: BTreeMap<BlockId, Arena>,
    /// Every arena's holes again, as (length, arena, start).
    by_size: BTreeSet<(usize, BlockId, usize)>,
    mapped: usize,
    idle: usize,
}

struct Arena {
    block: Arc<Block>,
    /// Free ranges, from start to end. No two touch.
    holes: BTreeMap<usize, usize>,
    /// Everything from here on is still as the kernel zeroed it.
    untouched: usize,
}

impl Pool {
    pub fn new(options: PoolOptions) -> Arc<Self> {
        let generation = crate::fork::Generation::current();
        Arc::new(Self { options, generation, state: Mutex::default(), shareable: OnceLock::new() })
    }

    /// This pool if its memory lies in files, or else one like it whose memory does.
    pub fn shareable(self: &Arc<Self>) -> &Arc<Self> {
        let sibling = || Self::new(PoolOptions { shareable: true, ..self.options });
        let will_do = self.options.shareable || self.generation.check().is_err();
        if will_do { self } else { self.shareable.get_or_init(sibling) }
    }

    /// Allocates `len` bytes with whatever they held last.
    pub fn alloc(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        Ok(self.carve(len)?.0)
    }

    pub fn alloc_zeroed(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        let (buffer, dirty) = self.carve(len)?;
        buffer.prepare_to_fill(0..len);
        // SAFETY: the buffer is new, so nothing else refers to it, and arenas are writable.
        unsafe { buffer.pointer(0..dirty).write_bytes(0, dirty) };
        Ok(buffer)
    }

    /// Returns a buffer, and how many of its first bytes have been used before.
    fn carve(self: &Arc<Self>, len: usize) -> Result<(Buffer, usize)> {
        self.generation.check()?;
        Error::check_limit(len, isize::MAX as usize, "bytes in one allocation")?;
        let size = padded(len);
        let mut state = self.state.lock();
        let (hole, id, start) = loop {
            if let Some(&fit) = state.by_size.range((size, BlockId(0), 0)..).next() {
                break fit;
            }
            let arena = size.max((state.mapped / 2).clamp(MIN_ARENA, MAX_ARENA));
            let memory = self.new_arena(arena.next_multiple_of(HUGE_PAGE));
            state.add_arena(memory.map_err(|e| Error::os(format!("allocate {len} bytes"), e))?);
        };
        state.remove_hole(id, start..start + hole);
        state.add_hole(id, start + size..start + hole);
        let arena = state.arena(id);
        let dirty = arena.untouched.saturating_sub(start).min(len);
        arena.untouched = arena.untouched.max(start + size);
        Ok((Buffer::pooled(arena.block.clone(), start..start + len, self.clone()), dirty))
    }

    pub(super) fn release(&self, id: BlockId, range: Range<usize>) {
        if self.generation.check().is_err() {
            return;
        }
        let mut hole = range.start..range.start + padded(range.len());
        let mut state = self.state.lock();
        let arena = state.arena(id);
        let size = arena.block.memory().len();
        let before = arena.holes.range(..hole.start).next_back().map(|(&start, &end)| start..end);
        let after = arena.holes.get(&hole.end).map(|&end| hole.end..end);
        let before = before.filter(|before| before.end == hole.start);
        for neighbour in before.into_iter().chain(after) {
            hole = hole.start.min(neighbour.start)..hole.end.max(neighbour.end);
            state.remove_hole(id, neighbour);
        }
        if hole.len() == size && state.idle + size > MAX_IDLE {
            state.mapped -= size;
            state.arenas.remove(&id);
        } else {
            state.add_hole(id, hole);
        }
    }

    fn new_arena(&self, len: usize) -> io::Result<Memory> {
        static REPORTED: Once = Once::new();
        let memory = self.map(len)?;
        let mapping = std::ptr::slice_from_raw_parts(memory.as_ptr().cast_const(), len);
        if let Some(Err(error)) =
            self.options.numa_node.map(|node| topology::bind_memory(mapping, node))
        {
            REPORTED.call_once(|| tracing::warn!("memory may lie far from its NIC: {error}"));
        }
        Ok(memory)
    }

    fn map(&self, len: usize) -> io::Result<Memory> {
        #[cfg(target_os = "linux")]
        if self.options.shareable {
            match Memory::shareable(len) {
                Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                    tracing::info!("using private memory, which neighbours read slowly: {error}");
                }
                mapped => return mapped,
            }
        }
        let map = MmapRaw::from(MmapOptions::new().len(len).map_anon()?);
        // Refused where the system has huge pages off, which costs only speed.
        #[cfg(target_os = "linux")]
        map.advise(memmap2::Advice::HugePage).ok();
        Ok(Memory::mapped(map))
    }
}

fn padded(len: usize) -> usize {
    len.max(1).next_multiple_of(ALIGN)
}

impl State {
    fn arena(&mut self, id: BlockId) -> &mut Arena {
        self.arenas.get_mut(&id).expect("an arena outlives its holes and buffers")
    }

    fn add_arena(&mut self, memory: Memory) {
        let (len, block) = (memory.len(), Block::new(memory));
        let id = block.id();
        self.arenas.insert(id, Arena { block, holes: BTreeMap::new(), untouched: 0 });
        self.mapped += len;
        self.add_hole(id, 0..len);
    }

    fn add_hole(&mut self, id: BlockId, hole: Range<usize>) {
        if !hole.is_empty() {
            self.arena(id).holes.insert(hole.start, hole.end);
            self.by_size.insert((hole.len(), id, hole.start));
            self.idle += self.idle_bytes(id, hole);
        }
    }

    fn remove_hole(&mut self, id: BlockId, hole: Range<usize>) {
        self.arena(id).holes.remove(&hole.start);
        self.by_size.remove(&(hole.len(), id, hole.start));
        self.idle -= self.idle_bytes(id, hole);
    }

    fn idle_bytes(&mut self, id: BlockId, hole: Range<usize>) -> usize {
        if hole.len() == self.arena(id).block.memory().len() { hole.len() } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_never_overlap_and_holes_merge_again() {
        let pool = Pool::new(PoolOptions::default());
        let mut random = fastrand::Rng::with_seed(1);
        let mut live: Vec<Buffer> = Vec::new();
        for _ in 0..2000 {
            if random.bool() && !live.is_empty() {
                live.swap_remove(random.usize(..live.len()));
                continue;
            }
            let magnitude = random.u32(..25);
            let new = pool.alloc(random.usize(..1 << magnitude)).unwrap();
            let ends = |b: &Buffer| (b.pointer(0..0) as usize, b.pointer(0..0) as usize + b.len());
            let (start, end) = ends(&new);
            assert_eq!(start % ALIGN, 0);
            assert!(live.iter().map(ends).all(|other| other.1 <= start || end <= other.0));
            live.push(new);
        }
        drop(live);
        let state = pool.state.lock();
        assert_eq!((state.by_size.len(), state.idle), (state.arenas.len(), state.mapped));
    }

    #[test]
    fn idle_memory_is_bounded() {
        let pool = Pool::new(PoolOptions::default());
        drop([(); 3].map(|()| pool.alloc(MAX_IDLE / 2).unwrap()));
        assert_eq!(pool.state.lock().mapped, MAX_IDLE);
    }

    #[test]
    fn an_absurd_size_is_an_error() {
        for shareable in [false, true] {
            let pool = Pool::new(PoolOptions { shareable, numa_node: None });
            assert!(matches!(pool.alloc(1 << 60), Err(Error::Os { .. })));
            assert!(matches!(pool.alloc(usize::MAX), Err(Error::Limit { .. })));
        }
    }
}
