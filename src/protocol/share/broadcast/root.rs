//! The root's part in a broadcast.

use std::collections::{BTreeMap, BTreeSet};

use super::Members;
use crate::{
    Error, Loss, Rank, Result, TensorSet,
    protocol::{
        Context,
        share::plan::broadcast::plan,
        wire::{
            frame::{BroadcastId, Frame, TransferId, Verdict},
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
        let (manifest, roster) = (Manifest::encode(set)?, cx.links.roster.clone());
        let all = Vec::from_iter(set.iter().map(|(_, tensor)| tensor.clone()));
        let repeats = Repeat::find(&all);
        let payload = Payload::source(all).without(&repeats);
        // Ranks that are known to be gone are left out, so that nobody waits for them to relay.
        let (me, mut ranks, mut failures) = (cx.me, Vec::new(), Vec::new());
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
        let (transfer, unreported) =
            (TransferId::Broadcast { id, root: me }, plan.parts.keys().copied().collect());
        cx.transfers.hold(transfer, payload);
        let mut dependants = BTreeMap::new();
        for (rank, part) in plan.parts {
            dependants.insert(rank, part.dependants.clone());
            let frame =
                Frame::Plan { id, chunk: plan.chunk, part, repeats: repeats.clone(), restarted };
            cx.links.open(rank).push(&frame, |tail| tail.extend_from_slice(&manifest));
        }
        Ok(Self { id, transfer, dependants, unreported, replaced, failures, abort_reason: None })
    }

    pub fn handle_report(&mut self, peer: Rank, verdict: Verdict, cx: &mut Context) {
        let result = match verdict {
            Verdict::Received => Ok(()),
            Verdict::WrongRoot => Err(Error::WrongRoot { root: cx.me, peer }),
            Verdict::Failed(reason) => Err(Error::PeerFailed { peer, reason }),
            Verdict::OtherGroup { restarted } => {
                // The new processes are in that other group too, and would wait for us there.
                let failure = Some("it made the group before this rank was restarted".into());
                let frame = Frame::Decline { id: self.id, failure };
                self.replaced.drain(..).for_each(|rank| cx.links.push(rank, &frame));
                Err(Error::PeerLost { peer: restarted, cause: Loss::Replaced })
            }
        };
        self.settle(peer, result);
    }

    /// Those who were to fetch from a rank that has gone may have no link to hear that by.
    pub fn handle_departure(&mut self, rank: Rank, error: &Error, cx: &mut Context) {
        self.settle(rank, Err(error.clone()));
        for dependant in self.dependants.remove(&rank).unwrap_or_default() {
            if self.unreported.contains(&dependant) {
                cx.links.push(dependant, &Frame::Bypass { id: self.id, rank });
            }
        }
    }

    /// Records a rank's outcome. Only its first counts.
    fn settle(&mut self, rank: Rank, result: Result<()>) {
        if self.unreported.remove(&rank) {
            self.failures.extend(result.err().map(|error| (rank, error)));
        }
    }

    pub fn abort(&mut self, error: Error, cx: &mut Context) {
        // Our goodbye, or the end of the step, tells them of those.
        if !matches!(error, Error::Closed | Error::StepEnded { .. }) {
            let frame = Frame::Decline { id: self.id, failure: Some(error.to_string()) };
            self.unreported.iter().for_each(|&rank| cx.links.push(rank, &frame));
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
