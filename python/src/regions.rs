//! One-sided pages.

use pyo3::prelude::*;
use railcast::{Access, Error, Node, Pages, RegionHandle, Result, foreign};

use crate::{
    node::key,
    operation::{Operation, drop_without_gil},
    view::{SMALL_MESSAGE, Sink, View, with_sinks},
};

#[pyclass]
pub struct Region {
    #[pyo3(get)]
    handle: Vec<u8>,
    /// The region before the loan, so that dropping both finds the memory quiet.
    exposed: Option<(railcast::Region, Option<Sink>, Node)>,
}

/// A region's handle, pages as (local, remote, length), and a notification's key, step and array.
#[derive(FromPyObject)]
pub struct Batch(Vec<u8>, Vec<[usize; 3]>, Option<(String, Option<u64>, View)>);

impl Region {
    pub fn expose(py: Python<'_>, node: &Node, array: View, is_writable: bool) -> Result<Self> {
        let (sink, tensor, access) = if is_writable {
            let (sink, tensor) = array.writable_exposure(py)?;
            (Some(sink), tensor, Access::ReadWrite)
        } else {
            let (sink, tensor) = array.exposure(py)?;
            (sink, tensor, Access::Read)
        };
        let region = node.expose(tensor, access)?;
        Ok(Self { handle: region.handle().to_bytes(), exposed: Some((region, sink, node.clone())) })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Some(exposed) = self.exposed.take() {
            drop_without_gil(exposed);
        }
    }
}

#[pymethods]
impl Region {
    fn revoke(&mut self) -> Option<Operation> {
        let (region, sink, node) = self.exposed.take()?;
        let lent = with_sinks((region.revoke(), sink));
        Some(Operation::new(async move {
            let (revoked, _sink) = lent.await;
            match revoked {
                Ok(tensor) => foreign::release(&node, [tensor]),
                // Taking the array back puts it beyond the reach of a lost peer.
                Err(Error::Shared) => {}
                Err(error) => return Err(error),
            }
            Ok(())
        }))
    }
}

impl Batch {
    fn parse(&self, py: Python<'_>, node: &Node) -> Result<(RegionHandle, Pages)> {
        let Self(handle, triples, notification) = self;
        let mut pages = Pages::new();
        for &[local, remote, len] in triples {
            pages.add(local, remote, len);
        }
        if let Some((name, step, array)) = notification {
            // It is sent only at the end, by when the caller may have given up and changed it.
            let theirs = array.source(py)?;
            let copy = || foreign::copy(node, &theirs);
            let is_quick = theirs.byte_len() <= SMALL_MESSAGE && theirs.device().is_none();
            let ours = if is_quick { copy() } else { py.detach(copy) };
            pages.notify(key(name, *step), &ours?);
        }
        Ok((RegionHandle::from_bytes(handle)?, pages))
    }
}

pub fn write_pages(py: Python<'_>, node: &Node, batch: &Batch, array: &View) -> Result<Operation> {
    let (region, pages) = batch.parse(py, node)?;
    Ok(Operation::sending(node.write_pages(&region, &pages, &array.cached_source(py)?)))
}

pub fn read_pages(py: Python<'_>, node: &Node, batch: &Batch, into: View) -> Result<Operation> {
    let (region, pages) = batch.parse(py, node)?;
    let parts = batch.1.iter().map(|&[local, _, len]| local..local.saturating_add(len));
    let (sink, tensor) = into.sink(Some(&Vec::from_iter(parts)))?;
    let lent = with_sinks((node.read_pages(&region, &pages, tensor), sink));
    Ok(Operation::new(async {
        let (filled, sink) = lent.await;
        sink.settle(filled?).map(drop)
    }))
}
