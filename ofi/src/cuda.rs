//! Carries a CUDA context to the thread that starts libfabric.
//!
//! efa allocates GPU memory as it starts, to find out whether the NIC can reach it. On a thread
//! with no current context, that leaves a new context on GPU 0 in every process of the host.

use std::ffi::{CStr, c_int, c_void};
use std::{mem, ptr};

const DRIVER: &CStr = c"libcuda.so.1";
const CUDA_SUCCESS: c_int = 0;

type GetCurrent = unsafe extern "C" fn(context: *mut *mut c_void) -> c_int;
type SetCurrent = unsafe extern "C" fn(context: *mut c_void) -> c_int;

/// The CUDA context that was current on some thread, if any was.
#[derive(Clone, Copy)]
#[doc(alias = "CUcontext")]
pub struct CudaContext(Option<(Driver, *mut c_void)>);

// SAFETY: a context is a handle, which CUDA lets any number of threads have current at once.
unsafe impl Send for CudaContext {}

impl CudaContext {
    /// The calling thread's context. This neither loads nor initialises the CUDA driver.
    pub fn current() -> Self {
        let Some(driver) = Driver::already_loaded() else { return Self(None) };
        let context = driver.current();
        if context.is_null() { Self(None) } else { Self(Some((driver, context))) }
    }

    /// Runs `work` with this context current, and then gives the thread its own back.
    pub fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        let Some((driver, context)) = self.0 else { return work() };
        let previous = driver.current();
        driver.make_current(context);
        let result = work();
        driver.make_current(previous);
        result
    }
}

#[derive(Clone, Copy)]
struct Driver {
    get_current: GetCurrent,
    set_current: SetCurrent,
}

impl Driver {
    fn already_loaded() -> Option<Self> {
        // SAFETY: the names are C strings, and each function is given the type that `cuda.h`
        // declares. The handle is never closed, so they stay loaded.
        unsafe {
            let handle = libc::dlopen(DRIVER.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if handle.is_null() {
                return None;
            }
            let get = libc::dlsym(handle, c"cuCtxGetCurrent".as_ptr());
            let set = libc::dlsym(handle, c"cuCtxSetCurrent".as_ptr());
            Some(Self {
                get_current: mem::transmute::<*mut c_void, Option<GetCurrent>>(get)?,
                set_current: mem::transmute::<*mut c_void, Option<SetCurrent>>(set)?,
            })
        }
    }

    /// Null if the thread has no context, or the driver has not been initialised.
    fn current(self) -> *mut c_void {
        let mut context = ptr::null_mut();
        // SAFETY: the call only writes a handle through the pointer.
        let status = unsafe { (self.get_current)(&mut context) };
        if status == CUDA_SUCCESS { context } else { ptr::null_mut() }
    }

    fn make_current(self, context: *mut c_void) {
        // SAFETY: the handle is null, or came from this driver.
        let status = unsafe { (self.set_current)(context) };
        if status != CUDA_SUCCESS {
            tracing::debug!(status, "cuCtxSetCurrent failed");
        }
    }
}
