//! Who is in the job, and where.

use std::{net::IpAddr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::Route;
use crate::{DevicePath, Error, Provider, Rank, Result, digest::digest, inert::inert, limits};

/// The members of the job that one of them knows of. It is replaced whole when another comes.
#[derive(Clone, Debug)]
pub(crate) struct Roster {
    pub me: Rank,
    /// By rank.
    members: Vec<Option<Arc<Member>>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Member {
    /// Random, to tell this process from any other that has had its rank or addresses.
    pub incarnation: u64,
    /// Equal for members whose traffic to each other stays off the network.
    pub host: u64,
    /// Equal for members that reach each other on their same-host rails.
    pub neighbourhood: u64,
    pub package: Option<u32>,
    pub rails: Vec<RailCard>,
    pub peer_timeout: Duration,
    /// That of its slots on a GPU, if it uses CUDA IPC.
    pub ipc_handle: Option<Vec<u8>>,
    /// Whether its NICs reach those slots.
    pub has_gpudirect: bool,
}

/// What peers know of a rail.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct RailCard {
    pub provider: Provider,
    pub address: Vec<u8>,
    /// The NIC's name on its host. The same-host rail has none.
    pub nic: Option<String>,
    pub ip: Option<IpAddr>,
    /// The rail as a person would name it.
    pub label: String,
    pub max_message: usize,
    pub max_chunk: usize,
    pub min_read: usize,
    pub min_private_read: usize,
    pub pins_memory: bool,
}

impl Member {
    /// The provider that it uses between hosts.
    pub fn fabric(&self) -> Option<Provider> {
        self.rails.iter().map(|card| card.provider).find(|&provider| provider != Provider::Shm)
    }
}

impl Roster {
    /// `members` must include `me`.
    pub fn new(me: Rank, members: impl IntoIterator<Item = (Rank, Member)>) -> Result<Self> {
        let mut roster = Self { me, members: Vec::new() };
        for (rank, member) in members {
            roster.insert(rank, member)?;
        }
        roster.check(me)?;
        Ok(roster)
    }

    pub fn insert(&mut self, rank: Rank, mut member: Member) -> Result<()> {
        let is_usable = |card: &RailCard| card.max_message >= 256 && card.max_chunk > 0;
        let has_rails = member.rails.len() <= limits::RAILS && member.rails.iter().all(is_usable);
        let rank = rank as usize;
        if rank >= limits::RANKS || !has_rails {
            return Err(Error::Invalid(format!("rank {rank} has described itself wrongly")));
        }
        // Its labels end up in our errors, and its timeout paces our heartbeats.
        for card in &mut member.rails {
            card.label = inert(&card.label);
        }
        member.peer_timeout = member.peer_timeout.max(limits::MIN_TIMEOUT);
        self.members.resize(self.members.len().max(rank + 1), None);
        self.members[rank] = Some(member.into());
        Ok(())
    }

    pub fn get(&self, rank: Rank) -> Option<&Member> {
        self.members.get(rank as usize)?.as_deref()
    }

    pub fn member(&self, rank: Rank) -> &Member {
        self.get(rank).expect("ranks are checked on their way in")
    }

    pub fn iter(&self) -> impl Iterator<Item = (Rank, &Member)> {
        (0..).zip(&self.members).filter_map(|(rank, member)| Some((rank, member.as_deref()?)))
    }

    /// Fails unless the job has this rank.
    pub fn check(&self, rank: Rank) -> Result<()> {
        let stranger = || Error::Invalid(format!("no rank {rank} has joined the job"));
        self.get(rank).map(drop).ok_or_else(stranger)
    }

    pub fn is_peer(&self, rank: Rank) -> bool {
        rank != self.me && self.get(rank).is_some()
    }

    pub fn are_neighbours(&self, a: Rank, b: Rank) -> bool {
        self.member(a).neighbourhood == self.member(b).neighbourhood
    }

    /// How the bytes of our GPU go to and from `peer`.
    pub fn device_path(&self, peer: Rank) -> DevicePath {
        let (ours, theirs) = (self.member(self.me), self.member(peer));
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

    /// What every message from `from` to `to` carries, and no stranger's or earlier job's does.
    /// It says nothing of the other direction's, so whoever takes a dead peer's port cannot answer.
    pub fn stamp(&self, from: Rank, to: Rank) -> u64 {
        digest([from, to].map(|rank| self.member(rank).incarnation.to_le_bytes()).as_flattened())
    }
}
