//! The keys and steps that feeds use. No other file makes or ends one.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Key, Node, Rank};

/// The keys within a step.
#[derive(Clone, Copy)]
pub(super) enum Channel {
    Main,
    /// For messages that must not wait behind batches.
    Control,
    /// Nothing is sent on it, so a receive ends only with its peer or its step.
    Alarm,
}

/// Its step is internal, so no caller's key is the same, and its loss does not fail
/// [`Node::close`].
pub(super) fn key(channel: Channel, step: u64) -> Key {
    let name = match channel {
        Channel::Main => "railcast.feed",
        Channel::Control => "railcast.control",
        Channel::Alarm => "railcast.alarm",
    };
    Key::from(name).in_internal_step(step)
}

/// The step in which `worker` listens for callers of that feed.
pub(super) fn listen_step(feed: &str, worker: Rank) -> u64 {
    let hash = blake3::hash(format!("{worker} {feed}").as_bytes());
    u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash is longer"))
}

/// A step for a new connection.
pub(super) fn new_step(node: &Node) -> u64 {
    static CONNECTIONS: AtomicU64 = AtomicU64::new(0);
    node.incarnation().wrapping_add(CONNECTIONS.fetch_add(1, Ordering::Relaxed))
}

pub(super) fn end_step(node: &Node, step: u64) {
    // With one reason for all, consecutive steps are remembered as one.
    node.abort_internal_step(step, "a feed's connection was closed");
}
