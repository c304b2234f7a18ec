//! The state that sends, receives, broadcasts, versions and regions have in common.

use std::sync::Arc;

use super::{
    link::links::Links,
    ops::{OpId, Ops},
    steps::EndedSteps,
    transfer::Transfers,
    undelivered::Undelivered,
    wire::{frame::TransferId, key::Step},
};
use crate::{Error, Rank, Result, memory::Pool};

/// What the state machines of all operations work with.
pub(super) struct Context {
    pub me: Rank,
    pub links: Links,
    pub transfers: Transfers,
    pub ops: Ops,
    /// The caller's memory that each operation is sending. An entry can outlast its operation.
    pub loans: slotmap::SecondaryMap<OpId, Loan>,
    pub ended: EndedSteps,
    pub pool: Arc<Pool>,
    pub is_closing: bool,
    pub undelivered: Undelivered,
}

#[derive(Clone, Copy)]
pub(super) struct Loan {
    pub transfer: TransferId,
    /// Set for a send, to find the outbox that has it.
    pub receiver: Option<Rank>,
}

impl Context {
    pub fn lend(&mut self, op: OpId, transfer: TransferId, receiver: Option<Rank>) {
        self.loans.insert(op, Loan { transfer, receiver });
    }

    /// Fails unless `rank` is ours or can still be spoken to.
    pub fn check_reachable(&mut self, rank: Rank) -> Result<()> {
        if rank == self.me { Ok(()) } else { self.links.check_staying(rank) }
    }

    /// The error for a peer that has not done its part: its loss if it is gone, else `reason`.
    pub fn blame(&mut self, peer: Rank, reason: &str) -> Error {
        let failed = || Error::PeerFailed { peer, reason: reason.into(), during: None };
        self.check_reachable(peer).err().unwrap_or_else(failed)
    }

    /// Fails if nothing more of `step` may pass between us and `peer`.
    #[inline]
    pub fn check_open(&self, step: Option<Step>, peer: Rank) -> Result<()> {
        if self.is_closing {
            return Err(Error::Closed);
        }
        self.ended.check(step, [self.me, peer])
    }
}
