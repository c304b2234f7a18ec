//! Runs each blocking step on a thread of its own, so that all overlap with the network.
//!
//! ```text
//! root:      read ─ hash ─ broadcast ─ write
//! receiver:                broadcast ─ verify ─ write
//! ```
//!
//! Errors travel down with the windows. A step ends when either of its neighbours does.

use std::{iter, path::PathBuf, thread};

use anyhow::Result;
use tokio::{
    sync::mpsc::{self, Receiver, Sender},
    task::{JoinHandle, spawn_blocking},
};

use super::files::{Destination, Window, Writer};

/// Broadcasts in flight: enough that a relay starts on a window while the last is on its way out.
pub const IN_FLIGHT: usize = 4;

/// Holds one item, so that neither end waits for the other to wake.
pub fn queue<T>() -> (Sender<T>, Receiver<T>) {
    mpsc::channel(1)
}

/// Runs a step that only reads. Nothing waits for its thread, so a stuck disk cannot stop an exit.
pub fn produce<T: Send + 'static>(step: impl FnOnce(Sender<T>) + Send + 'static) -> Receiver<T> {
    let (sender, receiver) = queue();
    thread::spawn(|| step(sender));
    receiver
}

/// Passes on `windows`, up to the first error.
pub fn feed(output: &Sender<Result<Window>>, windows: impl Iterator<Item = Result<Window>>) {
    for window in windows {
        let failed = window.is_err();
        if output.blocking_send(window).is_err() || failed {
            break;
        }
    }
}

pub fn map(
    mut input: Receiver<Result<Window>>,
    mut step: impl FnMut(Window) -> Result<Window> + Send + 'static,
) -> Receiver<Result<Window>> {
    produce(move |output| {
        feed(&output, iter::from_fn(|| input.blocking_recv()).map(|window| step(window?)));
    })
}

/// A rank's copy, ready to be moved into place.
pub struct Staged {
    path: PathBuf,
    /// None where the destination is the source, and needs nothing.
    writer: Option<Writer>,
}

impl Staged {
    /// Returns where the copy is. Not to be interrupted, since it cannot be undone.
    pub async fn commit(self) -> Result<PathBuf> {
        spawn_blocking(|| self.writer.map_or(Ok(()), Writer::commit).map(|()| self.path)).await?
    }
}

/// Runs the last step. The runtime waits for its thread, so an abandoned copy is always removed.
pub fn write(
    mut input: Receiver<Result<Window>>,
    destination: impl FnOnce() -> Result<Destination> + Send + 'static,
) -> JoinHandle<Result<Staged>> {
    spawn_blocking(move || {
        let destination = destination()?;
        let path = destination.path.clone();
        let mut writer =
            (!destination.is_source()).then(|| Writer::new(destination)).transpose()?;
        while let Some(window) = input.blocking_recv().transpose()? {
            if let Some(writer) = &mut writer {
                writer.write(&window)?;
            }
        }
        Ok(Staged { path, writer })
    })
}
