//! The join of the ranks that start a job together.

use serde::{Deserialize, Serialize};
use topology::Peer;

use super::{
    builder::{HostInfo, NodeBuilder, check_buffers},
    rounds::{Ends, Rounds},
};
use crate::{
    Error, GpuDirect, Provider, Rank, Result, config::Settings, inert::inert, protocol::Roster,
    rail::ShmRail,
};

/// What a rank says in the first round.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RankInfo {
    incarnation: u64,
    machine: String,
    peer: Peer,
    ends: Ends,
    /// The address of its same-host rail, or why it has none.
    shm: Result<Vec<u8>, String>,
}

/// What a rank says in the second round.
#[derive(Serialize, Deserialize)]
pub(super) struct Reachability {
    /// The ranks whose same-host rails it could connect to, and itself, in order.
    neighbours: Vec<Rank>,
    /// Whether it needs a fabric even if all are neighbours.
    wants_fabric: bool,
}

impl Reachability {
    /// The neighbours of `rank`, if they all name the same ones. They normally do, and where they
    /// disagree, none uses shm.
    pub fn clique(all: &[Self], rank: Rank) -> Option<&[Rank]> {
        let clique = &all[rank as usize].neighbours;
        let agrees = |&rank: &Rank| all.get(rank as usize).is_some_and(|r| r.neighbours == *clique);
        (clique.contains(&rank) && clique.iter().all(agrees)).then_some(clique)
    }
}

impl RankInfo {
    pub fn new(host_info: &HostInfo, rank: Rank) -> Self {
        let incarnation = host_info.incarnation;
        let machine = host_info.machine.clone();
        Self {
            incarnation,
            machine,
            peer: host_info.peer(rank),
            ends: Ends::LOOPBACK,
            shm: host_info.shm_address(),
        }
    }

    pub fn at(self, ends: Ends) -> Self {
        Self { ends, ..self }
    }
}

pub(super) async fn join(
    builder: &mut NodeBuilder,
    all: &[RankInfo],
    rounds: &mut Rounds,
) -> Result<Roster> {
    let settings = builder.settings.clone();
    let ours = &all[settings.rank as usize];
    let neighbours = probe_neighbours(&settings, all, &mut builder.report.notes);
    let neighbours = rounds.share_failure(neighbours).await?;
    // A NIC, library or path that was named must not go unchecked, and latecomers may be anywhere.
    let wants_fabric = !settings.nics.is_empty()
        || settings.libfabric.is_some()
        || settings.gpudirect == GpuDirect::On
        || rounds.is_open_to_other_hosts(&settings);
    let reachabilities = rounds.all_gather(Reachability { neighbours, wants_fabric }).await?;

    let clique = Reachability::clique(&reachabilities, settings.rank);
    if let Some(clique) = clique.filter(|clique| clique.len() > 1 || settings.is_elastic) {
        let opened = builder.open_shm(all[0].incarnation, all[clique[0] as usize].incarnation);
        rounds.share_failure(opened).await?;
    }
    let is_needed = |reach: &Reachability| reach.wants_fabric || reach.neighbours.len() < all.len();
    if settings.provider != Provider::Shm
        && (settings.provider != Provider::Auto || reachabilities.iter().any(is_needed))
    {
        let peers = (0..)
            .zip(all)
            .filter(|(_, other)| other.machine == ours.machine)
            .map(|(rank, other)| Peer { rank, ..other.peer.clone() });
        builder
            .open_fabric(settings.provider, peers.collect(), outward_ip(all, ours), rounds)
            .await?;
    }
    let members = rounds.last_round(builder.member(outward_ip(all, ours))).await?;
    let roster = Roster::new(settings.rank, (0..).zip(members))?;
    for (rank, member) in roster.iter() {
        check_buffers(roster.member(0), rank, member)?;
    }
    Ok(roster)
}

/// Ranks are neighbours when they can really connect. Hostnames say nothing about that: two hosts
/// can have one, and two containers on one host can be walled off from each other.
fn probe_neighbours(
    settings: &Settings,
    all: &[RankInfo],
    notes: &mut Vec<String>,
) -> Result<Vec<Rank>> {
    if !matches!(settings.provider, Provider::Auto | Provider::Shm) {
        return Ok(vec![settings.rank]);
    }
    let ours = &all[settings.rank as usize];
    let mut neighbours = Vec::new();
    for (rank, theirs) in (0..).zip(all) {
        let is_here = theirs.machine == ours.machine;
        let probed = if rank == settings.rank {
            Ok(())
        } else if is_here {
            ours.shm.clone().and(theirs.shm.clone()).and_then(|address| ShmRail::probe(&address))
        } else {
            Err("it is on another machine".into())
        };
        match probed.map_err(|why| format!("shm cannot reach rank {rank}: {}", inert(&why))) {
            Ok(()) => neighbours.push(rank),
            Err(why) if settings.provider == Provider::Shm => return Err(Error::Unavailable(why)),
            Err(why) if is_here => notes.push(why),
            Err(_) => {}
        }
    }
    Ok(neighbours)
}

/// Our address on the network that joins the ranks. Ranks on the hub's own host may have reached
/// it by loopback, and then take the address at which the others found it.
fn outward_ip(all: &[RankInfo], ours: &RankInfo) -> std::net::IpAddr {
    let mut candidates = [ours.ends.rank].into_iter().chain(all.iter().map(|other| other.ends.hub));
    candidates.find(|ip| !ip.is_loopback()).unwrap_or(ours.ends.rank)
}
