//! `railcast serve`: is rank 0 of a job that fetchers join, and reports on each.

use std::{net::IpAddr, path::PathBuf};

use anyhow::Result;
use railcast::{Provider, RailReport, files};

use super::{options::Globs, report::Served};
use crate::{output, settings::Settings, signals::Interrupts};

#[derive(clap::Args)]
pub struct Args {
    /// The file or directory to serve
    src: PathBuf,
    #[command(flatten)]
    globs: Globs,
    #[command(flatten)]
    settings: Settings,
}

pub async fn run(args: Args, json: bool) -> Result<()> {
    let mut interrupts = Interrupts::catch()?;
    tokio::select! {
        _ = interrupts.next() => Ok(()),
        failed = serve(args, json) => failed,
    }
}

async fn serve(Args { src, globs, settings }: Args, json: bool) -> Result<()> {
    let unset = || output::misuse("RAILCAST_ADDR", "set it to the host:port to listen at");
    let addr = settings.value("addr").ok_or_else(unset)?;
    let options = globs.options()?;
    let node = settings.config()?.rank(0).world_size(1).elastic(true).join().await?;
    let mut server = files::serve(&node, &src, &options).await?;
    if !names_loopback(&addr) && node.report().rails.iter().all(is_local) {
        tracing::warn!(
            "other hosts cannot fetch, since this one reaches {addr} by loopback: set \
             RAILCAST_ADDR to an address that they use, or RAILCAST_NICS to its interface"
        );
    }
    output::progress(format_args!("serving {src:?} at {addr}"));
    loop {
        output::print(&Served::from(server.next().await?), json)?;
    }
}

fn names_loopback(addr: &str) -> bool {
    let host = addr.rsplit_once(':').map_or(addr, |(host, _)| host).trim_matches(['[', ']']);
    let is_loopback = |ip: IpAddr| ip.to_canonical().is_loopback();
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(is_loopback)
}

fn is_local(rail: &RailReport) -> bool {
    rail.provider == Provider::Shm || rail.ip.is_some_and(|ip| ip.is_loopback())
}
