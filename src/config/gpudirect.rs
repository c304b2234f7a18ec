//! Whether NICs reach a GPU's memory.

use std::str::FromStr;

use super::{GPUDIRECT, bad, switch};
use crate::{Error, Result};

/// Whether efa and verbs NICs move a GPU's bytes with no pass through host memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GpuDirect {
    /// The bytes are staged through the host.
    #[default]
    Off,
    /// They do if they can. If not, the node's report says why.
    Auto,
    /// They do, or the join fails.
    On,
}

impl FromStr for GpuDirect {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match switch(GPUDIRECT, text) {
            Ok(true) => Ok(Self::On),
            Ok(false) => Ok(Self::Off),
            Err(_) if text.eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            Err(_) => Err(bad(GPUDIRECT, format!("{text:?} is not on, off or auto"))),
        }
    }
}
