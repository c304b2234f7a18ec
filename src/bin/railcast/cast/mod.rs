//! `railcast cast`: rank 0's files, on every rank. `serve` and `fetch` are casts to late joiners.
//!
//! The root broadcasts a manifest, then the bytes of the files that some rank lacks, in bundles,
//! with their checksums. Each rank stages a copy and moves it into place once it is whole, then
//! tells the root how it fared.

pub mod fetch;
mod files;
mod message;
mod pipeline;
mod receiver;
mod replica;
mod report;
mod root;
pub mod serve;
mod skip;

use std::{path::PathBuf, time::Instant};

use anyhow::{Context, Result, bail};
use message::ROOT;
use railcast::{Error, Group, Node, Rank, TensorSet};
use replica::Target;
use rustix::process::Signal;

use crate::{
    settings::JobSettings,
    signals::{self, Interrupts},
};

#[derive(clap::Args)]
pub struct Args {
    /// The file or directory to send. Only rank 0 reads it
    src: PathBuf,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    settings: JobSettings,
}

pub async fn run(Args { src, target, settings }: Args, json: bool) -> Result<()> {
    // Caught, a limit on file size is an error like a full disk. Otherwise it kills.
    let _caught = signals::catch(Signal::XFSZ)?;
    let mut interrupts = Interrupts::catch()?;
    let node = interrupts.guard(settings.join()).await?;
    let cast = Cast::among(&node, 0..node.world_size())?;
    // Dropping the node leaves the job. `close` would wait for an interrupted cast's broadcasts.
    let outcome = match node.rank() {
        ROOT => root::run(&cast, &src, &target, json, &mut interrupts).await,
        _ => receiver::run(&cast, &target, json, &mut interrupts).await,
    };
    match node.world_size() {
        1 => outcome,
        _ => outcome.with_context(|| format!("rank {}", node.rank())),
    }
}

/// One rank's view of a cast.
struct Cast {
    node: Node,
    group: Group,
    started: Instant,
}

impl Cast {
    fn among(node: &Node, ranks: impl IntoIterator<Item = Rank>) -> Result<Self> {
        Ok(Self::of(node, node.group(ranks)?))
    }

    fn of(node: &Node, group: Group) -> Self {
        Self { node: node.clone(), group, started: Instant::now() }
    }

    fn receivers(&self) -> impl Iterator<Item = Rank> {
        self.group.ranks().iter().copied().filter(|&rank| rank != ROOT)
    }

    /// Starts a broadcast, which returns how many ranks it reached. Their outcomes explain the
    /// rest.
    fn broadcast(&self, message: TensorSet) -> impl Future<Output = Result<usize>> + use<> {
        let sent = self.group.broadcast(ROOT, message);
        let receivers = self.receivers().count();
        async move {
            match sent.await.map_err(Error::from) {
                Ok(_) => Ok(receivers),
                Err(Error::Incomplete { failures, .. }) => Ok(receivers - failures.len()),
                Err(error) => bail!(error),
            }
        }
    }

    /// Starts to receive the root's next broadcast.
    fn receive(&self) -> impl Future<Output = Result<TensorSet>> + use<> {
        let received = self.group.broadcast(ROOT, None);
        async { Ok(received.await.map_err(Error::from)?) }
    }
}
