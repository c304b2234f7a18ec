//! What the user sees of a cast.

use std::{fmt, path::Path};

use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};
use railcast::{Provider, Rank, Report};
use serde::Serialize;

use super::{
    Cast,
    files::{FileSet, Manifest},
    message::{Fetcher, ROOT},
};
use crate::launch::pulse;

/// A rank that lacks the files.
#[derive(Serialize)]
pub struct Missing {
    pub rank: Rank,
    pub reason: String,
}

/// How much there is, and how much of it has to be sent.
#[derive(Clone, Copy, Serialize)]
pub struct Totals {
    files: usize,
    bytes: u64,
    bytes_sent: u64,
    bytes_skipped: u64,
}

impl Totals {
    pub fn new(manifest: &Manifest, skipped: &FileSet) -> Self {
        let skipped = skipped.iter().filter_map(|&file| manifest.entries.get(file));
        let bytes = manifest.byte_len();
        let bytes_skipped = skipped.map(|file| file.len()).sum();
        Self {
            files: manifest.file_count(),
            bytes,
            bytes_sent: bytes - bytes_skipped,
            bytes_skipped,
        }
    }

    fn files(&self) -> String {
        format!("{} file{}", self.files, if self.files == 1 { "" } else { "s" })
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.bytes_skipped > 0 {
            write!(f, "skipped {}, ", DecimalBytes(self.bytes_skipped))?;
        }
        write!(f, "sent {}", DecimalBytes(self.bytes_sent))
    }
}

/// A rank's result.
#[derive(Serialize)]
pub struct Summary<'a> {
    rank: Rank,
    dest: String,
    #[serde(flatten)]
    totals: Totals,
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
        cast: &'a Cast,
        totals: Totals,
        dest: &Path,
        missing: Option<&'a [Missing]>,
    ) -> Self {
        let report = cast.node.report();
        let seconds = cast.started.elapsed().as_secs_f64();
        // A job within one host may have a fabric too, for peers from elsewhere.
        let neighbours = report.neighbours.len();
        let is_within_host = neighbours > 0 && neighbours + 1 == cast.node.world_size() as usize;
        let used =
            report.rails.iter().filter(|rail| !is_within_host || rail.provider == Provider::Shm);
        let mut providers: Vec<_> = used.clone().map(|rail| rail.provider.to_string()).collect();
        providers.dedup();
        Self {
            rank: cast.node.rank(),
            dest: dest.to_string_lossy().into(),
            totals,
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
        let files = totals.files();
        let rate = DecimalBytes(self.bytes_per_second);
        write!(f, "rank {rank}: {files} at {dest:?}, {totals} in {seconds:.2} s ({rate}/s)")?;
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
pub struct Served<'a> {
    rank: Rank,
    host: &'a str,
    /// How many fetchers shared the cast.
    batch: usize,
    seconds: f64,
    #[serde(flatten)]
    totals: Option<Totals>,
    error: Option<String>,
}

impl<'a> Served<'a> {
    pub fn new(
        cast: &Cast,
        fetcher: &'a Fetcher,
        totals: Option<Totals>,
        missing: Option<Missing>,
    ) -> Self {
        Self {
            rank: fetcher.rank,
            host: &fetcher.host,
            batch: cast.receivers().count(),
            seconds: cast.started.elapsed().as_secs_f64(),
            totals: totals.filter(|_| missing.is_none()),
            error: missing.map(|missing| missing.reason),
        }
    }
}

impl fmt::Display for Served<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, host, batch, seconds, totals, error } = self;
        write!(f, "rank {rank} on {host:?}, in a batch of {batch}")?;
        if let Some(totals) = totals {
            write!(f, ": {}, {totals} in {seconds:.2} s", totals.files())?;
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
pub fn progress_bar(rank: Rank, totals: Totals) -> ProgressBar {
    if rank != ROOT && pulse::launcher().is_some() {
        return ProgressBar::hidden();
    }
    let template =
        "{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::new(totals.bytes_sent).with_style(style).with_finish(ProgressFinish::AndClear)
}
