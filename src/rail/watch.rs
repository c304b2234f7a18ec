//! What a sleeper waits on.

use std::{
    ffi::c_int,
    os::fd::{AsFd, AsRawFd},
    time::Duration,
};

/// Descriptors, by number, so that a sleeper need not hold the rails. If one is closed meanwhile
/// it may wake for nothing, or miss what follows: whoever uses a rail must wake its sleeper.
#[derive(Default)]
pub(crate) struct Watch(pub(super) Vec<libc::pollfd>);

impl Watch {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn add(&mut self, readable: impl AsFd) {
        let fd = readable.as_fd().as_raw_fd();
        self.0.push(libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
    }

    /// Sleeps until a descriptor is ready or a signal comes, and says whether either has.
    pub fn wait(&mut self, limit: Duration) -> bool {
        let (start, count) = (self.0.as_mut_ptr(), self.0.len() as libc::nfds_t);
        #[cfg(linux)]
        // SAFETY: the vector has the length given, and only its `revents` are written.
        let ready: c_int = unsafe {
            let (tv_sec, tv_nsec) = (limit.as_secs() as _, limit.subsec_nanos() as _);
            libc::ppoll(start, count, &libc::timespec { tv_sec, tv_nsec }, std::ptr::null())
        };
        #[cfg(not(linux))]
        // SAFETY: as above.
        let ready = unsafe { libc::poll(start, count, limit.as_micros().div_ceil(1000) as c_int) };
        ready != 0
    }

    /// Whether the descriptor that was added last ended the wait.
    pub fn is_last_ready(&self) -> bool {
        self.0.last().is_some_and(|last| last.revents != 0)
    }
}
