//! The protocol.

mod wire;

pub(crate) use wire::{Refusal, Remote};
