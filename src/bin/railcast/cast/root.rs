//! Rank 0's part: it sends the files, keeps a copy, and learns who else has one.

use std::{path::Path, pin::pin, sync::Arc};

use anyhow::{Context, Result, bail};
use futures_util::{FutureExt, StreamExt, future::join_all, stream};
use railcast::{DType, Error, Node, Rank, TensorSet};
use tokio::sync::mpsc::Receiver;

use super::{
    Cast,
    files::{self, Checksums, Manifest, Piece, Reader, Window},
    message::{self, OUTCOME, ROOT},
    pipeline::{self, IN_FLIGHT, Staged},
    report::{self, Missing},
};
use crate::signals::Interrupts;

pub async fn run(cast: &Cast, interrupts: &mut Interrupts) -> Result<()> {
    let outcomes = (1..cast.node.world_size()).map(|rank| outcome(&cast.node, rank));
    let outcomes = join_all(outcomes);
    let (manifest, staged) = interrupts.guard(send(cast)).await?;
    let placed = async { staged?.commit().await }.await;
    let outcomes = interrupts.guard(outcomes.map(Ok)).await;
    let mut missing: Vec<_> =
        outcomes.context("not all ranks have reported")?.into_iter().flatten().collect();
    match placed {
        Ok(path) => cast.print_summary(&manifest, &path, Some(&missing))?,
        Err(error) if cast.node.world_size() == 1 => return Err(error),
        Err(error) => missing.insert(0, Missing { rank: ROOT, reason: format!("{error:#}") }),
    }
    if !missing.is_empty() {
        bail!(report::describe(&missing));
    }
    Ok(())
}

/// Fails if the source does. Trouble with our own copy is no reason to stop sending.
async fn send(cast: &Cast) -> Result<(Arc<Manifest>, Result<Staged>)> {
    let manifest = announce(&cast.node, &cast.args.src).await?;
    let mut checksums = Checksums::new(manifest.clone());
    let mut hashed = pipeline::map(read(cast, &manifest), move |window| checksums.add_to(window));
    let broadcasts = stream::poll_fn(|cx| hashed.poll_recv(cx)).map(|window| {
        let sent = broadcast(&cast.node, message::encode_window(&window));
        async { anyhow::Ok((sent.await?, window?)) }
    });
    let mut sent = pin!(broadcasts.buffered(IN_FLIGHT));

    let (to_disk, windows) = pipeline::queue();
    let staged = cast.write(windows, &manifest);
    let progress = report::progress_bar(ROOT, &manifest);
    while let Some((receivers, window)) = sent.next().await.transpose()? {
        progress.inc(window.data.byte_len() as u64);
        if to_disk.send(Ok(window)).await.is_err() && receivers == 0 {
            break;
        }
    }
    drop(to_disk);
    Ok((manifest, staged.await?))
}

/// Lists the source before any rank writes, in case a destination lies within it.
async fn announce(node: &Node, source: &Path) -> Result<Arc<Manifest>> {
    let source = source.to_owned();
    let mut scanned =
        pipeline::produce(move |output| _ = output.blocking_send(files::scan(&source)));
    let manifest = scanned.recv().await.context("the scan of the source was cut short")?;
    broadcast(node, message::encode_manifest(&manifest)).await?;
    manifest.map(Arc::new)
}

fn read(cast: &Cast, manifest: &Arc<Manifest>) -> Receiver<Result<Window>> {
    let (node, manifest) = (cast.node.clone(), manifest.clone());
    let mut reader = Reader::new(cast.args.src.clone(), manifest.clone());
    pipeline::produce(move |output| {
        let read = |pieces: Vec<Piece>| {
            let data = node.alloc(DType::U8, &[Piece::span(&pieces)])?;
            reader.read(pieces, data)
        };
        pipeline::feed(&output, files::plan(&manifest).map(read));
    })
}

/// Starts a broadcast, which returns how many ranks it reached. Their outcomes explain the rest.
fn broadcast(node: &Node, message: TensorSet) -> impl Future<Output = Result<usize>> + use<> {
    let (sent, receivers) = (node.broadcast(ROOT, message), node.world_size() as usize - 1);
    async move {
        match sent.await.map_err(Error::from) {
            Ok(_) => Ok(receivers),
            Err(Error::Incomplete { failures, .. }) => Ok(receivers - failures.len()),
            Err(error) => bail!(error),
        }
    }
}

/// Starts to listen for a rank's outcome, so that one which fails early can leave at once.
fn outcome(node: &Node, rank: Rank) -> impl Future<Output = Option<Missing>> + use<> {
    let received = node.recv(rank, OUTCOME);
    async move {
        let outcome = received.await.map_err(Into::into).and_then(|sent| message::decode(&sent));
        let outcome: Result<(), String> = outcome.unwrap_or_else(|error| Err(format!("{error:#}")));
        outcome.err().map(|reason| Missing { rank, reason })
    }
}
