//! Keeps a forked child's writes out of its parent's pool.
//!
//! Rust refuses such writes, but another language's arrays make them unasked. So the child maps
//! the same files again, copy-on-write.

use std::{
    cell::RefCell,
    ops::Range,
    os::fd::{AsRawFd, BorrowedFd, RawFd},
    sync::{LazyLock, Mutex, MutexGuard, Once, PoisonError},
};

use libc::{MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, PROT_WRITE};
use rangemap::RangeMap;

/// By address, the file that is mapped there, and the address that its offset 0 would have.
type Mappings = RangeMap<usize, (RawFd, usize)>;

/// The standard library's lock, which a child can release without taking any other.
static MAPPINGS: LazyLock<Mutex<Mappings>> = LazyLock::new(Mutex::default);

thread_local! {
    static HELD_FOR_FORK: RefCell<Option<MutexGuard<'static, Mappings>>> = const { RefCell::new(None) };
}

fn mappings() -> MutexGuard<'static, Mappings> {
    MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `range` of `file` is mapped at `start`. Both must stay until the mapping is forgotten.
pub(super) fn copy_on_fork(start: *mut u8, file: BorrowedFd<'_>, range: Range<usize>) {
    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| {
        // SAFETY: the handlers do not unwind, and the child's waits for nothing.
        unsafe { libc::pthread_atfork(Some(hold), Some(release), Some(remap)) };
    });
    let start = start.addr();
    mappings()
        .insert(start..start + range.len(), (file.as_raw_fd(), start.wrapping_sub(range.start)));
}

pub(super) fn forget(start: *mut u8, len: usize) {
    mappings().remove(start.addr()..start.addr() + len);
}

extern "C" fn hold() {
    _ = HELD_FOR_FORK.try_with(|held| held.replace(Some(mappings())));
}

extern "C" fn release() {
    _ = HELD_FOR_FORK.try_with(RefCell::take);
}

extern "C" fn remap() {
    let Ok(Some(mut mappings)) = HELD_FOR_FORK.try_with(RefCell::take) else { return };
    let (access, flags) = (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE);
    for (range, &(file, base)) in mappings.iter() {
        let offset = range.start.wrapping_sub(base) as libc::off_t;
        // SAFETY: this replaces a mapping of ours with one of the same bytes.
        unsafe { libc::mmap(range.start as *mut _, range.len(), access, flags, file, offset) };
    }
    // They are private now, and a grandchild must inherit them as they are.
    std::mem::forget(std::mem::take(&mut *mappings));
}
