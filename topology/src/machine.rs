//! A machine as plain data, and the questions one can ask of it.

use std::collections::BTreeMap;

use crate::device::{NicKind, Position};
use crate::{CpuList, Error, Gpu, Nic, PciAddress};

/// Providers name a domain after its device, plus one of these for the type of endpoint.
const DOMAIN_SUFFIXES: [&str; 4] = ["-rdm", "-dgrm", "-dgram", "-xrc"];

/// ACPI's distances within a NUMA node and between two, for machines that report none.
const DEFAULT_LOCAL_DISTANCE: u64 = 10;
const DEFAULT_REMOTE_DISTANCE: u64 = 20;

/// A machine's packages, NUMA nodes, NICs and GPUs.
///
/// It covers the whole machine, whatever this process may use of it, and numbers things as the
/// operating system does. So two containers on one machine agree on what "package 1" is.
#[derive(Clone, Debug)]
pub struct Topology {
    pub(crate) packages: Vec<Package>,
    pub(crate) numa_distances: BTreeMap<(u32, u32), u64>,
    pub(crate) nics: Vec<(Nic, NicKind)>,
    /// Every PCI network function, even those whose names are in another network namespace.
    pub(crate) adapters: BTreeMap<PciAddress, Position>,
    pub(crate) gpus: Vec<Gpu>,
}

/// A CPU package, or socket.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Package {
    /// The operating system's number for it. Numbers may have gaps.
    pub number: u32,
    /// Its CPUs, whether or not this process may use them.
    pub cpus: CpuList,
    /// The NUMA nodes local to it, which it may share with other packages.
    pub numa_nodes: Vec<u32>,
}

impl Topology {
    /// The packages, in order of number. There is at least one.
    pub fn packages(&self) -> &[Package] {
        &self.packages
    }

    /// The package with this number.
    pub fn package(&self, number: u32) -> Option<&Package> {
        self.packages.iter().find(|package| package.number == number)
    }

    /// The number of the package that holds all of `cpus`, if one does.
    pub fn package_of(&self, cpus: &CpuList) -> Option<u32> {
        let holds = |package: &&Package| !cpus.is_empty() && cpus.is_subset(&package.cpus);
        self.packages.iter().find(holds).map(|package| package.number)
    }

    /// The CPUs near `nic`, for the threads that serve it: those of its package, or of the
    /// packages that share its NUMA node. `None` if its position is unknown.
    pub fn cpus_near(&self, nic: &Nic) -> Option<CpuList> {
        let is_near = |package: &&Package| match nic.package() {
            Some(number) => package.number == number,
            None => package.numa_nodes.iter().any(|node| nic.position.numa_nodes.contains(node)),
        };
        let near = self.packages.iter().filter(is_near);
        let cpus: CpuList = near.flat_map(|package| package.cpus.iter()).collect();
        (!cpus.is_empty()).then_some(cpus)
    }

    /// Every RDMA device and network interface.
    pub fn nics(&self) -> impl Iterator<Item = &Nic> {
        self.nics.iter().map(|(nic, _)| nic)
    }

    /// The NIC with this name, or with a domain of this name.
    pub fn nic(&self, name: &str) -> Result<&Nic, Error> {
        let named = |name: &str| {
            let exact = self.nics().find(|nic| nic.name == name);
            exact.or_else(|| self.nics().find(|nic| nic.name.eq_ignore_ascii_case(name)))
        };
        let device = DOMAIN_SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix));
        named(name).or_else(|| named(device?)).ok_or_else(|| Error::UnknownNic {
            name: name.to_owned(),
            known: self.nics().map(|nic| nic.name.clone()).collect(),
        })
    }

    /// The NICs of the fastest kind present: EFA devices, else other RDMA devices, else network
    /// interfaces. It stands in for a fabric's own list where there is no fabric to ask.
    pub fn fabric_nics(&self) -> Vec<Nic> {
        let fastest = self.nics.iter().map(|&(_, kind)| kind).min();
        let of_that_kind = self.nics.iter().filter(|&&(_, kind)| Some(kind) == fastest);
        of_that_kind.map(|(nic, _)| nic.clone()).collect()
    }

    /// Finds the device behind a fabric's domain, such as `rdmap16s27-rdm`, `rxe0` or `eth0`: by
    /// PCI address, else by name. A software device is where its parent interface is.
    ///
    /// The result bears `name`. If nothing matches, it is a usable NIC of unknown position.
    pub fn locate(&self, name: &str, pci: Option<PciAddress>) -> Nic {
        let by_address = pci.and_then(|pci| self.adapters.get(&pci));
        let position = by_address.or_else(|| Some(&self.nic(name).ok()?.position));
        Nic {
            name: name.to_owned(),
            position: position.cloned().unwrap_or(Position { pci, ..Position::default() }),
        }
    }

    /// The GPUs, in order of PCI address.
    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    /// The GPU with this [index](Gpu::index), [name](Gpu::names) or PCI address.
    pub fn gpu(&self, name: &str) -> Result<&Gpu, Error> {
        let name = name.trim();
        let (index, pci) = (name.parse().ok(), name.parse().ok());
        let matches = |gpu: &&Gpu| {
            Some(gpu.index) == index
                || Some(gpu.pci) == pci
                || gpu.names.iter().any(|known| known.eq_ignore_ascii_case(name))
        };
        let describe = |gpu: &Gpu| format!("{} at {}", gpu.index, gpu.pci);
        self.gpus.iter().find(matches).ok_or_else(|| Error::UnknownGpu {
            name: name.to_owned(),
            known: self.gpus.iter().map(describe).collect(),
        })
    }

    /// The relative latency from one NUMA node to another, where 10 is a node's own.
    pub fn numa_distance(&self, from: u32, to: u32) -> u64 {
        match self.numa_distances.get(&(from, to)) {
            Some(&distance) => distance,
            None if from == to => DEFAULT_LOCAL_DISTANCE,
            None => DEFAULT_REMOTE_DISTANCE,
        }
    }
}
