//! Finds a host's packages and NICs, and places ranks on them.
//!
//! [`Topology`] is what hwloc knows of a machine, as plain data. [`place`] is a pure function of
//! it, so the ranks of a host each work out the same answer without a further word between them.
//!
//! ```
//! use railcast_topology::{Peer, Topology, current_cpus, place};
//!
//! let topology = Topology::discover()?;
//! let package = current_cpus().ok().and_then(|cpus| topology.package_of(&cpus));
//! let peers = [Peer { rank: 0, package, gpu: None }];
//! for placement in place(&topology, &topology.fabric_nics(), &peers) {
//!     println!("rank {}: {}", placement.rank, placement.reason);
//! }
//! # Ok::<(), railcast_topology::Error>(())
//! ```

mod cpu_list;
mod device;
mod discovery;
mod error;
mod machine;
mod os;
mod pci;
mod placement;

pub use cpu_list::CpuList;
pub use device::{Gpu, Nic};
pub use error::Error;
pub use machine::{Package, Topology};
pub use os::{bind_memory, bind_this_thread, current_cpus, machine_id};
pub use pci::PciAddress;
pub use placement::{Peer, Placement, place};
