//! How ranks tell `launch` that they are at work, and not frozen or waiting for a dead job.

use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

/// Holds the process id of `launch`.
pub const VARIABLE: &str = "RAILCAST_LAUNCHER";
/// Ignored by default, so it is harmless if that id has come to mean another process.
pub const SIGNAL: Signal = Signal::URG;

/// The `launch` that started this process, if one did.
pub fn launcher() -> Option<Pid> {
    std::env::var(VARIABLE).ok()?.parse().ok().filter(|&id| id > 0).and_then(Pid::from_raw)
}

/// Sends pulses for as long as the runtime runs.
pub fn start() {
    let Some(launcher) = launcher() else { return };
    tokio::spawn(async move {
        while kill_process(launcher, SIGNAL).is_ok() {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    });
}
