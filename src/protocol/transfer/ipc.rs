//! The reader's side of CUDA IPC: a job copies from a neighbour's slot, and no rail takes part.

use std::{ops::Range, sync::Arc};

use super::{Transfers, fetch::Checking};
use crate::{
    DevicePath, Loss, Rank,
    memory::{GpuSlots, Import},
    protocol::{
        link::links::Links,
        wire::frame::{Attempt, Violation},
    },
};

impl Transfers {
    /// The bytes of `range` lie at `offset` among the peer's slots.
    pub(super) fn handle_ipc_grant(
        &mut self,
        peer: Rank,
        attempt: Attempt,
        range: Range<usize>,
        offset: usize,
        links: &mut Links,
    ) -> Result<(), Violation> {
        let is_inside = offset.checked_add(range.len()).is_some_and(|end| end <= GpuSlots::LEN);
        let import =
            self.import(peer, links).filter(|_| is_inside).ok_or("a bad grant of a GPU slot")?;
        let Some(transfer) = self.awaiting(peer, attempt, &range)? else { return Ok(()) };
        if transfer.relocating.is_some() {
            self.source(attempt.id, peer).missed.insert(range);
            return Ok(());
        }
        let task = transfer.payload.import_task(range.clone(), import, offset);
        let link = links.open(peer);
        link.bytes_imported += range.len() as u64;
        link.direct_bytes += range.len() as u64;
        self.run_scatter(attempt.id, peer, range, task, None, Checking::AtOnce);
        Ok(())
    }

    fn import(&mut self, peer: Rank, links: &Links) -> Option<Arc<Import>> {
        let lane = self.lanes.entry(peer).or_default();
        if lane.import.is_none() && links.roster.device_path(peer) == DevicePath::Ipc {
            let handle = links.roster.member(peer).ipc_handle.as_ref()?;
            lane.import = Import::new(self.slots.pool.gpu_slots()?, handle).map(Arc::new);
        }
        lane.import.clone()
    }

    /// Gives up on a peer whose slots cannot be mapped, as when it has died. Says whether it has.
    pub(super) fn lose_if_unmapped(&self, peer: Rank, links: &mut Links) -> bool {
        let import = self.lanes.get(&peer).and_then(|lane| lane.import.as_ref());
        let Some(error) = import.and_then(|import| import.failure()) else { return false };
        let why = format!("its GPU memory cannot be mapped for RAILCAST_CUDA_IPC: {error}");
        links.lose(peer, Loss::Disconnected(why));
        true
    }
}
