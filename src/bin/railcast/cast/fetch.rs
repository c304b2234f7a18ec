//! `railcast fetch`: joins a server's job, and is a receiver in the cast to its batch.

use anyhow::{Context, Result, anyhow};
use railcast::Node;
use rustix::process::Signal;

use super::{
    Cast,
    message::{self, BATCH, Fetcher, REQUEST, ROOT},
    receiver,
    replica::Target,
};
use crate::{
    path,
    settings::Settings,
    signals::{self, Interrupts},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    settings: Settings,
}

pub async fn run(Args { target, settings }: Args, json: bool) -> Result<()> {
    // A mistake in DEST should not wait for the server to show. Any rank will do for that.
    path::expand(&target.dest, Some(ROOT))?;
    // Caught, a limit on file size is an error like a full disk. Otherwise it kills.
    let _caught = signals::catch(Signal::XFSZ)?;
    let mut interrupts = Interrupts::catch()?;
    let node = interrupts.guard(async { Ok(settings.config()?.join_late().await?) }).await?;
    let cast = interrupts.guard(join_batch(&node)).await?;
    receiver::run(&cast, &target, json, &mut interrupts).await
}

async fn join_batch(node: &Node) -> Result<Cast> {
    node.send(ROOT, REQUEST, &message::encode(Ok(&Fetcher::of(node)))).await?;
    let batch = node.recv(ROOT, BATCH).await.context("the server has gone")?;
    let handle: Vec<u8> = message::decode(&batch)?.map_err(|reason| anyhow!(reason))?;
    Ok(Cast::of(node, node.join_group(&handle)?))
}
