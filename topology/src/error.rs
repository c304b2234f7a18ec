//! What can go wrong.

use std::io;
use std::path::PathBuf;

use crate::CpuList;

/// A failure to read a topology, to understand a name, or to bind.
///
/// The message is complete: it includes the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum Error {
    #[error("hwloc cannot discover this machine: {cause}")]
    Discovery { cause: String },

    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },

    #[error(
        "{} is not a topology that hwloc can load; `lstopo FILE.xml` writes one, and one that was \
         edited since may need hwloc's libxml2 plugin (libhwloc-plugins)",
        path.display()
    )]
    InvalidXml { path: PathBuf },

    #[error("`{text}` is not a list of CPUs such as 0-3,8: {cause}")]
    InvalidCpuList { text: String, cause: String },

    #[error("`{text}` is not a PCI address such as 0000:3b:00.0")]
    InvalidPciAddress { text: String },

    #[error("there is no NIC `{name}` (this machine has {})", list_or_none(known))]
    UnknownNic { name: String, known: Vec<String> },

    #[error("there is no GPU `{name}` (this machine has {})", list_or_none(known))]
    UnknownGpu { name: String, known: Vec<String> },

    #[error("cannot tell which CPUs this process is bound to: {cause}")]
    UnknownBinding { cause: io::Error },

    #[error("cannot bind a thread to CPUs {wanted}: this process may only use {allowed}")]
    CpusNotAllowed { wanted: CpuList, allowed: CpuList },

    #[error("cannot bind a thread to CPUs {cpus}: {cause}")]
    BindThread { cpus: CpuList, cause: io::Error },

    #[error("cannot bind memory to NUMA node {numa_node}: {cause}")]
    BindMemory { numa_node: u32, cause: io::Error },
}

fn list_or_none(items: &[String]) -> String {
    match items {
        [] => "none".to_owned(),
        _ => items.join(", "),
    }
}
