//! How long a small tensor takes when it is sent just after a large one, to the same peer.

use std::time::Instant;

use anyhow::{Result, ensure};
use railcast::{DType, Node, Tensor};

use super::workload::Memory;

const LARGE: usize = 2 << 30;
pub const SMALL: usize = 1 << 20;
const ROUNDS: usize = 5;

/// On rank 0, the median of the small tensor's time over the large one's. Each ends with its send,
/// which is when the receiver has it.
pub async fn measure(node: &Node, memory: Memory) -> Result<Option<f64>> {
    let allocate = |len: usize| match memory {
        Memory::Pool => node.alloc(DType::U8, &[len]),
        Memory::Heap => Ok(Tensor::from(vec![0u8; len])),
    };
    let (mut large, mut small) = (allocate(LARGE)?, allocate(SMALL)?);
    if node.rank() > 0 {
        for _ in 0..ROUNDS {
            let (first, second) =
                (node.recv_into(0, "large", large), node.recv_into(0, "small", small));
            node.send(0, "ready", &Tensor::scalar(0u8)).await?;
            (large, small) = tokio::try_join!(first, second)?;
        }
        let is_filled = |tensor: &Tensor, byte| {
            Ok::<_, railcast::Error>(tensor.as_bytes()?.iter().all(|&it| it == byte))
        };
        ensure!(is_filled(&large, 1)? && is_filled(&small, 2)?, "rank 1 received wrong data");
        return Ok(None);
    }
    large.as_bytes_mut()?.fill(1);
    small.as_bytes_mut()?.fill(2);
    let mut shares = Vec::new();
    for _ in 0..ROUNDS {
        node.recv(1, "ready").await?;
        let start = Instant::now();
        let first = node.send(1, "large", &large);
        node.send(1, "small", &small).await?;
        let small_time = start.elapsed();
        first.await?;
        shares.push(small_time.div_duration_f64(start.elapsed()));
    }
    shares.sort_by(f64::total_cmp);
    Ok(Some(shares[ROUNDS / 2]))
}
