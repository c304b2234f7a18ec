//! Takes a worker's entries to the ledger, in order.

use tokio::sync::{mpsc, oneshot, watch};

use super::{
    Feed,
    error::is_departure,
    job_state::{Change, Entry, JobStatus},
    ledger::{JobId, WorkerId},
    ledger_client::LedgerClient,
    message::{Call, FeedSpec},
};
use crate::Result;

pub(super) enum Command {
    Record {
        job: JobId,
        entry: Entry,
        reply: Option<oneshot::Sender<Result<JobStatus>>>,
    },
    /// Answered once the earlier commands are done.
    Flush(oneshot::Sender<()>),
}

/// Records the changes to one worker's progress record in one job.
#[derive(Clone)]
pub(super) struct Recorder {
    pub job: JobId,
    pub worker_id: WorkerId,
    pub commands: mpsc::UnboundedSender<Command>,
}

impl Recorder {
    pub fn tell(&self, change: Change) {
        self.send(change, None);
    }

    /// The answer fails to come if the worker has stopped.
    pub fn ask(&self, change: Change) -> oneshot::Receiver<Result<JobStatus>> {
        let (reply, answer) = oneshot::channel();
        self.send(change, Some(reply));
        answer
    }

    fn send(&self, change: Change, reply: Option<oneshot::Sender<Result<JobStatus>>>) {
        let entry = Entry::Worker(self.worker_id, change);
        _ = self.commands.send(Command::Record { job: self.job, entry, reply });
    }
}

/// Enlists the worker, publishes its `worker_id`, and then carries out its commands.
pub(super) async fn run(
    feed: &Feed,
    spec: &FeedSpec,
    worker_id: &watch::Sender<Option<Result<WorkerId>>>,
    mut commands: mpsc::UnboundedReceiver<Command>,
) {
    let rank = feed.node.rank();
    let incarnation = feed.node.incarnation();
    let mut client = LedgerClient::new(feed);
    let enlist = || Call::Enlist { rank, incarnation, spec: spec.clone() };
    worker_id.send_replace(Some(call_any_ledger(feed, &mut client, enlist).await));
    while let Some(command) = commands.recv().await {
        match command {
            Command::Record { job, entry, reply } => {
                let record = || Call::Record(job, entry.clone());
                let status = match entry {
                    Entry::Worker(_, Change::Start) => {
                        call_any_ledger(feed, &mut client, record).await
                    }
                    _ => client.call(record()).await,
                };
                if let Some(reply) = reply {
                    _ = reply.send(status);
                }
            }
            Command::Flush(reply) => {
                _ = reply.send(());
            }
        }
    }
}

/// If the ledger is lost with all its replicas, turns to the one that their new processes begin.
async fn call_any_ledger<T: serde::de::DeserializeOwned>(
    feed: &Feed,
    client: &mut LedgerClient,
    call: impl Fn() -> Call,
) -> Result<T> {
    match client.call(call()).await {
        Err(error) if is_departure(&error) => *client = LedgerClient::new(feed),
        answer => return answer,
    }
    client.call(call()).await
}
