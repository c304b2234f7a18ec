//! `railcast serve` and `railcast fetch`.

use std::{fs, os::unix::fs::FileExt, time::Duration};

use railcast::{Config, Provider};
use rustix::process::Signal;
use serde_json::Value;
use tokio::net::TcpSocket;

use crate::{
    command::{Process, railcast, run, tree::Tree, wait_until},
    ranks::reserve_port,
};

/// More than a fetcher takes in ahead of its disk.
const LARGE: u64 = 64 << 20;

/// A source at `src`, and a port to serve it at.
struct Site {
    dir: Tree,
    port: TcpSocket,
}

impl Site {
    fn new() -> Self {
        let (dir, port) = (Tree::new(), reserve_port().0);
        dir.file("src/weights", 5_000_000);
        dir.file("src/sub/config", 100);
        Self { dir, port }
    }

    fn start(&self, arguments: &str) -> Process {
        let addr = self.port.local_addr().unwrap();
        let arguments = format!("{arguments} --json --addr {addr} --token test");
        Process::start(&mut railcast(&self.dir, &arguments))
    }

    /// Returns the bytes sent and skipped.
    fn fetch(&self, dest: &str) -> [Value; 2] {
        self.finish(self.start(&format!("fetch {dest}")), dest)
    }

    fn finish(&self, fetcher: Process, dest: &str) -> [Value; 2] {
        let result: Value = fetcher.wait().succeeded().stdout.parse().unwrap();
        assert_eq!(self.dir.snapshot(dest), self.dir.snapshot("src"));
        ["bytes_sent", "bytes_skipped"].map(|field| result[field].clone())
    }

    /// Starts a fetcher to `held/out` and then the server, and returns them when the fetcher has
    /// frozen, at the very start of its writing.
    fn freeze_a_fetch(&self, options: &str) -> [Process; 2] {
        self.dir.sparse("src/large", LARGE);
        self.dir.dir("held");
        let fetcher = self.start(&format!("fetch held/out {options}"));
        let _watch = fetcher.signal_on_creation(&self.dir.join("held"), Signal::STOP);
        let server = self.start(&format!("serve src {options}"));
        fetcher.wait_until_frozen();
        [fetcher, server]
    }
}

/// How many of the server's first `count` lines are of failures.
fn failures(server: &Process, count: usize) -> usize {
    let results = server.lines(count).into_iter().map(|line| line.parse::<Value>().unwrap());
    results.filter(|result| result["error"].is_string()).count()
}

#[test]
fn a_crowd_may_come_before_the_server_which_stops_on_a_signal() {
    for signal in [Signal::INT, Signal::TERM] {
        let site = Site::new();
        let fetchers =
            ["a", "b", "c", "d"].map(|dest| (site.start(&format!("fetch {dest}")), dest));
        let server = site.start("serve src");
        for (fetcher, dest) in fetchers {
            assert_eq!(site.finish(fetcher, dest), [5_000_100, 0]);
        }
        assert_eq!(failures(&server, 4), 0);
        server.signal(signal);
        assert_eq!(server.wait().succeeded().stdout.lines().count(), 4);
    }
}

#[test]
fn a_later_fetch_gets_only_what_has_changed() {
    let site = Site::new();
    let _server = site.start("serve src");
    assert_eq!(site.fetch("out"), [5_000_100, 0]);
    assert_eq!(site.fetch("out"), [0, 5_000_100]);
    site.dir.file("src/sub/config", 100);
    site.dir.file("src/new", 7);
    assert_eq!(site.fetch("out"), [107, 5_000_000]);
}

#[test]
fn a_killed_fetcher_stops_neither_another_nor_the_server() {
    let site = Site::new();
    let survivor = site.start("fetch b");
    let [victim, server] = site.freeze_a_fetch("--peer-timeout 3");
    victim.signal(Signal::KILL);
    victim.wait();
    site.finish(survivor, "b");
    assert_eq!(failures(&server, 2), 1);
    assert!(!site.dir.join("held/out").exists());

    assert_eq!(site.dir.staging().len(), 1);
    site.fetch("held/out");
    assert!(site.dir.staging().is_empty());
}

#[test]
fn a_frozen_fetcher_holds_up_no_other() {
    let site = Site::new();
    let [frozen, server] = site.freeze_a_fetch("--peer-timeout 1000");
    site.finish(site.start("fetch b --peer-timeout 1000"), "b");
    assert!(!site.dir.join("held/out").exists());
    frozen.signal(Signal::CONT);
    site.finish(frozen, "held/out");
    assert_eq!(failures(&server, 2), 0);
}

#[test]
fn a_killed_server_fails_the_fetch_and_leaves_nothing() {
    let site = Site::new();
    let [fetcher, server] = site.freeze_a_fetch("--peer-timeout 3");
    server.signal(Signal::KILL);
    server.wait();
    fetcher.signal(Signal::CONT);
    fetcher.wait().exited(1, &["rank 0"]);
    assert!(!site.dir.join("held/out").exists() && site.dir.staging().is_empty());
}

#[test]
fn the_server_outlasts_a_bad_source_and_a_bad_dest() {
    let site = Site::new();
    let server = site.start("serve src");
    site.fetch("a");
    site.dir.link("src/lost", "gone");
    site.start("fetch b").wait().exited(1, &["symbolic link \"src/lost\""]);
    std::fs::remove_file(site.dir.join("src/lost")).unwrap();
    site.start("fetch a/weights").wait().exited(1, &["it is a file"]);
    site.fetch("b");
    assert_eq!(failures(&server, 4), 2);
}

#[test]
fn mistakes_show_at_once() {
    let site = Site::new();
    site.start("serve absent").wait().exited(1, &["cannot read \"absent\""]);
    for command in ["serve src", "fetch out"] {
        run(&mut railcast(&site.dir, command)).exited(2, &["RAILCAST_ADDR"]);
    }
}

#[test]
fn a_source_that_is_written_through_a_mapping_fails_only_the_fetches_under_way() {
    let site = Site::new();
    site.dir.sparse("src/large", LARGE);
    let file = fs::File::options().read(true).write(true).open(site.dir.join("src/large")).unwrap();
    // SAFETY: only this test writes the file, and nothing else truncates it while it is in use.
    let mut mapping = unsafe { memmap2::MmapMut::map_mut(&file) }.unwrap();
    mapping.iter_mut().step_by(256 << 10).for_each(|byte| *byte = 1);
    let server = site.start("serve src --peer-timeout 1000");
    let _watch = server.signal_on_read(&site.dir.join("src/large"), Signal::STOP);
    let fetcher = site.start("fetch held/out --peer-timeout 1000");
    server.wait_until_frozen();
    mapping.iter_mut().step_by(256 << 10).for_each(|byte| *byte = 2);
    server.signal(Signal::CONT);
    fetcher.wait().exited(1, &["\"src/large\": it changed during the cast"]);
    site.fetch("out");
}

#[test]
fn a_fetch_that_is_stopped_halfway_resumes_and_mends_its_staging() {
    const MIB: usize = 1 << 20;
    let site = Site::new();
    site.dir.file("src/a", 104 * MIB);
    site.dir.file("src/b", 24 * MIB);
    let _server = site.start("serve src");
    for (signal, dest) in [(Signal::KILL, "killed"), (Signal::TERM, "ended")] {
        site.dir.dir(dest);
        let fetcher = site.start(&format!("fetch {dest}/out"));
        let _watch = fetcher.signal_on_read(&site.dir.join("src/b"), signal);
        assert_ne!(fetcher.wait().code, Some(0));
        assert!(!site.dir.join(dest).join("out").exists());
    }
    let staged =
        |dest: &str| site.dir.staging().into_iter().find(|it| it.starts_with(site.dir.join(dest)));
    let spoilt = fs::File::options().write(true).open(staged("ended").unwrap().join("copy/a"));
    spoilt.unwrap().write_all_at(&[0; 100], 5 * MIB as u64).unwrap();

    // A transfer to another place leaves it alone.
    site.start("fetch killed/other --include config").wait().succeeded();
    for dest in ["killed/out", "ended/out"] {
        let [sent, skipped] = site.fetch(dest).map(|bytes| bytes.as_u64().unwrap() as usize);
        assert!(skipped >= 64 * MIB && sent + skipped == 128 * MIB + 5_000_100, "{sent} were sent");
    }
    assert!(site.dir.staging().is_empty());
}

#[test]
fn a_fetcher_that_lingers_serves_later_ones_what_it_had_already() {
    let site = Site::new();
    site.dir.sparse("src/large", LARGE);
    let server = site.start("serve src");
    site.fetch("first");
    let first = site.start("fetch first --linger 10m");
    first.lines(1);
    let read_by = |process: &Process| {
        let counts = fs::read_to_string(format!("/proc/{}/io", process.id())).unwrap();
        counts.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse::<u64>().ok()).unwrap()
    };
    let before = read_by(&first);
    site.fetch("second");
    assert!(read_by(&first) - before > LARGE / 4);
    first.signal(Signal::TERM);
    first.wait().succeeded();
    assert_eq!(failures(&server, 3), 0);
}

/// How many threads or descriptors a process has.
fn count(process: &Process, what: &str) -> usize {
    fs::read_dir(format!("/proc/{}/{what}", process.id())).unwrap().count()
}

#[test]
fn killed_fetchers_leave_no_thread_or_descriptor() {
    let site = Site::new();
    let [first, server] = site.freeze_a_fetch("--peer-timeout 3");
    first.signal(Signal::KILL);
    server.lines(1);
    let before = ["task", "fd"].map(|what| count(&server, what));
    for round in 0..3 {
        let dir = format!("held{round}");
        site.dir.dir(&dir);
        let fetcher = site.start(&format!("fetch {dir}/out"));
        let _watch = fetcher.signal_on_creation(&site.dir.join(dir), Signal::KILL);
        server.lines(round + 2);
    }
    assert_eq!(failures(&server, 4), 4);
    wait_until("the server is as it was", || {
        count(&server, "task") <= before[0] && count(&server, "fd") <= before[1]
    });
}

/// The connections that are open at the hub's port.
fn hub_connections(site: &Site) -> usize {
    let local = format!(":{:04X}", site.port.local_addr().unwrap().port());
    let is_open = |line: &&str| matches!(Vec::from_iter(line.split_whitespace())[..], [_, at, _, "01", ..] if at.ends_with(&local));
    fs::read_to_string("/proc/net/tcp").unwrap().lines().filter(is_open).count()
}

#[test]
fn the_hub_drops_a_frozen_latecomer_and_keeps_an_idle_one() {
    let (site, runtime) = (Site::new(), tokio::runtime::Runtime::new().unwrap());
    let [_frozen, _server] = site.freeze_a_fetch("--peer-timeout 3");
    let config = Config::new().addr(site.port.local_addr().unwrap().to_string()).token("test");
    let join = || runtime.block_on(config.clone().provider(Provider::Auto).join_late()).unwrap();
    let idle = join();
    wait_until("only rank 0 and the idle node are left", || hub_connections(&site) == 2);
    // Long enough for it to have been dropped too.
    std::thread::sleep(Duration::from_secs(5));
    let last = join();
    assert_eq!(last.ranks().unwrap(), [0, idle.rank(), last.rank()]);
    assert_eq!(runtime.block_on(idle.next_arrival()).unwrap(), last.rank());
}

#[test]
fn a_signal_that_comes_while_libfabric_loads_is_handled() {
    let site = Site::new();
    let server = site.start("serve src --provider tcp");
    let maps = format!("/proc/{}/maps", server.id());
    wait_until("libfabric is mapped", || fs::read_to_string(&maps).unwrap().contains("libfabric"));
    // Debian's libinfinipath takes over the signals at once, and then sleeps for 0.2 s.
    std::thread::sleep(Duration::from_millis(50));
    server.signal(Signal::TERM);
    server.wait().succeeded();
}
