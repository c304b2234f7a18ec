//! Queues by key, in which finding one takes the same time however many there are.

use std::{collections::BTreeMap, mem};

use super::names::{Names, Queue};
use crate::protocol::{
    Step,
    wire::key::{KeyRef, OwnedKey, Scope},
};

/// One queue per key, each in order of its entries' tickets. Empty queues do not pile up, and an
/// entry that is put back with its old ticket regains its old place.
pub(crate) struct Queues<T> {
    plain: Names<T>,
    /// Apart by step, so that ending one looks at no other.
    steps: BTreeMap<Step, Names<T>>,
    /// The only step that may be empty, which keeps steady traffic from allocating.
    last_emptied: Option<Step>,
    len: usize,
}

impl<T> Default for Queues<T> {
    fn default() -> Self {
        Self { plain: Names::default(), steps: BTreeMap::new(), last_emptied: None, len: 0 }
    }
}

impl<T> Queues<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn insert(&mut self, key: &OwnedKey, ticket: u64, value: T) {
        let names = match key.step {
            None => &mut self.plain,
            Some(step) => self.steps.entry(step).or_default(),
        };
        names.insert(&key.name, (ticket, value));
        self.len += 1;
    }

    /// The names of a step, unless there are none at all.
    #[inline]
    fn names(&mut self, step: Option<Step>) -> Option<&mut Names<T>> {
        match step {
            _ if self.is_empty() => None,
            None => Some(&mut self.plain),
            Some(step) => self.steps.get_mut(&step),
        }
    }

    fn queue(&mut self, key: &OwnedKey) -> Option<&mut Queue<T>> {
        self.names(key.step)?.get(key.name.as_bytes())
    }

    #[inline]
    pub fn first(&mut self, key: &OwnedKey) -> Option<&T> {
        if self.is_empty() {
            return None;
        }
        self.queue(key)?.first.as_ref().map(|(_, value)| value)
    }

    pub fn get_mut(&mut self, key: &OwnedKey, ticket: u64) -> Option<&mut T> {
        match self.queue(key)? {
            Queue { first: Some((first, value)), .. } if *first == ticket => Some(value),
            Queue { later, .. } => later.as_mut()?.as_map().get_mut(&ticket),
        }
    }

    pub fn remove(&mut self, key: &OwnedKey, ticket: u64) -> Option<T> {
        let queue = self.queue(key)?;
        if queue.first.as_ref()?.0 == ticket {
            return self.pop(key).map(|(_, value)| value);
        }
        let value = queue.later.as_mut()?.as_map().remove(&ticket)?;
        self.len -= 1;
        Some(value)
    }

    #[inline]
    pub fn pop(&mut self, key: &OwnedKey) -> Option<(u64, T)> {
        if self.is_empty() { None } else { self.pop_if(key.as_ref(), |_| true) }
    }

    #[inline]
    pub fn pop_if(&mut self, key: KeyRef<'_>, is_wanted: impl Fn(&T) -> bool) -> Option<(u64, T)> {
        let names = self.names(key.step)?;
        let first = names.pop_if(key.name, is_wanted)?;
        if let Some(step) = key.step.filter(|_| names.is_empty()) {
            self.note_emptied(step);
        }
        self.len -= 1;
        Some(first)
    }

    fn note_emptied(&mut self, step: Step) {
        if let Some(earlier) = self.last_emptied.replace(step).filter(|&earlier| earlier != step)
            && self.steps.get(&earlier).is_some_and(|names| names.is_empty())
        {
            self.steps.remove(&earlier);
        }
    }

    /// Each entry with its name and step. Those of one key come together.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Option<Step>, &T)> {
        let steps = self.steps.iter().map(|(step, names)| (Some(*step), names));
        let all = steps.chain([(None, &self.plain)]);
        all.flat_map(|(step, names)| names.iter().map(move |(name, value)| (name, step, value)))
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.steps.values_mut().chain([&mut self.plain]).flat_map(Names::values_mut)
    }

    /// Takes out every entry in `scope`.
    pub fn extract(&mut self, scope: &Scope) -> Vec<(OwnedKey, u64, T)> {
        let (plain, steps) = match scope {
            Scope::Everything => (mem::take(&mut self.plain), Step::ALL),
            Scope::Steps(steps) => (Names::default(), steps.clone()),
        };
        let steps = self.steps.extract_if(steps, |_, _| true);
        let mut entries = Vec::new();
        for (step, names) in steps.map(|(step, it)| (Some(step), it)).chain([(None, plain)]) {
            let entry = |(name, ticket, value)| (OwnedKey { step, name }, ticket, value);
            entries.extend(names.into_entries().map(entry));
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
            let (step, name) =
                (die.u64(..6).checked_sub(1).map(Step::callers), ["a", "b", "c"][die.usize(..3)]);
            let (key, ticket) = (OwnedKey { step, name: name.into() }, die.u64(..4));
            let first = (0..4).find(|&ticket| model.contains_key(&(step, name, ticket)));
            match die.u8(..40) {
                0 => {
                    let taken = queues.extract(&Scope::Steps(Step::callers(1)..=Step::callers(2)));
                    let mut taken = Vec::from_iter(taken.into_iter().map(|(.., value)| value));
                    let ended = model.extract_if(
                        (Some(Step::callers(1)), "", 0)..(Some(Step::callers(3)), "", 0),
                        |_, _| true,
                    );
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
                        queues.insert(&key, ticket, value);
                        model.insert((step, name, ticket), value);
                    }
                },
            }
            assert_eq!((queues.len(), queues.iter().count()), (model.len(), model.len()));
            assert!(queues.steps.values().filter(|names| names.is_empty()).count() <= 1);
        }
    }
}
