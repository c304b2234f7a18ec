//! Prefill and decode workers start and are killed in any order, and requests keep moving.
//!
//! Workers are processes on loopback, or on the hosts whose command prefixes are in
//! `RAILCAST_TEST_HOST_0` and so on. They find each other in a directory, which is never cleaned up.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use railcast::{Access, Error, Node, Pages, Rank, RegionHandle, Tensor};

use crate::ranks;

const FILE: &str = "RAILCAST_TEST_WORKER";
const CACHE: usize = 1 << 20;
/// Only ever reached by a test that fails.
const PATIENCE: Duration = Duration::from_secs(60);

/// Answers a request with the handle of a cache that is full of its number.
async fn serve(node: &Node, peer: Rank) -> railcast::Result<()> {
    loop {
        let number = node.recv(peer, "request").await?.to_vec::<u8>()?[0];
        let region = node.expose(vec![number; CACHE].into(), Access::Read)?;
        node.send(peer, "cache", &region.handle().to_bytes().into()).await?;
        node.recv(peer, "done").await?;
    }
}

async fn prefill(node: Node, file: &Path) -> Result<()> {
    write(file, &node.address())?;
    loop {
        let (node, peer) = (node.clone(), node.next_arrival().await?);
        tokio::spawn(async move {
            let error = serve(&node, peer).await;
            if !matches!(error, Err(Error::PeerLost { .. })) {
                eprintln!("a prefill worker has failed: {error:?}");
                std::process::abort();
            }
        });
    }
}

async fn request(node: &Node, address: &[u8], number: u8) -> railcast::Result<Tensor> {
    let peer = node.connect(address)?;
    node.send(peer, "request", &Tensor::scalar(number)).await?;
    let handle = RegionHandle::from_bytes(node.recv(peer, "cache").await?.as_bytes()?)?;
    let mut pages = Pages::new();
    pages.add(0, 0, CACHE).notify("done", &Tensor::scalar(number));
    let cache = node.read_pages(&handle, &pages, vec![0u8; CACHE].into()).await?;
    if number.is_multiple_of(4) {
        node.disconnect(peer).await?;
    }
    Ok(cache)
}

/// Keeps requests going to every prefill worker, dead ones too, and counts those that succeed.
async fn decode(node: Node, file: &Path) -> Result<()> {
    let mut known = Vec::new();
    loop {
        for entry in fs::read_dir(file.parent().unwrap())? {
            let path = entry?.path();
            if path.extension().is_some_and(|it| it == "prefill") && !known.contains(&path) {
                let (node, address, tally) = (node.clone(), fs::read(&path)?, tally(file, &path));
                tokio::spawn(async move {
                    let error = keep_requesting(&node, &address, &tally).await;
                    eprintln!("a decode worker has failed: {error:?}");
                    std::process::abort();
                });
                known.push(path);
            }
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

async fn keep_requesting(node: &Node, address: &[u8], tally: &Path) -> Result<()> {
    let (mut done, mut lost) = (0u64, 0u64);
    for number in (0..=u8::MAX).cycle() {
        match request(node, address, number).await {
            Ok(cache) => {
                ensure!(cache == vec![number; CACHE].into(), "wrong bytes have come");
                done += 1;
            }
            Err(Error::PeerLost { .. }) => lost += 1,
            Err(error) => return Err(error.into()),
        }
        write(tally, format!("{done} {lost}").as_bytes())?;
        tokio::time::sleep(Duration::from_millis(if lost > 0 { 300 } else { 20 })).await;
    }
    Ok(())
}

fn tally(decode: &Path, prefill: &Path) -> PathBuf {
    decode.with_extension(format!("{}.tally", prefill.file_stem().unwrap().display()))
}

/// Readers see all of it or nothing.
fn write(file: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let partial = file.with_added_extension("partial");
    fs::write(&partial, bytes).and_then(|()| fs::rename(partial, file))
}

#[tokio::test]
#[ignore = "the other processes of the test below"]
async fn worker() -> Result<()> {
    let Some(file) = env::var_os(FILE).map(PathBuf::from) else { return Ok(()) };
    let node = railcast::start().await?;
    if is_prefill(&file) { prefill(node, &file).await } else { decode(node, &file).await }
}

fn is_prefill(file: &Path) -> bool {
    file.extension().is_some_and(|it| it == "prefill")
}

/// It is killed when this is dropped.
struct Worker {
    file: PathBuf,
    process: Child,
}

impl Drop for Worker {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// How many of a pair's requests have succeeded, and how many have found their peer lost.
fn counts(decode: &Worker, prefill: &Worker) -> (u64, u64) {
    let text = fs::read_to_string(tally(&decode.file, &prefill.file)).unwrap_or("0 0".into());
    let (done, lost) = text.split_once(' ').unwrap();
    (done.parse().unwrap(), lost.parse().unwrap())
}

/// Waits for more requests between every pair that is alive. None may have failed.
fn await_progress(workers: &mut [Worker]) {
    let (prefills, decodes): (Vec<_>, Vec<_>) = workers.iter().partition(|it| is_prefill(&it.file));
    let pairs = decodes.iter().flat_map(|decode| prefills.iter().map(move |it| (decode, it)));
    let goals = Vec::from_iter(pairs.map(|(a, b)| (a, b, counts(a, b).0 + 5)));
    let start = Instant::now();
    for (decode, prefill, goal) in goals {
        while counts(decode, prefill).0 < goal {
            assert!(
                start.elapsed() < PATIENCE,
                "{:?} gets nothing from {:?}",
                decode.file,
                prefill.file
            );
            thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(counts(decode, prefill).1, 0, "a worker that is alive was lost");
    }
    assert!(workers.iter_mut().all(|worker| worker.process.try_wait().unwrap().is_none()));
}

#[test]
fn requests_keep_moving_while_workers_start_and_are_killed() {
    let hosts =
        Vec::from_iter((0..).map_while(|n| env::var(format!("RAILCAST_TEST_HOST_{n}")).ok()));
    let (directory, mut die) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let mut workers = Vec::new();
    for number in 0..ranks::trials(16) {
        if workers.len() > die.usize(2..6) {
            workers.swap_remove(die.usize(..workers.len()));
        }
        let role = if number % 2 == 0 { "decode" } else { "prefill" };
        let file = directory.path().join(format!("{number}.{role}"));
        let mut command = Command::new("env");
        match die.choice(&hosts) {
            Some(host) => command.args(host.split_whitespace()).env("RAILCAST_TOKEN", "test"),
            // These have both rails, and those only tcp.
            None if die.bool() => command.env("RAILCAST_NICS", "lo"),
            None => command.env("RAILCAST_PROVIDER", "tcp"),
        };
        command.arg(env::current_exe().unwrap()).args([
            "fleet::worker",
            "--exact",
            "--ignored",
            "--nocapture",
        ]);
        let process = command.env(FILE, &file).stdout(Stdio::null()).spawn().unwrap();
        workers.push(Worker { file, process });
        await_progress(&mut workers);
    }
}
