//! The root's part in a broadcast.

use std::collections::{BTreeMap, BTreeSet};

use super::{Members, plan::plan};
use crate::{
    Error, Rank, Result, TensorSet,
    protocol::{
        Common, Outcome,
        frame::{BroadcastId, Frame, TransferId, Verdict},
        manifest::Manifest,
    },
    tensor::{Payload, Repeat},
};

pub(super) struct Root {
    id: BroadcastId,
    transfer: TransferId,
    dependants: BTreeMap<Rank, Vec<Rank>>,
    tensors: Option<TensorSet>,
    pub unreported: BTreeSet<Rank>,
    failures: Vec<(Rank, Error)>,
    is_aborted: bool,
}

impl Root {
    /// Takes the tensors, unless it fails.
    pub fn start(
        id: BroadcastId,
        group: &Members,
        tensors: &mut Option<TensorSet>,
        cx: &mut Common,
    ) -> Result<Self> {
        let nothing = || Error::Invalid("the root of a broadcast must pass its tensors".into());
        let set = tensors.as_ref().ok_or_else(nothing)?;
        let (manifest, roster) = (Manifest::encode(set)?, cx.links.roster.clone());
        let all = Vec::from_iter(set.iter().map(|(_, tensor)| tensor.clone()));
        let repeats = Repeat::find(&all);
        let payload = Payload::source(all).without(&repeats);
        // Ranks that are known to be gone are left out, so that nobody waits for them to relay.
        let (me, mut ranks, mut failures) = (cx.me, Vec::new(), Vec::new());
        for &rank in group.ranks.iter() {
            let check = |()| if rank == me { Ok(()) } else { cx.links.check_staying(rank) };
            match group.check(rank, &roster).and_then(check) {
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
            let frame = Frame::Plan { id, chunk: plan.chunk, part, repeats: repeats.clone() };
            cx.links.open(rank).push(&frame, |tail| tail.extend_from_slice(&manifest));
        }
        Ok(Self {
            id,
            transfer,
            dependants,
            tensors: tensors.take(),
            unreported,
            failures,
            is_aborted: false,
        })
    }

    pub fn handle_report(&mut self, peer: Rank, verdict: Verdict, me: Rank) {
        let result = match verdict {
            Verdict::Received => Ok(()),
            Verdict::WrongRoot => Err(Error::WrongRoot { root: me, peer }),
            Verdict::Failed(reason) => Err(Error::PeerFailed { peer, reason }),
        };
        self.settle(peer, result);
    }

    /// Those who were to fetch from a rank that has gone may have no link to hear that by.
    pub fn handle_departure(&mut self, rank: Rank, error: &Error, cx: &mut Common) {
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

    pub fn abort(&mut self) {
        self.is_aborted = true;
    }

    pub fn poll_outcome(&mut self, cx: &mut Common) -> Option<Outcome> {
        let result = if self.is_aborted {
            cx.transfers.discard(self.transfer, &mut cx.links);
            Err(Error::Closed)
        } else {
            self.unreported.is_empty().then(|| cx.transfers.take_if_quiet(self.transfer))??;
            let mut failures = std::mem::take(&mut self.failures);
            failures.sort_by_key(|(rank, _)| *rank);
            if failures.is_empty() { Ok(()) } else { Err(Error::Incomplete { failures }) }
        };
        Some(Outcome::new(result, self.tensors.take()))
    }
}
