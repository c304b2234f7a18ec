//! One-sided access: batches of pages or blocks to and from a region, with no call by its owner.
//!
//! A batch is one transfer. To read, the initiator pulls it from the owner; to write, it has the
//! owner's node pull it. So the owner checks every range and right itself, and revoking a region
//! has only its own reads to wait for.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    Error, HeldRegion, OperationKind, Rank, Result, Tensor, Waiting, limits,
    protocol::{
        Context, Map, OpId, Outcome, OwnedKey,
        transfer::Notice,
        wire::frame::{Descriptor, Frame, TransferId, Violation},
    },
    tensor::{Exposed, Payload, Selection},
};

/// The owner's side of a batch.
pub(crate) struct Access {
    pub region: u64,
    pub is_write: bool,
    pub selection: Selection,
}

/// The node whose region it is, as a handle names it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Owner {
    /// In its own job.
    pub rank: Rank,
    pub incarnation: u64,
    /// For an initiator that does not know it.
    pub address: Arc<[u8]>,
}

/// A batch as its initiator asks for it.
pub(crate) struct PageBatch {
    pub access: Access,
    /// The same number of bytes, all within the initiator's tensors.
    pub local: Selection,
    pub notification: Option<Notification>,
}

/// A tensor for the owner, sent when all of a batch's bytes have landed.
pub(crate) type Notification = (OwnedKey, Tensor);

/// A batch of ours whose every byte has landed.
pub(crate) struct Landed {
    pub op: OpId,
    pub owner: Rank,
    pub is_read: bool,
    pub notification: Option<Notification>,
}

struct Region {
    exposed: Exposed,
    batches: usize,
    revoker: Option<OpId>,
}

/// A batch that we have started.
struct Batch {
    op: OpId,
    owner: Rank,
    /// For a read, where the bytes go.
    into: Option<Exposed>,
    notification: Option<Notification>,
}

#[derive(Default)]
pub(crate) struct Regions {
    regions: Map<u64, Region>,
    /// The region of each batch that a peer has started.
    serving: Map<TransferId, u64>,
    started: Map<TransferId, Batch>,
    /// Numbers both regions and batches.
    count: u64,
}

/// Adds a batch's transfer, at the end that is to receive its bytes or at the other.
fn open(id: TransferId, peer: Rank, payload: Payload, is_sink: bool, cx: &mut Context) {
    if is_sink {
        let all = 0..payload.len();
        cx.transfers.expect(id, payload, usize::MAX, &mut cx.links);
        cx.transfers.fetch(id, peer, all, Descriptor::new(), &mut cx.links);
    } else {
        cx.transfers.hold(id, payload);
        cx.transfers.add_reader(id, peer, 0);
    }
}

impl Regions {
    /// Takes the tensors, unless it fails.
    pub fn expose(&mut self, tensors: &mut Vec<Tensor>, is_writable: bool) -> Result<u64> {
        Error::check_limit(self.regions.len() + 1, limits::EXPOSURES, "regions")?;
        let exposed = Exposed::open(tensors, is_writable)?;
        self.count += 1;
        self.regions.insert(self.count, Region { exposed, batches: 0, revoker: None });
        Ok(self.count)
    }

    pub fn waits(&self, cx: &Context) -> impl Iterator<Item = Waiting> {
        let revocations = self.regions.iter().filter_map(|(number, region)| {
            let revoker = region.revoker?;
            let initiators = self.serving.iter().filter_map(|(id, region)| match id {
                TransferId::Pages { initiator, .. } if region == number => Some(*initiator),
                _ => None,
            });
            Some(Waiting::new(revoker, OperationKind::Revoke, BTreeSet::from_iter(initiators)))
        });
        let batches = self.started.iter().map(|(&id, batch)| {
            Waiting::new(batch.op, OperationKind::Pages, [batch.owner])
                .with(cx.transfers.progress(id))
        });
        batches.chain(revocations)
    }

    pub fn held(&self) -> impl Iterator<Item = HeldRegion> {
        self.regions.values().map(|Region { exposed, batches, .. }| HeldRegion {
            bytes: exposed.byte_len() as u64,
            is_writable: exposed.is_writable(),
            batches: *batches as u64,
        })
    }

    pub fn exposed(&self, region: u64) -> &Exposed {
        &self.regions[&region].exposed
    }

    /// Refuses new batches, and gives the memory to `revoker` when those under way have ended.
    pub fn revoke(&mut self, region: u64, revoker: OpId, cx: &mut Context) {
        let entry = self.regions.get_mut(&region).expect("a region is revoked once");
        entry.revoker = Some(revoker);
        self.release(region, 0, cx);
    }

    fn release(&mut self, region: u64, batches: usize, cx: &mut Context) {
        let entry = self.regions.get_mut(&region).expect("a region outlives its batches");
        entry.batches -= batches;
        if entry.revoker.is_some()
            && entry.batches == 0
            && let Some(Region { exposed, revoker: Some(op), .. }) = self.regions.remove(&region)
        {
            let returned = |tensors| Outcome::ok(Some(tensors));
            cx.ops.finish(op, exposed.reclaim().map_or(Error::Shared.into(), returned));
        }
    }

    /// Starts a batch of at least one byte. `payload` is our side of it, from `exposed`.
    /// Returns the batch's number.
    pub fn start(
        &mut self,
        op: OpId,
        owner: Rank,
        batch: PageBatch,
        exposed: Exposed,
        payload: Payload,
        cx: &mut Context,
    ) -> u64 {
        self.count += 1;
        let number = self.count;
        let PageBatch { access, notification, .. } = batch;
        let Access { region, is_write, selection } = access;
        let id = TransferId::Pages { initiator: cx.me, number };
        cx.links.push(owner, &Frame::Access { number, region, is_write, selection });
        open(id, owner, payload, !is_write, cx);
        if is_write {
            cx.lend(op, id, None);
        }
        self.started
            .insert(id, Batch { op, owner, into: (!is_write).then_some(exposed), notification });
        number
    }

    /// Nobody will get the bytes of this read, so its owner must not be told to let go of them.
    /// Says whether the batch was still under way.
    pub fn silence(&mut self, number: u64, cx: &Context) -> bool {
        let batch = self.started.get_mut(&TransferId::Pages { initiator: cx.me, number });
        batch.map(|batch| batch.notification = None).is_some()
    }

    pub fn handle_access(
        &mut self,
        peer: Rank,
        number: u64,
        access: Access,
        cx: &mut Context,
    ) -> Result<(), Violation> {
        let id = TransferId::Pages { initiator: peer, number };
        let region = self.regions.get_mut(&access.region);
        let Some(region) = region.filter(|region| region.revoker.is_none() && !cx.is_closing)
        else {
            // A read's pull follows, and is refused like that of any transfer which we lack.
            if access.is_write {
                cx.links.push(peer, &Frame::Done { id, complete: false });
            }
            return Ok(());
        };
        let payload = region.exposed.payload(&access.selection, access.is_write).ok();
        let payload = payload.filter(|payload| payload.len() > 0 && !cx.transfers.contains(id));
        open(id, peer, payload.ok_or("a batch is not allowed by its region")?, access.is_write, cx);
        region.batches += 1;
        self.serving.insert(id, access.region);
        Ok(())
    }

    /// A batch has ended. If it was ours and has succeeded, it is returned for the engine to
    /// finish.
    pub fn handle_notice(
        &mut self,
        id: TransferId,
        notice: Notice,
        cx: &mut Context,
    ) -> Option<Landed> {
        let is_complete =
            matches!(notice, Notice::Progress | Notice::ReaderDone { complete: true, .. });
        self.end(id, cx);
        let Batch { op, owner, into, notification } = self.started.remove(&id)?;
        let is_read = into.is_some();
        cx.ops.set_aside(op, into.and_then(Exposed::reclaim).into());
        if let Notice::Failed(error) = notice {
            cx.ops.finish(op, *error);
        } else if !is_complete {
            let stale = Err(Error::StaleHandle { peer: owner });
            cx.ops.finish(op, cx.links.check_staying(owner).and(stale));
        }
        is_complete.then_some(Landed { op, owner, is_read, notification })
    }

    /// A peer's batch holds up its region's revocation until the last read has ended.
    fn end(&mut self, id: TransferId, cx: &mut Context) {
        cx.transfers.discard(id, &mut cx.links);
        if !cx.transfers.contains(id)
            && let Some(region) = self.serving.remove(&id)
        {
            self.release(region, 1, cx);
        }
    }

    /// Fails the batches that peers have under way in a region that is being revoked.
    pub fn cut_off(&mut self, region: u64, cx: &mut Context) {
        let batches = self.serving.iter().filter(|(_, of)| **of == region);
        for id in Vec::from_iter(batches.map(|(&id, _)| id)) {
            self.end(id, cx);
        }
    }

    /// Fails a batch of ours.
    pub fn fail(&mut self, id: TransferId, error: Error, cx: &mut Context) {
        if let Some(Batch { op, into, .. }) = self.started.remove(&id) {
            cx.transfers.discard(id, &mut cx.links);
            cx.ops.finish(op, Outcome::failed(error, into.and_then(Exposed::reclaim)));
        }
    }

    /// Fails every batch, ours and our peers'.
    pub fn close(&mut self, cx: &mut Context) {
        for id in Vec::from_iter(self.started.keys().copied()) {
            self.fail(id, Error::Closed, cx);
        }
        for id in Vec::from_iter(self.serving.keys().copied()) {
            self.end(id, cx);
        }
    }
}
