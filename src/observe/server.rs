//! A thread that answers the callers of a socket, one at a time.

use std::{io, os::fd::OwnedFd, sync::Arc, thread, time::Duration};

use rustix::{
    event::{PollFd, PollFlags, poll},
    net,
};

use crate::fork::Uninherited;

/// How long either end waits for the other.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

/// Dropping it ends the thread. That is not waited for, since it may be asking for the node's lock.
pub(super) struct Server(Arc<Uninherited>);

impl Server {
    pub fn start(
        name: &str,
        listener: impl Into<OwnedFd>,
        answer: impl Fn(OwnedFd) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let server = Self(Arc::new(Uninherited::new(listener.into())));
        let listener = server.0.clone();
        thread::Builder::new().name(name.into()).spawn(move || {
            while Arc::strong_count(&listener) > 1 {
                // A thread that waited in `accept` would hold a descriptor's number all the while.
                if poll(&mut [PollFd::new(&*listener, PollFlags::IN)], None)
                    == Err(rustix::io::Errno::INTR)
                {
                    continue;
                }
                match net::accept(&*listener) {
                    Ok(caller) => {
                        _ = rustix::io::fcntl_setfd(&caller, rustix::io::FdFlags::CLOEXEC);
                        _ = answer(caller);
                    }
                    Err(rustix::io::Errno::INVAL) => return,
                    // The process may be out of descriptors.
                    Err(_) => thread::sleep(PATIENCE),
                }
            }
        })?;
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = net::shutdown(&*self.0, net::Shutdown::Both);
    }
}
