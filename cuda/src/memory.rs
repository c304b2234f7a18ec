//! Memory on a GPU, and host memory that a GPU can reach.

use std::ffi::c_int;

use crate::{Direction, Gpu, Result, Stream, driver::call};

/// `CU_MEMHOSTREGISTER_PORTABLE`: the memory counts as pinned for every GPU.
const PORTABLE: u32 = 1;
/// `CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL`.
const DEVICE_ORDINAL: c_int = 9;

/// A place in a GPU's memory. It is no pointer, since the CPU must not follow it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address(pub u64);

/// Memory on a GPU. Dropping it can wait for all the work of that GPU.
#[derive(Debug)]
pub struct Allocation {
    pub(crate) gpu: Gpu,
    pub(crate) address: Address,
    pub(crate) len: usize,
}

/// Keeps host memory pinned. Dropping it can wait for all the work of a GPU.
#[derive(Debug)]
pub struct Pinned {
    gpu: Gpu,
    start: usize,
}

impl Address {
    /// The place so many bytes further on.
    #[must_use]
    pub fn offset(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

impl Gpu {
    /// Allocates `len` zeros, which any stream may use at once.
    pub fn alloc_zeroed(self, len: usize) -> Result<Allocation> {
        // The driver refuses to allocate nothing.
        let len = len.max(1);
        let stream = Stream { gpu: self, handle: self.stream(Direction::Upload) };
        let allocation = self.enter(|driver| {
            let mut address = 0;
            // SAFETY: the call only writes the address.
            unsafe { call!(driver, cuMemAlloc_v2(&mut address, len))? };
            let allocation = Allocation { gpu: self, address: Address(address), len };
            // SAFETY: the memory is new, and has that length.
            unsafe { call!(driver, cuMemsetD8Async(address, 0, len, stream.handle))? };
            Ok(allocation)
        })?;
        stream.record()?.wait()?;
        Ok(allocation)
    }

    /// The index of the GPU on which `address` was allocated. It fails for ordinary host memory.
    pub fn locate(self, address: Address) -> Result<usize> {
        let mut index: c_int = 0;
        let result = (&raw mut index).cast();
        // SAFETY: this attribute is an `int`, and the address is only looked up.
        self.enter(|driver| unsafe {
            call!(driver, cuPointerGetAttribute(result, DEVICE_ORDINAL, address.0))
        })?;
        Ok(index as usize)
    }

    /// Pins `bytes` for all GPUs, so that copies to and from them run by themselves.
    ///
    /// # Safety
    /// The bytes stay mapped to the same pages until the result has been dropped.
    pub unsafe fn pin(self, bytes: *mut [u8]) -> Result<Pinned> {
        // SAFETY: the caller's promise.
        self.enter(|driver| unsafe {
            call!(driver, cuMemHostRegister_v2(bytes.cast(), bytes.len(), PORTABLE))
        })?;
        Ok(Pinned { gpu: self, start: bytes.expose_provenance() })
    }
}

impl Allocation {
    /// Its first byte.
    pub fn address(&self) -> Address {
        self.address
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and is freed once.
        _ = self.gpu.enter(|driver| unsafe { call!(driver, cuMemFree_v2(self.address.0)) });
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let start = std::ptr::with_exposed_provenance_mut(self.start);
        // SAFETY: we pinned the memory from there on, and unpin it once.
        _ = self.gpu.enter(|driver| unsafe { call!(driver, cuMemHostUnregister(start)) });
    }
}
