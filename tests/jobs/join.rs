//! Joining: in any order, with the right token, or with an error that says what is wrong.

use std::{net::SocketAddr, time::Duration};

use railcast::{Config, Error, Node, Provider, Tensor};
use tokio::{io::AsyncWriteExt, join, net::TcpStream, time::sleep};

use crate::ranks::reserve_port;

fn rank(rank: u32, size: u32, addr: SocketAddr) -> Config {
    let config = Config::new().rank(rank).world_size(size).addr(addr.to_string());
    config.token("secret").provider(Provider::Auto).join_timeout(Duration::from_secs(60))
}

async fn assert_connected(a: &Node, b: &Node) {
    a.send(b.rank(), "hello", &Tensor::scalar(7u8)).await.unwrap();
    assert_eq!(b.recv(a.rank(), "hello").await.unwrap(), Tensor::scalar(7u8));
}

#[track_caller]
fn assert_says(joined: railcast::Result<Node>, words: &[&str]) {
    let text = joined.unwrap_err().to_string();
    assert!(words.iter().all(|word| text.contains(word)) && !text.contains("secret"), "{text}");
}

async fn connect(addr: SocketAddr) -> TcpStream {
    loop {
        match TcpStream::connect(addr).await {
            Ok(stream) => return stream,
            Err(_) => sleep(Duration::from_millis(5)).await,
        }
    }
}

#[tokio::test]
async fn ranks_start_in_any_order_and_can_form_a_second_job() {
    let (_port, addr) = reserve_port();
    for late in [0, 1] {
        let start = async |me| {
            sleep(Duration::from_millis(if me == late { 200 } else { 0 })).await;
            rank(me, 2, addr).join().await.unwrap()
        };
        let (a, b) = join!(start(0), start(1));
        assert_eq!((b.rank(), b.world_size(), &*b.report().neighbours), (1, 2, &[0][..]));
        assert_connected(&a, &b).await;
    }
}

#[tokio::test]
async fn rank_0_can_be_given_a_socket_that_is_already_bound() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let addr = listener.local_addr().unwrap();
    let first = Config::new().rank(0).world_size(2).token("secret").provider(Provider::Auto);
    assert_says(rank(1, 2, addr).listener(listener.try_clone().unwrap()).join().await, &["rank 0"]);
    let (a, b) = join!(first.listener(listener).join(), rank(1, 2, addr).join());
    assert_connected(&a.unwrap(), &b.unwrap()).await;
    std::net::TcpListener::bind(addr).expect("the port is free once the job has ended");
}

#[tokio::test]
async fn a_timeout_names_the_missing_ranks() {
    let (_port, addr) = reserve_port();
    let seconds = Duration::from_secs;
    let (a, b) = join!(
        rank(0, 7, addr).join_timeout(seconds(3)).join(),
        rank(2, 7, addr).join_timeout(seconds(2)).join()
    );
    assert!(
        matches!(&a, Err(Error::JoinTimeout { missing, .. }) if *missing == [1, 3, 4, 5, 6]),
        "{a:?}"
    );
    assert_says(b, &["ranks 1, 3 to 6"]);
    let alone = rank(1, 2, addr).join_timeout(Duration::from_millis(100)).join().await;
    assert_says(alone, &["rank 0", &addr.to_string()]);
}

#[tokio::test]
async fn strangers_and_a_rank_claimed_twice_are_refused_and_the_job_goes_on() {
    let (_port, addr) = reserve_port();
    let others = async {
        let _idle = connect(addr).await;
        connect(addr).await.write_all(b"GET /healthz HTTP/1.1\r\n\r\n").await.unwrap();
        assert_says(rank(1, 2, addr).token("guess").join().await, &["RAILCAST_TOKEN"]);
        assert_says(rank(1, 2, addr).token("").join().await, &["RAILCAST_TOKEN"]);
        rank(1, 2, addr).join().await
    };
    let (a, b) = join!(rank(0, 2, addr).join(), others);
    assert_says(rank(1, 2, addr).join().await, &["rank 1 is claimed"]);
    assert_says(rank(0, 2, addr).join().await, &["another rank 0"]);
    assert_connected(&a.unwrap(), &b.unwrap()).await;
}

#[tokio::test]
async fn ranks_that_differ_all_say_how() {
    type Change = fn(Config) -> Config;
    let cases: [(Change, &[&str]); 3] = [
        (
            |config| config.provider(Provider::Tcp),
            &["RAILCAST_PROVIDER", "tcp on rank 1", "auto on rank 0"],
        ),
        (|config| config.world_size(3), &["RAILCAST_WORLD_SIZE", "3 on rank 1", "2 on rank 0"]),
        (|config| config.nics(["no-such-nic"]), &["no-such-nic"]),
    ];
    for (change, words) in cases {
        let (_port, addr) = reserve_port();
        let ours = rank(0, 2, addr).nics(["lo"]);
        let (a, b) = join!(ours.join(), change(rank(1, 2, addr)).join());
        assert_says(a, words);
        assert_says(b, words);
    }
}

#[tokio::test]
async fn listening_beyond_loopback_needs_a_token() {
    // Refused before anything is bound, or sent, to this address.
    let open = Config::new().rank(0).world_size(2).addr("0.0.0.0:7100").token("").no_auth(false);
    assert!(matches!(open.join().await, Err(Error::Setting { name: "RAILCAST_TOKEN", .. })));
}

#[tokio::test]
async fn a_provider_that_was_asked_for_is_used_or_the_join_says_why() {
    let alone = |provider| Config::new().rank(0).world_size(1).provider(provider).join();
    let node = alone(Provider::Tcp).await.unwrap();
    assert_eq!(node.report().rails[0].to_string(), "tcp on lo (127.0.0.1)");
    match alone(Provider::Efa).await {
        Ok(node) => assert!(node.report().rails.iter().all(|rail| rail.provider == Provider::Efa)),
        refused => assert_says(refused, &["efa cannot be used"]),
    }
}
