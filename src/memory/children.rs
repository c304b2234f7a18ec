//! Which forked children still have this process's memory mapped.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

use super::witness::{Mapping, Witness};

/// Forks are numbered from 0, and run one at a time.
static BEGUN: AtomicU64 = AtomicU64::new(0);
static ENDED: AtomicU64 = AtomicU64::new(0);

/// The number of the first fork whose child may see something.
#[derive(Clone, Copy)]
pub(super) struct NextFork(u64);

/// Consecutive forks, by number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Forks {
    start: u64,
    end: u64,
}

impl NextFork {
    /// A fork that is under way counts, as it may have yet to copy the process.
    pub fn now() -> Self {
        Self(ENDED.load(SeqCst))
    }

    /// The forks from this one until now, if there are any. It takes no lock.
    pub fn and_later(self) -> Option<Forks> {
        let end = BEGUN.load(SeqCst);
        (self.0 < end).then_some(Forks { start: self.0, end })
    }
}

#[derive(Default)]
pub(super) struct Children {
    /// By fork. A child that the kernel would give no witness must count as alive.
    witnesses: BTreeMap<u64, Option<Witness>>,
}

/// A fork under way. The parent drops this, and the child keeps it for ever.
pub(super) struct Fork {
    _mapping: Option<Mapping>,
}

impl Children {
    pub fn begin_fork(&mut self) -> Fork {
        self.witnesses.retain(|_, witness| witness.as_ref().is_none_or(Witness::is_mapped));
        let (witness, mapping) = Witness::new().ok().unzip();
        self.witnesses.insert(BEGUN.fetch_add(1, SeqCst), witness);
        Fork { _mapping: mapping }
    }

    pub fn any_alive(&mut self, forks: Forks) -> bool {
        while let Some((&fork, witness)) = self.witnesses.range(forks.start..forks.end).next() {
            if witness.as_ref().is_none_or(Witness::is_mapped) {
                return true;
            }
            self.witnesses.remove(&fork);
        }
        false
    }
}

impl Fork {
    pub fn end_in_child(self) {
        std::mem::forget(self);
        ENDED.fetch_add(1, SeqCst);
    }
}

impl Drop for Fork {
    fn drop(&mut self) {
        ENDED.fetch_add(1, SeqCst);
    }
}
