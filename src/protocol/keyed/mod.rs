//! Sends and receives, matched by peer and key.
//!
//! Each peer has an `outbox` and an `inbox`. Small tensors are sent eagerly, and large ones by
//! rendezvous. `requests` makes a receive safe to repeat.

pub(super) mod inbox;
mod names;
pub(super) mod outbox;
mod queues;
pub(super) mod requests;
mod ring;
mod ticket_queue;

// The ring takes its atomics from here, so that a test can give it loom's.
use std::sync::atomic::AtomicU64;
