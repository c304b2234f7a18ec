//! Registered memory.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::{BitOr, Range};
use std::ptr::null_mut;

use crate::fid::{Fid, call};
use crate::{CallError, Domain};

/// What a region may be used for. Combine these with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access(pub(crate) u64);

impl Access {
    /// Our sends and receives. Providers let peers read such memory too, if they know its key.
    pub const MESSAGES: Self = Self(sys::FI_SEND | sys::FI_RECV);
    /// The destination of our reads.
    pub const READ_INTO: Self = Self(sys::FI_READ);
    /// The source of our writes.
    pub const WRITE_FROM: Self = Self(sys::FI_WRITE);
    /// Peers' reads.
    pub const REMOTE_READ: Self = Self(sys::FI_REMOTE_READ);
    /// Peers' writes.
    pub const REMOTE_WRITE: Self = Self(sys::FI_REMOTE_WRITE);
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A registration. It does not own the memory, and dropping it stops no transfer in progress.
#[doc(alias = "fid_mr")]
pub struct Region {
    pub(crate) fid: Fid<sys::fid_mr>,
    pub(crate) domain: Domain,
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
}

// SAFETY: a region never follows its pointer.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

/// A part of a region, for our own operations.
#[derive(Clone, Copy)]
pub struct Local<'a> {
    pub(crate) start: *mut c_void,
    pub(crate) len: usize,
    pub(crate) descriptor: *mut c_void,
    region: PhantomData<&'a Region>,
}

/// A place in a region, as a peer names it. Adding to the address moves along the region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The region's key.
    pub key: u64,
    /// An address or an offset, as the provider prefers.
    pub address: u64,
}

impl Region {
    /// Registers `len` bytes at `start`.
    ///
    /// Unless the provider chooses keys itself, `key` is all that keeps out anyone who can reach
    /// the endpoint: make it random.
    ///
    /// # Safety
    /// The bytes must stay mapped until the region is dropped, and then until peers have finished
    /// the transfers they began or the domain's endpoints are dropped. For that long, peers may do
    /// to them whatever `access` allows.
    #[doc(alias = "fi_mr_reg")]
    pub unsafe fn register(
        domain: &Domain,
        start: *mut u8,
        len: usize,
        access: Access,
        key: u64,
    ) -> Result<Self, CallError> {
        let key = if domain.offer().modes.provider_keys { 0 } else { key };
        let (buffer, offset, flags) = (start.cast(), 0, 0);
        // SAFETY: the caller vouches for the memory, and the region holds its domain.
        let fid = unsafe {
            Fid::open(|out| {
                call!(
                    "fi_mr_reg",
                    domain.as_ptr(),
                    mr.reg(buffer, len, access.0, offset, key, flags, out, null_mut())
                )
            })
        }?;
        Ok(Self { fid, domain: domain.clone(), start, len })
    }

    /// Names `range` of the region for posting. Panics if it is out of bounds.
    #[doc(alias = "fi_mr_desc")]
    pub fn local(&self, range: Range<usize>) -> Local<'_> {
        assert!(range.start <= range.end && range.end <= self.len);
        Local {
            start: self.start.wrapping_add(range.start).cast(),
            len: range.len(),
            // SAFETY: the region is open.
            descriptor: unsafe { (*self.fid.as_ptr()).mem_desc },
            region: PhantomData,
        }
    }

    /// Names the byte at `offset` for peers.
    #[doc(alias = "fi_mr_key")]
    pub fn remote(&self, offset: usize) -> Remote {
        let base = if self.domain.offer().modes.virtual_addresses { self.start.addr() } else { 0 };
        Remote {
            // SAFETY: the region is open.
            key: unsafe { (*self.fid.as_ptr()).key },
            address: (base + offset) as u64,
        }
    }
}
