//! The nodes that this one knows of, by its numbers for them.
//!
//! A member of its job has its rank there. Any other is an *outsider*, and has a number above all
//! ranks, which means nothing to other nodes and is not soon used again.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Route,
    member::{Member, RailCard},
    secret::Secret,
};
use crate::{DevicePath, Error, Rank, Result, limits, protocol::Map};

const FIRST_OUTSIDER: Rank = limits::RANKS as Rank;
/// The last number is left for callers, to mean nobody.
const OUTSIDER_NUMBERS: u64 = (Rank::MAX - FIRST_OUTSIDER) as u64;

#[derive(Clone, Debug)]
pub(crate) struct Roster {
    pub me: Rank,
    pub secret: Secret,
    /// By rank.
    job: Vec<Option<Arc<Member>>>,
    outsiders: BTreeMap<Rank, Arc<Member>>,
    /// The outsiders' numbers, by incarnation.
    numbers: Map<u64, Rank>,
    /// How many numbers outsiders have been given.
    issued: u64,
}

pub(crate) fn is_outsider(peer: Rank) -> bool {
    peer >= FIRST_OUTSIDER
}

impl Roster {
    /// Knows of nobody else yet.
    pub fn new(ours: Member, secret: Secret) -> Self {
        let me = ours.seat.rank;
        let (job, outsiders, numbers) = Default::default();
        let mut roster = Self { me, secret, job, outsiders, numbers, issued: 0 };
        roster.insert(me, ours);
        roster
    }

    /// A job whose founders have those ranks, as `me` sees it.
    #[cfg(any(test, fuzzing))]
    pub fn of_job(me: Rank, members: impl IntoIterator<Item = (Rank, Member)>) -> Self {
        let mut roster = Self { me, ..Self::new(Member::default(), Secret::default()) };
        for (rank, mut member) in members {
            member.seat.rank = rank;
            roster.insert(rank, member);
        }
        roster
    }

    /// Gives `member` that rank, or that [new number](Self::new_number).
    pub fn insert(&mut self, peer: Rank, member: Member) {
        if is_outsider(peer) {
            self.numbers.insert(member.incarnation, peer);
            self.outsiders.insert(peer, member.into());
        } else {
            self.job.resize(self.job.len().max(peer as usize + 1), None);
            self.job[peer as usize] = Some(member.into());
        }
    }

    pub fn new_number(&mut self) -> Rank {
        loop {
            let number = FIRST_OUTSIDER + (self.issued % OUTSIDER_NUMBERS) as Rank;
            self.issued += 1;
            if !self.outsiders.contains_key(&number) {
                return number;
            }
        }
    }

    pub fn remove_outsider(&mut self, peer: Rank) {
        if let Some(member) = self.outsiders.remove(&peer) {
            self.numbers.remove(&member.incarnation);
        }
    }

    /// The rank that `member` has, if that is in our job.
    pub fn rank_in_job(&self, member: &Member) -> Option<Rank> {
        (member.seat.job == self.ours().seat.job).then_some(member.seat.rank)
    }

    /// Our number for the node that has this `incarnation`, and `rank` in its own job.
    pub fn find(&self, rank: Rank, incarnation: u64) -> Option<Rank> {
        if self.get(rank).is_some_and(|member| member.incarnation == incarnation) {
            return Some(rank);
        }
        self.numbers.get(&incarnation).copied()
    }

    #[inline]
    pub fn get(&self, peer: Rank) -> Option<&Arc<Member>> {
        match self.job.get(peer as usize) {
            Some(member) => member.as_ref(),
            None => self.outsiders.get(&peer),
        }
    }

    pub fn member(&self, peer: Rank) -> &Arc<Member> {
        self.get(peer).expect("peers are checked on their way in")
    }

    pub fn ours(&self) -> &Member {
        self.member(self.me)
    }

    /// In order, so the job comes first.
    pub fn iter(&self) -> impl Iterator<Item = (Rank, &Arc<Member>)> {
        let job = (0..).zip(&self.job).filter_map(|(rank, member)| Some((rank, member.as_ref()?)));
        job.chain(self.outsiders())
    }

    pub fn outsiders(&self) -> impl ExactSizeIterator<Item = (Rank, &Arc<Member>)> {
        self.outsiders.iter().map(|(&peer, member)| (peer, member))
    }

    /// Everybody but us.
    pub fn peers(&self) -> Vec<Rank> {
        self.iter().map(|(peer, _)| peer).filter(|&peer| peer != self.me).collect()
    }

    /// Fails unless the number is a node's, or was that of an outsider.
    #[inline]
    pub fn check(&self, peer: Rank) -> Result<()> {
        if self.get(peer).is_some() { Ok(()) } else { self.check_absent(peer) }
    }

    #[cold]
    fn check_absent(&self, peer: Rank) -> Result<()> {
        if !is_outsider(peer) {
            return Err(Error::Invalid(format!("no rank {peer} has joined the job")));
        }
        if u64::from(peer - FIRST_OUTSIDER) >= self.issued {
            return Err(Error::Invalid(format!(
                "this node has had no peer {peer}; each node has its own numbers for its peers"
            )));
        }
        Ok(())
    }

    pub fn is_peer(&self, peer: Rank) -> bool {
        peer != self.me && self.get(peer).is_some()
    }

    pub fn are_neighbours(&self, a: Rank, b: Rank) -> bool {
        self.member(a).neighbourhood == self.member(b).neighbourhood
    }

    /// How the bytes of our GPU go to and from `peer`.
    pub fn device_path(&self, peer: Rank) -> DevicePath {
        let (ours, theirs) = (self.ours(), self.member(peer));
        match self.are_neighbours(self.me, peer) {
            true if ours.ipc_handle.is_some() && theirs.ipc_handle.is_some() => DevicePath::Ipc,
            false if ours.has_gpudirect => DevicePath::GpuDirect,
            _ => DevicePath::Staged,
        }
    }

    /// The peer's rail on `route`.
    pub fn card(&self, route: Route) -> &RailCard {
        &self.member(route.peer).rails[usize::from(route.theirs)]
    }

    /// That rail as a person would name it.
    pub fn far_end(&self, route: Route) -> &str {
        &self.card(route).label
    }
}
