//! Publishing and fetching.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use pyo3::prelude::*;
use railcast::{
    DType, Error, Fetch, Node, Publish, Result, Shard, TensorSet,
    foreign::{self, Overlaps},
};

use crate::{
    error::OrRaise,
    memory::Received,
    node::Peer,
    operation::Operation,
    sinks::Destination,
    view::{View, cached_sources, sources, with_sinks},
};

/// A version that this rank serves. Dropping it leaves a published one to the node.
#[pyclass]
pub struct Version {
    #[pyo3(get)]
    number: u64,
    #[pyo3(get)]
    origin: u64,
    node: Node,
    following: Fetch,
    /// Until it is withdrawn.
    version: Option<railcast::Version>,
}

/// Tells whether a fetch has written to its arrays, however it has ended.
#[pyclass(frozen)]
pub struct Progress(Arc<AtomicBool>);

#[derive(FromPyObject)]
pub struct Publishing {
    ranks: Option<Vec<Peer>>,
    dtype: Option<usize>,
    is_delta: bool,
    is_copy: bool,
}

#[derive(FromPyObject)]
pub struct Wanted {
    version: Option<u64>,
    #[pyo3(from_py_with = after)]
    after: Option<Fetch>,
    base: Option<u64>,
}

fn after(known: &Bound<'_, PyAny>) -> PyResult<Option<Fetch>> {
    match known.cast::<Version>() {
        Ok(version) => Ok(Some(version.try_borrow()?.following.clone())),
        Err(_) => Ok(known.extract::<Option<u64>>()?.map(Fetch::after)),
    }
}

/// The name of a shard's whole tensor, its offset there, and that tensor's shape.
#[derive(FromPyObject)]
pub struct Placed(String, Vec<usize>, Option<Vec<usize>>);

/// By the keys of their arrays.
pub type Shards = Vec<(String, Placed)>;

impl From<Placed> for Shard {
    fn from(Placed(name, offset, shape): Placed) -> Self {
        let shard = Self::at(&offset).of(name);
        match shape {
            Some(shape) => shard.within(&shape),
            None => shard,
        }
    }
}

impl From<Wanted> for Fetch {
    fn from(Wanted { version, after, base }: Wanted) -> Self {
        let fetch = after.unwrap_or_else(|| version.into());
        match base {
            Some(base) => fetch.base(base),
            None => fetch,
        }
    }
}

pub fn publish(
    py: Python<'_>,
    node: &Node,
    (name, number): (&str, u64),
    arrays: Vec<(String, View)>,
    shards: Shards,
    how: Publishing,
) -> Result<Version> {
    let mut options = Publish::new();
    for (key, placed) in shards {
        options = options.shard(key, placed.into());
    }
    if let Some(ranks) = how.ranks {
        options = options.ranks(ranks.into_iter().map(|Peer(rank)| rank));
    }
    if let Some(dtype) = how.dtype {
        options = options.dtype(DType::ALL[dtype]);
    }
    if how.is_delta {
        options = options.delta();
    }
    if how.is_copy {
        options = options.copy();
    }
    let is_snapshot = how.is_copy || how.is_delta || how.dtype.is_some();
    let tensors = if is_snapshot { sources(py, arrays)? } else { cached_sources(py, arrays)? };
    let version = py.detach(|| node.publish_with(name, number, tensors, &options))?;
    Ok(Version::new(node, version))
}

/// Its result is the version, and its tensors.
pub fn fetch(node: &Node, name: &str, wanted: Wanted) -> Operation {
    let (fetch, node) = (node.fetch(name, wanted), node.clone());
    let subject = fetch.subject().clone();
    let fetch = Operation::new(async move {
        let version = fetch.await?;
        let tensors = Received::all(version.tensors().clone());
        Ok((Version::new(&node, version), tensors))
    });
    fetch.about(subject).going_on(false)
}

/// Its result is the version, and the tensors that have come for the placeholders.
pub fn fetch_into(
    py: Python<'_>,
    node: &Node,
    (name, wanted): (&str, Wanted),
    arrays: Vec<Destination>,
    shards: Shards,
    placeholders: Vec<String>,
) -> Result<(Operation, Progress)> {
    let mut options = Fetch::from(wanted);
    for (key, placed) in shards {
        options = options.shard(key, placed.into());
    }
    // The fetch compares the tensors that share memory. It cannot know that staged ones will.
    let is_staged = arrays.iter().any(Destination::is_staged);
    let overlaps =
        if is_staged { Destination::overlaps(py, &arrays)? } else { Overlaps::default() };
    let (mut tensors, mut fills) = (TensorSet::new(), Vec::new());
    for Destination(key, mut view, _) in arrays {
        fills.push(view.take_fill());
        tensors.insert(key, view.cached_destination(py)?);
    }
    let (own, node, is_written) = (tensors.len(), node.clone(), Arc::<AtomicBool>::default());
    let placeholders = placeholders.into_iter().collect();
    let fetch =
        foreign::fetch_into(&node, name, options, tensors, placeholders, is_written.clone());
    let subject = fetch.subject().clone();
    let lent = with_sinks((fetch, fills));
    let fetch = Operation::new(async move {
        let version = lent.await.0?;
        overlaps.verify(version.tensors())?;
        let new = version.tensors().iter().skip(own).map(|(name, it)| (name, it.clone()));
        let new = Received::all(new.collect());
        Ok((Version::new(&node, version), new))
    });
    Ok((fetch.about(subject).going_on(false), Progress(is_written)))
}

impl Version {
    fn new(node: &Node, version: railcast::Version) -> Self {
        let following = Fetch::following(&version);
        Self {
            number: version.number(),
            origin: version.origin(),
            node: node.clone(),
            following,
            version: Some(version),
        }
    }
}

#[pymethods]
impl Version {
    fn ready(&self) -> PyResult<Operation> {
        let withdrawn = || Error::Invalid("the version has been withdrawn".into());
        let version = self.version.as_ref().ok_or_else(withdrawn).or_raise()?;
        Ok(Operation::of(version.ready()).going_on(false))
    }

    fn withdraw(&mut self) -> Option<Operation> {
        let (withdrawal, node) = (self.version.take()?.withdraw(), self.node.clone());
        let subject = withdrawal.subject().clone();
        let released = async move {
            foreign::release(&node, withdrawal.await?.into_iter().map(|(_, tensor)| tensor));
            Ok(())
        };
        Some(Operation::new(released).about(subject).going_on(false))
    }
}

impl Drop for Version {
    fn drop(&mut self) {
        if let Some(version) = self.version.take() {
            version.detach();
        }
    }
}

#[pymethods]
impl Progress {
    fn is_written(&self) -> bool {
        self.0.load(Relaxed)
    }
}
