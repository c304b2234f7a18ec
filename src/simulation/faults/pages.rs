//! One-sided access: pages are right, and a region comes back only when no peer can touch it.

use std::ops::Range;

use super::{
    memory::{Pattern, blank},
    process::{Process, Task},
    world::World,
};
use crate::{
    Error,
    protocol::{Access, Outcome, Owner, PageBatch, Returned},
    tensor::Selection,
};

/// Every region starts with this, for peers to read. The rest is blank, for them to write.
const READABLE: Pattern = Pattern { first: 0, len: 10_000 };
const LEN: usize = 2 * READABLE.len;

/// A region, stale or not.
pub struct Region {
    owner: Owner,
    number: u64,
    /// Each write has elements of its own, since one that fails may leave anything there.
    unwritten: usize,
    written: Vec<Range<usize>>,
}

impl Process {
    pub fn are_pages_drained(&self) -> bool {
        let is_of_pages =
            |task: &Task| matches!(task, Task::ReadPage(_) | Task::WritePage(..) | Task::Revoke(_));
        !self.tasks().any(is_of_pages)
    }
}

impl World {
    pub fn revoke(&mut self, process: &mut Process) {
        if let Some(index) = process.region.take() {
            let handle = process.engine.revoke(self.regions[index].number);
            process.wait_for(handle, Task::Revoke(index), None);
        }
    }

    pub fn expose_or_revoke(&mut self, process: &mut Process) {
        if process.region.is_some() {
            return self.revoke(process);
        }
        let owner = process.engine.as_owner();
        let mut tensor = Pattern { len: LEN, ..READABLE }.tensor(&process.pool);
        tensor.as_mut_slice::<u64>().unwrap()[READABLE.len..].fill(0);
        if let Ok(number) = process.engine.expose(&mut vec![tensor], true) {
            process.region = Some(self.regions.len());
            self.regions.push(Region {
                owner,
                number,
                unwritten: READABLE.len,
                written: Vec::new(),
            });
        }
    }

    pub fn access_a_page(&mut self, process: &mut Process) {
        let others =
            (0..self.regions.len()).rev().filter(|&at| self.regions[at].owner.rank != process.rank);
        let Some(index) = self.die.choice(Vec::from_iter(others.take(3))) else { return };
        let owner = self.regions[index].owner.clone();
        let Region { number, ref mut unwritten, .. } = self.regions[index];
        let is_write = self.die.bool() && *unwritten < LEN;
        let (page, tensor, task) = if is_write {
            let page = *unwritten..LEN.min(*unwritten + self.die.usize(1..5000));
            *unwritten = page.end;
            let tensor = Pattern { len: page.end, ..READABLE }.tensor(&process.pool);
            (page.clone(), tensor, Task::WritePage(index, page))
        } else {
            let start = self.die.usize(..READABLE.len);
            let page = start..self.die.usize(start..READABLE.len) + 1;
            (page.clone(), blank(&process.pool, READABLE.len), Task::ReadPage(page))
        };
        let source = is_write.then(|| tensor.clone());
        let mut selection = || {
            if self.die.bool() {
                return Selection::from(page.start * 8..page.end * 8);
            }
            Selection::Blocks { numbers: page.clone().collect(), cuts: Vec::new() }
        };
        let (local, selection) = (selection(), selection());
        let (ours, theirs) = (process.pid, process.knows(owner.rank));
        let (reader, holder) = if is_write { (theirs, ours) } else { (ours, theirs) };
        self.contact.note_pages(reader, holder);
        let access = Access { region: number, is_write, selection };
        let batch = PageBatch { access, local, notification: None };
        match process.engine.access(&owner, batch, &mut vec![tensor]) {
            Ok(handle) => process.wait_for(handle, task, Some(owner.rank)),
            Err(error) => return self.check_access(process, &Err(error)),
        }
        process.lend(source);
    }

    pub fn check_write(
        &mut self,
        process: &Process,
        region: usize,
        page: Range<usize>,
        outcome: Outcome,
    ) {
        let result = outcome.unpack().0;
        self.check_access(process, &result);
        self.regions[region].written.extend(result.is_ok().then_some(page));
    }

    pub fn check_access(&self, process: &Process, result: &crate::Result<()>) {
        match result {
            Ok(()) | Err(Error::StaleHandle { .. }) => {}
            Err(error) => self.check_error(process, error),
        }
    }

    pub fn check_read(&mut self, process: &Process, page: Range<usize>, outcome: Outcome) {
        let (result, returned) = outcome.unpack();
        self.check_access(process, &result);
        let Returned::Tensors(mut tensors) = returned else {
            return assert!(result.is_err(), "a read has succeeded with no tensor");
        };
        let tensor = tensors.remove(0);
        if result.is_ok() {
            assert_eq!(Pattern::of_part(&tensor, page.clone()).first, READABLE.first + page.start);
        }
        self.memory.take_back(tensor);
    }

    pub fn check_revocation(&mut self, process: &Process, region: usize, outcome: Outcome) {
        match outcome.unpack() {
            (Ok(()), Returned::Tensors(mut tensors)) => {
                let tensor = tensors.remove(0);
                for page in self.regions[region].written.iter().chain([&(0..READABLE.len)]) {
                    assert_eq!(Pattern::of_part(&tensor, page.clone()).first, page.start);
                }
                self.memory.take_back(tensor);
            }
            (Err(Error::Shared), _) if self.may_have_quarantine(process) => {}
            (result, _) => panic!("a region was kept for no reason: {result:?}"),
        }
    }
}
