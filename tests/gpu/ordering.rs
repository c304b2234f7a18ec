//! Operations begin after the work on their caller's stream, and nothing else waits for that.

use std::time::Duration;

use anyhow::{Result, ensure};
use railcast::{Access, Error, Node, Pages, RegionHandle, Tensor, TensorSet};

use crate::{SIZES, barrier, filled, is_all, program::Stream, ranks::Job};

/// Ample for an operation that does not wait for a stream to end.
const A_WHILE: Duration = Duration::from_millis(200);

/// Has a tensor of another stream cross, and then leaves time for what must not.
async fn let_others_pass(node: &Node, other: Tensor) -> Result<Tensor> {
    let other = if node.rank() == 0 {
        node.send(1, "other", &other).await?;
        other
    } else {
        node.recv_into(0, "other", other).await?
    };
    tokio::time::sleep(A_WHILE).await;
    barrier(node).await?;
    Ok(other)
}

/// At first only the sender's stream is busy, and then only the receiver's.
#[test]
#[ignore = "./dev test-gpu runs it"]
fn sends_and_receives_follow_their_streams() {
    Job::of(2).run(async |node| {
        let (stream, idle) = (Stream::new(), Stream::new());
        for busy_rank in 0..2 {
            let tensors = SIZES.map(|len| filled(&node, &stream, len, 1).unwrap());
            let other = filled(&node, &idle, SIZES[2], 4 + node.rank() as u8)?;
            stream.synchronize();
            let held = (node.rank() == busy_rank).then(|| stream.hold());
            tensors.iter().for_each(|tensor| stream.fill(tensor, 2 + node.rank() as u8));
            if node.rank() == 0 {
                let sends = tensors.each_ref().map(|tensor| node.send(1, "key", tensor));
                let from_host = node.send(1, "key", &Tensor::scalar(9u8));
                let _other = let_others_pass(&node, other).await?;
                drop(held);
                for send in sends {
                    send.await?;
                }
                from_host.await?;
            } else {
                let receives = tensors.map(|tensor| node.recv_into(0, "key", tensor));
                let other = let_others_pass(&node, other).await?;
                ensure!(is_all(&other, 4));
                let releasing = async {
                    tokio::time::sleep(A_WHILE).await;
                    drop(held);
                };
                let (came, ()) = tokio::join!(futures_util::future::join_all(receives), releasing);
                for tensor in came {
                    ensure!(is_all(&tensor?, 2), "rank {busy_rank}'s stream was overtaken");
                }
                ensure!(node.recv(0, "key").await? == Tensor::scalar(9u8));
            }
        }
        Ok(node.close().await?)
    });
}

#[test]
#[ignore = "./dev test-gpu runs it"]
fn broadcasts_and_pages_follow_their_streams() {
    Job::of(2).run(async |node| {
        let stream = Stream::new();
        for busy_rank in 0..2 {
            let [weights, cache] = [(); 2].map(|()| filled(&node, &stream, SIZES[1], 1).unwrap());
            stream.synchronize();
            let held = (node.rank() == busy_rank).then(|| stream.hold());
            stream.fill(&weights, 2 + node.rank() as u8);
            stream.fill(&cache, 2 + node.rank() as u8);
            let broadcast = node.broadcast(0, TensorSet::from([("weights", weights)]));
            let release = async || {
                tokio::time::sleep(A_WHILE).await;
                drop(held);
            };
            if node.rank() == 0 {
                let handle = RegionHandle::from_bytes(node.recv(1, "handle").await?.as_bytes()?)?;
                let mut pages = Pages::new();
                pages.add(0, 0, SIZES[1]).notify("landed", &Tensor::scalar(0u8));
                let write = node.write_pages(&handle, &pages, &cache);
                release().await;
                write.await?;
            } else {
                let region = node.expose(cache, Access::ReadWrite)?;
                node.send(0, "handle", &region.handle().to_bytes().into()).await?;
                release().await;
                node.recv(0, "landed").await?;
                ensure!(is_all(&region.revoke().await?, 2), "pages overtook a stream");
            }
            ensure!(is_all(&broadcast.await?["weights"], 2), "a broadcast overtook a stream");
        }
        Ok(node.close().await?)
    });
}

/// Each receiver's stream is busy in turn, so one of them is the other's relay.
#[test]
#[ignore = "./dev test-gpu runs it"]
fn a_receivers_busy_stream_holds_up_no_other_receiver() {
    Job::of(3).run(async |node| {
        let stream = Stream::new();
        for busy_rank in 1..3 {
            let weights = filled(&node, &stream, SIZES[2], 1 + node.rank() as u8)?;
            stream.synchronize();
            let held = (node.rank() == busy_rank).then(|| stream.hold());
            let broadcast = node.broadcast(0, TensorSet::from([("weights", weights)]));
            if held.is_some() {
                node.recv(3 - busy_rank, "finished").await?;
                drop(held);
            }
            ensure!(is_all(&broadcast.await?["weights"], 1));
            if node.rank() == 3 - busy_rank {
                node.send(busy_rank, "finished", &Tensor::scalar(0u8)).await?;
            }
        }
        Ok(node.close().await?)
    });
}

#[test]
#[ignore = "./dev test-gpu runs it"]
fn a_busy_stream_defeats_no_timeout_and_a_close_loses_nothing_behind_it() {
    Job::of(2).run(async |node| {
        let stream = Stream::new();
        let tensor = filled(&node, &stream, SIZES[0], 1)?;
        let held = stream.hold();
        stream.fill(&tensor, 2);
        if node.rank() == 0 {
            let late = node.send(1, "key", &tensor).timeout(A_WHILE).await;
            ensure!(matches!(late, Err(Error::Timeout { goes_on: true, .. })), "{late:?}");
            node.recv(1, "waiting").await?;
            let closing = node.close();
            tokio::time::sleep(A_WHILE).await;
            drop(held);
            return Ok(closing.await?);
        }
        let late = node.recv_into(0, "key", tensor).timeout(A_WHILE).await.unwrap_err();
        ensure!(matches!(late.error, Error::Timeout { .. }) && late.returned.is_some());
        drop(held);
        let receives = [node.recv(0, "key"), node.recv(0, "key")];
        node.send(0, "waiting", &Tensor::scalar(0u8)).await?;
        let [sent, unsent] = receives;
        ensure!(is_all(&sent.await?, 2));
        ensure!(matches!(unsent.await, Err(Error::PeerLost { .. })));
        Ok(node.close().await?)
    });
}
