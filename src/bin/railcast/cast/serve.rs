//! `railcast serve`: gathers fetchers into batches, and is the root of a cast to each.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    pin::pin,
    time::Duration,
};

use anyhow::{Context, Result};
use futures_util::{
    Stream, StreamExt, TryStreamExt,
    future::{join_all, ready},
    stream,
};
use railcast::{Error, Node, Provider, RailReport, Rank};
use tokio::time::{Instant, timeout_at};

use super::{
    Cast,
    message::{self, BATCH, Fetcher, REQUEST, ROOT},
    report::Served,
    root,
};
use crate::{output, settings::Settings, signals::Interrupts};

/// A batch closes once nobody has come for this long, or it has been open for `MAX_BATCH_TIME`.
const BATCH_IDLE_TIME: Duration = Duration::from_millis(500);
const MAX_BATCH_TIME: Duration = Duration::from_secs(3);
/// Casts at once. A slow batch then holds up no other, and memory stays bounded.
const BATCHES: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// The file or directory to serve
    src: PathBuf,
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

async fn serve(Args { src, settings }: Args, json: bool) -> Result<()> {
    let unset = || output::misuse("RAILCAST_ADDR", "set it to the host:port to listen at");
    let addr = settings.value("addr").ok_or_else(unset)?;
    let config = settings.config()?.rank(ROOT).world_size(1).elastic(true);
    // A mistake in SRC should not wait for the first fetcher to show.
    root::scan(&src).await?;
    let node = config.join().await?;
    if !names_loopback(&addr) && node.report().rails.iter().all(is_local) {
        tracing::warn!(
            "other hosts cannot fetch, since this one reaches {addr} by loopback: set \
             RAILCAST_ADDR to an address that they use, or RAILCAST_NICS to its interface"
        );
    }
    output::progress(format_args!("serving {src:?} at {addr}"));

    let mut requests = pin!(requests(&node));
    let batches = stream::try_unfold(&mut requests, |requests| async {
        Ok(gather(requests).await?.map(|batch| (batch, requests)))
    });
    batches.try_for_each_concurrent(BATCHES, |batch| cast_to(&node, batch, &src, json)).await
}

fn names_loopback(addr: &str) -> bool {
    let host = addr.rsplit_once(':').map_or(addr, |(host, _)| host).trim_matches(['[', ']']);
    let is_loopback = |ip: IpAddr| ip.to_canonical().is_loopback();
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(is_loopback)
}

fn is_local(rail: &RailReport) -> bool {
    rail.provider == Provider::Shm || rail.ip.is_some_and(|ip| ip.is_loopback())
}

/// The arrivals that ask for the files. One that dies first, or never asks, holds up nobody.
fn requests(node: &Node) -> impl Stream<Item = Result<Fetcher>> {
    let arrivals =
        stream::repeat(()).then(move |()| async move { anyhow::Ok(node.next_arrival().await?) });
    let requests = arrivals.map_ok(move |rank| async move { Ok(request(node, rank).await) });
    requests.try_buffer_unordered(usize::MAX).try_filter_map(|request| ready(Ok(request)))
}

async fn request(node: &Node, rank: Rank) -> Option<Fetcher> {
    let request = match node.recv(rank, REQUEST).await {
        Ok(request) => request,
        Err(error) => {
            tracing::warn!("a fetcher was lost: {error}");
            return None;
        }
    };
    message::decode(&request).ok()?.ok().filter(|fetcher: &Fetcher| fetcher.rank == rank)
}

/// Waits for a fetcher, and for those that come close behind it.
async fn gather(
    requests: &mut (impl Stream<Item = Result<Fetcher>> + Unpin),
) -> Result<Option<Vec<Fetcher>>> {
    let Some(first) = requests.try_next().await? else { return Ok(None) };
    let mut batch = vec![first];
    let closing = Instant::now() + MAX_BATCH_TIME;
    while let Ok(Some(next)) =
        timeout_at(closing.min(Instant::now() + BATCH_IDLE_TIME), requests.next()).await
    {
        batch.push(next?);
    }
    Ok(Some(batch))
}

/// Fails only if the server cannot go on.
async fn cast_to(node: &Node, batch: Vec<Fetcher>, source: &Path, json: bool) -> Result<()> {
    let cast = Cast::among(node, batch.iter().map(|fetcher| fetcher.rank).chain([ROOT]))?;
    let outcomes = join_all(batch.iter().map(|fetcher| root::outcome(node, fetcher.rank)));
    let invitation = message::encode(Ok(&cast.group.handle()?));
    // A fetcher that misses this is lost, which its outcome says.
    for rank in cast.receivers() {
        drop(node.send(rank, BATCH, &invitation));
    }
    let totals = match root::send(&cast, source).await {
        Ok(totals) => Some(totals),
        Err(error) if matches!(error.downcast_ref(), Some(Error::Limit { what: "groups", .. })) => {
            return Err(error).context("this server can serve no more batches; start it again");
        }
        Err(error) => {
            output::complain(format_args!("{error:#}"));
            None
        }
    };
    for (fetcher, missing) in batch.iter().zip(outcomes.await) {
        output::print(&Served::new(&cast, fetcher, totals, missing), json)?;
    }
    Ok(())
}
