//! Queues by key.

use std::{
    collections::BTreeMap,
    ops::{Bound, RangeInclusive},
};

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

/// Ordered by step first, so that a step's entries lie together.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct OwnedKey {
    pub step: Option<u64>,
    pub name: SmolStr,
}

impl OwnedKey {
    /// Whether it is the library's own, as a feed's is. Whoever uses one reports its losses.
    pub fn is_internal(&self) -> bool {
        self.step.is_some() && self.name.starts_with("railcast.")
    }
}

/// Which keys something applies to.
#[derive(Clone, Debug)]
pub(super) enum Scope {
    Everything,
    Steps(RangeInclusive<u64>),
}

impl Scope {
    pub fn contains(&self, step: Option<u64>) -> bool {
        match self {
            Self::Everything => true,
            Self::Steps(steps) => step.is_some_and(|step| steps.contains(&step)),
        }
    }
}

/// One queue per key, each in order of its entries' tickets. An empty queue takes no room, and an
/// entry that is put back with its old ticket regains its old place.
pub(super) struct Queues<T>(BTreeMap<(OwnedKey, u64), T>);

impl<T> Default for Queues<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Queues<T> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn insert(&mut self, key: OwnedKey, ticket: u64, value: T) {
        self.0.insert((key, ticket), value);
    }

    pub fn remove(&mut self, key: &OwnedKey, ticket: u64) -> Option<T> {
        self.0.remove(&(key.clone(), ticket))
    }

    pub fn first(&self, key: &OwnedKey) -> Option<(u64, &T)> {
        if self.is_empty() {
            return None;
        }
        let ((found, ticket), value) = self.0.range((key.clone(), 0)..).next()?;
        (found == key).then_some((*ticket, value))
    }

    pub fn get_mut(&mut self, key: &OwnedKey, ticket: u64) -> Option<&mut T> {
        self.0.get_mut(&(key.clone(), ticket))
    }

    pub fn pop(&mut self, key: &OwnedKey) -> Option<(u64, T)> {
        self.pop_if(key, |_| true)
    }

    pub fn pop_if(&mut self, key: &OwnedKey, is_wanted: impl Fn(&T) -> bool) -> Option<(u64, T)> {
        let first = self.0.first_entry()?;
        // With one key in use, as is usual, this finds its queue without a search.
        if first.key().0 == *key {
            return is_wanted(first.get()).then(|| (first.key().1, first.remove()));
        }
        let (ticket, _) = self.first(key).filter(|(_, value)| is_wanted(value))?;
        Some((ticket, self.remove(key, ticket)?))
    }

    pub fn keys(&self) -> impl Iterator<Item = &OwnedKey> {
        self.0.keys().map(|(key, _)| key)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&OwnedKey, &mut T)> {
        self.0.iter_mut().map(|((key, _), value)| (key, value))
    }

    /// Takes out every entry in `scope`.
    pub fn extract(&mut self, scope: &Scope) -> Vec<(OwnedKey, u64, T)> {
        let edge = |step| (OwnedKey { step: Some(step), name: SmolStr::default() }, 0);
        let bounds = match scope {
            Scope::Everything => (Bound::Unbounded, Bound::Unbounded),
            Scope::Steps(steps) => (
                Bound::Included(edge(*steps.start())),
                steps.end().checked_add(1).map_or(Bound::Unbounded, |s| Bound::Excluded(edge(s))),
            ),
        };
        let entries = self.0.extract_if(bounds, |_, _| true);
        entries.map(|((key, ticket), value)| (key, ticket, value)).collect()
    }
}
