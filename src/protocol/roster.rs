//! Who is in the job, and where.

use std::{net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Error, Rank, Result};

/// The members of the job, in order of rank, as seen by one of them.
#[derive(Debug)]
pub(crate) struct Roster {
    pub me: Rank,
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Member {
    /// Random, to tell this process from any other that has had its rank or addresses.
    pub incarnation: u64,
    /// Equal for members whose traffic to each other stays off the network.
    pub host: u32,
    pub package: Option<u32>,
    /// The members that this one can reach on its same-host rail, in order.
    pub neighbours: Vec<Rank>,
    pub rails: Vec<RailCard>,
    pub peer_timeout: Duration,
}

/// What peers know of a rail.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RailCard {
    pub is_same_host: bool,
    pub address: Vec<u8>,
    pub ip: Option<IpAddr>,
    /// The rail as a person would name it.
    pub label: String,
    pub max_message: usize,
    pub max_chunk: usize,
}

impl Roster {
    pub fn member(&self, rank: Rank) -> &Member {
        &self.members[rank as usize]
    }

    /// Fails unless the job has this rank.
    pub fn check(&self, rank: Rank) -> Result<()> {
        let size = self.members.len();
        let stranger = || Error::Invalid(format!("there is no rank {rank} in a job of {size}"));
        ((rank as usize) < size).then_some(()).ok_or_else(stranger)
    }

    pub fn is_peer(&self, rank: Rank) -> bool {
        rank != self.me && (rank as usize) < self.members.len()
    }

    pub fn are_neighbours(&self, a: Rank, b: Rank) -> bool {
        let reaches = |from, to| self.member(from).neighbours.binary_search(&to).is_ok();
        reaches(a, b) && reaches(b, a)
    }

    /// What every message from `from` to `to` carries, and no stranger's or earlier job's does.
    pub fn stamp(&self, from: Rank, to: Rank) -> u64 {
        self.member(from).incarnation ^ self.member(to).incarnation.rotate_left(32)
    }
}
