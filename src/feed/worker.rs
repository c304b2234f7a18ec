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
    door::Door,
    errand::{self, Errand},
    error::portable,
    job::{Job, Place},
    jobs::Jobs,
    keeper::Keeper,
    ledger::Seat,
    liveness::Liveness,
    maker::{Recipe, Workshop},
    message::{Control, Delivery, Ending, Reply, Request, Shape, Subscription},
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
    seat: watch::Receiver<Option<Result<Seat>>>,
    /// Tells the thread to leave. It stops once this, or what was sent, is dropped.
    leave: oneshot::Sender<Patience>,
}

/// Closes when the caller of `leave` has stopped waiting.
type Patience = oneshot::Receiver<()>;

impl Worker {
    pub(super) fn start(feed: &Feed, recipe: Recipe, is_endless: bool) -> Result<Self> {
        if is_endless && recipe.splits == 0 {
            return Err(Error::Invalid("an endless feed needs at least one split".into()));
        }
        let liveness = Liveness::new(&feed.node);
        let door = Door::open(feed, liveness.clone())?;
        let (listed, splits) = (feed.listed.to_vec(), recipe.splits as u64);
        let (rank, shape) = (feed.node.rank(), Shape { listed, splits, is_endless });
        let (errands, inbox) = mpsc::unbounded_channel();
        let keeper = Keeper::new(feed, &liveness, shape.clone());
        let workshop = Arc::new(Workshop { rank, shape, recipe, is_leaving: false.into() });
        let server = Arc::new(Server {
            feed: feed.clone(),
            keeper,
            jobs: Jobs::new(&workshop, &errands).into(),
            workshop,
            errands,
            seat: watch::Sender::new(None),
            trainers: watch::Sender::new(()),
        });
        let (seat, (leave, order)) = (server.seat.subscribe(), oneshot::channel());
        let thread = std::thread::Builder::new().name("railcast-feed".into());
        let started = thread.spawn(move || server.run(door, inbox, order));
        started.map_err(|error| Error::os("start a feed's thread", error))?;
        Ok(Self { feed: feed.clone(), seat, leave })
    }

    /// Waits until trainers can find this worker, which one that is not listed may want to know.
    /// Fails if the first worker describes the feed differently. Dropping the future does nothing.
    pub fn ready(&self) -> impl Future<Output = Result<()>> + use<> {
        let (checked, mut seat) = (self.feed.node.check(), self.seat.clone());
        async move {
            checked?;
            let seat = seat.wait_for(Option::is_some).await.map_err(|_| Error::Closed)?;
            seat.clone().transpose().map(drop)
        }
    }

    /// Takes no more splits, waits until trainers have read those that it has started, and stops.
    /// A dynamic job that is being read loses nothing by that. Whatever else goes unread is
    /// [`cut_short`](super::Reader::cut_short). Dropping the future stops the worker at once.
    pub async fn leave(mut self) -> Result<()> {
        self.feed.node.check()?;
        let (_waiting, patience) = oneshot::channel();
        _ = self.leave.send(patience);
        while self.seat.changed().await.is_ok() {}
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
    keeper: Keeper,
    workshop: Arc<Workshop>,
    seat: watch::Sender<Option<Result<Seat>>>,
    jobs: Mutex<Jobs>,
    errands: mpsc::UnboundedSender<Errand>,
    /// Each trainer that is being served holds a receiver.
    trainers: watch::Sender<()>,
}

impl Server {
    fn run(
        self: Arc<Self>,
        door: Door,
        errands: mpsc::UnboundedReceiver<Errand>,
        order: oneshot::Receiver<Patience>,
    ) {
        // The future below gets a turn only once in this many of the tasks'. By default that is 61,
        // which with a task that is waiting for a peer would hold up each errand for 3 ms.
        let runtime =
            tokio::runtime::Builder::new_current_thread().event_interval(1).enable_time().build();
        // Dropping the runtime drops its tasks, which closes their connections.
        runtime.expect("without I/O it needs nothing").block_on(async {
            tokio::select! {
                () = self.accept(door) => {}
                () = errand::run(&self.feed, &self.workshop.shape, &self.seat, errands) => {}
                () = self.await_end(order) => {}
            }
        });
    }

    async fn accept(self: &Arc<Self>, mut door: Door) {
        while let Ok(mut caller) = door.accept().await {
            let server = self.clone();
            tokio::spawn(async move {
                match caller.recv().await {
                    Ok(Request::Subscribe(subscription)) => {
                        server.serve(caller, subscription).await
                    }
                    Ok(Request::Call(call)) => server.keeper.attend(caller, call).await,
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

    async fn await_end(&self, order: oneshot::Receiver<Patience>) {
        let Ok(patience) = order.await else { return };
        self.workshop.is_leaving.store(true, Ordering::Relaxed);
        tokio::select! {
            () = self.drain() => {}
            _ = patience => {}
        }
    }

    /// Waits for the trainers, and then for the ledger to hear of the splits that they finished.
    async fn drain(&self) {
        self.trainers.closed().await;
        if self.seat.borrow().is_some() {
            let (reply, answer) = oneshot::channel();
            _ = self.errands.send(Errand::Flush(reply));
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
        let mut seats = self.seat.subscribe();
        let seat = seats.wait_for(Option::is_some).await.ok().and_then(|seat| seat.clone());
        if seat.transpose()? != Some(subscription.seat) {
            // The trainer is after an earlier process of this rank.
            return Err(FeedError::WorkerStopped { worker: self.workshop.rank }.into());
        }
        self.jobs.lock().join(subscription)
    }
}
