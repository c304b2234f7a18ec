//! The bounds on everything that a node holds. `docs/guarantees.md` lists them for users.

pub(crate) const DIMENSIONS: usize = 64;
