//! `railcast bench`: the median round of each workload, through the public API.

mod overtake;
mod workload;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use railcast::Node;
use serde::Serialize;

use crate::{output, settings::JobSettings};
use workload::{Memory, Rounds, Workload};

const MIB: usize = 1 << 20;
const BETWEEN_TWO: [(Kind, Workload); 5] = [
    (Kind::Latency, Workload::Send { pieces: 1, bytes: 8 }),
    (Kind::Bandwidth, Workload::Send { pieces: 1, bytes: MIB }),
    (Kind::Bandwidth, Workload::Send { pieces: 1, bytes: 64 * MIB }),
    (Kind::Rate, Workload::Send { pieces: 64, bytes: 4 << 10 }),
    (Kind::Pages, Workload::Pages { pieces: 1024, bytes: 32 << 10 }),
];
/// Each phase lasts for at least this many rounds, and this long.
const WARM_UP: (usize, Duration) = (2, Duration::from_millis(200));
const MEASURE: (usize, Duration) = (5, Duration::from_secs(1));
const MAX_ROUNDS: usize = 200_000;

#[derive(clap::Args)]
pub struct Args {
    /// Run only this workload [default: broadcast with more than two ranks, else the others]
    #[arg(long, value_enum, ignore_case = true)]
    workload: Vec<Kind>,
    /// Use ordinary vectors, not memory from the node's pool
    #[arg(long)]
    heap: bool,
    /// The size of the broadcast
    #[arg(long, value_name = "MIB", default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..))]
    broadcast_mib: u16,
    #[command(flatten)]
    settings: JobSettings,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    /// 8 bytes, one way
    Latency,
    /// 1 MiB and 64 MiB
    Bandwidth,
    /// Bursts of 64 tensors of 4 KiB
    Rate,
    /// 1,024 scattered pages of 32 KiB, written one-sidedly
    Pages,
    /// One tensor to every rank
    Broadcast,
    /// 1 MiB sent just after 2 GiB, as a share of that one's time. It runs only if it is named
    Overtake,
}

#[derive(Serialize)]
struct Figure {
    peer: &'static str,
    transport: String,
    workload: Kind,
    bytes: usize,
    ranks: u32,
    value: f64,
    unit: &'static str,
}

pub async fn run(args: Args) -> Result<()> {
    let node = args.settings.join().await?;
    let ranks = node.world_size();
    ensure!(ranks > 1, "bench needs a job: try `railcast launch -n 2 -- railcast bench`");
    let is_chosen = |kind: &Kind| match args.workload[..] {
        [] => (*kind == Kind::Broadcast) == (ranks > 2),
        _ => args.workload.contains(kind),
    };
    let memory = if args.heap { Memory::Heap } else { Memory::Pool };
    let broadcast = Workload::Broadcast { bytes: usize::from(args.broadcast_mib) * MIB };
    let workloads = BETWEEN_TWO.into_iter().chain([(Kind::Broadcast, broadcast)]);
    for (kind, workload) in workloads.filter(|(kind, _)| is_chosen(kind)) {
        ensure!(
            kind == Kind::Broadcast || ranks == 2,
            "only broadcast runs on more than two ranks"
        );
        let mut rounds = Rounds::new(&node, workload, memory).await?;
        if node.rank() > 0 {
            rounds.follow().await?;
            continue;
        }
        median_round(&mut rounds, WARM_UP).await?;
        let median = median_round(&mut rounds, MEASURE).await?;
        rounds.finish().await?;
        Figure::of_round(&node, kind, workload, median.as_secs_f64()).print()?;
    }
    if args.workload.contains(&Kind::Overtake) {
        ensure!(ranks == 2, "only broadcast runs on more than two ranks");
        if let Some(share) = overtake::measure(&node, memory).await? {
            Figure::new(&node, Kind::Overtake, overtake::SMALL, share, "share").print()?;
        }
    }
    Ok(node.close().await?)
}

/// Rounds run in growing batches, so that agreeing on their number costs little.
async fn median_round(rounds: &mut Rounds, (count, time): (usize, Duration)) -> Result<Duration> {
    let (start, mut samples) = (Instant::now(), Vec::new());
    while samples.len() < MAX_ROUNDS && (samples.len() < count || start.elapsed() < time) {
        for _ in 0..rounds.agree(samples.len() as u64 / 4 + 1).await? {
            let start = Instant::now();
            rounds.run_one().await?;
            samples.push(start.elapsed());
        }
    }
    samples.sort_unstable();
    Ok(samples[samples.len() / 2])
}

impl Figure {
    fn of_round(node: &Node, kind: Kind, workload: Workload, seconds: f64) -> Self {
        let (pieces, bytes) = workload.shape();
        let bytes = if kind == Kind::Rate { bytes } else { pieces * bytes };
        let (value, unit) = match kind {
            Kind::Latency => (seconds / 2.0 * 1e6, "us"),
            Kind::Rate => (pieces as f64 / seconds, "messages/s"),
            _ => (bytes as f64 / seconds / 1e9, "GB/s"),
        };
        Self::new(node, kind, bytes, value, unit)
    }

    fn print(&self) -> Result<()> {
        output::print(&serde_json::to_string(self)?, false)
    }

    fn new(node: &Node, kind: Kind, bytes: usize, value: f64, unit: &'static str) -> Self {
        let mut providers =
            Vec::from_iter(node.report().rails.iter().map(|r| r.provider.to_string()));
        providers.dedup();
        let peer = concat!("railcast-", env!("CARGO_PKG_VERSION"));
        let (transport, ranks) = (providers.join("+"), node.world_size());
        Self { peer, transport, workload: kind, bytes, ranks, value, unit }
    }
}
