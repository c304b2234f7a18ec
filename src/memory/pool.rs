//! A best-fit allocator over a few large mappings, so that rails register little and seldom.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    ops::Range,
    sync::{Arc, Once, OnceLock, Weak},
    thread,
    time::Duration,
};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use super::{
    Alias, Block, BlockId, Buffer, GpuSlots, HUGE_PAGE, Memory,
    children::{Forks, NextFork},
    inheritance,
    received::Received,
};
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
/// Tensors up to this size are received into private memory, which the kernel copies for a forked
/// child by itself. They come in messages, so a neighbour gains nothing by mapping them.
const MAX_PRIVATE_BUFFER: usize = 32 << 10;
/// How often a pool that holds memory for children checks on them. Nothing signals an `exec`.
const REAP_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PoolOptions {
    /// Whether other processes on this host must be able to map the memory.
    pub shareable: bool,
    pub numa_node: Option<u32>,
}

pub(crate) struct Pool {
    options: PoolOptions,
    /// A forked child shares our mappings but not our books, so it must not use them.
    generation: crate::fork::Generation,
    state: Mutex<State>,
    /// A pool of the other kind: private if this one is shareable, and shareable if not.
    sibling: OnceLock<Arc<Self>>,
    /// A pool for the slots that GPUs copy to and from, so that little has to be pinned for them.
    staging: OnceLock<Arc<Self>>,
    /// If the node has a direct path for GPU memory.
    gpu_slots: OnceLock<&'static GpuSlots>,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// Whole pages, so that they can become private by themselves.
    Receive,
    Staging,
    Any,
}

/// A buffer's claim on its part of an arena.
pub(super) struct Lease {
    pool: Arc<Pool>,
    /// With padding.
    size: usize,
    next_fork: NextFork,
    pub received: Option<Arc<Received>>,
    pub is_staging: bool,
}

#[derive(Default)]
struct State {
    arenas: BTreeMap<BlockId, Arena>,
    /// Every arena's holes again, as (length, arena, start).
    by_size: BTreeSet<(usize, BlockId, usize)>,
    mapped: usize,
    idle: usize,
    /// Ranges that have been freed, by the forks whose children may still read them.
    inherited: BTreeMap<Forks, Vec<(BlockId, Range<usize>)>>,
    has_reaper: bool,
    /// Whether its node has closed, so that no empty arena is worth keeping.
    is_closed: bool,
}

struct Arena {
    block: Arc<Block>,
    /// Free ranges, from start to end. No two touch.
    holes: BTreeMap<usize, usize>,
    /// Everything from here on is still as the kernel zeroed it.
    untouched: usize,
    /// The mapping through which its received buffers are seen, once there has been one.
    alias: Option<Arc<Alias>>,
}

impl Pool {
    pub fn new(options: PoolOptions) -> Arc<Self> {
        let generation = crate::fork::Generation::current();
        let (state, sibling, staging, gpu_slots) = Default::default();
        Arc::new(Self { options, generation, state, sibling, staging, gpu_slots })
    }

    /// This pool if its memory lies in files, or else one like it whose memory does.
    pub fn shareable(self: &Arc<Self>) -> &Arc<Self> {
        self.of_kind(true)
    }

    fn of_kind(self: &Arc<Self>, shareable: bool) -> &Arc<Self> {
        let sibling = || Self::new(PoolOptions { shareable, ..self.options });
        let will_do = self.options.shareable == shareable || self.generation.check().is_err();
        if will_do { self } else { self.sibling.get_or_init(sibling) }
    }

    /// Allocates `len` bytes to receive into, with whatever they held last. A forked child keeps
    /// the values that they had at the fork.
    pub fn alloc(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        if self.options.shareable && len > MAX_PRIVATE_BUFFER {
            return Ok(self.carve(len, Purpose::Receive)?.0);
        }
        Ok(self.of_kind(false).carve(len, Purpose::Any)?.0)
    }

    /// Allocates a slot that can be [pinned](super::Span::pin), with whatever it held last.
    pub fn alloc_staging(&self, len: usize) -> Result<Buffer> {
        let staging = self.staging.get_or_init(|| Self::new(self.options));
        Ok(staging.carve(len, Purpose::Staging)?.0)
    }

    pub fn add_gpu_slots(&self, slots: &'static GpuSlots) {
        self.gpu_slots.get_or_init(|| slots);
    }

    pub fn gpu_slots(&self) -> Option<&'static GpuSlots> {
        self.gpu_slots.get().copied()
    }

    /// How many bytes are mapped in all, and how many of those for staging.
    pub fn mapped(&self) -> (usize, usize) {
        let of = |pool: &OnceLock<Arc<Self>>| pool.get().map_or(0, |pool| pool.mapped().0);
        let staging = of(&self.staging);
        (staging + of(&self.sibling) + self.state.lock().mapped, staging)
    }

    /// Unmaps the arenas that are empty, and from now on each that becomes so.
    pub fn close(&self) {
        for pool in self.sibling.get().into_iter().chain(self.staging.get()) {
            pool.close();
        }
        let mut state = self.state.lock();
        state.is_closed = true;
        for (id, len) in
            Vec::from_iter(state.arenas.iter().map(|(&id, it)| (id, it.block.memory().len())))
        {
            if state.by_size.contains(&(len, id, 0)) {
                state.remove_hole(id, 0..len);
                state.release(id, 0..len);
            }
        }
    }

    /// Allocates `len` zeros, which may stay shared with a forked child.
    pub fn alloc_zeroed(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        let (buffer, dirty) = self.carve(len, Purpose::Any)?;
        buffer.prepare_to_fill(0..len);
        // SAFETY: the buffer is new, so nothing else refers to it, and arenas are writable.
        unsafe { buffer.pointer(0..dirty).write_bytes(0, dirty) };
        Ok(buffer)
    }

    /// Returns a buffer, and how many of its first bytes have been used before.
    fn carve(self: &Arc<Self>, len: usize, purpose: Purpose) -> Result<(Buffer, usize)> {
        self.generation.check()?;
        Error::check_limit(len, isize::MAX as usize, "bytes in one allocation")?;
        let refused = |error| Error::os(format!("allocate {len} bytes"), error);
        let align = if purpose == Purpose::Receive { rustix::param::page_size() } else { ALIGN };
        let size = align_up(len.max(1), align);
        let mut state = self.state.lock();
        state.reclaim_from_children();
        let (id, hole) = loop {
            if let Some(fit) = state.best_fit(size, align) {
                break fit;
            }
            let arena = size.max((state.mapped / 2).clamp(MIN_ARENA, MAX_ARENA));
            state.add_arena(self.new_arena(arena.next_multiple_of(HUGE_PAGE)).map_err(refused)?);
        };
        let start = align_up(hole.start, align);
        let alias = match purpose {
            Purpose::Receive => state.arena(id).alias().map_err(refused)?,
            Purpose::Staging | Purpose::Any => None,
        };
        state.remove_hole(id, hole.clone());
        state.add_hole(id, hole.start..start);
        state.add_hole(id, start + size..hole.end);
        let arena = state.arena(id);
        let dirty = arena.untouched.saturating_sub(start).min(len);
        arena.untouched = arena.untouched.max(start + size);
        let received = alias.map(|alias| Received::new(alias, start..start + size));
        let (next_fork, is_staging) = (NextFork::now(), purpose == Purpose::Staging);
        let lease = Lease { pool: self.clone(), size, next_fork, received, is_staging };
        Ok((Buffer::pooled(arena.block.clone(), start..start + len, lease), dirty))
    }

    /// Keeps `range` out of use until the children of `forks` have gone.
    fn hold_for_children(self: &Arc<Self>, forks: Forks, id: BlockId, range: Range<usize>) {
        let mut state = self.state.lock();
        state.inherited.entry(forks).or_default().push((id, range));
        if !state.has_reaper {
            let pool = Arc::downgrade(self);
            let reaper = thread::Builder::new().name("railcast-reaper".into());
            // Without one, the next allocation takes the memory back.
            state.has_reaper = reaper.spawn(move || Self::reap(&pool)).is_ok();
        }
    }

    /// Takes memory back from children as they go, so that an idle process gives it up too.
    fn reap(pool: &Weak<Self>) {
        loop {
            thread::sleep(REAP_INTERVAL);
            let Some(pool) = pool.upgrade() else { return };
            let mut state = pool.state.lock();
            state.reclaim_from_children();
            if state.inherited.is_empty() {
                state.has_reaper = false;
                return;
            }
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
        #[cfg(linux)]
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
        #[cfg(linux)]
        map.advise(memmap2::Advice::HugePage).ok();
        Ok(Memory::mapped(map))
    }
}

/// `align` is a power of two, which spares a small message a division.
fn align_up(offset: usize, align: usize) -> usize {
    (offset + align - 1) & !(align - 1)
}

impl Lease {
    pub fn check_ours(&self) -> Result<()> {
        self.pool.generation.check()
    }

    /// Gives back the buffer at `start` of that arena.
    pub fn end(&self, id: BlockId, start: usize) {
        if self.check_ours().is_err() {
            return;
        }
        if let Some(received) = &self.received
            && let Err(error) = received.free()
        {
            tracing::warn!("{} bytes of the pool cannot be used again: {error}", self.size);
            return;
        }
        let range = start..start + self.size;
        match self.next_fork.and_later() {
            Some(forks) if self.pool.options.shareable && inheritance::any_child_alive(forks) => {
                self.pool.hold_for_children(forks, id, range);
            }
            _ => self.pool.state.lock().release(id, range),
        }
    }
}

impl Arena {
    /// None if the arena lies in no file.
    fn alias(&mut self) -> io::Result<Option<Arc<Alias>>> {
        let memory = self.block.memory();
        if self.alias.is_none() && memory.shareable_file().is_some() {
            self.alias = Some(Arc::new(Alias::new(memory.clone(), 0..memory.len())?));
        }
        Ok(self.alias.clone())
    }
}

impl State {
    /// The smallest hole that has room for `size` bytes at a multiple of `align`.
    fn best_fit(&self, size: usize, align: usize) -> Option<(BlockId, Range<usize>)> {
        let holes = self.by_size.range((size, BlockId(0), 0)..);
        let mut holes = holes.map(|&(len, id, start)| (id, start..start + len));
        holes.find(|(_, hole)| align_up(hole.start, align) + size <= hole.end)
    }

    fn release(&mut self, id: BlockId, mut hole: Range<usize>) {
        let arena = self.arena(id);
        let size = arena.block.memory().len();
        let before = arena.holes.range(..hole.start).next_back().map(|(&start, &end)| start..end);
        let after = arena.holes.get(&hole.end).map(|&end| hole.end..end);
        let before = before.filter(|before| before.end == hole.start);
        for neighbour in before.into_iter().chain(after) {
            hole = hole.start.min(neighbour.start)..hole.end.max(neighbour.end);
            self.remove_hole(id, neighbour);
        }
        if hole.len() == size && (self.is_closed || self.idle + size > MAX_IDLE) {
            self.mapped -= size;
            self.arenas.remove(&id);
        } else {
            self.add_hole(id, hole);
        }
    }

    fn reclaim_from_children(&mut self) {
        if self.inherited.is_empty() {
            return;
        }
        let gone = self.inherited.extract_if(.., |&forks, _| !inheritance::any_child_alive(forks));
        for (id, range) in Vec::from_iter(gone.flat_map(|(_, ranges)| ranges)) {
            self.release(id, range);
        }
    }

    fn arena(&mut self, id: BlockId) -> &mut Arena {
        self.arenas.get_mut(&id).expect("an arena outlives its holes and buffers")
    }

    fn add_arena(&mut self, memory: Memory) {
        let (len, block) = (memory.len(), Block::new(memory));
        let id = block.id();
        self.arenas.insert(id, Arena { block, holes: BTreeMap::new(), untouched: 0, alias: None });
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
    fn a_closed_pool_keeps_only_what_is_in_use() {
        let pool = Pool::new(PoolOptions::default());
        let [kept, freed] = [(); 2].map(|()| pool.alloc(MIN_ARENA).unwrap());
        drop(freed);
        pool.close();
        assert_eq!(pool.state.lock().mapped, MIN_ARENA);
        drop(kept);
        assert_eq!(pool.state.lock().mapped, 0);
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
