//! Request ids: what a repeated receive means.

use std::sync::atomic::{AtomicU64, Ordering};

use super::{
    Map, OpId,
    keyed::OwnedKey,
    ring::{Admission, Ring},
};
use crate::{Error, Rank, Result, TensorInfo};

/// The counter half of a node's request ids. Any thread may mint one.
#[derive(Default)]
pub(crate) struct Ids(AtomicU64);

impl Ids {
    pub fn mint(&self) -> u64 {
        self.0.fetch_add(1, Ordering::Relaxed)
    }
}

/// What a receive asks for. A retry must ask for the same.
pub(super) struct Request {
    pub peer: Rank,
    pub key: OwnedKey,
    /// The type and shape of the tensor that it is to fill.
    pub into: Option<TensorInfo>,
}

#[derive(Default)]
pub(super) struct Requests {
    seen: Ring,
    /// The requests that callers have named and not yet collected. These are looked up before the
    /// ring, so that a long wait never expires.
    live: Map<u64, (OpId, Request)>,
}

impl Requests {
    /// The live request that `id` names, if any.
    pub fn find(&self, id: u64, retry: &Request) -> Result<Option<OpId>> {
        let Some((op, first)) = self.live.get(&id) else { return Ok(None) };
        let fits = retry.into.is_none() || retry.into == first.into;
        if (first.peer, &first.key) == (retry.peer, &retry.key) && fits {
            return Ok(Some(*op));
        }
        let (peer, name) = (first.peer, &first.key.name);
        Err(Error::Invalid(format!(
            "the request id names another receive: {name:?} from rank {peer}"
        )))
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
        self.live.insert(id, (op, request));
    }

    pub fn forget(&mut self, id: u64) {
        self.live.remove(&id);
    }

    pub fn iter(&self) -> impl Iterator<Item = &(OpId, Request)> {
        self.live.values()
    }
}
