//! Does the work on bytes that the engine must not wait for.
//!
//! - [`Registry`] keeps a rail's registrations, window by window, and says which to make next.
//! - [`Copiers`] run the engine's jobs: gathers, scatters, relocations and comparisons.
//! - [`Workers`] are the threads behind both. They start when there is work, and end when idle.

mod copiers;
mod registry;
mod workers;

pub(crate) use copiers::Copiers;
pub(crate) use registry::{Lookup, Registry, Window};
pub(crate) use workers::{Workers, bind_this_thread};
