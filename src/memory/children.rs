//! Which forked children still have this process's memory mapped.
//!
//! Each child inherits a writable mapping of an empty file, its witness. The kernel refuses to seal
//! a file against writes while any such mapping exists. So the seal succeeds exactly when the child
//! and all its descendants have exited or called `exec`, whatever descriptors they have closed.

use std::{
    collections::BTreeMap,
    io,
    os::fd::OwnedFd,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

use memmap2::MmapRaw;

/// Forks are numbered from 0, and run one at a time.
static BEGUN: AtomicU64 = AtomicU64::new(0);
static ENDED: AtomicU64 = AtomicU64::new(0);

/// The number of the first fork whose child may see something.
#[derive(Clone, Copy)]
pub(super) struct NextFork(u64);

/// Consecutive forks, by number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Forks {
    start: u64,
    end: u64,
}

impl NextFork {
    /// A fork that is under way counts, as it may have yet to copy the process.
    pub fn now() -> Self {
        Self(ENDED.load(SeqCst))
    }

    /// The forks from this one until now, if there are any. It takes no lock.
    pub fn and_later(self) -> Option<Forks> {
        let end = BEGUN.load(SeqCst);
        (self.0 < end).then_some(Forks { start: self.0, end })
    }
}

#[derive(Default)]
pub(super) struct Children {
    /// By fork. A child that could not be given a witness counts as alive for ever.
    witnesses: BTreeMap<u64, Option<OwnedFd>>,
}

/// A fork under way. The parent drops this, and the child keeps it for ever.
pub(super) struct Fork {
    _witness: Option<MmapRaw>,
}

impl Children {
    pub fn begin_fork(&mut self) -> Fork {
        self.witnesses.retain(|_, witness| is_mapped(witness.as_ref()));
        let (file, map) = new_witness().ok().unzip();
        self.witnesses.insert(BEGUN.fetch_add(1, SeqCst), file);
        Fork { _witness: map }
    }

    pub fn any_alive(&mut self, forks: Forks) -> bool {
        while let Some((&fork, witness)) = self.witnesses.range(forks.start..forks.end).next() {
            if is_mapped(witness.as_ref()) {
                return true;
            }
            self.witnesses.remove(&fork);
        }
        false
    }
}

impl Fork {
    pub fn end_in_child(self) {
        std::mem::forget(self);
        ENDED.fetch_add(1, SeqCst);
    }
}

impl Drop for Fork {
    fn drop(&mut self) {
        ENDED.fetch_add(1, SeqCst);
    }
}

#[cfg(target_os = "linux")]
fn new_witness() -> io::Result<(OwnedFd, MmapRaw)> {
    use rustix::fs::{MemfdFlags, memfd_create};

    let file = memfd_create("railcast-fork", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    let map = memmap2::MmapOptions::new().len(1).map_raw(&file)?;
    Ok((file, map))
}

#[cfg(target_os = "linux")]
fn is_mapped(witness: Option<&OwnedFd>) -> bool {
    use rustix::fs::{SealFlags, fcntl_add_seals};

    witness.is_none_or(|file| fcntl_add_seals(file, SealFlags::WRITE).is_err())
}

#[cfg(not(target_os = "linux"))]
fn new_witness() -> io::Result<(OwnedFd, MmapRaw)> {
    unreachable!("only Linux has pools in files")
}

#[cfg(not(target_os = "linux"))]
fn is_mapped(_witness: Option<&OwnedFd>) -> bool {
    unreachable!("only Linux has pools in files")
}
