//! Copies a file or directory to other hosts, and sends each only what it lacks.
//!
//! ```no_run
//! # async fn example(node: railcast::Node) -> railcast::Result<()> {
//! use railcast::files::{self, Options};
//!
//! let options = Options::new().exclude("*.bin");
//! let copy = files::cast(&node, "/models/llama", "/local/llama", &options).await?;
//! println!("{} bytes have come", copy.summary.bytes_received);
//! # Ok(()) }
//! ```
//!
//! The source's distinct contents, laid end to end, are one version. A fetcher learns from the
//! `manifest` where each file lies in that, and compares what it has with the source block by block.
//! It fetches the other ranges as any version is fetched, into a `replica` that it relays from.

mod blocking;
mod blocks;
mod cast;
mod channel;
mod compare;
mod destination;
mod duplicates;
mod existing;
mod fetch;
mod filter;
mod manifest;
mod options;
mod permissions;
mod replica;
mod scan;
mod server;
mod session;
mod source;
mod staging;
mod stamp;
mod strays;
#[cfg(test)]
mod tests;
#[cfg(linux)]
mod write_detector;

pub use cast::cast;
pub use fetch::{Fetched, Summary, fetch};
pub use options::Options;
pub use server::{Server, serve};
pub use session::{Served, Totals};

use crate::Error;

/// Work on files gathers its causes in an `anyhow::Error`. This makes one error of them.
fn failure(error: anyhow::Error) -> Error {
    error.downcast().unwrap_or_else(|error| Error::Files(format!("{error:#}")))
}
