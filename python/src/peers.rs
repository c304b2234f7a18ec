//! Waiting for peers that come and go.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;
use pyo3::prelude::*;
use railcast::{Rank, Result};

use crate::operation::{Operation, Undo};

type Queue = Arc<Mutex<VecDeque<Rank>>>;

/// The news that interrupted calls had already taken.
#[derive(Default)]
pub struct PutBack {
    pub arrivals: Queue,
    pub departures: Queue,
}

/// Waits for the `next` arrival or departure, unless one has been put back.
pub fn news(
    put_back: &Queue,
    next: impl Future<Output = Result<Rank>> + Send + 'static,
) -> Operation {
    let put_back = put_back.clone();
    let news = async move {
        let earlier = put_back.lock().pop_front();
        let news = match earlier {
            Some(rank) => Ok(rank),
            None => next.await,
        };
        let undo = news.as_ref().ok().map(|&rank| -> Undo {
            Box::new(move |_| {
                put_back.lock().push_front(rank);
                Ok(())
            })
        });
        (news, undo)
    };
    Operation::undoable(news).going_on(false)
}

/// Runs `work` on a thread with a tokio runtime, until it ends or the operation is given up.
pub fn with_runtime<T>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> PyResult<Operation>
where
    T: for<'py> IntoPyObject<'py> + Send + 'static,
{
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (mut sender, receiver) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().name("railcast-dial".into()).spawn(move || {
        runtime.block_on(async {
            let result = tokio::select! {
                result = work => result,
                () = sender.closed() => return,
            };
            _ = sender.send(result);
        });
    })?;
    Ok(Operation::new(async { receiver.await.unwrap_or(Err(railcast::Error::Closed)) })
        .going_on(false))
}
