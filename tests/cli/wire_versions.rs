//! Two versions of the wire format refuse each other by name. The test plays the other version.

#![cfg(target_os = "linux")]

use std::net::{SocketAddr, TcpListener};

use railcast::{Config, Provider};

use crate::{
    command::{
        Process,
        handshake::{self, connect, greet, prove_as_hub, prove_as_rank, refusal, say_hello},
        railcast,
        tree::Tree,
    },
    ranks::reserve_port,
};

fn source() -> Tree {
    let dir = Tree::new();
    dir.file("src", 1000);
    dir
}

fn start(dir: &Tree, addr: SocketAddr, arguments: &str) -> Process {
    let arguments = format!("{arguments} --addr {addr} --provider auto --no-auth");
    Process::start(railcast(dir, &arguments).env_remove("RAILCAST_TOKEN"))
}

fn founder(rank: u32, size: u32) -> String {
    format!("cast src out{rank} --rank {rank} --world-size {size}")
}

#[track_caller]
fn assert_names(text: &str, versions: [u32; 2]) {
    assert!(versions.iter().all(|version| text.contains(&format!("version {version}"))), "{text}");
}

#[test]
fn a_joiner_names_the_hubs_version() {
    let (dir, ours) = (source(), handshake::version());
    for (arguments, theirs) in
        [(&*founder(1, 2), ours + 1), ("fetch out", ours + 1), ("fetch out", ours - 1)]
    {
        let hub = TcpListener::bind("127.0.0.1:0").unwrap();
        let joiner = start(&dir, hub.local_addr().unwrap(), arguments);
        let (mut stream, _) = hub.accept().unwrap();
        assert_eq!(greet(&mut stream, theirs).0, ours);
        assert_names(&joiner.wait().exited(1, &[]).stderr, [ours, theirs]);
    }
}

#[test]
fn a_founder_ends_the_join_at_an_older_hub() {
    let (dir, ours) = (source(), handshake::version());
    let (hub, older) = (TcpListener::bind("127.0.0.1:0").unwrap(), ours - 1);
    let joiner = start(&dir, hub.local_addr().unwrap(), &founder(1, 2));
    assert_eq!(greet(&mut hub.accept().unwrap().0, older).0, ours);

    let (mut stream, _) = hub.accept().unwrap();
    let (spoken, nonce) = greet(&mut stream, older);
    assert_eq!(spoken, older);
    prove_as_hub(&mut stream, nonce);
    // Version 1's `Hello`, for rank 1 of 2, and then its `Fail`.
    assert_eq!(handshake::receive(&mut stream), (0, vec![1, 1, 2, 0, 0]));
    let (variant, why) = handshake::receive(&mut stream);
    assert_eq!(variant, 2);
    assert_names(postcard::from_bytes(&why).unwrap(), [ours, older]);
    drop(stream);
    assert_names(&joiner.wait().exited(1, &[]).stderr, [ours, older]);
}

#[test]
fn an_older_founder_ends_the_join_for_all() {
    let (dir, ours, (_port, addr)) = (source(), handshake::version(), reserve_port());
    let ranks = [0, 2].map(|rank| start(&dir, addr, &founder(rank, 3)));
    let (mut stream, older) = (connect(addr), ours - 1);
    let (spoken, nonce) = greet(&mut stream, older);
    assert!(spoken == older && prove_as_rank(&mut stream, nonce));
    say_hello(&mut stream, Some(1), 3);
    assert_names(&refusal(&mut stream), [ours, older]);
    for rank in ranks {
        assert_names(&rank.wait().exited(1, &["rank 1 speaks"]).stderr, [ours, older]);
    }
}

#[test]
fn a_stranger_or_a_latecomer_of_another_version_ends_no_join() {
    let (dir, ours, (_port, addr)) = (source(), handshake::version(), reserve_port());
    let root = start(&dir, addr, &founder(0, 2));
    assert_eq!(greet(&mut connect(addr), ours + 1).0, ours);

    let mut stranger = connect(addr);
    greet(&mut stranger, ours - 1);
    assert!(!prove_as_rank(&mut stranger, [0; 32]));

    let mut latecomer = connect(addr);
    let (_, nonce) = greet(&mut latecomer, ours - 1);
    assert!(prove_as_rank(&mut latecomer, nonce));
    say_hello(&mut latecomer, None, 1);
    assert_names(&refusal(&mut latecomer), [ours, ours - 1]);

    start(&dir, addr, &founder(1, 2)).wait().succeeded();
    root.wait().succeeded();
}

#[test]
fn a_server_names_a_fetchers_version_and_goes_on() {
    let (dir, ours, (_port, addr)) = (source(), handshake::version(), reserve_port());
    let server = start(&dir, addr, "serve src");
    server.wait_until_it_says("serving");
    for theirs in [ours - 1, ours + 1] {
        assert_eq!(greet(&mut connect(addr), theirs).0, ours);
        server.wait_until_it_says(&format!(
            "version {theirs} of the protocol, and this process version {ours}"
        ));
    }
    start(&dir, addr, "fetch out").wait().succeeded();
}

#[tokio::test]
async fn an_address_of_another_version_is_refused() {
    let alone = |rank| Config::new().elastic(true).rank(rank).provider(Provider::Tcp).join();
    let (a, b) = (alone(0).await.unwrap(), alone(1).await.unwrap());
    let address = b.address();
    let (ours, rest): (u32, _) = postcard::take_from_bytes(&address).unwrap();
    // What follows the version may be anything.
    for (theirs, rest) in [(ours - 1, rest), (ours + 1, &[][..])] {
        let address = [&postcard::to_stdvec(&theirs).unwrap(), rest].concat();
        assert_names(&a.connect(&address).unwrap_err().to_string(), [ours, theirs]);
    }
    assert_eq!(a.ranks().unwrap(), [0]);
}
