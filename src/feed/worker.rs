//! A worker: a thread that answers trainers and other workers, whatever its program is doing.

use std::{
    fmt,
    sync::{Arc, atomic::Ordering},
};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};

use super::{
    Feed, FeedError,
    connection::Connection,
    error::portable,
    job::{Job, Place},
    jobs::Jobs,
    ledger::WorkerId,
    ledger_server::LedgerServer,
    listener::Listener,
    liveness::Liveness,
    message::{Control, Delivery, Ending, FeedSpec, Reply, Request, Subscription},
    producer::{Dataset, WorkerContext},
    recorder::{self, Command},
    stream::Stream,
};
use crate::{Error, Result};

/// Serves a feed in the background, and keeps its node open. [`Feed::serve`] makes one.
///
/// Dropping it stops that at once, which to trainers is like the worker's death.
#[must_use = "dropping a worker stops it"]
pub struct Worker {
    feed: Feed,
    /// Closed once the thread has ended.
    worker_id: watch::Receiver<Option<Result<WorkerId>>>,
    /// Tells the thread to leave. It stops once this, or what was sent, is dropped.
    leave: oneshot::Sender<LeaveWait>,
}

/// Closes when the caller of `leave` has stopped waiting.
type LeaveWait = oneshot::Receiver<()>;

impl Worker {
    pub(super) fn start(feed: &Feed, dataset: Dataset, is_endless: bool) -> Result<Self> {
        if is_endless && dataset.splits == 0 {
            return Err(Error::Invalid("an endless feed needs at least one split".into()));
        }
        let liveness = Liveness::new(&feed.node);
        let listener = Listener::open(feed, liveness.clone())?;
        let listed = feed.listed.to_vec();
        let splits = dataset.splits as u64;
        let rank = feed.node.rank();
        let spec = FeedSpec { listed, splits, is_endless };
        let (commands, inbox) = mpsc::unbounded_channel();
        let ledger_server = LedgerServer::new(feed, &liveness, spec.clone());
        let context = Arc::new(WorkerContext { rank, spec, dataset, is_leaving: false.into() });
        let server = Arc::new(Server {
            feed: feed.clone(),
            ledger_server,
            jobs: Jobs::new(&context, &commands).into(),
            context,
            commands,
            worker_id: watch::Sender::new(None),
            trainers: watch::Sender::new(()),
        });
        let worker_id = server.worker_id.subscribe();
        let (leave, order) = oneshot::channel();
        let thread = std::thread::Builder::new().name("railcast-feed".into());
        let started = thread.spawn(move || server.run(listener, inbox, order));
        started.map_err(|error| Error::os("start a feed's thread", error))?;
        Ok(Self { feed: feed.clone(), worker_id, leave })
    }

    /// Waits until trainers can find this worker, which one that is not listed may want to know.
    /// Fails if the first worker describes the feed differently. Dropping the future does nothing.
    pub fn ready(&self) -> impl Future<Output = Result<()>> + use<> {
        let checked = self.feed.node.check();
        let mut worker_id = self.worker_id.clone();
        async move {
            checked?;
            let worker_id = worker_id.wait_for(Option::is_some).await.map_err(|_| Error::Closed)?;
            worker_id.clone().transpose().map(drop)
        }
    }

    /// Takes no more splits, waits until trainers have read those that it has started, and stops.
    /// A dynamic job that is being read loses nothing by that. Whatever else goes unread is
    /// [`cut_short`](super::Reader::cut_short). Dropping the future stops the worker at once.
    pub async fn leave(mut self) -> Result<()> {
        self.feed.node.check()?;
        let (_waiting, wait) = oneshot::channel();
        _ = self.leave.send(wait);
        while self.worker_id.changed().await.is_ok() {}
        Ok(())
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(&self.feed).finish()
    }
}

struct Server {
    feed: Feed,
    ledger_server: LedgerServer,
    context: Arc<WorkerContext>,
    worker_id: watch::Sender<Option<Result<WorkerId>>>,
    jobs: Mutex<Jobs>,
    commands: mpsc::UnboundedSender<Command>,
    /// Each trainer that is being served holds a receiver.
    trainers: watch::Sender<()>,
}

impl Server {
    fn run(
        self: Arc<Self>,
        listener: Listener,
        commands: mpsc::UnboundedReceiver<Command>,
        order: oneshot::Receiver<LeaveWait>,
    ) {
        // The future below gets a turn only once in this many of the tasks'. By default that is 61,
        // which with a task that is waiting for a peer would hold up each command for 3 ms.
        let runtime =
            tokio::runtime::Builder::new_current_thread().event_interval(1).enable_time().build();
        // Dropping the runtime drops its tasks, which closes their connections.
        runtime.expect("without I/O it needs nothing").block_on(async {
            tokio::select! {
                () = self.accept(listener) => {}
                () = recorder::run(&self.feed, &self.context.spec, &self.worker_id, commands) => {}
                () = self.await_end(order) => {}
            }
        });
    }

    async fn accept(self: &Arc<Self>, mut listener: Listener) {
        while let Ok(mut caller) = listener.accept().await {
            let server = self.clone();
            tokio::spawn(async move {
                match caller.recv().await {
                    Ok(Request::Subscribe(subscription)) => {
                        server.serve(caller, subscription).await
                    }
                    Ok(Request::Call(call)) => server.ledger_server.serve(caller, call).await,
                    Ok(Request::Ping) => {
                        caller.send(&());
                        // Closing first would discard that.
                        _ = caller.recv::<()>().await;
                    }
                    Err(_) => {}
                }
            });
        }
    }

    async fn await_end(&self, order: oneshot::Receiver<LeaveWait>) {
        let Ok(wait) = order.await else { return };
        self.context.is_leaving.store(true, Ordering::Relaxed);
        tokio::select! {
            () = self.drain() => {}
            _ = wait => {}
        }
    }

    /// Waits for the trainers, and then for the ledger to hear of the splits that they finished.
    async fn drain(&self) {
        self.trainers.closed().await;
        if self.worker_id.borrow().is_some() {
            let (reply, answer) = oneshot::channel();
            _ = self.commands.send(Command::Flush(reply));
            _ = answer.await;
        }
    }

    async fn serve(&self, mut trainer: Connection, subscription: Subscription) {
        let _presence = self.trainers.subscribe();
        let control = trainer.control();
        let admitted = self.admit(&subscription).await;
        control.send(&Control::Welcome);
        match admitted {
            Ok((job, mut place)) => {
                Stream::new(&job, &subscription, &mut trainer, &control).run(&mut place).await;
                self.jobs.lock().leave(&job, &place, subscription.is_named);
            }
            Err(refusal) => {
                let ending = Ending::Failed(portable(refusal));
                trainer.send(&Delivery::End { ending, skipped: 0 });
            }
        }
        control.send(&Control::Release);
        // Closing first would discard what was sent.
        while trainer.recv::<Reply>().await.is_ok() {}
    }

    async fn admit(&self, subscription: &Subscription) -> Result<(Arc<Job>, Place)> {
        let mut ids = self.worker_id.subscribe();
        let worker_id =
            ids.wait_for(Option::is_some).await.ok().and_then(|worker_id| worker_id.clone());
        if worker_id.transpose()? != Some(subscription.worker_id) {
            // The trainer is after an earlier process of this rank.
            return Err(FeedError::WorkerStopped { worker: self.context.rank }.into());
        }
        self.jobs.lock().join(subscription)
    }
}
