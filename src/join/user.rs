//! Whether the other end of a connection within this host is this process's user.
//!
//! A Unix socket says who is behind it. For TCP, Linux's table of sockets has each one's owner.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    net::{IpAddr, SocketAddr},
};

/// A table that changes while it is read can skip a line.
const ATTEMPTS: usize = 3;

/// Why the other end is not known to be this user.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum UserError {
    #[error("it runs as another user (uid {0})")]
    User(u32),
    #[error("the system cannot tell which user it runs as")]
    Unknown,
}

/// Checks a user id that the kernel has reported.
pub(crate) fn check(uid: u32) -> Result<(), UserError> {
    if uid != rustix::process::geteuid().as_raw() {
        return Err(UserError::User(uid));
    }
    if stands_for_many(uid) {
        return Err(UserError::Unknown);
    }
    Ok(())
}

/// Checks the owner of the `far` end of a TCP connection. It blocks for some milliseconds.
pub(super) fn check_tcp(near: SocketAddr, far: SocketAddr) -> Result<(), UserError> {
    let [near, far] = [near, far].map(|end| SocketAddr::new(end.ip().to_canonical(), end.port()));
    // An IPv6 socket can carry an IPv4 connection.
    let tables = ["/proc/thread-self/net/tcp", "/proc/thread-self/net/tcp6"].repeat(ATTEMPTS);
    let tables = tables.into_iter().filter_map(|table| File::open(table).ok());
    let lines = tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok));
    let mut sockets = lines.filter_map(|line| OpenSocket::parse(&line));
    match sockets.find(|socket| socket.local == far && socket.remote == near) {
        Some(socket) => check(socket.uid),
        None => Err(UserError::Unknown),
    }
}

/// A user namespace reports all the users that it does not map under one id.
fn stands_for_many(uid: u32) -> bool {
    let Ok(map) = fs::read_to_string("/proc/self/uid_map") else { return false };
    let counts = map.lines().filter_map(|line| line.split_whitespace().nth(2)?.parse::<u64>().ok());
    let overflow = fs::read_to_string("/proc/sys/kernel/overflowuid").unwrap_or_default();
    counts.sum::<u64>() < u64::from(u32::MAX) && uid == overflow.trim().parse().unwrap_or(65_534)
}

struct OpenSocket {
    local: SocketAddr,
    remote: SocketAddr,
    uid: u32,
}

impl OpenSocket {
    fn parse(line: &str) -> Option<Self> {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [_, local, remote, _, _, _, _, uid, _, inode, ..] = fields[..] else { return None };
        // A socket that its process has closed has no inode, and is listed as root's.
        if inode == "0" {
            return None;
        }
        Some(Self { local: address(local)?, remote: address(remote)?, uid: uid.parse().ok()? })
    }
}

/// The table prints an address as 32-bit words in the host's byte order, and then the port.
fn address(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.split_once(':')?;
    let word =
        |n: usize| Some(u32::from_str_radix(ip.get(8 * n..8 * n + 8)?, 16).ok()?.to_ne_bytes());
    let ip = if ip.len() == 8 {
        IpAddr::from(word(0)?)
    } else {
        let words = [word(0)?, word(1)?, word(2)?, word(3)?];
        IpAddr::from(<[u8; 16]>::try_from(words.as_flattened()).ok()?)
    };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(all(test, linux))]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_caller_that_has_hung_up_is_nobody() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let near = listener.local_addr().unwrap();
        let caller = TcpStream::connect(near).unwrap();
        let (_stream, far) = listener.accept().unwrap();
        assert_eq!(check_tcp(near, far), Ok(()));
        drop(caller);
        assert_eq!(check_tcp(near, far), Err(UserError::Unknown));
    }
}
