//! Keys, and sets of them.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::protocol::Step;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct OwnedKey {
    pub step: Option<Step>,
    pub name: SmolStr,
}

/// A key where it lies. Its name is text only if it matches an [`OwnedKey`]'s, or can be made one.
#[derive(Clone, Copy)]
pub(crate) struct KeyRef<'a> {
    pub step: Option<Step>,
    pub name: &'a [u8],
}

impl KeyRef<'_> {
    pub fn into_owned(self) -> Option<OwnedKey> {
        Some(OwnedKey { step: self.step, name: str::from_utf8(self.name).ok()?.into() })
    }
}

impl OwnedKey {
    #[inline]
    pub fn as_ref(&self) -> KeyRef<'_> {
        KeyRef { step: self.step, name: self.name.as_bytes() }
    }

    /// The name and the step's number, as users know them.
    pub fn parts(&self) -> (&str, Option<u64>) {
        (&self.name, self.step.map(|step| step.number))
    }

    /// Whether it is the library's own, as a feed's is. Whoever uses one reports its losses.
    pub fn is_internal(&self) -> bool {
        self.step.is_some_and(|step| step.is_internal)
    }
}

/// Which keys something applies to.
#[derive(Clone, Debug)]
pub(crate) enum Scope {
    Everything,
    Steps(RangeInclusive<Step>),
}

impl Scope {
    pub fn contains(&self, step: Option<Step>) -> bool {
        match self {
            Self::Everything => true,
            Self::Steps(steps) => step.is_some_and(|step| steps.contains(&step)),
        }
    }
}
