//! railcast

mod error;
mod fork;
mod limits;
mod memory;
mod protocol;
mod rail;
mod tensor;

pub use error::{Error, Failed, Loss, Mismatch, Result};
pub use tensor::{DType, Element, Tensor, TensorInfo, TensorSet};

/// A process's number in its job, from 0.
pub type Rank = u32;
