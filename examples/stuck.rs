//! Two ranks spell a key differently, and rank 1 finds out from its node's statistics.
//!
//! ```sh
//! cargo build --examples && cargo run -- launch -n 2 -- target/debug/examples/stuck
//! ```

use std::time::Duration;

use railcast::Tensor;

#[tokio::main]
async fn main() -> railcast::Result<()> {
    let node = railcast::join().await?;
    if node.rank() == 0 {
        node.send(1, "grad", &Tensor::scalar(1f32)).await?;
        node.next_departure().await?;
    } else if let Err(error) = node.recv(0, "grads").timeout(Duration::from_secs(1)).await {
        println!("{error}");
        println!("{:?}", node.stats()?.unread);
    }
    node.close().await
}
