//! Which of a host's verbs devices are on its fastest network.
//!
//! GPU servers have ports for storage and management beside those for compute. libfabric offers
//! them all alike, though they do not reach each other.

use std::{fmt, fs, path::Path};

use crate::Device;

/// What a port is attached to. IP subnets are no part of it, since RoCE clusters often give each
/// rail of one network its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Network {
    megabits: u64,
    /// None on Ethernet.
    subnet: Option<Subnet>,
}

/// An InfiniBand subnet. Most keep the default prefix, so its manager's LID helps to tell them apart.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Subnet {
    prefix: String,
    manager: String,
}

impl Network {
    /// Reads a port's directory in sysfs.
    pub fn of(port: &Path) -> Option<Self> {
        let read = |name| fs::read_to_string(port.join(name)).ok();
        // Such as "2.5 Gb/sec (1X SDR)".
        let gigabits: f64 = read("rate")?.split_whitespace().next()?.parse().ok()?;
        let subnet = if read("link_layer")?.trim() == "InfiniBand" {
            let prefix = Vec::from_iter(read("gids/0")?.split(':').take(4)).join(":");
            Some(Subnet { prefix, manager: read("sm_lid")?.trim().into() })
        } else {
            None
        };
        Some(Self { megabits: (gigabits * 1000.0) as u64, subnet })
    }

    pub fn is_ethernet(&self) -> bool {
        self.subnet.is_none()
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} Gbit/s ", self.megabits as f64 / 1000.0)?;
        match &self.subnet {
            Some(Subnet { prefix, manager }) => {
                write!(f, "InfiniBand (subnet {prefix}, manager {manager})")
            }
            None => write!(f, "Ethernet"),
        }
    }
}

/// A usable device that placement leaves out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PassedOver {
    /// The device's name.
    pub name: String,
    /// A sentence that names it.
    pub why: String,
}

/// Those of the `candidates` that are not on the best network that any of them is on. A name that
/// is no verbs device's, or whose network is unknown, is never among them.
pub fn off_the_best_network<'a>(candidates: impl IntoIterator<Item = &'a str>) -> Vec<PassedOver> {
    let candidates = Vec::from_iter(candidates);
    let mut ports = Vec::new();
    for device in Device::all() {
        if candidates.contains(&device.name.as_str())
            && let Some(network) = device.network()
        {
            ports.push((device.name, network));
        }
    }
    pass_over(&ports)
}

/// The best network has the most bandwidth in all, then the fastest ports, then InfiniBand. Subnets
/// that tie are all kept, as they are the planes of one fabric.
fn pass_over(ports: &[(String, Network)]) -> Vec<PassedOver> {
    let merit = |network: &Network| {
        let count = ports.iter().filter(|(_, other)| other == network).count() as u64;
        (count * network.megabits, network.megabits, !network.is_ethernet())
    };
    let Some(best) = ports.iter().map(|(_, network)| network).max_by_key(|it| merit(it)) else {
        return Vec::new();
    };
    let mut passed_over = Vec::new();
    for (name, network) in ports {
        if merit(network) < merit(best) {
            let why = format!(
                "{name} is passed over: it is on {network}, and this host has more bandwidth or \
                 faster ports on {best}; RAILCAST_NICS overrides that"
            );
            passed_over.push(PassedOver { name: name.clone(), why });
        }
    }
    passed_over
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A port as sysfs shows it.
    fn port(link_layer: &str, gigabits: &str, prefix: &str, manager: &str) -> Network {
        let dir = tempfile::tempdir().unwrap();
        let write = |name, text: &str| fs::write(dir.path().join(name), format!("{text}\n"));
        fs::create_dir(dir.path().join("gids")).unwrap();
        write("link_layer", link_layer).unwrap();
        write("rate", &format!("{gigabits} Gb/sec (4X NDR)")).unwrap();
        write("gids/0", &format!("{prefix}:0000:0000:0000:a088:c203:0001:0002")).unwrap();
        write("sm_lid", manager).unwrap();
        Network::of(dir.path()).unwrap()
    }

    /// The places of the ports that are passed over.
    fn left_out(ports: &[&Network]) -> Vec<usize> {
        let named = ports.iter().enumerate().map(|(at, &port)| (at.to_string(), port.clone()));
        pass_over(&Vec::from_iter(named)).iter().map(|it| it.name.parse().unwrap()).collect()
    }

    #[test]
    fn a_gpu_server_keeps_its_eight_compute_ports() {
        let compute = &port("InfiniBand", "400", "fe80", "0x1");
        let management = &port("Ethernet", "100", "fe80", "0x0");
        for storage in [
            &port("InfiniBand", "200", "fe80", "0x1"),
            &port("InfiniBand", "400", "fec0", "0x1"),
            &port("InfiniBand", "400", "fe80", "0x2"),
            &port("Ethernet", "400", "fe80", "0x0"),
        ] {
            let mut ports = [compute; 12];
            ports[1..3].copy_from_slice(&[storage, management]);
            ports[7..9].copy_from_slice(&[storage, management]);
            assert_eq!(left_out(&ports), [1, 2, 7, 8], "{storage}");
        }
    }

    #[test]
    fn equal_planes_are_all_kept_and_other_ties_are_broken() {
        let planes = ["fe80", "fec0"].map(|prefix| port("InfiniBand", "200", prefix, "0x1"));
        assert_eq!(left_out(&[&planes[0], &planes[1]]), []);
        let ethernet = |gigabits| port("Ethernet", gigabits, "fe80", "0x0");
        assert_eq!(left_out(&[&ethernet("200"), &planes[0]]), [0]);
        assert_eq!(left_out(&[&ethernet("100"), &ethernet("200"), &ethernet("100")]), [0, 2]);
        assert_eq!(left_out(&[]), []);
    }

    #[test]
    fn the_reason_names_both_networks() {
        let slow = ("mlx5_0".into(), port("Ethernet", "2.5", "fe80", "0x0"));
        let fast = ("mlx5_1".into(), port("InfiniBand", "400", "fe80", "0x1"));
        let why = &pass_over(&[slow, fast])[0].why;
        assert!(why.starts_with("mlx5_0 is passed over: it is on 2.5 Gbit/s Ethernet"), "{why}");
        assert!(why.contains("400 Gbit/s InfiniBand (subnet fe80:0000:0000:0000, manager 0x1)"));
    }
}
