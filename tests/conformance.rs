//! The conformance suite, on real processes and real providers. It has field cases 7 (empty
//! tensors), 10 (remapped memory), 12 (a mismatched receiver), 13 (views), 16 (layouts) and 18
//! (retries).

#[path = "../src/bin/railcast/conformance/mod.rs"]
mod conformance;
mod ranks;

use ranks::Job;

async fn conform(node: railcast::Node) -> anyhow::Result<()> {
    conformance::run(&node, drop).await?;
    Ok(node.close().await?)
}

#[test]
fn two_ranks_conform() {
    Job::of(2).run(conform);
}

#[test]
fn five_ranks_conform() {
    Job::of(5).run(conform);
}
