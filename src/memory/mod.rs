//! The memory behind tensors, and who may touch it.
//!
//! A [`Block`] is one allocation, and the unit that rails register. A [`Buffer`] is the part of a
//! block that one tensor and its views own. A [`Span`] lends part of a buffer to a rail.
//!
//! Reference counts carry the promise that memory handed back is quiet: a buffer can be written
//! through safe code only while nothing else refers to it, and a rail keeps its span until the
//! fabric is done. Quarantine is no more than a span that is never let go. Memory that cannot
//! wait there is [`Borrowed`], or seen by its owner through an [`Alias`].
//!
//! A buffer can also be [`DeviceMemory`]. It then has no pointer, and rails never see it. Of a
//! GPU's memory they see only [`GpuSlots`].
//!
//! A binding makes a new block of a caller's array at each call. The [`cache`] has lasting blocks
//! that rails register in the place of those.

mod alias;
mod block;
mod borrowed;
mod buffer;
pub(crate) mod cache;
mod children;
pub(crate) mod copy;
mod deferral;
mod device;
mod gpu_slots;
mod inheritance;
mod pool;
mod received;
#[cfg(linux)]
mod shared;
mod witness;

pub(crate) use alias::Alias;
pub(crate) use block::{Block, BlockId, Borrower, Memory, Retired};
pub(crate) use borrowed::{Borrowed, DmaGuard, Hold};
pub(crate) use buffer::{Buffer, Span};
pub(crate) use deferral::{Deferral, Offloaded};
pub use device::Device;
pub(crate) use device::{DeviceMemory, Fences};
pub(crate) use gpu_slots::{GpuSlot, GpuSlots, Import};
pub(crate) use pool::{Pool, PoolOptions};
pub(crate) use received::make_private_at;
#[cfg(linux)]
pub(crate) use shared::{SharedMap, sealed_file};

const HUGE_PAGE: usize = 2 << 20;
