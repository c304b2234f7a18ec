//! What the tests share.

#![allow(dead_code, reason = "each test binary uses its own part")]

use std::path::Path;

use railcast_topology::{Nic, Peer, Topology};

/// The names of the machines in `tests/machines`.
pub const MACHINES: [&str; 3] = ["two-packages", "four-packages", "shared-nodes"];

pub fn machine(name: &str) -> Topology {
    let machines = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/machines");
    Topology::from_xml(machines.join(name).with_extension("xml")).unwrap()
}

pub fn peer(rank: u32, package: impl Into<Option<u32>>) -> Peer {
    Peer { rank, package: package.into(), gpu: None }
}

/// The NICs' names, separated by spaces.
pub fn names(nics: &[Nic]) -> String {
    nics.iter().map(Nic::name).collect::<Vec<_>>().join(" ")
}
