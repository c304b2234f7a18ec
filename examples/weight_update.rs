//! A trainer publishes versions of its weights. One inference rank follows them from the start,
//! and another node joins late and catches up.
//!
//! ```sh
//! cargo build --examples && cargo run -- launch -n 2 -- target/debug/examples/weight_update
//! ```

use railcast::{Config, Node, Result, Tensor, TensorSet, Version};

const LAST: u64 = 3;

#[tokio::main]
async fn main() -> Result<()> {
    let node = Config::new().elastic(true).join().await?;
    if node.rank() == 0 {
        train(&node).await?
    } else {
        serve(&node).await?
    }
    node.close().await
}

async fn train(node: &Node) -> Result<()> {
    let mut current = None;
    for step in 1..=LAST {
        let weights = TensorSet::from([("w", Tensor::from(vec![step as f32; 1 << 20]))]);
        if let Some(old) = current.replace(node.publish("policy", step, weights)?) {
            // This waits for anyone who is still reading, and gives the memory back for reuse.
            old.withdraw().await?;
        }
        for rank in 1..node.world_size() {
            node.recv(rank, "loaded").await?;
        }
    }
    for _ in 1..node.world_size() {
        let latecomer = node.next_arrival().await?;
        node.recv(latecomer, "loaded").await?;
    }
    Ok(())
}

async fn serve(node: &Node) -> Result<()> {
    // A rank serves a version to others for as long as it keeps it.
    let mut _current = None;
    for step in 1..=LAST {
        _current = Some(load(node, Some(step)).await?);
    }
    // In real life this is a new process on another host, with only the address and the token.
    let latecomer = Config::new().join_late().await?;
    load(&latecomer, None).await?;
    latecomer.close().await
}

async fn load(node: &Node, version: Option<u64>) -> Result<Version> {
    let weights = node.fetch("policy", version).await?;
    let first = weights.tensors()["w"].as_slice::<f32>()?[0];
    println!("rank {} has version {}, in which w[0] is {first}", node.rank(), weights.number());
    node.send(0, "loaded", &Tensor::scalar(weights.number())).await?;
    Ok(weights)
}
