//! The library's memory, as bytes that NumPy can wrap.

use std::{collections::BTreeMap, ops::Range};

use parking_lot::Mutex;
use pyo3::{prelude::*, types::PyDict};
use railcast::{
    DType, Tensor, TensorSet,
    foreign::{self, Lendable},
};

use crate::error::OrRaise;

/// By address, so that any view of one is known for what it is. It is used only under the GIL,
/// which a fork holds.
static ALLOCATIONS: Mutex<BTreeMap<usize, Lendable>> = Mutex::new(BTreeMap::new());

/// The memory of an array from `alloc`.
#[pyclass(frozen)]
pub struct Allocation(Lendable);

/// A contiguous tensor that has come.
#[pyclass(frozen)]
pub struct Received(pub Tensor);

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
        (range.end <= memory.bytes().len()).then(|| (memory.clone(), range))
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
    pub fn all(set: TensorSet) -> Vec<(String, Self)> {
        set.into_iter().map(|(name, tensor)| (name, Self(tensor))).collect()
    }
}

#[pymethods]
impl Received {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        array_interface(py, foreign::hand_over(&self.0).or_raise()?)
    }

    /// Its element type's index, its shape and its tag.
    fn describe(&self) -> (Option<usize>, Vec<usize>, u8) {
        let dtype = DType::ALL.iter().position(|&dtype| dtype == self.0.dtype());
        (dtype, self.0.shape().to_vec(), self.0.info().tag())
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
