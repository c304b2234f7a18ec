//! Runs work on files on threads of its own. None of this needs a runtime.

use std::{
    sync::mpsc,
    thread::{self, JoinHandle},
    time::Duration,
};

use tokio::sync::oneshot;

use super::failure;
use crate::{Error, Result};

/// Says whether anybody still waits for the work.
pub type IsWanted<'a> = &'a dyn Fn() -> bool;

/// Runs work that only reads. Nothing waits for its thread, so a stuck disk cannot stop an exit.
pub async fn read<T: Send + 'static>(
    work: impl FnOnce(IsWanted<'_>) -> anyhow::Result<T> + Send + 'static,
) -> Result<T> {
    spawn(work)?.1.await.expect("the work does not panic")
}

/// Runs work that changes files. Dropping the future waits for it, so that it is never cut short.
pub async fn write<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Result<T> {
    let (thread, result) = spawn(|_| work())?;
    let _joined = Joined(Some(thread));
    result.await.expect("the work does not panic")
}

pub async fn sleep(time: Duration) -> Result<()> {
    let (_ends_it_when_dropped, alarm) = mpsc::channel::<()>();
    read(move |_| Ok(alarm.recv_timeout(time))).await.map(drop)
}

fn spawn<T: Send + 'static>(
    work: impl FnOnce(IsWanted<'_>) -> anyhow::Result<T> + Send + 'static,
) -> Result<(JoinHandle<()>, oneshot::Receiver<Result<T>>)> {
    let (sender, receiver) = oneshot::channel();
    let thread = thread::Builder::new().name("railcast-files".into()).spawn(move || {
        let result = work(&|| !sender.is_closed());
        _ = sender.send(result.map_err(failure));
    });
    Ok((thread.map_err(|error| Error::os("start a thread", error))?, receiver))
}

struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        // A panic has been printed already.
        _ = self.0.take().map(JoinHandle::join);
    }
}
