//! What a launcher has told this process about its job.

use std::{fs, net::IpAddr};

use super::{ADDR, HubAddress, bad, number};
use crate::{Rank, Result, digest::digest};

/// Looks up an environment variable.
pub(super) type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

struct Launcher {
    name: &'static str,
    rank: &'static str,
    size: Option<&'static str>,
    /// What tells it from another launcher with the same variables.
    mark: Option<&'static str>,
    /// The job's hub address, given its size, if the launcher says enough.
    hub_address: fn(Variables<'_>, u32) -> Option<HubAddress>,
}

/// Launchers nest, so those that are usually inside others come first.
const LAUNCHERS: [Launcher; 7] = [
    Launcher {
        name: "torchrun",
        rank: "RANK",
        size: Some("WORLD_SIZE"),
        mark: None,
        hub_address: torch,
    },
    Launcher {
        name: "Open MPI",
        rank: "OMPI_COMM_WORLD_RANK",
        size: Some("OMPI_COMM_WORLD_SIZE"),
        mark: None,
        hub_address: open_mpi,
    },
    // `srun --mpi=pmi2` sets PMI's variables too.
    Launcher {
        name: "MPICH",
        rank: "PMI_RANK",
        size: Some("PMI_SIZE"),
        mark: Some("MPI_LOCALNRANKS"),
        hub_address: mpich,
    },
    // A batch shell has a rank but no peers, which is why the step's size is asked for.
    Launcher {
        name: "Slurm",
        rank: "SLURM_PROCID",
        size: Some("SLURM_STEP_NUM_TASKS"),
        mark: None,
        hub_address: slurm,
    },
    Launcher {
        name: "PMI",
        rank: "PMI_RANK",
        size: Some("PMI_SIZE"),
        mark: None,
        hub_address: |_, _| None,
    },
    Launcher {
        name: "LeaderWorkerSet",
        rank: "LWS_WORKER_INDEX",
        size: Some("LWS_GROUP_SIZE"),
        mark: None,
        hub_address: |variable, _| Some(pod(variable("LWS_LEADER_ADDRESS")?)),
    },
    Launcher {
        name: "an indexed Job with no subdomain",
        rank: "JOB_COMPLETION_INDEX",
        size: None,
        mark: None,
        hub_address: |variable, _| {
            let hosts = fs::read_to_string("/etc/hosts").ok()?;
            first_pod(&variable("HOSTNAME")?, &hosts).map(pod)
        },
    },
];

/// The innermost launcher, from which every value comes.
pub(super) struct Launch<'a> {
    launcher: &'static Launcher,
    variable: Variables<'a>,
}

impl<'a> Launch<'a> {
    pub fn find(variable: Variables<'a>) -> Option<Self> {
        let has_run = |launcher: &&Launcher| {
            let mut names = [Some(launcher.rank), launcher.size, launcher.mark].into_iter();
            names.all(|name| name.is_none_or(|name| variable(name).is_some()))
        };
        LAUNCHERS.iter().find(has_run).map(|launcher| Self { launcher, variable })
    }

    pub fn rank(&self) -> Result<Rank> {
        self.number(self.launcher.rank)
    }

    pub fn size(&self) -> Result<u32> {
        let unsaid = || bad(super::WORLD_SIZE, "set it to the Job's number of completions");
        self.number(self.launcher.size.ok_or_else(unsaid)?)
    }

    pub fn hub_address(&self, size: u32) -> Result<HubAddress> {
        let name = self.launcher.name;
        // Several such jobs could be running, and would be taken for one.
        let why = if self.size().is_ok_and(|launched| launched != size) {
            format!("this job has other ranks than those that {name} started")
        } else if let Some(hub_address) = (self.launcher.hub_address)(self.variable, size) {
            return Ok(hub_address);
        } else {
            format!("the ranks may be on several hosts, and {name} has not said which is rank 0's")
        };
        Err(bad(ADDR, format!("set it to the host:port where rank 0 is to listen, as {why}")))
    }

    fn number(&self, name: &'static str) -> Result<u32> {
        number(name, &(self.variable)(name).unwrap_or_default())
    }
}

/// torchrun, or whatever else sets the variables of torch.distributed. Its store has `MASTER_PORT`.
fn torch(variable: Variables<'_>, size: u32) -> Option<HubAddress> {
    let host = variable("MASTER_PORT").and(variable("MASTER_ADDR"))?;
    let host = host.trim().trim_matches(['[', ']']).to_lowercase();
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let names = ["MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"];
    Some(if is(variable, "LOCAL_WORLD_SIZE", size).unwrap_or(is_loopback) {
        HubAddress::Local { job: job(variable, &names) }
    } else {
        // Each host counts only the restarts that it has caused, so hosts do not agree on that.
        HubAddress::OnHost { host, job: job(variable, &names[..2]) }
    })
}

fn open_mpi(variable: Variables<'_>, size: u32) -> Option<HubAddress> {
    // Open MPI 4 has 16 bits to tell jobs apart, but each job's server has a port of its own.
    let job = job(variable, &["PMIX_NAMESPACE", "PMIX_SERVER_URI2"]);
    variable("PMIX_NAMESPACE")?;
    is(variable, "OMPI_COMM_WORLD_LOCAL_SIZE", size)?.then_some(HubAddress::Local { job })
}

/// Hydra gives a job no name, so it goes by the process that started its ranks.
fn mpich(variable: Variables<'_>, size: u32) -> Option<HubAddress> {
    let is_in_a_rank = |pid: &u32| {
        let variables = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        variables.split(|&byte| byte == 0).any(|entry| entry.starts_with(b"MPI_LOCALNRANKS="))
    };
    let parent = |pid: &u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    };
    let mut ancestors = std::iter::successors(Some(std::os::unix::process::parent_id()), parent);
    let proxy = ancestors.find(|pid| !is_in_a_rank(pid)).filter(|&pid| pid > 1)?;
    is(variable, "MPI_LOCALNRANKS", size)?.then_some(HubAddress::Local { job: proxy.into() })
}

fn slurm(variable: Variables<'_>, _: u32) -> Option<HubAddress> {
    let job = job(variable, &["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"]);
    Some(if is(variable, "SLURM_STEP_NUM_NODES", 1)? {
        HubAddress::Local { job }
    } else {
        HubAddress::OnHost { host: first_node(variable("SLURM_STEP_NODELIST")?.trim())?, job }
    })
}

fn pod(host: String) -> HubAddress {
    let host = host.trim().to_lowercase();
    HubAddress::OnHost { job: digest(&host), host }
}

/// Whether a variable holds `value`, if it is set.
fn is(variable: Variables<'_>, name: &str, value: u32) -> Option<bool> {
    variable(name).map(|text| text.trim().parse() == Ok(value))
}

fn job(variable: Variables<'_>, names: &[&str]) -> u64 {
    let value = |name: &&str| format!("{name}={}\n", variable(name).unwrap_or_default().trim());
    digest(String::from_iter(names.iter().map(value)))
}

/// The first host in a Slurm list, such as `rack[1-2]n[08,10-12],login`.
pub(super) fn first_node(mut list: &str) -> Option<String> {
    let mut host = String::new();
    while let Some((name, rest)) = list.split_once('[').filter(|(name, _)| !name.contains(',')) {
        let (numbers, rest) = rest.split_once(']')?;
        host.extend([name, numbers.split([',', '-']).next()?]);
        list = rest;
    }
    Some(host + list.split(',').next()?)
}

/// The name of an indexed Job's pod 0. A pod is called `JOB-INDEX`, and only its `hosts` file has
/// the domain.
pub(super) fn first_pod(hostname: &str, hosts: &str) -> Option<String> {
    let (job, _index) = hostname.rsplit_once('-')?;
    let mut names = hosts.split_whitespace();
    let domain = names.find_map(|name| name.strip_prefix(hostname)?.strip_prefix('.'))?;
    Some(format!("{job}-0.{domain}"))
}
