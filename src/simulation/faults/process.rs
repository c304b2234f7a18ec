//! One simulated process: the production engine on its rails, and what its caller holds.

use std::{collections::BTreeSet, sync::Arc};

use super::{collectives::Member, keyed::Receive, memory::Pattern, versions::Area};
use crate::{
    Rank, Tensor,
    memory::Pool,
    protocol::{Engine, Handle, Ids, Job, Lease, Members, Roster},
    rail::{Rail, Rails},
};

/// Numbers a world's processes, since several may have one rank in turn. It is also the low byte
/// of the incarnation, so a roster tells which process a rank is taken for.
pub type Pid = usize;

pub struct Process {
    pub pid: Pid,
    pub rank: Rank,
    pub rails: Rails,
    pub engine: Engine,
    /// The jobs that copiers have, each with whether it has had its step.
    jobs: Vec<(Job, bool)>,
    pub ids: Arc<Ids>,
    pub pool: Arc<Pool>,
    /// Each buffer refers to its pool. This many references are not buffers'.
    pool_owners: usize,
    /// The processes that started the job, if this is one of them.
    pub founders: Option<Members>,
    /// Whether its caller has dropped the node, and so makes no more calls.
    pub is_dropped: bool,

    pub pending: Vec<Pending>,
    pub receives: Vec<Receive>,
    pub broadcasts: usize,
    /// The broadcasts that it has given up, and has yet to resume or skip.
    pub given_up: BTreeSet<usize>,
    pub member: Member,
    pub leases: Vec<Lease>,
    /// By its place in the world's list.
    pub region: Option<usize>,
}

/// An operation that its caller waits for.
pub struct Pending {
    pub handle: Handle,
    pub task: Task,
    /// The one peer without which it cannot go on.
    pub needs: Option<Rank>,
    /// The memory that it sends from, until the caller takes that back.
    pub source: Option<Tensor>,
}

#[derive(Debug)]
pub enum Task {
    Send(Pattern),
    /// By its place in `receives`.
    Receive(usize),
    Broadcast(usize),
    Fetch(u64, Area),
    Withdraw,
    /// With the elements that it reads.
    ReadPage(std::ops::Range<usize>),
    /// With its region's place in the world's list, and the elements that it writes.
    WritePage(usize, std::ops::Range<usize>),
    Revoke(usize),
    Close,
}

impl Process {
    pub fn start(roster: Roster, rails: Vec<Box<dyn Rail>>, pool: Arc<Pool>) -> Self {
        let (rank, roster, ids) = (roster.me, Arc::new(roster), Arc::<Ids>::default());
        let pid = pid_of(&roster, rank);
        let everyone = Members::new(&roster, None, roster.iter().map(|(rank, _)| rank)).unwrap();
        let engine = Engine::new(roster.clone(), pool.clone(), ids.clone());
        Self {
            pid,
            rank,
            rails: Rails::new(rails),
            engine,
            jobs: Vec::new(),
            ids,
            pool_owners: Arc::strong_count(&pool),
            pool,
            founders: (pid == rank as Pid).then_some(everyone),
            is_dropped: false,
            pending: Vec::new(),
            receives: Vec::new(),
            broadcasts: 0,
            given_up: BTreeSet::new(),
            member: Member::default(),
            leases: Vec::new(),
            region: None,
        }
    }

    /// Jobs run in any order, and the engine may hear of each much later.
    pub fn run_jobs(&mut self, die: &mut fastrand::Rng) {
        self.jobs.extend(std::iter::from_fn(|| Some((self.engine.poll_job()?, false))));
        for (job, mut is_stepped) in std::mem::take(&mut self.jobs) {
            if !is_stepped && die.bool() {
                job.step();
                is_stepped = true;
            }
            if is_stepped && die.bool() {
                self.engine.handle_job(job);
            } else {
                self.jobs.push((job, is_stepped));
            }
        }
    }

    /// The process that this one takes to have `rank`.
    pub fn knows(&self, rank: Rank) -> Pid {
        pid_of(self.engine.roster(), rank)
    }

    pub fn wait_for(&mut self, handle: Handle, task: Task, needs: Option<Rank>) {
        self.pending.push(Pending { handle, task, needs, source: None });
    }

    /// Notes what the operation that was last waited for sends from.
    pub fn lend(&mut self, source: Option<Tensor>) {
        self.pending.last_mut().expect("one is waited for").source = source;
    }

    pub fn tasks(&self) -> impl Iterator<Item = &Task> {
        self.pending.iter().map(|pending| &pending.task)
    }

    /// How many of its pool's buffers are in use.
    pub fn buffers(&self) -> usize {
        Arc::strong_count(&self.pool) - self.pool_owners
    }
}

pub fn pid_of(roster: &Roster, rank: Rank) -> Pid {
    (roster.member(rank).incarnation as u8).into()
}
