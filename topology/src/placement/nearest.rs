//! Which NICs are nearest to a rank, and how to say so.

use std::cmp::Reverse;

use crate::{Gpu, Nic, Package, Topology};

/// How far a NIC is from a package or a GPU, the nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Distance {
    SamePackage,
    /// On a NUMA node that several packages share.
    SameNumaNode,
    /// It may be local, so it beats a NIC that is known not to be.
    Unknown,
    /// At this NUMA distance.
    Remote(u64),
}

/// The NICs that a rank may draw on.
pub(super) struct Nearest<'a> {
    pub nics: Vec<&'a Nic>,
    pub distance: Distance,
    /// Why these, as the first half of a placement's reason.
    pub why: String,
}

impl<'a> Nearest<'a> {
    pub fn to_package(topology: &Topology, nics: &[&'a Nic], package: &Package) -> Self {
        let number = package.number;
        let measure = |nic: &Nic| distance(topology, Some(number), &package.numa_nodes, nic);
        let Some((distance, nics)) = minima(nics, measure) else {
            return Self::all(nics, format!("bound to package {number}"));
        };
        let count = count_nics(nics.len());
        let why = match distance {
            Distance::SamePackage => format!("package {number} has {count}"),
            Distance::SameNumaNode => format!("package {number} has {count} on its NUMA node"),
            Distance::Unknown => {
                format!(
                    "package {number} has no NIC of its own, so it uses {count} of unknown position"
                )
            }
            Distance::Remote(distance) => format!(
                "package {number} has no NIC of its own, so it uses the nearest: \
                 {count} at NUMA distance {distance}"
            ),
        };
        Self { nics, distance, why }
    }

    pub fn to_gpu(topology: &Topology, nics: &[&'a Nic], gpu: &Gpu) -> Self {
        let position = &gpu.position;
        let name = format!("GPU {} ({})", gpu.index, gpu.pci);
        let measure = |nic: &Nic| {
            let distance = distance(topology, position.package, &position.numa_nodes, nic);
            (distance, Reverse(position.shared_ancestors(&nic.position)))
        };
        let Some(((distance, _), nics)) = minima(nics, measure) else {
            return Self::all(nics, format!("uses {name}"));
        };
        let count = count_nics(nics.len());
        let why = match distance {
            Distance::Remote(distance) => {
                format!("{name} is nearest to {count} at NUMA distance {distance}")
            }
            _ => format!("{name} is nearest to {count} in the PCI tree"),
        };
        Self { nics, distance, why }
    }

    /// Every NIC, for a rank that is no nearer to one than to another.
    pub fn all(nics: &[&'a Nic], because: String) -> Self {
        let why = match nics.len() {
            0 => because,
            count => format!("{because}, so it draws on the host's {}", count_nics(count)),
        };
        Self { nics: nics.to_vec(), distance: Distance::Unknown, why }
    }
}

fn distance(topology: &Topology, package: Option<u32>, numa_nodes: &[u32], nic: &Nic) -> Distance {
    let nic_nodes = &nic.position.numa_nodes;
    if package.is_some() && nic.package() == package {
        return Distance::SamePackage;
    }
    if nic.package().is_none() && numa_nodes.iter().any(|node| nic_nodes.contains(node)) {
        return Distance::SameNumaNode;
    }
    let from = |&from| nic_nodes.iter().map(move |&to| topology.numa_distance(from, to));
    numa_nodes.iter().flat_map(from).min().map_or(Distance::Unknown, Distance::Remote)
}

/// The least measure, and all the NICs that have it.
fn minima<'a, M: Ord>(nics: &[&'a Nic], measure: impl Fn(&Nic) -> M) -> Option<(M, Vec<&'a Nic>)> {
    let least = nics.iter().map(|nic| measure(nic)).min()?;
    let nics = nics.iter().copied().filter(|nic| measure(nic) == least).collect();
    Some((least, nics))
}

fn count_nics(count: usize) -> String {
    match count {
        1 => "1 NIC".to_owned(),
        _ => format!("{count} NICs"),
    }
}
