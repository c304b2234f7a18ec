//! Takes a worker's entries to the ledger, in order.

use tokio::sync::{mpsc, oneshot, watch};

use super::{
    Feed,
    book::{Change, Entry, Statement},
    desk::Desk,
    error::is_departure,
    ledger::{JobId, Seat},
    message::{Call, Shape},
};
use crate::Result;

pub(super) enum Errand {
    Record {
        job: JobId,
        entry: Entry,
        reply: Option<oneshot::Sender<Result<Statement>>>,
    },
    /// Answered once the earlier errands are done.
    Flush(oneshot::Sender<()>),
}

/// Records the changes to one worker's account in one job.
#[derive(Clone)]
pub(super) struct Recorder {
    pub job: JobId,
    pub seat: Seat,
    pub errands: mpsc::UnboundedSender<Errand>,
}

impl Recorder {
    pub fn tell(&self, change: Change) {
        self.send(change, None);
    }

    /// The answer fails to come if the worker has stopped.
    pub fn ask(&self, change: Change) -> oneshot::Receiver<Result<Statement>> {
        let (reply, answer) = oneshot::channel();
        self.send(change, Some(reply));
        answer
    }

    fn send(&self, change: Change, reply: Option<oneshot::Sender<Result<Statement>>>) {
        let entry = Entry::Worker(self.seat, change);
        _ = self.errands.send(Errand::Record { job: self.job, entry, reply });
    }
}

/// Enlists the worker, says which `seat` it has, and then runs its errands.
pub(super) async fn run(
    feed: &Feed,
    shape: &Shape,
    seat: &watch::Sender<Option<Result<Seat>>>,
    mut errands: mpsc::UnboundedReceiver<Errand>,
) {
    let (rank, incarnation) = (feed.node.rank(), feed.node.incarnation());
    let mut desk = Desk::new(feed);
    let enlist = || Call::Enlist { rank, incarnation, shape: shape.clone() };
    seat.send_replace(Some(call_any_ledger(feed, &mut desk, enlist).await));
    while let Some(errand) = errands.recv().await {
        match errand {
            Errand::Record { job, entry, reply } => {
                let record = || Call::Record(job, entry.clone());
                let statement = match entry {
                    Entry::Worker(_, Change::Start) => {
                        call_any_ledger(feed, &mut desk, record).await
                    }
                    _ => desk.call(record()).await,
                };
                if let Some(reply) = reply {
                    _ = reply.send(statement);
                }
            }
            Errand::Flush(reply) => _ = reply.send(()),
        }
    }
}

/// If the ledger is lost with all its keepers, turns to the one that their new processes begin.
async fn call_any_ledger<T: serde::de::DeserializeOwned>(
    feed: &Feed,
    desk: &mut Desk,
    call: impl Fn() -> Call,
) -> Result<T> {
    match desk.call(call()).await {
        Err(error) if is_departure(&error) => *desk = Desk::new(feed),
        answer => return answer,
    }
    desk.call(call()).await
}
