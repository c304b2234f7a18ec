//! What a program does on its GPU around railcast: it has a stream, and runs work on that.

use std::{
    ffi::{CStr, c_int, c_void},
    mem, ptr,
    sync::mpsc,
};

use railcast::{Device, Tensor};

/// Calls a function of the driver that railcast has loaded, unless the driver lacks it.
macro_rules! call {
    ($name:literal, fn($($type:ty),*) -> $result:ty $(, $argument:expr)*) => {
        // SAFETY: each caller gives the function's own type, and arguments that it accepts.
        find($name).map(|function| unsafe {
            mem::transmute::<*mut c_void, extern "C" fn($($type),*) -> $result>(function)
        }($($argument),*))
    };
}

fn find(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: both names are C strings.
    let function = unsafe {
        libc::dlsym(libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW), name.as_ptr())
    };
    (!function.is_null()).then_some(function)
}

fn check(status: Option<c_int>) {
    assert_eq!(status, Some(0), "a call of the driver has failed");
}

/// A stream of GPU 0, for the thread that makes it.
pub struct Stream {
    pub device: Device,
    raw: *mut c_void,
}

/// Stands for a long kernel, which ends when this is dropped.
pub struct Held(#[allow(dead_code, reason = "dropping it is the message")] mpsc::Sender<()>);

impl Stream {
    pub fn new() -> Self {
        let device = Device::cuda(0).unwrap();
        let (mut context, mut raw) = (ptr::null_mut(), ptr::null_mut());
        check(call!(
            c"cuDevicePrimaryCtxRetain",
            fn(*mut *mut c_void, c_int) -> c_int,
            &mut context,
            0
        ));
        check(call!(c"cuCtxPushCurrent_v2", fn(*mut c_void) -> c_int, context));
        check(call!(c"cuStreamCreate", fn(*mut *mut c_void, u32) -> c_int, &mut raw, 1));
        // SAFETY: the stream is of the primary context, and is never destroyed.
        Self { device: unsafe { device.with_stream(raw) }, raw }
    }

    pub fn hold(&self) -> Held {
        type Function = extern "C" fn(*mut c_void);
        extern "C" fn wait(receiver: *mut c_void) {
            // SAFETY: it is the box from below, and the stream calls this once.
            _ = unsafe { Box::from_raw(receiver.cast::<mpsc::Receiver<()>>()) }.recv();
        }
        let (sender, receiver) = mpsc::channel();
        let receiver = Box::into_raw(Box::new(receiver)).cast();
        check(call!(
            c"cuLaunchHostFunc",
            fn(*mut c_void, Function, *mut c_void) -> c_int,
            self.raw,
            wait,
            receiver
        ));
        Held(sender)
    }

    /// Queues a kernel that sets every byte of a contiguous tensor.
    pub fn fill(&self, tensor: &Tensor, byte: u8) {
        let (address, len) = (tensor.device_address().unwrap(), tensor.byte_len());
        check(call!(
            c"cuMemsetD8Async",
            fn(u64, u8, usize, *mut c_void) -> c_int,
            address,
            byte,
            len,
            self.raw
        ));
    }

    pub fn synchronize(&self) {
        check(call!(c"cuStreamSynchronize", fn(*mut c_void) -> c_int, self.raw));
    }
}

/// Makes the test driver's streams begin their work up to so late.
pub fn set_delay(microseconds: u32) {
    call!(c"test_set_delay", fn(u32) -> (), microseconds);
}

/// Makes every later call of the test driver fail.
pub fn fail_for_good() {
    call!(c"test_fail_for_good", fn() -> ()).expect("only the test driver can be made to fail");
}

/// The most host memory that has been pinned at once, if this is the test driver.
pub fn most_pinned() -> Option<usize> {
    call!(c"test_most_pinned", fn() -> usize)
}

/// Makes the test driver refuse to map other processes' memory.
pub fn refuse_imports() {
    call!(c"test_refuse_imports", fn() -> ()).expect("only the test driver can be made to refuse");
}

/// How many allocations of other processes the test driver has mapped.
pub fn open_imports() -> usize {
    call!(c"test_open_imports", fn() -> usize).expect("only the test driver counts them")
}
