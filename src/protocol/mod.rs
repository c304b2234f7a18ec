//! The protocol, as state machines with no I/O, clock or `unsafe`.
//!
//! The [`Engine`] is fed the callers' operations and the rails' events. [`Engine::flush`] is given
//! the time, and hands the result to a [`Wire`]. From the bottom up:
//!
//! - `link`: a reliable `stream` of `frame`s to each peer, over whichever `paths` work;
//! - `transfer`: bulk data, in chunks, by reading;
//! - `outbox` and `inbox`: keyed tensors, with `steps` and `requests`;
//! - `broadcast`, `versions` and `regions`, which differ in who holds a transfer and who pulls.

#![forbid(unsafe_code)]

mod broadcast;
mod engine;
mod frame;
mod framing;
mod header;
mod inbox;
mod keyed;
mod line;
mod link;
mod links;
mod load;
mod manifest;
mod names;
mod ops;
mod outbox;
mod parcel;
mod path;
mod paths;
mod queues;
mod regions;
mod requests;
mod ring;
mod roster;
mod steps;
mod sticky;
mod stream;
mod transfer;
mod versions;
mod wire;

use std::{
    collections::HashMap,
    sync::{Arc, atomic::AtomicU64},
};

pub use broadcast::Matching;
pub(crate) use broadcast::{Filled, Members, Receipt, Request as BroadcastRequest};
#[cfg(any(test, fuzzing))]
pub use engine::fuzz::engine as fuzz_engine;
pub(crate) use engine::{Engine, Handle};
pub(crate) use frame::VERSION;
pub(crate) use keyed::OwnedKey;
pub(crate) use link::Flush;
pub(crate) use ops::{Goods, OpId, Outcome};
pub(crate) use regions::{Access, Notification};
pub(crate) use requests::Ids;
pub(crate) use roster::{Member, RailCard, Roster};
pub(crate) use steps::Step;
pub(crate) use sticky::StickyMap;
pub(crate) use versions::Lease;
pub(crate) use wire::{Refusal, Remote, Route, Wire};

use crate::{Error, Rank, Result, memory::Pool};

/// With a fixed hasher, a seeded simulation repeats itself exactly.
pub(crate) type Map<K, V> = HashMap<K, V, foldhash::fast::FixedState>;

/// What the state machines of all operations work with.
struct Common {
    me: Rank,
    links: links::Links,
    transfers: transfer::Transfers,
    ops: ops::Ops,
    /// Where each receive is, until it is collected.
    places: slotmap::SecondaryMap<OpId, inbox::Place>,
    /// What each operation that sends a caller's memory has borrowed. Ended ones' entries linger.
    loans: slotmap::SecondaryMap<OpId, Loan>,
    ended: steps::EndedSteps,
    ids: Arc<Ids>,
    pool: Arc<Pool>,
    spare_buffers: Vec<Vec<u8>>,
    is_closing: bool,
    /// The first loss of a tensor whose send could not report it, for `close` to report.
    undelivered: Option<Error>,
}

#[derive(Clone, Copy)]
struct Loan {
    transfer: frame::TransferId,
    /// For a send, whose outbox has it.
    receiver: Option<Rank>,
}

impl Common {
    fn lend(&mut self, op: OpId, transfer: frame::TransferId, receiver: Option<Rank>) {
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
