//! Rank 0's part: it sends the files, may keep a copy, and learns who else has one.

use std::{
    path::{Path, PathBuf},
    pin::pin,
    sync::Arc,
};

use anyhow::{Context, Result, bail};
use futures_util::{FutureExt, Stream, StreamExt, future::join_all, stream};
use railcast::{DType, Node, Rank};
use tokio::sync::mpsc::Receiver;

use super::{
    Cast,
    files::{self, Bundle, Checksums, FileSet, Manifest, Piece, Reader},
    message::{self, OUTCOME, ROOT},
    pipeline::{self, IN_FLIGHT},
    replica::{Replica, Staged, Target},
    report::{self, Missing, Summary, Totals},
    skip,
};
use crate::{output, path, signals::Interrupts};

pub async fn run(
    cast: &Cast,
    source: &Path,
    target: &Target,
    json: bool,
    interrupts: &mut Interrupts,
) -> Result<()> {
    let outcomes = join_all(cast.receivers().map(|rank| outcome(&cast.node, rank)));
    let (totals, staged) = interrupts.guard(send_and_keep(cast, source, target)).await?;
    let placed = match staged {
        Ok(staged) => staged.commit().await,
        Err(error) => Err(error),
    };
    let outcomes = interrupts.guard(outcomes.map(Ok)).await;
    let mut missing: Vec<_> =
        outcomes.context("not all ranks have reported")?.into_iter().flatten().collect();
    match placed {
        Ok(path) => output::print(&Summary::new(cast, totals, &path, Some(&missing)), json)?,
        Err(error) if cast.node.world_size() == 1 => return Err(error),
        Err(error) => missing.insert(0, Missing { rank: ROOT, reason: format!("{error:#}") }),
    }
    if !missing.is_empty() {
        bail!(report::describe(&missing));
    }
    Ok(())
}

/// Sends the files for as long as any rank takes them. Fails if the source does.
pub async fn send(cast: &Cast, source: &Path) -> Result<Totals> {
    let (source, manifest) = announce(cast, source).await?;
    let skipped = skip::decide(cast, &source, &manifest, None).await?;
    let mut sent = pin!(broadcast_bundles(cast, &source, &manifest, &skipped));
    while sent.next().await.transpose()?.is_some_and(|(receivers, _)| receivers > 0) {}
    Ok(Totals::new(&manifest, &skipped))
}

/// As [`send`], with a copy of our own. Trouble with that is no reason to stop sending.
async fn send_and_keep(
    cast: &Cast,
    source: &Path,
    target: &Target,
) -> Result<(Totals, Result<Staged>)> {
    let (source, manifest) = announce(cast, source).await?;
    let mut replica = Replica::inspect(target, ROOT, &manifest).await;
    let skipped = skip::decide(cast, &source, &manifest, replica.as_mut().ok()).await?;
    let mut sent = pin!(broadcast_bundles(cast, &source, &manifest, &skipped));

    let (to_disk, bundles) = pipeline::queue();
    let staged = replica.map(|replica| replica.write(bundles, &skipped));
    let totals = Totals::new(&manifest, &skipped);
    let progress = report::progress_bar(ROOT, totals);
    while let Some((receivers, bundle)) = sent.next().await.transpose()? {
        progress.inc(bundle.data.byte_len() as u64);
        if to_disk.send(Ok(bundle)).await.is_err() && receivers == 0 {
            break;
        }
    }
    drop(to_disk);
    let staged = match staged {
        Ok(writing) => writing.await.unwrap_or_else(|panic| Err(panic.into())),
        Err(error) => Err(error),
    };
    Ok((totals, staged))
}

/// Lists the source before any rank writes, in case a destination lies within it.
async fn announce(cast: &Cast, source: &Path) -> Result<(PathBuf, Arc<Manifest>)> {
    let scanned = scan(source).await;
    cast.broadcast(message::encode_header(scanned.as_ref().map(|(_, manifest)| manifest))).await?;
    scanned.map(|(source, manifest)| (source, Arc::new(manifest)))
}

/// Expands the user's SRC, and lists what is there.
pub async fn scan(source: &Path) -> Result<(PathBuf, Manifest)> {
    let source = path::expand(source, None)?;
    pipeline::run(move || files::scan(&source).map(|manifest| (source, manifest))).await
}

/// Yields each bundle once it has gone out, with the number of ranks that it reached.
fn broadcast_bundles(
    cast: &Cast,
    source: &Path,
    manifest: &Arc<Manifest>,
    skipped: &FileSet,
) -> impl Stream<Item = Result<(usize, Bundle)>> {
    let mut checksums = Checksums::new(manifest.clone());
    let bundles = read(&cast.node, source, manifest, skipped);
    let source = source.to_owned();
    let manifest = manifest.clone();
    let mut hashed = pipeline::map(bundles, move |bundle| {
        files::reread_doubtful(&source, &manifest, checksums.add_to(bundle)?)
    });
    let broadcasts = stream::poll_fn(move |cx| hashed.poll_recv(cx)).map(|bundle| {
        let sent = cast.broadcast(message::encode_bundle(&bundle));
        async { Ok((sent.await?, bundle?)) }
    });
    broadcasts.buffered(IN_FLIGHT)
}

fn read(
    node: &Node,
    source: &Path,
    manifest: &Arc<Manifest>,
    skipped: &FileSet,
) -> Receiver<Result<Bundle>> {
    let node = node.clone();
    let manifest = manifest.clone();
    let skipped = skipped.clone();
    let mut reader = Reader::new(source.to_owned(), manifest.clone());
    pipeline::produce(move |output| {
        let read = |pieces: Vec<Piece>| {
            let data = node.alloc(DType::U8, &[Piece::span(&pieces)])?;
            reader.read(pieces, data)
        };
        pipeline::forward(&output, files::plan(&manifest, &skipped).map(read));
    })
}

/// Starts to listen for a rank's outcome, so that one which fails early can leave at once.
pub fn outcome(node: &Node, rank: Rank) -> impl Future<Output = Option<Missing>> + use<> {
    let received = node.recv(rank, OUTCOME);
    async move {
        let outcome = received.await.map_err(Into::into).and_then(|sent| message::decode(&sent));
        let outcome: Result<(), String> = outcome.unwrap_or_else(|error| Err(format!("{error:#}")));
        outcome.err().map(|reason| Missing { rank, reason })
    }
}
