//! `railcast cast`: rank 0's files, on every rank. `serve` and `fetch` do the same for late joiners.

pub mod fetch;
mod options;
mod report;
pub mod serve;

use std::{path::PathBuf, time::Instant};

use anyhow::{Context, Result, bail};
use options::Target;
use railcast::{Error, Failed, Node, files};
use report::{Missing, Summary};
use rustix::process::Signal;

use crate::{
    output,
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

pub async fn run(args: Args, json: bool) -> Result<()> {
    let options = args.target.options()?;
    // Caught, a limit on file size is an error like a full disk. Otherwise it kills.
    let _caught = signals::catch(Signal::XFSZ)?;
    let mut interrupts = Interrupts::catch()?;
    let node = interrupts.guard(args.settings.join()).await?;
    let outcome = cast(&node, args.src, &args.target, options, json, &mut interrupts).await;
    match node.world_size() {
        1 => outcome,
        _ => outcome.with_context(|| format!("rank {}", node.rank())),
    }
}

async fn cast(
    node: &Node,
    source: PathBuf,
    target: &Target,
    options: files::Options,
    json: bool,
    interrupts: &mut Interrupts,
) -> Result<()> {
    let (started, options) = (Instant::now(), report::with_progress_bar(options, node.rank()));
    let cast = async move { Ok(files::cast(node, source, &target.dest, &options).await) };
    let (fetched, missing) = match interrupts.guard(cast).await? {
        Ok(fetched) => (Some(fetched), Vec::new()),
        Err(Failed { error: Error::Incomplete { failures, .. }, returned, .. }) => {
            (returned, failures.into_iter().map(Missing::from).collect())
        }
        Err(failed) => bail!(failed.error),
    };
    if let Some(fetched) = fetched {
        let missing = (node.rank() == 0).then_some(&missing[..]);
        output::print(&Summary::new(node, &fetched.summary, target, started, missing), json)?;
        target.linger(fetched, interrupts).await?;
    }
    if !missing.is_empty() {
        bail!(report::describe(&missing));
    }
    Ok(())
}
