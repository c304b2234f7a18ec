//! Keys, and sets of them.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::Step;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct OwnedKey {
    pub step: Option<Step>,
    pub name: SmolStr,
}

/// A key where it lies. Its name is text only if it matches an [`OwnedKey`]'s, or can be made one.
#[derive(Clone, Copy)]
pub(super) struct KeyRef<'a> {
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
    pub(super) fn as_ref(&self) -> KeyRef<'_> {
        KeyRef { step: self.step, name: self.name.as_bytes() }
    }

    pub fn parts(&self) -> (&str, Option<Step>) {
        (&self.name, self.step)
    }

    /// Whether it is the library's own, as a feed's is. Whoever uses one reports its losses.
    pub fn is_internal(&self) -> bool {
        self.step.is_some_and(|step| step.is_internal)
    }
}

/// Which keys something applies to.
#[derive(Clone, Debug)]
pub(super) enum Scope {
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
