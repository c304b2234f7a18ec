//! Request ids: what a repeated receive means.

use std::{
    collections::BTreeSet,
    ops::RangeInclusive,
    sync::atomic::{AtomicU64, Ordering},
};

use super::ring::{Admission, Ring};
use crate::{
    Error, Rank, Result, TensorInfo,
    protocol::{Map, OpId, Step, wire::key::OwnedKey},
};

/// The counter half of a node's request ids. Any thread may mint one.
#[derive(Default)]
pub(crate) struct Ids(AtomicU64);

impl Ids {
    pub fn mint(&self) -> u64 {
        self.0.fetch_add(1, Ordering::Relaxed)
    }
}

/// What a receive asks for. A retry must ask for the same.
pub(crate) struct Request {
    pub peer: Rank,
    pub key: OwnedKey,
    /// The type and shape of the tensor that it is to fill.
    pub into: Option<TensorInfo>,
}

/// A request that its caller has named and not yet collected.
pub(crate) struct Live {
    pub op: OpId,
    pub request: Request,
    /// How many futures wait for it.
    pub futures: usize,
}

#[derive(Default)]
pub(crate) struct Requests {
    seen: Ring,
    /// These are looked up before the ring, so that a long wait never expires.
    live: Map<u64, Live>,
    /// The steps and ids of those that have a step.
    by_step: BTreeSet<(Step, u64)>,
}

impl Requests {
    /// Joins the live request that `id` names, if there is one.
    pub fn join(&mut self, id: u64, retry: &Request) -> Result<Option<OpId>> {
        let Some(Live { op, request: first, futures }) = self.live.get_mut(&id) else {
            return Ok(None);
        };
        let difference = if (first.peer, &first.key) != (retry.peer, &retry.key) {
            "it is for another peer, key or step"
        } else if retry.into.is_some() && retry.into != first.into {
            "it was not started with a tensor like this one; retry it with `recv_as`"
        } else {
            *futures += 1;
            return Ok(Some(*op));
        };
        Err(Error::Invalid(format!("the request id is in use, and {difference}")))
    }

    /// Notes that a future has stopped waiting, and says whether the request is still live.
    pub fn leave(&mut self, id: u64) -> bool {
        let Some(live) = self.live.get_mut(&id) else { return false };
        live.futures -= 1;
        true
    }

    /// Fails unless `id` is new.
    pub fn admit(&self, id: u64) -> Result<()> {
        match self.seen.admit(id) {
            Admission::Fresh => Ok(()),
            Admission::Duplicate => Err(Error::DuplicateRequest),
            Admission::Expired => Err(Error::ExpiredRequest),
        }
    }

    pub fn keep(&mut self, id: u64, op: OpId, request: Request) {
        if let Some(step) = request.key.step {
            self.by_step.insert((step, id));
        }
        self.live.insert(id, Live { op, request, futures: 1 });
    }

    pub fn forget(&mut self, id: u64) -> Option<Live> {
        let live = self.live.remove(&id)?;
        if let Some(step) = live.request.key.step {
            self.by_step.remove(&(step, id));
        }
        Some(live)
    }

    /// Takes out the requests in `steps` whose peers are `affected`.
    pub fn extract(
        &mut self,
        steps: RangeInclusive<Step>,
        affected: impl Fn(Rank) -> bool,
    ) -> Vec<Live> {
        let ids =
            self.by_step.range((*steps.start(), 0)..=(*steps.end(), u64::MAX)).map(|&(_, id)| id);
        let ids = Vec::from_iter(ids.filter(|id| affected(self.live[id].request.peer)));
        ids.into_iter().filter_map(|id| self.forget(id)).collect()
    }
}
