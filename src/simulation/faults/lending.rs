//! Versions and pages, among the other operations and their faults.

use super::{Process, World, numbered};
use crate::{
    Error, Rank, Tensor, TensorSet,
    protocol::{Access, Goods, Outcome},
};

/// Every region holds these elements, and every write puts the same ones back.
const REGION: (usize, usize) = (7, 40_000);
const PUBLISHER: Rank = 0;

#[derive(Clone, Copy, Debug)]
pub(super) enum Task {
    Fetch(u64),
    Withdraw,
    /// With the first and the last element of its only page.
    Read(usize, usize),
    Write,
    Revoke,
}

#[derive(Default)]
pub(super) struct Loans {
    /// The length of each version.
    versions: Vec<usize>,
    /// The owner and number of each region, stale or not.
    regions: Vec<((Rank, u64), u64)>,
    /// Memory that was handed back, and then overwritten.
    returned: Vec<Tensor>,
}

impl Loans {
    fn take_back(&mut self, mut tensor: Tensor) {
        tensor.as_bytes_mut().expect("what is handed back is writable").fill(0xff);
        self.returned.push(tensor);
    }

    pub fn check_quiet(&self) {
        let is_intact = |t: &Tensor| t.as_slice::<u64>().unwrap().iter().all(|&n| n == u64::MAX);
        assert!(self.returned.iter().all(is_intact), "memory was written after it was returned");
    }
}

impl World {
    pub(super) fn use_versions(&mut self, rank: Rank, process: &mut Process) {
        let (engine, count) = (&mut process.engine, self.loans.versions.len() as u64);
        let roll = self.die.u8(..16);
        if roll < 10 && !process.leases.is_empty() {
            let lease = process.leases.swap_remove(self.die.usize(..process.leases.len()));
            if rank == PUBLISHER && lease.version + 1 == count && roll > 0 {
                return process.leases.push(lease);
            }
            let (id, tensors) = lease.end();
            if self.die.bool() {
                engine.release_version(id);
            } else {
                let handle = engine.withdraw(id, tensors);
                process.pending.push((handle, super::Task::Lending(Task::Withdraw)));
            }
        }
        if rank == PUBLISHER && (count == 0 || roll < 2) {
            let len = self.len();
            let set = TensorSet::from([("w", numbered(count as usize, len))]);
            if let Ok(lease) = process.engine.publish(("w", count), &set, blake3::hash(&[])) {
                process.leases.push(lease);
                self.loans.versions.push(len);
            }
        } else if count > 0
            && self.die.bool()
            && let Ok(handle) = process.engine.fetch("w", Some(count - 1))
        {
            process.pending.push((handle, super::Task::Lending(Task::Fetch(count - 1))));
        }
    }

    pub(super) fn use_pages(&mut self, rank: Rank, process: &mut Process) {
        let engine = &mut process.engine;
        let (handle, task) = match (process.region, self.die.u8(..4)) {
            (None, _) => {
                process.region = engine.expose(&mut Some(numbered(REGION.0, REGION.1)), true).ok();
                let owner = (rank, engine.roster().member(rank).incarnation);
                return self.loans.regions.extend(process.region.map(|region| (owner, region)));
            }
            (Some(region), 0) => {
                process.region = None;
                (Ok(engine.revoke(region)), Task::Revoke)
            }
            _ => {
                let count = self.loans.regions.len();
                let (owner, region) =
                    self.loans.regions[self.die.usize(count.saturating_sub(4)..count)];
                let (start, is_write) = (self.die.usize(..REGION.1), self.die.bool());
                let end = self.die.usize(start..REGION.1) + 1;
                let ranges = Vec::from_iter(std::iter::once(start * 8..end * 8));
                let mut tensor = Some(numbered(if is_write { REGION.0 } else { 0 }, REGION.1));
                let access = Access { region, is_write, ranges: ranges.clone() };
                let task = if is_write { Task::Write } else { Task::Read(start, end - 1) };
                (engine.access(owner, access, (&mut tensor, &ranges), None), task)
            }
        };
        process.pending.extend(handle.ok().map(|handle| (handle, super::Task::Lending(task))));
    }

    /// A fetch that never heard of its publisher waits for another.
    pub(super) fn must_end_lending(&self, process: &Process, task: &Task) -> bool {
        let ends = [PUBLISHER, process.engine.roster().me];
        !matches!(task, Task::Fetch(_)) || !ends.iter().any(|rank| self.faulty.contains(rank))
    }

    pub(super) fn check_lending(
        &mut self,
        rank: Rank,
        process: &mut Process,
        task: Task,
        Outcome { result, goods }: Outcome,
    ) {
        let is_explained = match (task, &result) {
            (_, Ok(())) => true,
            (Task::Fetch(_), Err(Error::NoSuchVersion { .. } | Error::PeerFailed { .. })) => true,
            (Task::Read(..) | Task::Write, Err(Error::StaleHandle { .. })) => true,
            (Task::Revoke, Err(Error::Shared)) => !self.faulty.is_empty(),
            (_, Err(error)) => self.explains(rank, error),
        };
        assert!(is_explained, "rank {rank} failed for no reason in {task:?}: {result:?}");
        match (task, goods) {
            (Task::Fetch(version), Goods::Version(lease)) => {
                let sent = numbered(version as usize, self.loans.versions[version as usize]);
                assert!(lease.tensors.get("w") == Some(&sent), "a version has wrong bytes");
                process.leases.push(*lease);
            }
            (Task::Withdraw, Goods::Set(set)) => {
                // Another lease may share them. If none does, a reader would see this.
                for (_, mut tensor) in *set {
                    _ = tensor.as_bytes_mut().map(|bytes| bytes.fill(0xff));
                }
            }
            (Task::Read(first, last), Goods::Tensor(tensor)) => {
                let page = |t: &Tensor| t.as_slice::<u64>().unwrap()[first..=last].to_vec();
                let is_right = page(&tensor) == page(&numbered(REGION.0, REGION.1));
                assert!(result.is_err() || is_right, "a page has wrong bytes");
                self.loans.take_back(tensor);
            }
            (Task::Revoke, Goods::Tensor(tensor)) => {
                assert!(tensor == numbered(REGION.0, REGION.1), "a region has wrong bytes");
                self.loans.take_back(tensor);
            }
            (task, _) => assert!(result.is_err() || matches!(task, Task::Write), "no goods"),
        }
    }
}
