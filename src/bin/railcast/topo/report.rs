//! A machine and its ranks, as a tree or as JSON.

use std::fmt;

use railcast::Rank;
use serde::Serialize;
use termtree::Tree;
use topology::{Gpu, Nic, Placement, Topology};

#[derive(Serialize)]
pub struct Report {
    ranks: Vec<RankEntry>,
    packages: Vec<PackageEntry>,
    nics: Vec<NicEntry>,
    gpus: Vec<GpuEntry>,
    /// Why each NIC that placement leaves out is left out.
    passed_over: Vec<String>,
}

#[derive(Serialize)]
struct RankEntry {
    rank: Rank,
    package: Option<u32>,
    package_rank: Option<u32>,
    nics: Vec<String>,
    reason: String,
}

#[derive(Serialize)]
struct PackageEntry {
    package: u32,
    cpus: String,
    numa_nodes: Vec<u32>,
}

#[derive(Serialize)]
struct NicEntry {
    name: String,
    pci: Option<String>,
    package: Option<u32>,
    numa_node: Option<u32>,
}

#[derive(Serialize)]
struct GpuEntry {
    index: usize,
    names: Vec<String>,
    pci: String,
    package: Option<u32>,
    numa_node: Option<u32>,
}

impl Report {
    pub fn new(
        topology: &Topology,
        nics: &[Nic],
        placements: Vec<Placement>,
        passed_over: Vec<String>,
    ) -> Self {
        let rank = |placement: Placement| RankEntry {
            rank: placement.rank,
            package: placement.package,
            package_rank: placement.package_rank,
            nics: placement.nics.iter().map(|nic| nic.name().to_owned()).collect(),
            reason: placement.reason,
        };
        let package = |package: &topology::Package| PackageEntry {
            package: package.number,
            cpus: package.cpus.to_string(),
            numa_nodes: package.numa_nodes.clone(),
        };
        let nic = |nic: &Nic| NicEntry {
            name: nic.name().to_owned(),
            pci: nic.pci().map(|pci| pci.to_string()),
            package: nic.package(),
            numa_node: nic.numa_node(),
        };
        let gpu = |gpu: &Gpu| GpuEntry {
            index: gpu.index(),
            names: gpu.names().to_vec(),
            pci: gpu.pci().to_string(),
            package: gpu.package(),
            numa_node: gpu.numa_node(),
        };
        Self {
            ranks: placements.into_iter().map(rank).collect(),
            packages: topology.packages().iter().map(package).collect(),
            nics: nics.iter().map(nic).collect(),
            gpus: topology.gpus().iter().map(gpu).collect(),
            passed_over,
        }
    }

    /// What is within `package`, or with `None` what is within no single package.
    fn leaves(&self, package: Option<u32>) -> impl Iterator<Item = Tree<String>> {
        let nics = self.nics.iter().filter(move |nic| nic.package == package);
        let gpus = self.gpus.iter().filter(move |gpu| gpu.package == package);
        let ranks = self.ranks.iter().filter(move |rank| rank.package == package);
        let labels = nics.map(NicEntry::label).chain(gpus.map(GpuEntry::label));
        labels.chain(ranks.map(RankEntry::label)).map(|label| Tree::new(label).with_multiline(true))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let packages = self
            .packages
            .iter()
            .map(|each| Tree::new(each.label()).with_leaves(self.leaves(Some(each.package))));
        Tree::new("machine".to_owned()).with_leaves(packages.chain(self.leaves(None))).fmt(f)?;
        for why in &self.passed_over {
            writeln!(f, "{why}")?;
        }
        Ok(())
    }
}

impl RankEntry {
    fn label(&self) -> String {
        let seat = self.package_rank.map(|n| format!(" (package rank {n})")).unwrap_or_default();
        let nics = if self.nics.is_empty() { "no NIC".to_owned() } else { self.nics.join(", ") };
        format!("rank {}{seat} uses {nics}\n  {}", self.rank, self.reason)
    }
}

impl PackageEntry {
    fn label(&self) -> String {
        let nodes: Vec<_> = self.numa_nodes.iter().map(u32::to_string).collect();
        format!("package {}: CPUs {}, NUMA node {}", self.package, self.cpus, nodes.join(","))
    }
}

impl NicEntry {
    fn label(&self) -> String {
        format!("NIC {}{}", self.name, whereabouts(self.pci.as_deref(), self.numa_node))
    }
}

impl GpuEntry {
    fn label(&self) -> String {
        let names = match &self.names[..] {
            [] => String::new(),
            names => format!(" ({})", names.join(", ")),
        };
        format!("GPU {}{names}{}", self.index, whereabouts(Some(&self.pci), self.numa_node))
    }
}

fn whereabouts(pci: Option<&str>, numa_node: Option<u32>) -> String {
    let pci = pci.map(|pci| format!(" at {pci}"));
    let node = numa_node.map(|node| format!(", NUMA node {node}"));
    pci.into_iter().chain(node).collect()
}
