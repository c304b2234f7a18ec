//! Lets go of a caller's array from any thread.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use pyo3::{ffi, prelude::*};

/// Smaller arrays can wait for the next call into this module.
const LARGE: usize = 1 << 20;

static IS_RELEASE_DUE: AtomicBool = AtomicBool::new(false);

/// Keeps an array alive. Without the GIL, dropping this can only queue the array's release. So for
/// a large one it asks the interpreter to see to the queue.
pub struct Owner {
    array: Option<Py<PyAny>>,
    len: usize,
}

impl Owner {
    pub fn new(array: Py<PyAny>, len: usize) -> Self {
        Self { array: Some(array), len }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.array = None;
        if self.len < LARGE || IS_RELEASE_DUE.swap(true, Relaxed) {
            return;
        }
        // SAFETY: neither call needs the GIL, and the second is made only to a live interpreter.
        let is_queued = unsafe {
            ffi::Py_IsInitialized() != 0
                && ffi::Py_AddPendingCall(Some(release), ptr::null_mut()) == 0
        };
        if !is_queued {
            IS_RELEASE_DUE.store(false, Relaxed);
        }
    }
}

extern "C" fn release(_: *mut c_void) -> c_int {
    IS_RELEASE_DUE.store(false, Relaxed);
    // Attaching releases what has been queued.
    Python::try_attach(|_| ());
    0
}
