//! What the user sees of a cast.

use std::{fmt, path::Path, time::Duration};

use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};
use railcast::{Node, Rank, Report};
use serde::Serialize;

use super::{files::Manifest, message::ROOT};
use crate::launch::pulse;

/// A rank that lacks the files.
#[derive(Serialize)]
pub struct Missing {
    pub rank: Rank,
    pub reason: String,
}

/// A rank's result.
#[derive(Serialize)]
pub struct Summary<'a> {
    rank: Rank,
    dest: String,
    files: usize,
    bytes: u64,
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
        manifest: &Manifest,
        dest: &Path,
        time: Duration,
        missing: Option<&'a [Missing]>,
    ) -> Self {
        let (report, bytes, seconds) = (node.report(), manifest.byte_len(), time.as_secs_f64());
        let mut providers: Vec<_> =
            report.rails.iter().map(|rail| rail.provider.to_string()).collect();
        providers.dedup();
        Self {
            rank: node.rank(),
            dest: dest.to_string_lossy().into(),
            files: manifest.file_count(),
            bytes,
            seconds,
            bytes_per_second: (bytes as f64 / seconds) as u64,
            providers,
            nics: report.rails.iter().filter_map(|rail| rail.nic.as_deref()).collect(),
            missing,
            report,
        }
    }
}

impl fmt::Display for Summary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, dest, files, seconds, .. } = self;
        let (size, rate) = (DecimalBytes(self.bytes), DecimalBytes(self.bytes_per_second));
        let plural = if *files == 1 { "" } else { "s" };
        write!(
            f,
            "rank {rank}: {files} file{plural} at {dest:?}, {size} in {seconds:.2} s ({rate}/s)"
        )?;
        if !self.providers.is_empty() {
            write!(f, " over {}", self.providers.join(" and "))?;
        }
        if !self.nics.is_empty() {
            write!(f, " on {}", self.nics.join(", "))?;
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
pub fn progress_bar(rank: Rank, manifest: &Manifest) -> ProgressBar {
    if rank != ROOT && pulse::launcher().is_some() {
        return ProgressBar::hidden();
    }
    let template =
        "{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::new(manifest.byte_len()).with_style(style).with_finish(ProgressFinish::AndClear)
}
