//! Tells the registration cache when a NumPy array's allocation is freed or resized.
//!
//! A weak reference would tell us of the first, but NumPy refuses to resize an array that has one.
//! An array frees its data through a memory handler of its own (NEP 49), so we put one in its
//! place that tells the cache and then calls the original.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    ptr,
};

use parking_lot::Mutex;
use pyo3::{ffi, prelude::*};
use railcast::foreign::Tracked;

const CAPSULE_NAME: &CStr = c"mem_handler";
/// `NPY_ARRAY_OWNDATA`.
const OWNS_DATA: c_int = 4;

/// NumPy's `PyArrayObject_fields`. It has been like this since 1.22.
#[repr(C)]
struct ArrayObject {
    _head: ffi::PyObject,
    data: *mut c_void,
    _dimensions: c_int,
    _shape_strides_base_and_dtype: [usize; 4],
    flags: c_int,
    _weak_references_and_buffer_info: [usize; 2],
    /// A capsule of a [`Handler`], or null.
    handler: *mut ffi::PyObject,
}

/// Version 1 of NumPy's `PyDataMem_Handler`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Handler {
    name: [c_char; 127],
    version: u8,
    context: *mut c_void,
    malloc: unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void,
    calloc: unsafe extern "C" fn(*mut c_void, usize, usize) -> *mut c_void,
    realloc: unsafe extern "C" fn(*mut c_void, *mut c_void, usize) -> *mut c_void,
    free: unsafe extern "C" fn(*mut c_void, *mut c_void, usize),
}

/// One array's handler. Its capsule owns it, and it is its own functions' context.
#[repr(C)]
struct Interceptor {
    /// First, since NumPy takes the capsule's pointer for a handler.
    ours: Handler,
    original: Handler,
    /// The capsule of the original, of which we own a reference.
    original_capsule: *mut ffi::PyObject,
    /// The array's data by address, if that is tracked. NumPy may use the handler for other memory.
    tracked: Mutex<Option<(usize, Tracked)>>,
}

/// Tracks the data of `array`, if it is a NumPy array that owns that, and `bytes` lie in it.
pub fn track(array: &Bound<'_, PyAny>, bytes: *const [u8]) -> PyResult<()> {
    let ndarray = array.py().import("numpy")?.getattr("ndarray")?;
    let object_size: usize = ndarray.getattr("__basicsize__")?.extract()?;
    if object_size != size_of::<ArrayObject>() {
        return Ok(());
    }
    // This fails for any other type, and passes over what a subclass calls `nbytes`.
    let len: usize = ndarray.getattr("nbytes")?.call_method1("__get__", (array,))?.extract()?;
    // SAFETY: the object is at least that large, and we hold the GIL.
    let &ArrayObject { data, flags, .. } = unsafe { &*array.as_ptr().cast::<ArrayObject>() };
    // These also show that the fields are where we expect them.
    let has_bytes = data.addr() <= bytes.addr() && bytes.addr() + bytes.len() <= data.addr() + len;
    if !has_bytes || flags & OWNS_DATA == 0 {
        return Ok(());
    }
    // SAFETY: the type and its layout have been checked.
    let Some(interceptor) = (unsafe { intercept(array)? }) else { return Ok(()) };
    interceptor.tracked.lock().get_or_insert_with(|| {
        // SAFETY: NumPy frees and moves the data only through the handler, which drops this first.
        (data.addr(), unsafe { Tracked::new(ptr::slice_from_raw_parts(data.cast(), len)) })
    });
    Ok(())
}

/// The array's interceptor, which is installed unless it has been. There is none for an array
/// whose data came from elsewhere than a handler that we know.
///
/// # Safety
/// `array` must be an [`ArrayObject`].
unsafe fn intercept<'a>(array: &'a Bound<'_, PyAny>) -> PyResult<Option<&'a Interceptor>> {
    // SAFETY: the caller's promise. A capsule of this name holds a handler, and one whose context
    // is our mark is ours. The array keeps its capsule, and the GIL keeps others from the array.
    unsafe {
        let slot = &raw mut (*array.as_ptr().cast::<ArrayObject>()).handler;
        let original_capsule = *slot;
        if ffi::PyCapsule_IsValid(original_capsule, CAPSULE_NAME.as_ptr()) == 0 {
            return Ok(None);
        }
        let handler = ffi::PyCapsule_GetPointer(original_capsule, CAPSULE_NAME.as_ptr());
        if ffi::PyCapsule_GetContext(original_capsule) == mark() {
            return Ok(Some(&*handler.cast()));
        }
        let original = *handler.cast::<Handler>();
        if original.version != 1 {
            return Ok(None);
        }
        let ours = Handler { malloc, calloc, realloc, free, ..original };
        let tracked = Mutex::new(None);
        let interceptor =
            Box::into_raw(Box::new(Interceptor { ours, original, original_capsule, tracked }));
        (*interceptor).ours.context = interceptor.cast();
        let capsule = ffi::PyCapsule_New(interceptor.cast(), CAPSULE_NAME.as_ptr(), Some(destroy));
        if capsule.is_null() {
            drop(Box::from_raw(interceptor));
            return Err(PyErr::fetch(array.py()));
        }
        ffi::PyCapsule_SetContext(capsule, mark());
        // The array's reference to the original passes to the interceptor.
        *slot = capsule;
        Ok(Some(&*interceptor))
    }
}

/// An address that tells our capsules from others.
fn mark() -> *mut c_void {
    static MARK: u8 = 0;
    (&raw const MARK).cast_mut().cast()
}

impl Interceptor {
    /// Stops tracking the array's data, if that is what NumPy is about to free or move.
    fn untrack(&self, data: *mut c_void) {
        drop(self.tracked.lock().take_if(|(address, _)| *address == data.addr()));
    }
}

unsafe extern "C" fn malloc(context: *mut c_void, len: usize) -> *mut c_void {
    // SAFETY: NumPy passes the handler's context, and the original gets the call that it would have.
    unsafe {
        let original = &(*context.cast::<Interceptor>()).original;
        (original.malloc)(original.context, len)
    }
}

unsafe extern "C" fn calloc(context: *mut c_void, count: usize, width: usize) -> *mut c_void {
    // SAFETY: as in `malloc`.
    unsafe {
        let original = &(*context.cast::<Interceptor>()).original;
        (original.calloc)(original.context, count, width)
    }
}

unsafe extern "C" fn realloc(context: *mut c_void, data: *mut c_void, len: usize) -> *mut c_void {
    // SAFETY: as in `malloc`.
    unsafe {
        let interceptor = &*context.cast::<Interceptor>();
        interceptor.untrack(data);
        (interceptor.original.realloc)(interceptor.original.context, data, len)
    }
}

unsafe extern "C" fn free(context: *mut c_void, data: *mut c_void, len: usize) {
    // SAFETY: as in `malloc`.
    unsafe {
        let interceptor = &*context.cast::<Interceptor>();
        interceptor.untrack(data);
        (interceptor.original.free)(interceptor.original.context, data, len);
    }
}

unsafe extern "C" fn destroy(capsule: *mut ffi::PyObject) {
    // SAFETY: Python calls this once, with the GIL, for a capsule that `intercept` made.
    unsafe {
        let pointer = ffi::PyCapsule_GetPointer(capsule, CAPSULE_NAME.as_ptr());
        let interceptor = Box::from_raw(pointer.cast::<Interceptor>());
        ffi::Py_DecRef(interceptor.original_capsule);
    }
}
