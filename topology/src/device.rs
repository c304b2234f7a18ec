//! NICs and GPUs, and where they hang.

use crate::PciAddress;

/// Where a device hangs. The default is a position of which nothing is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    pub pci: Option<PciAddress>,
    /// The one package that the device is attached to.
    pub package: Option<u32>,
    /// Empty when the firmware says no more than "somewhere on this machine".
    pub numa_nodes: Vec<u32>,
    /// The ids of the packages, groups and bridges on the way from the machine down to the device.
    pub ancestors: Vec<u64>,
}

impl Position {
    /// How far the two devices' paths from the machine run together: further is nearer.
    pub fn shared_ancestors(&self, other: &Self) -> usize {
        let pairs = self.ancestors.iter().zip(&other.ancestors);
        pairs.take_while(|(ours, theirs)| ours == theirs).count()
    }

    fn numa_node(&self) -> Option<u32> {
        match self.numa_nodes[..] {
            [only] => Some(only),
            _ => None,
        }
    }
}

/// What a NIC can carry, the fastest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(dead_code, reason = "only Linux lists the last two")]
pub(crate) enum NicKind {
    Efa,
    Verbs,
    Interface,
    /// A bridge, a VLAN, a container's veth and the like.
    VirtualInterface,
    Loopback,
}

/// An RDMA device or a network interface. NICs sort by PCI address, then by name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Nic {
    pub(crate) position: Position,
    pub(crate) name: String,
}

impl Nic {
    /// The device's name, or the name that [`Topology::locate`](crate::Topology::locate) was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its PCI address; for a software device, that of the hardware beneath.
    pub fn pci(&self) -> Option<PciAddress> {
        self.position.pci
    }

    /// Its package, if it is known to be attached to just one.
    pub fn package(&self) -> Option<u32> {
        self.position.package
    }

    /// Its NUMA node, if it is known to be attached to just one.
    pub fn numa_node(&self) -> Option<u32> {
        self.position.numa_node()
    }
}

/// A GPU or another accelerator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    pub(crate) index: usize,
    pub(crate) pci: PciAddress,
    pub(crate) names: Vec<String>,
    pub(crate) position: Position,
}

impl Gpu {
    /// Its number among all the machine's GPUs, in order of PCI address.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Its PCI address.
    pub fn pci(&self) -> PciAddress {
        self.pci
    }

    /// hwloc's names for it, such as `cuda0` or `renderD128`. There may be none.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// Its package, if it is known to be attached to just one.
    pub fn package(&self) -> Option<u32> {
        self.position.package
    }

    /// Its NUMA node, if it is known to be attached to just one.
    pub fn numa_node(&self) -> Option<u32> {
        self.position.numa_node()
    }
}
