//! Rank 0 broadcasts some weights, and every other rank answers with a number.
//!
//! ```sh
//! cargo build --examples && cargo run -- launch -n 3 -- target/debug/examples/hello
//! ```

use railcast::{Tensor, TensorSet};

#[tokio::main]
async fn main() -> railcast::Result<()> {
    let node = railcast::join().await?;
    let weights = TensorSet::from([("w", Tensor::from(vec![1f32; 1 << 20]))]);
    let weights = node.broadcast(0, (node.rank() == 0).then_some(weights)).await?;
    if node.rank() > 0 {
        let loss = weights["w"].as_slice::<f32>()?[0] / node.rank() as f32;
        node.send(0, "loss", &Tensor::scalar(loss)).await?;
    } else {
        for peer in 1..node.world_size() {
            let loss = node.recv(peer, "loss").await?.to_vec::<f32>()?[0];
            println!("rank {peer} has a loss of {loss:.2}");
        }
    }
    node.close().await
}
