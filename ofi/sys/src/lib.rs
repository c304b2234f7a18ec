//! libfabric's types, and a loader for the system's library.
//!
//! A cluster's own libfabric must be used, whichever release it is, so nothing is linked at build
//! time. That takes little: libfabric exports a handful of functions, and every other call goes
//! through a table that its objects carry.
//!
//! The types are those of release 1.17. Later releases add fields to the ends of some structs, so
//! let [`Library::fi_dupinfo`] allocate every [`fi_info`], and wrap other structs in [`Padded`].

#[allow(missing_docs, non_camel_case_types)]
#[rustfmt::skip]
mod bindings;
mod library;
mod signals;

pub use bindings::*;
pub use library::{Library, LoadError, Version};

/// Stands for any peer where a receive names its source.
pub const FI_ADDR_UNSPEC: fi_addr_t = fi_addr_t::MAX;

/// Asks for endpoints that take their receives from a shared queue.
pub const FI_SHARED_CONTEXT: usize = usize::MAX;

/// A struct, followed by zeros for the fields that later releases give it.
#[repr(C)]
pub struct Padded<T> {
    /// The fields of release 1.17.
    pub known: T,
    /// Twice the most that any struct had grown by 2.6.
    later: [u64; 8],
}

impl<T> Padded<T> {
    /// Pads `known`.
    pub fn new(known: T) -> Self {
        Self { known, later: [0; 8] }
    }

    /// A pointer through which libfabric may reach the padding too.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        std::ptr::from_mut(self).cast()
    }
}
