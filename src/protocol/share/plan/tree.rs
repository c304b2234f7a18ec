//! The tree along which one stripe spreads.
//!
//! Between hosts, a cost model picks the shape: flat or bushy for little data, where hops are what
//! costs, and for much data a pipeline in which no rank sends more than one copy.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use crate::{Rank, protocol::link::paths::MIN_CHUNK};

/// A hop's latency, as the bytes that a link carries in that time: 20 µs at 25 Gbit/s.
pub(super) const HOP: usize = 64 << 10;
/// Chunks are sized so that filling a pipeline takes about this fraction of the whole time.
const FILL_SHARE: usize = 100;
/// Two trees match a chain only if every link is shared evenly between two flows, which tcp does
/// not do: on 16 hosts they reached 74% of the link. So they wait until a chain is too deep.
const LONGEST_CHAIN: usize = 32;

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

pub(super) struct Tree {
    bytes: usize,
    /// How much a relay should take at once.
    pub chunk: usize,
    /// Each rank's parent, for each half of the bytes.
    pub parents: BTreeMap<Rank, [Rank; 2]>,
}

impl Tree {
    pub fn new(bytes: usize) -> Self {
        Self { bytes, chunk: usize::MAX, parents: BTreeMap::new() }
    }

    /// Feeds `ranks` from the first of them.
    fn connect(&mut self, ranks: &[Rank], shape: Shape) {
        let receivers = ranks.len() - 1;
        self.chunk = self.chunk.min(shape.chunk(receivers, self.bytes));
        for (node, &rank) in ranks.iter().enumerate().skip(1) {
            self.parents
                .insert(rank, [0, 1].map(|half| ranks[shape.parent(node, receivers, half)]));
        }
    }

    pub fn connect_by_network(&mut self, ranks: &[Rank]) {
        self.connect(ranks, Shape::best(ranks.len() - 1, self.bytes));
    }

    /// Neighbours copy for themselves, so feeding many costs no more than feeding one.
    pub fn connect_by_memory(&mut self, ranks: &[Rank]) {
        self.connect(ranks, Shape::Tree(ranks.len()));
    }

    /// The parent, then the grandparent in case that fails, and the root as the last resort.
    pub fn sources(&self, rank: Rank, root: Rank, half: usize) -> SmallVec<[Rank; 3]> {
        let parent = |rank: &Rank| Some(self.parents.get(rank)?[half]);
        let ancestors = std::iter::successors(parent(&rank), parent);
        let mut sources: SmallVec<_> = ancestors.take(2).chain([root]).collect();
        sources.dedup();
        sources
    }
}
