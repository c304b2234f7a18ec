//! Arrays that stay registered between calls: because the caller asks, or as they are tracked.

use std::{collections::HashSet, time::Instant};

use parking_lot::Mutex;
use pyo3::{
    prelude::*,
    types::{PyTuple, PyWeakrefReference},
};
use railcast::{Node, Result, foreign};

use crate::{
    autograd::Destination,
    error::{self, OrRaise},
    memory::Allocation,
    numpy,
    operation::{SIGNAL_CHECK, Timeout, drop_without_gil, patience},
    storage::Hold,
    view::View,
};

/// It has none once it is closed.
#[pyclass(frozen)]
pub struct Registration(Mutex<Option<Registered>>);

struct Registered {
    /// It is dropped before the arrays.
    registration: foreign::Registration,
    _arrays: Vec<(View, bool)>,
}

impl Registration {
    /// Each array comes with whether it is writable.
    pub fn new(node: &Node, arrays: Vec<(View, bool)>) -> Result<Self> {
        let mut registration = foreign::Registration::new(node);
        let mut seen = HashSet::new();
        for (array, is_writable) in &arrays {
            let bytes = array.extent();
            // Tied weights are pinned once.
            if !seen.insert((bytes, is_writable)) {
                continue;
            }
            // SAFETY: the view keeps its memory where it is, and outlives the registration.
            unsafe {
                match Allocation::around(bytes) {
                    Some((memory, range)) => registration.add_pooled(&memory, range)?,
                    None => registration.add(bytes, *is_writable)?,
                }
            }
        }
        Ok(Self(Mutex::new(Some(Registered { registration, _arrays: arrays }))))
    }
}

#[pymethods]
impl Registration {
    /// Waits until the arrays are pinned.
    fn pin(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<()> {
        let (start, patience) = (Instant::now(), patience(timeout));
        loop {
            let turn = patience.saturating_sub(start.elapsed()).min(SIGNAL_CHECK);
            let is_pinned = py.detach(|| match &mut *self.0.lock() {
                Some(registered) => registered.registration.pin(turn),
                None => Err(railcast::Error::Invalid("the registration is closed".into())),
            });
            if is_pinned.or_raise()? {
                return Ok(());
            }
            py.check_signals()?;
            if start.elapsed() >= patience {
                return Err(error::timeout(py, patience, None, false));
            }
        }
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| *self.0.lock() = None);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(registered) = self.0.get_mut().take() {
            drop_without_gil(registered);
        }
    }
}

/// Has the cache follow the allocation that `bytes` lie in, if we can see its end.
///
/// `owner` is from `_storage.py`: a guard, or a pair of an array and its guard. This runs no Python
/// code, in which a Ctrl-C could be raised.
pub fn track(owner: &Bound<'_, PyAny>, bytes: *const [u8]) -> PyResult<()> {
    if let Ok(destination) = owner.cast_exact::<Destination>() {
        return track(destination.get().owner.bind(owner.py()), bytes);
    }
    let guard = match owner.cast_exact::<PyTuple>() {
        Ok(pair) => pair.get_item(1)?,
        Err(_) => owner.clone(),
    };
    if let Ok(hold) = guard.cast_exact::<Hold>() {
        hold.get().track(owner.py())?;
    } else if let Ok(reference) = guard.cast::<PyWeakrefReference>()
        && let Some(array) = reference.upgrade()
    {
        numpy::track(&array, bytes)?;
    }
    Ok(())
}
