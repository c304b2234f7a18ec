//! The protocol, as state machines with no I/O, clock or `unsafe`.
//!
//! The [`Engine`] is fed the callers' operations and the rails' events. [`Engine::flush`] is given
//! the time, and hands the result to a [`Wire`]. Copies that are longer than a frame leave as
//! [`Job`]s. From the bottom up:
//!
//! - `wire`: the messages and frames that peers exchange;
//! - `link`: a reliable stream of frames to each peer, over whichever paths work;
//! - `transfer`: bulk data, in chunks, by reading;
//! - `keyed`: sends and receives, matched by key;
//! - `share`: broadcasts, versions and regions, which differ in who holds a transfer and who pulls;
//! - `engine`: all of those for one node.

#![forbid(unsafe_code)]

mod engine;
mod jobs;
mod keyed;
mod link;
mod ops;
mod roster;
mod share;
mod sticky;
mod transfer;
mod wire;

use std::{collections::HashMap, sync::Arc};

#[cfg(any(test, fuzzing))]
pub use engine::fuzz::engine as fuzz_engine;
pub(crate) use engine::{Engine, Handle};
pub(crate) use jobs::Job;
pub(crate) use keyed::{requests::Ids, steps::Step};
pub(crate) use link::Flush;
pub(crate) use ops::{OpId, Outcome, Returned};
pub(crate) use roster::{Member, RailCard, Roster};
pub use share::broadcast::Matching;
pub(crate) use share::{
    broadcast::{Filled, Members, Receipt, Request as BroadcastRequest},
    regions::{Access, Notification, PageBatch},
    versions::Lease,
};
pub(crate) use sticky::StickyMap;
pub(crate) use wire::{Refusal, Registration, Remote, Route, Wire, frame::VERSION, key::OwnedKey};

use self::{
    keyed::{inbox::Place, steps::EndedSteps},
    link::links::Links,
    wire::frame::TransferId,
};
use crate::{Error, Rank, Result, memory::Pool};

/// With a fixed hasher, a seeded simulation repeats itself exactly.
pub(crate) type Map<K, V> = HashMap<K, V, foldhash::fast::FixedState>;

/// What the state machines of all operations work with.
pub(crate) struct Context {
    me: Rank,
    links: Links,
    transfers: transfer::Transfers,
    ops: ops::Ops,
    /// Where each receive is, until it is collected.
    places: slotmap::SecondaryMap<OpId, Place>,
    /// What each operation that sends a caller's memory has borrowed. Ended ones' entries linger.
    loans: slotmap::SecondaryMap<OpId, Loan>,
    ended: EndedSteps,
    ids: Arc<Ids>,
    pool: Arc<Pool>,
    spare_buffers: Vec<Vec<u8>>,
    is_closing: bool,
    /// The first loss of a tensor whose send could not report it, for `close` to report.
    undelivered: Option<Error>,
}

#[derive(Clone, Copy)]
struct Loan {
    transfer: TransferId,
    /// For a send, whose outbox has it.
    receiver: Option<Rank>,
}

impl Context {
    fn lend(&mut self, op: OpId, transfer: TransferId, receiver: Option<Rank>) {
        self.loans.insert(op, Loan { transfer, receiver });
    }

    /// The error for a peer that has not done its part: its loss if it is gone, else `reason`.
    fn blame(&mut self, peer: Rank, reason: &str) -> Error {
        let failed = || Error::PeerFailed { peer, reason: reason.into() };
        self.links.check_staying(peer).err().unwrap_or_else(failed)
    }

    /// Fails if nothing more of `step` may pass between us and `peer`.
    #[inline]
    fn check_open(&self, step: Option<Step>, peer: Rank) -> Result<()> {
        if self.is_closing {
            return Err(Error::Closed);
        }
        self.ended.check(step, [self.me, peer])
    }
}
