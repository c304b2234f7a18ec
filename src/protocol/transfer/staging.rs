//! The holder's side of bytes that cannot be read where they lie: strided tensors, runs of tiny
//! ones, and memory that no rail can expose.
//!
//! A job gathers them into a slot, which is granted in their place. The reader checks a slot's bytes
//! as soon as it has them, and that frees the slot. Bytes of a GPU pass through a slot even if they
//! go on in a frame.

use std::ops::Range;

use super::{Transfers, ranges::Ranges, serve::Reader, slots::Slot};
use crate::{
    Rank,
    protocol::{
        jobs::JobHandle,
        link::links::Links,
        wire::frame::{Descriptor, Frame, TransferId},
    },
};

/// The slots that one reader can tie up: as many bytes as a path has in flight.
pub(super) const STAGED_SLOTS: usize = 16;

pub(super) struct Staged {
    range: Range<usize>,
    pub slot: Slot,
    /// Until the slot is granted: the job that fills it, and where it is unless it goes in a frame.
    gathering: Option<(JobHandle, Option<Descriptor>)>,
    /// What the reader may still want from it.
    unread: Ranges,
}

impl Staged {
    pub fn new(
        range: Range<usize>,
        slot: Slot,
        job: JobHandle,
        descriptor: Option<Descriptor>,
    ) -> Self {
        let unread = Ranges::from(range.clone());
        Self { range, slot, gathering: Some((job, descriptor)), unread }
    }
}

impl Reader {
    /// The reader has these bytes, or has asked for them another way.
    pub fn release_slots(&mut self, range: &Range<usize>) {
        self.staged.retain_mut(|staged| {
            staged.unread.remove(range);
            !staged.unread.is_empty()
        });
    }

    /// Stops copying from the payload. Slots that have been granted stay, as reads may be under way.
    pub fn cancel_gathers(&mut self) {
        self.staged.retain(|staged| staged.gathering.is_none());
    }
}

impl Transfers {
    /// Grants the slots that have been filled for `peer`.
    pub(super) fn grant_gathered(&mut self, id: TransferId, peer: Rank, links: &mut Links) {
        let Some(transfer) = self.table.get_mut(&id) else { return };
        let Some(reader) = transfer.readers.get_mut(&peer) else { return };
        let attempt = reader.attempt;
        reader.staged.retain_mut(|Staged { range, slot, gathering, .. }| {
            match gathering.take_if(|(job, _)| job.has_succeeded()) {
                None => true,
                Some((_, Some(descriptor))) => {
                    let range = range.clone();
                    links.push(peer, &Frame::Grant { attempt, range, descriptor, is_slot: true });
                    true
                }
                Some((_, None)) => {
                    let frame = Frame::Bytes { attempt, offset: range.start, is_confirmed: false };
                    links.open(peer).push(&frame, |tail| slot.span.append_to(tail));
                    false
                }
            }
        });
    }
}
