//! Ownership of libfabric's objects, and calls through their tables.

use std::ptr::{self, NonNull};

use crate::CallError;

/// Calls `function` in one of an object's tables, as the inline C function `name` would, and
/// checks the result.
macro_rules! call {
    ($name:literal, $object:expr, $table:ident.$function:ident($($argument:expr),*)) => {{
        let object = $object;
        match (*(*object).$table).$function {
            Some(function) => $crate::error::check($name, function(object.cast(), $($argument),*) as isize),
            None => Err($crate::CallError::new($name, libc::ENOSYS)),
        }
    }};
}
pub(crate) use call;

/// An open object, closed on drop. `T` is a `fid_*` struct, all of which start with a `fid`.
pub(crate) struct Fid<T>(NonNull<T>);

// SAFETY: every domain is opened with `FI_THREAD_SAFE`.
unsafe impl<T> Send for Fid<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Fid<T> {}

impl<T> Fid<T> {
    /// # Safety
    /// If `open` succeeds, it must have stored a new object through its argument. The result must
    /// be dropped before that object's parent, and after everything that is bound to it.
    pub unsafe fn open(
        open: impl FnOnce(*mut *mut T) -> Result<usize, CallError>,
    ) -> Result<Self, CallError> {
        let mut object = ptr::null_mut();
        open(&mut object)?;
        Ok(Self(NonNull::new(object).expect("a call that succeeds gives an object")))
    }

    pub fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }

    pub fn base(&self) -> *mut sys::fid {
        self.as_ptr().cast()
    }
}

impl<T> Drop for Fid<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and nothing uses it after this.
        if let Err(error) = unsafe { call!("fi_close", self.base(), ops.close()) } {
            tracing::warn!(%error, object = std::any::type_name::<T>(), "leaked");
        }
    }
}
