//! The links to all peers in use. Using a peer opens its link, and from then on it is watched.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use super::{Link, Timing};
use crate::{
    Error, Loss, Rank, Result,
    protocol::{
        Flush, Roster, Route, StickyMap, Wire,
        wire::{frame::Frame, header::Kind},
    },
};

pub(crate) enum LinkEvent {
    Opened(Rank),
    /// The reads in flight on this route may never end.
    PathFailed(Route),
    Lost(Rank, Loss),
}

pub(crate) struct Links {
    pub roster: Arc<Roster>,
    pub events: VecDeque<LinkEvent>,
    links: StickyMap<Rank, Entry>,
    /// The places of the links that may have something to send.
    awake: Vec<usize>,
    pub timing: Timing,
    next_tick: Duration,
    retry_at: Duration,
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
            links: StickyMap::default(),
            awake: Vec::new(),
            timing,
            next_tick: timing.tick,
            retry_at: Duration::MAX,
        }
    }

    /// Takes a roster in which `peer` is a new process. Its predecessor must have been lost.
    pub fn renew(&mut self, peer: Rank, roster: Arc<Roster>) {
        self.timing = Timing::new(&roster);
        self.roster = roster;
        self.links.swap_remove(&peer);
        self.retry_at = Duration::MAX;
        self.awake = Vec::from_iter((0..self.links.len()).filter(|&i| self.links[i].is_awake));
    }

    /// As [`Self::open`], if a message with this stamp is from that peer to us.
    #[inline]
    pub fn open_stamped(&mut self, peer: Rank, stamp: u64) -> Option<&mut Link> {
        let index = match self.links.find(&peer) {
            Some(index) if stamp == self.links[index].link.peers_stamp => index,
            Some(_) => return None,
            None => {
                let roster = &self.roster;
                let is_theirs = roster.is_peer(peer) && stamp == roster.stamp(peer, roster.me);
                if !is_theirs {
                    return None;
                }
                self.add(peer)
            }
        };
        Some(self.wake(index))
    }

    pub fn is_open(&self, peer: Rank) -> bool {
        self.links.contains_key(&peer)
    }

    /// The link to `peer`, which the next transmission will look at.
    #[inline]
    pub fn open(&mut self, peer: Rank) -> &mut Link {
        let index = self.links.find(&peer).unwrap_or_else(|| self.add(peer));
        self.wake(index)
    }

    /// Sees to it that `peer` is watched.
    #[inline]
    pub fn watch(&mut self, peer: Rank) {
        if self.links.find(&peer).is_none() {
            self.open(peer);
        }
    }

    #[cold]
    fn add(&mut self, peer: Rank) -> usize {
        self.events.push_back(LinkEvent::Opened(peer));
        let entry = Entry { link: Link::new(&self.roster, peer), is_awake: false };
        self.links.insert_full(peer, entry).0
    }

    #[inline(always)]
    fn wake(&mut self, index: usize) -> &mut Link {
        let entry = &mut self.links[index];
        if !std::mem::replace(&mut entry.is_awake, true) {
            self.awake.push(index);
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

    pub fn by_peer(&self) -> impl Iterator<Item = (Rank, &Link)> {
        self.links.iter().map(|(&peer, entry)| (peer, &entry.link))
    }

    /// As [`Self::open`], but fails if the peer is lost or closing, and so will take nothing new.
    #[inline]
    pub fn staying(&mut self, peer: Rank) -> Result<&mut Link> {
        let link = self.open(peer);
        match link.lost.as_ref().or(link.is_peer_closing.then_some(&Loss::Left)) {
            Some(cause) => Err(Error::PeerLost { peer, cause: cause.clone() }),
            None => Ok(link),
        }
    }

    pub fn check_staying(&mut self, peer: Rank) -> Result<()> {
        self.staying(peer).map(drop)
    }

    /// Whether `peer` is a member that is not known to be lost.
    pub fn may_reach(&self, peer: Rank) -> bool {
        let is_lost = self.links.get(&peer).is_some_and(|entry| entry.link.lost.is_some());
        self.roster.is_peer(peer) && !is_lost
    }

    /// Whether a peer that we have `needed` for so long has stopped answering. Heartbeats are too
    /// rare to tell that soon, so this probes a peer that has gone quiet.
    pub fn is_stalled(&mut self, peer: Rank, needed: Duration) -> bool {
        let stall_timeout = self.timing.stall_timeout;
        let link = self.open(peer);
        let silence = link.silence.min(needed);
        if silence >= stall_timeout
            && link.lost.is_none()
            && let Some(control_path) = link.paths.control_path()
        {
            control_path.schedule(Kind::Probe);
        }
        silence >= 3 * stall_timeout
    }

    pub fn lose(&mut self, peer: Rank, cause: Loss) {
        let link = self.open(peer);
        if link.lost.is_none() {
            link.lose(cause.clone());
            self.events.push_back(LinkEvent::Lost(peer, cause));
        }
    }

    /// Sends heartbeats and finds silent peers, if a tick is due. Returns the time that it counts.
    #[inline]
    pub fn tick(&mut self, now: Duration, wire: &mut impl Wire) -> Option<Duration> {
        if now >= self.next_tick { Some(self.tick_all(now, wire)) } else { None }
    }

    #[cold]
    fn tick_all(&mut self, now: Duration, wire: &mut impl Wire) -> Duration {
        // A long gap means that we were the ones not running, and could have heard nobody.
        let timing = self.timing;
        let gap = now + timing.tick - self.next_tick;
        self.next_tick = now + timing.tick;
        let elapsed = gap.min(2 * timing.tick);
        let roster = self.roster.clone();
        for index in 0..self.links.len() {
            let peer = self.links.keys()[index];
            let link = self.open(peer);
            if let Err(cause) = link.tick(elapsed, timing, &roster, wire) {
                self.lose(peer, cause);
            }
        }
        elapsed
    }

    /// Whether there is nothing to do at `now`. It lets the links rest that have nothing to send.
    #[inline]
    pub fn are_quiet(&mut self, now: Duration) -> bool {
        while let Some(&index) = self.awake.last() {
            let Entry { link, is_awake } = &mut self.links[index];
            if !link.is_quiet() {
                return false;
            }
            *is_awake = false;
            self.awake.pop();
        }
        now < self.next_tick && self.events.is_empty()
    }

    pub fn transmit(&mut self, now: Duration, flush: Flush, wire: &mut impl Wire) {
        self.retry_at = Duration::MAX;
        let mut dead = Vec::new();
        self.awake.retain(|&index| {
            let (&peer, Entry { link, is_awake }) =
                self.links.get_index_mut(index).expect("a link");
            let retry_at = link.transmit(now, flush, wire);
            if let Some(at) = retry_at {
                self.retry_at = self.retry_at.min(at);
            }
            for path in &mut link.paths.tried {
                if std::mem::take(&mut path.is_newly_failed) {
                    self.events.push_back(LinkEvent::PathFailed(path.route));
                }
            }
            if link.paths.are_dead()
                && link.lost.is_none()
                && let Some(why) = link.paths.trouble()
            {
                dead.push((peer, why.clone()));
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
        if self.awake.is_empty() { self.next_tick } else { self.next_tick.min(self.retry_at) }
    }
}
