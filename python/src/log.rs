//! The library's log, on its way to Python's `logging`.
//!
//! Events come from threads that must never wait for the GIL, so they go through a socket that a
//! Python thread reads. What cannot go that way goes to standard error.

use std::{
    io::{self, Write},
    os::{fd::IntoRawFd, unix::net::UnixDatagram},
    sync::atomic::{AtomicU8, Ordering::Relaxed},
};

use crossbeam::atomic::AtomicCell;
use pyo3::prelude::*;
use tracing::{Level, Metadata};
use tracing_subscriber::{
    filter::{EnvFilter, LevelFilter, dynamic_filter_fn},
    fmt::{self, MakeWriter},
    prelude::*,
};

/// It is behind no lock, which a fork could catch held.
static SOCKET: AtomicCell<Option<&UnixDatagram>> = AtomicCell::new(None);
/// The lowest that Python's logger lets through, by `logging`'s numbers.
static LEVEL: AtomicU8 = AtomicU8::new(30);

pub fn start() {
    let layer = fmt::layer().with_ansi(false).log_internal_errors(false);
    let layer = if std::env::var_os("RUST_LOG").is_some_and(|filter| !filter.is_empty()) {
        let filter = EnvFilter::builder().with_default_directive(LevelFilter::WARN.into());
        layer.with_writer(io::stderr).with_filter(filter.from_env_lossy()).boxed()
    } else {
        let filter = dynamic_filter_fn(|event, _| number(event.level()) >= LEVEL.load(Relaxed));
        let layer = layer.without_time().with_level(false).with_target(false).with_writer(Logging);
        layer.with_filter(filter.with_max_level_hint(Level::DEBUG)).boxed()
    };
    _ = tracing_subscriber::registry().with(layer).try_init();
}

/// Returns the descriptor that the records come from. Each is a byte of its level, and its text.
#[pyfunction]
pub fn open_log() -> PyResult<i32> {
    let (ours, theirs) = UnixDatagram::pair()?;
    ours.set_nonblocking(true)?;
    SOCKET.store(Some(Box::leak(ours.into())));
    Ok(theirs.into_raw_fd())
}

#[pyfunction]
pub fn close_log() {
    SOCKET.store(None);
}

#[pyfunction]
pub fn set_log_level(level: i64) {
    LEVEL.store(level.clamp(0, u8::MAX.into()) as u8, Relaxed);
}

fn number(level: &Level) -> u8 {
    match *level {
        Level::ERROR => 40,
        Level::WARN => 30,
        Level::INFO => 20,
        _ => 10,
    }
}

struct Logging;

/// Takes one record of that level, in one write.
struct Record(u8);

impl MakeWriter<'_> for Logging {
    type Writer = Record;

    fn make_writer(&self) -> Record {
        Record(number(&Level::WARN))
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Record {
        Record(number(event.level()))
    }
}

impl Write for Record {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        if SOCKET.load().is_none_or(|socket| socket.send(&[&[self.0], text].concat()).is_err()) {
            io::stderr().write_all(text)?;
        }
        Ok(text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
