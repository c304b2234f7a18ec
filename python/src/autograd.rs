//! Tells autograd of our writes, so that `backward` raises as it does after any write in place.
//!
//! A tensor is marked when an operation takes it, and again when the operation lets go of it,
//! however that comes about. One that is exposed is also marked for each batch that a peer writes.

use std::{
    ffi::{c_int, c_void},
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;
use pyo3::{ffi, prelude::*};
use railcast::{Tensor, foreign};

/// The owner in a view of a tensor that is to be filled.
#[pyclass(frozen)]
pub struct Destination {
    pub owner: Py<PyAny>,
    mark: Py<PyAny>,
    /// The argument for `mark`.
    tensors: Py<PyAny>,
}

/// A destination that an operation has. No Python code refers to this, so a traceback cannot keep
/// it, and have the tensor marked at some later time.
#[pyclass(frozen)]
pub struct Fill {
    destination: Py<Destination>,
    exposed: OnceLock<Arc<Exposed>>,
}

/// What keeps a view's bytes.
pub struct ViewOwner {
    pub object: Py<PyAny>,
    /// For a tensor that is to be filled. Whatever has the tensor on loan takes this.
    pub fill: Option<Py<Fill>>,
}

struct Exposed {
    destination: Py<Destination>,
    is_written: Arc<AtomicBool>,
}

/// It is used only under the GIL, which a fork holds.
static EXPOSED: Mutex<Vec<Weak<Exposed>>> = Mutex::new(Vec::new());
static ANY_IS_WRITTEN: AtomicBool = AtomicBool::new(false);

#[pymethods]
impl Destination {
    #[new]
    fn new(owner: Py<PyAny>, mark: Py<PyAny>, tensors: Py<PyAny>) -> Self {
        Self { owner, mark, tensors }
    }
}

impl Destination {
    fn mark(&self, py: Python<'_>) {
        // A destructor may run while an exception is on its way.
        let raised = PyErr::take(py);
        if let Err(error) = self.mark.call1(py, (&self.tensors,)) {
            error.write_unraisable(py, None);
        }
        if let Some(raised) = raised {
            raised.restore(py);
        }
    }
}

impl Drop for Fill {
    fn drop(&mut self) {
        // There is nobody to tell once the interpreter is ending.
        Python::try_attach(|py| self.destination.get().mark(py));
    }
}

impl FromPyObject<'_, '_> for ViewOwner {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let mut fill = None;
        if let Ok(destination) = object.cast_exact::<Destination>() {
            destination.get().mark(object.py());
            let destination = destination.to_owned().unbind();
            fill = Some(Py::new(object.py(), Fill { destination, exposed: OnceLock::new() })?);
        }
        Ok(Self { object: object.to_owned().unbind(), fill })
    }
}

/// Has peers' writes to `tensor`, which is lent for `fill`, mark its destination.
pub fn mark_each_write(py: Python<'_>, fill: &Py<Fill>, tensor: &Tensor) {
    let is_written = Arc::new(AtomicBool::new(false));
    let destination = fill.get().destination.clone_ref(py);
    let exposed = Arc::new(Exposed { destination, is_written: is_written.clone() });
    let mut all = EXPOSED.lock();
    all.retain(|exposed| exposed.strong_count() > 0);
    all.push(Arc::downgrade(&exposed));
    fill.get().exposed.get_or_init(|| exposed);
    // The node's thread cannot wait for the GIL, so it leaves the marking to the main thread.
    foreign::watch_writes(tensor, move || {
        is_written.store(true, SeqCst);
        // SAFETY: neither call needs the GIL, and the second needs only a running interpreter.
        unsafe {
            if !ANY_IS_WRITTEN.swap(true, SeqCst) && ffi::Py_IsInitialized() != 0 {
                ffi::Py_AddPendingCall(Some(mark_exposed_when_pending), std::ptr::null_mut());
            }
        }
    });
}

extern "C" fn mark_exposed_when_pending(_: *mut c_void) -> c_int {
    Python::try_attach(mark_exposed);
    0
}

/// Marks the exposed tensors that peers have written. Every wait ends with this, since the main
/// thread may be blocked, and the wait may have been for the news of those writes.
pub fn mark_exposed(py: Python<'_>) {
    if !ANY_IS_WRITTEN.load(SeqCst) {
        return;
    }
    ANY_IS_WRITTEN.store(false, SeqCst);
    let all = Vec::from_iter(EXPOSED.lock().iter().filter_map(Weak::upgrade));
    for exposed in all {
        if exposed.is_written.swap(false, SeqCst) {
            exposed.destination.get().mark(py);
        }
    }
}
