//! Rails listen within `RAILCAST_PORTS`, and errors name the port at which a peer was sought.

#![cfg(target_os = "linux")]

use std::{
    net::{Ipv4Addr, TcpListener},
    time::Duration,
};

use railcast::{Config, Error, Loss, Node, Provider, Rank, Result, Tensor};

use crate::command::{railcast, run, tree::Tree};

/// The first of `count` free ports, below those that the kernel hands out. Each test has a
/// thousand of its own to search.
fn free_ports(thousand: u16, count: u16) -> u16 {
    let is_free = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
    let mut firsts = std::iter::repeat_with(|| thousand * 1000 + fastrand::u16(..1000 - count));
    firsts.find(|&first| (first..first + count).all(is_free)).unwrap()
}

async fn start(rank: Rank, first: u16, last: u16) -> Result<Node> {
    let config = Config::new().rank(rank).world_size(1).elastic(true).provider(Provider::Tcp);
    config.nics(["lo"]).ports(first..=last).peer_timeout(Duration::from_secs(3)).join().await
}

#[tokio::test]
async fn nodes_take_the_free_ports_of_the_range_until_it_is_used_up() {
    let first = free_ports(17, 3);
    let last = first + 2;
    let _taken = TcpListener::bind((Ipv4Addr::LOCALHOST, first)).unwrap();
    let (a, b) = tokio::try_join!(start(0, first, last), start(1, first, last)).unwrap();
    let error = start(2, first, last).await.unwrap_err().to_string();
    let range = format!("{first} to {last}");
    assert!(error.contains(&range) && error.contains("RAILCAST_PORTS"), "{error}");

    a.connect(&b.address()).unwrap();
    b.connect(&a.address()).unwrap();
    a.send(1, "key", &Tensor::scalar(1u8)).await.unwrap();
    assert_eq!(b.recv(0, "key").await.unwrap(), Tensor::scalar(1u8));
    b.close().await.unwrap();
    start(2, first, last).await.expect("a port is free again as soon as its node has closed");
}

#[tokio::test]
async fn a_peer_that_cannot_be_reached_is_named_with_its_port_and_the_setting() {
    let first = free_ports(18, 2);
    let port = first + 1;
    let node = start(0, first, first).await.unwrap();
    let mut causes = Vec::new();
    // At the peer's port there is nothing, then another node, then something that never answers.
    for rank in 1..=3 {
        let peer = start(rank, port, port).await.unwrap();
        let address = peer.address();
        peer.close().await.unwrap();
        let _other = if rank == 2 { Some(start(9, port, port).await.unwrap()) } else { None };
        let _silent = (rank == 3).then(|| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).unwrap());
        node.connect(&address).unwrap();
        let error = node.recv(rank, "key").await.unwrap_err();
        let text = error.to_string();
        let address = format!("127.0.0.1:{port}");
        assert!(text.contains(&address) && text.contains("RAILCAST_PORTS"), "{text}");
        let Error::PeerLost { cause, .. } = error else { panic!("{text}") };
        causes.push(cause);
    }
    use Loss::{Disconnected, Unreachable};
    assert!(matches!(causes[..], [Disconnected(_), Disconnected(_), Unreachable(_)]), "{causes:?}");
}

#[test]
fn the_flag_reaches_every_rank_of_a_launch() {
    let (dir, first) = (Tree::new(), free_ports(19, 2));
    dir.file("src", 1000);
    let cast = |ports: String| {
        let launch = format!("launch -n 2 --provider tcp --ports {ports} -- sh -c");
        run(railcast(&dir, &launch).arg("$RAILCAST cast src out$RAILCAST_RANK"))
    };
    cast(format!("{first}")).exited(1, &["RAILCAST_PORTS", "in use"]);
    cast(format!("{first}:{}", first + 1)).succeeded();
    let refused = cast("7100-7000".into());
    assert!(refused.code != Some(0) && refused.stderr.contains("lower port first"), "{refused:?}");
}
