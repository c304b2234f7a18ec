//! The protocol, as state machines with no I/O, clock or `unsafe`.
//!
//! The [`Engine`] is fed the callers' operations and the rails' events. [`Engine::flush`] is given
//! the time, and hands the result to a [`Wire`]. Copies that are longer than a frame leave as
//! [`Job`]s. From the bottom up:
//!
//! - `wire`: the messages and frames that peers exchange;
//! - `link`: a reliable stream of frames to each peer, over whichever paths work;
//! - `transfer`: bulk data, in chunks, by reading;
//! - `ops`, `steps` and `context`: the state that all kinds of operation have in common;
//! - `keyed`: sends and receives, matched by key;
//! - `share`: broadcasts, versions and regions, which differ in who holds a transfer and who pulls;
//! - `engine`: all of those for one node.

#![forbid(unsafe_code)]

mod context;
mod engine;
mod jobs;
mod keyed;
mod link;
mod maps;
mod ops;
mod share;
mod steps;
mod transfer;
mod undelivered;
mod wire;

use context::{Context, Loan};
#[cfg(any(test, fuzzing))]
pub use engine::fuzz::engine as fuzz_engine;
pub(crate) use engine::{Engine, Handle, News};
pub(crate) use jobs::Job;
pub(crate) use keyed::requests::Ids;
pub(crate) use link::Flush;
pub(crate) use maps::{Map, StickyMap};
pub use ops::Arrays;
pub(crate) use ops::{Filled, Lease, OpId, Outcome, Returned};
pub use share::broadcast::Matching;
#[cfg(test)]
pub(crate) use share::planning;
pub(crate) use share::{
    broadcast::{Members, Receipt, Request as BroadcastRequest},
    regions::{Access, Notification, Owner, PageBatch},
    versions::{Base, FetchRequest, PublishRequest},
};
pub(crate) use wire::{
    Refusal, Registration, Remote, Route, Wire,
    frame::VERSION,
    key::{OwnedKey, Step},
    member::{Member, RailCard, Seat},
    roster::{Roster, is_outsider},
    secret::Secret,
    versions::Wanted,
};
