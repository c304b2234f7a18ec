//! Tells a forked child from its parent, without a system call.

use std::sync::{
    Once,
    atomic::{AtomicU32, Ordering},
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
