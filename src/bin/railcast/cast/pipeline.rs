//! Runs each blocking step on a thread of its own, so that all overlap with the network.
//!
//! ```text
//! root:      read ─ hash ─ broadcast ─ write
//! receiver:                broadcast ─ verify ─ write
//! ```
//!
//! Errors travel down with the bundles. A step ends when either of its neighbours does.

use std::{iter, thread};

use anyhow::Result;
use tokio::sync::mpsc::{self, Receiver, Sender};

use super::files::Bundle;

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

/// Passes on `bundles`, up to the first error.
pub fn forward(output: &Sender<Result<Bundle>>, bundles: impl Iterator<Item = Result<Bundle>>) {
    for bundle in bundles {
        let failed = bundle.is_err();
        if output.blocking_send(bundle).is_err() || failed {
            break;
        }
    }
}

pub fn map(
    mut input: Receiver<Result<Bundle>>,
    mut step: impl FnMut(Bundle) -> Result<Bundle> + Send + 'static,
) -> Receiver<Result<Bundle>> {
    produce(move |output| {
        forward(&output, iter::from_fn(|| input.blocking_recv()).map(|bundle| step(bundle?)));
    })
}
