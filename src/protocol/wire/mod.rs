//! What peers exchange, and what the protocol asks of the network in order to exchange it.

pub(super) mod eager;
pub(super) mod frame;
pub(super) mod framing;
pub(super) mod greeting;
pub(super) mod header;
pub(super) mod key;
pub(super) mod manifest;
pub(super) mod member;
mod numbers;
pub(super) mod roster;
pub(super) mod secret;
pub(super) mod versions;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::member::Member;
use crate::{Rank, memory::Span};

/// One of our rails and one of a peer's, each by its place in its member's list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Route {
    pub peer: Rank,
    pub ours: u8,
    pub theirs: u8,
}

/// Where one rail can read a peer's memory. Adding to `address` moves along that memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Remote {
    pub key: u64,
    pub address: u64,
    /// How often the holder had taken memory back, if the reader's rail can see that count.
    pub take_backs: Option<u64>,
}

impl Remote {
    pub fn new(key: u64, address: u64) -> Self {
        Self { key, address, take_backs: None }
    }
}

/// Why a message or read was not started.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// Not now: a queue is full, or a connection is being made.
    Busy,
    /// Not with this memory: the bytes must go another way.
    Unsuitable,
    /// Not until a connection that has failed is made again.
    Broken(String),
    /// Not until a connection that has ended is made again. That need be no fault.
    Closed,
    /// The peer's host keeps refusing connections to that rail.
    NotListening(String),
    /// Not to this peer, ever.
    Dead(String),
}

/// Whether a rail can use some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Registration {
    /// It can use this many of the first bytes, which is at least one.
    Ready(usize),
    /// It has begun to register this many, and will have an event when it has finished.
    Pending(usize),
    Refused,
}

/// All of a node's rails, addressed by route. Each method is the rail's of the same name.
pub(crate) trait Wire {
    fn send(&mut self, route: Route, message: &[u8]) -> Result<(), Refusal>;
    fn register(&mut self, route: Route, span: &Span) -> Registration;
    fn expose(&mut self, route: Route, span: &Span) -> Option<Remote>;
    fn chunk(&self, route: Route, planned: usize, speed: Option<f64>) -> usize;
    fn fit_read(&self, route: Route, len: usize) -> usize;
    fn map(&mut self, route: Route, from: Remote, len: usize) -> Option<Span>;
    fn read(&mut self, route: Route, from: Remote, into: &Span, token: u64) -> Result<(), Refusal>;
    fn is_sending(&self, route: Route) -> bool;
    fn revive(&mut self, route: Route);
    fn abandon(&mut self, route: Route);
    /// Abandons all routes to `peer`. From now on they lead to `member`, if there is one.
    fn renew(&mut self, peer: Rank, member: Option<Arc<Member>>);
}
