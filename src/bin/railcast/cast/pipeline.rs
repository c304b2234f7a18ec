//! Runs each blocking step on a thread of its own, so that all overlap with the network.
//!
//! ```text
//! root:      read ─ hash ─ broadcast ─ write
//! receiver:                broadcast ─ verify ─ write
//! ```
//!
//! Errors travel down with the windows. A step ends when either of its neighbours does.

use std::{iter, thread};

use anyhow::Result;
use tokio::sync::mpsc::{self, Receiver, Sender};

use super::files::Window;

/// Broadcasts in flight: enough to keep a chain of relays full while the root waits for reports.
pub const IN_FLIGHT: usize = 8;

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

/// As [`produce`], for a step with one result.
pub async fn run<T: Send + 'static>(step: impl FnOnce() -> T + Send + 'static) -> T {
    let mut result = produce(|output| _ = output.blocking_send(step()));
    result.recv().await.expect("the step does not panic")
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
