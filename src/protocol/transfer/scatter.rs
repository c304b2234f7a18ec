//! The reader's side of bytes that cannot be read into their place. They land in a bounce slot, from
//! which a job scatters them.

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
};

/// The slots that reads from one peer can tie up: as many bytes as four paths have in flight.
pub(super) const BOUNCE_SLOTS: usize = 64;

pub(super) struct Scatter {
    pub range: Range<usize>,
    checking: Checking,
    job: JobHandle,
    _slot: Slot,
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
        let transfer = self.table.get_mut(&id).expect("a transfer outlives its reads");
        let source = transfer.sources.get_mut(&peer).expect("a source outlives its reads");
        assert!(source.state == State::Reading, "an attempt that has ended writes nothing");
        self.bounced_bytes += range.len() as u64;
        let task = transfer.payload.scatter_task(range.start, slot.span.clone());
        let job = self.jobs.start(Purpose::Scatter { id, source: peer }, task);
        source.scatters.push(Scatter { range, checking, job, _slot: slot });
    }

    /// Takes in the bytes from `peer` that jobs have put in place.
    pub(super) fn finish_scatters(&mut self, id: TransferId, peer: Rank, links: &mut Links) {
        while let Some(source) = self.table.get_mut(&id).and_then(|it| it.sources.get_mut(&peer))
            && let Some(index) = source.scatters.iter().position(|it| it.job.is_finished())
        {
            let Scatter { range, checking, .. } = source.scatters.swap_remove(index);
            self.arrived(id, peer, range, checking, links);
        }
    }
}
