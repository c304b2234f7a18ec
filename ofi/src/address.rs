//! Endpoints' addresses.

use std::ffi::c_void;
use std::ops::Deref;

use crate::CallError;
use crate::fid::call;

/// Some bytes, aligned and padded so that a provider can take them for an address of any family.
/// Ours take from 16 bytes to 48.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(C, align(8))]
pub(crate) struct Address {
    bytes: [u8; 64],
    len: usize,
}

impl Address {
    /// `None` if there are too many.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let mut address = Self { bytes: [0; _], len: bytes.len() };
        address.bytes.get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(address)
    }

    /// # Safety
    /// `endpoint` must be enabled, or listening. A passive one has the same table in the same place.
    #[doc(alias = "fi_getname")]
    pub unsafe fn of(endpoint: *mut sys::fid_ep) -> Result<Self, CallError> {
        let mut bytes = [0; _];
        let (start, mut len) = (bytes.as_mut_ptr().cast(), bytes.len());
        // SAFETY: the caller's promise, and the buffer has the length given.
        unsafe { call!("fi_getname", endpoint, cm.getname(start, &mut len)) }?;
        Ok(Self { bytes, len })
    }

    /// The far end of a connection.
    ///
    /// # Safety
    /// `endpoint` must be open.
    #[doc(alias = "fi_getpeer")]
    pub unsafe fn of_peer(endpoint: *mut sys::fid_ep) -> Result<Self, CallError> {
        let mut bytes = [0; _];
        let (start, mut len) = (bytes.as_mut_ptr().cast(), bytes.len());
        // SAFETY: the caller's promise, and the buffer has the length given.
        unsafe { call!("fi_getpeer", endpoint, cm.getpeer(start, &mut len)) }?;
        Ok(Self { bytes, len })
    }

    pub fn as_raw(&self) -> *const c_void {
        self.bytes.as_ptr().cast()
    }
}

impl Deref for Address {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}
