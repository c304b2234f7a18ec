//! Unix sockets in the abstract namespace, and the packets that cross them. Nothing here blocks.

use std::{
    io::{IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    io::{Errno, Result},
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags,
        SocketType,
    },
};
use serde::{Deserialize, Serialize};

/// Room for the longest packet, a hello.
const MAX_PACKET: usize = 64;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A rail's address. It is random, so it never names another rail, before or after.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Name(pub [u8; 16]);

impl Name {
    pub fn parse(address: &[u8]) -> std::result::Result<Self, String> {
        address.try_into().map(Self).map_err(|_| "not the address of a same-host rail".into())
    }

    fn socket_address(self) -> Result<SocketAddrUnix> {
        let name = format!("railcast-{:032x}", u128::from_be_bytes(self.0));
        SocketAddrUnix::new_abstract_name(name.as_bytes())
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Packet {
    /// The first packet from the end that dialled.
    Hello { from: Name, proof: blake3::Hash },
    /// The answer, with the file of the pair's segment.
    Welcome { proof: blake3::Hash },
    /// The answer to a hello that it would be no use to repeat.
    Refused,
    /// Comes with the file of a block.
    Share { key: u64 },
    /// The block is out of use.
    Retire { key: u64 },
    /// Wakes a sleeper.
    WakeUp,
}

pub(super) enum Received {
    Packet(Packet, Option<OwnedFd>),
    Garbage,
    Nothing,
    /// The other end will send no more, and all that it sent has been received.
    Closed,
}

fn new_socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
}

pub(super) fn listen(name: Name) -> Result<OwnedFd> {
    let socket = new_socket()?;
    net::bind(&socket, &name.socket_address()?)?;
    // The kernel lowers this to the most that it allows.
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

pub(super) fn accept(listener: impl AsFd) -> Result<OwnedFd> {
    net::accept_with(listener, FLAGS)
}

/// Succeeds with no help from the listener, or fails with `AGAIN` if its backlog is full.
pub(super) fn connect(name: Name) -> Result<OwnedFd> {
    let socket = new_socket()?;
    net::connect(&socket, &name.socket_address()?)?;
    Ok(socket)
}

pub(super) fn send(socket: impl AsFd, packet: &Packet, file: Option<BorrowedFd<'_>>) -> Result<()> {
    let mut bytes = [0; MAX_PACKET];
    let bytes = postcard::to_slice(packet, &mut bytes).expect("every packet fits");
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)
}

pub(super) fn receive(socket: impl AsFd) -> Received {
    let mut bytes = [0; MAX_PACKET];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let parts = &mut [IoSliceMut::new(&mut bytes)];
    let len = match net::recvmsg(&socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC) {
        Ok(received) if received.bytes == 0 => return Received::Closed,
        Ok(received) => received.bytes,
        // Reported once, and ahead of the packets that were sent before the close.
        Err(Errno::CONNRESET) => return receive(socket.as_fd()),
        // No other error proves that the peer is gone.
        Err(_) => return Received::Nothing,
    };
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    postcard::from_bytes(&bytes[..len])
        .map_or(Received::Garbage, |packet| Received::Packet(packet, file))
}
