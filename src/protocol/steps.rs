//! Remembers which steps have ended, so that late operations fail instead of waiting.

use std::{ops::RangeInclusive, sync::Arc};

use rangemap::RangeInclusiveMap;

use super::{Map, frame::Frame};
use crate::{Error, Rank, Result, limits};

/// By the rank that ended them. Consecutive steps with one reason are one entry, so a job that
/// closes each step in turn remembers all of them in constant space.
#[derive(Default)]
pub(super) struct EndedSteps(Map<Rank, RangeInclusiveMap<u64, Arc<str>>>);

impl EndedSteps {
    pub fn insert(&mut self, by: Rank, steps: RangeInclusive<u64>, reason: &str) {
        let ended = self.0.entry(by).or_default();
        ended.insert(steps, reason.into());
        if ended.len() > limits::ENDED_STEPS
            && let Some((lowest, _)) = ended.first_range_value()
        {
            ended.remove(lowest.clone());
        }
    }

    pub fn forget(&mut self, by: Rank) {
        self.0.remove(&by);
    }

    /// Fails if one of `ranks` has ended `step`.
    #[inline]
    pub fn check(&self, step: Option<u64>, ranks: [Rank; 2]) -> Result<()> {
        step.map_or(Ok(()), |step| self.check_step(step, ranks))
    }

    fn check_step(&self, step: u64, ranks: [Rank; 2]) -> Result<()> {
        let ended = ranks.into_iter().find_map(|by| {
            let reason = self.0.get(&by)?.get(&step)?.clone();
            Some(Error::StepEnded { step, by, reason })
        });
        ended.map_or(Ok(()), Err)
    }

    /// The frames that tell a new peer of all the steps that `by` has ended.
    pub fn frames(&self, by: Rank) -> impl Iterator<Item = Frame> {
        let ended = self.0.get(&by).into_iter().flat_map(RangeInclusiveMap::iter);
        ended.map(|(steps, reason)| Frame::EndSteps {
            steps: steps.clone(),
            reason: reason.to_string(),
        })
    }
}
