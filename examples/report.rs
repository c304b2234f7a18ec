//! Each rank says which NICs it uses, and why.
//!
//! ```sh
//! cargo build --examples && cargo run -- launch -n 2 -- target/debug/examples/report
//! ```

#[tokio::main]
async fn main() -> railcast::Result<()> {
    let node = railcast::join().await?;
    println!("rank {} uses {}", node.rank(), node.report());
    node.close().await
}
