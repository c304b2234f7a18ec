//! A file of a node's operations, in the JSON array form of the Trace Event Format.
//!
//! That form needs no closing bracket. Each operation is written as it ends, so the file of a
//! process that was killed is whole too.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{Ending, Span};
use crate::{Error, Rank, Result};

pub(super) struct Trace {
    /// Until a write fails.
    file: Mutex<Option<File>>,
    /// Tells its events from those of other nodes, when their files are joined.
    id: u32,
    /// One moment by both clocks. The wall's lines up the traces of a job.
    origin: (Instant, Duration),
    spans: AtomicU64,
}

impl Trace {
    pub fn create(folder: &Path, rank: Rank) -> Result<Self> {
        let create = || -> io::Result<Self> {
            let id = getrandom::u32()? >> 1;
            fs::create_dir_all(folder)?;
            let mut file = File::create_new(folder.join(format!("rank-{rank}-{id:08x}.json")))?;
            let name = format!("rank {rank}, process {}", std::process::id());
            let title =
                json!({ "ph": "M", "name": "process_name", "pid": id, "args": { "name": name } });
            file.write_all(format!("[{title}\n").as_bytes())?;
            let origin = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
            Ok(Self { file: Some(file).into(), id, origin, spans: AtomicU64::new(0) })
        };
        create().map_err(|error| Error::os(format!("write RAILCAST_TRACE in {folder:?}"), error))
    }

    pub fn record(&self, span: &Span<'_>) {
        let (name, id) = (span.subject.to_string(), self.spans.fetch_add(1, Relaxed));
        let event = |phase: &str, at: Instant, args: Value| {
            let micros = (self.origin.1 + (at - self.origin.0)).as_micros() as u64;
            let (category, id) =
                (span.subject.operation().name(), json!({ "local": format!("{id:#x}") }));
            json!({ "ph": phase, "name": name, "cat": category, "id2": id, "pid": self.id,
                    "tid": self.id, "ts": micros, "args": args })
        };
        let mut details = json!({ "outcome": span.ending.name() });
        if let Some(bytes) = span.bytes {
            details["bytes"] = bytes.into();
        }
        if let Ending::Failed(error) = span.ending {
            details["error"] = error.to_string().into();
        }
        let lines =
            format!(",{}\n,{}\n", event("b", span.start, details), event("e", span.end, json!({})));
        let mut file = self.file.lock();
        if let Some(Err(error)) = file.as_mut().map(|file| file.write_all(lines.as_bytes())) {
            tracing::warn!("the trace ends here, since it cannot be written: {error}");
            *file = None;
        }
    }
}
