//! Reading machines, and finding things in them.

mod common;

use common::{machine, names};
use railcast_topology::{CpuList, Error, Topology};

#[test]
fn packages_keep_the_systems_numbers_and_their_disallowed_cpus() {
    let package_of = |name, cpus: &str| machine(name).package_of(&cpus.parse().unwrap());
    assert_eq!(package_of("two-packages", "0-3"), Some(0));
    assert_eq!(package_of("two-packages", "5"), Some(1));
    assert_eq!(package_of("four-packages", "3,7"), Some(5));
    assert_eq!(package_of("two-packages", "3-4"), None);
    assert_eq!(package_of("two-packages", "7-8"), None);
    assert_eq!(machine("two-packages").package_of(&CpuList::default()), None);
}

#[test]
fn the_fabrics_nics_are_of_one_kind() {
    let fabric = |name| names(&machine(name).fabric_nics());
    assert_eq!(fabric("two-packages"), "efa0 efa1 efa2 efa3 efa4 efa5");
    assert_eq!(fabric("four-packages"), "rxe0 mlx5_0 mlx5_1 mlx5_2");
    assert_eq!(fabric("shared-nodes"), "eth0 eth1 eth2 eth3");
}

#[test]
fn a_domain_is_located_by_address_and_then_by_name() {
    let topology = machine("four-packages");
    let locate = |name, pci: &str| {
        let nic = topology.locate(name, pci.parse().ok());
        assert_eq!(nic.name(), name);
        (nic.package(), nic.numa_node())
    };
    assert_eq!(locate("mlx5_0", "80:00.0"), (Some(2), Some(2)));
    assert_eq!(locate("renamed", "80:02.0"), (Some(2), Some(2)));
    assert_eq!(locate("mlx5_0", "ff:00.0"), (Some(0), Some(0)));
    assert_eq!(locate("mlx5_2-rdm", ""), (Some(2), Some(2)));
    assert_eq!(locate("mlx5_20", ""), (None, None));
}

#[test]
fn the_cpus_near_a_nic_are_its_packages_or_its_nodes() {
    let near = |name, nic| {
        let topology = machine(name);
        topology.cpus_near(&topology.locate(nic, None)).map(|cpus| cpus.to_string())
    };
    assert_eq!(near("four-packages", "mlx5_2").as_deref(), Some("2,6"));
    assert_eq!(near("shared-nodes", "eth2").as_deref(), Some("2-3"));
    assert_eq!(near("four-packages", "rxe0"), None);
}

#[test]
fn a_gpu_is_found_by_index_name_or_address() {
    let topology = machine("two-packages");
    let index = |name| topology.gpu(name).unwrap().index();
    assert_eq!(["1", " CUDA1 ", "12:02.0"].map(index), [1; 3]);
    assert_eq!(["3", "cuda3", "0000:81:03.0"].map(index), [3; 3]);

    let message = topology.gpu("4").unwrap_err().to_string();
    assert!(message.contains("no GPU `4`") && message.contains("3 at 0000:81:03.0"), "{message}");
}

#[test]
fn a_missing_file_is_told_from_a_malformed_one() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("machine.xml");
    assert!(matches!(Topology::from_xml(&path), Err(Error::Read { .. })));

    let whole = include_str!("machines/two-packages.xml");
    for text in ["", "\0", "not XML", "<html/>", &whole[..whole.len() / 2]] {
        std::fs::write(&path, text).unwrap();
        assert!(matches!(Topology::from_xml(&path), Err(Error::InvalidXml { .. })), "{text}");
    }
}
