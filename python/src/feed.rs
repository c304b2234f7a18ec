//! Feeds. The caller's function runs on Python's own threads, which take [`Order`]s from here: a
//! thread of ours that ran Python code could not survive the interpreter's exit.

use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use pyo3::prelude::*;
use railcast::{
    Error, Rank, Tensor, TensorSet,
    feed::{self, BoxError, FeedError, Options},
};

use crate::{
    error::OrRaise,
    memory::Received,
    node::{Node, Peer},
    operation::Operation,
    view::{View, sources},
};

#[pyclass(frozen)]
pub struct Feed(railcast::Node, feed::Feed);

#[pyclass]
pub struct Worker(Option<feed::Worker>);

/// The splits that a worker's jobs want, until it stops.
#[pyclass(frozen)]
pub struct Orders(Mutex<mpsc::Receiver<Order>>);

/// One split, and where its batches go.
#[pyclass(frozen)]
pub struct Order {
    #[pyo3(get)]
    split: usize,
    node: railcast::Node,
    batches: mpsc::SyncSender<Option<Result<TensorSet, BoxError>>>,
}

#[pyclass(frozen)]
pub struct Reader {
    node: railcast::Node,
    reader: Arc<tokio::sync::Mutex<feed::Reader>>,
    /// What it had skipped and cut short when it last returned, for while it is locked.
    losses: Arc<Mutex<(u64, Vec<usize>)>>,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Choices {
    target: String,
    sharding: String,
    job: Option<String>,
    epochs: u32,
    coordinated: Option<(u32, u32)>,
    cache: Option<usize>,
    prefetch: Option<usize>,
}

impl Choices {
    fn parse(self) -> railcast::Result<Options> {
        let options = Options::new().target(self.target.parse()?).sharding(self.sharding.parse()?);
        let options = self.job.into_iter().fold(options.epochs(self.epochs), Options::job);
        let options = self.cache.into_iter().fold(options, Options::cache);
        let options = self.prefetch.into_iter().fold(options, Options::prefetch);
        Ok(self.coordinated.into_iter().fold(options, |options, (i, n)| options.coordinated(i, n)))
    }
}

#[pymethods]
impl Feed {
    #[new]
    fn new(node: &Node, name: &str, workers: Vec<Peer>) -> PyResult<Self> {
        let feed = node.0.feed(name, workers.into_iter().map(|Peer(rank)| rank)).or_raise()?;
        Ok(Self(node.0.clone(), feed))
    }

    fn serve(&self, splits: usize, is_endless: bool) -> PyResult<(Worker, Orders)> {
        let ((orders, queue), Self(node, feed)) = (mpsc::channel(), self);
        let node = node.clone();
        let order = move |split| {
            let (batches, made) = mpsc::sync_channel(0);
            _ = orders.send(Order { split, node: node.clone(), batches });
            let abandoned = |_| Some(Err("the function's thread has ended".into()));
            Ok(std::iter::from_fn(move || made.recv().unwrap_or_else(abandoned)))
        };
        let worker = if is_endless {
            feed.serve_endless(0..splits, order)
        } else {
            feed.serve(0..splits, order)
        };
        Ok((Worker(Some(worker.or_raise()?)), Orders(queue.into())))
    }

    fn read(&self, choices: Choices) -> PyResult<Operation> {
        let (node, feed, options) = (self.0.clone(), self.1.clone(), choices.parse().or_raise()?);
        let open = async move {
            let reader = Arc::new(feed.read(options).await?.into());
            Ok(Reader { node, reader, losses: Arc::default() })
        };
        Ok(Operation::new(open).going_on(false))
    }
}

#[pymethods]
impl Worker {
    fn ready(&self) -> Option<Operation> {
        Some(Operation::new(self.0.as_ref()?.ready()).going_on(false))
    }

    fn leave(&mut self) -> Option<Operation> {
        Some(Operation::new(self.0.take()?.leave()).going_on(false))
    }

    fn stop(&mut self) {
        self.0 = None;
    }
}

#[pymethods]
impl Orders {
    fn next(&self, py: Python<'_>) -> Option<Order> {
        py.detach(|| self.0.lock().recv().ok())
    }
}

#[pymethods]
impl Order {
    /// Copies a batch, so that its arrays are free at once. Says whether more are wanted.
    fn put(&self, py: Python<'_>, arrays: Vec<(String, View)>) -> PyResult<bool> {
        let theirs = sources(py, arrays).or_raise()?;
        let put = || {
            let copies = theirs.iter().map(|(name, tensor)| Ok((name, copy(&self.node, tensor)?)));
            let batch = copies.collect::<railcast::Result<_>>()?;
            Ok::<_, Error>(self.batches.send(Some(Ok(batch))).is_ok())
        };
        py.detach(put).or_raise()
    }

    fn end(&self, py: Python<'_>, failure: Option<String>) {
        py.detach(|| _ = self.batches.send(failure.map(|message| Err(message.into()))));
    }
}

fn copy(node: &railcast::Node, tensor: &Tensor) -> railcast::Result<Tensor> {
    let mut copy = railcast::foreign::scratch(node, tensor.dtype(), tensor.shape())?;
    copy.copy_from(tensor)?;
    Ok(copy.with_tag(tensor.info().tag()))
}

/// The tensors, and their worker, split and epoch.
type Batch = (Vec<(String, Received)>, Rank, usize, u64);

#[pymethods]
impl Reader {
    fn next(&self) -> Operation {
        let (node, reader, losses) = (self.node.clone(), self.reader.clone(), self.losses.clone());
        let next = async move {
            let mut reader = reader.lock().await;
            let batch = reader.next().await;
            *losses.lock() = (reader.skipped(), reader.cut_short().to_vec());
            batch?.map(|batch| unshared(&node, batch)).transpose()
        };
        Operation::new(next).going_on(false)
    }

    fn losses(&self) -> (u64, Vec<usize>) {
        self.losses.lock().clone()
    }
}

/// Python may write to any array, but our own worker may still have this one in its cache.
fn unshared(node: &railcast::Node, mut batch: feed::Batch) -> railcast::Result<Batch> {
    for (_, tensor) in batch.tensors.iter_mut() {
        if batch.worker == node.rank() && tensor.as_bytes_mut().is_err() {
            *tensor = copy(node, tensor)?;
        }
    }
    Ok((Received::all(batch.tensors), batch.worker, batch.split, batch.epoch))
}

/// The error as one of the exceptions of `feed/_errors.py`.
pub fn exception<'py>(py: Python<'py>, error: &FeedError) -> PyResult<Bound<'py, PyAny>> {
    let class = match error {
        FeedError::NoLocalWorker => "NoLocalWorkerError",
        FeedError::NoLocalShard => "NoLocalShardError",
        FeedError::LocalCoordinated => "LocalCoordinatedError",
        FeedError::CacheWithoutJob => "CacheWithoutJobError",
        FeedError::CacheOfFiniteFeed => "CacheOfFiniteFeedError",
        FeedError::CacheWithEpochs => "CacheWithEpochsError",
        FeedError::CacheCoordinated => "CacheCoordinatedError",
        FeedError::CoordinatedWithoutJob => "CoordinatedWithoutJobError",
        FeedError::ConsumerOutOfRange { .. } => "ConsumerOutOfRangeError",
        FeedError::ConsumerTaken { .. } => "ConsumerTakenError",
        FeedError::OptionsDiffer { .. } => "OptionsDifferError",
        FeedError::FeedsDiffer { .. } => "FeedsDifferError",
        FeedError::BatchExceedsCache { .. } => "BatchExceedsCacheError",
        FeedError::SplitFailed { .. } => "SplitFailedError",
        FeedError::WorkerStopped { .. } => "WorkerStoppedError",
        _ => "FeedError",
    };
    let exception = py.import("railcast.feed")?.getattr(class)?.call1((error.to_string(),))?;
    if let FeedError::SplitFailed { worker, .. } | FeedError::WorkerStopped { worker, .. } = error {
        exception.setattr("worker", worker)?;
    }
    if let FeedError::SplitFailed { split, .. } = error {
        exception.setattr("split", split)?;
    }
    Ok(exception)
}
