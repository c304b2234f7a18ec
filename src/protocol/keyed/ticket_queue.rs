//! Entries in order of their tickets.

use std::collections::{BTreeMap, VecDeque};

/// A sorted map that costs no more than a queue for as long as it is used as one.
pub(crate) struct TicketQueue<T> {
    /// Random access moves all of `back` to here. An entry moves at most once, so that is cheap.
    front: BTreeMap<u64, T>,
    back: VecDeque<(u64, T)>,
}

impl<T> Default for TicketQueue<T> {
    fn default() -> Self {
        Self { front: BTreeMap::new(), back: VecDeque::new() }
    }
}

impl<T> TicketQueue<T> {
    pub fn capacity(&self) -> usize {
        self.back.capacity()
    }

    pub fn insert(&mut self, ticket: u64, value: T) {
        let last = self.back.back().map(|(last, _)| last);
        if last.or_else(|| self.front.keys().next_back()) < Some(&ticket) {
            self.back.push_back((ticket, value));
        } else {
            self.as_map().insert(ticket, value);
        }
    }

    pub fn pop_first(&mut self) -> Option<(u64, T)> {
        if self.front.is_empty() { self.back.pop_front() } else { self.front.pop_first() }
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.front.values().chain(self.back.iter().map(|(_, value)| value))
    }

    pub fn as_map(&mut self) -> &mut BTreeMap<u64, T> {
        self.front.extend(self.back.drain(..));
        &mut self.front
    }
}
