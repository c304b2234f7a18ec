//! `railcast._native`: the library's calls, with Python's conventions for errors and waiting.
//!
//! What an array is stays in Python (`_arrays.py`), which describes each here as a [`View`].
//! `_native.pyi` has this module's signatures.
//!
//! [`View`]: view::View

mod autograd;
mod bell;
mod collectives;
mod error;
mod feed;
mod files;
mod group;
mod log;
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

    #[pymodule_export]
    use crate::{
        autograd::Destination,
        bell::Bell,
        feed::{Feed, Offer, Order, Orders, Reader, Worker},
        files::{Fetched, FileServer, cast_files, fetch_files, serve_files},
        group::Group,
        log::{close_log, open_log, set_log_level},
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
        crate::log::start();
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        module.add("DTYPES", Vec::from_iter(railcast::DType::ALL.iter().map(ToString::to_string)))
    }
}
