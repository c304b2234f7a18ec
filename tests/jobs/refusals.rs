//! A peer whose host refuses connections is lost long before the peer timeout, and no other is.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use railcast::{Error, Loss, Node, Rank, Tensor, TensorSet};
use rustix::process::{Pid, Signal, kill_process};

use crate::ranks::{Job, break_connections, round, signal_self};

/// Ample for a loaded machine, and a small part of a patient job's peer timeout.
const SOON: Duration = Duration::from_secs(15);

/// verbs and efa do not say that a peer's process has gone.
fn hears_of_deaths() -> bool {
    !matches!(std::env::var("RAILCAST_PROVIDER").as_deref(), Ok("verbs" | "efa"))
}

async fn meet(node: &Node, peer: Rank) -> Result<()> {
    node.send(peer, "meet", &Tensor::scalar(0u8)).await?;
    node.recv(peer, "meet").await?;
    Ok(())
}

async fn expect_loss(node: &Node, rank: Rank) -> Result<()> {
    let since = Instant::now();
    let lost = node.recv(rank, "never").timeout(SOON).await;
    eprintln!("rank {rank} was lost after {:?}", since.elapsed());
    ensure!(
        matches!(lost, Err(Error::PeerLost { peer, cause: Loss::Disconnected(_), .. }) if peer == rank),
        "{lost:?}"
    );
    Ok(())
}

/// Heartbeats are half a minute apart here, so only the end of the connection can tell.
#[test]
fn a_peer_that_is_killed_or_exits_is_found_on_an_idle_link() {
    if !hears_of_deaths() {
        return;
    }
    Job::of(2).patient().rounds(2).victim(|_| Some(1)).run(async |node| {
        meet(&node, 1 - node.rank()).await?;
        // Long enough for the last acknowledgement to have come.
        thread::sleep(Duration::from_millis(400));
        match (node.rank(), round()) {
            (0, _) => return expect_loss(&node, 1).await,
            (_, 0) => signal_self(Signal::KILL),
            // SAFETY: this ends the process without running its exit handlers.
            _ => unsafe { libc::_exit(0) },
        }
        Ok(())
    });
}

#[test]
fn a_peer_that_died_before_first_contact_is_found() {
    if !hears_of_deaths() {
        return;
    }
    Job::of(3).patient().victim(|_| Some(2)).run(async |node| match node.rank() {
        0 => {
            meet(&node, 2).await?;
            expect_loss(&node, 2).await?;
            meet(&node, 1).await
        }
        1 => {
            meet(&node, 0).await?;
            expect_loss(&node, 2).await
        }
        _ => {
            meet(&node, 0).await?;
            signal_self(Signal::KILL);
            Ok(())
        }
    });
}

#[test]
fn a_relay_that_is_killed_holds_up_nobody() {
    if !hears_of_deaths() {
        return;
    }
    Job::of(4).patient().rounds(2).victim(|round| Some(1 + round)).run(async |node| {
        let weights = || Tensor::from(vec![7u8; 64 << 20]);
        node.broadcast(0, TensorSet::new()).await?;
        let ours = (node.rank() == 0).then(|| TensorSet::from([("w", weights())]));
        let broadcast = node.broadcast(0, ours);
        if node.rank() == 1 + round() {
            _ = broadcast.timeout(Duration::from_millis(15)).await;
            signal_self(Signal::KILL);
            return Ok(());
        }
        match broadcast.timeout(SOON).await {
            Ok(set) => ensure!(set["w"] == weights()),
            Err(failed) => ensure!(matches!(failed.error, Error::Incomplete { .. }), "{failed}"),
        }
        Ok(node.close().await?)
    });
}

#[test]
fn connections_that_are_reset_while_the_peer_lives_are_made_again() {
    Job::of(2).patient().run(async |node| {
        let peer = 1 - node.rank();
        for turn in 0..6u32 {
            let tensor = Tensor::from(vec![turn; 1 << 20]);
            let (sent, received) = (node.send(peer, "data", &tensor), node.recv(peer, "data"));
            // One end, the other, and then both at once, so that their calls cross.
            if turn % 3 != peer {
                break_connections();
            }
            ensure!(received.timeout(SOON).await? == tensor);
            sent.timeout(SOON).await?;
        }
        meet(&node, peer).await?;
        break_connections();
        thread::sleep(Duration::from_millis(1500));
        meet(&node, peer).await
    });
}

#[test]
fn a_peer_that_is_slow_to_accept_is_not_lost() {
    Job::of(3).patient().run(async |node| {
        if node.rank() == 2 {
            node.send(0, "pid", &Tensor::scalar(std::process::id())).await?;
            return meet(&node, 1).await;
        }
        if node.rank() == 1 {
            node.recv(0, "it is frozen").await?;
            return meet(&node, 2).await;
        }
        let pid = Pid::from_raw(node.recv(2, "pid").await?.to_vec::<u32>()?[0] as i32).unwrap();
        kill_process(pid, Signal::STOP)?;
        break_connections();
        node.send(1, "it is frozen", &Tensor::scalar(0u8)).await?;
        thread::sleep(Duration::from_secs(2));
        kill_process(pid, Signal::CONT)?;
        let left = node.recv(2, "never").await;
        ensure!(matches!(left, Err(Error::PeerLost { cause: Loss::Left, .. })), "{left:?}");
        Ok(())
    });
}
