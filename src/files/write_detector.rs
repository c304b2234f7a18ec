//! How Linux can show that nobody has written a file through a mapping.

use std::{
    fs::File,
    os::fd::{AsRawFd, OwnedFd},
    sync::Arc,
    time::{Duration, SystemTime},
};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

const TMPFS: u32 = 0x0102_1994;
const RAMFS: u32 = 0x8584_58f6;
const HUGETLBFS: u32 = 0x9584_58f6;
const OVERLAYFS: u32 = 0x794c_7630;
/// The kernel has written back a file of this age by itself, so that asking for it costs nothing.
/// A younger one is read again sooner than it is written back, and a long `write` to it may still
/// be under way.
const SETTLED: Duration = Duration::from_secs(60);
/// Watches count against a limit for all the user's processes, which may be as low as 8192.
const MAX_WATCHES: usize = 1024;

pub(super) enum WriteDetector {
    /// No mapping can write the file without a page fault, which moves its modification time.
    Time,
    /// Whoever writes the file must still have it open, or have set off this watch by closing it.
    Watch(Watch),
}

impl WriteDetector {
    pub fn find(file: &File, modified: SystemTime, watches: &mut Watches) -> Option<Self> {
        match rustix::fs::fstatfs(file).ok()?.f_type as u32 {
            TMPFS | RAMFS | HUGETLBFS => watches.add(file).map(Self::Watch),
            // A mapping holds the file of the layer below, which none of these calls reaches.
            OVERLAYFS => None,
            _ => {
                let is_settled = modified.elapsed().is_ok_and(|age| age >= SETTLED);
                (has_no_writer(file) || (is_settled && write_back(file))).then_some(Self::Time)
            }
        }
    }

    /// Whether the file is unchanged, provided that its modification time still is after this call.
    pub fn saw_no_write(&self, file: &File) -> bool {
        match self {
            // Some file systems move the time only as they write a page back.
            Self::Time => has_no_writer(file) || write_back(file),
            // In this order, since a writer sets off the watch before it ceases to count.
            Self::Watch(watch) => has_no_writer(file) && watch.remove(),
        }
    }
}

/// Whether nobody has the file open or mapped for writing, which is when a read lease is granted.
/// Leases are only for the file's owner and root, and not on all file systems.
fn has_no_writer(file: &File) -> bool {
    const F_SETSIG: libc::c_int = 10;
    // SAFETY: the descriptor is open, and each of these commands takes a number.
    let set =
        |command, value: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), command, value) } == 0;
    // A lease holds up a writer, so it goes back at once. One that comes just then has us sent a
    // signal, and unlike SIGIO this one is ignored.
    set(F_SETSIG, libc::SIGURG)
        && set(libc::F_SETLEASE, libc::F_RDLCK)
        && set(libc::F_SETLEASE, libc::F_UNLCK)
}

/// Cleans the file's dirty pages, which makes them read-only in every mapping until the next fault.
fn write_back(file: &File) -> bool {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE
        | libc::SYNC_FILE_RANGE_WRITE
        | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    // SAFETY: the descriptor is open, and the call takes only numbers.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, flags) == 0 }
}

/// An inotify instance, made on first use. Its events are never read, and the kernel bounds them.
#[derive(Default)]
pub(super) struct Watches(Option<Arc<OwnedFd>>);

/// The kernel removes it when a writer closes the file, and so does the end of its instance.
pub(super) struct Watch {
    inotify: Arc<OwnedFd>,
    id: i32,
}

impl Watches {
    fn add(&mut self, file: &File) -> Option<Watch> {
        if self.0.is_none() {
            self.0 = inotify::init(CreateFlags::CLOEXEC).ok().map(Arc::new);
        }
        let inotify = self.0.clone().filter(|inotify| Arc::strong_count(inotify) <= MAX_WATCHES)?;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let id = inotify::add_watch(&inotify, path, WatchFlags::CLOSE_WRITE | WatchFlags::ONESHOT);
        Some(Watch { id: id.ok()?, inotify })
    }
}

impl Watch {
    /// Returns whether it was still there.
    fn remove(&self) -> bool {
        inotify::remove_watch(&self.inotify, self.id).is_ok()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.remove();
    }
}
