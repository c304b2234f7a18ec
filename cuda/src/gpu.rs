//! One GPU, and its primary context.

use std::{
    collections::BTreeMap,
    ffi::{CString, c_int},
    fmt,
    sync::{Mutex, PoisonError},
};

use crate::{
    Direction, Error, Result,
    driver::{Driver, Handle, call},
};

/// `CU_STREAM_NON_BLOCKING`: the stream does not wait for the default one.
const NON_BLOCKING: u32 = 1;

/// A GPU that has been opened. It stays open until the process ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Gpu(&'static Context);

#[derive(PartialEq, Eq)]
struct Context {
    index: usize,
    device: c_int,
    handle: Handle,
    /// Our streams. GPUs have an engine for each direction, so these run at once.
    upload: Handle,
    download: Handle,
}

impl Gpu {
    /// The GPU that CUDA numbers so in this process, after `CUDA_VISIBLE_DEVICES`.
    pub fn open(index: usize) -> Result<Self> {
        static OPEN: Mutex<BTreeMap<usize, Gpu>> = Mutex::new(BTreeMap::new());
        // First, since a fork may have left the lock held.
        let driver = Driver::get()?;
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = open.get(&index) {
            return Ok(*gpu);
        }
        let gpu = Self(Box::leak(Box::new(Context::new(driver, index)?)));
        open.insert(index, gpu);
        Ok(gpu)
    }

    /// The GPU at a PCI address such as `0000:53:00.0`.
    pub fn open_at(pci_address: &str) -> Result<Self> {
        let (driver, mut index) = (Driver::get()?, 0);
        let name = CString::new(pci_address).unwrap_or_default();
        // SAFETY: the name is a C string, and the call only writes the number.
        unsafe { call!(driver, cuDeviceGetByPCIBusId(&mut index, name.as_ptr()))? };
        Self::open(index as usize)
    }

    pub(crate) fn attribute(self, attribute: c_int) -> Result<c_int> {
        let (driver, mut value) = (Driver::get()?, 0);
        // SAFETY: the call only writes the value.
        unsafe { call!(driver, cuDeviceGetAttribute(&mut value, attribute, self.0.device))? };
        Ok(value)
    }

    /// CUDA's number for it.
    pub fn index(self) -> usize {
        self.0.index
    }

    pub(crate) fn stream(self, direction: Direction) -> Handle {
        match direction {
            Direction::Upload => self.0.upload,
            Direction::Download => self.0.download,
        }
    }

    /// Makes `calls` in this GPU's context.
    pub(crate) fn enter<T>(self, calls: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        enter(self.0.handle, calls)
    }
}

impl Context {
    fn new(driver: &Driver, index: usize) -> Result<Self> {
        let (mut count, mut device, mut handle) = (0, 0, Handle::default());
        // SAFETY: each call only writes its result through the pointer.
        unsafe {
            call!(driver, cuDeviceGetCount(&mut count))?;
            if index >= count as usize {
                return Err(Error::NoSuchGpu { index, count: count as usize });
            }
            call!(driver, cuDeviceGet(&mut device, index as i32))?;
            call!(driver, cuDevicePrimaryCtxRetain(&mut handle, device))?;
        }
        let new_stream = |driver: &Driver| {
            let mut stream = Handle::default();
            // SAFETY: as above.
            unsafe { call!(driver, cuStreamCreate(&mut stream, NON_BLOCKING))? };
            Ok(stream)
        };
        let upload = enter(handle, new_stream)?;
        let download = enter(handle, new_stream)?;
        Ok(Self { index, device, handle, upload, download })
    }
}

fn enter<T>(context: Handle, calls: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
    let driver = Driver::get()?;
    // SAFETY: the context has been retained for good.
    unsafe { call!(driver, cuCtxPushCurrent_v2(context))? };
    let result = calls(driver);
    // SAFETY: this undoes the push, which cannot fail once that has succeeded.
    unsafe { (driver.cuCtxPopCurrent_v2)(&mut Handle::default()) };
    result
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{}", self.index())
    }
}
