//! What holds for any peers and any NICs, sensible or not.

mod common;

use std::sync::LazyLock;

use proptest::collection::{btree_set, vec};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;
use proptest::{option, proptest};
use railcast_topology::{CpuList, Nic, Peer, Topology, place};

static MACHINES: LazyLock<[Topology; 3]> = LazyLock::new(|| common::MACHINES.map(common::machine));

/// Ranks may repeat, and packages and GPUs need not exist.
fn any_peer() -> impl Strategy<Value = Peer> {
    let rank = prop_oneof![0..32u32, any::<u32>()];
    let gpu = option::weighted(0.3, "[0-4]|cuda[0-4]|[0-9a-f:.]{0,12}");
    (rank, option::of(0..7u32), gpu).prop_map(|(rank, package, gpu)| Peer { rank, package, gpu })
}

/// A machine with any few of its NICs, perhaps one it does not know, and any peers.
fn any_host() -> impl Strategy<Value = (&'static Topology, Vec<Nic>, Vec<Peer>)> {
    select(MACHINES.iter().collect::<Vec<_>>()).prop_flat_map(|topology| {
        let stranger = topology.locate("stranger", None);
        let nics: Vec<Nic> = topology.nics().cloned().chain([stranger]).collect();
        let count = 0..=nics.len();
        (Just(topology), subsequence(nics, count), vec(any_peer(), 0..24))
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0x70b0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn order_never_matters(
        ((topology, nics, peers), shuffled_nics, shuffled_peers) in any_host().prop_flat_map(|host| {
            let (nics, peers) = (Just(host.1.clone()), Just(host.2.clone()));
            (Just(host), nics.prop_shuffle(), peers.prop_shuffle())
        })
    ) {
        let shuffled = place(topology, &shuffled_nics, &shuffled_peers);
        prop_assert_eq!(place(topology, &nics, &peers), shuffled);
    }

    #[test]
    fn every_peer_gets_a_reason_and_some_of_the_nics_offered((topology, nics, peers) in any_host()) {
        let placements = place(topology, &nics, &peers);
        prop_assert_eq!(placements.len(), peers.len());
        for placement in placements {
            prop_assert!(!placement.reason.is_empty());
            prop_assert_eq!(placement.nics.is_empty(), nics.is_empty());
            prop_assert!(placement.nics.iter().all(|nic| nics.contains(nic)));
        }
    }

    #[test]
    fn a_package_rank_counts_the_lower_ranks_of_its_package((topology, nics, peers) in any_host()) {
        let placements = place(topology, &nics, &peers);
        prop_assert!(placements.is_sorted_by_key(|placement| placement.rank));
        for (index, placement) in placements.iter().enumerate() {
            let lower = placements[..index].iter().filter(|other| other.package == placement.package);
            prop_assert_eq!(placement.package_rank, placement.package.map(|_| lower.count() as u32));
        }
    }

    #[test]
    fn a_cpu_list_survives_printing(cpus in btree_set(0..96u32, 1..64)) {
        let cpus = CpuList::from_iter(cpus);
        prop_assert_eq!(cpus.to_string().parse::<CpuList>().unwrap(), cpus);
    }
}
