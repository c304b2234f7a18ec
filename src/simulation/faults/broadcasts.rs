//! Broadcasts: every rank gets the root's bytes, or the root hears that it has not.

use std::collections::BTreeSet;

use super::{
    keyed::STEPS,
    memory::{Pattern, blank},
    process::{Process, Task},
    world::World,
};
use crate::{
    Error, Rank, TensorSet,
    protocol::{BroadcastRequest, Matching, Outcome, Returned},
};

pub struct Broadcast {
    root: Rank,
    pattern: Pattern,
    step: Option<u64>,
    /// The ranks that have brought a tensor of the wrong size.
    misfits: BTreeSet<Rank>,
    /// The ranks that the root says have the data, and those that say they have not.
    reached: BTreeSet<Rank>,
    failed: BTreeSet<Rank>,
}

impl World {
    /// Comes back to a broadcast that was given up. With none, it starts the next that another rank
    /// has started, or else a new one.
    pub fn broadcast(&mut self, process: &mut Process) {
        let Some(founders) = process.founders.clone() else { return };
        if let Some(number) = process.given_up.pop_first() {
            let step = self.broadcasts[number].step;
            if step.is_none() && self.die.bool() {
                let was_given_up = process.engine.skip_broadcast(&founders);
                return assert!(was_given_up || self.contact.is_departed(process.pid));
            }
            return self.take_part(process, number, true);
        }
        let number = process.broadcasts;
        process.broadcasts += 1;
        if number == self.broadcasts.len() {
            // The longest are relayed.
            let (root, len) = (self.die.u32(..self.size()), self.any_len() * 2);
            let step = self.die.bool().then_some(STEPS + number as u64);
            let (pattern, (misfits, reached, failed)) =
                (self.memory.new_pattern(len), Default::default());
            self.broadcasts.push(Broadcast { root, pattern, step, misfits, reached, failed });
        }
        let Broadcast { root, ref mut misfits, .. } = self.broadcasts[number];
        if process.rank != root && self.die.u8(..16) == 0 {
            misfits.insert(process.rank);
        }
        self.take_part(process, number, false);
    }

    fn take_part(&mut self, process: &mut Process, number: usize, is_repeat: bool) {
        let Broadcast { root, pattern, step, ref misfits, .. } = self.broadcasts[number];
        let by_order = if is_repeat { Matching::Resume } else { Matching::Next };
        let matching = step.map_or(by_order, Matching::Step);
        let source = (process.rank == root).then(|| pattern.tensor(&process.pool));
        let tensor = if process.rank == root {
            source.clone()
        } else if misfits.contains(&process.rank) {
            Some(blank(&process.pool, pattern.len + 1))
        } else {
            self.die.bool().then(|| blank(&process.pool, pattern.len))
        };
        let mut set = tensor.map(|tensor| TensorSet::from([("w", tensor)]));
        let founders = process.founders.clone().expect("only founders broadcast");
        match process.engine.broadcast(BroadcastRequest::new(&founders, matching, root), &mut set) {
            Ok(handle) => process.wait_for(handle, Task::Broadcast(number), None),
            Err(error) => return self.check_error(process, &error),
        }
        // A repeat's tensors are not what is sent.
        if !is_repeat {
            process.lend(source);
        }
    }

    /// Starts the broadcasts that `process` is behind with. Says whether all have ended.
    pub fn drain_broadcasts(&mut self, process: &mut Process) -> bool {
        while process.founders.is_some()
            && (process.broadcasts < self.broadcasts.len() || !process.given_up.is_empty())
        {
            self.broadcast(process);
        }
        !process.tasks().any(|task| matches!(task, Task::Broadcast(_)))
    }

    pub fn check_broadcast(&mut self, process: &Process, number: usize, outcome: Outcome) {
        let Broadcast { root, pattern, ref misfits, .. } = self.broadcasts[number];
        let mut reached = BTreeSet::from_iter((0..self.size()).filter(|_| process.rank == root));
        let (result, returned) = outcome.unpack();
        match &result {
            Ok(()) => assert!(!misfits.contains(&process.rank), "a misfit has succeeded"),
            Err(Error::Mismatch(_)) if misfits.contains(&process.rank) => {}
            Err(Error::Incomplete { failures }) => {
                for (rank, error) in failures {
                    reached.remove(rank);
                    if !misfits.contains(rank) {
                        self.check_error(process, error);
                    }
                }
            }
            Err(error) => {
                reached.clear();
                self.check_error(process, error);
            }
        }
        // One that closes fails even if it has the data, and has said so.
        let has_failed = result.is_err() && !self.contact.is_departed(process.pid);
        let broadcast = &mut self.broadcasts[number];
        broadcast.reached.extend(reached);
        broadcast.failed.extend((has_failed && process.rank != root).then_some(process.rank));
        assert!(broadcast.reached.is_disjoint(&broadcast.failed), "the root has missed a failure");

        match (result, returned) {
            (Ok(()), Returned::Filled(filled)) => {
                let tensor = filled.finish(&process.pool).unwrap().swap_remove("w").unwrap();
                assert_eq!(Pattern::of(&tensor), pattern);
                self.memory.take_back(tensor);
            }
            (Err(_), Returned::Filled(filled)) => {
                filled.reclaim().into_iter().flatten().for_each(|(_, t)| self.memory.take_back(t));
            }
            // The root's are among the operations' sources.
            (_, Returned::Set(_)) if process.rank == root => {}
            (Err(_), Returned::Set(set)) => {
                set.into_iter().for_each(|(_, t)| self.memory.take_back(t))
            }
            (result, _) => assert!(result.is_err(), "a broadcast has succeeded with no tensors"),
        }
    }
}
