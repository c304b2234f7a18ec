//! Rank 0 broadcasts some weights, and every other rank sends back a number.
//!
//! ```sh
//! cargo build --examples && cargo run -- launch -n 4 -- target/debug/examples/hello
//! ```

use railcast::{Tensor, TensorSet};

#[tokio::main]
async fn main() -> railcast::Result<()> {
    let node = railcast::join().await?;
    let ours = TensorSet::from([("w", Tensor::from(vec![node.rank() as f32 + 0.5; 1 << 20]))]);
    let weights = node.broadcast(0, ours).await?;
    let sum: f32 = weights["w"].as_slice::<f32>()?.iter().sum();
    if node.rank() > 0 {
        node.send(0, "sum", &Tensor::scalar(sum)).await?;
    } else {
        for peer in 1..node.world_size() {
            println!("rank {peer} got {:?}", node.recv(peer, "sum").await?.to_vec::<f32>()?);
        }
    }
    node.close().await
}
