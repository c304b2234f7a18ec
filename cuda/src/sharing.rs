//! A GPU's memory as other processes and NICs reach it.

use std::{
    ffi::c_int,
    os::fd::{FromRawFd, OwnedFd},
};

use crate::{Address, Allocation, Error, Gpu, Result, driver::call};

/// `CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS`.
const ENABLE_PEER_ACCESS: u32 = 1;
/// `CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD`.
const DMA_BUF: c_int = 1;
/// `CU_POINTER_ATTRIBUTE_SYNC_MEMOPS`.
const SYNC_MEMOPS: c_int = 6;
/// `CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS`, and its bit for a call by the host.
const FLUSH_OPTIONS: c_int = 117;
const FLUSH_BY_HOST: c_int = 1;
/// `CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING`.
const WRITES_ORDERING: c_int = 118;
/// As an ordering, and as the scope of a flush: the GPU that has the memory sees the writes.
const OWNER: c_int = 100;

/// What another process needs in order to map an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[doc(alias = "CUipcMemHandle")]
pub struct IpcHandle(pub [u8; 64]);

/// Another process's allocation. Dropping it can wait for all the work of our GPU.
#[derive(Debug)]
pub struct Mapping {
    gpu: Gpu,
    address: Address,
}

impl Allocation {
    /// Lets other processes map it. Freeing it while one does is undefined.
    pub fn ipc_handle(&self) -> Result<IpcHandle> {
        let mut handle = IpcHandle([0; 64]);
        // SAFETY: the address is that of a live allocation, and the call only writes the handle.
        self.gpu.enter(|driver| unsafe {
            call!(driver, cuIpcGetMemHandle(&mut handle, self.address.0))
        })?;
        Ok(handle)
    }

    /// A dmabuf of all of it, for NICs to register. Its length must be whole pages.
    pub fn dmabuf(&self) -> Result<OwnedFd> {
        let (mut fd, is_on, address): (c_int, u32, _) = (-1, 1, self.address.0);
        // SAFETY: the range is our allocation, and the second call gives a new descriptor.
        self.gpu.enter(|driver| unsafe {
            call!(driver, cuPointerSetAttribute((&raw const is_on).cast(), SYNC_MEMOPS, address))?;
            let out = (&raw mut fd).cast();
            call!(driver, cuMemGetHandleForAddressRange(out, address, self.len, DMA_BUF, 0))?;
            Ok(OwnedFd::from_raw_fd(fd))
        })
    }
}

impl Gpu {
    /// Maps an allocation of another process, which may be on another GPU. This is slow.
    pub fn map(self, handle: IpcHandle) -> Result<Mapping> {
        let mut address = 0;
        // SAFETY: the driver checks the handle, and only writes the address.
        self.enter(|driver| unsafe {
            call!(driver, cuIpcOpenMemHandle_v2(&mut address, handle, ENABLE_PEER_ACCESS))
        })?;
        Ok(Mapping { gpu: self, address: Address(address) })
    }

    /// Whether it sees a NIC's writes only after a [flush](Self::flush_rdma_writes). This fails if
    /// it cannot be made to see them.
    pub fn must_flush_rdma_writes(self) -> Result<bool> {
        if self.attribute(WRITES_ORDERING)? >= OWNER {
            Ok(false)
        } else if self.attribute(FLUSH_OPTIONS)? & FLUSH_BY_HOST != 0 {
            Ok(true)
        } else {
            Err(Error::UnorderedWrites)
        }
    }

    /// Returns when it sees all that NICs have finished writing.
    pub fn flush_rdma_writes(self) -> Result<()> {
        const CURRENT_CONTEXT: c_int = 0;
        // SAFETY: the call takes no pointer.
        self.enter(|driver| unsafe {
            call!(driver, cuFlushGPUDirectRDMAWrites(CURRENT_CONTEXT, OWNER))
        })
    }
}

impl Mapping {
    /// Its first byte.
    pub fn address(&self) -> Address {
        self.address
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: we opened the mapping, and close it once.
        _ = self.gpu.enter(|driver| unsafe { call!(driver, cuIpcCloseMemHandle(self.address.0)) });
    }
}
