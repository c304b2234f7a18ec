//! Bytes that cannot be read, or read into, where they lie: between real processes.

use anyhow::{Result, ensure};
use railcast::{Access, Node, Pages, RegionHandle, Tensor, TensorSet};

use crate::ranks::Job;

const ROWS: usize = 600;
const COLUMNS: usize = 5000;
const UNTOUCHED: u32 = u32::MAX;

type Layout = fn(Vec<u32>) -> Result<Tensor>;

/// Matrices of one shape in memory of twice their size: with no gaps, with a gap after each long
/// row, with one after each element, and transposed.
const LAYOUTS: [Layout; 4] = [
    |memory| strided(memory, [COLUMNS as isize, 1]),
    |memory| strided(memory, [2 * COLUMNS as isize, 1]),
    |memory| strided(memory, [2 * COLUMNS as isize, 2]),
    |memory| strided(memory, [1, ROWS as isize]),
];

fn strided(memory: Vec<u32>, strides: [isize; 2]) -> Result<Tensor> {
    Ok(Tensor::from(memory).as_strided(&[ROWS, COLUMNS], &strides, 0)?)
}

fn counting() -> Vec<u32> {
    (0..2 * ROWS as u32 * COLUMNS as u32).collect()
}

fn bytes_read(node: &Node) -> Result<usize> {
    let peers = node.stats()?.peers;
    Ok(peers.iter().flat_map(|peer| &peer.paths).map(|path| path.bytes_read as usize).sum())
}

#[test]
fn any_layout_fills_any_other_by_reads_and_leaves_its_gaps() {
    Job::of(2).patient().run(async |node| {
        for theirs in LAYOUTS {
            let sent = theirs(counting())?;
            for ours in LAYOUTS {
                if node.rank() == 0 {
                    node.send(1, "matrix", &sent).await?;
                    continue;
                }
                let before = bytes_read(&node)?;
                let into = ours(vec![UNTOUCHED; 2 * ROWS * COLUMNS])?;
                let got = node.recv_into(0, "matrix", into).await?;
                ensure!(got == sent, "{sent:?} into {got:?}");
                // Only a last few bytes may come in the stream of frames.
                ensure!(bytes_read(&node)? - before >= sent.byte_len() - (32 << 10));
                let memory = got.as_strided(&[2 * ROWS * COLUMNS], &[1], 0)?;
                let untouched = memory.as_slice::<u32>()?.iter().filter(|&&it| it == UNTOUCHED);
                ensure!(untouched.count() == ROWS * COLUMNS);
            }
        }
        Ok(node.close().await?)
    });
}

#[test]
fn thousands_of_tiny_tensors_among_large_ones_are_relayed_and_fetched() {
    Job::of(4).patient().run(async |node| {
        let tensor = |index: u32| {
            let len = if index.is_multiple_of(700) { 300_000 } else { index % 500 };
            (index.to_string(), Tensor::from(Vec::from_iter((0..len).map(|at| at ^ index))))
        };
        let set = TensorSet::from_iter((0..5000).map(tensor));
        let got = node.broadcast(0, (node.rank() == 0).then(|| set.clone())).await?;
        let version = match node.rank() {
            0 => node.publish("set", 1, set.clone())?,
            _ => node.fetch("set", 1).await?,
        };
        for (name, tensor) in set.iter() {
            ensure!(got[name] == *tensor && version.tensors()[name] == *tensor, "{name}");
        }
        // The publisher stays until all have reported.
        for root in 0..4 {
            node.broadcast(root, (node.rank() == root).then(TensorSet::new)).await?;
        }
        Ok(node.close().await?)
    });
}

#[test]
fn tiny_pages_at_regular_and_at_random_places_are_read() {
    const PAGE: usize = 64;
    const PAGES: usize = 40_000;
    Job::of(2).patient().run(async |node| {
        let memory = Tensor::from(counting()).to_bytes();
        if node.rank() == 0 {
            let region = node.expose(memory.into(), Access::Read)?;
            node.send(1, "handle", &region.handle().to_bytes().into()).await?;
            return Ok(node.recv(1, "done").await.map(drop)?);
        }
        let handle = RegionHandle::from_bytes(node.recv(0, "handle").await?.as_bytes()?)?;
        let mut random = fastrand::Rng::with_seed(1);
        let (mut pages, mut expected) = (Pages::new(), vec![0u8; 2 * PAGES * PAGE]);
        for page in 0..PAGES {
            let remote =
                if page % 1000 < 500 { PAGES - page } else { random.usize(..PAGES) } * 3 * PAGE;
            pages.add(2 * page * PAGE, remote, PAGE);
            expected[2 * page * PAGE..][..PAGE].copy_from_slice(&memory[remote..][..PAGE]);
        }
        let got = node.read_pages(&handle, &pages, vec![0u8; expected.len()].into()).await?;
        ensure!(got.as_bytes()? == expected);
        Ok(node.send(0, "done", &Tensor::scalar(0u8)).await?)
    });
}
