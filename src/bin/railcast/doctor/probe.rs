//! Measures the path from each rank to the next. That ring has as many paths as the job has ranks,
//! and enters and leaves every host.

use std::time::{Duration, Instant};

use railcast::{DType, Node, Rank, Result, Tensor};
use serde::{Deserialize, Serialize};

const PROBE: &str = "doctor/probe";
const REPLY: &str = "doctor/reply";
/// Runs of this many ranks take turns, so that few measurements compete for a host or a link, yet
/// a large job takes no longer than a small one.
const TAKING_TURNS: u32 = 16;

/// How long to repeat a round for.
const SAMPLING: Duration = Duration::from_millis(100);
/// The tensor grows until a round takes half of that, so that a slow path is not kept for minutes.
/// Only the last counts: a small one can ride on a link's burst allowance.
const BULK_SIZES: [usize; 5] = [128 << 10, 512 << 10, 2 << 20, 8 << 20, 32 << 20];

#[derive(Serialize, Deserialize)]
pub struct Speed {
    /// Half the round trip of 8 bytes.
    pub latency_us: f64,
    pub bytes_per_second: u64,
}

pub fn next(node: &Node) -> Rank {
    (node.rank() + 1) % node.world_size()
}

/// Every rank calls this.
pub async fn ring(node: &Node) -> Result<Speed> {
    let previous = (node.rank() + node.world_size() - 1) % node.world_size();
    // A broken path is reported by the rank that measures it.
    if node.rank().is_multiple_of(TAKING_TURNS) {
        let speed = measure(node, next(node)).await;
        _ = answer(node, previous).await;
        speed
    } else {
        _ = answer(node, previous).await;
        measure(node, next(node)).await
    }
}

async fn measure(node: &Node, peer: Rank) -> Result<Speed> {
    let speed = async {
        let round_trip = median_round(node, peer, &Tensor::scalar(0u64)).await?;
        let mut bytes_per_second = 0;
        for size in BULK_SIZES {
            let round = median_round(node, peer, &node.alloc(DType::U8, &[size])?).await?;
            bytes_per_second = (size as f64 / round.as_secs_f64()) as u64;
            if round > SAMPLING / 2 {
                break;
            }
        }
        Ok(Speed { latency_us: round_trip.as_nanos() as f64 / 2e3, bytes_per_second })
    };
    let speed = speed.await;
    let ended = node.send(peer, PROBE, &Tensor::from(Vec::<u8>::new())).await;
    speed.and_then(|speed| ended.map(|()| speed))
}

async fn median_round(node: &Node, peer: Rank, tensor: &Tensor) -> Result<Duration> {
    let round = async || -> Result<Duration> {
        let start = Instant::now();
        node.send(peer, PROBE, tensor).await?;
        node.recv(peer, REPLY).await?;
        Ok(start.elapsed())
    };
    // The first waits for the peer, connects and registers memory.
    round().await?;
    let (start, mut rounds) = (Instant::now(), vec![round().await?]);
    while start.elapsed() < SAMPLING {
        rounds.push(round().await?);
    }
    rounds.sort_unstable();
    Ok(rounds[rounds.len() / 2])
}

/// Replies to each tensor, until an empty one.
async fn answer(node: &Node, peer: Rank) -> Result<()> {
    let reply = Tensor::scalar(0u64);
    while node.recv(peer, PROBE).await?.byte_len() > 0 {
        node.send(peer, REPLY, &reply).await?;
    }
    Ok(())
}
