//! Queues by key, in which finding one takes the same time however many there are.

use std::{collections::BTreeMap, mem};

use smol_str::SmolStr;

use super::{
    StickyMap,
    keyed::{OwnedKey, Scope},
    line::Line,
};

/// Room for more keys or entries than this is given back when none is left.
const KEPT: usize = 4096;

/// One queue per key, each in order of its entries' tickets. An empty queue takes no room, and an
/// entry that is put back with its old ticket regains its old place.
pub(super) struct Queues<T> {
    plain: Names<T>,
    /// Apart by step, so that ending one looks at no other.
    steps: BTreeMap<u64, Names<T>>,
    /// The only step that may be empty. It and `spare` keep steady traffic from allocating.
    last_emptied: Option<u64>,
    spare: Option<Box<Line<T>>>,
    len: usize,
}

type Names<T> = StickyMap<SmolStr, Queue<T>>;

/// Most have one entry, which takes no allocation.
struct Queue<T> {
    first: (u64, T),
    later: Option<Box<Line<T>>>,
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
        if let Some(index) = names.find(&key.name) {
            let Queue { first, later } = &mut names[index];
            if ticket < first.0 {
                mem::swap(first, &mut entry);
            }
            let later = later.get_or_insert_with(|| self.spare.take().unwrap_or_default());
            later.insert(entry.0, entry.1);
        } else {
            names.insert(key.name, Queue { first: entry, later: None });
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
        let names = self.names(key)?;
        names.find(&key.name).map(|index| &mut names[index])
    }

    pub fn first(&mut self, key: &OwnedKey) -> Option<&T> {
        self.queue(key).map(|queue| &queue.first.1)
    }

    pub fn get_mut(&mut self, key: &OwnedKey, ticket: u64) -> Option<&mut T> {
        let Queue { first, later } = self.queue(key)?;
        if first.0 == ticket {
            Some(&mut first.1)
        } else {
            later.as_mut()?.as_map().get_mut(&ticket)
        }
    }

    pub fn remove(&mut self, key: &OwnedKey, ticket: u64) -> Option<T> {
        let queue = self.queue(key)?;
        if queue.first.0 == ticket {
            return self.pop(key).map(|(_, value)| value);
        }
        queue.later.as_mut()?.as_map().remove(&ticket).inspect(|_| self.len -= 1)
    }

    pub fn pop(&mut self, key: &OwnedKey) -> Option<(u64, T)> {
        self.pop_if(key, |_| true)
    }

    pub fn pop_if(&mut self, key: &OwnedKey, is_wanted: impl Fn(&T) -> bool) -> Option<(u64, T)> {
        let names = self.names(key)?;
        let index = names.find(&key.name).filter(|&index| is_wanted(&names[index].first.1))?;
        let queue = &mut names[index];
        let first = match queue.later.as_mut().and_then(|later| later.pop_first()) {
            Some(next) => mem::replace(&mut queue.first, next),
            None => {
                let (_, Queue { first, later }) = names.swap_remove_index(index)?;
                if names.is_empty() {
                    if names.capacity() > KEPT {
                        *names = Names::default();
                    }
                    key.step.inspect(|&step| self.note_emptied(step));
                }
                self.spare = later.filter(|later| later.capacity() <= KEPT).or(self.spare.take());
                first
            }
        };
        self.len -= 1;
        Some(first)
    }

    fn note_emptied(&mut self, step: u64) {
        if let Some(earlier) = self.last_emptied.replace(step).filter(|&earlier| earlier != step)
            && self.steps.get(&earlier).is_some_and(|names| names.is_empty())
        {
            self.steps.remove(&earlier);
        }
    }

    /// The name and step of each entry.
    pub fn keys(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        let steps = self.steps.iter().map(|(&step, names)| (Some(step), names));
        steps.chain([(None, &self.plain)]).flat_map(|(step, names)| {
            names.iter().flat_map(move |(name, queue)| {
                let later = queue.later.as_ref().map_or(0, |later| later.len());
                std::iter::repeat_n((name.as_str(), step), 1 + later)
            })
        })
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let names = self.steps.values_mut().chain([&mut self.plain]);
        names.flat_map(|names| names.values_mut()).flat_map(|Queue { first, later }| {
            let later = later.iter_mut().flat_map(|later| later.as_map().values_mut());
            [&mut first.1].into_iter().chain(later)
        })
    }

    /// Takes out every entry in `scope`.
    pub fn extract(&mut self, scope: &Scope) -> Vec<(OwnedKey, u64, T)> {
        let (plain, steps) = match scope {
            Scope::Everything => (mem::take(&mut self.plain), 0..=u64::MAX),
            Scope::Steps(steps) => (Names::default(), steps.clone()),
        };
        let steps = self.steps.extract_if(steps, |_, _| true);
        let mut entries = Vec::new();
        for (step, mut names) in steps.map(|(step, it)| (Some(step), it)).chain([(None, plain)]) {
            for (name, Queue { first, mut later }) in names.drain(..) {
                let entry =
                    |(ticket, value)| (OwnedKey { step, name: name.clone() }, ticket, value);
                let later = std::iter::from_fn(|| later.as_mut()?.pop_first());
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
