//! The tcp provider's own sockets, which it does not show. They are found by their addresses.
//!
//! Shutting one down is like any other disconnection, and so is safe at any moment. Closing its
//! endpoint is not: libfabric 1.17 crashes on that in the middle of a read.

use std::collections::HashSet;
use std::ffi::c_int;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;
use std::{fs, mem};

use crate::address::Address;

/// The kernel's number for a connection that has yet to be answered.
const SYN_SENT: u8 = 2;

/// Shuts down this process's connections that were accepted at `ours` or made to one of `peers`,
/// and whose packets go unacknowledged. A frozen peer's are left alone, as its kernel answers.
///
/// When a network goes down, the kernel retries a connection for a quarter of an hour, at ever
/// longer intervals. Until then its operations neither fail nor let go of their memory, and it
/// sleeps through the network's return.
pub(crate) fn break_dead(ours: &[u8], peers: &HashSet<&[u8]>) {
    let is_ours = |fd| is_bound_to(fd, ours) || peers.contains(&*peer_address(fd, ours.len()));
    for fd in descriptors() {
        if shut_down_if(fd, |fd| is_dead(fd) && is_ours(fd)) {
            tracing::debug!("shut down a connection whose packets go unacknowledged");
        }
    }
}

/// Shuts down the connection between two addresses.
pub(crate) fn break_between(local: &[u8], remote: &[u8]) {
    for fd in descriptors() {
        shut_down_if(fd, |fd| is_bound_to(fd, local) && *peer_address(fd, remote.len()) == *remote);
    }
}

/// The numbers of this process's descriptors.
pub(crate) fn descriptors() -> Vec<RawFd> {
    match fs::read_dir("/proc/self/fd") {
        Ok(entries) => {
            entries.flatten().filter_map(|it| it.file_name().to_str()?.parse().ok()).collect()
        }
        // Listing them takes one more. If there is none, every number below the limit is in use.
        Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
            // SAFETY: the call touches no memory.
            (0..unsafe { libc::getdtablesize() }).collect()
        }
        Err(_) => Vec::new(),
    }
}

/// Says whether it did. Another thread may close a number and reuse it at any time, so the socket
/// is checked again through a copy, if there is a descriptor for one.
pub(crate) fn shut_down_if(fd: RawFd, is_meant: impl Fn(RawFd) -> bool) -> bool {
    // Only sockets are copied, since closing a copy of a file would drop its locks.
    if !is_meant(fd) {
        return false;
    }
    let copy = copy(fd);
    let fd = copy.as_ref().map_or(fd, AsRawFd::as_raw_fd);
    // SAFETY: the call touches no memory.
    is_meant(fd) && unsafe { libc::shutdown(fd, libc::SHUT_RDWR) } == 0
}

pub(crate) fn copy(fd: RawFd) -> Option<OwnedFd> {
    // SAFETY: the call touches no memory, and a descriptor that it returns is ours alone.
    unsafe {
        let copy = libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0);
        (copy >= 0).then(|| OwnedFd::from_raw_fd(copy))
    }
}

/// Two timeouts in a row take 0.6 s or more. While connecting, one takes a second.
fn is_dead(fd: RawFd) -> bool {
    let [state, _, retransmits, probes] = start_of_tcp_info(fd);
    retransmits.max(probes) >= if state == SYN_SENT { 1 } else { 2 }
}

/// How long since data was last sent on a connection, or else since it was made.
pub(crate) fn time_since_sending(fd: RawFd) -> Duration {
    const END_OF_LAST_DATA_SENT: usize = 48;
    let [.., a, b, c, d] = start_of_tcp_info::<END_OF_LAST_DATA_SENT>(fd);
    Duration::from_millis(u32::from_ne_bytes([a, b, c, d]).into())
}

pub(crate) fn is_listening(fd: RawFd) -> bool {
    let mut flag = [0; size_of::<c_int>()];
    option(fd, libc::SOL_SOCKET, libc::SO_ACCEPTCONN, &mut flag);
    c_int::from_ne_bytes(flag) != 0
}

pub(crate) fn is_readable(fd: RawFd) -> bool {
    let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: there is one entry, as given.
    unsafe { libc::poll(&mut entry, 1, 0) > 0 }
}

/// The provider reads a caller's greeting from a blocking socket, so one that stopped halfway would
/// hold up the node for ever. Accepted sockets inherit the timeout that is set here.
/// And a program that we start must not keep the port open after we have died.
pub(crate) fn prepare_listener(fd: RawFd) {
    let shortest = libc::timeval { tv_sec: 0, tv_usec: 1 };
    let (value, len) = ((&raw const shortest).cast(), size_of_val(&shortest) as _);
    // SAFETY: the value has the length given, and the second call touches no memory.
    unsafe {
        libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_RCVTIMEO, value, len);
        libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
    }
}

/// Has a socket count as readable only once it holds that many bytes, or has ended.
#[doc(alias = "SO_RCVLOWAT")]
pub(crate) fn set_low_water_mark(fd: RawFd, bytes: c_int) {
    let (value, len) = ((&raw const bytes).cast(), size_of_val(&bytes) as _);
    // SAFETY: the value has the length given.
    unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, len) };
}

/// The first bytes of Linux's `struct tcp_info`. Elsewhere they are zeros.
#[cfg_attr(not(target_os = "linux"), expect(unused))]
fn start_of_tcp_info<const LEN: usize>(fd: RawFd) -> [u8; LEN] {
    let mut info = [0; LEN];
    #[cfg(target_os = "linux")]
    option(fd, libc::IPPROTO_TCP, libc::TCP_INFO, &mut info);
    info
}

pub(crate) fn is_bound_to(fd: RawFd, address: &[u8]) -> bool {
    let mut local = vec![0; address.len()];
    // SAFETY: the buffer has the length given.
    unsafe { libc::getsockname(fd, local.as_mut_ptr().cast(), &mut (address.len() as _)) };
    local == address
}

/// Unlike `getpeername`, this works on a socket that is still connecting.
#[cfg_attr(not(target_os = "linux"), expect(unused))]
pub(crate) fn peer_address(fd: RawFd, len: usize) -> Address {
    let mut address = vec![0; len];
    #[cfg(target_os = "linux")]
    option(fd, libc::SOL_SOCKET, libc::SO_PEERNAME, &mut address);
    Address::new(&address).expect("a socket's address is short")
}

/// Leaves `value` as it is if the descriptor has no such option.
fn option(fd: RawFd, level: c_int, name: c_int, value: &mut [u8]) {
    let mut len = mem::size_of_val(value) as _;
    // SAFETY: the buffer has the length given.
    unsafe { libc::getsockopt(fd, level, name, value.as_mut_ptr().cast(), &mut len) };
}
