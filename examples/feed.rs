//! Rank 0 prepares batches, and rank 1 reads them.
//!
//! ```sh
//! cargo build --examples && cargo run -- launch -n 2 -- target/debug/examples/feed
//! ```

use railcast::{Tensor, TensorSet, feed::Options};

const WORKER: u32 = 0;
const TRAINER: u32 = 1;

#[tokio::main]
async fn main() -> railcast::Result<()> {
    let node = railcast::join().await?;
    let feed = node.feed("numbers", [WORKER])?;
    if node.rank() == WORKER {
        let _worker = feed.serve([1f32, 2.0, 3.0], |split| {
            Ok((0..10).map(move |_| Ok(TensorSet::from([("x", Tensor::from(vec![split; 32]))]))))
        })?;
        node.recv(TRAINER, "done").await?;
    } else {
        let (mut reader, mut total) = (feed.read(Options::new()).await?, 0.0);
        while let Some(batch) = reader.next().await? {
            total += batch.tensors["x"].as_slice::<f32>()?.iter().sum::<f32>();
        }
        println!("the batches add up to {total}");
        node.send(WORKER, "done", &Tensor::scalar(0u8)).await?;
    }
    node.close().await
}
