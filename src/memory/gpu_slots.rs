//! Slots in a GPU's own memory, which neighbours map by CUDA IPC and NICs reach by GPUDirect.
//!
//! Both paths could use callers' tensors, and spare a copy within the GPU. But a caller may free a
//! tensor that a neighbour still maps, which CUDA leaves undefined, and a NIC's read cannot be
//! called back. These slots are never freed, and are exported and registered only once.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, OnceLock},
};

use cuda::{Address, Allocation, Gpu, IpcHandle, Mapping};
use parking_lot::Mutex;

use super::{Block, Buffer, Memory, Offloaded};
use crate::{Error, Result};

/// A slot is one or more of these.
const UNIT: usize = 1 << 20;

/// All nodes of a process share those of a GPU.
pub(crate) struct GpuSlots {
    pub gpu: Gpu,
    memory: Allocation,
    /// It stands for the memory where rails need a block, and has no bytes.
    pub block: Arc<Block>,
    /// A bit for each unit.
    free: Mutex<u128>,
    ipc_handle: OnceLock<Result<IpcHandle>>,
    for_nics: OnceLock<Result<ForNics>>,
}

struct ForNics {
    dmabuf: OwnedFd,
    must_flush: bool,
}

/// A buffer's claim on some units.
pub(crate) struct GpuSlot {
    pub slots: &'static GpuSlots,
    units: u128,
}

/// A neighbour's slots, which the first job that needs them maps.
pub(crate) struct Import {
    pub gpu: Gpu,
    handle: IpcHandle,
    mapping: OnceLock<Result<(Address, Offloaded<Option<Mapping>>)>>,
}

static ALL: Mutex<Vec<&'static GpuSlots>> = Mutex::new(Vec::new());

impl GpuSlots {
    pub const LEN: usize = u128::BITS as usize * UNIT;

    /// Those of the GPU at that PCI address, or else of the first.
    pub fn of(pci_address: Option<&str>) -> Result<&'static Self> {
        let gpu = pci_address.map_or_else(|| Gpu::open(0), Gpu::open_at)?;
        let mut all = ALL.lock();
        if let Some(slots) = all.iter().find(|slots| slots.gpu == gpu) {
            return Ok(slots);
        }
        let slots = Box::leak(Box::new(Self {
            gpu,
            memory: gpu.alloc_zeroed(Self::LEN)?,
            block: Block::new(Memory::writable([0; 0], |nothing| nothing)),
            free: Mutex::new(u128::MAX),
            ipc_handle: OnceLock::new(),
            for_nics: OnceLock::new(),
        }));
        all.push(slots);
        Ok(slots)
    }

    pub fn address(&self) -> Address {
        self.memory.address()
    }

    pub fn ipc_handle(&self) -> Result<IpcHandle> {
        self.ipc_handle.get_or_init(|| Ok(self.memory.ipc_handle()?)).clone()
    }

    pub fn dmabuf(&self) -> Result<BorrowedFd<'_>> {
        let for_nics = self.for_nics.get_or_init(|| {
            let must_flush = self.gpu.must_flush_rdma_writes()?;
            Ok(ForNics { dmabuf: self.memory.dmabuf()?, must_flush })
        });
        Ok(for_nics.as_ref().map_err(Error::clone)?.dmabuf.as_fd())
    }

    /// Must come between a NIC's read into a slot and our copy from there.
    pub fn flush(&self) -> Result<()> {
        if let Some(Ok(ForNics { must_flush: true, .. })) = self.for_nics.get() {
            self.gpu.flush_rdma_writes()?;
        }
        Ok(())
    }

    pub fn are_half_taken(&self) -> bool {
        self.free.lock().count_zeros() >= u128::BITS / 2
    }

    /// A slot for `len` bytes, or for as many as the first free place has room for.
    pub fn take(&'static self, len: usize) -> Option<Buffer> {
        let mut free = self.free.lock();
        let first = free.trailing_zeros();
        let room = free.checked_shr(first)?.trailing_ones();
        let len = len.clamp(1, room as usize * UNIT);
        let units = u128::MAX >> (u128::BITS as usize - len.div_ceil(UNIT)) << first;
        *free &= !units;
        Some(Buffer::in_gpu_slot(GpuSlot { slots: self, units }, len))
    }
}

impl GpuSlot {
    /// Where it starts among all slots.
    pub fn offset(&self) -> usize {
        self.units.trailing_zeros() as usize * UNIT
    }
}

impl Drop for GpuSlot {
    fn drop(&mut self) {
        *self.slots.free.lock() |= self.units;
    }
}

impl Import {
    /// `None` unless `handle` has the form of one.
    pub fn new(ours: &GpuSlots, handle: &[u8]) -> Option<Self> {
        let handle = IpcHandle(handle.try_into().ok()?);
        Some(Self { gpu: ours.gpu, handle, mapping: OnceLock::new() })
    }

    /// Where the slots are for our GPU. The first call is slow.
    pub fn address(&self) -> Result<Address> {
        let mapped = self.mapping.get_or_init(|| self.map());
        mapped.as_ref().map(|(address, _)| *address).map_err(Error::clone)
    }

    /// Why they could not be mapped, if that has been tried.
    pub fn failure(&self) -> Option<&Error> {
        self.mapping.get()?.as_ref().err()
    }

    fn map(&self) -> Result<(Address, Offloaded<Option<Mapping>>)> {
        // A process cannot open its own handle, which another of its nodes may have sent.
        let is_it = |slots: &&GpuSlots| matches!(slots.ipc_handle.get(), Some(Ok(it)) if *it == self.handle);
        if let Some(own) = ALL.lock().iter().copied().find(is_it) {
            return Ok((own.address(), Offloaded::new(None)));
        }
        let mapping = self.gpu.map(self.handle)?;
        Ok((mapping.address(), Offloaded::new(Some(mapping))))
    }
}
