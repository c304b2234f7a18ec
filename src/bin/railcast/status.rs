//! `railcast status`: the user's nodes on this host, seen from outside.
//!
//! It reads their JSON loosely, so that it can show a node of another release too.

use std::{
    collections::BTreeMap,
    fmt,
    io::{self, IsTerminal, Write},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use indicatif::DecimalBytes;
use railcast::status::{self, Found};
use serde::Serialize;
use serde_json::{Value, json};

use crate::output;

/// How long rates are measured for, when it looks only once.
const SAMPLE: Duration = Duration::from_millis(300);
const REFRESH: Duration = Duration::from_secs(1);
/// The most rows of a list in text. JSON has all.
const ROWS: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// Only the nodes of this process
    pid: Option<u32>,
    /// Refresh every second, until interrupted
    #[arg(long)]
    watch: bool,
}

/// What each node has said, and when.
type Samples = BTreeMap<Found, (Instant, Value)>;

#[derive(Serialize)]
struct Nodes<'a>(Vec<&'a Value>);

pub fn run(args: &Args, json: bool) -> Result<()> {
    let mut earlier = sample(args.pid)?;
    if let Some(pid) = args.pid.filter(|_| earlier.is_empty()) {
        bail!(
            "process {pid} has no node, or is another user's, or is in another network namespace"
        );
    }
    thread::sleep(SAMPLE);
    loop {
        let mut samples = sample(args.pid)?;
        for (node, (at, status)) in &mut samples {
            if let Some((then, before)) = earlier.get(node) {
                add_rates(status, before, *at - *then);
            }
        }
        if args.watch && !json && io::stdout().is_terminal() {
            io::stdout().write_all(b"\x1b[H\x1b[2J")?;
        }
        output::print(&Nodes(samples.values().map(|(_, status)| status).collect()), json)?;
        if !args.watch || output::is_unread() {
            return Ok(());
        }
        earlier = samples;
        thread::sleep(REFRESH);
    }
}

fn sample(pid: Option<u32>) -> Result<Samples> {
    let mut samples = Samples::new();
    let found = status::find().context("cannot list this host's sockets")?;
    for node in found.into_iter().filter(|node| pid.is_none_or(|pid| pid == node.pid)) {
        let status = match node.ask() {
            Ok(status) => status,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                json!({ "pid": node.pid, "error": "it does not answer: it is frozen or stuck" })
            }
            // It has just closed, or is not ours to see.
            Err(_) => continue,
        };
        samples.insert(node, (Instant::now(), status));
    }
    Ok(samples)
}

fn add_rates(status: &mut Value, before: &Value, elapsed: Duration) {
    let by_rank = list(&before["stats"]["peers"]).iter().map(|peer| (number(&peer["rank"]), peer));
    let before = BTreeMap::from_iter(by_rank);
    let peers = status.pointer_mut("/stats/peers").and_then(Value::as_array_mut);
    for peer in peers.into_iter().flatten() {
        let earlier = before.get(&number(&peer["rank"]));
        for counter in ["bytes_sent", "bytes_received"] {
            let moved =
                number(&peer[counter]).saturating_sub(earlier.map_or(0, |it| number(&it[counter])));
            peer[format!("{counter}_per_second")] =
                json!((moved as f64 / elapsed.as_secs_f64()) as u64);
        }
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn bytes(value: &Value) -> DecimalBytes {
    DecimalBytes(number(value))
}

impl fmt::Display for Nodes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("you have no node on this host");
        }
        self.0.iter().try_for_each(|status| show(f, status))
    }
}

fn show(f: &mut fmt::Formatter<'_>, status: &Value) -> fmt::Result {
    if let Some(error) = status["error"].as_str() {
        return writeln!(f, "process {}: {error}\n", status["pid"]);
    }
    let stats = &status["stats"];
    writeln!(f, "process {}, rank {}", status["pid"], status["rank"])?;
    let mut waiting = Vec::from_iter(list(&stats["waiting"]).iter().zip(list(&status["labels"])));
    waiting.sort_by_key(|(waiting, _)| std::cmp::Reverse(number(&waiting["age"])));
    section(f, "waiting", waiting.into_iter().map(|(it, label)| waiting_row(it, text(label))))?;
    section(f, "unread", list(&stats["unread"]).iter().map(unread_row))?;
    section(f, "peers", list(&stats["peers"]).iter().map(peer_row))?;
    section(f, "versions", list(&stats["versions"]).iter().map(version_row))?;
    section(f, "regions", list(&stats["regions"]).iter().map(region_row))?;
    let [pool, pinned, registered, quarantined] = ["pool", "pinned", "registered", "quarantined"]
        .map(|it| bytes(&stats[format!("{it}_bytes")]));
    writeln!(
        f,
        "  memory\n    {pool} of pool, {pinned} pinned, {registered} registered, {quarantined} quarantined\n"
    )
}

fn section(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    rows: impl ExactSizeIterator<Item = String>,
) -> fmt::Result {
    let count = rows.len();
    if count > 0 {
        writeln!(f, "  {title}")?;
    }
    rows.take(ROWS).try_for_each(|row| writeln!(f, "    {row}"))?;
    if count > ROWS {
        writeln!(f, "    and {} more, which --json lists", count - ROWS)?;
    }
    Ok(())
}

fn waiting_row(waiting: &Value, label: &str) -> String {
    let age = humantime::format_duration(Duration::from_secs(number(&waiting["age"])));
    let progress = match (&waiting["bytes_received"], &waiting["bytes"]) {
        (received, Value::Null) if number(received) == 0 => String::new(),
        (received, Value::Null) => format!(", has {}", bytes(received)),
        (received, all) if number(received) == 0 => format!(", {}", bytes(all)),
        (received, all) => format!(", has {} of {}", bytes(received), bytes(all)),
    };
    format!("{label}, for {age}{progress}")
}

fn unread_row(unread: &Value) -> String {
    let step = unread["step"].as_u64().map_or(String::new(), |step| format!(" of step {step}"));
    let count = number(&unread["tensors"]);
    let times = if count > 1 { format!(", {count} times") } else { String::new() };
    format!("{:?}{step} from rank {}{times}", text(&unread["key"]), unread["peer"])
}

fn peer_row(peer: &Value) -> String {
    let state = peer["loss"].as_str().map_or(format!("is {}", text(&peer["health"])), Into::into);
    let [sent, received] = ["bytes_sent", "bytes_received"].map(|counter| {
        format!("{} ({}/s)", bytes(&peer[counter]), bytes(&peer[format!("{counter}_per_second")]))
    });
    let mut row = format!("rank {} {state}; sent {sent}, received {received}", peer["rank"]);
    for path in list(&peer["paths"]) {
        let (far_end, health) = (text(&path["far_end"]), text(&path["health"]));
        let received = DecimalBytes(number(&path["bytes_received"]) + number(&path["bytes_read"]));
        row +=
            &format!("\n      rail {} to {far_end}: {health}, received {received}", path["rail"]);
    }
    row
}

fn version_row(version: &Value) -> String {
    let how = if version["is_published"] == true { "published" } else { "fetched" };
    format!(
        "{:?} {}: {how}, {}",
        text(&version["name"]),
        version["number"],
        bytes(&version["bytes"])
    )
}

fn region_row(region: &Value) -> String {
    let access = if region["is_writable"] == true { "writable" } else { "read-only" };
    format!("{}, {access}, {} batches under way", bytes(&region["bytes"]), region["batches"])
}
