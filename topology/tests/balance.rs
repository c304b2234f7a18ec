//! Whole machines get a local, balanced placement for 1 to 64 ranks.

mod common;

use std::collections::BTreeMap;
use std::path::Path;

use common::peer;
use railcast_topology::{Nic, Peer, Placement, Topology, place};

#[test]
fn invented_machines() {
    for name in common::MACHINES {
        check_machine(name, &common::machine(name));
    }
}

/// Files of real machines belong to other projects, so a variable says where they are.
#[test]
fn real_machines() {
    let Some(folder) = std::env::var_os("RAILCAST_TEST_TOPOLOGIES") else {
        return eprintln!("skipped: RAILCAST_TEST_TOPOLOGIES names no folder of hwloc XML");
    };
    let folder = Path::new(&folder);
    let entries = folder.read_dir().unwrap();
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "xml"));
    assert!(!paths.is_empty(), "{} holds no machine", folder.display());
    for path in paths {
        check_machine(&path.to_string_lossy(), &Topology::from_xml(&path).unwrap());
    }
}

fn check_machine(name: &str, topology: &Topology) {
    let nics = topology.fabric_nics();
    assert!(!nics.is_empty(), "{name} has no NIC");
    let packages = topology.packages();
    for package in packages {
        assert_eq!(topology.package_of(&package.cpus), Some(package.number), "{name}");
    }

    for ranks in 1..=64 {
        let case = format!("{name} with {ranks} ranks");
        let package = |rank| packages[rank as usize % packages.len()].number;
        let bound: Vec<_> = (0..ranks).map(|rank| peer(rank, package(rank))).collect();
        check_packages(&case, topology, &nics, &place(topology, &nics, &bound));

        let unbound: Vec<_> = (0..ranks).map(|rank| peer(rank, None)).collect();
        check_even(&case, &nics, &place(topology, &nics, &unbound));
    }
    check_gpus(name, topology, &nics);
}

fn check_packages(case: &str, topology: &Topology, nics: &[Nic], placements: &[Placement]) {
    let mut by_local_nics = BTreeMap::<Vec<Nic>, Vec<Placement>>::new();
    for package in topology.packages() {
        let is_local =
            |nic: &&Nic| nic.numa_node().is_some_and(|node| package.numa_nodes.contains(&node));
        let local: Vec<Nic> = nics.iter().filter(is_local).cloned().collect();
        let mut members = placements.to_vec();
        members.retain(|placement| placement.package == Some(package.number));
        assert!(members.iter().all(|member| !member.nics.is_empty()), "{case}");
        if !local.is_empty() && !members.is_empty() {
            check_even(case, &local, &members);
            by_local_nics.entry(local).or_default().extend(members);
        }
    }
    for (local, members) in by_local_nics {
        assert!(spread(loads(&local, &members)) <= 1, "{case}: packages favour one NIC");
    }
}

/// The ranks use these NICs, all of them and no others, as evenly as whole numbers allow.
fn check_even(case: &str, nics: &[Nic], placements: &[Placement]) {
    let loads = loads(nics, placements);
    let shares: Vec<_> = placements.iter().map(|placement| placement.nics.len()).collect();
    let uses = nics.len().max(placements.len());
    assert_eq!(shares.iter().sum::<usize>(), uses, "{case}: a NIC is shared needlessly");
    assert_eq!(loads.iter().sum::<usize>(), uses, "{case}: a remote NIC is used");
    assert!(!loads.contains(&0), "{case}: a NIC is idle");
    assert!(spread(loads) <= 1 && spread(shares) <= 1, "{case}: uneven");
}

/// With a rank to a GPU, no rank leaves its GPU's package if that has a NIC.
fn check_gpus(name: &str, topology: &Topology, nics: &[Nic]) {
    let ranks = 0..topology.gpus().len() as u32;
    let peers: Vec<_> =
        ranks.map(|rank| Peer { gpu: Some(rank.to_string()), ..peer(rank, None) }).collect();
    for (gpu, placement) in topology.gpus().iter().zip(place(topology, nics, &peers)) {
        let is_local = |nic: &Nic| nic.package() == gpu.package();
        assert_eq!(
            placement.nics.iter().all(is_local),
            nics.iter().any(is_local),
            "{name}: {gpu:?}"
        );
    }
}

fn loads(nics: &[Nic], placements: &[Placement]) -> Vec<usize> {
    let load = |nic| placements.iter().filter(|placement| placement.nics.contains(nic)).count();
    nics.iter().map(load).collect()
}

fn spread(counts: Vec<usize>) -> usize {
    counts.iter().max().unwrap() - counts.iter().min().unwrap()
}
