//! Processes that come after the job has started.

use std::{sync::Arc, time::Duration};

use super::Engine;
use crate::{
    Error, Loss, Rank, Result,
    protocol::{Flush, Member, Roster, Wire, keyed::outbox::Outbox},
};

impl Engine {
    pub fn roster(&self) -> &Arc<Roster> {
        &self.cx.links.roster
    }

    /// Makes `member` the process of that rank, and says whether that is news. All that was under
    /// way with its predecessor fails.
    pub fn admit(
        &mut self,
        rank: Rank,
        member: Member,
        now: Duration,
        wire: &mut impl Wire,
    ) -> Result<bool> {
        if self.roster().get(rank).is_some_and(|known| known.incarnation == member.incarnation) {
            return Ok(false);
        } else if rank == self.cx.me {
            return Err(Error::Invalid(format!("another process has this one's rank, {rank}")));
        }
        if self.replaced.contains(&member.incarnation) {
            return Err(Error::PeerLost { peer: rank, cause: Loss::Replaced });
        }
        let mut roster = Roster::clone(self.roster());
        roster.insert(rank, member)?;
        let predecessor = self.roster().get(rank).map(|old| old.incarnation);
        if let Some(predecessor) = predecessor {
            self.replaced.insert(predecessor);
        }
        if self.cx.links.is_open(rank) {
            self.cx.links.lose(rank, Loss::Replaced);
            self.flush(now, Flush::Everything, wire);
        }
        // The new process numbers its transfers as the old one did, so none of those may linger.
        self.cx.transfers.expire_reads(Duration::ZERO, &mut self.cx.links);
        self.react();
        let roster = Arc::new(roster);
        wire.renew(rank, roster.clone());
        self.cx.links.renew(rank, roster);
        if let Some((inbox, outbox)) = self.mailboxes.0.get_mut(&rank) {
            inbox.renew();
            *outbox = Outbox::new(rank);
        }
        self.cx.ended.forget(rank);
        if predecessor.is_some() {
            self.broadcasts.forget(rank);
        }
        self.versions.renew(rank, &mut self.cx);
        if self.versions.is_coordinator() {
            self.cx.links.open(rank);
        }
        Ok(true)
    }
}
