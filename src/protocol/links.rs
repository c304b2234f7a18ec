//! The links to all peers in use. Using a peer opens its link, and from then on it is watched.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use super::{
    Flush, Map, Roster, Route, Wire,
    frame::Frame,
    link::{Link, Timing},
};
use crate::{Error, Loss, Rank, Result};

pub(super) enum LinkEvent {
    Opened(Rank),
    /// The reads in flight on this route may never end.
    PathFailed(Route),
    Lost(Rank, Loss),
}

pub(super) struct Links {
    pub roster: Arc<Roster>,
    pub events: VecDeque<LinkEvent>,
    links: Map<Rank, Entry>,
    /// The links that may have something to send.
    awake: Vec<Rank>,
    pub timing: Timing,
    last_tick: Duration,
    retry_at: Option<Duration>,
}

struct Entry {
    link: Link,
    is_awake: bool,
}

impl Links {
    pub fn new(roster: Arc<Roster>) -> Self {
        let timing = Timing::new(&roster);
        Self {
            roster,
            events: VecDeque::new(),
            links: Map::default(),
            awake: Vec::new(),
            timing,
            last_tick: Duration::ZERO,
            retry_at: None,
        }
    }

    /// Takes a roster in which `peer` is a new process. Its predecessor must have been lost.
    pub fn renew(&mut self, peer: Rank, roster: Arc<Roster>) {
        (self.timing, self.roster) = (Timing::new(&roster), roster);
        self.links.remove(&peer);
        self.awake.retain(|&awake| awake != peer);
    }

    pub fn is_open(&self, peer: Rank) -> bool {
        self.links.contains_key(&peer)
    }

    /// The link to `peer`, which the next transmission will look at.
    pub fn open(&mut self, peer: Rank) -> &mut Link {
        let entry = self.links.entry(peer).or_insert_with(|| {
            self.events.push_back(LinkEvent::Opened(peer));
            Entry { link: Link::new(&self.roster, peer), is_awake: false }
        });
        if !std::mem::replace(&mut entry.is_awake, true) {
            self.awake.push(peer);
        }
        &mut entry.link
    }

    pub fn push(&mut self, peer: Rank, frame: &Frame) {
        self.open(peer).push(frame, |_| ());
    }

    pub fn push_to_all(&mut self, frame: &Frame) {
        for peer in Vec::from_iter(self.links.keys().copied()) {
            self.push(peer, frame);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Link> {
        self.links.values().map(|entry| &entry.link)
    }

    /// Fails if the peer is lost.
    pub fn check(&mut self, peer: Rank) -> Result<()> {
        let lost = self.open(peer).lost.clone();
        lost.map_or(Ok(()), |cause| Err(Error::PeerLost { peer, cause }))
    }

    /// Fails if the peer is lost or closing, and so will take nothing new.
    pub fn check_staying(&mut self, peer: Rank) -> Result<()> {
        let link = self.open(peer);
        let cause = link.lost.clone().or(link.is_peer_closing.then_some(Loss::Left));
        cause.map_or(Ok(()), |cause| Err(Error::PeerLost { peer, cause }))
    }

    pub fn lose(&mut self, peer: Rank, cause: Loss) {
        let link = self.open(peer);
        if link.lost.is_none() {
            link.lose(cause.clone());
            self.events.push_back(LinkEvent::Lost(peer, cause));
        }
    }

    /// Sends heartbeats and finds silent peers, if a tick is due. Returns the time that it counts.
    pub fn tick(&mut self, now: Duration, wire: &mut impl Wire) -> Option<Duration> {
        if now < self.last_tick + self.timing.tick {
            return None;
        }
        // A long gap means that we were the ones not running, and could have heard nobody.
        let elapsed = (now - self.last_tick).min(2 * self.timing.tick);
        self.last_tick = now;
        let (timing, roster) = (self.timing, self.roster.clone());
        for peer in Vec::from_iter(self.links.keys().copied()) {
            if let Err(cause) = self.open(peer).tick(elapsed, timing, &roster, wire) {
                self.lose(peer, cause);
            }
        }
        Some(elapsed)
    }

    pub fn transmit(&mut self, now: Duration, flush: Flush, wire: &mut impl Wire) {
        let mut dead = Vec::new();
        self.retry_at = None;
        self.awake.retain(|&peer| {
            let Entry { link, is_awake } = self.links.get_mut(&peer).expect("an awake link exists");
            let retry_at = link.transmit(now, flush, wire);
            self.retry_at = self.retry_at.into_iter().chain(retry_at).min();
            for path in &mut link.paths.tried {
                if std::mem::take(&mut path.is_newly_failed) {
                    self.events.push_back(LinkEvent::PathFailed(path.route));
                }
            }
            if link.paths.are_dead() && link.lost.is_none() {
                dead.extend(link.paths.trouble().map(|why| (peer, why.clone())));
            }
            *is_awake = retry_at.is_some();
            *is_awake
        });
        for (peer, why) in dead {
            self.lose(peer, Loss::Disconnected(why));
        }
    }

    /// When there is next something to do, if no message comes.
    pub fn deadline(&self) -> Duration {
        (self.last_tick + self.timing.tick).min(self.retry_at.unwrap_or(Duration::MAX))
    }
}
