//! A second mapping of pool pages, for an owner who cannot be kept from using them.
//!
//! The fabric and peers write through the pool's own mapping. So the owner can be given pages of
//! its own, at the same address, while the pool's stay in quarantine or with a forked child.

use std::{io, ops::Range, os::fd::BorrowedFd, sync::Arc};

use memmap2::{MmapOptions, MmapRaw};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::{HUGE_PAGE, Memory, cache, inheritance};

pub(crate) struct Alias {
    /// The file lies over this from `skipped` on, and is unmapped with it.
    reservation: MmapRaw,
    skipped: usize,
    original: Arc<Memory>,
    range: Range<usize>,
}

impl Alias {
    /// `range` of memory that lies in a file. It must be whole pages.
    pub fn new(original: Arc<Memory>, range: Range<usize>) -> io::Result<Self> {
        // The file's huge pages are mapped as such only where address and offset are in step.
        let slack = if range.len() >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let reservation = MmapRaw::from(MmapOptions::new().len(range.len() + slack).map_anon()?);
        let skipped = range.start.wrapping_sub(reservation.as_ptr().addr()) % slack.max(1);
        let alias = Self { reservation, skipped, original, range };
        alias.share(0..alias.range.len())?;
        Ok(alias)
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.reservation.as_mut_ptr().wrapping_add(self.skipped)
    }

    fn file(&self) -> BorrowedFd<'_> {
        self.original.shareable_file().expect("only files are aliased")
    }

    /// Has `pages`, which nobody may be using, show the file.
    pub fn share(&self, pages: Range<usize>) -> io::Result<()> {
        assert!(pages.end <= self.range.len());
        let (ours, len) = (self.as_ptr().wrapping_add(pages.start), pages.len());
        let offset = self.range.start + pages.start;
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: this replaces only pages of the reservation, to which nothing refers.
        unsafe { mm::mmap(ours.cast(), len, access, flags, self.file(), offset as u64)? };
        inheritance::copy_on_fork(ours, self.file(), offset..offset + len);
        Ok(())
    }

    /// Keeps later writes to `pages` out of the file. It copies nothing, and loses no write.
    pub fn copy_on_write(&self, pages: Range<usize>) -> io::Result<()> {
        let offset = (self.range.start + pages.start) as u64;
        // SAFETY: the file is sealed against shrinking, and the mapping is used only as raw memory.
        let private =
            unsafe { MmapOptions::new().offset(offset).len(pages.len()).map_copy(&self.file())? };
        self.replace(pages, private.into())
    }

    /// Replaces `pages` with a private copy, in one step. Writes to them meanwhile may be lost.
    pub fn detach(&self, pages: Range<usize>) -> io::Result<()> {
        assert!(pages.end <= self.range.len());
        let copy = MmapRaw::from(MmapOptions::new().len(pages.len()).map_anon()?);
        // SAFETY: both ranges are this long and mapped by us, and the copy is new.
        unsafe {
            self.as_ptr().add(pages.start).copy_to_nonoverlapping(copy.as_mut_ptr(), pages.len());
        }
        self.replace(pages, copy)
    }

    /// Moves `private`, which has the same bytes, over `pages`. A failure leaves them as they are,
    /// whereas mapping over them could leave a hole.
    #[cfg(linux)]
    fn replace(&self, pages: Range<usize>, private: MmapRaw) -> io::Result<()> {
        assert!(pages.end <= self.range.len() && pages.len() == private.len());
        let (ours, len) = (self.as_ptr().wrapping_add(pages.start), pages.len());
        let flags = mm::MremapFlags::MAYMOVE;
        // SAFETY: both ranges are `len` long and mapped by us. The new pages take the place of
        // pages with the same bytes, and are then unmapped with the rest of the reservation.
        unsafe { mm::mremap_fixed(private.as_mut_ptr().cast(), len, len, flags, ours.cast())? };
        std::mem::forget(private);
        inheritance::forget(ours, len);
        cache::invalidate(std::ptr::slice_from_raw_parts(ours, len));
        Ok(())
    }

    #[cfg(not(linux))]
    fn replace(&self, _pages: Range<usize>, _private: MmapRaw) -> io::Result<()> {
        unreachable!("only Linux has pools in files")
    }
}

impl Drop for Alias {
    fn drop(&mut self) {
        inheritance::forget(self.as_ptr(), self.range.len());
    }
}
