//! With no token, a job on loopback is for one user. Only root can run the tests that need another.

#![cfg(target_os = "linux")]

use std::{
    fs,
    io::Read,
    net::{Shutdown, SocketAddr, TcpListener},
    os::unix::process::CommandExt,
    process::Command,
    thread,
};

use railcast::Config;
use rustix::process::{Signal, Uid, geteuid};
use tokio::{net::TcpSocket, runtime::Runtime};

use crate::{
    command::{self, Process, handshake, program, railcast, run, tree::Tree},
    ranks::reserve_port,
};

const OTHER: u32 = 54_321;
const CURE: [&str; 3] = ["another user", "RAILCAST_TOKEN", "RAILCAST_NO_AUTH=1"];
/// Where rank 0 listens, and how the others name that place.
const HOSTS: [(&str, &str); 6] = [
    ("127.0.0.1", "127.0.0.1"),
    ("127.0.0.2", "127.0.0.2"),
    ("localhost", "localhost"),
    ("[::1]", "[::1]"),
    ("127.0.0.1", "[::ffff:127.0.0.1]"),
    ("[::ffff:127.0.0.1]", "127.0.0.1"),
];

/// A directory that all users can write, with a source at `src`, and a port.
struct Site {
    dir: Tree,
    port: TcpSocket,
}

impl Site {
    fn new() -> Self {
        let (dir, port) = (Tree::new(), reserve_port().0);
        dir.file("src", 100_000);
        dir.chmod("src", 0o644);
        dir.chmod("", 0o777);
        Self { dir, port }
    }

    fn with_another_user() -> Option<Self> {
        let site = Self::new();
        if !geteuid().is_root() || program("true", &site.dir).uid(OTHER).status().is_err() {
            eprintln!("skipped: this user cannot become another");
            return None;
        }
        // The build may be in a directory that only its owner can enter.
        let copy = site.dir.join("railcast");
        if fs::hard_link(command::RAILCAST, &copy).is_err() {
            run(program("cp", &site.dir).args([command::RAILCAST, "railcast"])).succeeded();
        }
        Some(site)
    }

    fn addr(&self) -> SocketAddr {
        self.port.local_addr().unwrap()
    }

    fn ours(&self, host: &str, arguments: &str) -> Command {
        let mut command = railcast(&self.dir, arguments);
        self.configure(&mut command, host);
        command
    }

    fn theirs(&self, host: &str, arguments: &str) -> Command {
        let mut command = program("./railcast", &self.dir);
        self.configure(command.args(arguments.split_whitespace()).uid(OTHER), host);
        command
    }

    fn configure(&self, command: &mut Command, host: &str) {
        command.env("RAILCAST_ADDR", format!("{host}:{}", self.addr().port()));
        command.env("RAILCAST_PROVIDER", "auto");
        command.env_remove("RAILCAST_TOKEN").env_remove("RAILCAST_NO_AUTH");
    }

    #[track_caller]
    fn assert_has(&self, copy: &str) {
        assert_eq!(self.dir.snapshot(copy), self.dir.snapshot("src"));
    }
}

fn hosts() -> impl Iterator<Item = (&'static str, &'static str)> {
    let has_ipv6 = TcpListener::bind("[::1]:0").is_ok();
    HOSTS
        .into_iter()
        .filter(move |(hub, rank)| has_ipv6 || !(hub.contains(':') || rank.contains(':')))
}

fn founder(rank: u32, dest: &str) -> String {
    format!("cast src {dest} --rank {rank} --world-size 2")
}

#[test]
fn one_user_needs_no_setting() {
    for (hub, host) in hosts() {
        let site = Site::new();
        let root = Process::start(&mut site.ours(hub, &founder(0, "src")));
        run(&mut site.ours(host, &founder(1, "cast"))).succeeded();
        root.wait().succeeded();
        site.assert_has("cast");

        let _server = Process::start(&mut site.ours(hub, "serve src"));
        run(&mut site.ours(host, "fetch fetched")).succeeded();
        site.assert_has("fetched");
    }
}

#[test]
fn another_user_cannot_found_the_job_which_goes_on() {
    for (hub, host) in hosts() {
        let Some(site) = Site::with_another_user() else { return };
        let root = Process::start(&mut site.ours(hub, &founder(0, "src")));
        // With `--no-auth` the caller has no objection, so it is the hub that refuses.
        for flag in ["", "--no-auth"] {
            run(site.theirs(host, &founder(1, "taken")).args(flag.split_whitespace()))
                .exited(1, &CURE);
        }
        run(&mut site.ours(host, &founder(1, "out"))).succeeded();
        root.wait().exited(0, &["turned away", &format!("uid {OTHER}")]);
        assert!(!site.dir.join("taken").exists());
    }
}

#[test]
fn another_user_cannot_fetch() {
    for (hub, host) in hosts() {
        let Some(site) = Site::with_another_user() else { return };
        let server = Process::start(&mut site.ours(hub, "serve src"));
        server.wait_until_it_says("serving");
        for fetch in ["fetch taken", "fetch taken --no-auth"] {
            run(&mut site.theirs(host, fetch)).exited(1, &CURE);
        }
        server.signal(Signal::TERM);
        assert_eq!(server.wait().succeeded().stdout, "");
        assert!(!site.dir.join("taken").exists());
    }
}

#[test]
fn no_rank_joins_another_user_who_took_the_port_first() {
    for (hub, host) in hosts() {
        let Some(site) = Site::with_another_user() else { return };
        let _open = Process::start(&mut site.theirs(hub, "serve src --no-auth"));
        for arguments in ["fetch out", &founder(1, "out")] {
            run(&mut site.ours(host, arguments)).exited(1, &CURE).exited(1, &["uid 54321"]);
        }
        assert!(!site.dir.join("out").exists());
    }
}

#[test]
fn a_token_or_no_auth_admits_other_users() {
    for setting in ["--token shared", "--no-auth"] {
        for provider in ["shm", "tcp"] {
            let Some(site) = Site::with_another_user() else { return };
            let options = format!("{setting} --provider {provider}");
            let _server =
                Process::start(&mut site.ours("127.0.0.1", &format!("serve src {options}")));
            run(&mut site.theirs("127.0.0.1", &format!("fetch out {options}"))).succeeded();
            site.assert_has("out");
        }
    }
}

#[test]
fn a_listener_that_was_given_is_for_one_user_too() {
    let Some(site) = Site::with_another_user() else { return };
    let listener = TcpListener::bind(site.addr()).unwrap();
    let config = Config::new().rank(0).world_size(1).elastic(true).token("").no_auth(false);
    let runtime = Runtime::new().unwrap();
    let node = runtime.block_on(config.listener(listener).join()).unwrap();
    run(&mut site.theirs("127.0.0.1", "fetch taken --no-auth")).exited(1, &CURE);
    assert_eq!(node.ranks().unwrap(), [0]);
}

/// The secrets of the same-host and tcp rails are in the hub's answers, and nowhere else.
#[test]
fn another_user_is_told_nothing_but_the_refusal() {
    let Some(site) = Site::with_another_user() else { return };
    let _server = Process::start(&mut site.ours("127.0.0.1", "serve src --nics lo"));
    run(&mut site.ours("127.0.0.1", "fetch out")).succeeded();
    let addr = site.addr();
    let connect = thread::spawn(move || {
        rustix::thread::set_thread_uid(Uid::from_raw(OTHER)).unwrap();
        handshake::connect(addr)
    });
    let mut stream = connect.join().unwrap();
    let (_, nonce) = handshake::greet(&mut stream, handshake::version());
    assert!(handshake::prove_as_rank(&mut stream, nonce));
    handshake::say_hello(&mut stream, None, 1);
    stream.shutdown(Shutdown::Write).unwrap();
    assert!(handshake::refusal(&mut stream).contains("another user (uid 54321)"));
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
}

/// In a user namespace that maps nobody, every user has the same id.
#[test]
fn users_that_cannot_be_told_apart_are_refused() {
    let site = Site::new();
    if run(program("unshare", &site.dir).args(["-U", "true"])).code != Some(0) {
        return eprintln!("skipped: this user may not make user namespaces");
    }
    let mut server = program("unshare", &site.dir);
    site.configure(server.args(["-U", command::RAILCAST, "serve", "src"]), "127.0.0.1");
    run(&mut server).exited(1, &["cannot tell which user", "RAILCAST_TOKEN"]);
}
