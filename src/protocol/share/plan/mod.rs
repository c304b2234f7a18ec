//! Who gets a broadcast from whom. The root decides, from the byte count and the roster alone.
//!
//! Bytes enter each host once, at its leader, and spread from there package by package. Between
//! hosts, a cost model picks the shape: flat or bushy for little data, where hops are what costs,
//! and for much data a pipeline in which no host sends more than one copy.

use std::{collections::BTreeMap, ops::Range};

use smallvec::SmallVec;

use crate::{
    Rank,
    protocol::{
        Roster,
        link::paths::MIN_CHUNK,
        wire::frame::{Part, Stripe},
    },
};

/// A hop's latency, as the bytes that a link carries in that time: 20 µs at 25 Gbit/s.
const HOP: usize = 64 << 10;
/// Chunks are sized so that filling a pipeline takes about this fraction of the whole time.
const FILL_SHARE: usize = 100;
/// Two trees match a chain only if every link is shared evenly between two flows, which tcp does
/// not do: on 16 hosts they reached 74% of the link. So they wait until a chain is too deep.
const LONGEST_CHAIN: usize = 32;

pub(super) struct Plan {
    pub chunk: usize,
    /// For each rank but the root.
    pub parts: BTreeMap<Rank, Part>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shape {
    /// Each node feeds this many: one makes a chain, and all make it flat.
    Tree(usize),
    /// Two binary trees that carry half the bytes each. A node that feeds others in one is a leaf
    /// of the other, which gives a chain's bandwidth at logarithmic depth (Sanders, Speck and
    /// Träff's two-tree broadcast).
    TwoTrees,
}

impl Shape {
    fn best(receivers: usize, bytes: usize) -> Self {
        let pipeline = if receivers <= LONGEST_CHAIN { Self::Tree(1) } else { Self::TwoTrees };
        let shapes = [receivers.max(1), 16, 8, 4, 2].map(Self::Tree).into_iter().chain([pipeline]);
        shapes.min_by_key(|shape| shape.cost(receivers, bytes)).expect("there are shapes")
    }

    /// How many times the last byte is passed on.
    fn relays(self, receivers: usize) -> usize {
        let parents = std::iter::successors(Some(receivers), |&node| {
            (node > 0).then(|| self.parent(node, receivers, 0))
        });
        parents.count().saturating_sub(2)
    }

    fn chunk(self, receivers: usize, bytes: usize) -> usize {
        match self.relays(receivers) {
            0 => usize::MAX,
            relays => bytes / (FILL_SHARE * relays),
        }
    }

    /// The time taken, in bytes through one link.
    fn cost(self, receivers: usize, bytes: usize) -> usize {
        let (copies, fan_out) = match self {
            Self::Tree(fan_out) => (fan_out.min(receivers), fan_out),
            Self::TwoTrees => (1, 2),
        };
        let chunk = self.chunk(receivers, bytes).max(MIN_CHUNK).min(bytes);
        let hop = chunk.saturating_mul(fan_out).saturating_add(HOP);
        bytes.saturating_mul(copies).saturating_add(hop.saturating_mul(self.relays(receivers)))
    }

    /// Who feeds `node` with one half of the bytes. Node 0 has them all, and the rest count from 1.
    fn parent(self, node: usize, receivers: usize, half: usize) -> usize {
        let mirror = |node| if node == 0 { 0 } else { receivers + 1 - node };
        match self {
            Self::Tree(fan_out) => (node - 1) / fan_out,
            Self::TwoTrees if half == 0 => node / 2,
            Self::TwoTrees => mirror(mirror(node) / 2),
        }
    }
}

struct Builder {
    bytes: usize,
    chunk: usize,
    /// Each rank's parent, for each half of the bytes.
    parents: BTreeMap<Rank, [Rank; 2]>,
}

impl Builder {
    /// Feeds `ranks` from the first of them.
    fn connect(&mut self, ranks: &[Rank], shape: Shape) {
        let receivers = ranks.len() - 1;
        self.chunk = self.chunk.min(shape.chunk(receivers, self.bytes));
        for (node, &rank) in ranks.iter().enumerate().skip(1) {
            self.parents
                .insert(rank, [0, 1].map(|half| ranks[shape.parent(node, receivers, half)]));
        }
    }

    fn connect_by_network(&mut self, ranks: &[Rank]) {
        self.connect(ranks, Shape::best(ranks.len() - 1, self.bytes));
    }

    /// Neighbours copy for themselves, so feeding many costs no more than feeding one.
    fn connect_by_memory(&mut self, ranks: &[Rank]) {
        self.connect(ranks, Shape::Tree(ranks.len()));
    }

    /// The parent, then the grandparent in case that fails, and the root as the last resort.
    fn stripe(&self, rank: Rank, root: Rank, half: usize, range: Range<usize>) -> Stripe {
        let parent = |rank: &Rank| Some(self.parents.get(rank)?[half]);
        let ancestors = std::iter::successors(parent(&rank), parent);
        let mut sources: SmallVec<_> = ancestors.take(2).chain([root]).collect();
        sources.dedup();
        Stripe { range, sources }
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

fn leaders(parts: &[Vec<Rank>]) -> Vec<Rank> {
    parts.iter().map(|part| part[0]).collect()
}

pub(super) fn plan(roster: &Roster, group: &[Rank], root: Rank, bytes: usize) -> Plan {
    // Starting at the root gives broadcasts from different roots different relays.
    let (before, after) = group.split_at(group.partition_point(|&rank| rank < root));
    let hosts = partition(&[after, before].concat(), |rank| roster.member(rank).host);

    let mut builder = Builder { bytes, chunk: usize::MAX, parents: BTreeMap::new() };
    builder.connect_by_network(&leaders(&hosts));
    for host in &hosts {
        if host[1..].iter().all(|&rank| roster.are_neighbours(host[0], rank)) {
            let packages = partition(host, |rank| roster.member(rank).package);
            builder.connect_by_memory(&leaders(&packages));
            packages.iter().for_each(|package| builder.connect_by_memory(package));
        } else {
            builder.connect_by_network(host);
        }
    }

    let is_split = builder.parents.values().any(|[a, b]| a != b);
    let mut parts = BTreeMap::<Rank, Part>::new();
    for &rank in builder.parents.keys() {
        let first = builder.stripe(rank, root, 0, 0..bytes / 2);
        let second = builder.stripe(rank, root, 1, bytes / 2..bytes);
        let mut stripes =
            if is_split { vec![first, second] } else { vec![Stripe { range: 0..bytes, ..first }] };
        stripes.retain(|stripe| !stripe.range.is_empty());
        for &source in stripes.iter().flat_map(|stripe| &stripe.sources).filter(|&&s| s != root) {
            parts.entry(source).or_default().dependants.push(rank);
        }
        parts.entry(rank).or_default().stripes = stripes;
    }
    Plan { chunk: builder.chunk, parts }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Member;

    /// `hosts` hosts of `each` ranks, which alternate between two packages.
    fn roster(hosts: u32, each: u32) -> Roster {
        let member = |rank: Rank| Member {
            host: (rank / each).into(),
            package: Some(rank % 2),
            neighbourhood: (rank / each).into(),
            ..Member::default()
        };
        Roster::new(0, (0..hosts * each).map(|rank| (rank, member(rank)))).unwrap()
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
            let roster = roster(hosts, each);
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
        let plan = plan_for(&roster(1024, 1), 5, bytes);
        let mut sent = BTreeMap::<Rank, usize>::new();
        for (&rank, Part { stripes, .. }) in &plan.parts {
            assert!(depth(&plan, rank, 0).max(depth(&plan, rank, bytes - 1)) <= 10);
            stripes.iter().for_each(|s| *sent.entry(s.sources[0]).or_default() += s.range.len());
        }
        assert_eq!(sent.values().max(), Some(&bytes));
    }

    #[test]
    fn little_data_takes_one_hop() {
        let plan = plan_for(&roster(64, 1), 0, 8);
        assert!(plan.parts.keys().all(|&rank| depth(&plan, rank, 0) == 1));
    }
}
