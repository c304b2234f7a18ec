//! Gives each rank of a host its NICs.
//!
//! Each rank's GPU or package decides which NICs are nearest. Ranks with the same claim then form
//! a team, which divides those NICs. Ranks are only ever compared: every index is a position in a
//! team.

mod nearest;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use self::nearest::{Distance, Nearest};
use crate::{Nic, Topology};

/// What a rank tells the other ranks of its host.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Peer {
    /// Its rank in the job: any number.
    pub rank: u32,
    /// The package that holds all its CPUs, from [`Topology::package_of`].
    pub package: Option<u32>,
    /// Its GPU, in any form that [`Topology::gpu`] accepts.
    pub gpu: Option<String>,
}

/// The NICs chosen for a rank, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// Its rank in the job.
    pub rank: u32,
    /// The package that holds all its CPUs, if one does.
    pub package: Option<u32>,
    /// How many lower ranks are on that package.
    pub package_rank: Option<u32>,
    /// Its NICs; empty only if the host has none.
    pub nics: Vec<Nic>,
    /// The reason for the choice, for a person to read.
    pub reason: String,
}

/// What a team's ranks have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    /// GPUs with the same nearest NICs.
    Gpu,
    Package(u32),
    Anywhere,
}

/// Ranks that divide some NICs. Teams sort in the order they choose: the nearest first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Team<'a> {
    distance: Distance,
    claim: Claim,
    nics: Vec<&'a Nic>,
}

/// Divides `nics`, those of the fabric in use, among the `peers` of one host.
///
/// Returns a placement for each peer, in order of rank. The order of `nics` and of `peers` does
/// not matter.
///
/// A peer whose GPU is unknown is placed as if it had named none, and its reason says so. That way
/// one rank's mistake fails no other; a rank checks its own GPU with [`Topology::gpu`].
pub fn place(topology: &Topology, nics: &[Nic], peers: &[Peer]) -> Vec<Placement> {
    let mut nics: Vec<&Nic> = nics.iter().collect();
    nics.sort();
    nics.dedup();
    let mut peers: Vec<&Peer> = peers.iter().collect();
    peers.sort();

    let mut placements = Vec::with_capacity(peers.len());
    let mut package_sizes = BTreeMap::<u32, u32>::new();
    let mut teams = BTreeMap::<Team, Vec<usize>>::new();
    for (index, peer) in peers.into_iter().enumerate() {
        let (claim, Nearest { nics, distance, why }) = claim(topology, &nics, peer);
        teams.entry(Team { distance, claim, nics }).or_default().push(index);
        placements.push(Placement {
            rank: peer.rank,
            package: peer.package,
            package_rank: peer.package.map(|package| {
                let size = package_sizes.entry(package).or_default();
                std::mem::replace(size, *size + 1)
            }),
            nics: Vec::new(),
            reason: why,
        });
    }

    // Teams that draw on the same NICs continue one round, or all would favour the first NIC.
    let mut turns = BTreeMap::<&[&Nic], usize>::new();
    for (team, members) in &teams {
        let turn = turns.entry(&team.nics).or_default();
        for (seat, &index) in members.iter().enumerate() {
            let share = share(&team.nics, seat, members.len(), turn);
            let placement = &mut placements[index];
            placement.nics = share.iter().copied().cloned().collect();
            placement.reason += &describe_share(share.len(), team.nics.len(), members.len());
        }
    }
    placements
}

fn claim<'a>(topology: &Topology, nics: &[&'a Nic], peer: &Peer) -> (Claim, Nearest<'a>) {
    match peer.gpu.as_deref().map(|name| topology.gpu(name)) {
        Some(Ok(gpu)) => (Claim::Gpu, Nearest::to_gpu(topology, nics, gpu)),
        Some(Err(unknown)) => {
            let (claim, mut nearest) = claim_by_cpus(topology, nics, peer);
            nearest.why = format!("{unknown}; {}", nearest.why);
            (claim, nearest)
        }
        None => claim_by_cpus(topology, nics, peer),
    }
}

fn claim_by_cpus<'a>(topology: &Topology, nics: &[&'a Nic], peer: &Peer) -> (Claim, Nearest<'a>) {
    let anywhere = |because| (Claim::Anywhere, Nearest::all(nics, because));
    let Some(number) = peer.package else {
        return anywhere("not bound within one package".to_owned());
    };
    match topology.package(number) {
        Some(package) => (Claim::Package(number), Nearest::to_package(topology, nics, package)),
        None => anywhere(format!("this machine has no package {number}")),
    }
}

/// The NICs of the rank in `seat` of `seats`: its own run of them if there are enough, so that
/// neighbours on the PCI bus stay together, and otherwise the one whose `turn` it is.
fn share<'a, T>(nics: &'a [T], seat: usize, seats: usize, turn: &mut usize) -> &'a [T] {
    if nics.is_empty() || seats <= nics.len() {
        return &nics[seat * nics.len() / seats..(seat + 1) * nics.len() / seats];
    }
    let index = *turn % nics.len();
    *turn += 1;
    &nics[index..=index]
}

/// The second half of a placement's reason.
fn describe_share(taken: usize, nics: usize, ranks: usize) -> String {
    match (nics, ranks) {
        (0, _) => "; there is no NIC to use".to_owned(),
        (1, 1) => String::new(),
        (_, 1) => "; this rank takes them all".to_owned(),
        (1, _) => format!("; {ranks} ranks share it"),
        _ if ranks <= nics => format!("; {ranks} ranks divide them, and this one takes {taken}"),
        _ => format!("; {ranks} ranks take one each, in turn"),
    }
}
