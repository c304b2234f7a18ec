//! Tells when a forked child and all its descendants have exited or called `exec`.
//!
//! The child inherits a mapping that the parent drops, and the kernel says whether any copy of that
//! is left. So it does not matter which descriptors the child closes.

use std::{
    ffi::{c_int, c_void},
    io, mem,
    os::fd::OwnedFd,
    ptr,
};

use memmap2::MmapRaw;

pub(super) enum Witness {
    /// An empty file, which cannot be sealed against writes while it has a writable mapping.
    File(OwnedFd),
    /// A System V segment, which ends with its last mapping. It needs no descriptor, but a host has
    /// only a few thousand.
    Segment(c_int),
}

/// What the child inherits.
#[expect(dead_code, reason = "it is only kept or dropped")]
pub(super) enum Mapping {
    File(MmapRaw),
    Segment(Attachment),
}

pub(super) struct Attachment(*mut c_void);

impl Witness {
    pub fn new() -> io::Result<(Self, Mapping)> {
        Self::file().or_else(|_| Self::segment())
    }

    fn file() -> io::Result<(Self, Mapping)> {
        let file = sealable_file()?;
        let map = memmap2::MmapOptions::new().len(1).map_raw(&file)?;
        Ok((Self::File(file), Mapping::File(map)))
    }

    fn segment() -> io::Result<(Self, Mapping)> {
        // SAFETY: the call takes only numbers.
        let id = unsafe { libc::shmget(libc::IPC_PRIVATE, 1, 0o600) };
        if id == -1 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the kernel chooses addresses that are not in use.
        let start = unsafe { libc::shmat(id, ptr::null(), libc::SHM_RDONLY) };
        let attached = match start.addr() {
            usize::MAX => Err(io::Error::last_os_error()),
            _ => Ok(Attachment(start)),
        };
        // SAFETY: this command reads no buffer. It takes effect once nothing is attached.
        unsafe { libc::shmctl(id, libc::IPC_RMID, ptr::null_mut()) };
        Ok((Self::Segment(id), Mapping::Segment(attached?)))
    }

    pub fn is_mapped(&self) -> bool {
        match self {
            Self::File(file) => seal(file).is_err(),
            Self::Segment(id) => {
                // SAFETY: zeros are a valid status, and the call writes no more than one.
                let answer = unsafe { libc::shmctl(*id, libc::IPC_STAT, &mut mem::zeroed()) };
                let error = io::Error::last_os_error().raw_os_error();
                answer == 0 || !matches!(error, Some(libc::EINVAL | libc::EIDRM))
            }
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // SAFETY: the address came from `shmat`, and nothing refers to its bytes.
        unsafe { libc::shmdt(self.0) };
    }
}

#[cfg(linux)]
fn sealable_file() -> io::Result<OwnedFd> {
    use rustix::fs::{MemfdFlags, memfd_create};

    Ok(memfd_create("railcast-fork", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?)
}

#[cfg(linux)]
fn seal(file: &OwnedFd) -> io::Result<()> {
    Ok(rustix::fs::fcntl_add_seals(file, rustix::fs::SealFlags::WRITE)?)
}

#[cfg(not(linux))]
fn sealable_file() -> io::Result<OwnedFd> {
    unreachable!("only Linux has pools in files")
}

#[cfg(not(linux))]
fn seal(_file: &OwnedFd) -> io::Result<()> {
    unreachable!("only Linux has pools in files")
}
