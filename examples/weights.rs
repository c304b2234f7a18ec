//! Two trainers publish rows of a matrix, and a replica fetches some of its columns in place.
//!
//! ```sh
//! cargo build --examples && cargo run -- launch -n 3 -- target/debug/examples/weights
//! ```

use railcast::{DType, Fetch, Publish, Shard, Tensor, TensorSet, bf16};

const TRAINERS: [u32; 2] = [0, 1];
const REPLICA: u32 = 2;

#[tokio::main]
async fn main() -> railcast::Result<()> {
    let node = railcast::join().await?;
    if node.rank() == REPLICA {
        // The right half of the columns.
        let out = TensorSet::from([("w", node.alloc(DType::BF16, &[1024, 384])?)]);
        let wanted = Fetch::latest().shard("w", Shard::at(&[0, 384]));
        let version = node.fetch_into("policy", wanted, out).await?;
        let w = version.tensors()["w"].as_slice::<bf16>()?;
        println!("version {} runs from {} to {}", version.number(), w[0], w[w.len() - 1]);
        for trainer in TRAINERS {
            node.send(trainer, "done", &Tensor::scalar(0u8)).await?;
        }
    } else {
        // Each trainer has half of the rows.
        let mut rows = node.alloc(DType::F32, &[512, 768])?;
        rows.as_mut_slice()?.fill(node.rank() as f32 + 1.0);
        let shard = Shard::at(&[node.rank() as usize * 512, 0]).within(&[1024, 768]);
        let how = Publish::new().ranks(TRAINERS).dtype(DType::BF16).shard("w", shard);
        node.publish_with("policy", 1, TensorSet::from([("w", rows)]), &how)?.detach();
        node.recv(REPLICA, "done").await?;
    }
    node.close().await
}
