//! Keeps a PyTorch tensor's allocation alive, even if its storage is freed or moved meanwhile.
//!
//! A reference to a storage does not do that: `resize_` and `share_memory_` free the allocation
//! under it. What PyTorch offers instead changes the tensor. `numpy()` forbids resizing for good,
//! and a lazy clone moves the tensor at its next write.
//!
//! So while a [`Hold`] lives, the storage's deleter is replaced with one that puts off the freeing.
//! The storage works as ever, and is left as it was found, unless it is [tracked](Hold::track):
//! then our deleter stays, to tell the registration cache when the allocation ends.
//!
//! A storage that must keep its own deleter gets a [`ResizeGuard`] instead.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    ffi::{c_int, c_void},
    ptr,
    sync::{
        Mutex, MutexGuard, Once, PoisonError,
        atomic::{
            AtomicBool, AtomicPtr,
            Ordering::{AcqRel, Acquire, Release},
        },
    },
};

use pyo3::prelude::*;
use railcast::foreign::Tracked;

type Deleter = unsafe extern "C" fn(*mut c_void);

/// How `c10::StorageImpl` begins. `_storage.py` checks that on a storage of its own, before it
/// makes any hold.
#[repr(C)]
struct StorageImpl {
    _vtable: usize,
    _reference_counts: u64,
    data: usize,
    deleter: AtomicPtr<()>,
    /// The deleter's argument, which names the allocation.
    context: AtomicPtr<c_void>,
    _device: u64,
    _len: u64,
    _is_len_symbolic: u8,
    is_resizable: AtomicBool,
}

/// An allocation whose deleter has been replaced.
struct Intercepted {
    deleter: Deleter,
    holds: usize,
    /// Whether PyTorch has let go of it.
    is_released: bool,
    tracked: Option<Tracked>,
}

/// By context.
type Allocations = BTreeMap<usize, Intercepted>;

/// The standard library's lock, since a fork holds it. Its holder takes no other.
static INTERCEPTED: Mutex<Allocations> = Mutex::new(BTreeMap::new());

/// How many [`ResizeGuard`]s each storage has that was resizable, by address. It is used only under
/// the GIL, which a fork holds.
static GUARDED: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

thread_local! {
    static HELD_FOR_FORK: RefCell<Option<MutexGuard<'static, Allocations>>> =
        const { RefCell::new(None) };
}

fn intercepted() -> MutexGuard<'static, Allocations> {
    INTERCEPTED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn guarded() -> MutexGuard<'static, BTreeMap<usize, usize>> {
    GUARDED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// PyTorch frees tensors without the GIL, so a child could otherwise find the lock held for ever.
fn lock_across_forks() {
    unsafe extern "C" {
        fn pthread_atfork(
            before: extern "C" fn(),
            in_parent: extern "C" fn(),
            in_child: extern "C" fn(),
        ) -> c_int;
    }
    extern "C" fn lock() {
        _ = HELD_FOR_FORK.try_with(|guard| guard.replace(Some(intercepted())));
    }
    extern "C" fn unlock() {
        _ = HELD_FOR_FORK.try_with(RefCell::take);
    }
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        // SAFETY: the handlers do not unwind, and the child's waits for nothing.
        unsafe { pthread_atfork(lock, unlock, unlock) };
    });
}

/// Keeps the allocation that a storage had when this was made.
#[pyclass(frozen)]
pub struct Hold {
    storage: Py<PyAny>,
    /// Of the storage's [`StorageImpl`].
    address: usize,
    context: usize,
    usual_deleter: usize,
}

#[pymethods]
impl Hold {
    /// `address` is the `_cdata` of `storage`, and `usual_deleter` that of PyTorch's own allocator.
    #[new]
    fn new(storage: Py<PyAny>, address: usize, usual_deleter: usize) -> Self {
        lock_across_forks();
        let mut hold = Self { storage, address, context: 0, usual_deleter };
        let mut all = intercepted();
        hold.context = hold.storage_impl().context.load(Acquire).expose_provenance();
        // With no context, the storage does not own its bytes and frees nothing.
        if hold.context != 0 {
            let allocation = all.entry(hold.context).or_insert_with(|| {
                let deleter = hold.storage_impl().deleter.swap(release as *mut (), AcqRel);
                // SAFETY: PyTorch keeps a function of this type there, and never null.
                let deleter = unsafe { std::mem::transmute::<*mut (), Deleter>(deleter) };
                Intercepted { deleter, holds: 0, is_released: false, tracked: None }
            });
            allocation.holds += 1;
        }
        hold
    }
}

impl Hold {
    /// Tracks the allocation for the rest of its life, if it has the usual deleter. Any other may
    /// leave the bytes to an owner that we cannot see.
    pub fn track(&self, py: Python<'_>) -> PyResult<()> {
        let len = self.storage.call_method0(py, "nbytes")?.extract(py)?;
        let is_trackable = |allocation: &Intercepted| {
            allocation.deleter as usize == self.usual_deleter && allocation.tracked.is_none()
        };
        let has_moved = self.storage_impl().data != self.context;
        if has_moved || !intercepted().get(&self.context).is_some_and(is_trackable) {
            return Ok(());
        }
        let bytes = ptr::slice_from_raw_parts(ptr::with_exposed_provenance(self.context), len);
        // SAFETY: only `free` frees the allocation, and it drops this first.
        let tracked = unsafe { Tracked::new(bytes) };
        // The GIL has kept others from tracking it meanwhile.
        intercepted().get_mut(&self.context).expect("we hold it").tracked = Some(tracked);
        Ok(())
    }

    fn storage_impl(&self) -> &StorageImpl {
        // SAFETY: our reference to the Python object keeps the C++ one, which begins like this.
        unsafe { &*ptr::with_exposed_provenance(self.address) }
    }

    /// Fails if the allocation has passed to another owner, such as a lazy clone. That will call
    /// [`release`] in its time.
    fn restore(&self, deleter: Deleter) -> bool {
        let (storage, ours) = (self.storage_impl(), release as *mut ());
        storage.context.load(Acquire).addr() == self.context
            && storage.deleter.compare_exchange(ours, deleter as *mut (), AcqRel, Acquire).is_ok()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut all = intercepted();
        let Some(allocation) = all.get_mut(&self.context) else { return };
        allocation.holds -= 1;
        if allocation.holds > 0 {
            return;
        }
        if allocation.is_released {
            drop(all);
            free(self.context);
        } else if allocation.tracked.is_none() && self.restore(allocation.deleter) {
            all.remove(&self.context);
        }
    }
}

/// Has PyTorch refuse to resize a storage, other than through [`resize`](Self::resize).
#[pyclass(frozen)]
pub struct ResizeGuard {
    storage: Py<PyAny>,
    /// Of the storage's [`StorageImpl`].
    address: usize,
}

#[pymethods]
impl ResizeGuard {
    /// `address` is the `_cdata` of `storage`.
    #[new]
    fn new(storage: Py<PyAny>, address: usize) -> Self {
        let guard = Self { storage, address };
        let mut all = guarded();
        if guard.is_resizable().swap(false, AcqRel) || all.contains_key(&address) {
            *all.entry(address).or_default() += 1;
        }
        guard
    }

    /// The storage's own `resize_`. The caller has made a [`Hold`].
    fn resize<'py>(&self, size: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let storage = self.storage.bind(size.py());
        self.is_resizable().store(guarded().contains_key(&self.address), Release);
        let resized = storage.get_type().call_method1("resize_", (storage, size));
        self.is_resizable().store(false, Release);
        resized
    }
}

impl ResizeGuard {
    fn is_resizable(&self) -> &AtomicBool {
        // SAFETY: our reference to the Python object keeps the C++ one, which begins like this.
        unsafe { &(*ptr::with_exposed_provenance::<StorageImpl>(self.address)).is_resizable }
    }
}

impl Drop for ResizeGuard {
    fn drop(&mut self) {
        let mut all = guarded();
        let Some(guards) = all.get_mut(&self.address) else { return };
        *guards -= 1;
        if *guards == 0 {
            all.remove(&self.address);
            self.is_resizable().store(true, Release);
        }
    }
}

/// The deleter of an intercepted allocation. PyTorch calls it on any thread, with or without the GIL.
extern "C" fn release(context: *mut c_void) {
    let mut all = intercepted();
    let Some(allocation) = all.get_mut(&context.addr()) else { return };
    allocation.is_released = true;
    if allocation.holds == 0 {
        drop(all);
        free(context.addr());
    }
}

/// It runs the deleter without the lock, since that may take the GIL or free other storages.
fn free(context: usize) {
    let allocation = intercepted().remove(&context);
    if let Some(Intercepted { deleter, tracked, .. }) = allocation {
        drop(tracked);
        // SAFETY: this is the call that PyTorch would have made, and the entry's removal makes it
        // the only one.
        unsafe { deleter(ptr::with_exposed_provenance_mut(context)) };
    }
}
