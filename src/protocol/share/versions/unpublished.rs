//! Ends the wait for a name whose publisher may have died before it could say so.
//!
//! Nobody knows which founder of the job was going to publish, so any that has gone counts: one that
//! raises an exception closes its node as if all were well. Fetchers do not watch them all, which would
//! connect every pair. They ask the lowest rank that is left.

use std::time::Duration;

use super::{Versions, fetch::State};
use crate::{
    Error, Loss, Rank,
    protocol::{
        Context, is_outsider,
        wire::versions::{HoldingId, VersionFrame},
    },
};

impl Versions {
    /// A fetch first waits for half the peer timeout, so survivors have time to publish.
    pub(super) fn ask_for_losses(&mut self, elapsed: Duration, cx: &mut Context) {
        for (&holding, fetch) in &mut self.fetches {
            if !fetch.may_have_lost_its_publisher() {
                continue;
            }
            fetch.unheard_for += elapsed;
            if fetch.unheard_for < cx.links.timing.peer_timeout / 2 {
                continue;
            }
            fetch.unheard_for = Duration::ZERO;
            let lowest = founders(cx).into_iter().find(|&rank| cx.check_reachable(rank).is_ok());
            if let Some(lowest) = lowest {
                self.mail.send(lowest, VersionFrame::Unheard { holding }, cx);
            }
        }
    }

    /// Looking at the founders has them watched, so a later question may find what this does not.
    pub(super) fn handle_unheard(&mut self, asker: Rank, holding: HoldingId, cx: &mut Context) {
        let mut lost = founders(cx);
        lost.retain(|&rank| cx.check_reachable(rank).is_err());
        if let Some(&rank) = lost.iter().find(|&&rank| rank != asker) {
            self.mail.send(asker, VersionFrame::FounderLost { holding, rank }, cx);
        }
    }

    pub(super) fn handle_founder_lost(&mut self, id: HoldingId, rank: Rank, cx: &mut Context) {
        if self.fetches.get(&id).is_some_and(|fetch| fetch.may_have_lost_its_publisher()) {
            let why = "it has gone, and may have been about to publish this name".into();
            self.fail_fetch(id, Error::lost(rank, Loss::Disconnected(why)), cx);
        }
    }
}

impl super::Fetch {
    fn may_have_lost_its_publisher(&self) -> bool {
        self.coordinator.is_none()
            && matches!(self.state, State::Asking { expects_arrivals: false })
    }
}

fn founders(cx: &Context) -> Vec<Rank> {
    let job = cx.links.roster.iter().take_while(|&(rank, _)| !is_outsider(rank));
    job.filter(|(_, member)| member.seat.issuer.is_none()).map(|(rank, _)| rank).collect()
}
