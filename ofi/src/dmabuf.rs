//! GPU memory for NICs to reach, as a dmabuf. These types are newer than those of our bindings.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, null_mut};

use sys::Padded;

use crate::fid::{Fid, call};
use crate::{Access, CallError, Domain, Provider, Region, Version};

/// The first release that takes a dmabuf.
pub(crate) const FIRST_RELEASE: Version = Version::new(1, 20);
pub(crate) const FI_HMEM: u64 = 1 << 47;
pub(crate) const FI_MR_HMEM: c_int = 1 << 10;
const FI_MR_DMABUF: u64 = 1 << 40;
const FI_HMEM_SYSTEM: c_int = 0;
const FI_HMEM_CUDA: c_int = 1;
const FI_OPT_ENDPOINT: c_int = 0;
const FI_OPT_FI_HMEM_P2P: c_int = 8;
const FI_OPT_CUDA_API_PERMITTED: c_int = 10;
const FI_HMEM_P2P_REQUIRED: c_int = 1;

/// Memory of a CUDA device, exported whole.
#[derive(Clone, Copy, Debug)]
pub struct Dmabuf<'a> {
    /// The export.
    pub fd: BorrowedFd<'a>,
    /// CUDA's number for the device.
    pub device: usize,
    /// Where the device has the memory.
    pub address: u64,
    /// Its bytes.
    pub len: usize,
}

/// `fi_mr_dmabuf`.
#[repr(C)]
struct Description {
    fd: c_int,
    offset: u64,
    len: usize,
    base: *mut c_void,
}

/// `fi_mr_attr`.
#[repr(C)]
struct Attributes {
    dmabuf: *const Description,
    count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    context: *mut c_void,
    auth_key_size: usize,
    auth_key: *mut u8,
    interface: c_int,
    device: u64,
}

impl Region {
    /// Registers GPU memory in a domain from [`Domain::open_for_gpus`].
    ///
    /// # Safety
    /// As for [`Self::register`]. The region may be used only for reads, ours and peers'.
    #[doc(alias("fi_mr_regattr", "FI_MR_DMABUF"))]
    pub unsafe fn register_dmabuf(
        domain: &Domain,
        memory: Dmabuf<'_>,
        access: Access,
    ) -> Result<Self, CallError> {
        let Dmabuf { fd, device, address, len } = memory;
        let base = ptr::without_provenance_mut(address as usize);
        let description = Description { fd: fd.as_raw_fd(), offset: 0, len, base };
        // verbs hands a dmabuf straight to the NIC, so it need not have been built with CUDA.
        let is_efa = domain.offer().provider == Provider::Efa;
        let mut attributes = Padded::new(Attributes {
            dmabuf: &description,
            count: 1,
            access: access.0,
            offset: 0,
            requested_key: 0,
            context: null_mut(),
            auth_key_size: 0,
            auth_key: null_mut(),
            interface: if is_efa { FI_HMEM_CUDA } else { FI_HMEM_SYSTEM },
            device: device as u64,
        });
        let attributes = attributes.as_mut_ptr().cast();
        // SAFETY: the caller vouches for the memory, and the region holds its domain.
        let fid = unsafe {
            Fid::open(|out| {
                call!("fi_mr_regattr", domain.as_ptr(), mr.regattr(attributes, FI_MR_DMABUF, out))
            })
        }?;
        Ok(Self { fid, domain: domain.clone(), start: base.cast(), len })
    }
}

/// Has an efa endpoint fail, where it would otherwise copy a GPU's bytes through the host unasked.
///
/// # Safety
/// The endpoint must be open, and not yet enabled.
pub(crate) unsafe fn require_peer_access(endpoint: *mut sys::fid_ep) -> Result<(), CallError> {
    let (access, may_call_cuda) = (FI_HMEM_P2P_REQUIRED, false);
    let options = [
        (FI_OPT_FI_HMEM_P2P, (&raw const access).cast(), size_of::<c_int>()),
        (FI_OPT_CUDA_API_PERMITTED, (&raw const may_call_cuda).cast(), size_of::<bool>()),
    ];
    for (name, value, len) in options {
        // SAFETY: the caller's promise, and each value has its option's type.
        unsafe { call!("fi_setopt", endpoint, ops.setopt(FI_OPT_ENDPOINT, name, value, len)) }?;
    }
    Ok(())
}
