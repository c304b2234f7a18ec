//! Jobs for `tests/cluster/namespaces` to run: those that need hosts, or the machine to themselves.

use std::{
    collections::VecDeque,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use railcast::{Error, Loss, Node, Provider, Tensor, TensorSet, feed::Options};

use crate::ranks::{Job, longest_wait, peer_timeout};

/// The tensor with that number in a stream. Each element tells both the tensor and its own place.
fn numbered(number: u64) -> Tensor {
    let len = [1, 500, 4000, 40_000, 400_000][number as usize % 5];
    Vec::from_iter((0..len).map(|index| number << 32 | index)).into()
}

fn log_paths() {
    tracing_subscriber::fmt()
        .with_env_filter("railcast=debug")
        .with_ansi(false)
        .with_writer(std::io::stderr)
        .init();
}

/// Streams tensors both ways between two ranks, until the file `enough` exists.
async fn stream(node: &Node) -> Result<()> {
    let peer = 1 - node.rank();
    let send = async {
        let mut sends = VecDeque::new();
        for number in (0..).take_while(|_| !Path::new("enough").exists()) {
            sends.push_back(node.send(peer, "stream", &numbered(number)));
            if sends.len() > 10 {
                sends.pop_front().unwrap().timeout(longest_wait()).await?;
            }
        }
        anyhow::Ok(node.send(peer, "stream", &Tensor::scalar(0u8)).await?)
    };
    let receive = async {
        for number in 0.. {
            let tensor = node.recv(peer, "stream").timeout(longest_wait()).await?;
            if tensor.shape().is_empty() {
                break;
            }
            ensure!(tensor == numbered(number), "tensor {number} is not the one that was sent");
        }
        Ok(())
    };
    tokio::try_join!(send, receive).map(drop)
}

#[test]
#[ignore = "./dev test-cluster runs it, and disturbs its network"]
fn a_stream_arrives_once_and_in_order() {
    log_paths();
    Job::of(2).run(async |node| {
        stream(&node).await?;
        let peer = node.stats()?.peers.remove(0);
        let troubles = peer.paths.iter().map(|path| path.failures + path.retried_reads);
        let faults = peer.resent_messages + troubles.sum::<u64>();
        node.send(peer.rank, "faults", &Tensor::scalar(faults)).await?;
        let peers_faults = node.recv(peer.rank, "faults").await?.to_vec::<u64>()?[0];
        // verbs reports a cut only to a rank that has work pending, however long it lasts.
        let is_verbs = node.report().rails.iter().any(|rail| rail.provider == Provider::Verbs);
        ensure!(faults > 0 || (is_verbs && peers_faults > 0), "no fault shows in {peer:?}");
        if node.rank() == 0 {
            let more = node.recv(1, "stream").await;
            ensure!(matches!(more, Err(Error::PeerLost { cause: Loss::Left, .. })), "{more:?}");
        }
        Ok(node.close().await?)
    });
}

#[test]
#[ignore = "./dev test-cluster runs it, and cuts its network"]
fn a_stream_fails_with_its_peer() {
    log_paths();
    Job::of(2).run(async |node| {
        let error: Error = stream(&node).await.unwrap_err().downcast()?;
        let is_typed = matches!(error, Error::PeerLost { peer, cause: Loss::Silent(_) | Loss::Disconnected(_), .. }
            if peer == 1 - node.rank());
        ensure!(is_typed, "{error:?}");
        Ok(())
    });
}

#[test]
#[ignore = "./dev test-cluster runs it, with registration slowed"]
fn pinning_for_longer_than_the_peer_timeout_loses_nobody() {
    Job::of(3).run(async |node| {
        let weights = Tensor::from(Vec::from_iter(0..8u64 << 20));
        let ours = if node.rank() == 0 { weights.clone() } else { vec![0u64; 8 << 20].into() };
        let start = Instant::now();
        let got = node.broadcast(0, TensorSet::from([("weights", ours)])).await?;
        ensure!(start.elapsed() > peer_timeout() && got["weights"] == weights);
        let peers = node.stats()?.peers;
        ensure!(peers.iter().all(|peer| matches!(peer.loss, None | Some(Loss::Left))), "{peers:?}");
        let read: u64 = peers.iter().flat_map(|peer| &peer.paths).map(|path| path.bytes_read).sum();
        ensure!(node.rank() == 0 || read >= weights.byte_len() as u64, "only {read} were read");
        // The preloaded library makes this file when it slows a registration.
        ensure!(Path::new("slowed").exists());
        Ok(node.close().await?)
    });
}

/// They keep every core busy for longer than the peer timeout, from a new root each time.
#[test]
#[ignore = "./dev test-cluster runs it, with the machine to itself"]
fn sixty_four_ranks_broadcast_and_nobody_is_taken_for_dead() {
    Job::of(64).run(async |node| {
        let end = Instant::now() + peer_timeout() + Duration::from_secs(1);
        for turn in 0u32.. {
            let (root, weights) = (turn * 23 % 64, Tensor::from(vec![turn; 1 << 20]));
            let is_last = Tensor::scalar(u8::from(Instant::now() > end));
            let ours = TensorSet::from([("weights", weights.clone()), ("is last", is_last)]);
            let got = node.broadcast(root, (node.rank() == root).then_some(ours)).await?;
            ensure!(got["weights"] == weights);
            if got["is last"] == Tensor::scalar(1u8) {
                break;
            }
        }
        Ok(node.close().await?)
    });
}

#[test]
#[ignore = "./dev test-cluster runs it, with ranks 1 and 2 on one CPU package and rank 0 on another"]
fn a_trainer_reads_from_the_worker_on_its_package() {
    Job::of(3).run(async |node| {
        let feed = node.feed("data", [0, 1])?;
        if node.rank() < 2 {
            let _worker = feed.serve(0..10, |_| Ok([Ok(TensorSet::new())]))?;
            return Ok(node.recv(2, "done").await.map(drop)?);
        }
        let (mut reader, mut workers) = (feed.read(Options::new()).await?, Vec::new());
        while let Some(batch) = reader.next().await? {
            workers.push(batch.worker);
        }
        ensure!(workers == [1; 10] && node.report().neighbours == [0, 1], "{workers:?}");
        for worker in [0, 1] {
            node.send(worker, "done", &Tensor::scalar(0u8)).await?;
        }
        Ok(node.close().await?)
    });
}
