//! Checks that every NIC of every rank reaches another host. The ring leaves a host through only
//! one of its ranks.

use std::time::{Duration, Instant};

use futures_util::future::{join, join_all};
use indexmap::IndexMap;
use railcast::{Health, Node, Provider, Rank, Result, Tensor};
use serde::{Deserialize, Serialize};

const KEY: &str = "doctor/crossing";
/// A link tries every useful pair of rails well within this time.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The way to one rank of the next host.
#[derive(Serialize, Deserialize)]
pub struct Crossing {
    pub to: Rank,
    /// Our NICs on which that rank was heard, and the others.
    pub reached: Vec<String>,
    pub unreached: Vec<String>,
    pub error: Option<String>,
}

/// Every rank calls this. There is nothing to check in a job on one host.
pub async fn check(node: &Node) -> Option<Crossing> {
    let mut hosts = node.hosts().ok()?;
    // Those that have joined late run no doctor.
    for ranks in &mut hosts {
        ranks.retain(|&rank| rank < node.world_size());
    }
    hosts.retain(|ranks| !ranks.is_empty());
    let partners = partners(&hosts);
    let to = *partners.get(&node.rank())?;
    let callers = partners.iter().filter(|&(_, &partner)| partner == node.rank());
    let answers = join_all(callers.map(|(&caller, _)| answer(node, caller)));
    // A caller reports its own failure.
    let (called, _) = join(call(node, to), answers).await;
    Some(called)
}

/// Pairs each rank with the one in its place on the next host, where NICs are likeliest to match.
fn partners(hosts: &[Vec<Rank>]) -> IndexMap<Rank, Rank> {
    let mut partners = IndexMap::new();
    if hosts.len() > 1 {
        for (index, ranks) in hosts.iter().enumerate() {
            let next = &hosts[(index + 1) % hosts.len()];
            partners.extend(ranks.iter().copied().zip(next.iter().copied().cycle()));
        }
    }
    partners
}

async fn call(node: &Node, to: Rank) -> Crossing {
    let mut crossing = Crossing { to, reached: Vec::new(), unreached: Vec::new(), error: None };
    if let Err(error) = try_rails(node, &mut crossing).await {
        crossing.error = Some(error.to_string());
    }
    crossing
}

/// The first message opens the link, which probes the rails by itself. The second lets the peer go.
async fn try_rails(node: &Node, crossing: &mut Crossing) -> Result<()> {
    let (to, token) = (crossing.to, Tensor::scalar(0u64));
    sort_nics(node, crossing)?;
    node.send(to, KEY, &token).await?;
    node.recv(to, format!("{KEY}/answer")).await?;
    let start = Instant::now();
    sort_nics(node, crossing)?;
    while !crossing.unreached.is_empty() && start.elapsed() < PATIENCE {
        tokio::time::sleep(POLL_INTERVAL).await;
        sort_nics(node, crossing)?;
    }
    node.send(to, KEY, &token).await
}

async fn answer(node: &Node, caller: Rank) -> Result<()> {
    let token = node.recv(caller, KEY).await?;
    node.send(caller, format!("{KEY}/answer"), &token).await?;
    node.recv(caller, KEY).await?;
    Ok(())
}

/// Sorts our NICs by whether they have a working path to the crossing's rank.
fn sort_nics(node: &Node, crossing: &mut Crossing) -> Result<()> {
    // Two addresses of one machine are two hosts, yet need no NIC between them.
    if node.report().neighbours.contains(&crossing.to) {
        return Ok(());
    }
    let peer = node.stats()?.peers.into_iter().find(|peer| peer.rank == crossing.to);
    let paths = peer.map(|peer| peer.paths).unwrap_or_default();
    crossing.reached.clear();
    crossing.unreached.clear();
    for (index, rail) in node.report().rails.iter().enumerate() {
        if rail.provider == Provider::Shm {
            continue;
        }
        let nic = rail.nic.clone().unwrap_or_default();
        if paths.iter().any(|path| path.rail == index && path.health == Health::Up) {
            crossing.reached.push(nic);
        } else {
            crossing.unreached.push(nic);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rank's partner, in order of rank.
    fn paired(hosts: &[Vec<Rank>]) -> Vec<Rank> {
        let mut partners = partners(hosts);
        partners.sort_keys();
        partners.into_values().collect()
    }

    #[test]
    fn every_rank_calls_its_like_on_the_next_host() {
        assert_eq!(paired(&[vec![0, 1], vec![2, 3], vec![4, 5]]), [2, 3, 4, 5, 0, 1]);
        assert_eq!(paired(&[vec![0, 2], vec![1, 3]]), [1, 0, 3, 2]);
        assert_eq!(paired(&[vec![0, 1, 2], vec![3]]), [3, 3, 3, 0]);
        assert!(paired(&[vec![0, 1]]).is_empty());
    }
}
