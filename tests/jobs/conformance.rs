//! The conformance suite, on real processes and real providers.

#[path = "../../src/bin/railcast/conformance/mod.rs"]
mod suite;

use crate::ranks::Job;

async fn conform(node: railcast::Node) -> anyhow::Result<()> {
    suite::run(&node, None, drop).await?;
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
