//! A transfer of GPU memory begins when the work that its caller's stream had has ended.
//!
//! Until then it serves no pull and sends none. So it ties up no slot at either end, and holds up
//! no other transfer, however long that work takes.

use super::Transfers;
use crate::{
    protocol::{
        jobs::{JobHandle, Purpose},
        link::links::Links,
        wire::frame::TransferId,
    },
    tensor::{Payload, Task},
};

impl Transfers {
    pub(super) fn start_ordering(
        &mut self,
        id: TransferId,
        payload: &Payload,
    ) -> Option<JobHandle> {
        let fences = payload.fences();
        if fences.is_empty() {
            return None;
        }
        Some(self.jobs.start(Purpose::Order(id), Task::waiting_for(fences)))
    }

    pub(super) fn finish_ordering(&mut self, id: TransferId, links: &mut Links) {
        let Some(transfer) = self.table.get_mut(&id) else { return };
        if transfer.ordering.take_if(|job| job.has_succeeded()).is_none() {
            return;
        }
        for peer in Vec::from_iter(transfer.sources.keys().copied()) {
            self.settle_source(id, peer, links);
        }
        self.resume_pulls(id);
    }
}
