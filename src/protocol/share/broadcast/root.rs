//! The root's part in a broadcast.

use std::collections::{BTreeMap, BTreeSet};

use super::Members;
use crate::{
    Error, Loss, Rank, Result, TensorSet,
    protocol::{
        Context,
        share::plan::broadcast::plan,
        wire::{
            frame::{BroadcastId, BroadcastStatus, Frame, TransferId},
            manifest::Manifest,
        },
    },
    tensor::{Payload, Repeat},
};

pub(super) struct Root {
    id: BroadcastId,
    pub transfer: TransferId,
    dependants: BTreeMap<Rank, Vec<Rank>>,
    pub unreported: BTreeSet<Rank>,
    /// Members whose ranks have new processes, which have yet to be told that we use this group.
    replaced: Vec<Rank>,
    failures: Vec<(Rank, Error)>,
    abort_reason: Option<Error>,
}

impl Root {
    /// `restarted` is the member whose rank last got a new process, if any has.
    pub fn start(
        id: BroadcastId,
        group: &Members,
        set: &TensorSet,
        restarted: Option<Rank>,
        cx: &mut Context,
    ) -> Result<Self> {
        let manifest = Manifest::encode(set)?;
        let roster = cx.links.roster.clone();
        let all = Vec::from_iter(set.iter().map(|(_, tensor)| tensor.clone()));
        let repeats = Repeat::find(&all);
        let payload = Payload::source(all).without(&repeats, &[]);
        // Ranks that are known to be gone are left out, so that nobody waits for them to relay.
        let me = cx.me;
        let mut ranks = Vec::new();
        let mut failures = Vec::new();
        let mut replaced = Vec::new();
        for &rank in group.ranks.iter() {
            let mut standing = group.check(rank, &roster);
            if standing.is_err() {
                replaced.push(rank);
            } else if rank != me {
                standing = cx.links.check_staying(rank).and(cx.check_open(id.turn.step(), rank));
            }
            match standing {
                Ok(()) => ranks.push(rank),
                Err(error) => failures.push((rank, error)),
            }
        }
        let plan = plan(&roster, &ranks, me, payload.len());
        let transfer = TransferId::Broadcast { id, root: roster.ours().incarnation };
        let unreported = plan.parts.keys().copied().collect();
        cx.transfers.hold(transfer, payload);
        let mut dependants = BTreeMap::new();
        for (rank, part) in plan.parts {
            dependants.insert(rank, part.dependants.clone());
            let frame =
                Frame::Plan { id, chunk: plan.chunk, part, repeats: repeats.clone(), restarted };
            cx.links.push_with_tail(rank, &frame, &manifest);
        }
        Ok(Self { id, transfer, dependants, unreported, replaced, failures, abort_reason: None })
    }

    /// A member that we have lost gets no plan, even if it has connected again.
    pub fn handle_expect(&self, peer: Rank, cx: &mut Context) {
        if !self.unreported.contains(&peer) {
            let failure = Some("it has lost this node since it made the group".into());
            cx.links.push(peer, &Frame::Decline { id: self.id, failure });
        }
    }

    pub fn handle_report(&mut self, peer: Rank, status: BroadcastStatus, cx: &mut Context) {
        let result = match status {
            BroadcastStatus::Received => Ok(()),
            BroadcastStatus::WrongRoot => Err(Error::WrongRoot { root: cx.me, peer }),
            BroadcastStatus::Failed(reason) => {
                Err(Error::PeerFailed { peer, reason, during: None })
            }
            BroadcastStatus::OtherGroup { restarted } => {
                // The new processes are in that other group too, and would wait for us there.
                let failure = Some("it made the group before this rank was restarted".into());
                let frame = Frame::Decline { id: self.id, failure };
                for rank in self.replaced.drain(..) {
                    cx.links.push(rank, &frame);
                }
                Err(Error::lost(restarted, Loss::Replaced))
            }
        };
        self.record_result(peer, result);
    }

    /// Tells the dependants of a rank that has gone, since they may have no link to it yet.
    pub fn handle_departure(&mut self, rank: Rank, error: &Error, cx: &mut Context) {
        self.record_result(rank, Err(error.clone()));
        for dependant in self.dependants.remove(&rank).unwrap_or_default() {
            if self.unreported.contains(&dependant) {
                cx.links.push(dependant, &Frame::Bypass { id: self.id, rank });
            }
        }
    }

    /// Records a rank's outcome. Only its first counts.
    fn record_result(&mut self, rank: Rank, result: Result<()>) {
        if self.unreported.remove(&rank)
            && let Err(error) = result
        {
            self.failures.push((rank, error));
        }
    }

    pub fn abort(&mut self, error: Error, cx: &mut Context) {
        // The receivers learn of these two errors from the frames `Closing` and `EndSteps`.
        if !matches!(error, Error::Closed | Error::StepEnded { .. }) {
            let frame = Frame::Decline { id: self.id, failure: Some(error.to_string()) };
            for &rank in &self.unreported {
                cx.links.push(rank, &frame);
            }
        }
        self.abort_reason = Some(error);
    }

    pub fn poll_result(&mut self, cx: &mut Context) -> Option<Result<()>> {
        if let Some(error) = self.abort_reason.take() {
            cx.transfers.discard(self.transfer, &mut cx.links);
            return Some(Err(error));
        }
        if !self.unreported.is_empty() {
            return None;
        }
        // A rank that has reported needs nothing more, whatever it has yet to tell its sources.
        cx.transfers.discard(self.transfer, &mut cx.links);
        let mut failures = std::mem::take(&mut self.failures);
        failures.sort_by_key(|(rank, _)| *rank);
        Some(if failures.is_empty() { Ok(()) } else { Err(Error::Incomplete { failures }) })
    }
}
