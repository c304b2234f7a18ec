//! The library's memory, as bytes that NumPy can wrap.

use std::{collections::BTreeMap, mem::MaybeUninit, ops::Range, ptr, slice};

use parking_lot::Mutex;
use pyo3::{
    ffi,
    prelude::*,
    types::{PyBytes, PyDict},
};
use railcast::{
    DType, Tensor, TensorSet,
    foreign::{self, Lendable, Tracked},
};

use crate::{
    error::OrRaise,
    view::{MIN_REGISTERED, SMALL_MESSAGE},
};

/// By address, so that any view of one is known for what it is. It is used only under the GIL,
/// which a fork holds.
static ALLOCATIONS: Mutex<BTreeMap<usize, Lendable>> = Mutex::new(BTreeMap::new());

/// The memory of an array from `alloc`.
#[pyclass(frozen)]
pub struct Allocation(Lendable);

/// A contiguous tensor that has come.
#[pyclass(frozen)]
pub struct Received {
    /// Lets it be passed on many times with one registration. It is dropped first.
    _tracked: Option<Tracked>,
    tensor: Tensor,
}

impl Allocation {
    pub fn new(memory: Lendable) -> Self {
        ALLOCATIONS.lock().insert(memory.bytes().addr(), memory.clone());
        Self(memory)
    }

    /// The allocation that `bytes` lie in, and where.
    pub fn around(bytes: *mut [u8]) -> Option<(Lendable, Range<usize>)> {
        let allocations = ALLOCATIONS.lock();
        let (base, memory) = allocations.range(..=bytes.addr()).next_back()?;
        let range = bytes.addr() - base..bytes.addr() - base + bytes.len();
        if range.end > memory.bytes().len() {
            return None;
        }
        Some((memory.clone(), range))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        ALLOCATIONS.lock().remove(&self.0.bytes().addr());
    }
}

#[pymethods]
impl Allocation {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        array_interface(py, self.0.bytes())
    }
}

impl Received {
    pub fn new(tensor: Tensor) -> Self {
        Self::tracked_from(SMALL_MESSAGE + 1, tensor)
    }

    pub fn all(set: TensorSet) -> Vec<(String, Self)> {
        let named = |(name, tensor)| (name, Self::tracked_from(MIN_REGISTERED, tensor));
        set.into_iter().map(named).collect()
    }

    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// The tensor is tracked if it has at least `min_len` bytes.
    fn tracked_from(min_len: usize, tensor: Tensor) -> Self {
        let mut tracked = None;
        if tensor.byte_len() >= min_len
            && let Ok(bytes) = tensor.as_bytes()
        {
            // SAFETY: the tensor keeps the bytes and is dropped last. If a fork remaps them, the
            // library itself tells the cache.
            tracked = Some(unsafe { Tracked::new(bytes) });
        }
        Self { _tracked: tracked, tensor }
    }
}

#[pymethods]
impl Received {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        array_interface(py, foreign::hand_over(&self.tensor).or_raise()?)
    }

    /// Its element type's index, its shape and its tag.
    fn describe(&self) -> (Option<usize>, Vec<usize>, u8) {
        let dtype = DType::ALL.iter().position(|&dtype| dtype == self.tensor.dtype());
        (dtype, self.tensor.shape().to_vec(), self.tensor.info().tag())
    }

    /// A copy of its bytes. A large one is made without the GIL.
    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let bytes = self.tensor.as_bytes().or_raise()?;
        if bytes.len() <= SMALL_MESSAGE {
            return Ok(PyBytes::new(py, bytes).into_any());
        }
        // SAFETY: given null, the call makes an object with room for that many bytes. Nobody else
        // has the object until we have filled it.
        unsafe {
            let object = ffi::PyBytes_FromStringAndSize(ptr::null(), bytes.len() as isize);
            let object = Bound::from_owned_ptr_or_err(py, object)?;
            let start = ffi::PyBytes_AsString(object.as_ptr()).cast::<MaybeUninit<u8>>();
            let room = slice::from_raw_parts_mut(start, bytes.len());
            py.detach(|| bytes.as_ptr().copy_to(room.as_mut_ptr().cast(), bytes.len()));
            Ok(object)
        }
    }
}

fn array_interface(py: Python<'_>, bytes: *const [u8]) -> PyResult<Bound<'_, PyDict>> {
    let interface = PyDict::new(py);
    interface.set_item(pyo3::intern!(py, "version"), 3)?;
    interface.set_item(pyo3::intern!(py, "typestr"), pyo3::intern!(py, "|u1"))?;
    interface.set_item(pyo3::intern!(py, "shape"), (bytes.len(),))?;
    interface.set_item(pyo3::intern!(py, "data"), (bytes.expose_provenance(), false))?;
    Ok(interface)
}
