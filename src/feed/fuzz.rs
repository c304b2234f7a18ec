//! What workers and trainers make of arbitrary bytes from each other.

use super::{
    Options,
    ledger::Ledger,
    message::{Answer, Call, Control, Delivery, FeedSpec, Reply, Request, WorkerList},
    queue::BatchQueue,
};

/// Gives `input` to a trainer as an answer, and to a worker as a series of requests.
pub fn feed(mut input: &[u8]) {
    _ = postcard::from_bytes::<(Delivery, Vec<String>)>(input);
    _ = postcard::from_bytes::<(Control, Reply)>(input);
    if let Ok((Some(Ok(WorkerList { spec, .. })), last)) =
        postcard::from_bytes::<(Answer<WorkerList>, _)>(input)
    {
        let ticket = spec.lap(&Options::new().job_options, 0, last).next().unwrap_or(0);
        _ = (spec.split(ticket), spec.epoch(ticket));
    }

    let mut ledger = Ledger::new(FeedSpec { listed: vec![0, 1], splits: 3, is_endless: false });
    while let Ok((request, rest)) = postcard::take_from_bytes(input) {
        match request {
            Request::Subscribe(subscription) if subscription.check().is_ok() => {
                let mut queue = BatchQueue::new(&subscription.job_options);
                let mut cursor = queue.cursor(subscription.consumer);
                queue.push((), 1);
                queue.take(&mut cursor);
                queue.leave(&cursor, true);
            }
            Request::Call(Call::Enlist { rank, incarnation, .. }) => {
                _ = ledger.enlist(rank, incarnation)
            }
            Request::Call(Call::Open(opening)) => _ = ledger.open(&opening),
            Request::Call(Call::Record(job, entry)) => {
                _ = ledger.record(job, &entry);
                ledger.commit();
            }
            Request::Call(Call::PassToJoin { name, .. }) => _ = ledger.latest_pass(&name),
            Request::Call(Call::Copy { update, .. }) => _ = ledger.copy(update),
            Request::Subscribe(_) | Request::Call(_) | Request::Ping => {}
        }
        input = rest;
    }
}
