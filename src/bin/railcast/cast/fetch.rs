//! `railcast fetch`: joins a server's job, and copies its files.

use std::time::Instant;

use anyhow::Result;
use railcast::{Rank, files};
use rustix::process::Signal;

use super::{
    options::Target,
    report::{self, Summary},
};
use crate::{
    output, path,
    settings::Settings,
    signals::{self, Interrupts},
};

const SERVER: Rank = 0;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    settings: Settings,
}

pub async fn run(Args { target, settings }: Args, json: bool) -> Result<()> {
    // A mistake in DEST should not wait for the server to show. Any rank will do for that.
    path::expand(&target.dest, Some(SERVER))?;
    let options = target.options()?;
    // Caught, a limit on file size is an error like a full disk. Otherwise it kills.
    let _caught = signals::catch(Signal::XFSZ)?;
    let mut interrupts = Interrupts::catch()?;
    let node = interrupts.guard(async { Ok(settings.config()?.join_late().await?) }).await?;
    let (started, options) = (Instant::now(), report::with_progress_bar(options, node.rank()));
    let fetch = async {
        let options = options;
        Ok(files::fetch(&node, SERVER, &target.dest, &options).await?)
    };
    let fetched = interrupts.guard(fetch).await?;
    output::print(&Summary::new(&node, &fetched.summary, &target, started, None), json)?;
    target.linger(fetched, &mut interrupts).await
}
