//! A node keeps nothing for peers that have disconnected, or were killed or frozen at their work.

#![cfg(target_os = "linux")]

use std::{
    env, fs,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use railcast::{Config, Error, Loss, Node, Rank, Tensor, TensorSet};
use rustix::process::{Pid, Signal, kill_process};

use crate::ranks::{self, Job, signal_self};

/// It has the hub as well, with a connection to every member.
const PUBLISHER: Rank = 0;
const FATE: &str = "RAILCAST_TEST_FATE";
/// Only ever reached by a test that fails.
const PATIENCE: Duration = Duration::from_secs(60);

/// A late joiner, which does not outlive its test.
struct Fetcher(Child);

impl Drop for Fetcher {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[tokio::test]
#[ignore = "the other processes of the test below"]
async fn fetcher() {
    let Ok(fate) = env::var(FATE) else { return };
    // So that no timer of its own tells it of the loss.
    let node = Config::new().peer_timeout(10 * PATIENCE).join_late().await.unwrap();
    node.send(PUBLISHER, "hello", &Tensor::scalar(0u8)).await.unwrap();
    node.recv(PUBLISHER, "hello").await.unwrap();
    let _fetch = node.fetch("weights", None);
    tokio::time::sleep(Duration::from_millis(5)).await;
    signal_self(if fate == "killed" { Signal::KILL } else { Signal::STOP });
    let lost = node.recv(PUBLISHER, "never").await;
    let is_told = matches!(lost, Err(Error::PeerLost { cause: Loss::GaveUp, .. }));
    // Within a host, it may find first that the memory which it was reading has been withdrawn.
    let is_cut_off = matches!(lost, Err(Error::PeerLost { cause: Loss::Disconnected(_), .. }));
    assert!(is_told || (is_cut_off && node.report().neighbours.contains(&PUBLISHER)), "{lost:?}");
}

/// Starts fetchers, of which every other one will freeze, and returns once all are lost.
async fn lose_fetchers(node: &Node, count: usize) -> Result<Vec<Fetcher>> {
    let (mut fetchers, mut ranks) = (Vec::new(), Vec::new());
    for fate in ["frozen", "killed"].into_iter().cycle().take(count) {
        let mut command = Command::new(env::current_exe()?);
        command.args(["churn::fetcher", "--exact", "--ignored", "--nocapture"]).env(FATE, fate);
        fetchers.push(Fetcher(command.stdout(Stdio::null()).spawn()?));
        let rank = node.next_arrival().await?;
        node.recv(rank, "hello").await?;
        node.send(rank, "hello", &Tensor::scalar(0u8)).await?;
        ranks.push(rank);
    }
    for rank in ranks {
        let lost = node.recv(rank, "never").await;
        ensure!(matches!(lost, Err(Error::PeerLost { .. })), "{lost:?}");
    }
    Ok(fetchers)
}

#[derive(Debug)]
struct Usage {
    descriptors: usize,
    threads: usize,
    shared_mappings: usize,
    resident_kib: usize,
}

impl Usage {
    fn now() -> Self {
        let count = |dir| fs::read_dir(dir).unwrap().count();
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let resident = status.split("VmRSS:").nth(1).unwrap().split_whitespace().next().unwrap();
        Self {
            descriptors: count("/proc/self/fd"),
            threads: count("/proc/self/task"),
            shared_mappings: fs::read_to_string("/proc/self/maps")
                .unwrap()
                .matches("memfd:")
                .count(),
            resident_kib: resident.parse().unwrap(),
        }
    }

    /// The allowance is for message buffers and code that are touched for the first time.
    fn is_back_to(&self, before: &Self) -> bool {
        self.descriptors <= before.descriptors
            && self.threads <= before.threads
            && self.shared_mappings <= before.shared_mappings
            && self.resident_kib <= before.resident_kib + (8 << 10)
    }

    async fn returns(&self) -> Result<()> {
        let since = Instant::now();
        while !Self::now().is_back_to(self) {
            ensure!(since.elapsed() < PATIENCE / 3, "it was {self:?}, and stays {:?}", Self::now());
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        eprintln!("it was {self:?}, and after {:?} is {:?}", since.elapsed(), Self::now());
        Ok(())
    }
}

#[test]
fn fifty_fetchers_that_are_killed_or_frozen_leave_nothing_behind() {
    // An emulator is too slow for this many processes, and verbs keeps the addresses of some.
    if matches!(env::var("RAILCAST_PROVIDER").as_deref(), Ok("verbs" | "efa")) {
        return;
    }
    Job::of(2).elastic().run(async |node| {
        if node.rank() != PUBLISHER {
            node.send(PUBLISHER, "hello", &Tensor::scalar(0u8)).await?;
            let left = node.recv(PUBLISHER, "never").await;
            ensure!(matches!(left, Err(Error::PeerLost { cause: Loss::Left, .. })), "{left:?}");
            return Ok(());
        }
        // The first tensor to be received gives the pool its first arena.
        node.recv(1, "hello").await?;
        let weights = TensorSet::from([("w", Tensor::from(vec![1u8; 100 << 20]))]);
        let _version = node.publish("weights", 1, weights)?;
        let before = Usage::now();
        let mut fetchers = lose_fetchers(&node, 50).await?;
        before.returns().await?;

        for Fetcher(frozen) in fetchers.iter_mut().step_by(2).take(3) {
            kill_process(Pid::from_child(frozen), Signal::CONT)?;
            let woken = Instant::now();
            while frozen.try_wait()?.is_none() {
                ensure!(woken.elapsed() < PATIENCE / 4, "a fetcher that woke was not told");
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            eprintln!("a fetcher was told {:?} after it woke", woken.elapsed());
            ensure!(frozen.wait()?.success());
        }
        before.returns().await
    });
}

#[test]
fn connections_leave_nothing_behind() {
    if matches!(env::var("RAILCAST_PROVIDER").as_deref(), Ok("verbs" | "efa")) {
        return;
    }
    Job::of(1).run(async |server| {
        let start = || Config::new().addr("127.0.0.1:0").start();
        let visit = async |count: u32| -> Result<()> {
            let mut client = start().await?;
            for round in 0..count {
                if round % 100 == 0 {
                    client = start().await?;
                }
                let peer = client.connect(&server.address())?;
                let back = server.next_arrival().await?;
                client.send(peer, "request", &Tensor::scalar(round)).await?;
                server.recv(back, "request").await?;
                client.disconnect(peer).await?;
                ensure!(server.next_departure().await? == back);
            }
            let since = Instant::now();
            while !server.stats()?.peers.is_empty() {
                ensure!(since.elapsed() < PATIENCE, "the server has not forgotten its peers");
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            Ok(())
        };
        visit(200).await?;
        let before = Usage::now();
        visit(ranks::trials(2000)).await?;
        before.returns().await
    });
}
