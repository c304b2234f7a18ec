//! The links to all peers in use. Using a peer opens its link, and from then on it is watched.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use super::{Link, Timing};
use crate::{
    Error, Loss, Rank, Result,
    protocol::{
        Flush, Member, Roster, Route, StickyMap, Wire, is_outsider,
        wire::{frame::Frame, greeting::Greeting, header::Kind},
    },
};

/// Of this many outsiders that have been forgotten, we still know how they were lost.
const REMEMBERED: usize = 1024;

pub(crate) enum LinkEvent {
    Opened(Rank),
    /// The reads in flight on this route may never end.
    PathFailed(Route),
    Lost(Rank, Loss),
}

pub(crate) struct Links {
    pub roster: Arc<Roster>,
    /// Ours, sealed.
    pub address: Arc<[u8]>,
    pub events: VecDeque<LinkEvent>,
    links: StickyMap<Rank, Entry>,
    /// The peers, by the stamps of their messages.
    stamps: StickyMap<u64, Rank>,
    /// The places of the links that may have something to send.
    awake: Vec<usize>,
    /// The links that have come and gone since the wire was last told.
    changes: Vec<(Rank, Option<Arc<Member>>)>,
    /// The latest last.
    forgotten: VecDeque<Forgotten>,
    /// Stands for the link of any peer that is not in the roster. It is always lost.
    absent: Link,
    last_tag: u64,
    pub timing: Timing,
    next_tick: Duration,
    retry_at: Duration,
}

struct Entry {
    link: Link,
    is_awake: bool,
}

struct Forgotten {
    peer: Rank,
    incarnation: u64,
    peers_tag: u64,
    cause: Loss,
}

impl Links {
    pub fn new(roster: Arc<Roster>) -> Self {
        let timing = Timing::new(&roster);
        Self {
            address: roster.secret.seal(roster.ours()).into(),
            roster,
            events: VecDeque::new(),
            links: StickyMap::default(),
            stamps: StickyMap::default(),
            awake: Vec::new(),
            changes: Vec::new(),
            forgotten: VecDeque::new(),
            absent: Link::pathless(),
            last_tag: 0,
            timing,
            next_tick: timing.tick,
            retry_at: Duration::MAX,
        }
    }

    pub fn roster_mut(&mut self) -> &mut Roster {
        Arc::make_mut(&mut self.roster)
    }

    /// Gives `member` that number, which must have no link.
    pub fn insert(&mut self, peer: Rank, member: Member) {
        self.timing = self.timing.allowing(member.peer_timeout);
        self.roster_mut().insert(peer, member);
    }

    /// Drops the link to `peer`, which must be lost if there is one. An outsider leaves the roster.
    pub fn remove(&mut self, peer: Rank) {
        if let Some((index, _, Entry { link, .. })) = self.links.swap_remove_full(&peer) {
            let moved = self.links.len();
            self.awake.retain(|&awake| awake != index);
            self.awake.iter_mut().filter(|awake| **awake == moved).for_each(|awake| *awake = index);
            if let Some(stamp) = link.session.peers_stamp {
                self.stamps.swap_remove(&stamp);
            }
            self.changes.push((peer, None));
            if self.forgotten.len() == REMEMBERED {
                self.forgotten.pop_front();
            }
            self.forgotten.push_back(Forgotten {
                peer,
                incarnation: self.roster.member(peer).incarnation,
                peers_tag: link.session.peers_tag(),
                cause: link.lost.expect("it is lost"),
            });
        }
        self.roster_mut().remove_outsider(peer);
    }

    /// Whether we remember dropping the link of that session, or of a later one.
    pub fn has_ended(&self, incarnation: u64, peers_tag: u64) -> bool {
        self.forgotten.iter().any(|it| it.incarnation == incarnation && it.peers_tag >= peers_tag)
    }

    /// Tells the wire where each link leads. This must come before it is given a link's routes.
    #[inline]
    pub fn update_wire(&mut self, wire: &mut impl Wire) {
        if !self.changes.is_empty() {
            for (peer, member) in self.changes.drain(..) {
                wire.renew(peer, member);
            }
        }
    }

    /// The link that the wire's routes to `peer` belong to, unless that has been dropped.
    pub fn on_wire(&mut self, peer: Rank) -> Option<&mut Link> {
        let is_current = !self.changes.iter().any(|(changed, _)| *changed == peer);
        let index = self.links.find(&peer).filter(|_| is_current)?;
        Some(self.wake(index))
    }

    /// As [`Self::open`], for the peer whose messages have this stamp.
    #[inline]
    pub fn open_stamped(&mut self, stamp: u64) -> Option<(Rank, &mut Link)> {
        let index = self.stamps.find(&stamp)?;
        let peer = self.stamps[index];
        Some((peer, self.open(peer)))
    }

    /// Has the link to `peer` take the tag in its greeting.
    pub fn learn(&mut self, peer: Rank, greeting: Greeting) {
        let roster = self.roster.clone();
        let session = &mut self.open(peer).session;
        let old = session.peers_stamp;
        session.learn(&roster, greeting);
        let new = session.peers_stamp.expect("it has just been made");
        if let Some(old) = old {
            self.stamps.swap_remove(&old);
        }
        self.stamps.insert(new, peer);
    }

    pub fn get(&self, peer: Rank) -> Option<&Link> {
        self.links.get(&peer).map(|entry| &entry.link)
    }

    /// The link to `peer`, which the next transmission will look at.
    #[inline]
    pub fn open(&mut self, peer: Rank) -> &mut Link {
        match self.links.find(&peer) {
            Some(index) => self.wake(index),
            None => self.add(peer),
        }
    }

    /// Sees to it that `peer` is watched.
    #[inline]
    pub fn watch(&mut self, peer: Rank) {
        if self.links.find(&peer).is_none() {
            self.open(peer);
        }
    }

    #[cold]
    fn add(&mut self, peer: Rank) -> &mut Link {
        let Some(member) = self.roster.get(peer).cloned() else {
            let forgotten = self.forgotten.iter().rfind(|it| it.peer == peer);
            self.absent.lost = Some(forgotten.map_or(Loss::Left, |it| it.cause.clone()));
            return &mut self.absent;
        };
        self.events.push_back(LinkEvent::Opened(peer));
        self.last_tag += 1;
        let entry = Entry { link: Link::new(&self.roster, peer, self.last_tag), is_awake: false };
        let index = self.links.insert_full(peer, entry).0;
        if self.roster.ours().provider_with(&member).is_none() {
            let (ours, theirs) = (self.roster.ours().describe_rails(), member.describe_rails());
            self.lose(peer, Loss::Disconnected(format!("{ours} cannot reach its {theirs}")));
        }
        self.changes.push((peer, Some(member)));
        self.wake(index)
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
        self.push_with_tail(peer, frame, &[]);
    }

    /// Also introduces the nodes that the frame names, unless the peer has the same numbers for them.
    pub fn push_with_tail(&mut self, peer: Rank, frame: &Frame, tail: &[u8]) {
        for number in frame.third_parties() {
            if self.needs_introduction(number, peer) {
                let member = self.roster.get(number).map(|member| Member::clone(member).into());
                self.open(peer).push(&Frame::Introduce { number, member }, |_| ());
            }
        }
        self.open(peer).push(frame, |stream| stream.extend_from_slice(tail));
    }

    fn needs_introduction(&self, number: Rank, to: Rank) -> bool {
        let roster = &self.roster;
        let is_in_job = roster.get(to).is_some_and(|to| roster.rank_in_job(to).is_some());
        let is_founder =
            !is_outsider(number) && roster.get(number).is_none_or(|it| it.seat.issuer.is_none());
        number != roster.me && number != to && !(is_in_job && is_founder)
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
        match &link.lost {
            Some(cause) => Err(Error::lost(peer, cause.clone())),
            None if link.is_peer_closing => Err(Error::lost(peer, Loss::Left)),
            None if link.has_said_bye => Err(Error::lost(peer, Loss::Dismissed)),
            None => Ok(link),
        }
    }

    pub fn check_staying(&mut self, peer: Rank) -> Result<()> {
        self.staying(peer).map(drop)
    }

    /// Whether `peer` is a member that is not known to be lost.
    pub fn may_reach(&self, peer: Rank) -> bool {
        self.roster.is_peer(peer) && self.get(peer).is_none_or(|link| link.lost.is_none())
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
        self.update_wire(wire);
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
        now < self.next_tick && self.events.is_empty() && self.changes.is_empty()
    }

    pub fn transmit(&mut self, now: Duration, flush: Flush, wire: &mut impl Wire) {
        self.update_wire(wire);
        self.retry_at = Duration::MAX;
        let mut dead = Vec::new();
        self.awake.retain(|&index| {
            let (&peer, Entry { link, is_awake }) =
                self.links.get_index_mut(index).expect("a link");
            let retry_at = link.transmit(&self.address, now, flush, wire);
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
