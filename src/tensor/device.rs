//! Tensors that lie on a GPU.

use cuda::Address;

use super::{DType, Tensor, TensorInfo};
use crate::{
    Device, Result,
    memory::{Buffer, DeviceMemory, Fences, Offloaded},
};

impl Tensor {
    /// A contiguous tensor over GPU memory that `owner` keeps, from `address` on.
    ///
    /// # Safety
    /// The memory is long enough, and valid for as long as `owner` lives. Nothing else writes it
    /// while an operation sends from it, or uses it while an operation fills it.
    pub unsafe fn from_device_owner(
        owner: impl Send + Sync + 'static,
        device: Device,
        address: u64,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        let info = TensorInfo::new(dtype, shape)?;
        if !info.is_empty() {
            device.check_owns(Address(address))?;
        }
        let memory = DeviceMemory::new(device, Address(address));
        Self::over(Buffer::on_device(owner, memory.into(), info.byte_len()), info)
    }

    pub(crate) fn zeroed_on(device: Device, info: TensorInfo) -> Result<Self> {
        let allocation = device.gpu().alloc_zeroed(info.byte_len())?;
        let memory = DeviceMemory::new(device, allocation.address());
        Self::over(
            Buffer::on_device(Offloaded::new(allocation), memory.into(), info.byte_len()),
            info,
        )
    }

    /// The GPU that it lies on, unless it is in host memory.
    #[inline]
    pub fn device(&self) -> Option<Device> {
        self.buffer.device().map(|memory| memory.device)
    }

    /// Where its first element lies on its GPU, for a kernel to use.
    pub fn device_address(&self) -> Option<u64> {
        self.buffer.device().map(|memory| memory.start.0 + self.layout.start as u64)
    }

    /// Puts our next use of `tensors` behind the work that their streams have now.
    pub(crate) fn order_after_callers<'a>(
        tensors: impl IntoIterator<Item = &'a Self>,
    ) -> Result<()> {
        DeviceMemory::order_after_callers(tensors.into_iter().filter_map(|it| it.buffer.device()))
    }

    /// What must be passed before we touch `tensors`.
    pub(crate) fn fences<'a>(tensors: impl IntoIterator<Item = &'a Self>) -> Fences {
        Fences::of(tensors.into_iter().filter_map(|tensor| tensor.buffer.device()))
    }
}
