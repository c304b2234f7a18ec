//! Loads `libcuda.so.1`, once for the process. The types are those of `cuda.h`.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    mem, ptr,
    sync::OnceLock,
};

use crate::{Error, Flat, IpcHandle, Result};

pub const LIBRARY: &CStr = c"libcuda.so.1";

pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const NOT_READY: Status = 600;

/// A context, stream or event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub usize);

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Copy2d {
    pub source: Side,
    pub destination: Side,
    pub width: usize,
    pub height: usize,
}

/// Either half of `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Side {
    x: usize,
    y: usize,
    memory_type: c_uint,
    host: *mut c_void,
    device: u64,
    array: Handle,
    pitch: usize,
}

impl Side {
    pub fn new(start: Flat, pitch: usize) -> Self {
        let (memory_type, host, device) = match start {
            Flat::Host(host) => (1, host.cast(), 0),
            Flat::Device(address) => (2, ptr::null_mut(), address.0),
        };
        Self { x: 0, y: 0, memory_type, host, device, array: Handle(0), pitch }
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case, reason = "they are the library's symbols")]
        pub struct Driver {
            /// The process that loaded it.
            process: u32,
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Status,)*
        }

        impl Driver {
            fn bind(library: *mut c_void) -> Result<Self> {
                Ok(Self {
                    process: std::process::id(),
                    // SAFETY: each function has the type that `cuda.h` declares for its symbol.
                    $($name: unsafe {
                        mem::transmute::<*mut c_void, unsafe extern "C" fn($($argument),*) -> Status>(
                            find(library, concat!(stringify!($name), "\0"))?,
                        )
                    },)*
                })
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuGetErrorName(Status, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetByPCIBusId(*mut c_int, *const c_char);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuStreamCreate(*mut Handle, c_uint);
    cuStreamSynchronize(Handle);
    cuEventCreate(*mut Handle, c_uint);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventSynchronize(Handle);
    cuEventDestroy_v2(Handle);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemFree_v2(u64);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuPointerGetAttribute(*mut c_void, c_int, u64);
    cuMemsetD8Async(u64, u8, usize, Handle);
    cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, Handle);
    cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, Handle);
    cuMemcpyDtoDAsync_v2(u64, u64, usize, Handle);
    cuMemcpy2DAsync_v2(*const Copy2d, Handle);
    cuIpcGetMemHandle(*mut IpcHandle, u64);
    cuIpcOpenMemHandle_v2(*mut u64, IpcHandle, c_uint);
    cuIpcCloseMemHandle(u64);
    cuPointerSetAttribute(*const c_void, c_int, u64);
    cuMemGetHandleForAddressRange(*mut c_void, u64, usize, c_int, u64);
    cuFlushGPUDirectRDMAWrites(c_int, c_int);
}

/// Calls a function of the driver, and turns its status into a result.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}
pub(crate) use call;

static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();

/// Whether an ancestor of this process had used the driver when it forked.
pub fn is_forked() -> bool {
    matches!(DRIVER.get(), Some(Ok(driver)) if driver.process != std::process::id())
}

impl Driver {
    pub fn get() -> Result<&'static Self> {
        let driver = DRIVER.get_or_init(Self::load).as_ref().map_err(Error::clone)?;
        if is_forked() { Err(Error::Forked) } else { Ok(driver) }
    }

    fn load() -> Result<Self> {
        // SAFETY: the name is a C string. The handle is never closed, so the functions stay loaded.
        let library = unsafe { libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_NOW) };
        if library.is_null() {
            return Err(loader_error());
        }
        let driver = Self::bind(library)?;
        // SAFETY: the call takes no pointer.
        unsafe { call!(driver, cuInit(0))? };
        Ok(driver)
    }

    pub fn check(&self, call: &'static str, status: Status) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        let mut name = ptr::null();
        // SAFETY: if the call succeeds, it has pointed `name` at a static C string.
        let status = unsafe {
            match (self.cuGetErrorName)(status, &mut name) {
                SUCCESS => CStr::from_ptr(name).to_string_lossy().into_owned(),
                _ => format!("error {status}"),
            }
        };
        Err(Error::Call { call, status })
    }
}

/// # Safety
/// `library` is from `dlopen`, and `name` ends with a zero.
unsafe fn find(library: *mut c_void, name: &str) -> Result<*mut c_void> {
    // SAFETY: the caller's promise.
    let function = unsafe { libc::dlsym(library, name.as_ptr().cast()) };
    if function.is_null() { Err(loader_error()) } else { Ok(function) }
}

fn loader_error() -> Error {
    // SAFETY: a call of the loader has just failed on this thread, so there is a message.
    Error::NoDriver(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into_owned())
}
