//! The queues of one step, by name.

use std::{
    borrow::Borrow,
    hash::{Hash, Hasher},
    mem,
};

use smol_str::SmolStr;

use super::ticket_queue::TicketQueue;
use crate::protocol::StickyMap;

/// Room for more names or entries than this is given back when none is left.
const KEPT: usize = 4096;

pub(crate) struct Names<T> {
    queues: StickyMap<Name, Queue<T>>,
    /// The one queue that may be empty. Removing it waits for the next change, which is often to
    /// fill it again, and seldom keeps a caller waiting.
    vacant: Option<usize>,
    /// Keeps steady traffic from allocating.
    spare: Option<Box<TicketQueue<T>>>,
}

/// Found by its bytes, so that one which has just come need not be checked to be text.
#[derive(PartialEq, Eq)]
struct Name(SmolStr);

impl Borrow<[u8]> for Name {
    #[inline]
    fn borrow(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl Hash for Name {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_bytes().hash(state);
    }
}

/// Entries with their tickets. Most have one, which takes no allocation.
pub(crate) struct Queue<T> {
    pub first: Option<(u64, T)>,
    pub later: Option<Box<TicketQueue<T>>>,
}

impl<T> Default for Names<T> {
    fn default() -> Self {
        Self { queues: StickyMap::default(), vacant: None, spare: None }
    }
}

impl<T> Names<T> {
    pub fn is_empty(&self) -> bool {
        self.queues.len() == usize::from(self.vacant.is_some())
    }

    pub fn get(&mut self, name: &[u8]) -> Option<&mut Queue<T>> {
        self.queues.find(name).map(|index| &mut self.queues[index])
    }

    #[inline]
    pub fn insert(&mut self, name: &SmolStr, mut entry: (u64, T)) {
        let index = self.queues.find(name.as_bytes()).unwrap_or_else(|| self.add(name));
        let Queue { first, later } = &mut self.queues[index];
        if let Some(first) = first {
            if entry.0 < first.0 {
                mem::swap(first, &mut entry);
            }
            let later = later.get_or_insert_with(|| self.spare.take().unwrap_or_default());
            later.insert(entry.0, entry.1);
        } else {
            *first = Some(entry);
        }
        if let Some(vacant) = self.vacant.take_if(|vacant| *vacant != index) {
            self.remove(vacant);
        }
        self.vacant = None;
    }

    #[inline(never)]
    fn add(&mut self, name: &SmolStr) -> usize {
        self.queues.insert_full(Name(name.clone()), Queue { first: None, later: None }).0
    }

    #[inline]
    pub fn pop_if(&mut self, name: &[u8], is_wanted: impl Fn(&T) -> bool) -> Option<(u64, T)> {
        let index = self.queues.find(name)?;
        let Queue { first, later } = &mut self.queues[index];
        let entry = first.take_if(|(_, value)| is_wanted(value))?;
        if let Some(next) = later.as_mut().and_then(|later| later.pop_first()) {
            *first = Some(next);
            return Some(entry);
        }
        later.take_if(|later| later.capacity() > KEPT);
        if let Some(vacant) = self.vacant.replace(index) {
            self.remove(vacant);
        }
        if self.queues.len() == 1 && self.queues.capacity() > KEPT {
            *self = Self::default();
        }
        Some(entry)
    }

    #[inline(never)]
    fn remove(&mut self, index: usize) {
        let (_, queue) = self.queues.swap_remove_index(index).expect("the vacant queue is there");
        self.spare = queue.later.or(self.spare.take());
        // The last queue has taken its place.
        if self.vacant == Some(self.queues.len()) {
            self.vacant = Some(index);
        }
    }

    /// Each entry with its name. Those of one name come together.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &T)> {
        self.queues.iter().flat_map(|(name, Queue { first, later })| {
            let later = later.iter().flat_map(|later| later.values());
            first.iter().map(|(_, value)| value).chain(later).map(|value| (name.0.as_str(), value))
        })
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.queues.values_mut().flat_map(|Queue { first, later }| {
            let later = later.iter_mut().flat_map(|later| later.as_map().values_mut());
            first.iter_mut().map(|(_, value)| value).chain(later)
        })
    }

    /// Each entry with its name and ticket, and each name's in order.
    pub fn into_entries(mut self) -> impl Iterator<Item = (SmolStr, u64, T)> {
        mem::take(&mut *self.queues).into_iter().flat_map(|(name, Queue { first, mut later })| {
            let later = std::iter::from_fn(move || later.as_mut()?.pop_first());
            first.into_iter().chain(later).map(move |(ticket, it)| (name.0.clone(), ticket, it))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_room_that_a_burst_took_is_given_back() {
        let mut names = Names::default();
        let name = |number: usize| SmolStr::new(number.to_string());
        for _ in 0..2 {
            (0..2 * KEPT).for_each(|number| names.insert(&name(number), (0, number)));
            for number in 0..2 * KEPT {
                assert_eq!(names.pop_if(name(number).as_bytes(), |_| true), Some((0, number)));
            }
            assert!(names.is_empty() && names.queues.capacity() <= KEPT);
        }

        (0..2 * KEPT).for_each(|number| names.insert(&name(0), (number as u64, number)));
        assert_eq!(std::iter::from_fn(|| names.pop_if(b"0", |_| true)).count(), 2 * KEPT);
        assert!(names.get(b"0").unwrap().later.is_none());
    }
}
