//! What happens at a fork to memory that lies in files, which the kernel would leave shared.
//!
//! The child maps the same files again, copy-on-write, so its writes stay its own. The parent keeps
//! its own writes out of the [`Received`] buffers that the child can read, and reuses no buffer
//! while a child that inherited it is [alive](Children).
//!
//! Both forget the blocks of the registration [cache], whose pages a fork can replace.
//!
//! The handlers take no lock of a node or a pool.

use std::{
    cell::RefCell,
    cmp::Reverse,
    collections::BTreeMap,
    ops::Range,
    os::fd::{AsRawFd, BorrowedFd, RawFd},
    sync::{Arc, LazyLock, Mutex, MutexGuard, Once, PoisonError},
};

use libc::{MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, PROT_WRITE};
use rangemap::RangeMap;

use super::{
    cache::{self, Cache},
    children::{Children, Fork, Forks},
    received::Received,
};

#[derive(Default)]
struct Registry {
    /// By address, the file that is mapped there, and the address that its offset 0 would have.
    mappings: RangeMap<usize, (RawFd, usize)>,
    /// By address, the buffers whose owners have been given a pointer to write through.
    opened: BTreeMap<usize, Arc<Received>>,
    children: Children,
}

/// What a fork holds from before the process is copied until after. The parent drops the fields in
/// this order, since freeing a buffer takes the registry's lock.
struct Forking {
    cache: MutexGuard<'static, Cache>,
    registry: MutexGuard<'static, Registry>,
    fork: Fork,
    /// The bytes of the buffers that could not be made private.
    copies: Vec<(Arc<Received>, Vec<u8>)>,
    turn: MutexGuard<'static, ()>,
}

// The standard library's locks, which a child can release without taking any other. Whoever holds
// the registry waits for nothing but the cache.
static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);
static TURN_TO_FORK: Mutex<()> = Mutex::new(());

thread_local! {
    static FORKING: RefCell<Option<Forking>> = const { RefCell::new(None) };
}

fn registry() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Installs the handlers, unless that has been done.
pub(super) fn handle_forks() {
    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| {
        // SAFETY: the handlers do not unwind, and the child's waits for nothing.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
}

/// `range` of `file` is mapped at `start`. Both must stay until the mapping is forgotten.
pub(super) fn copy_on_fork(start: *mut u8, file: BorrowedFd<'_>, range: Range<usize>) {
    handle_forks();
    let start = start.addr();
    let mapping = (file.as_raw_fd(), start.wrapping_sub(range.start));
    registry().mappings.insert(start..start + range.len(), mapping);
}

pub(super) fn forget(start: *mut u8, len: usize) {
    registry().mappings.remove(start.addr()..start.addr() + len);
}

/// Has every fork see to `buffer`, until it is [unwatched](unwatch).
pub(super) fn watch(buffer: Arc<Received>) {
    registry().opened.insert(buffer.as_ptr().addr(), buffer);
}

pub(super) fn unwatch(buffer: &Received) {
    registry().opened.remove(&buffer.as_ptr().addr());
}

/// The watched buffer that `address` lies in.
pub(super) fn watched_at(address: usize) -> Option<Arc<Received>> {
    let registry = registry();
    let (start, buffer) = registry.opened.range(..=address).next_back()?;
    (address < start + buffer.len()).then(|| buffer.clone())
}

pub(super) fn any_child_alive(forks: Forks) -> bool {
    registry().children.any_alive(forks)
}

extern "C" fn before_fork() {
    let turn = TURN_TO_FORK.lock().unwrap_or_else(PoisonError::into_inner);
    let fork = registry().children.begin_fork();
    // The slow part runs without the registry, which a node's thread may need.
    let mut opened = Vec::from_iter(registry().opened.values().cloned());
    // The largest go first, so that any which must be copied are small.
    opened.sort_by_key(|buffer| Reverse(buffer.len()));
    let mut copies = Vec::new();
    for buffer in opened {
        if let Some(bytes) = buffer.prepare_to_fork() {
            copies.push((buffer, bytes));
        }
    }
    let forking = Forking { registry: registry(), cache: cache::lock(), fork, copies, turn };
    _ = FORKING.try_with(|held| held.replace(Some(forking)));
}

extern "C" fn in_parent() {
    if let Ok(Some(mut forking)) = FORKING.try_with(RefCell::take) {
        drop(forking.cache.take_blocks());
    }
}

extern "C" fn in_child() {
    let Ok(Some(forking)) = FORKING.try_with(RefCell::take) else { return };
    let Forking { mut cache, mut registry, fork, copies, turn: _turn } = forking;
    // Dropping a block would tell the parent's rails, whose threads are not here.
    std::mem::forget(cache.take_blocks());
    // These are the parent's. The mappings become private, and a grandchild inherits them as such.
    let Registry { mappings, opened, children } = std::mem::take(&mut *registry);
    let (access, flags) = (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE);
    for (range, &(file, base)) in mappings.iter() {
        let offset = range.start.wrapping_sub(base) as libc::off_t;
        // SAFETY: this replaces a mapping of ours with one of the same bytes.
        unsafe { libc::mmap(range.start as *mut _, range.len(), access, flags, file, offset) };
    }
    for (buffer, bytes) in copies {
        // SAFETY: the bytes came from these pages, which are private now, and no other thread runs.
        unsafe { buffer.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        std::mem::forget(buffer);
    }
    // Dropping the last reference to a buffer would take the lock that we hold.
    std::mem::forget(opened);
    drop(children);
    fork.end_in_child();
}
