//! Discovery and binding on the machine that runs the tests.

#![cfg(target_os = "linux")]

use std::{fs, io, thread};

use memmap2::MmapMut;
use railcast_topology::{
    CpuList, Error, Topology, bind_memory, bind_this_thread, current_cpus, machine_id,
};

fn this_threads_cpus() -> CpuList {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    list.unwrap().parse().unwrap()
}

#[test]
fn every_cpu_we_may_use_is_in_a_package() {
    let topology = Topology::discover().unwrap();
    for cpu in current_cpus().unwrap().iter() {
        assert!(topology.package_of(&CpuList::from_iter([cpu])).is_some(), "CPU {cpu}");
    }
}

#[test]
fn software_devices_are_found_and_soft_roce_is_where_its_interface_is() {
    let topology = Topology::discover().unwrap();
    assert_eq!(topology.nic("lo").unwrap().pci(), None);
    for device in fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten() {
        let nic = topology.nic(&device.file_name().to_string_lossy()).unwrap();
        if let Ok(parent) = fs::read_to_string(device.path().join("parent")) {
            assert_eq!(nic.pci(), topology.locate(parent.trim(), None).pci());
        }
    }
}

#[test]
fn the_machine_id_is_a_stable_uuid() {
    let id = machine_id().unwrap();
    assert_eq!(id.len(), 36);
    assert_eq!(id, machine_id().unwrap());
}

#[test]
fn a_thread_is_bound_within_the_allowed_cpus_and_alone() {
    let allowed = current_cpus().unwrap();
    let (cpu, absent) = (allowed.iter().last().unwrap(), 60_000);
    let bound = thread::spawn(move || {
        bind_this_thread(&CpuList::from_iter([cpu, absent])).unwrap();
        let refused = bind_this_thread(&CpuList::from_iter([absent]));
        assert!(matches!(refused, Err(Error::CpusNotAllowed { .. })));
        this_threads_cpus()
    });
    assert_eq!(bound.join().unwrap(), CpuList::from_iter([cpu]));
    assert_eq!(current_cpus().unwrap(), allowed);
}

#[test]
fn untouched_mappings_come_to_prefer_a_node() {
    const LEN: usize = 1 << 20;
    let topology = Topology::discover().unwrap();
    let node = *topology.packages().last().unwrap().numa_nodes.last().unwrap();
    let memfd = rustix::fs::memfd_create("pool", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&memfd, LEN as u64).unwrap();
    // SAFETY: nothing else has the file, so nothing can change or truncate it.
    let shared = unsafe { MmapMut::map_mut(&memfd) }.unwrap();

    for mapping in [MmapMut::map_anon(LEN).unwrap(), shared] {
        match bind_memory(&mapping[..], node) {
            Err(Error::BindMemory { cause, .. }) if is_forbidden(&cause) => {
                return eprintln!("skipped: {cause}");
            }
            result => result.unwrap(),
        }
        let expected = format!("{:x} prefer:{node}", mapping.as_ptr().addr());
        let maps = fs::read_to_string("/proc/self/numa_maps").unwrap();
        assert!(maps.contains(&expected), "no `{expected}` in\n{maps}");
    }
}

fn is_forbidden(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::Unsupported)
}

#[test]
fn a_refused_memory_binding_names_its_cause() {
    let mapping = MmapMut::map_anon(1 << 16).unwrap();
    let refusal = |memory: &[u8], node| bind_memory(memory, node).unwrap_err().to_string();
    assert!(refusal(&mapping, u32::MAX).contains("no such node"));
    assert!(refusal(&mapping[1..], 0).contains("page boundary"));
}
