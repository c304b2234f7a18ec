//! What the ranks of a job chose, and how they reach each other. Rank 0 reports for all.

use std::fmt;

use anyhow::{Context, Result, anyhow};
use indexmap::IndexMap;
use indicatif::DecimalBytes;
use railcast::{Node, Provider, Rank, Report, Tensor};
use serde::{Deserialize, Serialize};

use super::{
    Args,
    crossing::{self, Crossing},
    direct,
    finding::{self, Finding},
    limits::Limits,
    probe::{self, Speed},
};
use crate::{conformance, output};

const KEY: &str = "doctor/member";
const REACH_CURE: &str = "name NICs that reach each other in RAILCAST_NICS, and set RAILCAST_PORTS \
    to ports that any firewall passes between the ranks";

const DIRECT_CURE: &str = "unset RAILCAST_GPUDIRECT and RAILCAST_CUDA_IPC, so that it is staged; an \
    IOMMU or PCIe ACS can keep a NIC from a GPU";

#[derive(Serialize)]
struct Job {
    ranks: Vec<Member>,
    /// The checks that passed, if they were asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    conformance: Option<Vec<&'static str>>,
    findings: Vec<Finding>,
}

#[derive(Serialize, Deserialize)]
struct Member {
    rank: Rank,
    host: String,
    #[serde(flatten)]
    report: Report,
    limits: Limits,
    path: Path,
    /// None in a job on one host.
    crossing: Option<Crossing>,
    /// How many bytes of a pattern took a direct path, if that was tried.
    #[serde(skip_serializing_if = "Option::is_none")]
    direct: Option<Result<u64, String>>,
}

/// The way to the next rank.
#[derive(Serialize, Deserialize)]
struct Path {
    to: Rank,
    provider: Provider,
    #[serde(flatten)]
    speed: Option<Speed>,
    error: Option<String>,
}

pub async fn run(node: &Node, args: &Args, json: bool) -> Result<()> {
    let ours = Member::examine(node).await;
    let outcome = match node.rank() {
        0 => lead(node, ours, args, json).await,
        _ => follow(node, ours, args).await,
    };
    let closed = node.close().await;
    outcome.and(closed.map_err(Into::into))
}

async fn lead(node: &Node, ours: Member, args: &Args, json: bool) -> Result<()> {
    let mut job = Job { ranks: vec![ours], conformance: None, findings: Vec::new() };
    // Started together, so that lost ranks time out together.
    let receives = Vec::from_iter((1..node.world_size()).map(|rank| node.recv(rank, KEY)));
    for receive in receives {
        match receive.await {
            Ok(said) => job.ranks.push(serde_json::from_slice(said.as_bytes()?)?),
            Err(error) => job.findings.push(Finding::problem(format!("no report: {error}"))),
        }
    }
    let asked = args.settings.shared.value("provider").map(|name| name.parse()).transpose()?;
    job.diagnose(node.world_size(), asked.unwrap_or_default());
    if args.conformance && finding::verdict(&job.findings).is_ok() {
        let passed = job.conformance.insert(Vec::new());
        let checked = conformance::run(node, direct::device(node)?, |name| {
            output::progress(format_args!("passed {name}"));
            passed.push(name);
        });
        let failure = checked.await.err();
        job.findings.extend(failure.map(|error| Finding::problem(format!("{error:#}"))));
    }
    output::print(&job, json)?;
    finding::verdict(&job.findings)
}

async fn follow(node: &Node, ours: Member, args: &Args) -> Result<()> {
    let sent = node.send(0, KEY, &Tensor::from(serde_json::to_vec(&ours)?)).await;
    if let Some(why) = ours.broken_path() {
        return Err(anyhow!(why));
    }
    sent.context("cannot report to rank 0")?;
    if args.conformance {
        conformance::run(node, direct::device(node)?, |_| ()).await
    } else {
        Ok(())
    }
}

impl Member {
    async fn examine(node: &Node) -> Self {
        let (to, report) = (probe::next(node), node.report().clone());
        let provider = match report.rails.last() {
            Some(fabric) if !report.neighbours.contains(&to) => fabric.provider,
            _ => Provider::Shm,
        };
        let speed = probe::ring(node).await;
        let crossing = crossing::check(node).await;
        let direct = direct::check(node).await;
        let error = speed.as_ref().err().map(ToString::to_string);
        Self {
            rank: node.rank(),
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            report,
            limits: Limits::read(),
            path: Path { to, provider, speed: speed.ok(), error },
            crossing,
            direct,
        }
    }

    fn broken_path(&self) -> Option<String> {
        let (to, error) = match (&self.path, &self.crossing) {
            (Path { to, error: Some(error), .. }, _) => (to, error),
            (_, Some(Crossing { to, error: Some(error), .. })) => (to, error),
            _ => return None,
        };
        Some(format!("rank {} cannot reach rank {to}: {error}", self.rank))
    }

    fn reachability(&self) -> Option<Finding> {
        if let Some(why) = self.broken_path() {
            let is_within_host = self.path.provider == Provider::Shm && self.path.error.is_some();
            let problem = Finding::problem(why);
            return Some(if is_within_host { problem } else { problem.cured_by(REACH_CURE) });
        }
        let Crossing { to, unreached, .. } = self.crossing.as_ref()?;
        if unreached.is_empty() {
            return None;
        }
        let (rank, nics) = (self.rank, unreached.join(", "));
        let what = format!("rank {rank} does not reach rank {to}, on another host, by {nics}");
        Some(Finding::warning(what).cured_by(REACH_CURE))
    }
}

impl Job {
    fn diagnose(&mut self, world_size: u32, asked: Provider) {
        // Hosts tend to be set up alike, so each finding is given once, with all its ranks.
        let mut shared: IndexMap<Finding, Vec<String>> = IndexMap::new();
        for member in &self.ranks {
            self.findings.extend(member.reachability());
            if let Some(Err(why)) = &member.direct {
                let what = format!("on rank {}, GPU memory does not move: {why}", member.rank);
                self.findings.push(Finding::problem(what).cured_by(DIRECT_CURE));
            }
            let fell_back = asked == Provider::Auto && member.path.provider == Provider::Tcp;
            let fallback = fell_back.then(|| {
                Finding::warning("traffic to the next rank fell back to tcp").cured_by(
                    "the notes say why nothing faster was used. With RAILCAST_PROVIDER set, a job \
                     uses that provider or fails",
                )
            });
            let is_staged = member.report.gpu.is_some() && member.direct == Some(Ok(0));
            let staged = is_staged.then(|| {
                Finding::warning(
                    "GPU memory was staged both ways, so no direct path has been tried",
                )
                .cured_by("give all ranks the same settings, and run GPUDirect across hosts")
            });
            for finding in member.limits.findings(world_size).chain(fallback).chain(staged) {
                shared.entry(finding).or_default().push(member.rank.to_string());
            }
        }
        for (mut finding, ranks) in shared {
            let whose = match &ranks[..] {
                all if all.len() == world_size as usize => "every rank".into(),
                [one] => format!("rank {one}"),
                some => format!("ranks {}", some.join(", ")),
            };
            finding.what = format!("on {whose}, {}", finding.what);
            self.findings.push(finding);
        }
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Member { rank, host, report, .. } in &self.ranks {
            write!(f, "rank {rank} on {host}")?;
            if let Some(package) = report.package {
                write!(f, ", package {package}")?;
            }
            if let Some(library) = &report.libfabric {
                write!(f, ", libfabric {library}")?;
            }
            writeln!(f, "\n  {}", report.to_string().replace('\n', "\n  note: "))?;
        }
        writeln!(f, "\nfrom    to  provider      latency      bandwidth")?;
        for Member { rank, path: Path { to, provider, speed, .. }, .. } in &self.ranks {
            write!(f, "{rank:4}  {to:4}  {provider:8}")?;
            match speed {
                Some(Speed { latency_us, bytes_per_second }) => {
                    let rate = DecimalBytes(*bytes_per_second).to_string();
                    writeln!(f, "{latency_us:10.1} µs{rate:>13}/s")?;
                }
                None => writeln!(f, "{:>13}", "failed")?,
            }
        }
        let crossings = Vec::from_iter(self.ranks.iter().flat_map(|member| &member.crossing));
        if !crossings.is_empty() {
            let reached: usize = crossings.iter().map(|it| it.reached.len()).sum();
            let all = reached + crossings.iter().map(|it| it.unreached.len()).sum::<usize>();
            writeln!(f, "\n{reached} of {all} rails reach another host")?;
        }
        let tried = Vec::from_iter(self.ranks.iter().flat_map(|member| &member.direct));
        if !tried.is_empty() {
            let passed = tried.iter().filter(|result| matches!(result, Ok(1..))).count();
            writeln!(f, "\n{passed} of {} ranks moved a pattern by a direct path", tried.len())?;
        }
        if let Some(passed) = &self.conformance {
            writeln!(f, "\n{} conformance checks passed", passed.len())?;
        }
        finding::write_all(f, &self.findings)
    }
}
