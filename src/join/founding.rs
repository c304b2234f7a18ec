//! The join of the ranks that start a job together.

use serde::{Deserialize, Serialize};
use topology::Peer;

use super::{
    draft::{Draft, Survey, check_buffers},
    rounds::{Ends, Rounds},
};
use crate::{
    Error, Provider, Rank, Result, config::Settings, inert::inert, protocol::Roster, rail::ShmRail,
};

/// What a rank says in the first round.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Introduction {
    incarnation: u64,
    machine: String,
    peer: Peer,
    ends: Ends,
    /// The address of its same-host rail, or why it has none.
    shm: Result<Vec<u8>, String>,
}

/// What a rank says in the second round.
#[derive(Serialize, Deserialize)]
pub(super) struct Reach {
    /// The ranks whose same-host rails it could connect to, and itself, in order.
    neighbours: Vec<Rank>,
    /// Whether it needs a fabric even if all are neighbours.
    wants_fabric: bool,
}

impl Reach {
    /// The neighbours of `rank`, if they all name the same ones. They normally do, and where they
    /// disagree, none uses shm.
    pub fn closed_circle(all: &[Self], rank: Rank) -> Option<&[Rank]> {
        let circle = &all[rank as usize].neighbours;
        let agrees = |&rank: &Rank| all.get(rank as usize).is_some_and(|r| r.neighbours == *circle);
        (circle.contains(&rank) && circle.iter().all(agrees)).then_some(circle)
    }
}

impl Introduction {
    pub fn new(survey: &Survey, rank: Rank) -> Self {
        let (incarnation, machine) = (survey.incarnation, survey.machine.clone());
        Self {
            incarnation,
            machine,
            peer: survey.peer(rank),
            ends: Ends::LOOPBACK,
            shm: survey.shm_address(),
        }
    }

    pub fn at(self, ends: Ends) -> Self {
        Self { ends, ..self }
    }
}

pub(super) async fn join(
    draft: &mut Draft,
    all: &[Introduction],
    rounds: &mut Rounds,
) -> Result<Roster> {
    let settings = draft.settings.clone();
    let ours = &all[settings.rank as usize];
    let neighbours = probe_neighbours(&settings, all, &mut draft.report.notes);
    let neighbours = rounds.share_failure(neighbours).await?;
    // A NIC or library that was named must not go unchecked, and latecomers may be anywhere.
    let wants_fabric = !settings.nics.is_empty()
        || settings.libfabric.is_some()
        || rounds.is_open_to_other_hosts(&settings);
    let reaches = rounds.exchange(Reach { neighbours, wants_fabric }).await?;

    let circle = Reach::closed_circle(&reaches, settings.rank);
    if let Some(circle) = circle.filter(|circle| circle.len() > 1 || settings.is_elastic) {
        let opened = draft.open_shm(all[0].incarnation, all[circle[0] as usize].incarnation);
        rounds.share_failure(opened).await?;
    }
    let is_needed = |reach: &Reach| reach.wants_fabric || reach.neighbours.len() < all.len();
    if settings.provider != Provider::Shm
        && (settings.provider != Provider::Auto || reaches.iter().any(is_needed))
    {
        let peers = (0..)
            .zip(all)
            .filter(|(_, other)| other.machine == ours.machine)
            .map(|(rank, other)| Peer { rank, ..other.peer.clone() });
        draft
            .open_fabric(settings.provider, peers.collect(), outward_ip(all, ours), rounds)
            .await?;
    }
    let members = rounds.conclude(draft.member(outward_ip(all, ours))).await?;
    let roster = Roster::new(settings.rank, (0..).zip(members))?;
    roster.iter().try_for_each(|(rank, member)| check_buffers(roster.member(0), rank, member))?;
    Ok(roster)
}

/// Ranks are neighbours when they can really connect. Hostnames say nothing about that: two hosts
/// can have one, and two containers on one host can be walled off from each other.
fn probe_neighbours(
    settings: &Settings,
    all: &[Introduction],
    notes: &mut Vec<String>,
) -> Result<Vec<Rank>> {
    if !matches!(settings.provider, Provider::Auto | Provider::Shm) {
        return Ok(vec![settings.rank]);
    }
    let (ours, mut neighbours) = (&all[settings.rank as usize], Vec::new());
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
            Err(why) => notes.extend(is_here.then_some(why)),
        }
    }
    Ok(neighbours)
}

/// Our address on the network that joins the ranks. Ranks on the hub's own host may have reached
/// it by loopback, and then take the address at which the others found it.
fn outward_ip(all: &[Introduction], ours: &Introduction) -> std::net::IpAddr {
    let mut candidates = [ours.ends.rank].into_iter().chain(all.iter().map(|other| other.ends.hub));
    candidates.find(|ip| !ip.is_loopback()).unwrap_or(ours.ends.rank)
}
