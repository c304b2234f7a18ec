//! Wakes an event loop without the GIL, which the node's thread must never wait for.

use std::{
    os::{
        fd::{AsRawFd, RawFd},
        unix::net::UnixDatagram,
    },
    sync::Arc,
    task::{Wake, Waker},
};

use parking_lot::Mutex;
use pyo3::prelude::*;

/// A descriptor that is readable while some of the operations polled with it are due again.
#[pyclass(frozen)]
pub struct Bell {
    receiver: UnixDatagram,
    shared: Arc<Shared>,
}

struct Shared {
    sender: UnixDatagram,
    due: Mutex<Vec<usize>>,
}

struct OperationWaker {
    shared: Arc<Shared>,
    token: usize,
}

impl Wake for OperationWaker {
    fn wake(self: Arc<Self>) {
        let Self { shared, token } = &*self;
        let mut due = shared.due.lock();
        due.push(*token);
        if due.len() == 1 {
            // It fails only once the loop has gone.
            _ = shared.sender.send(&[0]);
        }
    }
}

impl Bell {
    pub fn waker(&self, token: usize) -> Waker {
        Arc::new(OperationWaker { shared: self.shared.clone(), token }).into()
    }
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> PyResult<Self> {
        let (receiver, sender) = UnixDatagram::pair()?;
        receiver.set_nonblocking(true)?;
        Ok(Self { receiver, shared: Arc::new(Shared { sender, due: Mutex::default() }) })
    }

    fn fileno(&self) -> RawFd {
        self.receiver.as_raw_fd()
    }

    fn answer(&self) -> Vec<usize> {
        let mut due = self.shared.due.lock();
        _ = self.receiver.recv(&mut [0]);
        std::mem::take(&mut due)
    }
}
