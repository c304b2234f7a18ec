//! Rank 0 loads a safetensors file and broadcasts its named tensors. Every rank prints a digest of
//! the names, types, shapes and bytes that it ends with, so the lines should agree.
//!
//! ```sh
//! cargo build --release --examples
//! cargo run --release -- launch -n 4 -- target/release/examples/broadcast_model model.safetensors
//! ```

use std::{error::Error, time::Instant};

use railcast::TensorSet;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: broadcast_model MODEL.safetensors")?;
    let node = railcast::join().await?;
    let model = match node.rank() {
        0 => Some(TensorSet::from_safetensors(std::fs::read(path)?)?),
        _ => None,
    };

    let start = Instant::now();
    let model = node.broadcast(0, model).await?;
    let elapsed = start.elapsed();

    let mut digest = blake3::Hasher::new();
    for (name, tensor) in model.iter() {
        digest.update(format!("{name} {}", tensor.info()).as_bytes()).update(tensor.as_bytes()?);
    }
    let (tensors, bytes, digest) = (model.len(), model.byte_len(), digest.finalize().to_hex());
    println!(
        "rank {}: {tensors} tensors, {bytes} bytes, digest {digest:.16}, {elapsed:.2?}",
        node.rank()
    );
    Ok(node.close().await?)
}
