//! Processes that join late, leave, or come back.

use std::{net::SocketAddr, time::Duration};

use railcast::{Access, Config, DType, Error, Loss, Node, Pages, Provider, Tensor, TensorSet};
use tokio::join;

use crate::ranks::reserve_port;

fn providers() -> Vec<Provider> {
    let names = std::env::var("RAILCAST_PROVIDER").unwrap_or("tcp auto".into());
    names.split_whitespace().map(|name| name.parse().unwrap()).collect()
}

fn config(provider: Provider, addr: SocketAddr) -> Config {
    Config::new().provider(provider).addr(addr.to_string()).token("secret")
}

async fn found(config: &Config) -> (Node, Node) {
    let rank = |rank| config.clone().elastic(true).world_size(2).rank(rank).join();
    let (a, b) = join!(rank(0), rank(1));
    (a.unwrap(), b.unwrap())
}

async fn assert_connected(from: &Node, to: &Node) {
    let large = Tensor::from(vec![from.rank(); 100_000]);
    let (sent, received) =
        join!(from.send(to.rank(), "hello", &large), to.recv(from.rank(), "hello"));
    assert_eq!(sent.and(received).unwrap(), large);
}

fn weights(value: f32) -> TensorSet {
    TensorSet::from([("w", Tensor::from(vec![value; 1 << 20]))])
}

#[tokio::test]
async fn latecomers_get_ranks_of_their_own_and_fetch_what_was_published() {
    for provider in providers() {
        let (_port, addr) = reserve_port();
        let config = config(provider, addr);
        let (a, b) = found(&config).await;
        let _published = b.publish("model", 7, weights(7.0)).unwrap();

        let c = config.clone().join_late().await.unwrap();
        assert_eq!((c.rank(), c.world_size(), c.ranks().unwrap()), (2, 2, vec![0, 1, 2]));
        assert_eq!(*c.fetch("model", None).await.unwrap().tensors(), weights(7.0));
        assert_eq!((a.next_arrival().await.unwrap(), b.next_arrival().await.unwrap()), (2, 2));
        assert_connected(&a, &c).await;
        assert!(matches!(c.broadcast(0, None).await.map_err(Error::from), Err(Error::Invalid(_))));
        let (ours, theirs) = (a.group([0, 2]).unwrap(), c.group([2, 0]).unwrap());
        let (got, sent) = join!(ours.broadcast(2, None), theirs.broadcast(2, weights(2.0)));
        assert_eq!(got.unwrap(), sent.unwrap());

        // Those who are in need rank 0 no more.
        let d = config.join_late().await.unwrap();
        assert_eq!((c.next_arrival().await.unwrap(), b.next_arrival().await.unwrap()), (3, 3));
        a.close().await.unwrap();
        assert_connected(&d, &c).await;
        assert_eq!(d.fetch("model", 7).await.unwrap().number(), 7);
        assert_eq!(d.next_departure().await.unwrap(), 0);
    }
}

#[tokio::test]
async fn a_rank_returns_as_a_new_process_and_what_was_old_is_stale() {
    for provider in providers() {
        let (_port, addr) = reserve_port();
        let config = config(provider, addr);
        let (a, b) = found(&config).await;
        let expose = |node: &Node| {
            node.expose(node.alloc(DType::U8, &[8]).unwrap(), Access::ReadWrite).unwrap()
        };
        let (old_region, old_id, old_group) =
            (expose(&b), b.request_id(), a.group([0, 1]).unwrap());
        b.send(0, "word", &Tensor::scalar(1u8)).await.unwrap();
        b.abort_step(5, "the old process's");
        let pending = a.recv(1, "never");
        b.close().await.unwrap();

        let b = config.elastic(true).world_size(2).rank(1).join().await.unwrap();
        assert_eq!(a.next_arrival().await.unwrap(), 1);
        assert!(matches!(pending.await, Err(Error::PeerLost { peer: 1, .. })));
        let (new_region, data) = (expose(&b), Tensor::from(vec![9u8; 8]));
        let write = |region| a.write_pages(region, Pages::new().add(0, 0, 8), &data);
        assert!(matches!(
            write(old_region.handle()).await,
            Err(Error::StaleHandle { peer: 1, .. })
        ));
        write(new_region.handle()).await.unwrap();
        assert!(matches!(b.recv_as(old_id, 0, "word").await, Err(Error::Invalid(_))));
        let stale = old_group.broadcast(1, None).await.map_err(Error::from);
        assert!(matches!(stale, Err(Error::PeerLost { cause: Loss::Replaced, .. })), "{stale:?}");

        let key = railcast::Key::from("word").in_step(5);
        for key in ["word".into(), key.clone()] {
            b.send(0, key, &Tensor::scalar(2u8)).await.unwrap();
        }
        for (key, word) in [("word".into(), 1u8), ("word".into(), 2), (key, 2)] {
            assert_eq!(a.recv(1, key).await.unwrap(), Tensor::scalar(word));
        }
        let groups = [&a, &b].map(|node| node.group([0, 1]).unwrap());
        let (sent, got) = join!(groups[0].broadcast(0, weights(1.0)), groups[1].broadcast(0, None));
        assert_eq!(got.unwrap(), sent.unwrap());
    }
}

#[tokio::test]
async fn a_job_that_is_not_elastic_says_so() {
    let (_port, addr) = reserve_port();
    let config = config(Provider::Auto, addr);
    let rank = |rank| config.clone().world_size(2).rank(rank).join();
    let _job = join!(rank(0), rank(1));
    let refused = config.join_late().await.unwrap_err().to_string();
    assert!(refused.contains("RAILCAST_ELASTIC"), "{refused}");
}

#[tokio::test]
async fn nodes_connect_by_address_with_no_rank_0() {
    let alone = |rank| Config::new().elastic(true).rank(rank).provider(providers()[0]).join();
    let (a, b) = (alone(40).await.unwrap(), alone(7).await.unwrap());
    assert_eq!(a.connect(&b.address()).unwrap(), 7);
    // What is sent before the other side has connected waits for it.
    a.send(7, "early", &Tensor::scalar(1u8)).await.unwrap();
    tokio::time::sleep(Duration::from_millis(100)).await;
    assert_eq!(b.connect(&a.address()).unwrap(), 40);
    assert_eq!(b.recv(40, "early").await.unwrap(), Tensor::scalar(1u8));
    assert_connected(&b, &a).await;
}

#[tokio::test]
async fn rank_0_returns_like_any_other() {
    for provider in providers() {
        let (_port, addr) = reserve_port();
        let config = config(provider, addr);
        let (a, b) = found(&config).await;
        let replica = config.clone().join_late().await.unwrap();
        assert_eq!(b.next_arrival().await.unwrap(), 2);
        a.publish("model", 1, weights(1.0)).unwrap().detach();
        assert_eq!(replica.fetch("model", None).await.unwrap().number(), 1);
        a.close().await.unwrap();
        assert_connected(&b, &replica).await;

        let a = config.clone().elastic(true).world_size(2).rank(0).join().await.unwrap();
        assert_eq!(
            (b.next_arrival().await.unwrap(), replica.next_arrival().await.unwrap()),
            (0, 0)
        );
        assert_connected(&a, &b).await;
        let fetch = replica.fetch("model", 2);
        a.publish("model", 2, weights(2.0)).unwrap().detach();
        assert_eq!(*fetch.await.unwrap().tensors(), weights(2.0));
        let newcomer = config.clone().join_late().await.unwrap();
        assert_eq!((newcomer.rank(), newcomer.ranks().unwrap()), (3, vec![0, 1, 2, 3]));
        assert_eq!(replica.next_arrival().await.unwrap(), 3);
        assert_connected(&newcomer, &replica).await;
    }
}

#[tokio::test]
async fn latecomers_outlive_all_founders_even_if_their_number_changes() {
    for provider in providers() {
        let (_port, addr) = reserve_port();
        let config = config(provider, addr);
        let (mut a, mut b) = found(&config).await;
        let replica = config.clone().join_late().await.unwrap();
        for version in 1..3 {
            tokio::try_join!(a.close(), b.close()).unwrap();
            (a, b) = found(&config).await;
            let mut arrivals =
                [replica.next_arrival().await.unwrap(), replica.next_arrival().await.unwrap()];
            arrivals.sort_unstable();
            assert_eq!((arrivals, a.next_arrival().await.unwrap()), ([0, 1], 2));
            tokio::try_join!(a.broadcast(0, weights(1.0)), b.broadcast(0, None)).unwrap();
            a.publish("model", version, weights(3.0)).unwrap().detach();
            assert_eq!(replica.fetch("model", None).await.unwrap().number(), version);
        }

        // A job of another size is another job, with whose ranks the replica's could collide.
        tokio::try_join!(a.close(), b.close()).unwrap();
        let alone = config.elastic(true).world_size(1).join().await.unwrap();
        let (peer, back) = tokio::try_join!(replica.next_arrival(), alone.next_arrival()).unwrap();
        let tensor = Tensor::scalar(1u8);
        tokio::try_join!(replica.send(peer, "x", &tensor), alone.recv(back, "x")).unwrap();
    }
}
