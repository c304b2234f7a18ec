//! Registration within the process's limit on locked memory.
//!
//! The kernel enforces that limit, but providers lock their own buffers only when they first need
//! them, and if tensors have taken the room by then, every send is busy for ever. So we keep
//! accounts, and each rail claims its provider's share when it opens.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ofi::{Access, CallError, Domain, Region};

static CLAIMED: AtomicUsize = AtomicUsize::new(0);

/// Why memory could not be registered.
#[derive(Debug, thiserror::Error)]
pub(super) enum Unregistered {
    #[error(
        "it would pass the locked-memory limit of {} KiB; {}", limit >> 10, ofi::LOCK_LIMIT_CURE
    )]
    OverLimit { limit: usize },
    #[error(transparent)]
    Refused(CallError),
    #[error("there is no randomness for its key: {0}")]
    NoKey(#[from] getrandom::Error),
}

impl From<CallError> for Unregistered {
    /// Other code locks memory too, so the limit can be met before our accounts say so.
    fn from(error: CallError) -> Self {
        match ofi::locked_memory_limit() {
            Some(limit) if error.is_out_of_memory() => Self::OverLimit { limit },
            _ => Self::Refused(error),
        }
    }
}

/// A share of the limit, given back on drop.
pub(super) struct Claim(usize);

impl Claim {
    /// Claims `bytes`, or nothing if the domain's provider locks nothing.
    pub fn new(domain: &Domain, bytes: usize) -> Result<Self, Unregistered> {
        if !domain.offer().provider.locks_memory() {
            return Ok(Self(0));
        }
        let limit = ofi::locked_memory_limit().unwrap_or(usize::MAX);
        let add = |claimed: usize| claimed.checked_add(bytes).filter(|&total| total <= limit);
        match CLAIMED.fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => Ok(Self(bytes)),
            Err(_) => Err(Unregistered::OverLimit { limit }),
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMED.fetch_sub(self.0, Relaxed);
    }
}

/// A region, and the owner of its memory, which drops after it.
pub(super) struct Locked<T> {
    pub region: Region,
    pub owner: T,
    _claim: Claim,
}

impl<T> Locked<T> {
    /// A region of a GPU, which does not count against the limit.
    pub fn on_gpu(region: Region, owner: T) -> Self {
        Self { region, owner, _claim: Claim(0) }
    }

    /// # Safety
    /// `owner` must keep `len` bytes mapped at `start`. The result must outlive the domain's
    /// endpoint, or every transfer that uses the region.
    pub unsafe fn new(
        domain: &Domain,
        owner: T,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Self, Unregistered> {
        let claim = Claim::new(domain, len)?;
        // SAFETY: the caller's promise.
        let region = unsafe { Region::register(domain, start, len, access, getrandom::u64()?) }?;
        Ok(Self { region, owner, _claim: claim })
    }
}
