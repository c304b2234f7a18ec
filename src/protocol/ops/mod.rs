//! The table of operations. Each finishes exactly once, and then waits here to be collected.

pub(super) mod filled;
pub(super) mod lease;

use slotmap::SlotMap;

use crate::{Error, Result, Tensor, TensorSet, limits};
pub use filled::Arrays;
pub(crate) use filled::Filled;
pub(crate) use lease::Lease;

slotmap::new_key_type! {
    pub(crate) struct OpId;
}

impl OpId {
    /// Stands for any operation that succeeded as it started, and so needs no place in the table.
    pub fn succeeded() -> Self {
        slotmap::Key::null()
    }
}

/// How an operation ended, and the memory that goes back to its caller either way.
pub(crate) struct Outcome {
    /// Boxed, like the large kinds of `Returned`, since a small message moves this many times.
    pub result: Result<(), Box<Error>>,
    pub returned: Returned,
    /// For a receive that has been collected, its sender's tag. It is a whole word, since copying
    /// around padding stalls the CPU, for a twentieth of a small message's time.
    tag: usize,
}

#[derive(Default)]
pub(crate) enum Returned {
    #[default]
    None,
    Tensor(Tensor),
    /// Those of a region, or of a batch that reads one.
    Tensors(Vec<Tensor>),
    /// A tensor that has come, and the receive's own, into which it has yet to be copied.
    Pair(Tensor, Tensor),
    /// A set that nothing was received into.
    Set(Box<TensorSet>),
    /// A set that a fetch had begun to fill.
    Incomplete(Box<TensorSet>),
    Filled(Box<Filled>),
    Version(Box<Lease>),
}

impl Outcome {
    pub fn new(result: Result<()>, returned: impl Into<Returned>) -> Self {
        Self { result: result.map_err(Box::new), returned: returned.into(), tag: 0 }
    }

    pub fn ok(returned: impl Into<Returned>) -> Self {
        Self { result: Ok(()), returned: returned.into(), tag: 0 }
    }

    pub fn failed(error: Error, returned: impl Into<Returned>) -> Self {
        Self::new(Err(error), returned)
    }

    pub fn tag(&self) -> u8 {
        self.tag as u8
    }

    pub fn set_tag(&mut self, tag: u8) {
        self.tag = tag.into();
    }

    pub fn unpack(self) -> (Result<()>, Returned) {
        (self.result.map_err(|error| *error), self.returned)
    }
}

impl From<Result<()>> for Outcome {
    fn from(result: Result<()>) -> Self {
        Self::new(result, Returned::None)
    }
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        Err(error).into()
    }
}

impl From<Option<Tensor>> for Returned {
    fn from(tensor: Option<Tensor>) -> Self {
        tensor.map_or(Self::None, Self::Tensor)
    }
}

impl From<Option<Vec<Tensor>>> for Returned {
    fn from(tensors: Option<Vec<Tensor>>) -> Self {
        tensors.map_or(Self::None, Self::Tensors)
    }
}

impl From<Option<TensorSet>> for Returned {
    fn from(set: Option<TensorSet>) -> Self {
        set.map_or(Self::None, |set| Self::Set(set.into()))
    }
}

enum State {
    /// With the memory that it will return, if it has that early.
    Running(Returned),
    /// Running, though nobody will collect it. It still counts toward the limit.
    Detached,
    Finished(Outcome),
}

#[derive(Default)]
pub(crate) struct Ops {
    states: SlotMap<OpId, State>,
    /// Operations whose callers have yet to be woken.
    pub finished: Vec<OpId>,
}

impl Ops {
    pub fn check_room(&self) -> Result<()> {
        Error::check_limit(self.states.len() + 1, limits::OPERATIONS, "operations at once")
    }

    #[inline]
    pub fn start(&mut self) -> OpId {
        self.states.insert(State::Running(Returned::None))
    }

    pub fn set_aside(&mut self, op: OpId, returned: Returned) {
        if let State::Running(aside) = &mut self.states[op] {
            *aside = returned;
        }
    }

    #[inline]
    pub fn finish(&mut self, op: OpId, outcome: impl Into<Outcome>) {
        let state = &mut self.states[op];
        let mut outcome = outcome.into();
        match state {
            State::Running(aside) if matches!(outcome.returned, Returned::None) => {
                outcome.returned = std::mem::take(aside);
            }
            State::Running(_) => {}
            State::Detached => {
                self.states.remove(op);
                return;
            }
            State::Finished(_) => unreachable!("an operation finishes once"),
        }
        *state = State::Finished(outcome);
        self.finished.push(op);
    }

    /// Takes the outcome, if there is one yet. Only a retried request can be collected twice.
    #[inline]
    pub fn collect(&mut self, op: OpId) -> Option<Outcome> {
        match self.states.get(op) {
            Some(State::Finished(_)) => self.remove(op),
            Some(_) => None,
            None if op == OpId::succeeded() => Some(Outcome::ok(Returned::None)),
            None => Some(Error::DuplicateRequest.into()),
        }
    }

    /// Fails an operation that had finished, and drops what it had received.
    pub fn overrule(&mut self, op: OpId, error: Error) {
        self.states[op] = State::Finished(Err(error).into());
    }

    #[inline]
    pub fn remove(&mut self, op: OpId) -> Option<Outcome> {
        match self.states.remove(op)? {
            State::Finished(outcome) => Some(outcome),
            _ => None,
        }
    }

    /// Lets go of the caller's own set, which the operation was going to return.
    pub fn drop_set(&mut self, op: OpId) {
        if let Some(State::Running(returned) | State::Finished(Outcome { returned, .. })) =
            self.states.get_mut(op)
            && let Returned::Set(set) = returned
        {
            **set = TensorSet::new();
        }
    }

    pub fn is_running(&self, op: OpId) -> bool {
        matches!(self.states.get(op), Some(State::Running(_) | State::Detached))
    }

    pub fn running(&self) -> impl Iterator<Item = OpId> {
        self.states.keys().filter(|&op| self.is_running(op))
    }

    pub fn is_detached(&self, op: OpId) -> bool {
        matches!(self.states[op], State::Detached)
    }

    /// Lets the operation run on, to be dropped when it finishes.
    pub fn detach(&mut self, op: OpId) {
        match self.states.get_mut(op) {
            Some(running @ State::Running(_)) => *running = State::Detached,
            _ => {
                self.states.remove(op);
            }
        }
    }
}
