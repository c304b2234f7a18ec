//! What a node says of itself: who it is, where it runs, and how to reach it.

use std::{net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Error, Provider, Rank, Result, inert::inert, limits};

/// From the fastest.
const FABRICS: [Provider; 3] = [Provider::Efa, Provider::Verbs, Provider::Tcp];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Member {
    /// Random, to tell this node from any other, whatever its rank or addresses.
    pub incarnation: u64,
    pub seat: Seat,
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

/// A place in a job. Nodes with equal seats follow each other, and are never alive together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Seat {
    pub job: u64,
    pub rank: Rank,
    /// Who gave out the rank, unless it is a founder's. Two may each have given out the same one.
    pub issuer: Option<u64>,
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
    /// The fastest provider that it has between hosts.
    pub fn fabric(&self) -> Option<Provider> {
        FABRICS.into_iter().find(|&fabric| self.has(fabric))
    }

    /// Whether no hub knows of it, although it has a rank.
    pub fn has_chosen_its_rank(&self) -> bool {
        self.seat.issuer == Some(self.incarnation)
    }

    pub fn has(&self, provider: Provider) -> bool {
        self.rails.iter().any(|card| card.provider == provider)
    }

    /// What carries the traffic between the two, if anything can.
    pub fn provider_with(&self, other: &Self) -> Option<Provider> {
        if self.neighbourhood == other.neighbourhood {
            return Some(Provider::Shm);
        }
        FABRICS.into_iter().find(|&fabric| self.has(fabric) && other.has(fabric))
    }

    /// Its rails, for an error.
    pub fn describe_rails(&self) -> String {
        let labels = Vec::from_iter(self.rails.iter().map(|card| card.label.as_str()));
        if labels.is_empty() { "no rail".into() } else { labels.join(", ") }
    }

    /// Orders members alike on every node, and those of one job by rank.
    pub fn order(&self) -> impl Ord + use<> {
        (self.seat, self.incarnation)
    }

    /// Makes what another node has said fit for use.
    pub fn checked(mut self) -> Result<Self> {
        let is_usable = |card: &RailCard| card.max_message >= 256 && card.max_chunk > 0;
        let has_rails = self.rails.len() <= limits::RAILS && self.rails.iter().all(is_usable);
        let rank = self.seat.rank;
        if rank as usize >= limits::RANKS || !has_rails {
            return Err(Error::Invalid(format!("rank {rank} has described itself wrongly")));
        }
        // Its labels end up in our errors, and its timeout paces our heartbeats.
        for card in &mut self.rails {
            card.label = inert(&card.label);
        }
        self.peer_timeout = self.peer_timeout.max(limits::MIN_TIMEOUT);
        Ok(self)
    }
}
