//! What is asked of the operating system directly, without loading a topology.

#[cfg_attr(all(target_os = "linux", not(feature = "portable")), path = "linux.rs")]
#[cfg_attr(any(not(target_os = "linux"), feature = "portable"), path = "unsupported.rs")]
mod sys;

pub(crate) use sys::{nics, parent_interface};

use crate::{CpuList, Error};

/// Identifies the running kernel: the same in all containers and network namespaces of a machine,
/// and different on two machines, whatever their hostnames. Beyond Linux it is the hostname.
pub fn machine_id() -> Result<String, Error> {
    sys::machine_id()
}

/// The CPUs that this process is bound to, as `taskset -p` shows them: those of its main thread.
#[doc(alias = "sched_getaffinity")]
pub fn current_cpus() -> Result<CpuList, Error> {
    sys::process_cpus().map_err(|cause| Error::UnknownBinding { cause })
}

/// Binds the calling thread, and no other, to those of `cpus` that are among [`current_cpus`].
///
/// After an error the thread runs where it did before.
#[doc(alias = "sched_setaffinity")]
pub fn bind_this_thread(cpus: &CpuList) -> Result<(), Error> {
    let allowed = current_cpus()?;
    let usable = cpus.intersection(&allowed);
    if usable.is_empty() {
        return Err(Error::CpusNotAllowed { wanted: cpus.clone(), allowed });
    }
    sys::bind_this_thread(&usable).map_err(|cause| Error::BindThread { cpus: usable, cause })
}

/// Asks that the pages of `mapping` come from `numa_node` for as long as it has any free.
///
/// `mapping` starts on a page boundary, and is neither read nor written. Call this before touching
/// or registering it: pages that already exist stay where they are. After an error the mapping is
/// as usable as before.
#[doc(alias = "mbind")]
pub fn bind_memory(mapping: *const [u8], numa_node: u32) -> Result<(), Error> {
    sys::prefer_numa_node(mapping, numa_node)
        .map_err(|cause| Error::BindMemory { numa_node, cause })
}
