//! `railcast._native`: the library's calls, with Python's conventions for errors and waiting.
//!
//! What an array is stays in Python (`_arrays.py`), which describes each here as a [`View`].
//! `_native.pyi` has this module's signatures.
//!
//! [`View`]: view::View

mod autograd;
mod bell;
mod error;
mod feed;
mod group;
mod memory;
mod message;
mod node;
mod numpy;
mod operation;
mod owner;
mod peers;
mod receive;
mod regions;
mod registration;
mod sinks;
mod storage;
mod versions;
mod view;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;
    use tracing_subscriber::filter::{EnvFilter, LevelFilter};

    #[pymodule_export]
    use crate::{
        autograd::Destination,
        bell::Bell,
        feed::{Feed, Offer, Order, Orders, Reader, Worker},
        group::Group,
        memory::{Allocation, Received},
        node::{Node, RequestId, join},
        operation::Operation,
        regions::{Region, pack_rows, region_shapes},
        registration::Registration,
        storage::{Hold, ResizeGuard},
        versions::{Progress, Version},
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        // Straight to standard error, as the command does: `logging` would need the GIL.
        let filter = EnvFilter::builder().with_default_directive(LevelFilter::WARN.into());
        let log = tracing_subscriber::fmt().with_env_filter(filter.from_env_lossy());
        _ = log.with_writer(std::io::stderr).with_ansi(false).log_internal_errors(false).try_init();

        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        module.add("DTYPES", Vec::from_iter(railcast::DType::ALL.iter().map(ToString::to_string)))
    }
}
