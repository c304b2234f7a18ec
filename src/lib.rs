//! railcast moves named tensors between processes, and broadcasts them to many: over libfabric
//! (EFA or verbs on a cluster, tcp anywhere) and by shared memory within a host.
//!
//! Each process [`join`]s its job and gets a [`Node`], on which every operation is a method.
//! `railcast launch -n 4 -- PROGRAM` runs four of them on one machine.
//!
//! ```no_run
//! use railcast::{Tensor, TensorSet};
//!
//! # async fn example() -> railcast::Result<()> {
//! let node = railcast::join().await?;
//! let weights = TensorSet::from([("bias", Tensor::from(vec![0.5f32; 1024]))]);
//! let weights = node.broadcast(0, (node.rank() == 0).then_some(weights)).await?;
//! match node.rank() {
//!     0 => println!("{:?}", node.recv(1, "loss").await?.to_vec::<f32>()?),
//!     1 => node.send(0, "loss", &Tensor::scalar(0.25f32)).await?,
//!     _ => {}
//! }
//! node.close().await
//! # }
//! ```

#![cfg_attr(not(linux), allow(dead_code, unused_imports, reason = "some code serves only shm"))]

mod collective;
mod config;
mod digest;
mod driver;
mod error;
pub mod feed;
pub mod files;
mod fork;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod inert;
mod join;
mod limits;
mod memory;
mod mover;
mod node;
mod observe;
mod protocol;
mod rail;
mod report;
#[cfg(test)]
mod simulation;
mod stats;
mod tensor;

// The conformance suite is written as any client is.
#[cfg(test)]
extern crate self as railcast;

pub use collective::{Collective, ReduceOp};
pub use config::{Config, GpuDirect, Provider};
pub use error::{Error, Failed, Loss, Mismatch, OperationKind, Result, Subject};
pub use half::{bf16, f16};
pub use memory::Device;
pub use node::{
    Access, BlockRegion, Blocks, Fetch, FetchFailed, Group, Key, Node, Operation, Pages, Publish,
    RecvAny, Region, RegionHandle, RequestId, Version, foreign,
};
#[doc(hidden)]
pub use observe::status;
pub use report::{RailReport, Report};
pub use stats::{
    DevicePath, Health, HeldRegion, HeldVersion, PathStats, PeerStats, Stats, Unread, Waiting,
};
pub use tensor::{DType, Element, Shard, Tensor, TensorInfo, TensorSet};

/// A process's number in its job, from 0. A peer from [beyond the job](Node::connect) has a number
/// above all ranks, which is this node's own for it.
pub type Rank = u32;

/// Joins the job that the `RAILCAST_*` variables describe. [`Config`] sets them from code instead.
pub async fn join() -> Result<Node> {
    Config::new().join().await
}

/// Starts a node that has no job, to [connect](Node::connect) to others. See [`Config::start`].
pub async fn start() -> Result<Node> {
    Config::new().start().await
}
