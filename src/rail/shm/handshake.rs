//! How two rails find that both hold the token, and come to share a segment.
//!
//! Either end dials and says hello, and the other welcomes it with a new segment. Each packet
//! carries a hash of both names under a key made from that. A name is never used again, so a proof is of
//! no use to any rail but the one that it was sent to, which refuses it while they have a link.

use std::{collections::VecDeque, io, os::fd::AsFd};

use rustix::{io::Errno, net};

use super::{
    poller::{Poller, Source, Watched},
    process::Process,
    segment::Segment,
    socket::{self, Name, Packet, Received},
};
use crate::rail::Port;

/// Connections that have not said hello. A member says it at once, and dials again if it is
/// pushed out first, so few are needed.
pub(super) const MAX_STRANGERS: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct Credentials {
    pub name: Name,
    pub key: [u8; 32],
    /// Says whether a process of that user may have a link. Anyone can make the key of no token.
    pub is_trusted: fn(u32) -> bool,
}

impl Credentials {
    pub fn proof(&self, packet: &str, from: Name, to: Name) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.key);
        hasher.update(b"railcast same-host ").update(packet.as_bytes());
        hasher.update(&from.0).update(&to.0).finalize()
    }

    fn trusts(&self, socket: &impl AsFd) -> bool {
        (self.is_trusted)(Process::behind(socket.as_fd()).uid)
    }

    /// Answers a hello that the [`Acceptor`] has checked.
    pub fn welcome(&self, peer: Name, socket: &Watched) -> io::Result<Segment> {
        let (segment, file) = Segment::create()?;
        let welcome = Packet::Welcome { proof: self.proof("welcome", self.name, peer) };
        socket::send(socket, &welcome, Some(file.as_fd()))?;
        Ok(segment)
    }
}

/// The end that listens.
pub(super) struct Acceptor {
    pub credentials: Credentials,
    listener: Watched,
    strangers: VecDeque<Watched>,
    /// Accepting failed, as for want of descriptors, and has left the listener readable.
    pub is_accept_failing: bool,
}

impl Acceptor {
    pub fn new(credentials: Credentials, listener: Watched) -> Self {
        Self { credentials, listener, strangers: VecDeque::new(), is_accept_failing: false }
    }

    /// Returns the members that have said hello since the last call.
    pub fn answer(&mut self, poller: &Poller) -> Vec<(Name, Watched)> {
        self.accept(poller);
        let mut members = Vec::new();
        for stranger in std::mem::take(&mut self.strangers) {
            let ours = &self.credentials;
            match socket::receive(&stranger) {
                // Hashes are compared in constant time.
                Received::Packet(Packet::Hello { from, proof }, _)
                    if proof == ours.proof("hello", from, ours.name) && ours.trusts(&stranger) =>
                {
                    members.push((from, stranger));
                }
                Received::Packet(..) => _ = socket::send(&stranger, &Packet::Refused, None),
                Received::Nothing => self.strangers.push_back(stranger),
                Received::Garbage | Received::Closed => {}
            }
        }
        self.strangers.drain(..self.strangers.len().saturating_sub(MAX_STRANGERS));
        members
    }

    fn accept(&mut self, poller: &Poller) {
        self.is_accept_failing = false;
        for _ in 0..MAX_STRANGERS {
            match socket::accept(&self.listener) {
                Ok(socket) => self.strangers.extend(poller.watch(socket, Source::Acceptor)),
                Err(error) => {
                    self.is_accept_failing = error != Errno::AGAIN;
                    break;
                }
            }
        }
    }

    /// Refuses new connections, even while a forked child has a copy of the listener.
    pub fn close(&self) {
        _ = net::shutdown(&self.listener, net::Shutdown::Both);
    }
}

/// The end that dials.
#[derive(Default)]
pub(super) struct Dial {
    /// The connection on which we said hello.
    socket: Option<Watched>,
}

impl Dial {
    /// Whether it must be tried again after a while, because no descriptor will say when.
    pub fn is_stalled(&self) -> bool {
        self.socket.is_none()
    }

    /// Says hello, or looks for the answer.
    pub fn advance(
        &mut self,
        ours: &Credentials,
        peer: Name,
        port: Port,
        poller: &Poller,
    ) -> Result<Option<(Watched, Segment)>, String> {
        let Some(socket) = self.socket.take() else {
            let socket = match socket::connect(peer) {
                // Our own shortage may pass, and is no fault of the peer's.
                Err(Errno::AGAIN | Errno::MFILE | Errno::NFILE | Errno::NOMEM) => return Ok(None),
                other => other.map_err(|error| format!("cannot connect to it: {error}"))?,
            };
            if !ours.trusts(&socket) {
                return Err("it runs as another user; give both the same RAILCAST_TOKEN".into());
            }
            let proof = ours.proof("hello", ours.name, peer);
            if socket::send(&socket, &Packet::Hello { from: ours.name, proof }, None).is_ok() {
                self.socket = poller.watch(socket, Source::Peer(port)).ok();
            }
            return Ok(None);
        };
        match socket::receive(&socket) {
            Received::Packet(Packet::Welcome { proof }, file)
                if proof == ours.proof("welcome", peer, ours.name) =>
            {
                let file = file.ok_or("this process is out of descriptors; raise `ulimit -n`")?;
                let segment = Segment::adopt(file.as_fd())
                    .map_err(|error| format!("cannot map its shared memory: {error}"))?;
                return Ok(Some((socket, segment)));
            }
            Received::Packet(Packet::Refused, _) => return Err("it refused the connection".into()),
            Received::Packet(..) | Received::Garbage => {
                return Err("it did not prove that it holds the token".into());
            }
            Received::Nothing => self.socket = Some(socket),
            // Pushed out, or crossed with its own dial. If it is dead, the next try will show it.
            Received::Closed => {}
        }
        Ok(None)
    }
}
