//! The tcp provider's own sockets.
//!
//! When a network goes down, the kernel retries a connection for a quarter of an hour, at ever
//! longer intervals. Until then its operations neither fail nor let go of their memory, and it
//! sleeps through the network's return. libfabric 1.17 crashes if it closes one in the middle of a
//! read, so we find its socket and shut that down, which is like any other disconnection.

use std::collections::HashSet;
use std::ffi::c_int;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::{fs, mem};

/// The kernel's number for a connection that has yet to be answered.
const SYN_SENT: u8 = 2;

/// Shuts down this process's connections that were accepted at `ours` or made to one of `peers`,
/// and whose packets go unacknowledged. A frozen peer's are left alone, as its kernel answers.
pub(crate) fn break_dead(ours: &[u8], peers: &HashSet<&[u8]>) {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    // Only sockets are copied, since closing a copy of a file would drop its locks.
    for socket in numbers.filter(|&fd| is_dead(fd)).filter_map(copy) {
        let (fd, len) = (socket.as_raw_fd(), ours.len());
        let is_ours = local_address(fd, len) == ours || peers.contains(&*peer_address(fd, len));
        if is_ours && is_dead(fd) {
            tracing::debug!("shutting down a connection whose packets go unacknowledged");
            // SAFETY: the call touches no memory.
            unsafe { libc::shutdown(fd, libc::SHUT_RDWR) };
        }
    }
}

/// Another thread may close a number and reuse it at any time, but not our copy.
fn copy(fd: RawFd) -> Option<OwnedFd> {
    // SAFETY: the call touches no memory, and a descriptor that it returns is ours alone.
    unsafe {
        let copy = libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0);
        (copy >= 0).then(|| OwnedFd::from_raw_fd(copy))
    }
}

/// Two timeouts in a row take 0.6 s or more. While connecting, one takes a second.
fn is_dead(fd: RawFd) -> bool {
    let mut start_of_tcp_info = [0; 4];
    option(fd, libc::IPPROTO_TCP, libc::TCP_INFO, &mut start_of_tcp_info);
    let [state, _, retransmits, probes] = start_of_tcp_info;
    retransmits.max(probes) >= if state == SYN_SENT { 1 } else { 2 }
}

fn local_address(fd: RawFd, len: usize) -> Vec<u8> {
    let mut address = vec![0; len];
    // SAFETY: the buffer has the length given.
    unsafe { libc::getsockname(fd, address.as_mut_ptr().cast(), &mut (len as _)) };
    address
}

/// Unlike `getpeername`, this works on a socket that is still connecting.
fn peer_address(fd: RawFd, len: usize) -> Vec<u8> {
    let mut address = vec![0; len];
    option(fd, libc::SOL_SOCKET, libc::SO_PEERNAME, &mut address);
    address
}

/// Leaves `value` as it is if the descriptor has no such option.
fn option(fd: RawFd, level: c_int, name: c_int, value: &mut [u8]) {
    let mut len = mem::size_of_val(value) as _;
    // SAFETY: the buffer has the length given.
    unsafe { libc::getsockopt(fd, level, name, value.as_mut_ptr().cast(), &mut len) };
}
