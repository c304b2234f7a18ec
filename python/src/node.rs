//! Joining, and the node's calls.

use std::{
    collections::HashMap,
    net::TcpListener,
    os::fd::{FromRawFd, RawFd},
    pin::pin,
};

use pyo3::prelude::*;
use railcast::{
    Config, Key, Rank,
    foreign::{self, Arrays, Lendable},
};

use crate::{
    error::{OrRaise, invalid},
    group::Group,
    memory::{Allocation, Received},
    message,
    operation::{Operation, SIGNAL_CHECK},
    peers::{self, PutBack},
    receive::{self, Receive},
    regions::{self, BlockList, Region, Target},
    registration::Registration,
    sinks::{Destination, Sinks},
    versions::{self, Progress, Publishing, Shards, Version, Wanted},
    view::{SMALL_MESSAGE, View, sources},
};

#[pyclass(frozen)]
pub struct Node(pub railcast::Node, PutBack);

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
    let key = Key::from(name);
    match step {
        Some(step) => key.in_step(step),
        None => key,
    }
}

#[pyfunction]
pub fn join(
    py: Python<'_>,
    settings: HashMap<String, String>,
    how: &str,
    listener: Option<RawFd>,
) -> PyResult<Node> {
    // SAFETY: the caller has detached the descriptor from its socket.
    let listener = listener.map(|listener| unsafe { TcpListener::from_raw_fd(listener) });
    let mut config = Config::new();
    if let Some(listener) = listener {
        config = config.listener(listener);
    }
    for (name, text) in &settings {
        config = config.set(name, text).or_raise()?;
    }
    py.detach(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let joined = runtime.block_on(async {
            let mut joining = pin!(async {
                match how {
                    "join_late" => config.join_late().await,
                    "start" => config.start().await,
                    _ => config.join().await,
                }
            });
            loop {
                match tokio::time::timeout(SIGNAL_CHECK, &mut joining).await {
                    Ok(joined) => {
                        break joined.map(|node| Node(node, PutBack::default())).or_raise();
                    }
                    Err(_) => Python::attach(|py| py.check_signals())?,
                }
            }
        });
        // An interrupted join must not wait for a name to resolve.
        runtime.shutdown_background();
        joined
    })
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

    fn metrics(&self, py: Python<'_>) -> PyResult<String> {
        py.detach(|| self.0.metrics()).or_raise()
    }

    fn alloc(&self, py: Python<'_>, len: usize) -> PyResult<Allocation> {
        py.detach(|| Lendable::new(&self.0, len)).map(Allocation::new).or_raise()
    }

    /// Each array comes with whether it is writable.
    fn register(&self, arrays: Vec<(View, bool)>) -> PyResult<Registration> {
        Registration::new(&self.0, arrays).or_raise()
    }

    fn send(
        &self,
        py: Python<'_>,
        peer: Peer,
        name: &str,
        step: Option<u64>,
        array: View,
    ) -> PyResult<Operation> {
        let is_small = array.byte_len() <= SMALL_MESSAGE;
        let tensor = if is_small { array.source(py) } else { array.cached_source(py) };
        let send = self.0.send(peer.0, key(name, step), &tensor.or_raise()?);
        Ok(Operation::sending(send))
    }

    fn send_tree(
        &self,
        py: Python<'_>,
        peer: Peer,
        name: &str,
        step: Option<u64>,
        arrays: Vec<(String, View)>,
    ) -> PyResult<Operation> {
        let arrays = sources(py, arrays).or_raise()?;
        let message = py.detach(|| message::pack(&self.0, &arrays)).or_raise()?;
        Ok(Operation::of(self.0.send(peer.0, key(name, step), &message)).lasting())
    }

    /// Copies a tree that `came` to a receiver's `arrays`, and returns what came for its placeholders.
    fn fill(
        &self,
        py: Python<'_>,
        peer: Peer,
        came: Vec<(String, Bound<'_, Received>)>,
        arrays: Vec<Destination>,
        placeholders: Vec<String>,
    ) -> PyResult<Vec<(String, Received)>> {
        let came = came.into_iter().map(|(name, it)| (name, it.get().tensor().clone())).collect();
        let (into, overlaps, sinks) = Sinks::lend(py, &self.0, arrays, false).or_raise()?;
        let arrays = Arrays { overlaps, placeholders: placeholders.into_iter().collect() };
        let settled =
            py.detach(|| sinks.settle(foreign::fill(&self.0, came, peer.0, into, arrays)?));
        Ok(Received::all(settled.or_raise()?.new))
    }

    fn recv(
        &self,
        py: Python<'_>,
        peer: Peer,
        name: &str,
        step: Option<u64>,
        id: Option<RequestId>,
        into: Option<View>,
    ) -> PyResult<Operation> {
        let id = id.map(|RequestId(id)| id);
        let receive = Receive { node: self.0.clone(), peer: peer.0, key: key(name, step), id };
        let operation = match into {
            Some(into) => receive.start_into(py, into).or_raise()?,
            None => receive.start(),
        };
        Ok(operation.going_on(id.is_some()))
    }

    fn recv_any(&self, peers: Vec<Peer>, name: &str, step: Option<u64>) -> Operation {
        let peers = peers.into_iter().map(|Peer(peer)| peer).collect();
        receive::from_any(&self.0, peers, key(name, step)).going_on(false)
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

    fn world(&self) -> PyResult<Group> {
        self.0.world().map(|group| Group::new(&self.0, group)).or_raise()
    }

    fn group(&self, ranks: Vec<Peer>, name: Option<&str>) -> PyResult<Group> {
        let ranks = ranks.into_iter().map(|Peer(rank)| rank);
        let group = match name {
            Some(name) => self.0.named_group(name, ranks),
            None => self.0.group(ranks),
        };
        group.map(|group| Group::new(&self.0, group)).or_raise()
    }

    fn join_group(&self, handle: &[u8]) -> PyResult<Group> {
        self.0.join_group(handle).map(|group| Group::new(&self.0, group)).or_raise()
    }

    fn publish(
        &self,
        py: Python<'_>,
        name: &str,
        version: u64,
        arrays: Vec<(String, View)>,
        shards: Shards,
        how: Publishing,
    ) -> PyResult<Version> {
        versions::publish(py, &self.0, (name, version), arrays, shards, how).or_raise()
    }

    fn fetch(&self, name: &str, wanted: Wanted) -> Operation {
        versions::fetch(&self.0, name, wanted)
    }

    fn fetch_into(
        &self,
        py: Python<'_>,
        name: &str,
        wanted: Wanted,
        arrays: Vec<Destination>,
        shards: Shards,
        placeholders: Vec<String>,
    ) -> PyResult<(Operation, Progress)> {
        versions::fetch_into(py, &self.0, (name, wanted), arrays, shards, placeholders).or_raise()
    }

    fn expose(&self, py: Python<'_>, arrays: Vec<View>, is_writable: bool) -> PyResult<Region> {
        Region::expose(py, &self.0, arrays, is_writable).or_raise()
    }

    fn write_pages(&self, target: Target<'_>, pages: View, array: View) -> PyResult<Operation> {
        regions::write_pages(&self.0, &target, &pages, &array).or_raise()
    }

    fn read_pages(&self, target: Target<'_>, pages: View, into: View) -> PyResult<Operation> {
        regions::read_pages(&self.0, &target, &pages, into).or_raise()
    }

    fn write_blocks(
        &self,
        target: Target<'_>,
        blocks: BlockList,
        arrays: Vec<View>,
    ) -> PyResult<Operation> {
        regions::write_blocks(&self.0, &target, blocks, &arrays).or_raise()
    }

    fn read_blocks(
        &self,
        target: Target<'_>,
        blocks: BlockList,
        into: Vec<View>,
    ) -> PyResult<Operation> {
        regions::read_blocks(&self.0, &target, blocks, into).or_raise()
    }

    fn next_arrival(&self) -> Operation {
        let node = self.0.clone();
        peers::news(&self.1.arrivals, async move { node.next_arrival().await })
    }

    fn next_departure(&self) -> Operation {
        let node = self.0.clone();
        peers::news(&self.1.departures, async move { node.next_departure().await })
    }

    fn ranks(&self) -> PyResult<Vec<Rank>> {
        self.0.ranks().or_raise()
    }

    fn address(&self) -> Vec<u8> {
        self.0.address()
    }

    fn connect(&self, address: &[u8]) -> PyResult<Operation> {
        let peer = self.0.connect(address).or_raise()?;
        let answered = self.0.connected(peer);
        let subject = answered.subject().clone();
        Ok(Operation::new(async move { answered.await.map(|()| peer) }).about(subject))
    }

    fn connect_to(&self, addr: String) -> PyResult<Operation> {
        let node = self.0.clone();
        peers::with_runtime(async move { node.connect_to(&addr).await })
    }

    fn listen(&self, addr: String) -> PyResult<Operation> {
        let node = self.0.clone();
        peers::with_runtime(async move { Ok(node.listen(&addr).await?.to_string()) })
    }

    fn listening_at(&self) -> Option<String> {
        self.0.listening_at().map(|at| at.to_string())
    }

    fn disconnect(&self, peer: Peer) -> Operation {
        Operation::of(self.0.disconnect(peer.0))
    }

    fn close(&self) -> Operation {
        Operation::of(self.0.close())
    }
}
