//! The context that the program has made current, found without loading or starting the driver.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{mem, ptr};

use crate::driver::{self, LIBRARY, SUCCESS};

type GetCurrent = unsafe extern "C" fn(context: *mut *mut c_void) -> c_int;
type SetCurrent = unsafe extern "C" fn(context: *mut c_void) -> c_int;
type GetDevice = unsafe extern "C" fn(device: *mut c_int) -> c_int;
type GetBusId = unsafe extern "C" fn(text: *mut c_char, len: c_int, device: c_int) -> c_int;

/// The CUDA context that was current on some thread, if any was.
#[derive(Clone, Copy)]
#[doc(alias = "CUcontext")]
pub struct CurrentContext(Option<(Driver, *mut c_void)>);

// SAFETY: a context is a handle, which CUDA lets any number of threads have current at once.
unsafe impl Send for CurrentContext {}

impl CurrentContext {
    /// The calling thread's.
    pub fn get() -> Self {
        let Some(driver) = Driver::already_loaded() else { return Self(None) };
        let context = driver.current();
        if context.is_null() { Self(None) } else { Self(Some((driver, context))) }
    }

    /// The PCI address of its GPU.
    pub fn pci_address(self) -> Option<String> {
        let (driver, _) = self.0?;
        let (mut device, mut text) = (0, [0u8; 32]);
        // SAFETY: each call only writes through its pointer, and the second within that length.
        let is_known = self.enter(|| unsafe {
            (driver.get_device)(&mut device) == SUCCESS
                && (driver.get_bus_id)(text.as_mut_ptr().cast(), text.len() as c_int, device)
                    == SUCCESS
        });
        let address = CStr::from_bytes_until_nul(&text).ok().filter(|_| is_known)?;
        Some(address.to_string_lossy().into_owned())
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
    get_device: GetDevice,
    get_bus_id: GetBusId,
}

impl Driver {
    fn already_loaded() -> Option<Self> {
        if driver::is_forked() {
            return None;
        }
        // SAFETY: the names are C strings, and each function is given the type that `cuda.h`
        // declares. The handle is never closed, so they stay loaded.
        unsafe {
            let handle = libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if handle.is_null() {
                return None;
            }
            let find = |name: &CStr| libc::dlsym(handle, name.as_ptr());
            Some(Self {
                get_current: mem::transmute::<*mut c_void, Option<GetCurrent>>(find(
                    c"cuCtxGetCurrent",
                ))?,
                set_current: mem::transmute::<*mut c_void, Option<SetCurrent>>(find(
                    c"cuCtxSetCurrent",
                ))?,
                get_device: mem::transmute::<*mut c_void, Option<GetDevice>>(find(
                    c"cuCtxGetDevice",
                ))?,
                get_bus_id: mem::transmute::<*mut c_void, Option<GetBusId>>(find(
                    c"cuDeviceGetPCIBusId",
                ))?,
            })
        }
    }

    /// Null if the thread has no context, or the driver has not been initialised.
    fn current(self) -> *mut c_void {
        let mut context = ptr::null_mut();
        // SAFETY: the call only writes a handle through the pointer.
        let status = unsafe { (self.get_current)(&mut context) };
        if status == SUCCESS { context } else { ptr::null_mut() }
    }

    fn make_current(self, context: *mut c_void) {
        // SAFETY: the handle is null, or came from this driver.
        let status = unsafe { (self.set_current)(context) };
        if status != SUCCESS {
            tracing::debug!(status, "cuCtxSetCurrent failed");
        }
    }
}
