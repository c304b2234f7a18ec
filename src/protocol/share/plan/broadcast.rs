//! The plan for ranks that all want the bytes at once.
//!
//! The bytes are cut into stripes, so that all of a host's NICs carry some. Each stripe leaves the
//! root's host, and enters every other, through one rank: that host's *gateway* for it. From there
//! it spreads through memory, package by package.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use super::tree::{HOP, Tree};
use crate::{
    Rank,
    protocol::{
        Roster,
        wire::frame::{Part, Stripe},
    },
};

pub(crate) struct Plan {
    pub chunk: usize,
    /// For each rank but the root.
    pub parts: BTreeMap<Rank, Part>,
}

struct Host {
    ranks: Vec<Rank>,
    /// The ranks that each add a NIC, in the order of those NICs' names. So hosts that are alike
    /// pair ranks that are on the same network.
    gateways: Vec<Rank>,
}

/// The root decides this, from the byte count and the roster alone.
pub(crate) fn plan(roster: &Roster, group: &[Rank], root: Rank, bytes: usize) -> Plan {
    // Starting at the root gives broadcasts from different roots different relays.
    let (before, after) = group.split_at(group.partition_point(|&rank| rank < root));
    let hosts = partition(&[after, before].concat(), |rank| roster.member(rank).host);
    let hosts = Vec::from_iter(hosts.into_iter().map(|ranks| Host::new(ranks, roster)));
    let most_gateways = hosts.iter().map(|host| host.gateways.len()).max().unwrap_or(1);
    let stripes = if hosts.len() > 1 { most_gateways.min(bytes / HOP).max(1) } else { 1 };

    // The root's own stripe comes last. Its neighbours ask it for theirs first, and so can start to
    // pass them on at once.
    let home = &hosts[0].gateways;
    let roots_index = home.iter().position(|&rank| rank == root).expect("the first is a gateway");
    let shift = roots_index + home.len() - (stripes - 1) % home.len();

    let mut plan = Plan { chunk: usize::MAX, parts: BTreeMap::new() };
    let edge = |stripe| if stripe == stripes { bytes } else { bytes / stripes * stripe };
    for stripe in 0..stripes {
        let range = edge(stripe)..edge(stripe + 1);
        let gateway = |host: &Host| host.gateways[(stripe + shift) % host.gateways.len()];
        let gateways = Vec::from_iter(hosts.iter().map(gateway));
        let mut tree = Tree::new(range.len());
        if gateways[0] != root {
            tree.connect_by_memory(&[root, gateways[0]]);
        }
        tree.connect_by_network(&gateways);
        for (host, &gateway) in hosts.iter().zip(&gateways) {
            host.spread(gateway, root, roster, &mut tree);
        }
        plan.add(range, &tree, root);
    }
    plan.list_dependants(root);
    plan
}

impl Host {
    fn new(ranks: Vec<Rank>, roster: &Roster) -> Self {
        let nics = |rank| roster.member(rank).rails.iter().filter_map(|card| card.nic.as_deref());
        let (mut gateways, mut used) = (Vec::new(), BTreeSet::new());
        for &rank in &ranks {
            if gateways.is_empty() || nics(rank).any(|nic| !used.contains(nic)) {
                gateways.push(rank);
                used.extend(nics(rank));
            }
        }
        gateways.sort_by_key(|&rank| nics(rank).min());
        Self { ranks, gateways }
    }

    /// Feeds the host's other ranks from `gateway`.
    fn spread(&self, gateway: Rank, root: Rank, roster: &Roster, tree: &mut Tree) {
        let others = self.ranks.iter().copied().filter(|&rank| rank != gateway && rank != root);
        let ranks = Vec::from_iter([gateway].into_iter().chain(others));
        if !ranks.iter().all(|&rank| roster.are_neighbours(gateway, rank)) {
            return tree.connect_by_network(&ranks);
        }
        let packages = partition(&ranks, |rank| roster.member(rank).package);
        tree.connect_by_memory(&Vec::from_iter(packages.iter().map(|package| package[0])));
        for package in &packages {
            tree.connect_by_memory(package);
        }
    }
}

impl Plan {
    fn add(&mut self, range: Range<usize>, tree: &Tree, root: Rank) {
        self.chunk = self.chunk.min(tree.chunk);
        let middle = range.start + range.len() / 2;
        for &rank in tree.parents.keys() {
            let stripes = &mut self.parts.entry(rank).or_default().stripes;
            for (half, range) in [range.start..middle, middle..range.end].into_iter().enumerate() {
                let sources = tree.sources(rank, root, half);
                match stripes.last_mut() {
                    _ if range.is_empty() => {}
                    Some(last) if last.sources == sources => last.range.end = range.end,
                    _ => stripes.push(Stripe { range, sources }),
                }
            }
        }
    }

    fn list_dependants(&mut self, root: Rank) {
        let mut pairs = BTreeSet::new();
        for (&rank, part) in &self.parts {
            let sources = part.stripes.iter().flat_map(|stripe| &stripe.sources);
            pairs.extend(sources.filter(|&&source| source != root).map(|&source| (source, rank)));
        }
        for (source, rank) in pairs {
            self.parts.get_mut(&source).expect("sources are receivers").dependants.push(rank);
        }
    }
}

/// Splits `ranks` by `key`. Parts, and the ranks in each, keep their order.
fn partition<K: std::hash::Hash + Eq>(ranks: &[Rank], key: impl Fn(Rank) -> K) -> Vec<Vec<Rank>> {
    let mut parts = indexmap::IndexMap::<K, Vec<Rank>>::new();
    for &rank in ranks {
        parts.entry(key(rank)).or_default().push(rank);
    }
    parts.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{Member, RailCard};

    /// `hosts` hosts of `each` ranks, which alternate between two packages and share `nics` NICs.
    fn roster(hosts: u32, each: u32, nics: u32) -> Roster {
        let card = |nic| RailCard {
            nic: Some(format!("nic{nic}")),
            max_message: 256,
            max_chunk: 1,
            ..RailCard::default()
        };
        let member = |rank: Rank| Member {
            rails: vec![card(rank % each % nics)],
            host: (rank / each).into(),
            package: Some(rank % 2),
            neighbourhood: (rank / each).into(),
            ..Member::default()
        };
        Roster::of_job(0, (0..hosts * each).map(|rank| (rank, member(rank))))
    }

    fn plan_for(roster: &Roster, root: Rank, bytes: usize) -> Plan {
        plan(roster, &Vec::from_iter(roster.iter().map(|(rank, _)| rank)), root, bytes)
    }

    /// How many hops `byte` takes to reach `rank`.
    fn depth(plan: &Plan, mut rank: Rank, byte: usize) -> usize {
        let mut hops = 0;
        while let Some(Part { stripes, .. }) = plan.parts.get(&rank) {
            rank = stripes.iter().find(|stripe| stripe.range.contains(&byte)).unwrap().sources[0];
            hops += 1;
            assert!(hops <= plan.parts.len(), "the plan has a cycle");
        }
        hops
    }

    #[test]
    fn every_byte_reaches_every_rank_and_enters_each_host_once() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..300 {
            let (hosts, each) = (random.u32(1..40), random.u32(1..5));
            let (root, bytes) = (random.u32(..hosts * each), 1 << random.u32(..34));
            let roster = roster(hosts, each, random.u32(1..5));
            let plan = plan_for(&roster, root, bytes);
            assert_eq!(plan.parts.len() as u32, hosts * each - 1);
            let mut crossing = 0;
            for (&rank, Part { stripes, .. }) in &plan.parts {
                assert!(depth(&plan, rank, 0) > 0 && depth(&plan, rank, bytes - 1) > 0);
                assert_eq!(stripes.iter().map(|s| s.range.len()).sum::<usize>(), bytes);
                assert!(stripes.iter().all(|stripe| stripe.sources.last() == Some(&root)));
                let from_afar = stripes.iter().filter(|s| s.sources[0] / each != rank / each);
                crossing += from_afar.map(|stripe| stripe.range.len()).sum::<usize>();
            }
            assert_eq!(crossing, bytes * (hosts as usize - 1));
        }
    }

    #[test]
    fn much_data_is_pipelined_at_logarithmic_depth() {
        let bytes = 1 << 30;
        let plan = plan_for(&roster(1024, 1, 1), 5, bytes);
        let mut sent = BTreeMap::<Rank, usize>::new();
        for (&rank, Part { stripes, .. }) in &plan.parts {
            assert!(depth(&plan, rank, 0).max(depth(&plan, rank, bytes - 1)) <= 10);
            stripes.iter().for_each(|s| *sent.entry(s.sources[0]).or_default() += s.range.len());
        }
        assert_eq!(sent.values().max(), Some(&bytes));
    }

    #[test]
    fn each_nic_carries_an_equal_stripe_to_its_namesake() {
        let (bytes, each, nics) = (1 << 30, 8, 4);
        let plan = plan_for(&roster(3, each, nics), 10, bytes);
        let mut sent = BTreeMap::<(Rank, u32), usize>::new();
        for (&rank, part) in &plan.parts {
            for Stripe { range, sources } in &part.stripes {
                if sources[0] / each != rank / each {
                    assert_eq!(sources[0] % nics, rank % nics);
                    *sent.entry((sources[0] / each, rank % nics)).or_default() += range.len();
                }
            }
        }
        assert_eq!(Vec::from_iter(sent.into_values()), [bytes / 4; 8]);
    }

    #[test]
    fn little_data_takes_one_hop() {
        let plan = plan_for(&roster(64, 1, 1), 0, 8);
        assert!(plan.parts.keys().all(|&rank| depth(&plan, rank, 0) == 1));
    }
}
