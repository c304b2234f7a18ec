//! Feeds whose batches tell where they are from, and ways to read and compare them.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use anyhow::{Result, ensure};
use railcast::{
    Node, Rank, Tensor, TensorSet,
    feed::{Batch, BoxError, Feed, Options, Reader, Sharding, Target, Worker},
};

/// A batch's worker, epoch, split, and place in that.
pub type Id = [u64; 4];

/// How many batches this process has made.
pub static MADE: AtomicU64 = AtomicU64::new(0);

/// Large enough to be read from its sender, and not carried in frames.
const DATA: usize = 10_000;
pub const BATCH_BYTES: usize = 8 * (DATA + 1);

fn batch(split: u64, index: u64) -> TensorSet {
    let data = Tensor::from(vec![split * 1000 + index; DATA]);
    TensorSet::from([("index", Tensor::scalar(index)), ("data", data)])
}

pub fn batches(split: u64, len: u64) -> impl Iterator<Item = Result<TensorSet, BoxError>> {
    (0..len).map(move |index| {
        MADE.fetch_add(1, Relaxed);
        Ok(batch(split, index))
    })
}

/// Serves that many splits of `len` batches, if this rank is among the `workers`.
pub fn serve(
    node: &Node,
    name: &str,
    workers: &[Rank],
    (splits, len): (u64, u64),
) -> Result<(Feed, Option<Worker>)> {
    let feed = node.feed(name, workers.iter().copied())?;
    let serve = || feed.serve(0..splits, move |split| Ok(batches(split, len)));
    let worker = workers.contains(&node.rank()).then(serve).transpose()?;
    Ok((feed, worker))
}

pub fn identify(Batch { tensors, worker, split, epoch, .. }: Batch) -> Id {
    let index = tensors["index"].to_vec().unwrap()[0];
    assert!(tensors == batch(split as u64, index), "batch {index} of split {split} is wrong");
    [worker.into(), epoch, split as u64, index]
}

pub async fn read_some(reader: &mut Reader, count: usize) -> Result<Vec<Id>> {
    let mut ids = Vec::new();
    while ids.len() < count
        && let Some(batch) = reader.next().await?
    {
        ids.push(identify(batch));
    }
    Ok(ids)
}

pub async fn read_all(reader: &mut Reader) -> Result<Vec<Id>> {
    read_some(reader, usize::MAX).await
}

pub async fn read(feed: &Feed, options: Options) -> Result<Vec<Id>> {
    let mut reader = feed.read(options).await?;
    let ids = read_all(&mut reader).await?;
    ensure!(reader.cut_short().is_empty() && reader.skipped() == 0);
    Ok(ids)
}

/// Gives each of `ranks` what they all have, in their order. That also makes it a barrier.
pub async fn gather(node: &Node, ranks: &[Rank], ids: &[Id]) -> Result<Vec<Vec<Id>>> {
    let (ours, me) = (Tensor::from(ids.concat()), node.rank());
    let others = ranks.iter().filter(|&&rank| rank != me);
    let sends = Vec::from_iter(others.map(|&rank| node.send(rank, "ids", &ours)));
    let mut all = Vec::new();
    for &rank in ranks {
        let theirs = if rank == me { ours.clone() } else { node.recv(rank, "ids").await? };
        all.push(theirs.to_vec::<u64>()?.as_chunks().0.to_vec());
    }
    futures_util::future::try_join_all(sends).await?;
    Ok(all)
}

pub async fn barrier(node: &Node, ranks: &[Rank]) -> Result<()> {
    gather(node, ranks, &[]).await.map(drop)
}

/// Whoever made them.
pub fn sorted(ids: &[Id]) -> Vec<[u64; 3]> {
    let mut ids = Vec::from_iter(ids.iter().map(|&[_, epoch, split, index]| [epoch, split, index]));
    ids.sort();
    ids
}

pub fn each_once(epochs: u64, (splits, len): (u64, u64)) -> Vec<[u64; 3]> {
    Vec::from_iter(
        (0..epochs * splits * len).map(|n| [n / len / splits, n / len % splits, n % len]),
    )
}

pub fn makers(ids: &[Id]) -> Vec<u64> {
    BTreeSet::from_iter(ids.iter().map(|id| id[0])).into_iter().collect()
}

pub fn dynamic() -> Options {
    Options::new().sharding(Sharding::Dynamic).target(Target::Any)
}
