//! `railcast cast`, disturbed halfway.

use std::{
    fs::{self, File},
    net::Ipv4Addr,
    os::unix::fs::chown,
    path::Path,
    thread,
    time::{Duration, SystemTime},
};

use memmap2::MmapMut;
use railcast::{Config, Node};
use rustix::process::{Signal, geteuid};
use tokio::{net::TcpSocket, runtime::Runtime};

use crate::command::{self, Process, railcast, run, tree::Tree, wait_until};

/// More than the root reads ahead of its slowest receiver.
const LEN: u64 = 40 << 20;

/// A cast by three processes that stands still, because the test is a fourth rank that does
/// not say what it lacks. So the root always ends by reporting rank 3.
struct HeldCast {
    ranks: [Process; 3],
    hold: Hold,
}

struct Hold {
    node: Node,
    runtime: Runtime,
}

impl HeldCast {
    fn start(dir: &Tree, dest: &str) -> Self {
        let port = TcpSocket::new_v4().unwrap();
        port.set_reuseaddr(true).unwrap();
        port.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let addr = port.local_addr().unwrap().to_string();
        let job = format!("cast src {dest} --world-size 4 --addr {addr} --token test");
        let (job, stale) = (job + " --peer-timeout 3", dir.staging());
        let ranks = [0, 1, 2]
            .map(|rank| Process::start(&mut railcast(dir, &format!("{job} --rank {rank}"))));

        let provider = command::provider();
        let settings = [
            ("rank", "3"),
            ("world_size", "4"),
            ("addr", &addr),
            ("token", "test"),
            ("peer_timeout", "3"),
            ("provider", &provider),
        ];
        let config = settings
            .iter()
            .try_fold(Config::new(), |config, (name, value)| config.set(name, value));
        let runtime = Runtime::new().unwrap();
        let node = runtime.block_on(config.unwrap().join()).unwrap();
        let made = || dir.staging().iter().filter(|path| !stale.contains(path)).count();
        wait_until("every rank has a staging directory", || made() == 3);
        Self { ranks, hold: Hold { node, runtime } }
    }
}

impl Hold {
    fn release(self) {
        _ = self.runtime.block_on(async { self.node.close().await });
    }
}

fn source() -> Tree {
    let dir = Tree::new();
    dir.file("src/first", 10);
    dir.sparse("src/large", LEN);
    dir
}

#[test]
fn an_interrupt_leaves_everything_as_it_was() {
    for (signal, dest) in [(Signal::INT, "out/{rank}"), (Signal::TERM, "new/parents/{rank}")] {
        let dir = source();
        dir.file("out/1/first", 3);
        let (before, dest_before) = (dir.snapshot(""), dir.snapshot("out/1"));
        let HeldCast { ranks: [root, first, second], hold: _hold } = HeldCast::start(&dir, dest);
        assert_eq!(dir.snapshot("out/1"), dest_before);
        first.signal(signal);
        first.wait().exited(1, &["interrupted"]);
        root.signal(signal);
        root.wait().exited(1, &["interrupted"]);
        second.wait().exited(1, &["rank 0"]);
        assert_eq!(dir.snapshot(""), before);
    }
}

#[test]
fn survivors_finish_and_the_next_cast_sweeps_up() {
    let dir = source();
    let HeldCast { ranks: [root, victim, survivor], hold } = HeldCast::start(&dir, "out/{rank}");
    victim.signal(Signal::KILL);
    victim.wait();
    hold.release();
    survivor.wait().succeeded();
    root.wait().exited(1, &["did not reach ranks 1, 3\n"]);
    assert_eq!(
        [dir.snapshot("out/0"), dir.snapshot("out/2")],
        [(); 2].map(|()| dir.snapshot("src"))
    );
    assert!(!dir.join("out/1").exists());

    assert_eq!(dir.staging().len(), 1);
    run(&mut railcast(&dir, "cast src/first out/1/")).succeeded();
    assert!(dir.staging().is_empty());
}

#[test]
fn a_killed_root_fails_the_others() {
    let dir = source();
    let HeldCast { ranks: [root, others @ ..], hold: _hold } = HeldCast::start(&dir, "out/{rank}");
    root.signal(Signal::KILL);
    for rank in others {
        rank.wait().exited(1, &["rank 0"]);
    }
    assert!(!dir.join("out").exists());
    assert_eq!(dir.staging().len(), 1);
}

#[test]
fn a_frozen_rank_is_given_up_on_and_cleans_up_when_it_wakes() {
    let dir = source();
    let HeldCast { ranks: [root, frozen, survivor], hold } = HeldCast::start(&dir, "out/{rank}");
    frozen.signal(Signal::STOP);
    frozen.wait_until_frozen();
    hold.release();
    survivor.wait().succeeded();
    root.wait().exited(1, &["did not reach ranks 1, 3\n"]);
    frozen.signal(Signal::CONT);
    frozen.wait().exited(1, &["rank 0"]);
    assert_eq!(dir.snapshot("out/2"), dir.snapshot("src"));
    assert!(!dir.join("out/1").exists() && dir.staging().is_empty());
}

#[test]
fn casts_that_are_killed_at_any_moment_pile_up_no_files() {
    let dir = source();
    for seed in 0..4 {
        let HeldCast { ranks, hold } = HeldCast::start(&dir, "out-{rank}");
        assert_eq!(dir.staging().len(), 3);
        hold.release();
        thread::sleep(Duration::from_millis(fastrand::Rng::with_seed(seed).u64(..60)));
        ranks.iter().for_each(|rank| rank.signal(Signal::KILL));
        drop(ranks);
        for copy in ["out-0", "out-1", "out-2"].into_iter().filter(|copy| dir.join(copy).exists()) {
            assert_eq!(dir.snapshot(copy), dir.snapshot("src"));
            fs::remove_dir_all(dir.join(copy)).unwrap();
        }
    }
    run(&mut railcast(&dir, "cast src/first first")).succeeded();
    assert_eq!(fs::read_dir(&*dir).unwrap().count(), ["src", "first"].len());
}

#[test]
fn a_source_that_changes_size_fails_every_rank() {
    for len in [LEN - 1, LEN + 1] {
        let dir = source();
        let HeldCast { ranks, hold } = HeldCast::start(&dir, "out/{rank}");
        File::options().write(true).open(dir.join("src/large")).unwrap().set_len(len).unwrap();
        hold.release();
        for rank in ranks {
            rank.wait().exited(1, &["\"src/large\": it changed during the cast"]);
        }
        assert!(!dir.join("out").exists() && dir.staging().is_empty());
    }
}

/// Maps a file, closes it, and dirties a page of each block without changing it. Later
/// writes to those cause no fault, so they do not move its modification time.
fn map_dirty(path: &Path) -> MmapMut {
    let file = File::options().read(true).write(true).open(path).unwrap();
    // SAFETY: only this test writes the file.
    let mut mapping = unsafe { MmapMut::map_mut(&file) }.unwrap();
    for _ in 0..2 {
        // A read comes first, as on tmpfs only a first access that is a write moves the time.
        flip(std::hint::black_box(&mut mapping));
    }
    mapping
}

fn flip(bytes: &mut [u8]) {
    for index in (0..bytes.len()).step_by(256 << 10) {
        bytes[index] = !std::hint::black_box(bytes[index]);
    }
}

/// The kinds of file that a cast has different ways to watch.
#[derive(Clone, Copy, Debug)]
enum Kind {
    Own,
    Foreign,
    ForeignAndOld,
}

impl Kind {
    /// Only root can give a file away.
    fn all() -> impl Iterator<Item = Self> {
        let all = [Self::Own, Self::Foreign, Self::ForeignAndOld];
        all.into_iter().take(if geteuid().is_root() { all.len() } else { 1 })
    }

    fn apply(self, path: &Path) {
        if let Self::Foreign | Self::ForeignAndOld = self {
            chown(path, Some(54_321), None).unwrap();
        }
        if let Self::ForeignAndOld = self {
            let long_ago = SystemTime::now() - Duration::from_secs(3600);
            File::open(path).unwrap().set_modified(long_ago).unwrap();
        }
    }
}

#[test]
fn a_source_that_is_written_through_a_mapping_fails_every_rank() {
    let cases = Kind::all().flat_map(|kind| [(kind, true), (kind, false)]);
    for (kind, is_mapped_first) in cases {
        for dir in Tree::everywhere() {
            eprintln!("{kind:?} in {:?}, mapped first: {is_mapped_first}", &*dir);
            dir.sparse("src/large", LEN);
            let path = dir.join("src/large");
            let mapping = is_mapped_first.then(|| map_dirty(&path));
            kind.apply(&path);
            let HeldCast { ranks, hold } = HeldCast::start(&dir, "out/{rank}");
            let _watch = ranks[0].signal_on_read(&path, Signal::STOP);
            let releasing = thread::spawn(|| hold.release());
            ranks[0].wait_until_frozen();
            // The writer is gone before the root reaches the end of the file.
            flip(&mut mapping.unwrap_or_else(|| map_dirty(&path)));
            ranks[0].signal(Signal::CONT);
            releasing.join().unwrap();
            for rank in ranks {
                rank.wait().exited(1, &["\"src/large\": it changed during the cast"]);
            }
            assert!(!dir.join("out").exists() && dir.staging().is_empty());
        }
    }
}

#[test]
fn a_skipped_file_that_is_written_through_a_mapping_fails_its_rank() {
    for dir in Tree::everywhere() {
        dir.file("src/held", 100_000);
        (0..3).for_each(|rank| {
            _ = run(&mut railcast(&dir, &format!("cast src out/{rank}"))).succeeded()
        });
        dir.sparse("src/large", LEN);
        let [mut written, _idle] =
            ["out/1/held", "out/2/held"].map(|path| map_dirty(&dir.join(path)));
        let HeldCast { ranks: [root, first, second], hold } = HeldCast::start(&dir, "out/{rank}");
        flip(&mut written);
        hold.release();
        first.wait().exited(1, &["out/1/held\": it changed during the cast"]);
        assert!(second.wait().succeeded().stdout.contains("skipped 100.00 kB"));
        root.wait().exited(1, &["did not reach ranks 1, 3\n"]);
    }
}

/// Casts `src` alone, and returns how many times over the process read `LEN` bytes.
fn readings(dir: &Tree) -> u64 {
    // A shell's count includes the children that it has waited for.
    let script = "$RAILCAST cast src out --provider auto >&2 && cat /proc/$$/io";
    let counts = run(command::program("sh", dir).args(["-c", script])).succeeded().stdout;
    assert_eq!(dir.snapshot("out"), dir.snapshot("src"));
    let read = counts.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap();
    read.parse::<u64>().unwrap() / LEN
}

#[test]
fn a_file_that_is_left_alone_is_cast_and_with_no_writer_is_read_once() {
    const OVERLAYFS: u32 = 0x794c_7630;
    for dir in Tree::everywhere() {
        dir.sparse("src", LEN);
        let path = dir.join("src");
        if rustix::fs::statfs(&path).unwrap().f_type as u32 != OVERLAYFS {
            // SAFETY: nothing writes the file while this lives.
            let _reader = unsafe { memmap2::Mmap::map(&File::open(&path).unwrap()) }.unwrap();
            assert_eq!(readings(&dir), 1);
            assert_eq!(readings(&dir), 2, "the source once, and the copy that is there");
        }
        let _idle = (map_dirty(&path), File::options().write(true).open(&path).unwrap());
        for kind in Kind::all() {
            kind.apply(&path);
            _ = fs::remove_file(dir.join("out"));
            assert!(readings(&dir) <= 2);
        }
    }
}
