//! How `railcast status` sees a node from outside. Nothing here is stable.
//!
//! Each node listens on an abstract Unix socket, which goes when its process does. It reads nothing,
//! and writes its state as JSON to any caller that is the same user.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    sync::{Arc, Weak},
};

use serde_json::{Value, json};

use super::server::{PATIENCE, Server};
use crate::{Rank, driver::Driver, join::user};

const PREFIX: &str = "railcast-status-";

pub(super) fn serve(driver: &Arc<Driver>, rank: Rank) -> io::Result<Server> {
    // Containers that share a network may have the same process ids.
    let name = format!("{PREFIX}{}-{:08x}", std::process::id(), getrandom::u32()?);
    let (listener, driver) = (system::listen(&name)?, Arc::downgrade(driver));
    Server::start("railcast-status", listener, move |caller| answer(caller.into(), &driver, rank))
}

fn answer(mut caller: UnixStream, driver: &Weak<Driver>, rank: Rank) -> io::Result<()> {
    check_user(&caller)?;
    let stats =
        driver.upgrade().ok_or(io::ErrorKind::NotFound)?.stats().map_err(io::Error::other)?;
    let labels = Vec::from_iter(stats.waiting.iter().map(ToString::to_string));
    let status =
        json!({ "pid": std::process::id(), "rank": rank, "stats": stats, "labels": labels });
    caller.set_write_timeout(Some(PATIENCE))?;
    caller.write_all(&serde_json::to_vec(&status)?)
}

fn check_user(stream: &UnixStream) -> io::Result<()> {
    let denied = |why| io::Error::new(io::ErrorKind::PermissionDenied, why);
    user::check(system::peers_user(stream)?).map_err(denied)
}

/// A node of this host and network namespace. It may be another user's.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Found {
    /// As its process knows it.
    pub pid: u32,
    name: String,
}

/// In order of their process ids.
pub fn find() -> io::Result<BTreeSet<Found>> {
    let table = fs::read("/proc/net/unix")?;
    let parse = |line: &str| {
        let name = line.split_whitespace().nth(7)?.strip_prefix('@')?;
        let (pid, _) = name.strip_prefix(PREFIX)?.split_once('-')?;
        Some(Found { pid: pid.parse().ok()?, name: name.into() })
    };
    Ok(String::from_utf8_lossy(&table).lines().filter_map(parse).collect())
}

impl Found {
    /// Its state. The error is `PermissionDenied` if it is another user's.
    pub fn ask(&self) -> io::Result<Value> {
        let (mut stream, mut text) = (system::connect(&self.name)?, Vec::new());
        check_user(&stream)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.read_to_end(&mut text)?;
        Ok(serde_json::from_slice(&text)?)
    }
}

#[cfg(linux)]
mod system {
    use std::os::{linux::net::SocketAddrExt, unix::net::SocketAddr};

    use rustix::net;

    use super::*;

    pub fn listen(name: &str) -> io::Result<UnixListener> {
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)
    }

    /// The backlog of a node that is frozen fills up, and a plain `connect` would wait for good.
    pub fn connect(name: &str) -> io::Result<UnixStream> {
        let (family, kind) = (net::AddressFamily::UNIX, net::SocketType::STREAM);
        let stream =
            UnixStream::from(net::socket_with(family, kind, net::SocketFlags::CLOEXEC, None)?);
        stream.set_write_timeout(Some(PATIENCE))?;
        net::connect(&stream, &net::SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        Ok(stream)
    }

    pub fn peers_user(stream: &UnixStream) -> io::Result<u32> {
        Ok(net::sockopt::socket_peercred(stream)?.uid.as_raw())
    }
}

/// Other systems have no abstract sockets.
#[cfg(not(linux))]
mod system {
    use super::*;

    pub fn listen(_: &str) -> io::Result<UnixListener> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn connect(_: &str) -> io::Result<UnixStream> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn peers_user(_: &UnixStream) -> io::Result<u32> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
