//! A worker: a thread that answers trainers and other workers, whatever its program is doing.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt,
    sync::{Arc, atomic::Ordering},
};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};

use super::{
    Feed,
    connection::{Connection, Receipt},
    door::Door,
    error::portable,
    job::{Errand, Hold, Job, Next, Recipe, Workshop},
    keeper::{Desk, Keeper},
    ledger::{Entry, JobId, Seat},
    message::{Call, Delivery, Ending, Request, Shape, Subscription},
    unique,
    window::Cursor,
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
        let door = Door::open(feed)?;
        let (listed, splits) = (feed.listed.to_vec(), recipe.splits as u64);
        let (rank, shape) = (feed.node.rank(), Shape { listed, splits, is_endless });
        let (errands, inbox) = mpsc::unbounded_channel();
        let server = Arc::new(Server {
            feed: feed.clone(),
            keeper: Keeper::new(feed, shape.clone()),
            workshop: Arc::new(Workshop { rank, shape, recipe, errands, is_leaving: false.into() }),
            seat: watch::Sender::new(None),
            named_jobs: Mutex::default(),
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
    /// A dynamic job that has a trainer loses nothing by that, as long as one of the first four
    /// listed workers stays. Dropping the future stops the worker at once.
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
    /// These outlive their trainers, so that one which comes late repeats nothing.
    named_jobs: Mutex<BTreeMap<JobId, Arc<Job>>>,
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
        let runtime = tokio::runtime::Builder::new_current_thread().event_interval(1).build();
        // Dropping the runtime drops its tasks, which closes their connections.
        runtime.expect("without I/O it needs nothing").block_on(async {
            tokio::select! {
                () = self.accept(door) => {}
                () = self.run_errands(errands) => {}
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
                    Err(_) => {}
                }
            });
        }
    }

    /// Enlists, and then takes the jobs' entries to the ledger, in order.
    async fn run_errands(&self, mut errands: mpsc::UnboundedReceiver<Errand>) {
        let (rank, incarnation) = (self.feed.node.rank(), self.feed.node.incarnation());
        let (mut desk, shape) = (Desk::new(&self.feed), self.workshop.shape.clone());
        let seat = desk.call(Call::Enlist { rank, incarnation, shape }).await;
        self.seat.send_replace(Some(seat));
        while let Some((job, entry, reply)) = errands.recv().await {
            let statement = desk.call(Call::Record(job, entry)).await;
            _ = reply.map(|reply| reply.send(statement));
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
            // Errands run in order, and this one changes nothing.
            let (reply, answer) = oneshot::channel();
            _ = self.workshop.errands.send((JobId::Private(unique()), Entry::Forget, Some(reply)));
            _ = answer.await;
        }
    }

    async fn serve(&self, mut trainer: Connection, subscription: Subscription) {
        let _presence = self.trainers.subscribe();
        if subscription.terms.consumers.is_some() {
            trainer.send(&());
        }
        let ours =
            self.seat.subscribe().wait_for(Option::is_some).await.ok().and_then(|s| s.clone());
        let stream = match ours {
            Some(Ok(ours)) if ours == subscription.seat => self.admit(&subscription),
            Some(Err(refusal)) => Err(refusal),
            // The trainer is after an earlier process of this rank.
            _ => return,
        };
        let end = match stream {
            Ok(mut stream) => stream.run(&mut trainer, subscription.prefetch).await,
            Err(refusal) => Ok((Ending::Failed(portable(refusal)), 0)),
        };
        let Ok((ending, skipped)) = end else { return };
        trainer.send(&Delivery::End { ending, skipped });
        // Closing first would discard that.
        _ = trainer.recv::<()>().await;
    }

    fn admit(&self, subscription: &Subscription) -> Result<Stream> {
        subscription.check()?;
        let Subscription { job: ref id, terms, seat, consumer, .. } = *subscription;
        let start = || Arc::new(Job::start(&self.workshop, id.clone(), terms, seat));
        let job = match id {
            JobId::Private(_) => start(),
            JobId::Named(_) => {
                self.named_jobs.lock().entry(id.clone()).or_insert_with(start).clone()
            }
        };
        Ok(Stream { cursor: job.join(&terms, consumer)?, job, unread: VecDeque::new() })
    }
}

/// One trainer's share of a job's batches.
struct Stream {
    job: Arc<Job>,
    cursor: Cursor,
    /// The batches that it has been sent, and has yet to hand to its caller.
    unread: VecDeque<(Arc<Hold>, Receipt)>,
}

impl Stream {
    async fn run(&mut self, trainer: &mut Connection, prefetch: usize) -> Result<(Ending, u64)> {
        let end = loop {
            let has_room = self.unread.len() < prefetch;
            tokio::select! {
                biased;
                next = self.job.next(&mut self.cursor), if has_room => match next {
                    Next::Batch((tensors, hold), skipped) => {
                        let header = Delivery::Batch { ticket: hold.ticket, skipped };
                        self.unread.push_back((hold, trainer.send_with(&header, tensors)));
                    }
                    Next::End(ending, skipped) => break (ending, skipped),
                },
                read = trainer.recv::<()>() => {
                    read?;
                    self.unread.pop_front();
                }
            }
        };
        while !self.unread.is_empty() {
            trainer.recv::<()>().await?;
            self.unread.pop_front();
        }
        Ok(end)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.unread.iter().for_each(|(hold, _)| hold.cut_short());
        self.job.leave(&self.cursor);
    }
}
