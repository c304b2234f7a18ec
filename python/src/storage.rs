//! Keeps a PyTorch tensor's allocation alive, even if its storage is freed or moved meanwhile.
//!
//! A reference to a storage does not do that: `resize_` and `share_memory_` free the allocation
//! under it. What PyTorch offers instead changes the tensor. `numpy()` forbids resizing for good,
//! and a lazy clone moves the tensor at its next write.
//!
//! So while a [`Hold`] lives, the storage's deleter is replaced with one that puts off the freeing.
//! The storage works as ever, and is left as it was found.

use std::{
    collections::BTreeMap,
    ffi::c_void,
    ptr,
    sync::atomic::{
        AtomicPtr,
        Ordering::{AcqRel, Acquire},
    },
};

use parking_lot::Mutex;
use pyo3::prelude::*;

type Deleter = unsafe extern "C" fn(*mut c_void);

/// How `c10::StorageImpl` begins. `_storage.py` checks that on a storage of its own, before it
/// makes any hold.
#[repr(C)]
struct StorageImpl {
    _vtable: usize,
    _reference_counts: u64,
    _data: usize,
    deleter: AtomicPtr<()>,
    /// The deleter's argument, which names the allocation.
    context: AtomicPtr<c_void>,
}

/// An allocation whose deleter has been replaced.
struct Held {
    deleter: Deleter,
    holds: usize,
    /// Whether PyTorch has let go of it.
    is_released: bool,
}

/// By context.
static HELD: Mutex<BTreeMap<usize, Held>> = Mutex::new(BTreeMap::new());

/// Keeps the allocation that a storage had when this was made.
#[pyclass(frozen)]
pub struct Hold {
    _storage: Py<PyAny>,
    /// Of the storage's [`StorageImpl`].
    address: usize,
    context: usize,
}

#[pymethods]
impl Hold {
    /// `address` is the `_cdata` of `storage`.
    #[new]
    fn new(storage: Py<PyAny>, address: usize) -> Self {
        let mut hold = Self { _storage: storage, address, context: 0 };
        let mut all = HELD.lock();
        hold.context = hold.storage().context.load(Acquire).expose_provenance();
        // With no context, the storage does not own its bytes and frees nothing.
        if hold.context != 0 {
            let held = all.entry(hold.context).or_insert_with(|| {
                let deleter = hold.storage().deleter.swap(release as *mut (), AcqRel);
                // SAFETY: PyTorch keeps a function of this type there, and never null.
                let deleter = unsafe { std::mem::transmute::<*mut (), Deleter>(deleter) };
                Held { deleter, holds: 0, is_released: false }
            });
            held.holds += 1;
        }
        hold
    }
}

impl Hold {
    fn storage(&self) -> &StorageImpl {
        // SAFETY: our reference to the Python object keeps the C++ one, which begins like this.
        unsafe { &*ptr::with_exposed_provenance(self.address) }
    }

    /// Fails if the allocation has passed to another owner, such as a lazy clone. That will call
    /// [`release`] in its time.
    fn restore(&self, deleter: Deleter) -> bool {
        let (storage, ours) = (self.storage(), release as *mut ());
        storage.context.load(Acquire).addr() == self.context
            && storage.deleter.compare_exchange(ours, deleter as *mut (), AcqRel, Acquire).is_ok()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut all = HELD.lock();
        let Some(held) = all.get_mut(&self.context) else { return };
        held.holds -= 1;
        if held.holds > 0 {
            return;
        }
        if held.is_released {
            drop(all);
            free(self.context);
        } else if self.restore(held.deleter) {
            all.remove(&self.context);
        }
    }
}

/// The deleter of a held allocation. PyTorch calls it on any thread, with or without the GIL.
extern "C" fn release(context: *mut c_void) {
    let mut all = HELD.lock();
    let Some(held) = all.get_mut(&context.addr()) else { return };
    held.is_released = true;
    if held.holds == 0 {
        drop(all);
        free(context.addr());
    }
}

/// It runs the deleter without the lock, since that may take the GIL or free other storages.
fn free(context: usize) {
    let held = HELD.lock().remove(&context);
    if let Some(Held { deleter, .. }) = held {
        // SAFETY: this is the call that PyTorch would have made, and the entry's removal makes it
        // the only one.
        unsafe { deleter(ptr::with_exposed_provenance_mut(context)) };
    }
}
