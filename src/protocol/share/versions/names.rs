//! Whom to ask for each name.
//!
//! A coordinator announces its names to all that it knows. It cannot know the outsiders that have
//! connected to another publisher, so that one passes the name on. A coordinator that is lost cannot
//! say so, so its peers tell those who come later. Their fetches then fail as everybody else's do,
//! and do not wait for it.
//!
//! An outsider has no rank by which to know it again, or to know that it was going to publish. So a
//! fetch never waits past a loss that may have been its publisher's, unless the caller knows of it.

use std::collections::BTreeSet;

use smol_str::SmolStr;

use crate::{
    Error, Loss, Rank, Result,
    protocol::{
        Context, Map, is_outsider,
        wire::{frame::Frame, versions::VersionFrame},
    },
};

/// How many names of lost outsiders are remembered. Fetches of those that are not wait for a version.
const LOST_NAMES: usize = 1024;

#[derive(Default)]
pub(super) struct Names {
    /// Who last announced each.
    coordinators: Map<SmolStr, Coordinator>,
    /// That of the last outsider to go. The roster keeps no trace of it.
    last_departure: Option<Error>,
    /// How many outsiders the caller has got to know.
    arrivals: u64,
    /// Those that are still there, each with its place in that count.
    newcomers: Map<Rank, u64>,
    /// Those of them that the caller has connected to.
    called: BTreeSet<Rank>,
    unhandled_loss: Option<UnhandledLoss>,
}

/// The loss of a peer that the caller had connected to. It is handled when the caller connects again,
/// reads that departure, or gets a new peer after a fetch has failed.
struct UnhandledLoss {
    peer: Rank,
    error: Error,
    has_failed_a_fetch: bool,
}

struct Coordinator {
    rank: Rank,
    incarnation: u64,
    /// Whether we have lost it, or been told that another rank has.
    is_lost: bool,
    /// Whether the caller has had a chance to react to that.
    is_loss_known: bool,
    /// Whether we publish a part under it.
    is_ours: bool,
    /// How many outsiders had arrived when we heard of it.
    arrivals: u64,
}

impl Coordinator {
    fn new(rank: Rank, arrivals: u64, cx: &Context) -> Self {
        let incarnation = cx.links.roster.get(rank).map_or(0, |member| member.incarnation);
        Self { rank, incarnation, is_lost: false, is_loss_known: false, is_ours: false, arrivals }
    }

    /// What `peer` must hear of it from us. We do not speak for an outsider that we only fetch from.
    fn report(&self, name: &SmolStr, peer: Rank) -> Option<Frame> {
        let Self { rank, incarnation, is_lost, is_ours, .. } = *self;
        let name = name.clone();
        let frame = if is_lost && (is_ours || !is_outsider(rank)) {
            VersionFrame::PublisherLost { name, publisher: rank, incarnation }
        } else if is_ours && peer != rank && (is_outsider(peer) || is_outsider(rank)) {
            VersionFrame::Publishes { name, coordinator: rank }
        } else {
            return None;
        };
        Some(Frame::Version(frame))
    }

    fn report_to(&self, peers: Vec<Rank>, name: &SmolStr, cx: &mut Context) {
        for peer in peers {
            if let Some(frame) = self.report(name, peer) {
                cx.links.push(peer, &frame);
            }
        }
    }
}

impl Names {
    pub fn coordinator(&self, name: &str) -> Option<Rank> {
        self.coordinators.get(name).map(|coordinator| coordinator.rank)
    }

    /// Whether the coordinator of `name` is lost, and a later peer may be its successor. That can be
    /// any outsider, since those have no rank to be known by. A rank of the job has such a successor
    /// only if we `expect_arrivals`.
    pub fn awaits_successor(&self, name: &str, expect_arrivals: bool) -> bool {
        self.coordinators.get(name).is_some_and(|it| {
            it.is_lost
                && (expect_arrivals || (is_outsider(it.rank) && it.is_loss_known))
                && self.newcomers.values().any(|&place| place > it.arrivals)
        })
    }

    /// Fails if nobody publishes `name`, and a peer that the caller may have expected to is lost.
    pub fn check_expected(&self, name: &str) -> Result<()> {
        let has_publisher = self.coordinators.get(name).is_some_and(|it| !it.is_lost);
        match &self.unhandled_loss {
            Some(loss) if !has_publisher => Err(loss.error.clone()),
            _ => Ok(()),
        }
    }

    /// The caller connects, as it does to recover from a loss.
    pub fn handle_connect(&mut self, peer: Rank) {
        if is_outsider(peer) {
            self.called.insert(peer);
        }
        self.unhandled_loss = None;
        for coordinator in self.coordinators.values_mut() {
            coordinator.is_loss_known = coordinator.is_lost;
        }
    }

    /// A fetch of `name` has failed.
    pub fn note_failure(&mut self, name: &str) {
        if let Some(loss) = &mut self.unhandled_loss {
            loss.has_failed_a_fetch = true;
        }
        if let Some(coordinator) = self.coordinators.get_mut(name) {
            coordinator.is_loss_known = coordinator.is_lost;
        }
    }

    /// The caller has read that `peer` has gone.
    pub fn note_departure_read(&mut self, peer: Rank) {
        self.unhandled_loss.take_if(|loss| loss.peer == peer);
        for coordinator in self.coordinators.values_mut().filter(|it| it.rank == peer) {
            coordinator.is_loss_known = coordinator.is_lost;
        }
    }

    pub fn handle_arrival(&mut self, peer: Rank) {
        if is_outsider(peer) {
            self.arrivals += 1;
            self.newcomers.insert(peer, self.arrivals);
            self.unhandled_loss.take_if(|loss| loss.has_failed_a_fetch);
        }
    }

    /// Keeps a link to the lowest rank that is left, which knows the most of lost publishers. Fails if
    /// we had peers and all have gone, since none is left to publish.
    pub fn listen(&self, cx: &mut Context) -> Result<()> {
        let mut first_loss = None;
        for peer in cx.links.roster.peers() {
            match cx.links.check_staying(peer) {
                Ok(()) => return Ok(()),
                Err(error) => first_loss.get_or_insert(error),
            };
        }
        first_loss.or(self.last_departure.clone()).map_or(Ok(()), Err)
    }

    /// Tells every member that we coordinate `name`, unless they know.
    pub fn announce(&mut self, name: &SmolStr, cx: &mut Context) {
        if self.coordinator(name) == Some(cx.me) {
            return;
        }
        let frame = VersionFrame::Publishes { name: name.clone(), coordinator: cx.me };
        let frame = Frame::Version(frame);
        for peer in cx.links.roster.peers() {
            cx.links.push(peer, &frame);
        }
        self.handle_publishes(cx.me, name.clone(), cx);
    }

    /// The coordinator of `name` has a part from us, so we vouch for it from now on.
    pub fn pass_on(&mut self, name: &SmolStr, rank: Rank, cx: &mut Context) {
        if let Some(coordinator) = self.coordinators.get_mut(name)
            && coordinator.rank == rank
            && rank != cx.me
            && !std::mem::replace(&mut coordinator.is_ours, true)
        {
            coordinator.report_to(cx.links.roster.peers(), name, cx);
        }
    }

    /// We have lost the coordinator of a name that we publish. Tells every member, unless they know.
    pub fn announce_loss(&mut self, name: &SmolStr, rank: Rank, cx: &mut Context) {
        let is_news =
            |known: &Coordinator| known.rank == rank && is_outsider(rank) && !known.is_ours;
        if self.coordinators.get(name).is_none_or(is_news) {
            let lost = Coordinator {
                is_lost: true,
                is_ours: true,
                ..Coordinator::new(rank, self.arrivals, cx)
            };
            lost.report_to(cx.links.roster.peers(), name, cx);
            self.coordinators.insert(name.clone(), lost);
        }
    }

    pub fn handle_publishes(&mut self, rank: Rank, name: SmolStr, cx: &Context) {
        if self.coordinators.get(&name).is_none_or(|known| known.rank != rank || known.is_lost) {
            self.coordinators.insert(name, Coordinator::new(rank, self.arrivals, cx));
        }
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
            let lost = Coordinator {
                incarnation,
                is_lost: true,
                ..Coordinator::new(rank, self.arrivals, cx)
            };
            self.coordinators.entry(name).or_insert(lost);
        }
    }

    pub fn handle_departure(&mut self, peer: Rank, error: &Error, cx: &mut Context) {
        if is_outsider(peer) {
            self.last_departure = Some(error.clone());
            self.newcomers.remove(&peer);
            let is_dismissed = matches!(error, Error::PeerLost { cause: Loss::Dismissed, .. });
            if self.called.remove(&peer) && !is_dismissed {
                self.unhandled_loss =
                    Some(UnhandledLoss { peer, error: error.clone(), has_failed_a_fetch: false });
            }
            let is_left_over = |it: &Coordinator| it.is_lost && is_outsider(it.rank);
            if self.coordinators.values().filter(|it| is_left_over(it)).count() > LOST_NAMES {
                self.coordinators.retain(|_, it| !is_left_over(it));
            }
        }
        for (name, coordinator) in &mut self.coordinators {
            if coordinator.rank == peer && !coordinator.is_lost {
                coordinator.is_lost = true;
                let linked = cx.links.by_peer().map(|(peer, _)| peer).collect();
                coordinator.report_to(linked, name, cx);
            }
        }
    }

    /// What a new peer must be told.
    pub fn reports(&self, peer: Rank) -> impl Iterator<Item = Frame> {
        self.coordinators.iter().filter_map(move |(name, it)| it.report(name, peer))
    }

    /// Forgets what a process published, now that another has its rank.
    pub fn forget(&mut self, peer: Rank) {
        self.coordinators.retain(|_, coordinator| coordinator.rank != peer);
    }
}
