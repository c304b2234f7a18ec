//! The registration cache: blocks for callers' memory that outlast any one operation.
//!
//! Rails keep a block registered until it is dropped. A binding makes a new block of an array at
//! each call, so this has a lasting one for rails to register in its place.
//!
//! Entries are found by address. That is safe because each [`CacheEntry`] is dropped before its
//! memory is freed or moved, and its block is replaced whenever we remap its pages or fork.

use std::{
    collections::BTreeMap,
    ops::Range,
    ptr,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use super::{Block, Memory, inheritance};

/// The most blocks that are cached unasked: a quarter of the regions that an EFA device has. Past
/// this we add none, since evicting the oldest would make every use of a larger model a miss.
const MAX_AUTOMATIC: usize = 1 << 16;

/// The standard library's lock, since a fork holds it. Its holder takes no other.
static CACHE: Mutex<Cache> = Mutex::new(Cache { automatic: Table::new(), explicit: Table::new() });
/// How many explicit entries there are, so that a process with none takes no lock to find that out.
static EXPLICIT: AtomicUsize = AtomicUsize::new(0);

/// Why some memory has an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Caching {
    /// It may be sent again. Its block can be evicted, and is only read.
    Automatic,
    /// The caller has registered it. If it is writable, NICs may fill it in place.
    Explicit { is_writable: bool },
}

/// Where rails register some bytes.
#[derive(Clone)]
pub(crate) struct Place {
    pub block: Arc<Block>,
    pub offset: usize,
}

/// Keeps an entry in the cache.
#[derive(Debug)]
pub(crate) struct CacheEntry {
    key: Key,
    caching: Caching,
}

pub(super) struct Cache {
    automatic: Table,
    explicit: Table,
}

/// Entries may overlap, as those of tied weights do.
struct Table {
    entries: BTreeMap<Key, Entry>,
    /// Each is made when its entry is first used.
    blocks: BTreeMap<Key, Arc<Block>>,
}

/// Sorting by size first bounds how far before an address an entry that covers it can start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// The entry is shorter than two to this power.
    size_class: u32,
    start: usize,
    id: u64,
}

#[derive(Clone, Copy)]
struct Entry {
    len: usize,
    is_writable: bool,
}

pub(super) fn lock() -> MutexGuard<'static, Cache> {
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl CacheEntry {
    /// # Safety
    /// The result must be dropped before any of the bytes are freed, moved or mapped anew.
    pub unsafe fn new(bytes: *const [u8], caching: Caching) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        inheritance::handle_forks();
        let key = Key {
            size_class: usize::BITS - bytes.len().leading_zeros(),
            start: bytes.expose_provenance(),
            id: NEXT_ID.fetch_add(1, Relaxed),
        };
        let is_writable = caching == Caching::Explicit { is_writable: true };
        let mut cache = lock();
        if caching != Caching::Automatic {
            EXPLICIT.fetch_add(1, Relaxed);
            // The same pages would count twice against the limit on locked memory.
            cache.automatic.drop_blocks(&addresses(bytes));
        }
        cache.table(caching).entries.insert(key, Entry { len: bytes.len(), is_writable });
        Self { key, caching }
    }

    /// The start of this entry's own block, whatever others cover the same bytes.
    pub fn place(&self) -> Option<Place> {
        let mut cache = lock();
        let table = cache.table(self.caching);
        let entry = *table.entries.get(&self.key)?;
        Some(table.place(self.key, entry, self.key.start))
    }
}

impl Drop for CacheEntry {
    fn drop(&mut self) {
        lock().table(self.caching).remove(&self.key);
        if self.caching != Caching::Automatic {
            EXPLICIT.fetch_sub(1, Relaxed);
        }
    }
}

/// The lasting place of `bytes`, if an entry covers them.
pub(crate) fn find(bytes: *const [u8]) -> Option<Place> {
    let range = addresses(bytes);
    let mut cache = lock();
    let explicit = cache.explicit.covering(&range).next();
    if let Some((key, entry)) = explicit {
        return Some(cache.explicit.place(key, entry, range.start));
    }
    let table = &mut cache.automatic;
    let (key, entry) = table.covering(&range).next()?;
    if table.blocks.len() >= MAX_AUTOMATIC && !table.blocks.contains_key(&key) {
        return None;
    }
    Some(table.place(key, entry, range.start))
}

/// The place of `bytes`, if the caller has registered them for NICs to fill.
pub(crate) fn find_writable(bytes: *const [u8]) -> Option<Place> {
    if EXPLICIT.load(Relaxed) == 0 {
        return None;
    }
    let range = addresses(bytes);
    let table = &mut lock().explicit;
    let (key, entry) = table.covering(&range).find(|(_, entry)| entry.is_writable)?;
    Some(table.place(key, entry, range.start))
}

/// Makes room for other registrations, by dropping every block that nobody has asked to keep.
pub(crate) fn evict() {
    let evicted = std::mem::take(&mut lock().automatic.blocks);
    drop(evicted);
}

/// A NIC has refused a window over `bytes`. The part that a call sends may still fit, so from now
/// on their allocation is registered per call.
pub(crate) fn exclude(bytes: *const [u8]) {
    let table = &mut lock().automatic;
    for (key, _) in Vec::from_iter(table.overlapping(&addresses(bytes))) {
        table.remove(&key);
    }
}

/// `bytes` have been mapped to other pages, so a NIC that has pinned them no longer sees them.
pub(super) fn invalidate(bytes: *const [u8]) {
    let mut cache = lock();
    cache.automatic.drop_blocks(&addresses(bytes));
    cache.explicit.drop_blocks(&addresses(bytes));
}

fn addresses(bytes: *const [u8]) -> Range<usize> {
    bytes.addr()..bytes.addr() + bytes.len()
}

impl Cache {
    fn table(&mut self, caching: Caching) -> &mut Table {
        match caching {
            Caching::Automatic => &mut self.automatic,
            Caching::Explicit { .. } => &mut self.explicit,
        }
    }

    /// Takes out every block, for a fork. Before Linux 5.12, the parent's next write to a pinned
    /// page would go to a copy, and leave the NIC with the child's page.
    pub fn take_blocks(&mut self) -> impl Sized + use<> {
        [&mut self.automatic, &mut self.explicit].map(|table| std::mem::take(&mut table.blocks))
    }
}

impl Table {
    const fn new() -> Self {
        Self { entries: BTreeMap::new(), blocks: BTreeMap::new() }
    }

    fn remove(&mut self, key: &Key) {
        self.entries.remove(key);
        self.blocks.remove(key);
    }

    fn drop_blocks(&mut self, range: &Range<usize>) {
        for (key, _) in Vec::from_iter(self.overlapping(range)) {
            self.blocks.remove(&key);
        }
    }

    fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = (Key, Entry)> {
        let class_from = |size_class| {
            let (key, _) = self.entries.range(Key { size_class, start: 0, id: 0 }..).next()?;
            Some(key.size_class)
        };
        let classes = std::iter::successors(class_from(0), move |class| class_from(class + 1));
        let candidates = classes.flat_map(|size_class| {
            let earliest = range.start.saturating_sub(1 << size_class);
            let key = |start| Key { size_class, start, id: 0 };
            self.entries.range(key(earliest)..key(range.end))
        });
        candidates
            .filter(|(key, entry)| range.start < key.start + entry.len)
            .map(|(key, entry)| (*key, *entry))
    }

    fn covering(&self, range: &Range<usize>) -> impl Iterator<Item = (Key, Entry)> {
        self.overlapping(range)
            .filter(|(key, entry)| key.start <= range.start && range.end <= key.start + entry.len)
    }

    fn place(&mut self, key: Key, entry: Entry, address: usize) -> Place {
        let block = self.blocks.entry(key).or_insert_with(|| {
            let start = ptr::with_exposed_provenance_mut(key.start);
            let bytes = ptr::slice_from_raw_parts_mut(start, entry.len);
            Block::new(Memory::unowned(bytes, entry.is_writable))
        });
        Place { block: block.clone(), offset: address - key.start }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A table of its own, since other tests' forks and refusals empty the process's cache.
    fn table(ranges: &[Range<usize>]) -> Table {
        let mut table = Table::new();
        for (id, range) in (0..).zip(ranges) {
            let size_class = usize::BITS - range.len().leading_zeros();
            let entry = Entry { len: range.len(), is_writable: false };
            table.entries.insert(Key { size_class, start: range.start, id }, entry);
        }
        table
    }

    #[test]
    fn a_search_finds_what_a_scan_of_all_entries_does() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut random_range = || {
            let (start, longest) = (rng.usize(1..5000), 1 << rng.u32(..12));
            start..start + rng.usize(1..=longest)
        };
        let ranges = Vec::from_iter((0..200).map(|_| random_range()));
        let table = table(&ranges);
        for wanted in (0..1000).map(|_| random_range()) {
            let overlapping =
                ranges.iter().filter(|it| it.start < wanted.end && wanted.start < it.end);
            let covering =
                ranges.iter().filter(|it| it.start <= wanted.start && wanted.end <= it.end);
            assert_eq!(table.overlapping(&wanted).count(), overlapping.count());
            assert_eq!(table.covering(&wanted).count(), covering.count());
        }
    }

    #[test]
    fn an_entry_keeps_its_block_until_its_pages_are_remapped() {
        let mut table = table(&[1000..2000, 2000..3000]);
        let place = |table: &mut Table, range: Range<usize>| {
            let (key, entry) = table.covering(&range).next().unwrap();
            let place = table.place(key, entry, range.start);
            (place.block.id(), place.offset)
        };
        let (first, _) = place(&mut table, 1000..2000);
        let (second, _) = place(&mut table, 2000..2001);
        assert_eq!(place(&mut table, 1500..1600), (first, 500));
        table.drop_blocks(&(1999..2000));
        assert_ne!(place(&mut table, 1000..2000).0, first);
        assert_eq!(place(&mut table, 2000..3000).0, second);
    }
}
