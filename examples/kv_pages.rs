//! A prefill rank writes a request's KV-cache pages straight into a decode rank's cache.
//!
//! ```sh
//! cargo build --examples && cargo run -- launch -n 2 -- target/debug/examples/kv_pages
//! ```

use railcast::{Access, DType, Node, Pages, RegionHandle, Result, Tensor};

const PREFILL: u32 = 0;
const DECODE: u32 = 1;
const PAGE: usize = 32 << 10;

#[tokio::main]
async fn main() -> Result<()> {
    let node = railcast::join().await?;
    match node.rank() {
        PREFILL => prefill(&node).await?,
        DECODE => decode(&node).await?,
        _ => {}
    }
    node.close().await
}

async fn decode(node: &Node) -> Result<()> {
    let cache = node.expose(node.alloc(DType::U8, &[256, PAGE])?, Access::ReadWrite)?;
    node.send(PREFILL, "cache", &cache.handle().to_bytes().into()).await?;

    let slots = vec![200u32, 17, 18, 96];
    node.send(PREFILL, "slots", &slots.clone().into()).await?;
    // The pages land with no call of ours. This says that all of them have.
    let request = node.recv(PREFILL, "ready").await?.to_vec::<u64>()?[0];
    for slot in slots {
        let mut page = vec![0; PAGE];
        cache.read(slot as usize * PAGE, &mut page)?;
        println!("request {request}: slot {slot} holds page {}", page[PAGE - 1]);
    }
    cache.revoke().await.map(drop)
}

async fn prefill(node: &Node) -> Result<()> {
    let cache = RegionHandle::from_bytes(node.recv(DECODE, "cache").await?.as_bytes()?)?;
    let slots = node.recv(DECODE, "slots").await?.to_vec::<u32>()?;

    let (mut computed, mut pages) = (node.alloc(DType::U8, &[slots.len(), PAGE])?, Pages::new());
    for (number, page) in computed.as_bytes_mut()?.chunks_mut(PAGE).enumerate() {
        page.fill(number as u8 + 1);
        pages.add(number * PAGE, slots[number] as usize * PAGE, PAGE);
    }
    node.write_pages(&cache, pages.notify("ready", &Tensor::scalar(42u64)), &computed).await
}
