//! A second mapping of pool pages, for an owner who cannot be kept from using them.
//!
//! The fabric and peers write through the pool's own mapping. So the owner can be given pages of
//! its own, at the same address, while the pool's stay in quarantine.

use std::{io, ops::Range, os::fd::BorrowedFd};

use memmap2::{MmapOptions, MmapRaw};

pub(crate) struct Alias {
    map: MmapRaw,
}

impl Alias {
    /// `range` of a sealed file, which must be whole pages.
    pub fn new(file: BorrowedFd<'_>, range: Range<usize>) -> io::Result<Self> {
        let map = MmapOptions::new().offset(range.start as u64).len(range.len()).map_raw(&file)?;
        super::inheritance::copy_on_fork(map.as_mut_ptr(), file, range);
        Ok(Self { map })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    /// Replaces `pages` with a private copy, in one step. Writes to them meanwhile may be lost.
    #[cfg(target_os = "linux")]
    pub fn detach(&self, pages: Range<usize>) -> io::Result<()> {
        use rustix::mm::{MremapFlags, mremap_fixed};

        assert!(pages.end <= self.map.len());
        let (ours, len) = (self.as_ptr().wrapping_add(pages.start), pages.len());
        let mut copy = MmapOptions::new().len(len).map_anon()?;
        super::inheritance::forget(ours, len);
        // SAFETY: both ranges are `len` long and mapped by us. The copy's pages take the place of
        // pages with the same bytes, and are then unmapped with the rest of `map`.
        unsafe {
            ours.copy_to_nonoverlapping(copy.as_mut_ptr(), len);
            mremap_fixed(copy.as_mut_ptr().cast(), len, len, MremapFlags::MAYMOVE, ours.cast())?;
        }
        std::mem::forget(copy);
        Ok(())
    }

    #[cfg(not(target_os = "linux"))]
    pub fn detach(&self, _pages: Range<usize>) -> io::Result<()> {
        unreachable!("only Linux has pools in files")
    }
}

impl Drop for Alias {
    fn drop(&mut self) {
        super::inheritance::forget(self.as_ptr(), self.map.len());
    }
}
