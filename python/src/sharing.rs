//! Published versions and one-sided pages.

use pyo3::prelude::*;
use railcast::{Access, Error, Node, Pages, RegionHandle, Result};

use crate::{
    memory::Received,
    node::key,
    operation::Operation,
    view::{Sink, View, with_sinks},
};

#[pyclass]
pub struct Version(Option<railcast::Version>);

#[pyclass]
pub struct Region {
    #[pyo3(get)]
    handle: Vec<u8>,
    /// The region before the loan, so that dropping both finds the memory quiet.
    exposed: Option<(railcast::Region, Option<Sink>)>,
}

/// A region's handle, pages as (local, remote, length), and a notification's key, step and array.
#[derive(FromPyObject)]
pub struct Batch(Vec<u8>, Vec<[usize; 3]>, Option<(String, Option<u64>, View)>);

impl From<railcast::Version> for Version {
    fn from(version: railcast::Version) -> Self {
        Self(Some(version))
    }
}

#[pymethods]
impl Version {
    /// Its number and tensors, until it is withdrawn.
    fn contents(&self) -> Option<(u64, Vec<(String, Received)>)> {
        self.0.as_ref().map(|version| (version.number(), Received::all(version.tensors().clone())))
    }

    fn withdraw(&mut self) -> Option<Operation> {
        let withdrawal = self.0.take()?.withdraw();
        Some(Operation::new(async { withdrawal.await.map(drop) }).going_on(false))
    }
}

impl Region {
    pub fn expose(py: Python<'_>, node: &Node, array: View, is_writable: bool) -> Result<Self> {
        let ((sink, tensor), access) = if is_writable {
            (array.sink(None).map(|(sink, tensor)| (Some(sink), tensor))?, Access::ReadWrite)
        } else {
            (array.exposure(py)?, Access::Read)
        };
        let region = node.expose(tensor, access)?;
        Ok(Self { handle: region.handle().to_bytes(), exposed: Some((region, sink)) })
    }
}

#[pymethods]
impl Region {
    fn revoke(&mut self) -> Option<Operation> {
        let (region, sink) = self.exposed.take()?;
        let lent = with_sinks((region.revoke(), sink));
        Some(Operation::new(async {
            let (revoked, _sink) = lent.await;
            // Taking the array back puts it beyond the reach of a lost peer.
            revoked.map(drop).or_else(|e| if let Error::Shared = e { Ok(()) } else { Err(e) })
        }))
    }
}

impl Batch {
    fn parse(&self, py: Python<'_>) -> Result<(RegionHandle, Pages)> {
        let (Self(handle, triples, notification), mut pages) = (self, Pages::new());
        for &[local, remote, len] in triples {
            pages.add(local, remote, len);
        }
        if let Some((name, step, array)) = notification {
            pages.notify(key(name, *step), &array.source(py)?);
        }
        Ok((RegionHandle::from_bytes(handle)?, pages))
    }
}

pub fn write_pages(py: Python<'_>, node: &Node, batch: &Batch, array: &View) -> Result<Operation> {
    let (region, pages) = batch.parse(py)?;
    Ok(Operation::new(node.write_pages(&region, &pages, &array.source(py)?)).lasting())
}

pub fn read_pages(py: Python<'_>, node: &Node, batch: &Batch, into: View) -> Result<Operation> {
    let (region, pages) = batch.parse(py)?;
    let parts = batch.1.iter().map(|&[local, _, len]| local..local.saturating_add(len));
    let (sink, tensor) = into.sink(Some(&Vec::from_iter(parts)))?;
    let lent = with_sinks((node.read_pages(&region, &pages, tensor), sink));
    Ok(Operation::new(async {
        let (filled, sink) = lent.await;
        sink.settle(filled?)
    }))
}
