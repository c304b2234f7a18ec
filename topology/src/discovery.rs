//! Copies what hwloc knows into a [`Topology`]. No other module sees hwloc.

use std::collections::BTreeMap;
use std::error::Error as StdError;
use std::fs;
use std::iter::successors;
use std::path::Path;

use hwlocality::object::TopologyObject as Object;
use hwlocality::object::attributes::{ObjectAttributes, PCIDeviceAttributes};
use hwlocality::object::distance::DistancesKind;
use hwlocality::object::types::{OSDeviceType, ObjectType};
use hwlocality::topology::builder::{BuildFlags, TopologyBuilder, TypeFilter};

use crate::cpu_list::MAX_CPU;
use crate::device::{NicKind, Position};
use crate::{Error, Gpu, Nic, Package, PciAddress, Topology, os};

/// hwloc components that do harm inside someone else's process, and add nothing to what Linux
/// tells: `x86` moves the calling thread over every CPU, `pci` reads a database of product names,
/// `gl` connects to X displays, and the rest start GPU runtimes, which is slow and breaks `fork`.
const UNWANTED_COMPONENTS: [&str; 8] =
    ["x86", "pci", "gl", "cuda", "nvml", "opencl", "rsmi", "levelzero"];

const VENDOR_AMAZON: u16 = 0x1d0f;
const VENDOR_AMD: u16 = 0x1002;
const VENDOR_NVIDIA: u16 = 0x10de;

/// The console chip of many older servers.
const DEVICE_AMD_ES1000: u16 = 0x515e;

const CLASS_NETWORK_FIRST: u16 = 0x0200;
const CLASS_NETWORK_LAST: u16 = 0x02ff;
const CLASS_VGA: u16 = 0x0300;
const CLASS_3D: u16 = 0x0302;
const CLASS_OTHER_DISPLAY: u16 = 0x0380;
const CLASS_INFINIBAND: u16 = 0x0c06;
const CLASS_ACCELERATOR: u16 = 0x1200;

type HwlocResult<T> = Result<T, Box<dyn StdError>>;

impl Topology {
    /// Discovers this machine, without moving the calling thread or starting any GPU runtime.
    #[doc(alias = "hwloc_topology_load")]
    pub fn discover() -> Result<Self, Error> {
        let mut topology =
            load_this_machine().map_err(|cause| Error::Discovery { cause: cause.to_string() })?;
        topology.add_software_nics(os::nics(), os::parent_interface);
        Ok(topology)
    }

    /// Reads a machine from a file written by `lstopo FILE.xml`.
    #[doc(alias = "hwloc_topology_set_xml")]
    pub fn from_xml(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        // hwloc would report a missing file and a malformed one alike.
        let xml = fs::read(path).map_err(|cause| Error::Read { path: path.to_owned(), cause })?;
        load_xml(&xml).map_err(|_| Error::InvalidXml { path: path.to_owned() })
    }

    /// Adds the NICs that hwloc leaves out for not being hardware, such as Soft-RoCE devices and
    /// VLANs, each at the position of the hardware beneath it.
    fn add_software_nics(
        &mut self,
        mut all: Vec<(String, NicKind)>,
        parent_of: impl Fn(&str) -> Option<String>,
    ) {
        /// Enough for Soft-RoCE on a VLAN on a bond on an adapter.
        const MAX_PARENTS: usize = 3;

        all.retain(|(name, _)| self.nics().all(|known| known.name != *name));
        let position = |name: &str| {
            let mut parents = successors(parent_of(name), |name| parent_of(name)).take(MAX_PARENTS);
            let hardware = parents.find_map(|parent| self.nic(&parent).ok());
            hardware.map(|nic| nic.position.clone()).unwrap_or_default()
        };
        let software =
            all.into_iter().map(|(name, kind)| (Nic { position: position(&name), name }, kind));
        let software: Vec<_> = software.collect();
        self.nics.extend(software);
        self.nics.sort();
    }
}

fn load_this_machine() -> HwlocResult<Topology> {
    let mut builder = builder()?;
    if cfg!(target_os = "linux") {
        for component in UNWANTED_COMPONENTS {
            // Excluding a component that is not installed fails, and that consumes the builder.
            if TopologyBuilder::new().without_component(component).is_ok() {
                builder = builder.without_component(component)?;
            }
        }
    }
    copy(&builder.build()?)
}

fn load_xml(xml: &[u8]) -> HwlocResult<Topology> {
    copy(&builder()?.from_xml(&String::from_utf8_lossy(xml))?.build()?)
}

fn builder() -> HwlocResult<TopologyBuilder> {
    Ok(TopologyBuilder::new()
        .with_flags(BuildFlags::INCLUDE_DISALLOWED)?
        // Caches are most of the files that hwloc would read on a large machine.
        .with_cpu_cache_type_filter(TypeFilter::KeepNone)?
        .with_io_type_filter(TypeFilter::KeepImportant)?
        // GPUs' names do not count as important.
        .with_type_filter(ObjectType::OSDevice, TypeFilter::KeepAll)?)
}

fn copy(hwloc: &hwlocality::Topology) -> HwlocResult<Topology> {
    let mut nics: Vec<_> = hwloc.os_devices().filter_map(|device| nic(hwloc, device)).collect();
    nics.sort();
    let adapters = hwloc.pci_devices().filter(|device| is_adapter(device));
    Ok(Topology {
        packages: packages(hwloc).into_iter().map(package).collect(),
        numa_distances: numa_distances(hwloc)?,
        nics,
        adapters: adapters
            .filter_map(|device| Some((address(device)?, position(hwloc, device))))
            .collect(),
        gpus: gpus(hwloc),
    })
}

fn packages(hwloc: &hwlocality::Topology) -> Vec<&Object> {
    let mut packages: Vec<_> = hwloc.objects_with_type(ObjectType::Package).collect();
    if packages.is_empty() {
        packages.push(hwloc.root_object());
    }
    packages.sort_by_key(|package| number(package));
    packages
}

fn package(object: &Object) -> Package {
    let cpus = object.cpuset().map(|set| members(set.iter_set())).unwrap_or_default();
    Package {
        number: number(object),
        cpus: cpus.into_iter().collect(),
        numa_nodes: numa_nodes(object),
    }
}

fn numa_distances(hwloc: &hwlocality::Topology) -> HwlocResult<BTreeMap<(u32, u32), u64>> {
    let latency = Some(DistancesKind::MEANS_LATENCY);
    let matrices = hwloc.distances_with_type(latency, ObjectType::NUMANode)?;
    Ok(matrices
        .iter()
        .flat_map(|matrix| matrix.object_distances())
        .filter_map(|((from, to), distance)| Some(((number(from?), number(to?)), distance)))
        .collect())
}

fn nic(hwloc: &hwlocality::Topology, device: &Object) -> Option<(Nic, NicKind)> {
    let (name, parent) = (name(device)?, device.parent()?);
    let vendor = pci(parent).map(|pci| pci.vendor_id());
    let kind = match os_device_type(device)? {
        OSDeviceType::OpenFabrics if vendor == Some(VENDOR_AMAZON) => NicKind::Efa,
        OSDeviceType::OpenFabrics => NicKind::Verbs,
        OSDeviceType::Network => NicKind::Interface,
        _ => return None,
    };
    let position = position(hwloc, if vendor.is_some() { parent } else { device });
    Some((Nic { name, position }, kind))
}

fn gpus(hwloc: &hwlocality::Topology) -> Vec<Gpu> {
    let gpus = hwloc.pci_devices().filter(|device| is_gpu(device));
    let by_address: BTreeMap<_, _> = gpus.filter_map(|gpu| Some((address(gpu)?, gpu))).collect();
    let gpu = |(index, (pci, device))| Gpu {
        index,
        pci,
        names: gpu_names(device).chain(stray_gpu_name(device)).collect(),
        position: position(hwloc, device),
    };
    by_address.into_iter().enumerate().map(gpu).collect()
}

fn gpu_names(parent: &Object) -> impl Iterator<Item = String> {
    use OSDeviceType::{CoProcessor, GPU};
    let names_gpu = |child: &&Object| matches!(os_device_type(child), Some(GPU | CoProcessor));
    parent.io_children().filter(names_gpu).filter_map(name)
}

/// On some machines, such as AWS's p4d, GPUs' names hang beside the GPUs and not under them.
fn stray_gpu_name(gpu: &Object) -> Option<String> {
    let bridge = gpu.parent()?;
    let mut siblings = bridge.io_children().filter(|sibling| is_gpu(sibling));
    gpu_names(bridge).nth(siblings.position(|sibling| std::ptr::eq(sibling, gpu))?)
}

fn position(hwloc: &hwlocality::Topology, device: &Object) -> Position {
    let mut ancestors: Vec<_> = device.ancestors().map(Object::global_persistent_index).collect();
    ancestors.reverse();
    let mut position = Position { pci: address(device), ancestors, ..Position::default() };

    // The smallest part of the machine that the device is known to be local to.
    let Some(home) = device.ancestors().find(|ancestor| ancestor.cpuset().is_some()) else {
        return position;
    };
    let holds_home =
        |package: &&Object| home.cpuset().is_some_and(|cpus| package.covers_cpuset(cpus));
    position.package = packages(hwloc).into_iter().find(holds_home).map(number);
    // hwloc hangs a device on the machine itself when the firmware names no node for it.
    if home.parent().is_some() || position.package.is_some() {
        position.numa_nodes = numa_nodes(home);
    }
    position
}

fn is_adapter(device: &Object) -> bool {
    let class = pci(device).map(|pci| pci.class_id());
    matches!(class, Some(CLASS_NETWORK_FIRST..=CLASS_NETWORK_LAST | CLASS_INFINIBAND))
}

fn is_gpu(device: &Object) -> bool {
    pci(device).is_some_and(|pci| match pci.class_id() {
        CLASS_3D | CLASS_OTHER_DISPLAY | CLASS_ACCELERATOR => true,
        // A server's console is a VGA device too, and must not shift the GPUs' indices.
        CLASS_VGA if pci.vendor_id() == VENDOR_AMD => pci.device_id() != DEVICE_AMD_ES1000,
        CLASS_VGA => pci.vendor_id() == VENDOR_NVIDIA,
        _ => false,
    })
}

/// The operating system's number for a package or NUMA node, or hwloc's where it has none.
fn number(object: &Object) -> u32 {
    object.os_index().unwrap_or(object.logical_index()) as u32
}

fn numa_nodes(object: &Object) -> Vec<u32> {
    object.nodeset().map(|set| members(set.iter_set())).unwrap_or_default()
}

/// The members of a bitmap, which a file may declare to be infinite.
fn members(bits: impl Iterator<Item = impl Into<usize>>) -> Vec<u32> {
    bits.map(|bit| bit.into() as u32).take_while(|&bit| bit <= MAX_CPU).collect()
}

fn name(object: &Object) -> Option<String> {
    Some(object.name()?.to_string_lossy().into_owned())
}

fn address(device: &Object) -> Option<PciAddress> {
    pci(device)
        .map(|pci| PciAddress::new(pci.domain(), pci.bus_id(), pci.bus_device(), pci.function()))
}

fn pci(object: &Object) -> Option<&PCIDeviceAttributes> {
    match object.attributes()? {
        ObjectAttributes::PCIDevice(attributes) => Some(attributes),
        _ => None,
    }
}

fn os_device_type(object: &Object) -> Option<OSDeviceType> {
    match object.attributes()? {
        ObjectAttributes::OSDevice(attributes) => Some(attributes.device_type()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_software_nic_is_where_the_hardware_beneath_it_is() {
        let mut topology = load_xml(include_bytes!("../tests/machines/shared-nodes.xml")).unwrap();
        let rdma = ["rxe0", "rxe1"].map(|name| (name.to_owned(), NicKind::Verbs));
        let interfaces = ["eth2", "vlan7"].map(|name| (name.to_owned(), NicKind::VirtualInterface));
        topology.add_software_nics([rdma, interfaces].concat(), |name| match name {
            "rxe0" => Some("vlan7".to_owned()),
            "vlan7" => Some("eth2".to_owned()),
            "rxe1" => Some("rxe1".to_owned()),
            _ => None,
        });

        let fabric = topology.fabric_nics();
        let nodes: Vec<_> = fabric.iter().map(|nic| (nic.name(), nic.numa_node())).collect();
        assert_eq!(nodes, [("rxe1", None), ("rxe0", Some(1))]);
        assert_eq!(topology.nics().filter(|nic| nic.name() == "eth2").count(), 1);
    }
}
