//! Each rule of placement, by example.

mod common;

use common::{machine, names, peer};
use railcast_topology::{Peer, Placement, place};

/// Places `peers` on the NICs of the machine's fabric that are PCI devices.
fn place_on(name: &str, peers: &[Peer]) -> Vec<Placement> {
    let topology = machine(name);
    let mut nics = topology.fabric_nics();
    nics.retain(|nic| nic.pci().is_some());
    place(&topology, &nics, peers)
}

fn nics_on(name: &str, peers: &[Peer]) -> Vec<String> {
    place_on(name, peers).iter().map(|placement| names(&placement.nics)).collect()
}

fn with_gpu(peer: Peer, gpu: &str) -> Peer {
    Peer { gpu: Some(gpu.to_owned()), ..peer }
}

#[test]
fn with_fewer_ranks_than_nics_each_takes_its_own_share() {
    let peers = [peer(0, 0), peer(1, 0), peer(2, 0), peer(3, 1)];
    assert_eq!(nics_on("two-packages", &peers), ["efa0", "efa1", "efa2 efa3", "efa4 efa5"]);
}

#[test]
fn with_more_ranks_than_nics_the_package_rank_chooses() {
    let peers = [2, 4, 6, 8, u32::MAX].map(|rank| peer(rank, 1));
    assert_eq!(nics_on("two-packages", &peers), ["efa4", "efa5", "efa4", "efa5", "efa4"]);
}

#[test]
fn a_package_without_a_nic_uses_the_nearest() {
    let placements = place_on("four-packages", &[peer(0, 1), peer(1, 5)]);
    assert_eq!(names(&placements[0].nics), "mlx5_0 mlx5_1");
    assert_eq!(names(&placements[1].nics), "mlx5_2");
    assert!(placements[1].reason.contains("NUMA distance 16"), "{}", placements[1].reason);
}

#[test]
fn a_nic_of_unknown_position_comes_after_local_ones_and_before_remote_ones() {
    let topology = machine("four-packages");
    let placements = place(&topology, &topology.fabric_nics(), &[peer(0, 2), peer(1, 5)]);
    assert_eq!(names(&placements[0].nics), "mlx5_2");
    assert_eq!(names(&placements[1].nics), "rxe0");
}

#[test]
fn packages_with_the_same_nics_continue_one_round() {
    let peers: Vec<_> = (0..6).map(|rank| peer(rank, rank / 3)).collect();
    assert_eq!(nics_on("shared-nodes", &peers), ["eth0", "eth1", "eth0", "eth1", "eth0", "eth1"]);
}

#[test]
fn unbound_ranks_spread_over_all_nics() {
    let peers = [peer(0, None), peer(1, None)];
    assert_eq!(nics_on("two-packages", &peers), ["efa0 efa1 efa2", "efa3 efa4 efa5"]);
}

#[test]
fn a_gpu_outweighs_the_package_and_gpus_on_one_switch_divide_its_nics() {
    let peers = [(0, "1"), (1, "2"), (2, "3")].map(|(rank, gpu)| with_gpu(peer(rank, 0), gpu));
    assert_eq!(nics_on("two-packages", &peers), ["efa2 efa3", "efa4", "efa5"]);
}

#[test]
fn an_unknown_gpu_leads_the_reason() {
    let placements = place_on("two-packages", &[with_gpu(peer(0, 1), "cuda9")]);
    assert_eq!(names(&placements[0].nics), "efa4 efa5");
    assert!(placements[0].reason.starts_with("there is no GPU `cuda9`"));
}

/// Open MPI has both indexed local peers by global rank and given unbound ranks one package rank.
#[test]
fn package_ranks_count_from_zero_on_a_later_host_in_any_order() {
    let peers = [
        peer(13, 1),
        peer(8, 0),
        peer(15, None),
        peer(11, 1),
        peer(14, 0),
        peer(9, 1),
        peer(12, 0),
        peer(10, None),
    ];
    let placements = place_on("two-packages", &peers);
    let seen: Vec<_> =
        placements.iter().map(|p| (p.rank, p.package_rank, names(&p.nics))).collect();
    let expected = [
        (8, Some(0), "efa0"),
        (9, Some(0), "efa4"),
        (10, None, "efa0 efa1 efa2"),
        (11, Some(1), "efa5"),
        (12, Some(1), "efa1"),
        (13, Some(2), "efa4"),
        (14, Some(2), "efa2 efa3"),
        (15, None, "efa3 efa4 efa5"),
    ];
    assert_eq!(
        seen,
        expected.map(|(rank, package_rank, nics)| (rank, package_rank, nics.to_owned()))
    );
}

#[test]
fn a_rank_far_beyond_the_number_of_peers_is_still_the_first_of_its_package() {
    let placements = place_on("two-packages", &[peer(u32::MAX, 1)]);
    assert_eq!(placements[0].package_rank, Some(0));
    assert_eq!(names(&placements[0].nics), "efa4 efa5");
}
