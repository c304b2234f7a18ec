//! The join of the ranks that start a job together.

use serde::{Deserialize, Serialize};
use topology::Peer;

use super::{
    builder::{HostInfo, NodeBuilder, check_buffers},
    rounds::{Ends, Rounds},
};
use crate::{
    Error, Provider, Rank, Result,
    config::Settings,
    inert::inert,
    protocol::{Roster, Seat},
    rail::ShmRail,
};

/// What a rank says in the first round.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RankInfo {
    incarnation: u64,
    /// Rank 0's counts.
    job: u64,
    machine: String,
    host: u64,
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
    /// Whether it could use one, for nodes that connect from other hosts.
    is_open: bool,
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
    pub fn new(host_info: &HostInfo, rank: Rank, job: u64) -> Self {
        let incarnation = host_info.incarnation;
        let machine = host_info.machine.clone();
        Self {
            incarnation,
            job,
            machine,
            host: host_info.host,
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
    // Latecomers may be anywhere.
    let wants_fabric = settings.names_a_fabric() || rounds.expects_other_hosts(&settings);
    let is_open = settings.is_open_to_other_hosts();
    let reachabilities =
        rounds.all_gather(Reachability { neighbours, wants_fabric, is_open }).await?;

    let clique = Reachability::clique(&reachabilities, settings.rank);
    let opened = builder.open_shm(neighbourhood(all, ours, clique));
    rounds.share_failure(opened).await?;
    builder.has_neighbours =
        settings.is_elastic || clique.is_none_or(|it| it.len() > 1 || all.len() == 1);

    let is_needed = |reach: &Reachability| reach.wants_fabric || reach.neighbours.len() < all.len();
    let peers = (0..)
        .zip(all)
        .filter(|(_, other)| other.machine == ours.machine)
        .map(|(rank, other)| Peer { rank, ..other.peer.clone() });
    let (peers, ip) = (peers.collect(), outward_ip(all, ours));
    match settings.provider {
        Provider::Shm => {}
        Provider::Auto if !reachabilities.iter().any(is_needed) => {
            if reachabilities.iter().all(|reach| reach.is_open) {
                builder.try_fabric(peers, ip, rounds).await?;
            }
        }
        provider => builder.open_fabric(provider, peers, ip, rounds).await?,
    }
    let ours = builder.member(Seat { job: all[0].job, rank: settings.rank, issuer: None });
    let members = rounds.last_round(ours.clone()).await?;
    let roster = builder.roster(ours, members)?;
    (0..settings.world_size).try_for_each(|rank| roster.check(rank))?;
    for (rank, member) in roster.iter() {
        check_buffers(roster.member(0), rank, member)?;
    }
    Ok(roster)
}

/// Normally all the nodes of a host reach each other, whatever their jobs, and it is the host's.
fn neighbourhood(all: &[RankInfo], ours: &RankInfo, clique: Option<&[Rank]>) -> u64 {
    let Some(clique) = clique else { return ours.incarnation };
    let first = &all[clique[0] as usize];
    let on_host = (0..).zip(all).filter(|(_, other)| other.host == first.host);
    if on_host.map(|(rank, _)| rank).eq(clique.iter().copied()) {
        first.host
    } else {
        first.incarnation
    }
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
