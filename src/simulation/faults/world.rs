//! One seed's run: the storm, the calm in which everything must end, and the close.

use std::{fmt, sync::Arc, time::Duration};

use fastrand::Rng;

use super::{
    broadcasts::Broadcast,
    collectives::Collective,
    contact::Contact,
    keyed::{Ledger, STEPS},
    memory::{LENGTHS, Memory},
    pages::Region,
    process::{Pending, Pid, Process, Task, pid_of},
    storm::Storm,
    versions::{self, Versions},
};
use crate::{
    Error, Rank,
    memory::Pool,
    protocol::{Flush, Member, Outcome, Returned, Roster, Seat, Step},
    rail::{Rail, simulated::Network},
    simulation::{PEER_TIMEOUT, cards},
};

const MAX_RANKS: u32 = 6;
pub const MAX_PROCESSES: usize = MAX_RANKS as usize + 2;

/// Time moves in short steps while much happens, and in long ones while timeouts run.
const SHORT: Duration = Duration::from_millis(4);
const LONG: Duration = Duration::from_millis(100);

type Call = fn(&mut World, &mut Process);

/// What a caller may do in its turn, with the chance of each in 1,000.
const CALLS: [(u32, Call); 16] = [
    (130, World::send),
    (1, World::send_past_the_credit),
    (150, World::receive),
    (40, World::repeat_a_receive),
    (10, World::cancel_a_receive),
    (50, World::give_up),
    (50, World::time_out_a_send),
    (2, World::end_a_step),
    (25, World::broadcast),
    (10, World::start_collective),
    (2, World::give_up_a_collective),
    (50, World::publish),
    (60, World::fetch),
    (60, World::end_a_lease),
    (20, World::expose_or_revoke),
    (60, World::access_a_page),
];

pub struct World {
    pub die: Rng,
    pub now: Duration,
    pub network: Network,
    /// By rank. A process is taken out for its turn.
    pub processes: Vec<Option<Process>>,
    /// Each rank's latest process, which the others hear of at their own pace.
    directory: Roster,
    pools: Vec<Arc<Pool>>,
    /// Each seed leaves some calls out, so that the rest meet more often.
    calls: Vec<(u32, Call)>,
    /// And some leave out the shortest lengths, so that faults meet more reads.
    lengths: &'static [usize],
    history: String,

    pub storm: Storm,
    pub contact: Contact,
    pub memory: Memory,
    pub keyed: Ledger,
    pub broadcasts: Vec<Broadcast>,
    pub collectives: Vec<Collective>,
    pub versions: Versions,
    pub regions: Vec<Region>,
}

impl World {
    pub fn new(seed: u64, pools: &[Arc<Pool>]) -> Self {
        let mut die = Rng::with_seed(seed);
        let size = die.u32(2..=MAX_RANKS);
        let mut world = Self {
            now: Duration::ZERO,
            network: Network::new(die.u64(..)),
            processes: (0..size).map(|_| None).collect(),
            directory: Roster::of_job(0, []),
            pools: pools.into(),
            calls: CALLS.into_iter().filter(|_| die.u8(..5) > 0).collect(),
            lengths: &LENGTHS[die.choice([0, 0, 4]).unwrap()..],
            history: String::new(),
            storm: Storm::default(),
            contact: Contact::default(),
            memory: Memory::default(),
            keyed: Ledger::default(),
            broadcasts: Vec::new(),
            collectives: Vec::new(),
            versions: Versions::new(size, &mut die),
            regions: Vec::new(),
            die,
        };
        let rails = Vec::from_iter((0..size).map(|rank| world.enrol(rank)));
        (0..).zip(rails).for_each(|(rank, rails)| world.start(rank, rails));
        world
    }

    /// Opens one to three rails for a new process, and enters it in the directory.
    pub fn enrol(&mut self, rank: Rank) -> Vec<Box<dyn Rail>> {
        let (pid, first) = (self.contact.processes() as u64, self.storm.owners.len());
        let open = |_| Box::new(self.network.rail()) as Box<dyn Rail>;
        let rails = Vec::from_iter((0..self.die.u8(1..=3)).map(open));
        self.storm.owners.extend(rails.iter().map(|_| rank));
        self.contact.note_start(rank, first..first + rails.len());
        let member = Member {
            incarnation: self.die.u64(..) << 8 | pid,
            seat: Seat { rank, ..Seat::default() },
            host: self.die.u64(..8),
            neighbourhood: rank.into(),
            rails: cards(rank, &rails),
            peer_timeout: PEER_TIMEOUT,
            ..Member::default()
        };
        self.directory.insert(rank, member);
        self.log(format_args!("process {pid} has rails {:?}", first..first + rails.len()));
        rails
    }

    pub fn start(&mut self, rank: Rank, rails: Vec<Box<dyn Rail>>) {
        let (mut roster, pool) = (self.directory.clone(), self.pools[self.latest(rank)].clone());
        roster.me = rank;
        self.processes[rank as usize] = Some(Process::start(roster, rails, pool));
    }

    pub fn size(&self) -> u32 {
        self.processes.len() as u32
    }

    pub fn latest(&self, rank: Rank) -> Pid {
        pid_of(&self.directory, rank)
    }

    pub fn any_len(&mut self) -> usize {
        *self.die.choice(self.lengths).unwrap()
    }

    /// Adds a line to what a failure prints.
    pub fn log(&mut self, line: fmt::Arguments<'_>) {
        self.history += &format!("{:>9.3?}  {line}\n", self.now);
    }

    #[track_caller]
    pub fn check_error(&self, process: &Process, error: &Error) {
        let rank = process.rank;
        assert!(self.explains(process, error), "rank {rank} has failed for no reason: {error}");
    }

    /// Returns a number that two runs share only if they went alike.
    pub fn run(mut self) -> u64 {
        self.weather_the_storm();
        self.heal(Duration::MAX);
        self.run_until("the news has spread", Self::hear_news);
        self.run_until("all is delivered", |world, process| {
            world.drain_channels(process)
                & world.drain_broadcasts(process)
                & world.drain_collectives(process)
                & world.are_versions_drained(process)
                & process.are_pages_drained()
        });
        self.processes.iter().flatten().for_each(|process| {
            self.check_closes(process);
            self.check_losses(process);
        });
        self.run_until("nothing is left", Self::wind_down);
        self.run_until("all have closed", |world, process| {
            world.call(process);
            if world.die.u8(..8) == 0 {
                world.close(process);
            }
            false
        });
        self.memory.sweep();
        self.memory.watch_only(0);
        assert!(self.pools.iter().all(|pool| Arc::strong_count(pool) == 2), "memory has leaked");
        self.die.get_seed()
    }

    /// Bursts of calls, with faults among them, and lulls in which those take their course.
    fn weather_the_storm(&mut self) {
        let strikes_in_100 = self.die.choice([0, 2, 5, 12]).unwrap();
        for _ in 0..3 {
            for _ in 0..40 {
                if self.die.u8(..100) < strikes_in_100 {
                    self.strike();
                }
                self.step(SHORT, Self::call);
            }
            for _ in 0..self.die.choice([0, 10, 60, 150]).unwrap() {
                self.step(LONG, |world, process| {
                    if world.die.u8(..16) == 0 {
                        world.call(process);
                    }
                });
            }
        }
    }

    /// Steps until `work` says at once for every process that it has none left.
    fn run_until(&mut self, goal: &str, work: fn(&mut Self, &mut Process) -> bool) {
        self.log(format_args!("running until {goal}"));
        let start = self.now;
        loop {
            let (mut unfinished, waited) = (Vec::new(), self.now - start);
            self.step((waited / 16).clamp(SHORT, LONG), |world, process| {
                if !work(world, process) {
                    unfinished.push(process.rank);
                }
            });
            if unfinished.is_empty() {
                return;
            }
            assert!(waited < PEER_TIMEOUT * 8, "ranks {unfinished:?} hang before {goal}");
        }
    }

    /// Gives each process that is running a turn, which starts with `act`.
    fn step(&mut self, elapsed: Duration, mut act: impl FnMut(&mut Self, &mut Process)) {
        self.time_outages(elapsed);
        self.now += elapsed;
        self.network.set_time(self.now);
        self.heal(self.now);
        for rank in 0..self.processes.len() {
            let slot = &mut self.processes[rank];
            let Some(mut process) = slot.take_if(|p| !self.storm.is_frozen(p.pid)) else {
                continue;
            };
            if self.die.u8(..4) == 0 {
                self.hear_news(&mut process);
            }
            act(self, &mut process);
            process.rails.poll(&mut process.engine);
            process.run_jobs(&mut self.die);
            process.engine.flush(self.now, Flush::Everything, &mut process.rails);
            process.engine.drain_finished().for_each(drop);
            self.note_strays();
            self.advance_collectives(&mut process);
            self.collect(&mut process, elapsed);
            if process.engine.is_closed() {
                assert!(process.pending.is_empty(), "an operation has outlived its node");
            } else {
                self.processes[rank] = Some(process);
            }
        }
        self.memory.sweep();
    }

    fn hear_news(&mut self, process: &mut Process) -> bool {
        for (rank, member) in self.directory.iter() {
            if process.knows(rank) != self.latest(rank) {
                process.engine.admit(Member::clone(member)).unwrap();
            }
        }
        true
    }

    fn call(&mut self, process: &mut Process) {
        let mut throw = self.die.u32(..1000);
        for &(chance, call) in self.calls.iter().filter(|_| !process.is_dropped) {
            match throw.checked_sub(chance) {
                Some(rest) => throw = rest,
                None => return call(self, process),
            }
        }
    }

    fn collect(&mut self, process: &mut Process, elapsed: Duration) {
        // A caller that is slow to collect is one that can still give up.
        let is_slow = !process.engine.is_closed() && self.die.bool() && elapsed == SHORT;
        for pending in std::mem::take(&mut process.pending) {
            match (!is_slow).then(|| process.engine.collect(pending.handle)).flatten() {
                Some(outcome) => {
                    self.check(process, pending.task, outcome);
                    pending.source.into_iter().for_each(|source| self.memory.take_back(source));
                }
                None => process.pending.push(pending),
            }
        }
        self.time_waits(process, elapsed);
    }

    fn check(&mut self, process: &mut Process, task: Task, outcome: Outcome) {
        match task {
            Task::Send(pattern) => self.check_send(process, pattern, outcome.unpack().0),
            Task::Receive(index) => self.check_receive(process, index, outcome),
            Task::Broadcast(number) => self.check_broadcast(process, number, outcome),
            Task::Fetch(number, area) => self.check_fetch(process, number, &area, outcome),
            Task::Withdraw => self.check_withdrawal(outcome),
            Task::ReadPage(page) => self.check_read(process, page, outcome),
            Task::WritePage(region, page) => self.check_write(process, region, page, outcome),
            Task::Revoke(region) => self.check_revocation(process, region, outcome),
            Task::Close => self.check_close(process, outcome.unpack().0),
        }
    }

    /// As Python does when a wait times out: the array is the caller's again, and the send goes on.
    fn time_out_a_send(&mut self, process: &mut Process) {
        let lending = (0..process.pending.len()).filter(|&at| process.pending[at].source.is_some());
        if let Some(index) = self.die.choice(Vec::from_iter(lending)) {
            self.end_loan(process, index);
        }
    }

    fn end_loan(&mut self, process: &mut Process, index: usize) {
        let Pending { handle, source, .. } = &mut process.pending[index];
        let copy = process.engine.lent(handle.op).map(|lent| lent.snapshot(&process.pool));
        if let Some(copy) = copy {
            process.engine.end_loan(handle.op, copy);
            source.take().into_iter().for_each(|source| self.memory.take_back(source));
        }
    }

    fn give_up(&mut self, process: &mut Process) {
        let has_waited = self.die.u8(..4) > 0;
        self.give_up_one(process, has_waited);
    }

    fn give_up_one(&mut self, process: &mut Process, has_waited: bool) {
        let Some(index) = self.die.choice(0..process.pending.len()) else { return };
        if self.die.bool() {
            self.end_loan(process, index);
        }
        let Pending { handle, task, source, .. } = process.pending.remove(index);
        match process.engine.give_up(handle, has_waited) {
            Returned::Tensor(unused) => self.memory.take_back(unused),
            returned => self.memory.take_back_set(returned),
        }
        source.into_iter().for_each(|source| self.memory.take_back_when_free(source));
        match task {
            Task::Receive(index) => process.note_giving_up(index),
            Task::Broadcast(number) if has_waited => _ = process.given_up.insert(number),
            _ => {}
        }
    }

    /// Drops all that the caller holds.
    fn let_go(&mut self, process: &mut Process) {
        self.revoke(process);
        while !process.member.is_idle() {
            self.give_up_a_collective(process);
        }
        while !process.pending.is_empty() {
            self.give_up_one(process, false);
        }
        for lease in std::mem::take(&mut process.leases) {
            self.versions.note_end(process.rank, &lease);
            process.engine.release_version(lease);
        }
    }

    /// Lets go, and says whether the engine holds nothing either. One that is closing must finish
    /// while its peers stay.
    fn wind_down(&mut self, process: &mut Process) -> bool {
        (0..STEPS).for_each(|step| process.engine.end_step(Step::callers(step), "the run is over"));
        self.let_go(process);
        self.memory.watch_only(0);
        let has_base = process.engine.base(versions::NAME).is_some();
        !self.contact.is_departed(process.pid)
            && !process.engine.has_transfers()
            && process.engine.stats().waiting.is_empty()
            && process.engine.stats().quarantined_bytes == 0
            && !self.has_unstopped_reads(process)
            && (process.buffers() == usize::from(has_base) || self.may_have_quarantine(process))
    }

    pub fn close(&mut self, process: &mut Process) {
        if self.contact.is_departed(process.pid) {
            return;
        }
        self.contact.note_departure(process.pid);
        if self.die.bool() {
            self.log(format_args!("process {} drops its node", process.pid));
            self.let_go(process);
            process.engine.close_now();
            process.is_dropped = true;
        } else {
            self.log(format_args!("process {} closes", process.pid));
            let handle = process.engine.close();
            process.wait_for(handle, Task::Close, None);
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}{:>9.3?}  the failure", self.history, self.now);
        }
    }
}
