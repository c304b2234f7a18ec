//! What a node tells of itself.

use railcast::{DType, Health, Key, Loss, OperationKind, Tensor};

use crate::ranks::Job;

const LARGE: u64 = 4 << 20;

#[test]
fn stats_show_traffic_waits_repeats_and_losses() {
    Job::of(3).run(async |node| {
        let large = node.alloc(DType::U8, &[LARGE as usize])?;
        if node.rank() > 0 {
            node.send(0, "large", &large).await?;
            let sent = node.stats()?.peers[0].bytes_sent;
            assert!((LARGE..2 * LARGE).contains(&sent), "{sent}");
            node.send(0, "unwanted", &Tensor::scalar(0u8)).await?;
            node.send(0, "ready", &Tensor::scalar(0u8)).await?;
            node.recv(0, "go").await?;
            return Ok(node.close().await?);
        }
        assert!(node.stats()?.waiting.is_empty());
        for peer in 1..3 {
            node.recv(peer, "large").await?;
            node.recv(peer, "ready").await?;
        }
        let (id, key) = (node.request_id(), Key::from("never").in_step(7));
        let (receive, _repeat) = (node.recv_as(id, 1, &key), node.recv_as(id, 1, &key));
        let _others = (node.send(2, "unread", &large), node.broadcast(2, None));

        let stats = node.stats()?;
        for (peer, rank) in stats.peers.iter().zip(1..) {
            assert_eq!((peer.rank, peer.unreceived_tensors, &peer.loss), (rank, 1, &None));
            assert_eq!(peer.duplicate_requests, u64::from(rank == 1));
            assert!((LARGE..2 * LARGE).contains(&peer.bytes_received), "{peer:?}");
            let by_path = peer.paths.iter().map(|path| path.bytes_read + path.bytes_received);
            assert_eq!(by_path.sum::<u64>(), peer.bytes_received);
            assert!(peer.health <= Health::Doubted);
        }
        let waits =
            stats.waiting.iter().map(|w| (w.operation, &w.peers[..], w.key.as_deref(), w.step));
        let waits = Vec::from_iter(waits);
        assert_eq!((stats.peers.len(), waits.len()), (2, 3));
        assert!(waits.contains(&(OperationKind::Recv, &[1], Some("never"), Some(7))));
        assert!(waits.contains(&(OperationKind::Send, &[2], Some("unread"), None)));
        assert!(waits.contains(&(OperationKind::Broadcast, &[2], None, None)));

        node.send(1, "go", &Tensor::scalar(0u8)).await?;
        assert!(receive.await.is_err());
        while node.stats()?.peers[0].health != Health::Dead {
            tokio::task::yield_now().await;
        }
        assert_eq!(node.stats()?.peers[0].loss, Some(Loss::Left));
        Ok(node.send(2, "go", &Tensor::scalar(0u8)).await?)
    });
}
