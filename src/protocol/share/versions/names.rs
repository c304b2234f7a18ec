//! Whom to ask for each name.
//!
//! A coordinator announces its names itself. One that is lost cannot, so its peers tell those who
//! come later. Their fetches then fail as everybody else's do, and do not wait for it.

use smol_str::SmolStr;

use crate::{
    Rank, Result,
    protocol::{
        Context, Map,
        wire::{frame::Frame, versions::VersionFrame},
    },
};

/// Who last announced each name.
#[derive(Default)]
pub(super) struct Names(Map<SmolStr, Coordinator>);

struct Coordinator {
    rank: Rank,
    incarnation: u64,
    /// Whether we have lost it, or been told that another rank has.
    is_lost: bool,
}

impl Coordinator {
    fn loss(&self, name: &SmolStr) -> Frame {
        let Self { rank: publisher, incarnation, .. } = *self;
        Frame::Version(VersionFrame::PublisherLost { name: name.clone(), publisher, incarnation })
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

fn push_to_members(frame: &Frame, cx: &mut Context) {
    let roster = cx.links.roster.clone();
    for (peer, _) in roster.iter().filter(|(rank, _)| *rank != roster.me) {
        cx.links.push(peer, frame);
    }
}

impl Names {
    pub fn coordinator(&self, name: &str) -> Option<Rank> {
        self.0.get(name).map(|coordinator| coordinator.rank)
    }

    /// Tells every member that we coordinate `name`, unless they know.
    pub fn announce(&mut self, name: &SmolStr, cx: &mut Context) {
        if self.coordinator(name) == Some(cx.me) {
            return;
        }
        push_to_members(&Frame::Version(VersionFrame::Publishes { name: name.clone() }), cx);
        self.handle_publishes(cx.me, name.clone(), cx);
    }

    /// Tells every member that `name` has lost its coordinator, if that never announced it.
    pub fn announce_loss(&mut self, name: &SmolStr, rank: Rank, cx: &mut Context) {
        if self.0.contains_key(name) {
            return;
        }
        let incarnation = cx.links.roster.member(rank).incarnation;
        let coordinator = Coordinator { rank, incarnation, is_lost: true };
        push_to_members(&coordinator.loss(name), cx);
        self.0.insert(name.clone(), coordinator);
    }

    pub fn handle_publishes(&mut self, rank: Rank, name: SmolStr, cx: &Context) {
        let incarnation = cx.links.roster.member(rank).incarnation;
        self.0.insert(name, Coordinator { rank, incarnation, is_lost: false });
    }

    pub fn handle_publisher_lost(
        &mut self,
        name: SmolStr,
        rank: Rank,
        incarnation: u64,
        cx: &Context,
    ) {
        let is_replaced = cx.links.roster.get(rank).is_some_and(|it| it.incarnation != incarnation);
        if !is_replaced && rank != cx.me {
            self.0.entry(name).or_insert(Coordinator { rank, incarnation, is_lost: true });
        }
    }

    pub fn handle_departure(&mut self, peer: Rank, cx: &mut Context) {
        for (name, coordinator) in &mut self.0 {
            if coordinator.rank == peer && !coordinator.is_lost {
                coordinator.is_lost = true;
                cx.links.push_to_all(&coordinator.loss(name));
            }
        }
    }

    /// What a new peer must be told.
    pub fn losses(&self) -> impl Iterator<Item = Frame> {
        let lost = self.0.iter().filter(|(_, coordinator)| coordinator.is_lost);
        lost.map(|(name, coordinator)| coordinator.loss(name))
    }

    /// Forgets what a process published, now that another has its rank.
    pub fn forget(&mut self, peer: Rank) {
        self.0.retain(|_, coordinator| coordinator.rank != peer);
    }
}
