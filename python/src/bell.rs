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
    ear: UnixDatagram,
    rope: Arc<Rope>,
}

struct Rope {
    socket: UnixDatagram,
    due: Mutex<Vec<usize>>,
}

struct Ringer(Arc<Rope>, usize);

impl Wake for Ringer {
    fn wake(self: Arc<Self>) {
        let Self(rope, token) = &*self;
        let mut due = rope.due.lock();
        due.push(*token);
        if due.len() == 1 {
            // It fails only once the loop has gone.
            _ = rope.socket.send(&[0]);
        }
    }
}

impl Bell {
    pub fn waker(&self, token: usize) -> Waker {
        Arc::new(Ringer(self.rope.clone(), token)).into()
    }
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> PyResult<Self> {
        let (ear, socket) = UnixDatagram::pair()?;
        ear.set_nonblocking(true)?;
        Ok(Self { ear, rope: Arc::new(Rope { socket, due: Mutex::default() }) })
    }

    fn fileno(&self) -> RawFd {
        self.ear.as_raw_fd()
    }

    fn answer(&self) -> Vec<usize> {
        let mut due = self.rope.due.lock();
        _ = self.ear.recv(&mut [0]);
        std::mem::take(&mut due)
    }
}
