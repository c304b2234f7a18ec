//! Tells a forked child from its parent without a system call, and keeps sockets from it.

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::{
        Once,
        atomic::{AtomicI32, AtomicU32, Ordering},
    },
};

use crate::{Error, Result};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// How many forks lie between the first process and the one that made this value.
#[derive(Clone, Copy)]
pub(crate) struct Generation(u32);

impl Generation {
    pub fn current() -> Self {
        extern "C" fn count() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static WATCH: Once = Once::new();
        // SAFETY: the handler only bumps an atomic, which a child of a threaded process may do.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count)) });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Fails in a child, where the parent's locks may be held by threads that do not exist.
    pub fn check(self) -> Result<()> {
        if self.0 == FORKS.load(Ordering::Relaxed) { Ok(()) } else { Err(Error::Forked) }
    }
}

/// The descriptors of all [`Uninherited`] sockets. A child can take no lock.
static UNINHERITED: [AtomicI32; 1024] = [const { AtomicI32::new(VACANT) }; _];
const VACANT: i32 = -1;

/// A socket that forked children do not keep open, so that it goes when its process does.
pub(crate) struct Uninherited {
    socket: OwnedFd,
    /// With the table full, children do keep it.
    slot: Option<&'static AtomicI32>,
}

impl Uninherited {
    pub fn new(socket: OwnedFd) -> Self {
        static WATCH: Once = Once::new();
        // SAFETY: the handler makes only calls that a child of a threaded process may make.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_in_child)) });
        let claim = |slot: &&AtomicI32| {
            slot.compare_exchange(VACANT, socket.as_raw_fd(), Ordering::SeqCst, Ordering::SeqCst)
                .is_ok()
        };
        Self { slot: UNINHERITED.iter().find(claim), socket }
    }
}

extern "C" fn close_in_child() {
    for socket in UNINHERITED.iter().map(|slot| slot.swap(VACANT, Ordering::SeqCst)) {
        if socket != VACANT {
            // SAFETY: it is open while it is in the table. Its owner is never dropped in a child,
            // which lacks the thread that shares it and leaks the node that it belongs to.
            unsafe { libc::close(socket) };
        }
    }
}

impl AsFd for Uninherited {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        if let Some(slot) = self.slot {
            slot.store(VACANT, Ordering::SeqCst);
        }
    }
}
