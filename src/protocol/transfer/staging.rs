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
    /// Until the slot is granted: the job that fills it, and what is to follow.
    gathering: Option<(JobHandle, Handover)>,
    /// What the reader may still want from it.
    unread: Ranges,
}

/// How a slot's bytes get to their reader.
pub(super) enum Handover {
    Read(Descriptor),
    Ipc { offset: usize },
    Frame,
}

impl Staged {
    pub fn new(range: Range<usize>, slot: Slot, job: JobHandle, handover: Handover) -> Self {
        let unread = Ranges::from(range.clone());
        Self { range, slot, gathering: Some((job, handover)), unread }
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
            let Some((_, handover)) = gathering.take_if(|(job, _)| job.has_succeeded()) else {
                return true;
            };
            let (range, link) = (range.clone(), links.open(peer));
            if slot.span.in_gpu_slots().is_some() {
                link.direct_bytes += range.len() as u64;
            }
            let grant = match handover {
                Handover::Read(descriptor) => {
                    Frame::Grant { attempt, range, descriptor, is_slot: true }
                }
                Handover::Ipc { offset } => Frame::IpcGrant { attempt, range, offset },
                Handover::Frame => {
                    let frame = Frame::Bytes { attempt, offset: range.start, is_confirmed: false };
                    link.push(&frame, |tail| slot.span.append_to(tail));
                    return false;
                }
            };
            link.push(&grant, |_| ());
            true
        });
    }
}
