//! One-sided access: pages are right, and a region comes back only when no peer can touch it.

use std::ops::Range;

use super::{
    memory::{Pattern, blank},
    process::{Process, Task},
    world::World,
};
use crate::{
    Error, Rank,
    protocol::{Access, Goods, Outcome},
};

/// Every region holds this, and every write puts the same elements back.
const REGION: Pattern = Pattern { first: 0, len: 12_000 };

/// A region, stale or not.
#[derive(Clone, Copy)]
pub struct Region {
    /// With its incarnation.
    owner: (Rank, u64),
    number: u64,
}

impl Process {
    pub fn revoke(&mut self) {
        if let Some(region) = self.region.take() {
            let handle = self.engine.revoke(region);
            self.wait_for(handle, Task::Revoke, None);
        }
    }

    pub fn are_pages_drained(&self) -> bool {
        !self.tasks().any(|task| matches!(task, Task::ReadPage(_) | Task::WritePage | Task::Revoke))
    }
}

impl World {
    pub fn expose_or_revoke(&mut self, process: &mut Process) {
        if process.region.is_some() {
            return process.revoke();
        }
        let owner = (process.rank, process.engine.roster().member(process.rank).incarnation);
        process.region = process.engine.expose(&mut Some(REGION.tensor(&process.pool)), true).ok();
        self.regions.extend(process.region.map(|number| Region { owner, number }));
    }

    pub fn access_a_page(&mut self, process: &mut Process) {
        let others = self.regions.iter().rev().filter(|region| region.owner.0 != process.rank);
        let Some(&Region { owner, number }) = self.die.choice(Vec::from_iter(others.take(3)))
        else {
            return;
        };
        let (start, is_write) = (self.die.usize(..REGION.len), self.die.bool());
        let page = start..self.die.usize(start..REGION.len) + 1;
        let ranges = Vec::from_iter(std::iter::once(page.start * 8..page.end * 8));
        let (tensor, task) = if is_write {
            (REGION.tensor(&process.pool), Task::WritePage)
        } else {
            (blank(&process.pool, REGION.len), Task::ReadPage(page))
        };
        let (ours, theirs) = (process.pid, process.knows(owner.0));
        let (reader, holder) = if is_write { (theirs, ours) } else { (ours, theirs) };
        self.contact.note_pages(reader, holder);
        let access = Access { region: number, is_write, ranges: ranges.clone() };
        match process.engine.access(owner, access, (&mut Some(tensor), &ranges), None) {
            Ok(handle) => process.wait_for(handle, task, Some(owner.0)),
            Err(error) => self.check_access(process, &Err(error)),
        }
    }

    pub fn check_access(&self, process: &Process, result: &crate::Result<()>) {
        match result {
            Ok(()) | Err(Error::StaleHandle { .. }) => {}
            Err(error) => self.check_error(process, error),
        }
    }

    pub fn check_read(&mut self, process: &Process, page: Range<usize>, outcome: Outcome) {
        let (result, goods) = outcome.unpack();
        self.check_access(process, &result);
        let Goods::Tensor(tensor) = goods else {
            return assert!(result.is_err(), "a read has succeeded with no tensor");
        };
        if result.is_ok() {
            assert_eq!(Pattern::of_part(&tensor, page.clone()).first, REGION.first + page.start);
        }
        self.memory.take_back(tensor);
    }

    pub fn check_revocation(&mut self, process: &Process, outcome: Outcome) {
        match outcome.unpack() {
            (Ok(()), Goods::Tensor(tensor)) => {
                assert_eq!(Pattern::of(&tensor), REGION);
                self.memory.take_back(tensor);
            }
            (Err(Error::Shared), _) if self.may_have_quarantine(process) => {}
            (result, _) => panic!("a region was kept for no reason: {result:?}"),
        }
    }
}
