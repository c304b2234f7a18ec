//! Joining, and the node's calls.

use std::{
    collections::HashMap,
    net::TcpListener,
    os::fd::{FromRawFd, RawFd},
    pin::pin,
};

use pyo3::prelude::*;
use railcast::{
    Config, Failed, Key, Rank, TensorSet,
    foreign::{self, Lendable},
};

use crate::{
    error::{OrRaise, invalid},
    memory::{Allocation, Received},
    operation::{Operation, SIGNAL_CHECK},
    sharing::{self, Batch, Region, Version},
    view::{View, sinks, sources, with_sinks},
};

#[pyclass(frozen)]
pub struct Node(pub railcast::Node);

#[pyclass(frozen)]
pub struct Group(railcast::Group);

/// Names one receive, so that it can be retried. `Node.request_id` makes them.
#[pyclass(frozen, eq, hash, from_py_object, module = "railcast")]
#[derive(Clone, PartialEq, Hash)]
pub struct RequestId(railcast::RequestId);

/// A number that is refused by name if it cannot be a rank.
pub struct Peer(pub Rank);

impl FromPyObject<'_, '_> for Peer {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let number: i64 = object.extract()?;
        number
            .try_into()
            .map(Self)
            .map_err(|_| invalid(object.py(), format!("{number} is not a rank")))
    }
}

pub fn key(name: &str, step: Option<u64>) -> Key {
    step.into_iter().fold(name.into(), Key::in_step)
}

#[pyfunction]
pub fn join(
    py: Python<'_>,
    settings: HashMap<String, String>,
    is_late: bool,
    listener: Option<RawFd>,
) -> PyResult<Node> {
    // SAFETY: the caller has detached the descriptor from its socket.
    let listener = listener.map(|listener| unsafe { TcpListener::from_raw_fd(listener) });
    let config = listener.into_iter().fold(Config::new(), Config::listener);
    let config = settings.iter().try_fold(config, |config, (name, text)| config.set(name, text));
    let config = config.or_raise()?;
    py.detach(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let joined = runtime.block_on(async {
            let mut joining = pin!(async {
                if is_late { config.join_late().await } else { config.join().await }
            });
            loop {
                match tokio::time::timeout(SIGNAL_CHECK, &mut joining).await {
                    Ok(joined) => break joined.map(Node).or_raise(),
                    Err(_) => Python::attach(|py| py.check_signals())?,
                }
            }
        });
        // An interrupted join must not wait for a name to resolve.
        runtime.shutdown_background();
        joined
    })
}

impl Node {
    /// Whether a broadcast has a third rank, and one beyond this host's shared memory.
    fn may_relay(&self, group: Option<&Group>) -> bool {
        let ranks = group.map_or_else(|| (0..self.0.world_size()).collect(), Group::ranks);
        let is_near =
            |rank: &Rank| *rank == self.0.rank() || self.0.report().neighbours.contains(rank);
        ranks.len() > 2 && !ranks.iter().all(is_near)
    }
}

#[pymethods]
impl Node {
    #[getter]
    fn rank(&self) -> Rank {
        self.0.rank()
    }

    #[getter]
    fn world_size(&self) -> u32 {
        self.0.world_size()
    }

    fn report(&self) -> String {
        serde_json::to_string(self.0.report()).expect("it is plain data")
    }

    fn stats(&self, py: Python<'_>) -> PyResult<String> {
        let stats = py.detach(|| self.0.stats()).or_raise()?;
        Ok(serde_json::to_string(&stats).expect("it is plain data"))
    }

    fn alloc(&self, py: Python<'_>, len: usize) -> PyResult<Allocation> {
        py.detach(|| Lendable::new(&self.0, len)).map(Allocation::new).or_raise()
    }

    fn send(
        &self,
        py: Python<'_>,
        peer: Peer,
        name: &str,
        step: Option<u64>,
        array: View,
    ) -> PyResult<Operation> {
        let send = self.0.send(peer.0, key(name, step), &array.source(py).or_raise()?);
        Ok(Operation::new(send).lasting())
    }

    fn recv(
        &self,
        peer: Peer,
        name: &str,
        step: Option<u64>,
        id: Option<RequestId>,
        into: Option<View>,
    ) -> PyResult<Operation> {
        let (node, peer, key, goes_on) = (&self.0, peer.0, key(name, step), id.is_some());
        let operation = if let Some(into) = into {
            let (sink, tensor) = into.sink(None).or_raise()?;
            let receive = match id {
                Some(RequestId(id)) => node.recv_into_as(id, peer, key, tensor),
                None => node.recv_into(peer, key, tensor),
            };
            let lent = with_sinks((receive, sink));
            Operation::new(async {
                let (filled, sink) = lent.await;
                sink.settle(filled?)
            })
        } else {
            let receive = match id {
                Some(RequestId(id)) => node.recv_as(id, peer, key),
                None => node.recv(peer, key),
            };
            Operation::new(async { receive.await.map(Received) })
        };
        Ok(operation.going_on(goes_on))
    }

    fn request_id(&self) -> RequestId {
        RequestId(self.0.request_id())
    }

    fn cancel(&self, id: RequestId) -> PyResult<()> {
        self.0.cancel(id.0).or_raise()
    }

    fn abort_step(&self, step: u64, reason: &str) {
        self.0.abort_step(step, reason);
    }

    fn close_step(&self, step: u64) {
        self.0.close_step(step);
    }

    fn broadcast(
        &self,
        py: Python<'_>,
        root: Peer,
        arrays: Option<Vec<(String, View)>>,
        group: Option<&Group>,
    ) -> PyResult<Operation> {
        let Peer(root) = root;
        let start = |tensors: Option<TensorSet>| match group {
            Some(Group(group)) => group.broadcast(root, tensors),
            None => self.0.broadcast(root, tensors),
        };
        let Some(arrays) = arrays else {
            let broadcast = start(None);
            return Ok(Operation::new(async { Ok(Received::all(broadcast.await?)) }));
        };
        // A refused call takes its turn with nothing, so that later broadcasts still match.
        if root == self.0.rank() {
            let tensors = sources(py, arrays).inspect_err(|_| drop(start(None)));
            let broadcast = start(Some(tensors.or_raise()?));
            let node = self.0.clone();
            let released = async move {
                foreign::release(&node, broadcast.await?.into_iter().map(|(_, tensor)| tensor));
                Ok(())
            };
            return Ok(Operation::new(released).lasting());
        }
        let sinks = sinks(&self.0, arrays, self.may_relay(group));
        let (tensors, sinks) =
            sinks.inspect_err(|_| drop(start(Some(TensorSet::new())))).or_raise()?;
        let lent = with_sinks((start(Some(tensors)), sinks));
        Ok(Operation::new(async {
            let (filled, mut sinks): (Result<_, Failed<_>>, _) = lent.await;
            filled?.into_iter().try_for_each(|(name, tensor)| {
                sinks.remove(&name).map_or(Ok(()), |sink| sink.settle(tensor))
            })
        }))
    }

    fn group(&self, ranks: Vec<Peer>) -> PyResult<Group> {
        self.0.group(ranks.into_iter().map(|Peer(rank)| rank)).map(Group).or_raise()
    }

    fn publish(
        &self,
        py: Python<'_>,
        name: &str,
        version: u64,
        arrays: Vec<(String, View)>,
    ) -> PyResult<Version> {
        let tensors = sources(py, arrays).or_raise()?;
        let published = py.detach(|| self.0.publish(name, version, tensors)).or_raise()?;
        Ok(Version(Some((published, self.0.clone()))))
    }

    fn fetch(&self, name: &str, version: Option<u64>) -> Operation {
        let (fetch, node) = (self.0.fetch(name, version), self.0.clone());
        Operation::new(async { Ok(Version(Some((fetch.await?, node)))) }).going_on(false)
    }

    fn expose(&self, py: Python<'_>, array: View, is_writable: bool) -> PyResult<Region> {
        Region::expose(py, &self.0, array, is_writable).or_raise()
    }

    fn write_pages(&self, py: Python<'_>, batch: Batch, array: View) -> PyResult<Operation> {
        sharing::write_pages(py, &self.0, &batch, &array).or_raise()
    }

    fn read_pages(&self, py: Python<'_>, batch: Batch, into: View) -> PyResult<Operation> {
        sharing::read_pages(py, &self.0, &batch, into).or_raise()
    }

    fn next_arrival(&self) -> Operation {
        let node = self.0.clone();
        Operation::new(async move { node.next_arrival().await }).going_on(false)
    }

    fn ranks(&self) -> PyResult<Vec<Rank>> {
        self.0.ranks().or_raise()
    }

    fn address(&self) -> Vec<u8> {
        self.0.address()
    }

    fn connect(&self, address: &[u8]) -> PyResult<Rank> {
        self.0.connect(address).or_raise()
    }

    fn close(&self) -> Operation {
        Operation::new(self.0.close())
    }
}

#[pymethods]
impl Group {
    #[getter]
    fn ranks(&self) -> Vec<Rank> {
        self.0.ranks().to_vec()
    }
}
