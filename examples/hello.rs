//! The README's example: rank 0 broadcasts some weights, and rank 1 sends them back.
//!
//! ```sh
//! cargo build --examples && cargo run -- launch -n 4 -- target/debug/examples/hello
//! ```

use railcast::{Tensor, TensorSet};

#[tokio::main]
async fn main() -> railcast::Result<()> {
    let node = railcast::join().await?;
    let ours = TensorSet::from([("w", Tensor::from(vec![node.rank() as f32; 1 << 20]))]);
    let weights = node.broadcast(0, ours).await?; // every rank now has rank 0's
    if node.rank() == 1 {
        node.send(0, "echo", &weights["w"]).await?;
    }
    if node.rank() == 0 {
        println!("{:?}", node.recv(1, "echo").await?);
    }
    node.close().await
}
