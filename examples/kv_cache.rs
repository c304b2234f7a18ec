//! A decode rank reads two blocks of a prefill rank's KV cache, in one call for all layers.
//!
//! ```sh
//! cargo build --examples && cargo run -- launch -n 2 -- target/debug/examples/kv_cache
//! ```

use railcast::{Access, Blocks, DType, RegionHandle, Result, Tensor};

const PREFILL: u32 = 0;
const DECODE: u32 = 1;
const BLOCK: usize = 4096;

#[tokio::main]
async fn main() -> Result<()> {
    let node = railcast::join().await?;
    let layers = (0..4).map(|_| node.alloc(DType::U8, &[16, BLOCK]));
    let cache = layers.collect::<Result<Vec<_>>>()?;
    if node.rank() == PREFILL {
        let region = node.expose_blocks(cache, Access::ReadWrite)?;
        region.write(0, 7, &[42; BLOCK])?; // block 7 of the first layer
        node.send(DECODE, "cache", &region.handle().to_bytes().into()).await?;
        node.recv(DECODE, "done").await?;
        region.revoke().await?;
    } else {
        let handle = RegionHandle::from_bytes(node.recv(PREFILL, "cache").await?.as_bytes()?)?;
        let mut blocks = Blocks::new();
        blocks.add(0, 7).add(1, 3).notify("done", &Tensor::scalar(0u8)); // local, then remote
        let cache = node.read_blocks(&handle, &blocks, cache).await?;
        println!("block 0 holds {}", cache[0].as_bytes()?[0]);
    }
    node.close().await
}
