//! Nodes that connect with no job, or across jobs.

use std::time::Duration;

use railcast::{
    Access, Config, Error, Fetch, Loss, Node, Pages, Provider, Publish, Rank, RegionHandle, Shard,
    Tensor, TensorSet,
};
use tokio::join;

use crate::ranks::{self, reserve_port};

/// Long enough for a node to forget a peer that is lost.
const FORGETTING: Duration = Duration::from_millis(1500);

/// For shared memory and for tcp, or for `RAILCAST_PROVIDER`.
fn configs() -> Vec<Config> {
    let names = std::env::var("RAILCAST_PROVIDER").unwrap_or("tcp auto".into());
    names.split_whitespace().map(|name| Config::new().provider(name.parse().unwrap())).collect()
}

async fn start<const N: usize>(config: &Config) -> [Node; N] {
    let mut nodes = Vec::new();
    for _ in 0..N {
        nodes.push(config.clone().start().await.unwrap());
    }
    nodes.try_into().unwrap()
}

async fn job(config: &Config) -> [Node; 2] {
    let (_port, addr) = reserve_port();
    let rank = |rank| config.clone().addr(addr.to_string()).world_size(2).rank(rank).join();
    tokio::try_join!(rank(0), rank(1)).unwrap().into()
}

/// Each one's number for the other.
async fn connect(from: &Node, to: &Node) -> (Rank, Rank) {
    let peer = from.connect(&to.address()).unwrap();
    (peer, to.next_arrival().await.unwrap())
}

async fn assert_reaches(from: &Node, to: &Node, (peer, back): (Rank, Rank)) {
    let large = Tensor::from(vec![peer; 100_000]);
    let (sent, received) = join!(from.send(peer, "hello", &large), to.recv(back, "hello"));
    assert_eq!(sent.and(received).unwrap(), large);
}

fn cause<T: std::fmt::Debug>(result: Result<T, Error>) -> Loss {
    let Err(Error::PeerLost { cause, .. }) = result else { panic!("{result:?}") };
    cause
}

#[tokio::test]
async fn a_pair_connects_and_parts_again_and_again_from_either_side() {
    for config in configs() {
        let (nodes, mut seen) = (start::<2>(&config).await, Vec::new());
        for round in 0..ranks::scaled(64) {
            let (a, b) = (&nodes[round % 2], &nodes[1 - round % 2]);
            let (peer, back) = connect(a, b).await;
            assert!(!seen.contains(&peer), "a number is used again");
            seen.push(peer);
            assert_eq!(a.connect(&b.address()).unwrap(), peer);
            assert_reaches(a, b, (peer, back)).await;

            let (a, b, peer, back) =
                if round % 4 < 2 { (a, b, peer, back) } else { (b, a, back, peer) };
            let (ours, theirs) = (a.recv(peer, "never"), b.recv(back, "never"));
            a.send(peer, "last", &Tensor::scalar(7u8)).await.unwrap();
            a.disconnect(peer).await.unwrap();
            assert_eq!(b.next_departure().await.unwrap(), back);
            assert_eq!((cause(ours.await), cause(theirs.await)), (Loss::Dismissed, Loss::Left));
            assert_eq!(b.recv(back, "last").await.unwrap(), Tensor::scalar(7u8));
            assert_eq!((a.ranks().unwrap(), b.ranks().unwrap()), (vec![0], vec![0]));
        }
    }
}

#[tokio::test]
async fn both_sides_may_connect_at_once() {
    for config in configs() {
        let [a, b] = start(&config).await;
        for _ in 0..ranks::scaled(32) {
            let (peer, back) = (a.connect(&b.address()).unwrap(), b.connect(&a.address()).unwrap());
            tokio::try_join!(a.connected(peer), b.connected(back)).unwrap();
            assert_eq!(tokio::try_join!(a.next_arrival(), b.next_arrival()).unwrap(), (peer, back));
            assert_reaches(&a, &b, (peer, back)).await;
            tokio::try_join!(a.disconnect(peer), b.disconnect(back)).unwrap();
        }
    }
}

#[tokio::test]
async fn what_a_peer_has_sent_can_be_received_after_it_is_forgotten() {
    let [a, b] = start(&configs()[0]).await;
    let (peer, back) = connect(&a, &b).await;
    for value in 0..2u8 {
        a.send(peer, "result", &Tensor::scalar(value)).await.unwrap();
    }
    a.close().await.unwrap();
    while !b.stats().unwrap().peers.is_empty() {
        tokio::time::sleep(FORGETTING / 10).await;
    }
    assert_eq!(b.recv(back, "result").await.unwrap(), Tensor::scalar(0u8));
    assert_eq!(cause(b.send(back, "x", &Tensor::scalar(0u8)).await), Loss::Left);
    b.disconnect(back).await.unwrap();
    assert_eq!(cause(b.recv(back, "result").await), Loss::Left);
    assert!(matches!(b.recv(back + 1, "result").await, Err(Error::Invalid(_))));
}

#[tokio::test]
async fn nodes_of_one_host_need_no_settings_and_share_memory() {
    if std::env::var_os("RAILCAST_PROVIDER").is_some() || !cfg!(target_os = "linux") {
        return;
    }
    let [a, b] = start(&Config::new()).await;
    assert_reaches(&a, &b, connect(&a, &b).await).await;
    assert_eq!(a.stats().unwrap().peers[0].paths[0].far_end, "shm");
    assert!(a.report().libfabric.is_none());

    let [over_tcp] = start(&Config::new().provider(Provider::Tcp)).await;
    let error = a.connect(&over_tcp.address()).unwrap_err().to_string();
    assert!(error.contains("RAILCAST_PROVIDER"), "{error}");
    // One that has both uses what the other has.
    let [both] = start(&Config::new().nics(["lo"])).await;
    assert_reaches(&both, &over_tcp, connect(&both, &over_tcp).await).await;
    assert_reaches(&both, &a, connect(&both, &a).await).await;
}

#[tokio::test]
async fn a_host_and_port_lead_to_a_node_that_has_the_same_token() {
    for config in configs() {
        let (_port, addr) = reserve_port();
        let (config, addr) = (config.addr("127.0.0.1:0").token("secret"), addr.to_string());
        let [a, b] = start(&config).await;
        let late = async {
            tokio::time::sleep(Duration::from_millis(50)).await;
            b.listen(&addr).await
        };
        let (peer, _) = tokio::try_join!(a.connect_to(&addr), late).unwrap();
        assert_reaches(&a, &b, (peer, b.next_arrival().await.unwrap())).await;

        let [stranger] = start(&config.token("another")).await;
        let at = a.listening_at().unwrap().to_string();
        for error in [stranger.connect_to(&at).await, stranger.connect(&a.address())] {
            assert!(error.unwrap_err().to_string().contains("RAILCAST_TOKEN"));
        }
        assert!(matches!(a.connect_to(&at).await, Err(Error::Invalid(_))), "it is its own peer");
        assert!(a.connect(b"nonsense").is_err() && a.connect(&b.address()[..40]).is_err());
        assert_eq!(a.ranks().unwrap(), [0, peer]);
    }
}

#[tokio::test]
async fn two_nodes_that_choose_one_rank_displace_nobody() {
    for config in configs() {
        let [hub] = start(&config.clone().rank(40)).await;
        let [first, second] = start(&config.rank(7)).await;
        let (earlier, later) = (connect(&first, &hub).await, connect(&second, &hub).await);
        assert_eq!((earlier, later.0), ((40, 7), 40));
        assert_ne!(later.1, 7);
        assert_reaches(&first, &hub, earlier).await;
        assert_reaches(&second, &hub, later).await;

        first.disconnect(40).await.unwrap();
        assert_eq!(hub.next_departure().await.unwrap(), 7);
        assert_eq!(connect(&first, &hub).await, (40, 7));
        assert_reaches(&first, &hub, earlier).await;
    }
}

#[tokio::test]
async fn a_job_fetches_another_jobs_shards_knowing_one_publisher() {
    const HALF: usize = 1 << 20;
    for config in configs() {
        let (trainers, replicas) = (job(&config).await, job(&config).await);
        let publish = |rank: usize| {
            let shard = Shard::at(&[rank * HALF]).within(&[2 * HALF]);
            let ours = TensorSet::from([("w", Tensor::from(vec![rank as u8; HALF]))]);
            trainers[rank].publish_with(
                "policy",
                1,
                ours,
                &Publish::new().ranks([0, 1]).shard("w", shard),
            )
        };
        replicas[0].connect(&trainers[1].address()).unwrap();
        let early = replicas[0].fetch("policy", None);
        let _published = [publish(0).unwrap(), publish(1).unwrap()];
        let first = early.await.unwrap();
        replicas[1].connect(&trainers[1].address()).unwrap();
        let second = replicas[1].fetch("policy", None).await.unwrap();
        let whole = Tensor::from([[0u8].repeat(HALF), [1].repeat(HALF)].concat());
        assert!(first.tensors()["w"] == whole && second.tensors()["w"] == whole);

        let peers = replicas[1].stats().unwrap().peers;
        let relay = peers.iter().find(|peer| peer.rank == 0).expect("its own rank 0 has relayed");
        assert!(relay.bytes_received >= 2 * HALF as u64);
        assert_reaches(&replicas[0], &replicas[1], (1, 0)).await;
        let unasked = tokio::time::timeout(Duration::from_millis(50), trainers[0].next_arrival());
        assert!(unasked.await.is_err(), "a peer that was only introduced is no arrival");
    }
}

#[tokio::test]
async fn a_fetch_fails_with_its_publisher_and_waits_for_the_next_that_connects() {
    let [replica, trainer, successor] = start(&configs()[0]).await;
    let weights = |value: u8| TensorSet::from([("w", Tensor::scalar(value))]);
    let peer = replica.connect(&trainer.address()).unwrap();
    trainer.publish("policy", 1, weights(1)).unwrap().detach();
    assert_eq!(replica.fetch("policy", None).await.unwrap().publisher(), peer);
    trainer.close().await.unwrap();
    tokio::time::sleep(FORGETTING).await;
    for name in ["policy", "unknown"] {
        assert_eq!(cause(replica.fetch(name, None).await), Loss::Left);
    }
    connect(&successor, &replica).await;
    let fetch = replica.fetch("policy", None);
    successor.publish("policy", 1, weights(2)).unwrap().detach();
    assert_eq!(*fetch.await.unwrap().tensors(), weights(2));
}

#[tokio::test]
async fn a_replica_follows_a_successor_that_came_first_and_went_back_a_step() {
    let [replica, trainer, successor, bystander] = start(&configs()[0]).await;
    let weights = |value: u8| TensorSet::from([("w", Tensor::scalar(value))]);
    let (_, peer) = connect(&trainer, &replica).await;
    trainer.publish("policy", 9, weights(1)).unwrap().detach();
    let version = replica.fetch("policy", None).await.unwrap();
    let (_, next_peer) = connect(&successor, &replica).await;
    trainer.close().await.unwrap();
    assert_eq!(replica.next_departure().await.unwrap(), peer);

    let fetch = replica.fetch("policy", Fetch::following(&version));
    successor.publish("policy", 8, weights(2)).unwrap().detach();
    let version = fetch.await.unwrap();
    assert_eq!((version.number(), version.tensors()), (8, &weights(2)));
    let fetch = replica.fetch("policy", Fetch::following(&version));
    successor.publish("policy", 9, weights(3)).unwrap().detach();
    assert_eq!(*fetch.await.unwrap().tensors(), weights(3));

    // A fetch waits only while somebody is there who may yet publish.
    connect(&bystander, &replica).await;
    successor.close().await.unwrap();
    assert_eq!(replica.next_departure().await.unwrap(), next_peer);
    let fetch = replica.fetch("policy", None);
    bystander.close().await.unwrap();
    assert_eq!(cause(fetch.await), Loss::Left);
}

#[tokio::test]
async fn a_node_that_never_answers_does_not_depart() {
    let [node, dead, other] = start(&configs()[0].clone().peer_timeout(FORGETTING)).await;
    let address = dead.address();
    dead.close().await.unwrap();
    cause(node.connected(node.connect(&address).unwrap()).await);
    let (_, peer) = connect(&other, &node).await;
    other.close().await.unwrap();
    assert_eq!(node.next_departure().await.unwrap(), peer);
}

#[tokio::test]
async fn dialling_ends_if_the_listener_is_silent_or_the_node_closes() {
    let [node] = start(&configs()[0].clone().peer_timeout(Duration::from_millis(300))).await;
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let error = node.connect_to(&silent.local_addr().unwrap().to_string()).await.unwrap_err();
    assert!(error.to_string().contains("does not answer"), "{error}");

    let (_port, addr) = reserve_port();
    let addr = addr.to_string();
    let (dialled, closed) = join!(node.connect_to(&addr), async { node.close().await });
    assert!(matches!((dialled, closed), (Err(Error::Closed), Ok(()))));
}

#[tokio::test]
async fn members_of_a_group_are_introduced_by_its_handle() {
    for config in configs() {
        let ([root, a, b], [c, d]) = (start(&config).await, job(&config).await);
        let (members, mut numbers) = ([a, b, c, d], Vec::new());
        for member in &members {
            numbers.push(connect(&root, member).await);
        }
        let group = root.group(numbers.iter().map(|&(peer, _)| peer).chain([0])).unwrap();
        let handle = group.handle().unwrap();
        let groups = members.each_ref().map(|member| member.join_group(&handle).unwrap());
        let data = TensorSet::from([("w", Tensor::from(vec![5u8; ranks::scaled(32 << 20)]))]);
        let receive =
            |(group, &(_, root)): (&railcast::Group, &(Rank, Rank))| group.broadcast(root, None);
        let receiving = Vec::from_iter(groups.iter().zip(&numbers).map(receive));
        group.broadcast(0, data.clone()).await.unwrap();
        for received in receiving {
            assert!(received.await.unwrap() == data);
        }
        let [outsider] = start(&config).await;
        assert!(outsider.join_group(&handle).is_err());
    }
}

#[tokio::test]
async fn a_handle_is_enough_to_reach_a_region_and_to_notify_its_owner() {
    for config in configs() {
        let [owner, reader] = start(&config).await;
        let data = Tensor::from(vec![9u8; 1 << 20]);
        let region = owner.expose(data.clone(), Access::Read).unwrap();
        let handle = RegionHandle::from_bytes(&region.handle().to_bytes()).unwrap();
        for _ in 0..2 {
            let mut pages = Pages::new();
            pages.add(0, 0, 1 << 20).notify("done", &Tensor::scalar(1u8));
            let read = reader.read_pages(&handle, &pages, Tensor::from(vec![0u8; 1 << 20]));
            assert!(read.await.unwrap() == data);
            let peer = owner.next_arrival().await.unwrap();
            assert_eq!(owner.recv(peer, "done").await.unwrap(), Tensor::scalar(1u8));
            reader.disconnect(reader.connect(&handle.to_bytes()).unwrap()).await.unwrap();
        }
    }
}
