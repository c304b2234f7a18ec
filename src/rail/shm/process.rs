//! The process at the other end of a socket: its private memory, and its exit.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
    ptr,
};

use memmap2::MmapMut;
use rustix::{
    mm::{Advice, madvise},
    process::{Pid, PidfdFlags, pidfd_open},
};

/// A random word at a known address of one process. Process ids recur and `exec` replaces memory,
/// so a copy counts only if the same call also finds this word.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    pub address: u64,
    pub value: u64,
}

/// Keeps this process's [`Mark`].
pub(super) struct MarkPage {
    pub mark: Mark,
    _page: MmapMut,
}

impl MarkPage {
    pub fn new() -> io::Result<Self> {
        let value = getrandom::u64()?;
        let mut page = MmapMut::map_anon(size_of_val(&value))?;
        page.copy_from_slice(&value.to_ne_bytes());
        // So that a descendant cannot pass for us. Without it, one would still need our own id.
        // SAFETY: the page is ours, and this changes it only in a child, which never reads it.
        _ = unsafe { madvise(page.as_mut_ptr().cast(), page.len(), Advice::LinuxWipeOnFork) };
        Ok(Self { mark: Mark { address: page.as_ptr().addr() as u64, value }, _page: page })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Process {
    /// As this PID namespace sees it, if it sees the peer at all.
    pid: Option<Pid>,
    pub uid: u32,
}

impl Process {
    pub fn behind(socket: BorrowedFd<'_>) -> Self {
        // Not rustix's call, whose type cannot hold the 0 of a peer outside our namespace.
        let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let fd = socket.as_raw_fd();
        let value = (&raw mut peer).cast();
        // SAFETY: `value` has room for `len` bytes. A failure leaves ids that are nobody's.
        unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut len) };
        Self { pid: Pid::from_raw(peer.pid), uid: peer.uid }
    }

    /// A descriptor that becomes readable when the process exits, even if a forked child keeps
    /// its sockets open. It never does so too early: an id is reused only after that exit.
    pub fn watch_exit(self) -> Option<OwnedFd> {
        pidfd_open(self.pid?, PidfdFlags::empty()).ok()
    }

    /// Its private memory, if we are allowed to read that.
    pub fn memory(self, mark: Mark) -> Option<PrivateMemory> {
        let memory = PrivateMemory { pid: self.pid?, mark };
        // SAFETY: no byte is written.
        unsafe { memory.read(0, ptr::dangling_mut(), 0) }.is_ok().then_some(memory)
    }
}

/// A peer's memory, as the kernel reads it for us.
#[derive(Clone, Copy)]
pub(super) struct PrivateMemory {
    pid: Pid,
    mark: Mark,
}

impl PrivateMemory {
    /// Copies `len` bytes from `address` in the process, and returns how many it could. They are
    /// fewer if the process has unmapped some. An error means that it cannot be read at all.
    ///
    /// # Safety
    ///
    /// `to` must be valid for writes of `len` bytes.
    pub unsafe fn read(self, address: u64, to: *mut u8, len: usize) -> io::Result<usize> {
        let (pid, mark) = (self.pid.as_raw_pid(), self.mark);
        let mut found = 0u64;
        let part = |start: *mut u8, iov_len| libc::iovec { iov_base: start.cast(), iov_len };
        let remote = |address: u64, len| part(ptr::without_provenance_mut(address as usize), len);
        // The mark comes first, since the kernel stops at the first byte that it cannot read.
        let local = [part((&raw mut found).cast(), size_of::<u64>()), part(to, len)];
        let remote = [remote(mark.address, size_of::<u64>()), remote(address, len)];
        // SAFETY: both local parts are writable, and the kernel checks the remote ones.
        let copied =
            unsafe { libc::process_vm_readv(pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
        let copied = usize::try_from(copied).map_err(|_| io::Error::last_os_error())?;
        match copied.checked_sub(size_of::<u64>()) {
            Some(bytes) if found == mark.value => Ok(bytes),
            _ => Err(io::Error::other("it is not the process that we linked with")),
        }
    }
}
