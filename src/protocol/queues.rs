//! Queues by key, in which finding one takes the same time however many there are.

use std::{
    collections::{BTreeMap, hash_map::Entry},
    mem,
};

use smol_str::SmolStr;

use super::{
    Map,
    keyed::{OwnedKey, Scope},
};

/// Room for more keys than this is given back when none is left.
const KEPT_KEYS: usize = 4096;

/// One queue per key, each in order of its entries' tickets. An empty queue takes no room, and an
/// entry that is put back with its old ticket regains its old place.
pub(super) struct Queues<T> {
    plain: Names<T>,
    /// Apart by step, so that ending one looks at no other.
    steps: BTreeMap<u64, Names<T>>,
    /// The only step that may be empty. It and `spare` keep steady traffic from allocating.
    last_emptied: Option<u64>,
    spare: BTreeMap<u64, T>,
    len: usize,
}

type Names<T> = Map<SmolStr, Queue<T>>;

/// Most have one entry, which takes no allocation.
struct Queue<T> {
    first: (u64, T),
    later: BTreeMap<u64, T>,
}

impl<T> Default for Queues<T> {
    fn default() -> Self {
        let (plain, steps, spare) = Default::default();
        Self { plain, steps, last_emptied: None, spare, len: 0 }
    }
}

impl<T> Queues<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn insert(&mut self, key: OwnedKey, ticket: u64, value: T) {
        let names = key.step.map_or(&mut self.plain, |step| self.steps.entry(step).or_default());
        let mut entry = (ticket, value);
        match names.entry(key.name) {
            Entry::Vacant(place) => {
                place.insert(Queue { first: entry, later: mem::take(&mut self.spare) });
            }
            Entry::Occupied(queue) => {
                let Queue { first, later } = queue.into_mut();
                if ticket < first.0 {
                    mem::swap(first, &mut entry);
                }
                later.insert(entry.0, entry.1);
            }
        }
        self.len += 1;
    }

    /// The names that `key` would be among, unless there are none at all.
    fn names(&mut self, key: &OwnedKey) -> Option<&mut Names<T>> {
        match key.step {
            _ if self.is_empty() => None,
            None => Some(&mut self.plain),
            Some(step) => self.steps.get_mut(&step),
        }
    }

    fn queue(&mut self, key: &OwnedKey) -> Option<&mut Queue<T>> {
        self.names(key)?.get_mut(&key.name)
    }

    pub fn first(&mut self, key: &OwnedKey) -> Option<&T> {
        self.queue(key).map(|queue| &queue.first.1)
    }

    pub fn get_mut(&mut self, key: &OwnedKey, ticket: u64) -> Option<&mut T> {
        let Queue { first, later } = self.queue(key)?;
        if first.0 == ticket { Some(&mut first.1) } else { later.get_mut(&ticket) }
    }

    pub fn remove(&mut self, key: &OwnedKey, ticket: u64) -> Option<T> {
        let queue = self.queue(key)?;
        if queue.first.0 == ticket {
            return self.pop(key).map(|(_, value)| value);
        }
        queue.later.remove(&ticket).inspect(|_| self.len -= 1)
    }

    pub fn pop(&mut self, key: &OwnedKey) -> Option<(u64, T)> {
        self.pop_if(key, |_| true)
    }

    pub fn pop_if(&mut self, key: &OwnedKey, is_wanted: impl Fn(&T) -> bool) -> Option<(u64, T)> {
        let names = self.names(key)?;
        let Entry::Occupied(mut entry) = names.entry(key.name.clone()) else { return None };
        let queue = Some(entry.get_mut()).filter(|queue| is_wanted(&queue.first.1))?;
        let first = match queue.later.pop_first() {
            Some(next) => mem::replace(&mut queue.first, next),
            None => {
                let Queue { first, later } = entry.remove();
                if names.is_empty() {
                    if names.capacity() > KEPT_KEYS {
                        *names = Names::default();
                    }
                    key.step.inspect(|&step| self.note_emptied(step));
                }
                self.spare = later;
                first
            }
        };
        self.len -= 1;
        Some(first)
    }

    fn note_emptied(&mut self, step: u64) {
        if let Some(earlier) = self.last_emptied.replace(step).filter(|&earlier| earlier != step)
            && self.steps.get(&earlier).is_some_and(Map::is_empty)
        {
            self.steps.remove(&earlier);
        }
    }

    /// The name and step of each entry.
    pub fn keys(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        let steps = self.steps.iter().map(|(&step, names)| (Some(step), names));
        steps.chain([(None, &self.plain)]).flat_map(|(step, names)| {
            names.iter().flat_map(move |(name, queue)| {
                std::iter::repeat_n((name.as_str(), step), 1 + queue.later.len())
            })
        })
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let queues = self.steps.values_mut().chain([&mut self.plain]).flat_map(Map::values_mut);
        queues.flat_map(|queue| [&mut queue.first.1].into_iter().chain(queue.later.values_mut()))
    }

    /// Takes out every entry in `scope`.
    pub fn extract(&mut self, scope: &Scope) -> Vec<(OwnedKey, u64, T)> {
        let (plain, steps) = match scope {
            Scope::Everything => (mem::take(&mut self.plain), 0..=u64::MAX),
            Scope::Steps(steps) => (Names::default(), steps.clone()),
        };
        let steps = self.steps.extract_if(steps, |_, _| true);
        let mut entries = Vec::new();
        for (step, names) in steps.map(|(step, names)| (Some(step), names)).chain([(None, plain)]) {
            for (name, Queue { first, later }) in names {
                let entry =
                    |(ticket, value)| (OwnedKey { step, name: name.clone() }, ticket, value);
                entries.extend([first].into_iter().chain(later).map(entry));
            }
        }
        self.len -= entries.len();
        entries
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_behave_as_one_sorted_map_and_forget_empty_steps() {
        let mut die = fastrand::Rng::with_seed(1);
        let (mut queues, mut model) = (Queues::default(), BTreeMap::new());
        for value in 0..20_000 {
            let (step, name) = (die.u64(..6).checked_sub(1), ["a", "b"][die.usize(..2)]);
            let (key, ticket) = (OwnedKey { step, name: name.into() }, die.u64(..4));
            let first = (0..4).find(|&ticket| model.contains_key(&(step, name, ticket)));
            match die.u8(..40) {
                0 => {
                    let taken = queues.extract(&Scope::Steps(1..=2));
                    let mut taken = Vec::from_iter(taken.into_iter().map(|(.., value)| value));
                    let ended = model.extract_if((Some(1), "", 0)..(Some(3), "", 0), |_, _| true);
                    let mut ended = Vec::from_iter(ended.map(|(_, value)| value));
                    [&mut taken, &mut ended].into_iter().for_each(|values| values.sort_unstable());
                    assert_eq!(taken, ended);
                }
                1..10 => {
                    assert_eq!(queues.remove(&key, ticket), model.remove(&(step, name, ticket)))
                }
                10..22 => {
                    let expected = first.map(|t| (t, model.remove(&(step, name, t)).unwrap()));
                    assert_eq!(queues.pop(&key), expected);
                }
                _ => match model.get_mut(&(step, name, ticket)) {
                    Some(present) => assert_eq!(queues.get_mut(&key, ticket), Some(present)),
                    None => {
                        queues.insert(key, ticket, value);
                        model.insert((step, name, ticket), value);
                    }
                },
            }
            assert_eq!((queues.len(), queues.keys().count()), (model.len(), model.len()));
            assert!(queues.steps.values().filter(|names| names.is_empty()).count() <= 1);
        }
    }
}
