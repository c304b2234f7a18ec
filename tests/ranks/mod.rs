//! Runs a test's body as the ranks of a real job: the test binary starts itself once per rank.
//!
//! Jobs use loopback, once with tcp and once with shm, or only `RAILCAST_PROVIDER` if that is set.
//! To spread them over hosts, put a command prefix for rank R in `RAILCAST_TEST_HOST_R`, and rank
//! 0's address in `RAILCAST_TEST_IP`.

#![allow(dead_code, reason = "each test program uses a part")]

use std::{
    env,
    net::{IpAddr, Shutdown, SocketAddr, TcpStream},
    os::fd::FromRawFd,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use railcast::{Node, Rank};
use rustix::process::{Signal, getpid, kill_process};

/// Ranks exit with this, which shows that their body ran and was not filtered out.
const PASSED: i32 = 42;
/// Only ever reached by a job that has hung.
const PATIENCE: Duration = Duration::from_secs(240);
const ROUND: &str = "RAILCAST_TEST_ROUND";

pub struct Job {
    size: u32,
    rounds: u32,
    is_elastic: bool,
    is_over_ipc: bool,
    peer_timeout: Duration,
    victim: fn(u32) -> Option<Rank>,
}

/// A rank's process, which does not outlive its test.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

impl Job {
    pub fn of(size: u32) -> Self {
        Self {
            size,
            rounds: 1,
            is_elastic: false,
            is_over_ipc: false,
            peer_timeout: peer_timeout(),
            victim: |_| None,
        }
    }

    /// Runs that many jobs. See [`round`].
    pub fn rounds(self, rounds: u32) -> Self {
        Self { rounds, ..self }
    }

    /// Names the rank of each round that is not expected to finish.
    pub fn victim(self, victim: fn(u32) -> Option<Rank>) -> Self {
        Self { victim, ..self }
    }

    /// Gives peers time to get over any number of faults.
    pub fn patient(self) -> Self {
        Self { peer_timeout: PATIENCE, ..self }
    }

    /// Lets ranks [`restart`].
    pub fn elastic(self) -> Self {
        Self { is_elastic: true, ..self }
    }

    /// Has the ranks use shm alone, with CUDA IPC.
    pub fn over_ipc(self) -> Self {
        Self { is_over_ipc: true, ..self }
    }

    pub fn run(self, body: impl AsyncFnOnce(Node) -> anyhow::Result<()>) {
        if env::var_os(ROUND).is_some() {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(async { body(railcast::join().await?).await }).unwrap();
            pass();
        }
        let providers = env::var("RAILCAST_PROVIDER").unwrap_or("tcp shm".into());
        let providers = if self.is_over_ipc { "shm" } else { &providers };
        let rounds = |provider| (0..self.rounds).map(move |round| (provider, round));
        let jobs = Vec::from_iter(providers.split_whitespace().flat_map(rounds));
        // A job with a victim spends most of its time waiting for the peer timeout.
        let at_once = if (self.victim)(0).is_some() { scaled(4).max(1) } else { 1 };
        let (job, test) = (&self, &thread::current());
        for jobs in jobs.chunks(at_once) {
            thread::scope(|scope| {
                for &(provider, round) in jobs {
                    scope.spawn(move || job.supervise(test.name().unwrap(), provider, round));
                }
            });
        }
    }

    fn supervise(&self, test: &str, provider: &str, round: u32) {
        let (_reservation, mut addr) = reserve_port();
        addr.set_ip(env::var("RAILCAST_TEST_IP").map_or(addr.ip(), |ip| ip.parse().unwrap()));
        let start = |rank: Rank| {
            let host = env::var(format!("RAILCAST_TEST_HOST_{rank}")).unwrap_or_default();
            let mut command = Command::new("env");
            command.args(host.split_whitespace()).arg(env::current_exe().unwrap());
            command.args([test, "--exact", "--include-ignored", "--nocapture"]);
            command.env("RAILCAST_RANK", rank.to_string()).env(ROUND, round.to_string());
            command.env("RAILCAST_ELASTIC", self.is_elastic.to_string());
            command.env("RAILCAST_WORLD_SIZE", self.size.to_string());
            command.env("RAILCAST_ADDR", addr.to_string()).env("RAILCAST_TOKEN", "test");
            command.env("RAILCAST_PROVIDER", provider);
            command.env("RAILCAST_PEER_TIMEOUT", self.peer_timeout.as_secs_f64().to_string());
            if self.is_over_ipc {
                command.env("RAILCAST_CUDA_IPC", "1");
            }
            Process(command.stdout(Stdio::null()).spawn().unwrap())
        };
        let (mut ranks, started) = (Vec::from_iter((0..self.size).map(start)), Instant::now());
        let mut running: Vec<_> =
            (0..self.size).filter(|&r| Some(r) != (self.victim)(round)).collect();
        while !running.is_empty() {
            let job = format!("over {provider}, in round {round}");
            assert!(started.elapsed() < PATIENCE, "ranks {running:?} hang {job}");
            running.retain(|&rank| {
                let Some(status) = ranks[rank as usize].0.try_wait().unwrap() else { return true };
                assert_eq!(status.code(), Some(PASSED), "rank {rank} failed {job}: {status}");
                false
            });
            thread::sleep(Duration::from_millis(5));
        }
    }
}

/// A port that nothing else is given while the socket lives, yet at which rank 0 can listen.
pub fn reserve_port() -> (tokio::net::TcpSocket, SocketAddr) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind((IpAddr::from([127, 0, 0, 1]), 0).into()).unwrap();
    let addr = socket.local_addr().unwrap();
    (socket, addr)
}

pub fn peer_timeout() -> Duration {
    Duration::from_secs_f64(env::var("RAILCAST_PEER_TIMEOUT").map_or(2.0, |s| s.parse().unwrap()))
}

/// How long an operation may wait for a peer that is lost.
pub fn longest_wait() -> Duration {
    peer_timeout() + Duration::from_secs(2)
}

/// How many rounds a test of random faults has. `RAILCAST_TEST_TRIALS=200` runs more.
pub fn trials(usual: u32) -> u32 {
    env::var("RAILCAST_TEST_TRIALS").map_or(usual, |trials| trials.parse().unwrap())
}

/// A size or count, divided by `RAILCAST_TEST_SHRINK` where tests run in an emulator.
pub fn scaled(size: usize) -> usize {
    size / shrink()
}

fn shrink() -> usize {
    env::var("RAILCAST_TEST_SHRINK").map_or(1, |divisor| divisor.parse().unwrap())
}

/// Which of its test's jobs this rank is in.
pub fn round() -> u32 {
    env::var(ROUND).unwrap().parse().unwrap()
}

/// Kills this rank, and starts it again in the next round. The successor must end by itself.
pub fn restart() -> ! {
    let mut successor = Command::new(env::current_exe().unwrap());
    successor.args(env::args_os().skip(1)).env(ROUND, (round() + 1).to_string());
    let _successor = Process(successor.spawn().unwrap());
    signal_self(Signal::KILL);
    unreachable!("the process has been killed")
}

/// Shuts down every tcp connection of this process.
pub fn break_connections() {
    // SAFETY: the call touches no memory, and a descriptor that it returns is ours alone.
    let copies = (0..256).filter_map(|fd| unsafe {
        let copy = libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 256);
        (copy >= 0).then(|| TcpStream::from_raw_fd(copy))
    });
    for socket in copies.filter(|socket| socket.peer_addr().is_ok()) {
        _ = socket.shutdown(Shutdown::Both);
    }
}

/// Ends this rank as a success, running no destructor.
pub fn pass() -> ! {
    std::process::exit(PASSED)
}

/// Kills this rank in even rounds, and freezes it in odd ones.
pub fn die_or_freeze() -> ! {
    signal_self(fate());
    loop {
        thread::park();
    }
}

/// The same at a random moment soon, whatever the rank is doing then. A frozen one can be woken.
pub fn die_or_freeze_soon() {
    let moment = fastrand::Rng::with_seed(round().into()).u64(20_000..80_000) * shrink() as u64;
    thread::spawn(move || {
        thread::sleep(Duration::from_micros(moment));
        signal_self(fate());
    });
}

pub fn fate() -> Signal {
    if round().is_multiple_of(2) { Signal::KILL } else { Signal::STOP }
}

pub fn signal_self(signal: Signal) {
    kill_process(getpid(), signal).unwrap();
}
