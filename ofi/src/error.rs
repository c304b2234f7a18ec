//! Errors, and the one place where return codes are checked.

use std::ffi::c_int;
use std::{fmt, io};

use crate::{LoadError, Provider};

/// The result of a call into libfabric.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why libfabric could not do something.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The library could not be loaded.
    #[error(transparent)]
    Load(#[from] LoadError),
    /// One of its functions failed.
    #[error(transparent)]
    Call(#[from] CallError),
    /// A provider has nothing to offer on this host.
    #[error("{reason}")]
    #[non_exhaustive]
    Unavailable {
        /// The provider.
        provider: Provider,
        /// Why, and the cure if there is one.
        reason: String,
    },
    /// A peer's address is not of the endpoint's own form.
    #[error("the address is for another provider or IP version")]
    ForeignAddress,
}

/// The failure of a libfabric function, or of the operation that it started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct CallError {
    /// The C function, such as `fi_send`.
    pub call: &'static str,
    /// A positive code from `fi_errno(3)`. Those below 256 are the system's.
    pub code: c_int,
}

impl CallError {
    pub(crate) fn new(call: &'static str, code: c_int) -> Self {
        // Providers disagree about the sign in a completion.
        Self { call, code: code.saturating_abs() }
    }

    /// Whether the call may succeed after some polling. A full queue is routine; so is a
    /// connection still being made, even to a peer that is dead.
    #[doc(alias = "FI_EAGAIN")]
    pub fn is_busy(self) -> bool {
        self.code == libc::EAGAIN
    }

    /// Whether the code is one that the locked-memory limit causes.
    pub fn is_out_of_memory(self) -> bool {
        matches!(self.code, libc::ENOMEM | libc::EPERM)
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        /// `FI_ERRNO_OFFSET`.
        const FIRST_OWN_CODE: c_int = 256;
        let Self { call, code } = *self;
        match sys::Library::loaded().filter(|_| code >= FIRST_OWN_CODE) {
            Some(library) => write!(f, "{call}: {}", library.describe(code)),
            None => write!(f, "{call}: {}", io::Error::from_raw_os_error(code)),
        }
    }
}

/// Turns the return value of `call` into a count or an error.
pub(crate) fn check(call: &'static str, status: isize) -> Result<usize, CallError> {
    usize::try_from(status).map_err(|_| CallError::new(call, status as c_int))
}
