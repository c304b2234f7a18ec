//! Published versions: a fetch gets the very version that it names, from whoever holds it.

use super::{
    memory::Pattern,
    process::{Process, Task},
    world::World,
};
use crate::{
    Error, Rank, TensorSet,
    protocol::{Outcome, Returned},
};

const PUBLISHER: Rank = 0;
const NAME: &str = "weights";

impl World {
    pub fn publish(&mut self, process: &mut Process) {
        if process.rank != PUBLISHER {
            return;
        }
        let (number, len) = (self.versions.len() as u64, self.any_len() * 2);
        let pattern = self.memory.new_pattern(len);
        let set = TensorSet::from([("w", pattern.tensor(&process.pool))]);
        match process.engine.publish(NAME, number, &set, blake3::hash(&[])) {
            Ok(lease) => process.leases.push(lease),
            Err(error) => return self.check_error(process, &error),
        }
        self.versions.push(pattern);
    }

    pub fn fetch(&mut self, process: &mut Process) {
        let Some(latest) = (self.versions.len() as u64).checked_sub(1) else { return };
        match process.engine.fetch(NAME, Some(latest), false, &mut None, Default::default()) {
            Ok(handle) => process.wait_for(handle, Task::Fetch(latest), None),
            Err(error) => self.check_error(process, &error),
        }
    }

    pub fn end_a_lease(&mut self, process: &mut Process) {
        // The publisher mostly keeps its latest, so that there is something to fetch.
        let kept = usize::from(process.rank == PUBLISHER && self.die.u8(..8) > 0);
        let Some(index) = self.die.choice(0..process.leases.len().saturating_sub(kept)) else {
            return;
        };
        let lease = process.leases.remove(index);
        if process.leases.iter().all(|other| other.version != lease.version) {
            self.memory.take_back_when_free(lease.tensors["w"].clone());
        }
        if self.die.bool() {
            process.engine.release_version(lease);
        } else {
            let handle = process.engine.withdraw(lease);
            process.wait_for(handle, Task::Withdraw, None);
        }
    }

    /// Whether every call has ended that must. A fetch that never heard of its publisher waits
    /// for another.
    pub fn are_versions_drained(&self, process: &Process) -> bool {
        let may_wait = self.contact.may_have_lost(process, PUBLISHER);
        !process.tasks().any(|task| match task {
            Task::Fetch(_) => !may_wait,
            _ => matches!(task, Task::Withdraw),
        })
    }

    pub fn check_fetch(&self, process: &mut Process, number: u64, outcome: Outcome) {
        match outcome.unpack() {
            (Ok(()), Returned::Version(lease)) => {
                assert_eq!(Pattern::of(&lease.tensors["w"]), self.versions[number as usize]);
                process.leases.push(*lease);
            }
            (Ok(()), _) => panic!("a fetch has succeeded with no version"),
            // It was withdrawn before the fetch, or during it.
            (Err(Error::NoSuchVersion { .. } | Error::PeerFailed { peer: PUBLISHER, .. }), _) => {}
            (Err(error), _) => self.check_error(process, &error),
        }
    }

    pub fn check_withdrawal(&mut self, outcome: Outcome) {
        let is_returned =
            matches!(outcome.unpack(), (Ok(()), Returned::Set(set)) if set.len() == 1);
        assert!(is_returned, "a withdrawal has not returned its tensors");
    }
}
