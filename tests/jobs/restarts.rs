//! Processes that come late or come again get the errors that the others get, and wait for nobody.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use railcast::{Error, Group, Loss, Node, Rank, Tensor, TensorSet};

use crate::ranks::{self, Job, round};

const PATIENCE: Duration = Duration::from_secs(60);

async fn broadcast(node: &Node, group: &Group, root: Rank, value: u8) -> Result<u8, Error> {
    let ours = TensorSet::from([("w", Tensor::scalar(value))]);
    let ours = (node.rank() == root).then_some(ours);
    group.broadcast(root, ours).timeout(PATIENCE).await?["w"].to_vec().map(|values| values[0])
}

fn is_for_the_restart(error: &Error) -> bool {
    match error {
        Error::Incomplete { failures, .. } => failures.iter().all(|(_, it)| is_for_the_restart(it)),
        _ => matches!(error, Error::PeerLost { peer: 2, cause: Loss::Replaced, .. }),
    }
}

/// Rank 0 makes its group before rank 2 restarts, and the others afterwards.
async fn disagree_and_regroup(node: Node, root: Rank) -> Result<()> {
    let before = node.group(0..3)?;
    match node.rank() {
        2 if round() == 0 => {
            node.recv(0, "made").await?;
            ranks::restart();
        }
        2 => {}
        rank => {
            if rank == 0 {
                node.send(2, "made", &Tensor::scalar(0u8)).await?;
            }
            ensure!(node.next_arrival().await? == 2);
        }
    }
    let group = if node.rank() == 0 { before } else { node.group(0..3)? };
    match broadcast(&node, &group, root, 1).await {
        // It is in the root's group.
        Ok(1) if root == 1 && node.rank() == 2 => {}
        Err(error) if is_for_the_restart(&error) => {}
        other => bail!("{other:?}"),
    }
    let anew = node.group(0..3)?;
    for value in 2..5 {
        ensure!(broadcast(&node, &anew, root, value).await? == value);
    }
    Ok(())
}

#[test]
fn a_root_whose_group_is_from_before_a_restart_fails_with_the_others() {
    Job::of(3).elastic().victim(|_| Some(2)).run(async |node| disagree_and_regroup(node, 0).await);
}

#[test]
fn a_receiver_whose_group_is_from_before_a_restart_fails_with_its_root() {
    Job::of(3).elastic().victim(|_| Some(2)).run(async |node| disagree_and_regroup(node, 1).await);
}

#[test]
fn a_latecomer_cannot_fetch_from_a_dead_publisher_either() {
    Job::of(2).rounds(2).elastic().victim(|_| Some(1)).run(async |node| {
        if node.rank() == 1 {
            let _version = node.publish("w", 1, TensorSet::new())?;
            node.recv(0, "heard").await?;
            ranks::die_or_freeze();
        }
        node.fetch("w", None).await?;
        node.send(1, "heard", &Tensor::scalar(0u8)).await?;
        ensure!(node.recv(1, "never").await.is_err());
        let latecomer = railcast::Config::new().join_late().await?;
        for node in [&node, &latecomer] {
            let fetched = node.fetch("w", None).timeout(PATIENCE).await;
            ensure!(matches!(fetched, Err(Error::PeerLost { peer: 1, .. })), "{fetched:?}");
        }
        Ok(())
    });
}
