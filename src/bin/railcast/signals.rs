//! The signals that ask a command to stop.

use anyhow::{Context, Result};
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
}

pub fn catch(signal: Signal) -> Result<unix::Signal> {
    unix::signal(SignalKind::from_raw(signal.as_raw())).context("cannot catch signals")
}
