//! Work that a trainer must do while its caller is elsewhere, or after that has dropped the reader.

use std::{sync::mpsc::RecvTimeoutError, thread, time::Duration};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::sync::{mpsc, oneshot};

use crate::{Error, Result};

/// A thread, which ends once this is dropped and its tasks have finished.
pub(super) struct Background(mpsc::UnboundedSender<BoxFuture<'static, ()>>);

impl Background {
    pub fn start() -> Result<Self> {
        let (sender, mut queue) = mpsc::unbounded_channel();
        let run = async move {
            let mut tasks = FuturesUnordered::new();
            loop {
                tokio::select! {
                    Some(task) = queue.recv() => tasks.push(task),
                    Some(()) = tasks.next() => {}
                    else => break,
                }
            }
        };
        let started = thread::Builder::new().name("railcast-reader".into()).spawn(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().build();
            runtime.expect("without I/O it needs nothing").block_on(run);
        });
        started.map_err(|error| Error::os("start a reader's thread", error))?;
        Ok(Self(sender))
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        _ = self.0.send(task.boxed());
    }
}

/// A timer for rare waits, which works without a runtime, as a reader must.
pub(super) async fn sleep(duration: Duration) {
    let (ring, rung) = oneshot::channel();
    let (_waiting, given_up) = std::sync::mpsc::channel::<()>();
    // If the thread cannot start, the timer rings at once.
    _ = thread::Builder::new().name("railcast-timer".into()).spawn(move || {
        if given_up.recv_timeout(duration) == Err(RecvTimeoutError::Timeout) {
            _ = ring.send(());
        }
    });
    _ = rung.await;
}
