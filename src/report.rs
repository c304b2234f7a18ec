//! What a node chose when it joined.

use std::{fmt, net::IpAddr};

use serde::{Deserialize, Serialize};

use crate::{Provider, Rank};

/// Which provider and NICs a node uses, and why.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The node's rails.
    pub rails: Vec<RailReport>,
    /// The ranks that it reaches through shared memory. The other rails carry the rest.
    pub neighbours: Vec<Rank>,
    /// The CPU package that holds all the process's CPUs, if one does.
    pub package: Option<u32>,
    /// Why it uses these NICs.
    pub placement: String,
    /// The version and path of the libfabric in use, if any is.
    pub libfabric: Option<String>,
    /// CUDA's number for the GPU whose bytes have a direct path, if any has.
    pub gpu: Option<usize>,
    /// Those of the `neighbours` whose GPUs it reaches by CUDA IPC. Bytes for the others are staged.
    pub ipc_neighbours: Vec<Rank>,
    /// Whether its NICs reach that GPU. If not, bytes for other hosts are staged.
    pub gpudirect: bool,
    /// What was passed over, and why.
    pub notes: Vec<String>,
}

/// One of a node's endpoints.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RailReport {
    /// Its provider, which is never [`Provider::Auto`].
    pub provider: Provider,
    /// Its device or interface. Shared memory has none.
    pub nic: Option<String>,
    /// Its IP address, where the provider uses one.
    pub ip: Option<IpAddr>,
}

impl fmt::Display for RailReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.provider)?;
        self.nic.iter().try_for_each(|nic| write!(f, " on {nic}"))?;
        self.ip.iter().try_for_each(|ip| write!(f, " ({ip})"))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rails: Vec<_> = self.rails.iter().map(RailReport::to_string).collect();
        let rails = if rails.is_empty() { "no rails".into() } else { rails.join(", ") };
        write!(f, "{rails}: {}", self.placement)?;
        if let Some(gpu) = self.gpu {
            let ipc = if self.ipc_neighbours.is_empty() { "is staged" } else { "uses CUDA IPC" };
            let rdma = if self.gpudirect { "uses GPUDirect" } else { "is staged" };
            write!(f, "\ncuda:{gpu} {ipc} within the host, and {rdma} beyond")?;
        }
        self.notes.iter().try_for_each(|note| write!(f, "\n{note}"))
    }
}
