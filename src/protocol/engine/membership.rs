//! Who has which number, and what is kept of a peer that has gone.
//!
//! A rank of the job keeps its place and its lost link, so those are bounded by the job's size. An
//! outsider is forgotten a moment after it is lost.

use std::sync::Arc;

use super::Engine;
use crate::{
    Error, Loss, Rank, Result, limits,
    protocol::{
        Member, Roster, is_outsider,
        keyed::outbox::Outbox,
        link::{Link, Timing},
    },
};

impl Engine {
    pub fn roster(&self) -> &Arc<Roster> {
        &self.cx.links.roster
    }

    /// Those in the roster, apart from outsiders that are lost.
    pub fn ranks(&self) -> Vec<Rank> {
        let known = self.roster().iter().map(|(peer, _)| peer);
        known.filter(|&peer| !is_outsider(peer) || self.cx.links.may_reach(peer)).collect()
    }

    /// Ourselves, and the peers that are not known to be lost or leaving.
    pub fn present(&self) -> Vec<Rank> {
        let is_gone =
            |link: &Link| link.lost.is_some() || link.is_peer_closing || link.has_said_bye;
        let known = self.roster().iter().map(|(peer, _)| peer);
        known.filter(|&peer| !self.cx.links.get(peer).is_some_and(is_gone)).collect()
    }

    /// Whether anything is kept for an outsider.
    #[cfg(test)]
    pub fn has_outsiders(&self) -> bool {
        self.roster().outsiders().len() > 0 || self.mailboxes.0.keys().copied().any(is_outsider)
    }

    #[cfg(test)]
    pub fn check_peer_stays(&mut self, peer: Rank) -> Result<()> {
        self.cx.links.check_staying(peer)
    }

    /// Takes the word of the job's hub, which alone knows who has a seat now. All that was under
    /// way with a predecessor there fails.
    pub fn admit(&mut self, member: Member) -> Result<()> {
        let member = member.checked()?;
        let is_predecessor =
            |known: &Member| known.seat == member.seat && known.incarnation != member.incarnation;
        let rank = member.seat.rank;
        let peer =
            if rank != self.cx.me && self.roster().get(rank).is_some_and(|it| is_predecessor(it)) {
                self.replace(rank, member, Loss::Replaced);
                rank
            } else {
                self.meet(member)?
            };
        self.note_arrival(peer);
        Ok(())
    }

    /// Our number for `member`, of whom we may never have heard. An outsider that we have lost gets
    /// a new one.
    ///
    /// If another node has its seat, we cannot tell which is the later. The number is then that
    /// one's, until the hub says otherwise.
    pub(super) fn meet(&mut self, member: Member) -> Result<Rank> {
        let member = member.checked()?;
        match self.roster().find(member.seat.rank, member.incarnation) {
            Some(peer) if is_outsider(peer) && self.is_lost(peer) => self.forget(peer, Loss::Left),
            Some(peer) => return Ok(peer),
            None => {}
        }
        if let Some(rank) = self.roster().rank_in_job(&member) {
            let holder = self.roster().get(rank);
            if holder.is_some_and(|holder| holder.seat == member.seat) {
                return Ok(rank);
            }
            if rank != self.cx.me && (holder.is_none() || self.is_lost(rank)) {
                self.replace(rank, member, Loss::Replaced);
                return Ok(rank);
            }
        }
        self.add_outsider(member)
    }

    pub(super) fn add_outsider(&mut self, member: Member) -> Result<Rank> {
        let count = self.roster().outsiders().len();
        Error::check_limit(count + 1, limits::OUTSIDERS, "peers beyond the job at once")?;
        let peer = self.cx.links.roster_mut().new_number();
        self.cx.links.insert(peer, member);
        self.news.note_stranger(peer);
        Ok(peer)
    }

    pub(super) fn is_lost(&self, peer: Rank) -> bool {
        self.cx.links.get(peer).is_some_and(|link| link.lost.is_some())
    }

    /// Gives a rank of the job to `member`, with a new link. That may be the node which has it now.
    pub(super) fn replace(&mut self, rank: Rank, member: Member, cause: Loss) {
        let predecessor = self.roster().get(rank).map(|known| known.incarnation);
        if predecessor.is_some() {
            self.forget(rank, cause);
        }
        if predecessor.is_some_and(|predecessor| predecessor != member.incarnation) {
            self.broadcasts.note_restart(rank);
        }
        self.cx.links.insert(rank, member);
        self.news.note_stranger(rank);
        if let Some((inbox, outbox)) = self.mailboxes.0.get_mut(&rank) {
            inbox.renew();
            *outbox = Outbox::new(rank);
        }
        self.versions.renew(rank, &mut self.cx);
        if self.versions.is_coordinator() {
            self.cx.links.open(rank);
        }
    }

    /// Loses `peer` for that `cause`, unless it is lost already, and drops what it has told us.
    pub(super) fn forget(&mut self, peer: Rank, cause: Loss) {
        self.cx.links.lose(peer, cause);
        self.react();
        self.finish_calls();
        // A successor numbers its transfers as this one did, so none of those may linger.
        self.cx.transfers.expire_reads(std::time::Duration::ZERO, &mut self.cx.links);
        self.react();
        self.cx.links.remove(peer);
        self.cx.ended.forget(peer);
        self.broadcasts.forget(peer);
        self.versions.forget(peer);
        self.news.forget(peer);
    }

    /// Forgets the outsiders that are lost, or that have no link and are in no group.
    pub(super) fn sweep_outsiders(&mut self) {
        let is_unused = |&(peer, member): &(Rank, &Arc<Member>)| match self.cx.links.get(peer) {
            Some(link) => link.is_over(),
            None => Arc::strong_count(member) == 1,
        };
        let unused = Vec::from_iter(self.roster().outsiders().filter(is_unused).map(|it| it.0));
        for &peer in &unused {
            self.forget(peer, Loss::Left);
        }
        if !unused.is_empty() {
            self.cx.links.timing = Timing::new(self.roster());
        }
        self.broadcasts.sweep_groups(&self.cx.links.roster);
        self.sweep_mailboxes();
    }

    /// What a forgotten peer has sent can still be received, while there is room to keep it.
    fn sweep_mailboxes(&mut self) {
        let roster = &self.cx.links.roster;
        let mut leftovers = Vec::new();
        self.mailboxes.0.retain(|&peer, (inbox, outbox)| {
            if roster.get(peer).is_some() {
                return true;
            }
            *outbox = Outbox::new(peer);
            leftovers.extend(inbox.leftovers().map(|bytes| (peer, bytes)));
            !inbox.is_empty()
        });
        let mut total: usize = leftovers.iter().map(|(_, bytes)| bytes).sum();
        leftovers.sort_unstable();
        for (peer, bytes) in leftovers {
            if total <= limits::LEFTOVERS {
                break;
            }
            self.discard_unreceived(peer);
            total -= bytes;
        }
    }
}
