//! What processes without the token can do to a job, and what a member's text does to a terminal.

#![cfg(target_os = "linux")]

use std::{
    fs,
    io::{Read, Write},
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    os::fd::OwnedFd,
    path::Path,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use railcast::{Config, Provider, Tensor};
use rustix::net::{self, SendFlags, SocketAddrAny, SocketAddrUnix, SocketType};

use crate::{
    command::{Exit, Process, launch, program, railcast, run, tree::Tree, wait_until},
    ranks::reserve_port,
};

const TOKEN: &str = "a-very-secret-token";
/// What each side of a join says first: the magic, version, job and nonce.
const GREETING: usize = 52;
const PROOF: usize = 32;

/// One of two ranks that cast a file, and log all that they can.
fn rank(dir: &Path, rank: u32, addr: SocketAddr) -> Command {
    let arguments = format!("cast src out{rank} --rank {rank} --world-size 2 --addr {addr}");
    let mut command = railcast(dir, &arguments);
    command.env("RAILCAST_TOKEN", TOKEN).env("RUST_LOG", "trace");
    command
}

fn connect(addr: SocketAddr) -> TcpStream {
    let mut stream = None;
    wait_until("rank 0 listens", || TcpStream::connect(addr).map(|s| stream = Some(s)).is_ok());
    stream.unwrap()
}

/// Passes bytes on until they end, and returns them.
fn relay(mut from: &TcpStream, mut to: &TcpStream) -> Vec<u8> {
    let (mut heard, mut buffer) = (Vec::new(), [0; 4096]);
    while let Ok(len @ 1..) = from.read(&mut buffer) {
        heard.extend(&buffer[..len]);
        _ = to.write_all(&buffer[..len]);
    }
    _ = to.shutdown(Shutdown::Write);
    heard
}

#[track_caller]
fn keeps_the_secret(exit: Exit) {
    assert!(!exit.stdout.contains(TOKEN) && !exit.stderr.contains(TOKEN), "{exit:?}");
}

#[test]
fn an_overheard_join_has_no_token_and_fools_neither_end() {
    let (dir, (_port, addr)) = (Tree::new(), reserve_port());
    dir.file("src", 1000);
    let tap = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let tapped = || Process::start(&mut rank(&dir, 1, tap.local_addr().unwrap()));
    let ranks = [Process::start(&mut rank(&dir, 0, addr)), tapped()];
    let (hub, (caller, _)) = (connect(addr), tap.accept().unwrap());
    let (calls, answers) = thread::scope(|scope| {
        let calls = scope.spawn(|| relay(&caller, &hub));
        let answers = relay(&hub, &caller);
        (calls.join().unwrap(), answers)
    });
    ranks.into_iter().for_each(|rank| keeps_the_secret(rank.wait().exited(0, &["joined"])));
    assert!([&calls, &answers].iter().all(|bytes| !String::from_utf8_lossy(bytes).contains(TOKEN)));

    // A rank tells a false hub nothing of itself, whether that replays a proof or reflects one.
    for reflects in [false, true] {
        let (rank, (mut caller, _)) = (tapped(), tap.accept().unwrap());
        let mut said = [0; GREETING + PROOF];
        caller.write_all(&answers[..GREETING]).unwrap();
        caller.read_exact(&mut said).unwrap();
        let proofs = if reflects { &said[..] } else { &answers[..] };
        caller.write_all(&proofs[GREETING..][..PROOF]).unwrap();
        keeps_the_secret(rank.wait().exited(1, &["RAILCAST_TOKEN"]));
        assert_eq!(caller.read(&mut said).unwrap(), 0);
    }

    // The hub proves nothing to a false rank, and the job goes on.
    let (first, mut answer) = (Process::start(&mut rank(&dir, 0, addr)), Vec::new());
    let mut hub = connect(addr);
    hub.write_all(&calls[..GREETING + PROOF]).unwrap();
    hub.read_to_end(&mut answer).unwrap();
    assert_eq!(answer[GREETING..], [0; PROOF]);
    run(&mut rank(&dir, 1, addr)).succeeded();
    keeps_the_secret(first.wait().exited(0, &["turned away"]));
}

#[tokio::test]
async fn a_node_that_has_the_address_but_not_the_token_gets_nowhere() {
    let (_port, addr) = reserve_port();
    let config = || Config::new().provider(Provider::Tcp).nics(["lo"]);
    let member =
        |rank| config().rank(rank).world_size(2).addr(addr.to_string()).token(TOKEN).join();
    let (a, b, stranger) = tokio::try_join!(member(0), member(1), config().start()).unwrap();

    let refused = stranger.connect(&b.address()).unwrap_err().to_string();
    assert!(refused.contains("RAILCAST_TOKEN"), "{refused}");
    assert!(stranger.connect_to(&addr.to_string()).await.is_err());
    a.send(1, "key", &Tensor::scalar(2u8)).await.unwrap();
    assert_eq!(b.recv(0, "key").await.unwrap(), Tensor::scalar(2u8));
    assert_eq!(b.ranks().unwrap(), [0, 1]);
}

/// The sockets at which a process listens, and no other's.
fn listeners(pid: &str) -> Vec<(SocketAddrAny, SocketType)> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
    let own = Vec::from_iter(descriptors.filter_map(|fd| fs::read_link(fd.ok()?.path()).ok()));
    let is_own = |inode: &str| own.contains(&format!("socket:[{inode}]").into());
    let tables =
        ["tcp", "unix"].map(|t| fs::read_to_string(format!("/proc/{pid}/net/{t}")).unwrap());
    let listener = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [_, local, _, "0A", _, _, _, _, _, inode, ..] if is_own(inode) => {
            let port = u16::from_str_radix(local.split_once(':')?.1, 16).ok()?;
            Some((SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into(), SocketType::STREAM))
        }
        [_, _, _, "00010000", kind, _, inode, name] if is_own(inode) => {
            let address = SocketAddrUnix::new_abstract_name(&name.as_bytes()[1..]).ok()?;
            Some((address.into(), SocketType::from_raw(kind.parse().ok()?)))
        }
        _ => None,
    };
    let mut found = Vec::from_iter(tables.iter().flat_map(|t| t.lines()).filter_map(listener));
    // A table that changes while it is read can repeat a line.
    found.sort_by_key(|(address, _)| format!("{address:?}"));
    found.dedup();
    found
}

fn say((address, kind): &(SocketAddrAny, SocketType), bytes: &[u8]) -> OwnedFd {
    let socket = net::socket_with(address.address_family(), *kind, net::SocketFlags::CLOEXEC, None);
    let socket = socket.unwrap();
    net::connect(&socket, address).unwrap();
    if !bytes.is_empty() {
        _ = net::send(&socket, bytes, SendFlags::NOSIGNAL);
    }
    socket
}

fn allow_many_descriptors() {
    use rustix::process::{Resource::Nofile, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Nofile).maximum;
    setrlimit(Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

/// Serves a file with that many descriptors. Returns its process id, and its tcp rail's listener.
fn serve(
    dir: &Tree,
    addr: SocketAddr,
    limit: u32,
) -> (Process, String, (SocketAddrAny, SocketType)) {
    dir.file("src", 1_000_000);
    let settings = format!("--addr {addr} --token {TOKEN} --provider tcp");
    let script = format!("ulimit -n {limit}; echo $$; exec $RAILCAST serve src {settings}");
    let server = Process::start(program("sh", dir).args(["-c", &script]));
    let pid = server.lines(1).remove(0);
    fetch(dir, addr, "first");
    let is_rail =
        |at: &SocketAddrAny| at.address_family() == net::AddressFamily::INET && *at != addr.into();
    let rail = listeners(&pid).into_iter().find(|(at, _)| is_rail(at));
    (server, pid, rail.unwrap())
}

fn fetch(dir: &Tree, addr: SocketAddr, to: &str) {
    run(&mut railcast(dir, &format!("fetch {to} --addr {addr} --token {TOKEN} --provider tcp")))
        .succeeded();
    assert_eq!(dir.snapshot(to), dir.snapshot("src"));
}

fn is_closed(socket: &OwnedFd) -> bool {
    let peeked = net::recv(socket, &mut [0], net::RecvFlags::DONTWAIT | net::RecvFlags::PEEK);
    !matches!(peeked, Err(rustix::io::Errno::AGAIN))
}

/// How many times the process's threads have gone to sleep, and for how long they have run.
fn activity(pid: &str) -> (u64, Duration) {
    let (mut sleeps, mut nanos) = (0, 0);
    for task in fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten() {
        let read = |name| fs::read_to_string(task.path().join(name)).unwrap_or_default();
        let number = |text: &str| text.split_whitespace().next().map_or(0, |n| n.parse().unwrap());
        sleeps += number(read("status").split("\nvoluntary_ctxt_switches:").nth(1).unwrap_or(""));
        nanos += number(&read("schedstat"));
    }
    (sleeps, Duration::from_nanos(nanos))
}

/// A spinning thread neither sleeps nor, on any but a crowded machine, runs this little.
fn assert_sleeps(pid: &str) {
    let (since, before) = (Instant::now(), activity(pid));
    thread::sleep(Duration::from_secs(2));
    let after = activity(pid);
    let ran = after.1.saturating_sub(before.1);
    assert!(after.0 >= before.0 + 5 && ran < since.elapsed() / 5, "{before:?}, then {after:?}");
}

#[test]
fn idle_connections_to_a_tcp_rail_are_closed_oldest_first_and_in_time() {
    allow_many_descriptors();
    let (dir, (_port, addr)) = (Tree::new(), reserve_port());
    let (_server, pid, rail) = serve(&dir, addr, 1000);
    let descriptors = || fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    let before = descriptors();
    let idle = Vec::from_iter((0..400).map(|_| say(&rail, b"")));
    fetch(&dir, addr, "second");
    assert!(descriptors() <= before + 70 && is_closed(&idle[0]), "{} are open", descriptors());
    wait_until("all are closed", || idle.iter().all(is_closed) && descriptors() <= before);

    let alone = say(&rail, b"");
    assert_sleeps(&pid);
    wait_until("a lone one is closed too", || is_closed(&alone));
}

#[test]
fn a_caller_that_stops_halfway_through_its_greeting_holds_up_nothing_and_is_closed() {
    let (dir, (_port, addr)) = (Tree::new(), reserve_port());
    let (_server, pid, rail) = serve(&dir, addr, 1000);
    let descriptors = || fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    let before = descriptors();
    // libfabric's header: version 3, a request to connect, and 64 bytes to follow.
    let mut request = [0; 32 + 64];
    request[..4].copy_from_slice(&[3, 0, 0, 64]);
    let lengths = [31, 32, 33].repeat(10);
    let halfway = Vec::from_iter(lengths.into_iter().map(|len| say(&rail, &request[..len])));
    fetch(&dir, addr, "second");
    wait_until("all are closed", || halfway.iter().all(is_closed) && descriptors() <= before);
}

#[test]
fn a_node_that_is_out_of_descriptors_sleeps_and_recovers() {
    use rustix::process::{Pid, Resource::Nofile, Rlimit, prlimit};
    let (dir, (_port, addr)) = (Tree::new(), reserve_port());
    let (_server, pid, rail) = serve(&dir, addr, 1000);
    let limit = |current| {
        let limits = Rlimit { current: Some(current), maximum: Some(1000) };
        prlimit(Pid::from_raw(pid.parse().unwrap()), Nofile, limits).unwrap();
    };
    let is_free = |fd: &u64| fs::read_link(format!("/proc/{pid}/fd/{fd}")).is_err();
    limit((0..).find(is_free).unwrap());
    let _idle = Vec::from_iter((0..20).map(|_| say(&rail, b"")));
    assert_sleeps(&pid);
    limit(1000);
    fetch(&dir, addr, "second");
}

#[test]
fn idle_connections_health_checks_and_garbage_stop_no_listener() {
    let (dir, (_port, addr)) = (Tree::new(), reserve_port());
    dir.file("src", 1_000_000);
    let settings = format!("--addr {addr} --token {TOKEN} --nics lo");
    let script =
        format!("ulimit -n 300; echo $$; exec $RAILCAST serve src {settings} --provider auto");
    let server = Process::start(program("sh", &dir).args(["-c", &script]));
    let (pid, mut all) = (server.lines(1).remove(0), Vec::new());
    wait_until("the hub, both rails and the status socket listen", || {
        all = listeners(&pid);
        all.len() == 4
    });

    allow_many_descriptors();
    let (mut random, mut open) = (fastrand::Rng::with_seed(1), Vec::new());
    for listener in &all {
        // Each is left more than the server has descriptors.
        open.extend((0..320).map(|_| say(listener, b"")));
        open.push(say(listener, b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"));
        open.push(say(listener, b"railcast"));
        for len in [1, 7, 64, 300, 5000] {
            let garbage = Vec::from_iter((0..len).map(|_| random.u8(..)));
            open.push(say(listener, &garbage));
            drop(say(listener, &garbage));
        }
    }
    for provider in ["auto", "tcp"] {
        let fetch = format!("fetch {provider} {settings} --provider {provider}");
        run(&mut railcast(&dir, &fetch)).succeeded();
        assert_eq!(dir.snapshot(provider), dir.snapshot("src"));
    }
    server.signal(rustix::process::Signal::TERM);
    server.wait().succeeded();
}

#[test]
fn a_peers_names_and_reasons_stay_text() {
    const NASTY: &str = "\x1b[2J\u{9b}\nforged";
    let dir = Tree::new();
    dir.file("src", 10);
    // A NIC and a library that rank 1 cannot find, then a file that rank 0 cannot.
    let scripts = [
        "[ $RAILCAST_RANK = 0 ] || export RAILCAST_NICS=\"$NASTY\"; $RAILCAST cast src out",
        "[ $RAILCAST_RANK = 0 ] || export RAILCAST_LIBFABRIC=\"$NASTY\"; $RAILCAST cast src out",
        "$RAILCAST cast \"$NASTY\" out",
    ];
    for script in scripts {
        let script = format!("{script} 2>$RAILCAST_RANK.err");
        run(launch(&dir, "-n 2", &script).env("NASTY", NASTY).env("RUST_LOG", "trace"))
            .exited(1, &[]);
        let hearer = if script.contains("export") { "0.err" } else { "1.err" };
        let heard = fs::read_to_string(dir.join(hearer)).unwrap();
        assert!(
            heard.contains("[2J\\u{9b}\\nforged") && !heard.contains(['\x1b', '\u{9b}']),
            "{heard}"
        );
    }
}
