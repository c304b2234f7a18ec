//! Which steps have ended, so that late operations fail instead of waiting.

use std::{ops::RangeInclusive, sync::Arc};

use rangemap::RangeInclusiveMap;

use crate::{
    Error, Rank, Result, limits,
    protocol::{
        Map,
        wire::{frame::Frame, key::Step},
    },
};

/// By the rank that ended them, and whether they are internal. Consecutive steps with one reason
/// are one entry, so a job that closes each step in turn remembers all of them in constant space.
#[derive(Default)]
pub(crate) struct EndedSteps(Map<(Rank, bool), RangeInclusiveMap<Step, Arc<str>>>);

impl EndedSteps {
    pub fn insert(&mut self, by: Rank, steps: RangeInclusive<Step>, reason: &str) {
        let ended = self.0.entry((by, steps.start().is_internal())).or_default();
        ended.insert(steps, reason.into());
        if ended.len() > limits::ENDED_STEPS
            && let Some((lowest, _)) = ended.first_range_value()
        {
            ended.remove(lowest.clone());
        }
    }

    pub fn forget(&mut self, by: Rank) {
        self.0.remove(&(by, false));
        self.0.remove(&(by, true));
    }

    /// Fails if one of `ranks` has ended `step`.
    #[inline]
    pub fn check(&self, step: Option<Step>, ranks: [Rank; 2]) -> Result<()> {
        step.map_or(Ok(()), |step| self.check_step(step, ranks))
    }

    fn check_step(&self, step: Step, ranks: [Rank; 2]) -> Result<()> {
        for by in ranks {
            if let Some(ended) = self.0.get(&(by, step.is_internal()))
                && let Some(reason) = ended.get(&step)
            {
                return Err(Error::StepEnded { step: step.number, by, reason: reason.clone() });
            }
        }
        Ok(())
    }

    /// The frames that tell a new peer of all the steps that `by` has ended.
    pub fn frames(&self, by: Rank) -> impl Iterator<Item = Frame> {
        let kinds = [false, true].map(|is_internal| self.0.get(&(by, is_internal)));
        let ended = kinds.into_iter().flatten().flat_map(RangeInclusiveMap::iter);
        ended.map(|(steps, reason)| Frame::EndSteps {
            steps: steps.clone(),
            reason: reason.to_string(),
        })
    }
}
