//! The protocol's hash maps.

use std::{
    borrow::Borrow,
    collections::HashMap,
    hash::Hash,
    ops::{Deref, DerefMut},
};

use foldhash::fast::FixedState;
use indexmap::IndexMap;

/// With a fixed hasher, a seeded simulation repeats itself exactly.
pub(crate) type Map<K, V> = HashMap<K, V, FixedState>;

/// A map that finds the key that it last found without hashing, because one message looks its
/// peer up many times.
pub(crate) struct StickyMap<K, V> {
    map: IndexMap<K, V, FixedState>,
    latest: usize,
}

impl<K: Eq + Hash, V> StickyMap<K, V> {
    /// The index of `key`.
    #[inline]
    pub fn find<Q: Eq + Hash + ?Sized>(&mut self, key: &Q) -> Option<usize>
    where
        K: Borrow<Q>,
    {
        match self.map.get_index(self.latest) {
            Some((latest, _)) if latest.borrow() == key => Some(self.latest),
            _ => self.search(key),
        }
    }

    #[inline(never)]
    fn search<Q: Eq + Hash + ?Sized>(&mut self, key: &Q) -> Option<usize>
    where
        K: Borrow<Q>,
    {
        self.latest = self.map.get_index_of(key)?;
        Some(self.latest)
    }

    #[inline]
    pub fn find_or_insert(&mut self, key: K, make: impl FnOnce() -> V) -> usize {
        self.find(&key).unwrap_or_else(|| self.add(key, make))
    }

    #[cold]
    fn add(&mut self, key: K, make: impl FnOnce() -> V) -> usize {
        self.map.insert_full(key, make()).0
    }
}

impl<K, V> Default for StickyMap<K, V> {
    fn default() -> Self {
        Self { map: IndexMap::default(), latest: 0 }
    }
}

impl<K, V> Deref for StickyMap<K, V> {
    type Target = IndexMap<K, V, FixedState>;

    fn deref(&self) -> &Self::Target {
        &self.map
    }
}

impl<K, V> DerefMut for StickyMap<K, V> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.map
    }
}
