//! Who publishes each name.
//!
//! A publisher announces its names itself. One that is lost cannot, so its peers tell those who
//! come later. Their fetches then fail as everybody else's do, and do not wait for it.

use smol_str::SmolStr;

use super::Versions;
use crate::{
    Error, Loss, Rank, Result,
    protocol::{Context, wire::frame::Frame},
};

pub(super) struct Publisher {
    pub rank: Rank,
    incarnation: u64,
    /// Whether we have lost it, or been told that another rank has.
    is_lost: bool,
}

impl Publisher {
    /// Its rank, if it can be asked.
    pub fn check(&self, cx: &mut Context) -> Result<Rank> {
        if cx.links.roster.is_peer(self.rank) {
            cx.links.check_staying(self.rank)?;
        } else if self.rank != cx.me {
            return Err(Error::PeerLost { peer: self.rank, cause: Loss::Left });
        }
        Ok(self.rank)
    }

    fn loss(&self, name: &SmolStr) -> Frame {
        let name = name.clone();
        let publisher = self.rank;
        let incarnation = self.incarnation;
        Frame::PublisherLost { name, publisher, incarnation }
    }
}

/// Keeps a link to the lowest rank that is left, which knows the most of lost publishers. Fails if
/// we had peers and all have gone, since none is left to publish.
pub(super) fn listen(cx: &mut Context) -> Result<()> {
    let roster = cx.links.roster.clone();
    let mut first_loss = None;
    for (peer, _) in roster.iter().filter(|(rank, _)| *rank != roster.me) {
        match cx.links.check_staying(peer) {
            Ok(()) => return Ok(()),
            Err(error) => first_loss.get_or_insert(error),
        };
    }
    first_loss.map_or(Ok(()), Err)
}

impl Versions {
    pub fn handle_publishes(&mut self, peer: Rank, name: SmolStr, cx: &mut Context) {
        let incarnation = cx.links.roster.member(peer).incarnation;
        self.publishers.insert(name.clone(), Publisher { rank: peer, incarnation, is_lost: false });
        self.ask_all(|asking| asking.name == name, cx);
    }

    pub fn handle_publisher_lost(
        &mut self,
        name: SmolStr,
        rank: Rank,
        incarnation: u64,
        cx: &mut Context,
    ) {
        let is_replaced = cx.links.roster.get(rank).is_some_and(|it| it.incarnation != incarnation);
        if !is_replaced && rank != cx.me && !self.publishers.contains_key(&name) {
            self.publishers.insert(name.clone(), Publisher { rank, incarnation, is_lost: true });
            self.ask_all(|asking| asking.name == name, cx);
        }
    }

    /// The peer has gone. Fetches that know of no publisher may have been listening to it.
    pub(super) fn lose_publisher(&mut self, peer: Rank, cx: &mut Context) {
        for (name, publisher) in &mut self.publishers {
            if publisher.rank == peer && !publisher.is_lost {
                publisher.is_lost = true;
                cx.links.push_to_all(&publisher.loss(name));
            }
        }
        self.ask_all(|_| true, cx);
    }

    /// What a new peer must be told.
    pub fn lost_publishers(&self) -> impl Iterator<Item = Frame> {
        let lost = self.publishers.iter().filter(|(_, publisher)| publisher.is_lost);
        lost.map(|(name, publisher)| publisher.loss(name))
    }

    /// Forgets what a process published, now that another has its rank.
    pub fn forget(&mut self, peer: Rank) {
        self.publishers.retain(|_, publisher| publisher.rank != peer);
    }
}
