//! What the user sees of a cast.

use std::{
    fmt,
    path::{Path, PathBuf},
    time::Instant,
};

use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};
use railcast::{
    Error, Node, Provider, Rank, Report,
    files::{self, Options, Totals},
};
use serde::Serialize;

use super::options::Target;
use crate::launch::pulse;

/// A rank that lacks the files.
#[derive(Serialize)]
pub struct Missing {
    pub rank: Rank,
    pub reason: String,
}

impl From<(Rank, Error)> for Missing {
    fn from((rank, error): (Rank, Error)) -> Self {
        Self { rank, reason: reason(error) }
    }
}

/// Without the rank's name, which stands beside it.
fn reason(error: Error) -> String {
    match error {
        Error::PeerFailed { reason, .. } => reason,
        error => error.to_string(),
    }
}

fn counted(files: usize) -> String {
    format!("{files} file{}", if files == 1 { "" } else { "s" })
}

fn traffic(totals: &Totals) -> String {
    match (DecimalBytes(totals.bytes_skipped), DecimalBytes(totals.bytes_sent)) {
        (DecimalBytes(0), sent) => format!("sent {sent}"),
        (skipped, sent) => format!("skipped {skipped}, sent {sent}"),
    }
}

/// A rank's result.
#[derive(Serialize)]
pub struct Summary<'a> {
    rank: Rank,
    dest: String,
    #[serde(flatten)]
    totals: Totals,
    bytes_received: u64,
    deleted: Vec<String>,
    /// Only in a dry run.
    #[serde(skip_serializing_if = "Option::is_none")]
    lacking: Option<Vec<String>>,
    seconds: f64,
    bytes_per_second: u64,
    providers: Vec<String>,
    nics: Vec<&'a str>,
    /// Only the root knows.
    #[serde(skip_serializing_if = "Option::is_none")]
    missing: Option<&'a [Missing]>,
    report: &'a Report,
}

impl<'a> Summary<'a> {
    pub fn new(
        node: &'a Node,
        copy: &files::Summary,
        target: &Target,
        started: Instant,
        missing: Option<&'a [Missing]>,
    ) -> Self {
        let (report, totals, seconds) =
            (node.report(), copy.totals, started.elapsed().as_secs_f64());
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let within = |path: &PathBuf| text(copy.dest.join(path).components().as_path());
        // A job within one host may have a fabric too, for peers from elsewhere.
        let neighbours = report.neighbours.len();
        let is_within_host = neighbours > 0 && neighbours + 1 == node.world_size() as usize;
        let used =
            report.rails.iter().filter(|rail| !is_within_host || rail.provider == Provider::Shm);
        let mut providers: Vec<_> = used.clone().map(|rail| rail.provider.to_string()).collect();
        providers.dedup();
        Self {
            rank: node.rank(),
            dest: text(&copy.dest),
            totals,
            bytes_received: copy.bytes_received,
            deleted: copy.deleted.iter().map(within).collect(),
            lacking: target.dry_run.then(|| copy.lacking.iter().map(within).collect()),
            seconds,
            bytes_per_second: (totals.bytes_sent as f64 / seconds) as u64,
            providers,
            nics: used.filter_map(|rail| rail.nic.as_deref()).collect(),
            missing,
            report,
        }
    }
}

impl fmt::Display for Summary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, dest, totals, seconds, .. } = self;
        let (files, received) = (counted(totals.files), DecimalBytes(self.bytes_received));
        if let Some(lacking) = &self.lacking {
            lacking.iter().try_for_each(|path| writeln!(f, "rank {rank}: would write {path:?}"))?;
            self.deleted
                .iter()
                .try_for_each(|path| writeln!(f, "rank {rank}: would delete {path:?}"))?;
            return write!(f, "rank {rank}: would receive {received} for {files} at {dest:?}");
        }
        let (traffic, rate) = (traffic(totals), DecimalBytes(self.bytes_per_second));
        write!(f, "rank {rank}: {files} at {dest:?}, {traffic}")?;
        if self.bytes_received != totals.bytes_sent {
            write!(f, " ({received} to this rank)")?;
        }
        if !self.deleted.is_empty() {
            write!(f, " and deleted {}", self.deleted.len())?;
        }
        write!(f, " in {seconds:.2} s ({rate}/s)")?;
        if !self.providers.is_empty() {
            write!(f, " over {}", self.providers.join(" and "))?;
        }
        if !self.nics.is_empty() {
            write!(f, " on {}", self.nics.join(", "))?;
        }
        Ok(())
    }
}

/// What became of one of a server's fetchers.
#[derive(Serialize)]
pub struct Served {
    rank: Rank,
    host: String,
    batch: usize,
    seconds: f64,
    #[serde(flatten)]
    totals: Option<Totals>,
    error: Option<String>,
}

impl From<files::Served> for Served {
    fn from(files::Served { rank, host, batch, elapsed, outcome, .. }: files::Served) -> Self {
        let (seconds, totals) = (elapsed.as_secs_f64(), outcome.as_ref().ok().copied());
        Self { rank, host, batch, seconds, totals, error: outcome.err().map(reason) }
    }
}

impl fmt::Display for Served {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, host, batch, seconds, totals, error } = self;
        write!(f, "rank {rank} on {host:?}, in a batch of {batch}")?;
        if let Some(totals) = totals {
            write!(f, ": {}, {} in {seconds:.2} s", counted(totals.files), traffic(totals))?;
        }
        if let Some(error) = error {
            write!(f, ", lacks the files: {error}")?;
        }
        Ok(())
    }
}

/// Names the ranks, then gives a line to each one's reason.
pub fn describe(missing: &[Missing]) -> String {
    let ranks: Vec<_> = missing.iter().map(|missing| missing.rank.to_string()).collect();
    let plural = if ranks.len() == 1 { "" } else { "s" };
    let reasons =
        missing.iter().map(|Missing { rank, reason }| format!("\n  rank {rank}: {reason}"));
    let reasons: String = reasons.collect();
    format!("the files did not reach rank{plural} {}{reasons}", ranks.join(", "))
}

/// Drawn only on a terminal, and only by the root where `launch` makes the ranks share one.
pub fn with_progress_bar(options: Options, rank: Rank) -> Options {
    if rank != 0 && pulse::launcher().is_some() {
        return options;
    }
    let template =
        "{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    options.progress(move |received, needed| {
        bar.set_length(needed);
        bar.set_position(received);
        if received == needed {
            bar.finish_and_clear();
        }
    })
}
