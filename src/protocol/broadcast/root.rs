//! The root's part in a broadcast.

use std::collections::BTreeSet;

use super::{Members, plan::plan};
use crate::{
    Error, Rank, Result, TensorSet, limits,
    protocol::{
        Common, Outcome,
        frame::{BroadcastId, Frame, Manifest, TransferId, Verdict},
    },
    tensor::Payload,
};

pub(super) struct Root {
    transfer: TransferId,
    tensors: Option<TensorSet>,
    unreported: BTreeSet<Rank>,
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
        let manifest = encode_manifest(set)?;
        let payload = Payload::source(set.iter().map(|(_, tensor)| tensor.clone()).collect());
        let plan = plan(&cx.links.roster, &group.ranks, cx.me, payload.len());
        let mut root = Self {
            transfer: TransferId::Broadcast { id, root: cx.me },
            tensors: tensors.take(),
            unreported: plan.parts.keys().copied().collect(),
            failures: Vec::new(),
            is_aborted: false,
        };
        cx.transfers.hold(root.transfer, payload);
        for (rank, part) in plan.parts {
            match cx.links.check_staying(rank) {
                Err(error) => root.settle(rank, Err(error)),
                Ok(()) => {
                    cx.links.open(rank).push(&Frame::Plan { id, chunk: plan.chunk, part }, |tail| {
                        tail.extend_from_slice(&manifest);
                    })
                }
            }
        }
        Ok(root)
    }

    pub fn handle_report(&mut self, peer: Rank, verdict: Verdict, me: Rank) {
        let result = match verdict {
            Verdict::Received => Ok(()),
            Verdict::WrongRoot => Err(Error::WrongRoot { root: me, peer }),
            Verdict::Failed(reason) => Err(Error::PeerFailed { peer, reason }),
        };
        self.settle(peer, result);
    }

    /// Records a rank's outcome. Only its first counts.
    pub fn settle(&mut self, rank: Rank, result: Result<()>) {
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
        Some(Outcome { result, goods: self.tensors.take().into() })
    }
}

fn encode_manifest(set: &TensorSet) -> Result<Vec<u8>> {
    let longest = set.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    Error::check_limit(longest, limits::TEXT, "bytes in a tensor's name")?;
    let total = set.iter().fold(0usize, |sum, (_, tensor)| sum.saturating_add(tensor.byte_len()));
    Error::check_limit(total, isize::MAX as usize, "bytes in a broadcast")?;
    let manifest: Manifest = set.iter().map(|(name, t)| (name.into(), t.info().clone())).collect();
    let encoded = postcard::to_stdvec(&manifest).expect("a vector can grow");
    Error::check_limit(
        encoded.len(),
        limits::MANIFEST,
        "bytes of names and shapes in a broadcast",
    )?;
    Ok(encoded)
}
