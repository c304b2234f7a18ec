//! The few calls of CUDA's driver that railcast needs. It knows no tensors.
//!
//! The driver is loaded at first use, so one build serves hosts with and without it. Every call runs
//! in its GPU's primary context, which PyTorch and CUDA's runtime use too, and leaves the thread's
//! own context as it was. A child that is forked after the first use makes no call, not even in a
//! destructor.

mod copies;
mod current;
mod driver;
mod event;
mod gpu;
mod memory;
mod sharing;

pub use copies::{Copies, Direction, Flat, Rows};
pub use current::CurrentContext;
pub use event::{Event, Stream};
pub use gpu::Gpu;
pub use memory::{Address, Allocation, Pinned};
pub use sharing::{IpcHandle, Mapping};

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe the fields")]
pub enum Error {
    /// The library is missing, or too old.
    #[error("cannot load CUDA's driver: {0}")]
    NoDriver(String),
    /// The process sees fewer GPUs.
    #[error("there is no GPU {index}: CUDA sees {count}")]
    NoSuchGpu { index: usize, count: usize },
    /// CUDA does not survive a fork.
    #[error("CUDA cannot be used in a forked child")]
    Forked,
    /// The GPU neither orders a NIC's writes nor can be told to.
    #[error("the GPU cannot be made to see what a NIC has written")]
    UnorderedWrites,
    /// The driver has refused a call.
    #[error("{call} failed with {status}")]
    Call { call: &'static str, status: String },
}
