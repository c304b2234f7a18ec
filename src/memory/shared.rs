//! Anonymous files that several processes map, and huge pages for them.

use std::{
    io,
    ops::Range,
    os::fd::{BorrowedFd, OwnedFd},
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use memmap2::{MmapOptions, MmapRaw};
use rustix::{
    fs::{self, MemfdFlags, SealFlags},
    mm::{self, MapFlags, ProtFlags},
};

use super::HUGE_PAGE;

/// Linux 6.1 and later. The `libc` crate has it only for glibc.
const MADV_COLLAPSE: libc::c_int = 25;
/// The longest that a caller is kept waiting for huge pages: time for 800 MiB where they are
/// plentiful, and a limit where the kernel must compact memory for each.
const COLLAPSE_PATIENCE: Duration = Duration::from_millis(100);

/// An anonymous file whose size nobody can change under those who map it.
pub(crate) fn sealed_file(len: usize) -> io::Result<OwnedFd> {
    // The limit holds for memory files too, and passing it raises a signal that kills.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    if limit.is_some_and(|limit| len as u64 > limit) {
        let why = format!("{len} bytes of shared memory would pass the limit of `ulimit -f`");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
    }
    let file = fs::memfd_create("railcast", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, len as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// A writable mapping of a whole sealed file, aligned so that it can use huge pages.
pub(crate) struct SharedMap {
    /// The file lies over the aligned part of this, and is unmapped with it.
    reservation: MmapRaw,
    /// For each huge page, whether the kernel has been asked for it.
    collapsed: Box<[AtomicBool]>,
    len: usize,
}

impl SharedMap {
    /// The file may come from anyone: it is refused if touching it could ever raise `SIGBUS`.
    pub fn new(file: BorrowedFd<'_>) -> io::Result<Self> {
        let sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        if !sealed || fs::fstatfs(file)?.f_type != libc::TMPFS_MAGIC as fs::FsWord {
            return Err(io::Error::other("not a sealed memory file"));
        }
        let len = usize::try_from(fs::fstat(file)?.st_size).map_err(io::Error::other)?;
        // The kernel refuses an absurd size for private memory, whereas for a memory file it
        // would kill us when the pages are touched.
        let reservation = MmapOptions::new().len(len.saturating_add(HUGE_PAGE)).map_anon()?.into();
        let collapsed = (0..len / HUGE_PAGE).map(|_| AtomicBool::new(false)).collect();
        let map = Self { reservation, collapsed, len };
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: this replaces only pages of the reservation, to which nothing refers yet.
        unsafe { mm::mmap(map.as_ptr().cast(), len, access, flags, file, 0)? };
        Ok(map)
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.reservation.as_mut_ptr().map_addr(|start| start.next_multiple_of(HUGE_PAGE))
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Puts `range` on huge pages where the kernel can, keeping its contents. Most systems give
    /// memory files none unasked, yet they make the first touch about ten times cheaper, in every
    /// process that maps them.
    pub fn collapse(&self, range: Range<usize>) {
        let deadline = Instant::now() + COLLAPSE_PATIENCE;
        for page in range.start / HUGE_PAGE..range.end.div_ceil(HUGE_PAGE) {
            // Relaxed: the flag only saves asking twice.
            if self.collapsed.get(page).is_none_or(|asked| asked.swap(true, Ordering::Relaxed)) {
                continue;
            }
            let start = self.as_ptr().wrapping_add(page * HUGE_PAGE).cast();
            // SAFETY: the page is within the mapping, and neither call changes a byte of it. The
            // first is there because the kernel will not collapse a range with nothing in it.
            let failed = unsafe {
                libc::madvise(start, 1, libc::MADV_POPULATE_WRITE) != 0
                    || libc::madvise(start, HUGE_PAGE, MADV_COLLAPSE) != 0
            };
            if failed || Instant::now() > deadline {
                break;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_file_that_could_shrink_is_refused() {
        let unsealed = fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&unsealed, 4096).unwrap();
        assert!(SharedMap::new(unsealed.as_fd()).is_err());
        assert!(SharedMap::new(tempfile::tempfile().unwrap().as_fd()).is_err());
    }

    #[test]
    fn collapsing_keeps_contents_and_leaves_the_rest_unallocated() {
        let file = sealed_file(8 * HUGE_PAGE).unwrap();
        let map = SharedMap::new(file.as_fd()).unwrap();
        rustix::io::pwrite(&file, b"kept", HUGE_PAGE as u64).unwrap();
        map.collapse(HUGE_PAGE..2 * HUGE_PAGE);
        // SAFETY: the bytes are within the mapping, and nothing writes them.
        assert_eq!(unsafe { map.as_ptr().add(HUGE_PAGE).cast::<[u8; 4]>().read() }, *b"kept");
        assert!(fs::fstat(&file).unwrap().st_blocks as usize * 512 <= HUGE_PAGE);
    }
}
