//! Two endpoints talk over the real tcp provider, on 127.0.0.1.

use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, process::Command};

use railcast_ofi::{
    Access, CallError, Completion, Domain, Endpoint, Error, Libfabric, Peer, Provider, Region,
};

const LEN: usize = 1 << 20;
const DEPTH: usize = 8;
const PATIENCE: Duration = Duration::from_secs(30);

fn libfabric() -> Libfabric {
    let path = env::var_os("RAILCAST_LIBFABRIC").map(PathBuf::from);
    Libfabric::load(path.as_deref(), 2).unwrap()
}

/// Its fields drop in the order that posting and registering require.
struct Side {
    endpoint: Endpoint,
    region: Region,
    bytes: Vec<u8>,
    done: Vec<Completion>,
}

impl Side {
    fn new(fill: u8, len: usize, remote: Access) -> Self {
        let offers = libfabric().offers(Provider::Tcp).unwrap();
        let offer = offers.iter().find(|offer| offer.ip == Some(Ipv4Addr::LOCALHOST.into()));
        let domain = Domain::open(libfabric(), offer.unwrap()).unwrap();
        let mut bytes = vec![fill; len];
        let access = remote | Access::MESSAGES | Access::READ_INTO | Access::WRITE_FROM;
        // SAFETY: the bytes outlive the endpoint and the region.
        let region =
            unsafe { Region::register(&domain, bytes.as_mut_ptr(), len, access, u64::MAX - 7) };
        let endpoint = Endpoint::open(&domain, DEPTH).unwrap();
        Self { endpoint, region: region.unwrap(), bytes, done: Vec::new() }
    }
}

/// `near` is full of ones, and `far` of twos.
struct Pair {
    near: Side,
    far: Side,
    peer: Peer,
}

impl Pair {
    fn new(remote: Access) -> Self {
        Self::of(LEN, remote)
    }

    fn of(len: usize, remote: Access) -> Self {
        let (mut near, mut far) = (Side::new(1, len, remote), Side::new(2, len, remote));
        let peer = near.endpoint.add_peer(far.endpoint.address()).unwrap();
        far.endpoint.add_peer(near.endpoint.address()).unwrap();
        Self { near, far, peer }
    }

    fn poll_until<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(result) = attempt(self) {
                return result;
            }
            assert!(start.elapsed() < PATIENCE, "no progress");
            for side in [&mut self.near, &mut self.far] {
                side.endpoint.poll(&mut side.done).unwrap();
            }
        }
    }

    fn post(&mut self, post: impl Fn(&mut Side, Peer) -> Result<(), CallError>) {
        let attempt = |pair: &mut Self| {
            Some(post(&mut pair.near, pair.peer))
                .filter(|result| !result.is_err_and(CallError::is_busy))
        };
        self.poll_until(attempt).unwrap();
    }

    fn near_completion(&mut self) -> Completion {
        self.poll_until(|pair| pair.near.done.pop())
    }
}

#[test]
fn messages_complete_with_their_tokens_and_lengths() {
    let mut pair = Pair::new(Access::REMOTE_READ);
    for (token, range) in [(10, 0..2000), (11, 2000..4000)] {
        // SAFETY: the ranges are distinct, and left alone until they complete.
        unsafe { pair.far.endpoint.receive(pair.far.region.local(range), token) }.unwrap();
    }
    // SAFETY: the peer is this endpoint's.
    pair.post(|near, peer| unsafe { near.endpoint.inject(peer, b"hello") });
    // SAFETY: as above, and the bytes are not written.
    pair.post(|near, peer| unsafe { near.endpoint.send(peer, near.region.local(0..1500), 7) });
    assert_eq!(pair.near_completion().token, 7);
    pair.poll_until(|pair| (pair.far.done.len() == 2).then_some(()));
    let received: Vec<_> = pair.far.done.iter().map(|done| (done.token, done.result)).collect();
    assert_eq!(received, [(10, Ok(5)), (11, Ok(1500))]);
    assert_eq!(pair.far.bytes[..5], *b"hello");
    assert_eq!(pair.far.bytes[2000..3500], [1; 1500]);
}

#[test]
fn ends_that_call_at_once_reach_each_other() {
    let mut pair = Pair::new(Access::REMOTE_READ);
    let back = pair.far.endpoint.add_peer(pair.near.endpoint.address()).unwrap();
    let mut unsent = [Some(pair.peer), Some(back)];
    for side in [&mut pair.near, &mut pair.far] {
        // SAFETY: the range is left alone until it completes.
        unsafe { side.endpoint.receive(side.region.local(0..10), 1) }.unwrap();
    }
    pair.poll_until(|pair| {
        for (side, peer) in [&mut pair.near, &mut pair.far].into_iter().zip(&mut unsent) {
            // SAFETY: the peer is this endpoint's.
            peer.take_if(|peer| unsafe { side.endpoint.inject(*peer, b"hello") }.is_ok());
        }
        (pair.near.done.len() + pair.far.done.len() == 2).then_some(())
    });
    assert!(pair.near.bytes.starts_with(b"hello") && pair.far.bytes.starts_with(b"hello"));
}

#[test]
fn a_caller_without_the_secret_gets_no_connection() {
    let mut pair = Pair::new(Access::REMOTE_READ);
    let mut address = pair.far.endpoint.address().to_vec();
    *address.last_mut().unwrap() ^= 1;
    let guess = pair.near.endpoint.add_peer(&address).unwrap();
    let mut attempts = 0..500;
    pair.poll_until(|pair| {
        // SAFETY: the peer is this endpoint's.
        assert!(unsafe { pair.near.endpoint.inject(guess, b"hello") }.unwrap_err().is_busy());
        std::thread::sleep(Duration::from_micros(200));
        attempts.next().is_none().then_some(())
    });
    assert_eq!(pair.far.endpoint.receives_at_risk(), 0);
    // SAFETY: as above.
    pair.post(|near, peer| unsafe { near.endpoint.inject(peer, b"hello") });
    pair.poll_until(|pair| (pair.far.endpoint.receives_at_risk() == 1).then_some(()));
}

#[test]
fn an_unanswered_call_is_made_again_and_a_peer_that_thaws_gets_the_message() {
    const PORT: std::ops::Range<usize> = 2..4;
    let mut pair = Pair::new(Access::REMOTE_READ);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    listener.set_nonblocking(true).unwrap();
    let mut address = pair.far.endpoint.address().to_vec();
    address[PORT].copy_from_slice(&listener.local_addr().unwrap().port().to_be_bytes());
    let silent = pair.near.endpoint.add_peer(&address).unwrap();
    let (start, mut calls) = (Instant::now(), Vec::new());
    // The far side is not polled meanwhile, so it too is called twice.
    while calls.len() < 2 {
        assert!(start.elapsed() < PATIENCE, "no second call");
        for peer in [pair.peer, silent] {
            // SAFETY: the peer is this endpoint's.
            assert!(unsafe { pair.near.endpoint.inject(peer, b"hello") }.unwrap_err().is_busy());
        }
        pair.near.endpoint.poll(&mut pair.near.done).unwrap();
        calls.extend(listener.accept());
        std::thread::sleep(Duration::from_millis(1));
    }
    assert!(start.elapsed() >= Duration::from_secs(5), "the first call was given up early");
    // SAFETY: the range is left alone until it completes.
    unsafe { pair.far.endpoint.receive(pair.far.region.local(0..10), 1) }.unwrap();
    // SAFETY: the peer is this endpoint's.
    pair.post(|near, peer| unsafe { near.endpoint.inject(peer, b"hello") });
    assert_eq!(pair.poll_until(|pair| pair.far.done.pop()).result, Ok(5));
}

#[test]
fn a_connection_is_let_go_with_its_peer() {
    let mut pair = Pair::new(Access::REMOTE_READ);
    // SAFETY: the peer is this endpoint's.
    pair.post(|near, peer| unsafe { near.endpoint.inject(peer, b"hello") });
    assert_eq!(pair.near.endpoint.receives_at_risk(), 1);
    pair.far = Side::new(2, LEN, Access::REMOTE_READ);
    pair.poll_until(|pair| (pair.near.endpoint.receives_at_risk() == 0).then_some(()));
}

/// Simply closing it would crash libfabric 1.17.
#[test]
fn an_endpoint_dropped_halfway_through_a_read_disconnects_and_writes_no_more() {
    // Far more than sockets hold, so the read stops short when its source stops polling.
    const LONG: usize = 256 << 20;
    let mut pair = Pair::of(LONG, Access::REMOTE_READ);
    let remote = pair.far.region.remote(0);
    // SAFETY: the bytes outlive the endpoint, and are looked at only between its polls.
    pair.post(|near, peer| unsafe {
        near.endpoint.read(peer, [(remote, near.region.local(0..LONG))], 1)
    });
    pair.poll_until(|pair| (pair.near.bytes[0] == 2).then_some(()));
    drop(pair.near.endpoint);

    let arrived = || pair.near.bytes.partition_point(|&byte| byte == 2);
    let before = arrived();
    for _ in 0..1000 {
        _ = pair.far.endpoint.poll(&mut pair.far.done);
    }
    assert!(before < LONG && arrived() == before);
    assert_eq!(pair.far.endpoint.receives_at_risk(), 0);
}

#[test]
fn reads_and_writes_touch_only_their_range() {
    let mut pair = Pair::new(Access::REMOTE_READ | Access::REMOTE_WRITE);
    let remote = pair.far.region.remote(100);
    assert_eq!(remote.key, u64::MAX - 7);
    // SAFETY: the bytes are left alone until the write completes.
    pair.post(|near, peer| unsafe {
        near.endpoint.write(peer, remote, near.region.local(0..50), 1)
    });
    assert!(pair.near_completion().result.is_ok());
    let whole = pair.far.region.remote(0);
    // SAFETY: the bytes are left alone until the read completes.
    pair.post(|near, peer| unsafe {
        near.endpoint.read(peer, [(whole, near.region.local(0..LEN))], 2)
    });
    assert!(pair.near_completion().result.is_ok());
    let mut expected = vec![2; LEN];
    expected[100..150].fill(1);
    assert!(pair.near.bytes == expected && pair.far.bytes == expected);
}

#[test]
fn a_write_to_readable_memory_fails_and_names_its_call() {
    let mut pair = Pair::new(Access::REMOTE_READ);
    let remote = pair.far.region.remote(0);
    // SAFETY: the bytes are not written.
    pair.post(|near, peer| unsafe {
        near.endpoint.write(peer, remote, near.region.local(0..64), 1)
    });
    let error = pair.near_completion().result.unwrap_err();
    assert!(error.to_string().starts_with("fi_writemsg: "), "{error}");
    assert_eq!(pair.far.bytes[..64], [2; 64]);
}

#[test]
fn an_endpoint_is_busy_at_its_depth() {
    let mut side = Side::new(0, LEN, Access::REMOTE_READ);
    // SAFETY: the ranges are distinct, and outlive the endpoint.
    let mut receive = |at| unsafe { side.endpoint.receive(side.region.local(at..at + 1), 0) };
    (0..DEPTH).try_for_each(&mut receive).unwrap();
    assert!(receive(DEPTH).unwrap_err().is_busy());
}

#[test]
fn malformed_addresses_are_refused() {
    let mut side = Side::new(0, LEN, Access::REMOTE_READ);
    for address in [&[][..], &[2; 16], &[0; 32], &[0xff; 32], &[2; 500]] {
        assert!(matches!(side.endpoint.add_peer(address), Err(Error::ForeignAddress)));
    }
}

/// libfabric reads `FI_PROVIDER` once, so this test runs itself again for each value.
#[test]
fn a_provider_filter_is_obeyed_and_explained() {
    let reason = |provider| libfabric().offers(provider).unwrap_err().to_string();
    match env::var("FI_PROVIDER").as_deref() {
        Ok("tcp") => {
            assert!(libfabric().offers(Provider::Tcp).is_ok());
            assert!(reason(Provider::Verbs).contains("FI_PROVIDER=tcp"));
        }
        Ok("udp") => assert_eq!(reason(Provider::Tcp), "FI_PROVIDER=udp hides tcp; unset it"),
        _ => {
            for filter in ["tcp", "udp"] {
                let mut again = Command::new(env::current_exe().unwrap());
                let output =
                    again.arg("a_provider_filter").env("FI_PROVIDER", filter).output().unwrap();
                assert!(output.status.success(), "{output:?}");
            }
        }
    }
}
