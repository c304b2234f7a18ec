//! System calls and sysfs.

use std::ffi::c_ulong;
use std::path::Path;
use std::{fs, io};

use rustix::process::getpid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::device::NicKind;
use crate::{CpuList, Error};

/// The most NUMA nodes that a kernel can be built for.
const MAX_NUMA_NODES: u32 = 1024;

pub fn machine_id() -> Result<String, Error> {
    const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
    match fs::read_to_string(BOOT_ID) {
        Ok(id) => Ok(id.trim().to_owned()),
        Err(cause) => Err(Error::Read { path: BOOT_ID.into(), cause }),
    }
}

pub fn process_cpus() -> io::Result<CpuList> {
    let set = sched_getaffinity(Some(getpid()))?;
    let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu));
    Ok(cpus.map(|cpu| cpu as u32).collect())
}

/// `cpus` must be among [`process_cpus`], so that they fit a `CpuSet`.
pub fn bind_this_thread(cpus: &CpuList) -> io::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|cpu| set.set(cpu as usize));
    Ok(sched_setaffinity(None, &set)?)
}

pub fn prefer_numa_node(mapping: *const [u8], node: u32) -> io::Result<()> {
    if !mapping.addr().is_multiple_of(rustix::param::page_size()) {
        return Err(invalid_input("the memory does not start on a page boundary"));
    }
    let no_such_node = || invalid_input("this process may use no such node");
    let mut nodes = [0 as c_ulong; (MAX_NUMA_NODES / c_ulong::BITS) as usize];
    let word = nodes.get_mut((node / c_ulong::BITS) as usize).ok_or_else(no_such_node)?;
    *word = 1 << (node % c_ulong::BITS);

    // SAFETY: the kernel reads one bit fewer than it is told to, which is exactly `nodes`. It
    // checks the address range itself, and a policy changes neither contents nor validity.
    let status = unsafe {
        libc::syscall(
            libc::SYS_mbind,
            mapping.addr(),
            mapping.len(),
            libc::MPOL_PREFERRED as c_ulong,
            nodes.as_ptr(),
            c_ulong::from(MAX_NUMA_NODES + 1),
            0 as c_ulong,
        )
    };
    if status == 0 {
        return Ok(());
    }
    let error = io::Error::last_os_error();
    Err(match error.raw_os_error() {
        Some(libc::EINVAL) => no_such_node(),
        Some(libc::EPERM) => io::Error::new(
            error.kind(),
            "mbind is not permitted; a container may need CAP_SYS_NICE",
        ),
        _ => error,
    })
}

/// Every RDMA device and interface in our network namespace, each with its kind if it is software.
pub fn nics() -> Vec<(String, NicKind)> {
    let rdma = file_names("/sys/class/infiniband").map(|name| (name, NicKind::Verbs));
    let interfaces = file_names("/sys/class/net").map(|name| {
        let kind = if name == "lo" { NicKind::Loopback } else { NicKind::VirtualInterface };
        (name, kind)
    });
    rdma.chain(interfaces).collect()
}

/// The one interface that a software RDMA device or a stacked interface sends through.
pub fn parent_interface(name: &str) -> Option<String> {
    parent_interface_in(Path::new("/sys/class"), name)
}

fn parent_interface_in(classes: &Path, name: &str) -> Option<String> {
    if let Ok(parent) = fs::read_to_string(classes.join("infiniband").join(name).join("parent")) {
        return Some(parent.trim().to_owned());
    }
    let mut lower = file_names(classes.join("net").join(name))
        .filter_map(|file| Some(file.strip_prefix("lower_")?.to_owned()));
    // A bond or bridge over several interfaces has no one position.
    lower.next().filter(|_| lower.next().is_none())
}

/// The names in a directory. One that is missing or unreadable has none.
fn file_names(directory: impl AsRef<Path>) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

fn invalid_input(cause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_parent_of_soft_roce_and_of_a_vlan_but_not_of_a_bond() {
        let classes = tempfile::tempdir().unwrap();
        let path = |path| classes.path().join(path);
        for directory in [
            "infiniband/rxe0",
            "net/vlan7/lower_eth1",
            "net/bond0/lower_eth0",
            "net/bond0/lower_eth1",
        ] {
            fs::create_dir_all(path(directory)).unwrap();
        }
        fs::write(path("infiniband/rxe0/parent"), "eth0\n").unwrap();

        let parent = |name| parent_interface_in(classes.path(), name);
        assert_eq!(parent("rxe0").as_deref(), Some("eth0"));
        assert_eq!(parent("vlan7").as_deref(), Some("eth1"));
        assert_eq!(parent("bond0"), None);
        assert_eq!(parent("absent"), None);
    }
}
