//! `railcast cast`: rank 0's files, on every rank.
//!
//! The root broadcasts a manifest, then the files' bytes in windows, with their checksums. Each
//! rank stages a copy and moves it into place once it is whole, then tells the root how it fared.

mod files;
mod message;
mod pipeline;
mod receiver;
mod report;
mod root;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use anyhow::{Context, Result};
use files::{Destination, Manifest, Window};
use pipeline::Staged;
use railcast::Node;
use report::{Missing, Summary};
use rustix::process::Signal;
use tokio::{sync::mpsc::Receiver, task::JoinHandle};

use crate::{
    output,
    settings::JobSettings,
    signals::{self, Interrupts},
};

#[derive(clap::Args)]
pub struct Args {
    /// The file or directory to send. Only rank 0 reads it
    src: PathBuf,
    /// Where the copy goes. `{rank}` is replaced, and a final `/` means inside that directory
    dest: PathBuf,
    /// Flush the copy to disk before reporting success
    #[arg(long)]
    sync: bool,
    #[command(flatten)]
    settings: JobSettings,
}

/// One rank's view of a cast.
struct Cast {
    args: Args,
    json: bool,
    node: Node,
    started: Instant,
}

pub async fn run(args: Args, json: bool) -> Result<()> {
    // Caught, a limit on file size is an error like a full disk. Otherwise it kills.
    let _caught = signals::catch(Signal::XFSZ)?;
    let mut interrupts = Interrupts::catch()?;
    let node = interrupts.guard(args.settings.join()).await?;
    let cast = Cast { args, json, node, started: Instant::now() };
    // Dropping the node leaves the job. `close` would wait for an interrupted cast's broadcasts.
    let outcome = match cast.node.rank() {
        message::ROOT => root::run(&cast, &mut interrupts).await,
        _ => receiver::run(&cast, &mut interrupts).await,
    };
    match cast.node.world_size() {
        1 => outcome,
        _ => outcome.with_context(|| format!("rank {}", cast.node.rank())),
    }
}

impl Cast {
    /// Starts to stage this rank's copy.
    fn write(
        &self,
        windows: Receiver<Result<Window>>,
        manifest: &Arc<Manifest>,
    ) -> JoinHandle<Result<Staged>> {
        let (dest, sync) = (self.args.dest.clone(), self.args.sync);
        let (rank, manifest) = (self.node.rank(), manifest.clone());
        pipeline::write(windows, move || Destination::new(&dest, rank, manifest, sync))
    }

    fn print_summary(
        &self,
        manifest: &Manifest,
        dest: &Path,
        missing: Option<&[Missing]>,
    ) -> Result<()> {
        let summary = Summary::new(&self.node, manifest, dest, self.started.elapsed(), missing);
        output::print(&summary, self.json)
    }
}
