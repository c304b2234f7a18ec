//! Keys, and sets of them.

use std::ops::RangeInclusive;

use rangemap::StepLite;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

/// What keys and broadcasts can belong to, and end with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Step {
    owner: StepOwner,
    pub number: u64,
}

/// The library's own layers have steps apart from their callers', so that none is reserved.
///
/// It is a whole word, since copying a key around padding stalls the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[repr(u64)]
enum StepOwner {
    Callers,
    Library,
}

impl Step {
    pub const ALL: RangeInclusive<Self> = Self::callers(0)..=Self::internal(u64::MAX);

    pub const fn callers(number: u64) -> Self {
        Self::new(false, number)
    }

    pub const fn internal(number: u64) -> Self {
        Self::new(true, number)
    }

    pub const fn new(is_internal: bool, number: u64) -> Self {
        Self { owner: if is_internal { StepOwner::Library } else { StepOwner::Callers }, number }
    }

    pub fn is_internal(self) -> bool {
        self.owner == StepOwner::Library
    }
}

/// The internal steps follow the callers'.
impl StepLite for Step {
    fn add_one(&self) -> Self {
        let (number, has_wrapped) = self.number.overflowing_add(1);
        Self::new(self.is_internal() ^ has_wrapped, number)
    }

    fn sub_one(&self) -> Self {
        let (number, has_wrapped) = self.number.overflowing_sub(1);
        Self::new(self.is_internal() ^ has_wrapped, number)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct OwnedKey {
    pub step: Option<Step>,
    pub name: SmolStr,
}

/// A key that borrows from a received frame. Its name has not been checked to be UTF-8.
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

    /// Whether a layer of the library uses it. That layer reports lost tensors, so `close` does
    /// not.
    pub fn is_internal(&self) -> bool {
        self.step.is_some_and(Step::is_internal)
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
