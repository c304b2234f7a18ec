//! Which of a group's broadcasts a call means: the next in order, a step, or one to be resumed.

use rangemap::RangeInclusiveSet;

use crate::{
    Error, Result, limits,
    protocol::{OpId, wire::frame::Turn},
};

/// How a call to broadcast finds the other ranks' calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Matching {
    /// By the order of the calls. It is refused while an earlier one has been given up.
    Next,
    /// As `Next`, but it takes up the earliest one that was given up, if there is any.
    Resume,
    /// By this step, in any order. It takes up a call of that step that was given up.
    Step(u64),
}

pub(super) enum Match {
    New(Turn),
    Repeat(OpId),
}

/// One group's broadcasts on this rank.
#[derive(Default)]
pub(super) struct Turns {
    numbers: RangeInclusiveSet<u64>,
    steps: RangeInclusiveSet<u64>,
    /// Those whose callers have stopped waiting and may come back, in the order in which they did.
    given_up: Vec<(Turn, OpId)>,
}

impl Turns {
    pub fn find(&self, matching: Matching) -> Result<Match> {
        match (matching, self.earliest_given_up()) {
            (Matching::Step(step), _) => self.find_step(step),
            (Matching::Next, Some(_)) => Err(Error::BroadcastGivenUp),
            (Matching::Resume, Some(op)) => Ok(Match::Repeat(op)),
            (Matching::Next | Matching::Resume, None) => {
                let unused = self.numbers.gaps(&(0..=u64::MAX)).next();
                Ok(Match::New(Turn::Nth(*unused.expect("numbers do not run out").start())))
            }
        }
    }

    fn find_step(&self, step: u64) -> Result<Match> {
        if let Some(&(_, op)) = self.given_up.iter().find(|(turn, _)| *turn == Turn::Step(step)) {
            return Ok(Match::Repeat(op));
        }
        if self.steps.contains(&step) {
            return Err(Error::Invalid(format!(
                "this group has had its broadcast of step {step}, or is still waiting for it; \
                 use another step, or a group with another name"
            )));
        }
        Ok(Match::New(Turn::Step(step)))
    }

    /// Of those that match by order.
    pub fn earliest_given_up(&self) -> Option<OpId> {
        let ordered = self.given_up.iter().filter(|(turn, _)| matches!(turn, Turn::Nth(_)));
        ordered.min_by_key(|(turn, _)| *turn).map(|&(_, op)| op)
    }

    pub fn is_taken(&self, turn: Turn) -> bool {
        match turn {
            Turn::Nth(number) => self.numbers.contains(&number),
            Turn::Step(step) => self.steps.contains(&step),
        }
    }

    pub fn take(&mut self, turn: Turn) {
        match turn {
            Turn::Nth(number) => self.numbers.insert(number..=number),
            Turn::Step(step) => self.steps.insert(step..=step),
        }
        if self.steps.len() > limits::ENDED_STEPS
            && let Some(lowest) = self.steps.first()
        {
            self.steps.remove(lowest.clone());
        }
    }

    /// The call that took `turn` has turned out to belong to another group.
    pub fn put_back(&mut self, turn: Turn) {
        match turn {
            Turn::Nth(number) => self.numbers.remove(number..=number),
            Turn::Step(step) => self.steps.remove(step..=step),
        }
    }

    pub fn give_up(&mut self, turn: Turn, op: OpId) {
        self.forget(op);
        self.given_up.push((turn, op));
    }

    pub fn forget(&mut self, op: OpId) {
        self.given_up.retain(|&(_, given_up)| given_up != op);
    }

    pub fn is_given_up(&self, op: OpId) -> bool {
        self.given_up.iter().any(|&(_, given_up)| given_up == op)
    }

    /// Those that were given up, whatever their kind.
    pub fn all_given_up(&self) -> Vec<OpId> {
        self.given_up.iter().map(|&(_, op)| op).collect()
    }

    /// Those with a step that were given up, apart from the `latest` to be.
    pub fn given_up_steps(&self, latest: usize) -> Vec<OpId> {
        let stepped = self.given_up.iter().rev().filter(|(turn, _)| matches!(turn, Turn::Step(_)));
        stepped.skip(latest).map(|&(_, op)| op).collect()
    }
}
