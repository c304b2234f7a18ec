//! Broadcasts: every rank gets the root's bytes, or the root hears that it has not.

use std::collections::BTreeSet;

use super::{
    memory::{Pattern, blank},
    process::{Process, Task},
    world::World,
};
use crate::{
    Error, Rank, TensorSet,
    protocol::{Goods, Outcome},
};

pub struct Broadcast {
    root: Rank,
    pattern: Pattern,
    /// The ranks that have brought a tensor of the wrong size.
    misfits: BTreeSet<Rank>,
    /// The ranks that the root says have the data, and those that say they have not.
    reached: BTreeSet<Rank>,
    failed: BTreeSet<Rank>,
}

impl World {
    /// Starts the next broadcast that another rank has started, or else a new one.
    pub fn broadcast(&mut self, process: &mut Process) {
        let Some(founders) = process.founders.clone() else { return };
        let number = process.broadcasts;
        process.broadcasts += 1;
        if number == self.broadcasts.len() {
            // The longest are relayed.
            let (root, len) = (self.die.u32(..self.size()), self.any_len() * 2);
            let (pattern, (misfits, reached, failed)) =
                (self.memory.new_pattern(len), Default::default());
            self.broadcasts.push(Broadcast { root, pattern, misfits, reached, failed });
        }
        let Broadcast { root, pattern, ref mut misfits, .. } = self.broadcasts[number];
        let tensor = match self.die.u8(..16) {
            _ if process.rank == root => Some(pattern.tensor(&process.pool)),
            0 => {
                misfits.insert(process.rank);
                Some(blank(&process.pool, pattern.len + 1))
            }
            1..8 => Some(blank(&process.pool, pattern.len)),
            _ => None,
        };
        let mut set = tensor.map(|tensor| TensorSet::from([("w", tensor)]));
        match process.engine.broadcast(&founders, root, &mut set) {
            Ok(handle) => process.wait_for(handle, Task::Broadcast(number), None),
            Err(error) => self.check_error(process, &error),
        }
    }

    /// Starts the broadcasts that `process` is behind with. Says whether all have ended.
    pub fn drain_broadcasts(&mut self, process: &mut Process) -> bool {
        while process.founders.is_some() && process.broadcasts < self.broadcasts.len() {
            self.broadcast(process);
        }
        !process.tasks().any(|task| matches!(task, Task::Broadcast(_)))
    }

    pub fn check_broadcast(&mut self, process: &Process, number: usize, outcome: Outcome) {
        let Broadcast { root, pattern, ref misfits, .. } = self.broadcasts[number];
        let mut reached = BTreeSet::from_iter((0..self.size()).filter(|_| process.rank == root));
        let (result, goods) = outcome.unpack();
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

        match (result, goods) {
            (Ok(()), Goods::Sink(_, payload)) => {
                let tensor = payload.reclaim_or_copy(&process.pool).unwrap().remove(0);
                assert_eq!(Pattern::of(&tensor), pattern);
                self.memory.take_back(tensor);
            }
            (Err(_), Goods::Sink(_, payload)) => {
                payload.reclaim().into_iter().flatten().for_each(|t| self.memory.take_back(t));
            }
            (_, Goods::Set(set)) => {
                set.into_iter().for_each(|(_, tensor)| self.memory.take_back_when_free(tensor));
            }
            (result, _) => assert!(result.is_err(), "a broadcast has succeeded with no tensors"),
        }
    }
}
