//! The reader's side of bytes that cannot be read into their place. They land in a bounce slot, from
//! which a job scatters them. A neighbour's are scattered from where they lie.

use std::ops::Range;

use super::{
    Transfers,
    fetch::{Checking, State},
    slots::Slot,
};
use crate::{
    Rank,
    protocol::{
        jobs::{JobHandle, Purpose},
        link::links::Links,
        wire::frame::TransferId,
    },
    tensor::Task,
};

/// The slots that reads from one peer can tie up: as many bytes as four paths have in flight.
pub(super) const BOUNCE_SLOTS: usize = 64;

/// The jobs that a transfer has for one neighbour's memory: enough to keep every copier busy.
pub(super) const MAPPED_SCATTERS: usize = 16;

pub(super) struct Scatter {
    pub range: Range<usize>,
    checking: Checking,
    job: JobHandle,
    /// Unless the bytes lie in the holder's.
    _slot: Option<Slot>,
}

impl Transfers {
    /// The bytes of `range` have come from `peer`, and are in `slot`.
    pub(super) fn start_scatter(
        &mut self,
        id: TransferId,
        peer: Rank,
        range: Range<usize>,
        slot: Slot,
        checking: Checking,
    ) {
        self.bounced_bytes += range.len() as u64;
        let task = self.table[&id].payload.scatter_task(range.start, slot.span.clone());
        self.run_scatter(id, peer, range, task, Some(slot), checking);
    }

    pub(super) fn run_scatter(
        &mut self,
        id: TransferId,
        peer: Rank,
        range: Range<usize>,
        task: Task,
        slot: Option<Slot>,
        checking: Checking,
    ) {
        let job = self.jobs.start(Purpose::Scatter { id, source: peer }, task);
        let source = self.source(id, peer);
        assert!(source.state == State::Reading, "an attempt that has ended writes nothing");
        source.scatters.push(Scatter { range, checking, job, _slot: slot });
    }

    /// Bytes for a GPU have come in a frame. Their holder sends them as fast as it can, so those
    /// that find no slot are asked for again when our jobs have caught up.
    pub(super) fn scatter_inline(
        &mut self,
        id: TransferId,
        peer: Rank,
        offset: usize,
        bytes: &[u8],
        checking: Checking,
    ) {
        let count = &self.lanes.entry(peer).or_default().bounce_slots;
        let transfer = self.table.get_mut(&id).expect("it awaits these bytes");
        let source = transfer.sources.get_mut(&peer).expect("it awaits them from there");
        let range = offset..offset + bytes.len();
        let has_room = self.slots.has_room(&transfer.payload, count, BOUNCE_SLOTS);
        if !has_room && !source.scatters.is_empty() {
            source.missed.insert(range);
            return;
        }
        match self.slots.allocate(&transfer.payload, bytes.len(), count) {
            Ok(mut slot) => {
                let taken = offset..offset + slot.span.len();
                source.missed.insert(taken.end..range.end);
                slot.span.fill(&bytes[..taken.len()]);
                self.start_scatter(id, peer, taken, slot, checking);
            }
            Err(error) => self.fail(id, error),
        }
    }

    /// Takes in the bytes from `peer` that jobs have put in place.
    pub(super) fn finish_scatters(&mut self, id: TransferId, peer: Rank, links: &mut Links) {
        while let Some(source) = self.table.get_mut(&id).and_then(|it| it.sources.get_mut(&peer))
            && let Some(index) = source.scatters.iter().position(|it| it.job.has_succeeded())
        {
            let Scatter { range, checking, .. } = source.scatters.swap_remove(index);
            if source.scatters.is_empty() {
                source.pull_missed(peer, links);
            }
            self.arrived(id, peer, range, checking, links);
        }
    }
}
