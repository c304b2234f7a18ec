//! What the system allows this process.

use std::{fmt, fs};

use indicatif::BinaryBytes;
use ofi::Device;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use super::finding::Finding;

const HUGE_PAGES: &str = "/sys/kernel/mm/transparent_hugepage/enabled";

/// Rank 0 has a connection from every rank, and a rank has a few descriptors for each peer in use.
const DESCRIPTORS_PER_RANK: u64 = 4;
const OTHER_DESCRIPTORS: u64 = 256;

#[derive(Serialize, Deserialize)]
pub struct Limits {
    /// In bytes. `None` is unlimited.
    locked_memory: Option<usize>,
    descriptors: Option<u64>,
    /// The mode of transparent huge pages, if the kernel has them.
    huge_pages: Option<String>,
    /// Nothing else locks memory.
    has_rdma: bool,
}

impl Limits {
    pub fn read() -> Self {
        let modes = fs::read_to_string(HUGE_PAGES).unwrap_or_default();
        Self {
            locked_memory: ofi::locked_memory_limit(),
            descriptors: getrlimit(Resource::Nofile).current,
            huge_pages: modes.split(['[', ']']).nth(1).map(Into::into),
            has_rdma: Device::all().iter().any(Device::is_present),
        }
    }

    pub fn findings(&self, world_size: u32) -> impl Iterator<Item = Finding> + use<> {
        let locked_memory = self.locked_memory.filter(|_| self.has_rdma).map(|limit| {
            let shrunk = limit < ofi::ROOMY_LOCK_LIMIT;
            Finding::warning(format!(
                "the locked-memory limit is {}, so tensors beyond it are copied through messages{}",
                BinaryBytes(limit as u64),
                if shrunk { ", which on verbs shrink to 1 KiB" } else { "" }
            ))
            .cured_by(ofi::LOCK_LIMIT_CURE)
        });
        let wanted = OTHER_DESCRIPTORS + DESCRIPTORS_PER_RANK * u64::from(world_size);
        let descriptors = self.descriptors.filter(|&limit| limit < wanted).map(|limit| {
            Finding::warning(format!("{limit} descriptors can be open, but {wanted} may be needed"))
                .cured_by("raise that with `ulimit -n`, systemd's LimitNOFILE or Docker's --ulimit nofile")
        });
        let huge_pages = (self.huge_pages.as_deref() == Some("never")).then(|| {
            Finding::warning("huge pages are off, so new tensors are slow to fill and to register")
                .cured_by(&format!("as root, `echo madvise >{HUGE_PAGES}`"))
        });
        [locked_memory, descriptors, huge_pages].into_iter().flatten()
    }
}

impl fmt::Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let or_unlimited = |limit: Option<String>| limit.unwrap_or("unlimited".into());
        let locked = self.locked_memory.map(|bytes| BinaryBytes(bytes as u64).to_string());
        let remark = if locked.is_some() && !self.has_rdma { ", which only RDMA uses" } else { "" };
        writeln!(f, "locked memory  {}{remark}", or_unlimited(locked))?;
        writeln!(f, "descriptors    {}", or_unlimited(self.descriptors.map(|n| n.to_string())))?;
        writeln!(f, "huge pages     {}", self.huge_pages.as_deref().unwrap_or("unavailable"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_found_only_where_it_hurts() {
        let limits = |has_rdma, huge_pages: &str| Limits {
            locked_memory: Some(8 << 20),
            descriptors: Some(1024),
            huge_pages: Some(huge_pages.into()),
            has_rdma,
        };
        assert_eq!(limits(false, "madvise").findings(8).count(), 0);
        let found = Vec::from_iter(limits(true, "never").findings(512).map(|found| found.what));
        assert_eq!(found.len(), 3);
        for (what, words) in found.iter().zip(["8.00 MiB", "1024 descriptors", "huge pages"]) {
            assert!(what.contains(words), "{what}");
        }
    }
}
