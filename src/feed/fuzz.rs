//! What workers and trainers make of arbitrary bytes from each other.

use super::{
    Options,
    ledger::Ledger,
    message::{Answer, Call, Control, Delivery, Reply, Request, Roll, Shape},
    window::Window,
};

/// Gives `input` to a trainer as an answer, and to a worker as a series of requests.
pub fn feed(mut input: &[u8]) {
    _ = postcard::from_bytes::<(Delivery, Vec<String>)>(input);
    _ = postcard::from_bytes::<(Control, Reply)>(input);
    if let Ok((Some(Ok(Roll { shape, .. })), last)) =
        postcard::from_bytes::<(Answer<Roll>, _)>(input)
    {
        let ticket = shape.lap(&Options::new().terms, 0, last).next().unwrap_or(0);
        _ = (shape.split(ticket), shape.epoch(ticket));
    }

    let mut ledger = Ledger::new(Shape { listed: vec![0, 1], splits: 3, is_endless: false });
    while let Ok((request, rest)) = postcard::take_from_bytes(input) {
        match request {
            Request::Subscribe(subscription) if subscription.check().is_ok() => {
                let mut window = Window::new(&subscription.terms);
                let mut cursor = window.cursor(subscription.consumer);
                window.push((), 1);
                window.take(&mut cursor);
                window.leave(&cursor, true);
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
            Request::Call(Call::Copy { excerpt, .. }) => _ = ledger.copy(excerpt),
            Request::Subscribe(_) | Request::Call(_) | Request::Ping => {}
        }
        input = rest;
    }
}
