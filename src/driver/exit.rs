//! Shuts down the nodes that are still open when the process exits.
//!
//! `process::exit` runs no destructors. Without this, tensors whose sends had completed could be
//! lost, and libfabric would be unloaded under our threads.

use std::sync::{Arc, Once, Weak};

use parking_lot::Mutex;

use super::Driver;

static DRIVERS: Mutex<Vec<Weak<Driver>>> = Mutex::new(Vec::new());

pub(super) fn shut_down_at_exit(driver: &Arc<Driver>) {
    static REGISTER: Once = Once::new();
    // SAFETY: the handler is a plain function that takes no arguments and does not unwind.
    REGISTER.call_once(|| _ = unsafe { libc::atexit(shut_down_all) });
    let mut drivers = DRIVERS.lock();
    drivers.retain(|driver| driver.strong_count() > 0);
    drivers.push(Arc::downgrade(driver));
}

extern "C" fn shut_down_all() {
    // Not `lock`: in a forked child, the holder may be a thread that does not exist.
    let drivers = DRIVERS.try_lock().map(|drivers| drivers.clone()).unwrap_or_default();
    drivers.iter().filter_map(Weak::upgrade).for_each(|driver| driver.shut_down());
}
