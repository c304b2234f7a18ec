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
    is_cached: bool,
    reader: Arc<tokio::sync::Mutex<feed::Reader>>,
    /// What it had skipped and cut short when it last returned, for while it is locked.
    losses: Arc<Mutex<(u64, Vec<usize>)>>,
    interrupted: Interrupted,
}

/// Where a reader keeps the batch that was being handed over when an interrupt came.
type Interrupted = Arc<Mutex<Option<Py<Offer>>>>;

/// A batch that does not count as read until this is iterated, which yields it or nothing.
///
/// Python raises KeyboardInterrupt when a call returns, but not when a `for` takes an item. So a
/// function that returns the batch from within a `for` cannot be interrupted while it has it.
#[pyclass(frozen)]
pub struct Offer {
    /// None once it has been accepted, or has lapsed.
    offer: Mutex<Option<feed::Offer>>,
    arrays: Mutex<Option<Py<PyAny>>>,
    interrupted: Interrupted,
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
        let mut options = Options::new()
            .target(self.target.parse()?)
            .sharding(self.sharding.parse()?)
            .epochs(self.epochs);
        if let Some(job) = self.job {
            options = options.job(job);
        }
        if let Some(bytes) = self.cache {
            options = options.cache(bytes);
        }
        if let Some(batches) = self.prefetch {
            options = options.prefetch(batches);
        }
        if let Some((index, consumers)) = self.coordinated {
            options = options.coordinated(index, consumers);
        }
        Ok(options)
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
        let (orders, queue) = mpsc::channel();
        let Self(node, feed) = self;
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
        let is_cached = choices.cache.is_some();
        let node = self.0.clone();
        let feed = self.1.clone();
        let options = choices.parse().or_raise()?;
        let open = async move {
            let reader = Arc::new(feed.read(options).await?.into());
            Ok(Reader {
                node,
                is_cached,
                reader,
                losses: Arc::default(),
                interrupted: Arc::default(),
            })
        };
        Ok(Operation::new(open).going_on(false))
    }

    fn pass_to_join(&self, choices: Choices) -> PyResult<Operation> {
        let feed = self.1.clone();
        let options = choices.parse().or_raise()?;
        Ok(Operation::new(async move { feed.pass_to_join(&options).await }).going_on(false))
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

/// An offer, with its tensors and their worker, split and epoch.
type Offered = (Offer, Vec<(String, Received)>, Rank, usize, u64);

#[pymethods]
impl Reader {
    fn offer(&self) -> Operation {
        let node = self.node.clone();
        let reader = self.reader.clone();
        let losses = self.losses.clone();
        let is_cached = self.is_cached;
        let interrupted = self.interrupted.clone();
        let offer = async move {
            let mut reader = reader.lock().await;
            loop {
                let offer = reader.offer().await;
                *losses.lock() = (reader.skipped(), reader.cut_short().to_vec());
                let Some(offer) = offer? else { return Ok(None::<Offered>) };
                let Some(mut batch) = offer.peek() else { continue };
                // Python may write to any array, but our own worker still has these in its cache.
                if is_cached && batch.worker == node.rank() {
                    for (_, tensor) in batch.tensors.iter_mut() {
                        *tensor = copy(&node, tensor)?;
                    }
                }
                let tensors = Received::all(batch.tensors);
                let offer = Offer { offer: Some(offer).into(), arrays: None.into(), interrupted };
                return Ok(Some((offer, tensors, batch.worker, batch.split, batch.epoch)));
            }
        };
        Operation::new(offer).going_on(false)
    }

    /// The offer that an interrupt has kept from its caller, if that has yet to be taken.
    fn interrupted(&self, py: Python<'_>) -> Option<Py<Offer>> {
        let interrupted = self.interrupted.lock();
        let offer = interrupted.as_ref().filter(|offer| offer.get().arrays.lock().is_some());
        offer.map(|offer| offer.clone_ref(py))
    }

    fn losses(&self) -> (u64, Vec<usize>) {
        self.losses.lock().clone()
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        // The offer refers to this slot, so it would keep itself alive.
        let _offer = self.interrupted.lock().take();
    }
}

#[pymethods]
impl Offer {
    /// Gives it the batch as the caller is to have it.
    fn load(&self, arrays: Py<PyAny>) {
        *self.arrays.lock() = Some(arrays);
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(this: &Bound<'_, Self>) -> PyResult<Option<Py<PyAny>>> {
        let Self { offer, arrays, interrupted } = this.get();
        let has_lapsed = offer.lock().take().is_some_and(|offer| offer.accept().is_none());
        if has_lapsed {
            let _discarded = arrays.lock().take();
            return Ok(None);
        }
        // Last, since a signal that is left pending strikes before the caller has stored the batch.
        if let Err(interrupt) = this.py().check_signals() {
            let _earlier = interrupted.lock().replace(this.clone().unbind());
            return Err(interrupt);
        }
        Ok(arrays.lock().take())
    }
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
        FeedError::ConsumerLost { .. } => "ConsumerLostError",
        FeedError::JobForgotten => "JobForgottenError",
        _ => "FeedError",
    };
    let exception = py.import("railcast.feed")?.getattr(class)?.call1((error.to_string(),))?;
    if let FeedError::SplitFailed { worker, .. } | FeedError::WorkerStopped { worker, .. } = error {
        exception.setattr("worker", worker)?;
    }
    if let FeedError::SplitFailed { split, .. } = error {
        exception.setattr("split", split)?;
    }
    if let FeedError::ConsumerLost { index, rank, .. } = error {
        exception.setattr("index", index)?;
        exception.setattr("rank", rank)?;
    }
    Ok(exception)
}
