//! The callers' side of membership: connecting, disconnecting, and hearing of peers that do.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use super::{Engine, Handle};
use crate::{
    Error, Loss, OperationKind, Provider, Rank, Result, Waiting, limits,
    protocol::{
        Member, Members, OpId, Owner, is_outsider,
        link::Call,
        wire::{frame::Frame, key::Scope},
    },
};

/// What a caller can wait for.
#[derive(Clone, Copy)]
pub(crate) enum News {
    Arrival,
    Departure,
}

/// The comings and goings that the caller has yet to ask for.
#[derive(Default)]
pub(super) struct Newsfeed {
    /// By [`News`].
    unread: [VecDeque<Rank>; 2],
    /// Peers whose arrival the caller has not been told of.
    unannounced: BTreeMap<Rank, Acquaintance>,
    /// Once the caller waits for departures, every peer needs a link, or its loss would go unseen.
    is_watching_all: bool,
    /// Whether there has been news, or a change of the roster, since the driver last asked.
    has_changed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Acquaintance {
    /// The caller knows nothing of it, as with the relays of a version.
    Stranger,
    /// The caller has connected to it.
    Called,
}

/// A caller that waits for a peer to answer its connecting, or to acknowledge its goodbye.
pub(super) struct Caller {
    op: OpId,
    peer: Rank,
    is_leaving: bool,
}

impl Newsfeed {
    fn push(&mut self, news: News, peer: Rank) {
        let unread = &mut self.unread[news as usize];
        if unread.len() == limits::UNREAD_NEWS {
            unread.pop_front();
        }
        unread.push_back(peer);
        self.note_change();
    }

    pub fn note_change(&mut self) {
        self.has_changed = true;
    }

    pub fn note_stranger(&mut self, peer: Rank) {
        self.unannounced.insert(peer, Acquaintance::Stranger);
        self.note_change();
    }

    fn is_stranger(&self, peer: Rank) -> bool {
        self.unannounced.get(&peer) == Some(&Acquaintance::Stranger)
    }

    /// One that was called and has never `answered` was never there.
    pub fn note_departure(&mut self, peer: Rank, has_answered: bool) {
        match self.unannounced.get(&peer) {
            Some(Acquaintance::Stranger) => {}
            Some(Acquaintance::Called) if !has_answered => {}
            _ => self.push(News::Departure, peer),
        }
    }

    pub fn forget(&mut self, peer: Rank) {
        self.unannounced.remove(&peer);
    }
}

impl Engine {
    /// Ours, for other nodes to connect to.
    pub fn address(&self) -> &Arc<[u8]> {
        &self.cx.links.address
    }

    /// Starts to connect to the node at `address`, unless we are connected, and returns its number.
    pub fn connect(&mut self, address: &[u8]) -> Result<Rank> {
        self.connect_to(self.open_address(address, "a node's address")?)
    }

    pub fn connect_to(&mut self, member: Member) -> Result<Rank> {
        self.check_reach(&member)?;
        let incarnation = member.incarnation;
        let peer = self.meet_anew(member)?;
        let known = self.roster().member(peer);
        if known.incarnation != incarnation {
            return Err(Error::lost(peer, Loss::Replaced));
        }
        self.check_peer(peer)?;
        if self.has_parted_from(peer) {
            self.replace(peer, Member::clone(known), Loss::Dismissed);
        }
        self.call(peer);
        self.versions.handle_connect(peer);
        Ok(peer)
    }

    /// Our number for the owner of a region. It connects to an outsider.
    pub(super) fn reach_owner(&mut self, owner: &Owner) -> Result<Rank> {
        let known = self.roster().find(owner.rank, owner.incarnation);
        let peer = match known.filter(|&peer| !is_outsider(peer) || !self.has_parted_from(peer)) {
            Some(peer) => peer,
            None => {
                let member = self.open_address(&owner.address, "a region's handle")?;
                self.check_reach(&member)?;
                self.meet_anew(member)?
            }
        };
        self.check_peer(peer)?;
        if self.roster().member(peer).incarnation != owner.incarnation {
            return Err(Error::StaleHandle { peer });
        }
        // The owner needs our number, to receive a notification.
        let is_beyond_job = is_outsider(peer) || self.roster().member(peer).has_chosen_its_rank();
        if is_beyond_job && self.news.is_stranger(peer) {
            self.call(peer);
        }
        Ok(peer)
    }

    /// As [`Self::meet`], but it waits no longer for a goodbye of ours to be acknowledged.
    fn meet_anew(&mut self, member: Member) -> Result<Rank> {
        let known = self.roster().find(member.seat.rank, member.incarnation);
        if let Some(peer) = known.filter(|&peer| self.has_parted_from(peer)) {
            self.cx.links.lose(peer, Loss::Dismissed);
        }
        self.meet(member)
    }

    fn has_parted_from(&self, peer: Rank) -> bool {
        self.is_lost(peer) || self.cx.links.get(peer).is_some_and(|link| link.has_said_bye)
    }

    fn open_address(&self, address: &[u8], what: &str) -> Result<Member> {
        let opened = self.roster().secret.open::<Member>(address);
        opened.map_err(|why| Error::Invalid(format!("cannot connect: {}", why.explain(what))))
    }

    /// Fails, with the cure, unless one of our rails can reach one of theirs.
    fn check_reach(&self, theirs: &Member) -> Result<()> {
        self.check_open()?;
        let ours = self.roster().ours();
        let is_local = |member: &Member| {
            let mut rails = member.rails.iter().filter(|card| card.provider != Provider::Shm);
            rails.all(|card| card.ip.is_some_and(|ip| ip.is_loopback()))
        };
        let is_remote = ours.host != theirs.host && ours.seat.job != theirs.seat.job;
        let cure = if is_remote && (is_local(ours) || is_local(theirs)) {
            "to reach other hosts, a node needs libfabric and RAILCAST_TOKEN, and with a loopback \
             address RAILCAST_NICS too"
        } else if ours.provider_with(theirs).is_none() {
            "give both the same RAILCAST_PROVIDER"
        } else {
            return Ok(());
        };
        let (ours, theirs) = (ours.describe_rails(), theirs.describe_rails());
        let why = format!("cannot connect: this node has {ours}, and that one {theirs}; {cure}");
        Err(Error::Unavailable(crate::inert::inert(&why)))
    }

    fn call(&mut self, peer: Rank) {
        if self.has_parted_from(peer) {
            return;
        }
        let link = self.cx.links.open(peer);
        if link.call == Call::NotMade {
            link.call = Call::Made;
            link.session.greeting.is_wanted = true;
            link.push(&Frame::Connect, |_| ());
        }
        if self.news.is_stranger(peer) {
            self.news.unannounced.insert(peer, Acquaintance::Called);
            self.versions.handle_arrival(peer);
        }
    }

    /// Ends when a peer that we [connect](Self::connect) to has answered.
    pub fn wait_for_answer(&mut self, peer: Rank) -> Result<Handle> {
        let handle = self.add_caller(peer, false)?;
        self.call(peer);
        Ok(handle)
    }

    /// Ends when the peer has all that we have sent it, or is lost.
    pub fn disconnect(&mut self, peer: Rank) -> Result<Handle> {
        let handle = self.add_caller(peer, true)?;
        // The caller needs no news of what it does itself.
        if self.cx.links.may_reach(peer) {
            self.news.note_stranger(peer);
            self.cx.links.push(peer, &Frame::Bye);
        } else {
            self.discard_unreceived(peer);
            self.cx.undelivered.forget(peer);
            self.callers.pop();
            self.cx.ops.finish(handle.op, Ok(()));
        }
        Ok(handle)
    }

    fn add_caller(&mut self, peer: Rank, is_leaving: bool) -> Result<Handle> {
        self.check_peer(peer)?;
        self.check_usable()?;
        let op = self.cx.ops.start();
        self.callers.push(Caller { op, peer, is_leaving });
        Ok(op.into())
    }

    pub(super) fn connection_waits(&self) -> impl Iterator<Item = Waiting> {
        self.callers.iter().map(|&Caller { op, peer, is_leaving }| {
            let kind = if is_leaving { OperationKind::Disconnect } else { OperationKind::Connect };
            Waiting::new(op, kind, [peer])
        })
    }

    pub(super) fn discard_unreceived(&mut self, peer: Rank) {
        if let Some((inbox, _)) = self.mailboxes.0.get_mut(&peer) {
            let error = Error::lost(peer, Loss::Dismissed);
            inbox.fail(&Scope::Everything, |_| error.clone(), &mut self.receives, &mut self.cx);
        }
    }

    #[inline]
    pub(super) fn finish_calls(&mut self) {
        if !self.callers.is_empty() {
            self.poll_callers();
        }
    }

    #[cold]
    fn poll_callers(&mut self) {
        for caller @ Caller { op, peer, is_leaving } in std::mem::take(&mut self.callers) {
            let result = if is_leaving { self.poll_goodbye(peer) } else { self.poll_answer(peer) };
            match result {
                Some(result) => self.cx.ops.finish(op, result),
                None => self.callers.push(caller),
            }
        }
    }

    fn poll_answer(&mut self, peer: Rank) -> Option<Result<()>> {
        if self.cx.links.get(peer).is_some_and(|link| link.call == Call::Answered) {
            return Some(Ok(()));
        }
        self.cx.check_open(None, peer).and(self.cx.links.check_staying(peer)).err().map(Err)
    }

    fn poll_goodbye(&mut self, peer: Rank) -> Option<Result<()>> {
        if self.cx.links.get(peer).is_some_and(|link| !link.is_flushed()) {
            return None;
        }
        self.cx.links.lose(peer, Loss::Dismissed);
        self.react();
        self.discard_unreceived(peer);
        self.cx.undelivered.forget(peer);
        let link = self.cx.links.open(peer);
        match link.lost.clone().filter(|cause| link.holds_tensors && *cause != Loss::Left) {
            Some(cause) => Some(Err(Error::lost(peer, cause))),
            None => Some(Ok(())),
        }
    }

    /// Tells the caller of `peer`, unless it knows.
    pub(super) fn note_arrival(&mut self, peer: Rank) {
        if self.has_parted_from(peer) {
            return;
        }
        match self.news.unannounced.remove(&peer) {
            Some(Acquaintance::Stranger) => self.versions.handle_arrival(peer),
            Some(Acquaintance::Called) => {}
            None => return,
        }
        self.news.push(News::Arrival, peer);
        if self.news.is_watching_all || is_outsider(peer) {
            self.cx.links.watch(peer);
        }
    }

    /// Takes the earliest such news that has not been read.
    pub fn next_news(&mut self, news: News) -> Result<Option<Rank>> {
        self.check_open()?;
        if matches!(news, News::Departure) && !self.news.is_watching_all {
            self.news.is_watching_all = true;
            for peer in self.roster().peers() {
                if !self.news.is_stranger(peer) {
                    self.cx.links.watch(peer);
                }
            }
        }
        let peer = self.news.unread[news as usize].pop_front();
        if let (News::Departure, Some(peer)) = (news, peer) {
            self.versions.note_departure_read(peer);
        }
        Ok(peer)
    }

    /// Whether there has been news, or a change of the roster, since the last call.
    #[inline]
    pub fn take_change(&mut self) -> bool {
        std::mem::take(&mut self.news.has_changed)
    }

    /// The group of the nodes that have those numbers now.
    pub fn group(&mut self, name: Option<&str>, ranks: Vec<Rank>) -> Result<Members> {
        for &peer in &ranks {
            self.roster().check(peer)?;
            if self.roster().get(peer).is_none() {
                self.cx.links.check_staying(peer)?;
            }
        }
        Members::new(self.roster(), name, ranks)
    }

    /// The group that a [handle](Members::handle) describes. It links to none of the members.
    pub fn join_group(&mut self, handle: &[u8]) -> Result<Members> {
        let opened = self.roster().secret.open::<(Option<String>, Vec<Member>)>(handle);
        let (name, described) =
            opened.map_err(|why| Error::Invalid(why.explain("a group's handle")))?;
        if !described.iter().any(|member| member.incarnation == self.roster().ours().incarnation) {
            return Err(Error::Invalid("this node is not in the group of that handle".into()));
        }
        let mut members = Vec::new();
        for member in described {
            let peer = self.meet(member.clone())?;
            let known = self.roster().member(peer);
            // Sharing the roster's entry is what keeps an outsider there.
            let is_known = known.incarnation == member.incarnation;
            members.push((peer, if is_known { known.clone() } else { member.into() }));
        }
        Ok(Members::of(name.as_deref(), members))
    }
}
