//! Shields the process's signal handlers from the libraries that libfabric pulls in.
//!
//! Debian's build links libinfinipath, whose constructor takes over Ctrl-C and every crash signal.

use std::{mem, ptr};

use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM, c_int, sigaction};

const COVETED: [c_int; 6] = [SIGINT, SIGILL, SIGABRT, SIGBUS, SIGSEGV, SIGTERM];

/// Runs `load`, then puts back the handlers from before it.
pub(crate) fn preserving_handlers<T>(load: impl FnOnce() -> T) -> T {
    let saved = COVETED.map(|signal| (signal, action(signal)));
    let loaded = load();
    for (signal, action) in saved {
        // SAFETY: the action is one that the kernel reported for this signal.
        unsafe { sigaction(signal, &action, ptr::null_mut()) };
    }
    loaded
}

fn action(signal: c_int) -> sigaction {
    // SAFETY: zeros are a valid `sigaction`, and a null new action changes nothing.
    unsafe {
        let mut action = mem::zeroed();
        sigaction(signal, ptr::null(), &mut action);
        action
    }
}
