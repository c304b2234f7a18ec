//! The signals that ask a command to stop.

use anyhow::{Context, Result, bail};
use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};

/// Catches SIGINT and SIGTERM, so that a command can tidy up before it exits.
pub struct Interrupts {
    int: unix::Signal,
    term: unix::Signal,
}

impl Interrupts {
    pub fn catch() -> Result<Self> {
        Ok(Self { int: catch(Signal::INT)?, term: catch(Signal::TERM)? })
    }

    pub async fn next(&mut self) -> Signal {
        tokio::select! {
            _ = self.int.recv() => Signal::INT,
            _ = self.term.recv() => Signal::TERM,
        }
    }

    /// Runs `work`, but drops it and fails if a signal comes first.
    pub async fn guard<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            _ = self.next() => bail!("interrupted"),
            result = work => result,
        }
    }
}

pub fn catch(signal: Signal) -> Result<unix::Signal> {
    unix::signal(SignalKind::from_raw(signal.as_raw())).context("cannot catch signals")
}
