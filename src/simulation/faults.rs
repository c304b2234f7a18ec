//! Random operations and faults, on one thread and in virtual time, so that a seed replays.
//!
//! Ranks send, receive, broadcast, lend, give up and end steps at random, while some are frozen
//! for a moment, frozen until they are given up on, killed or restarted. Then the rest close.
//! Every operation must end, and what was delivered must be right, and delivered once.
//!
//! `RAILCAST_TEST_SEEDS=100000` runs more seeds, and `RAILCAST_TEST_SEEDS=41..42` only that one.

mod lending;

use std::{collections::HashSet, sync::Arc, time::Duration};

use fastrand::Rng;

use super::{PEER_TIMEOUT, join};
use crate::{
    Error, Rank, Tensor, TensorSet,
    driver::{Parts, Rails},
    memory::Pool,
    protocol::{Engine, Flush, Goods, Handle, Lease, Members, Outcome, OwnedKey, Roster},
};

const STEP: Duration = Duration::from_millis(20);
const STEPS: usize = 150;

struct Process {
    rails: Rails,
    engine: Engine,
    pool: Arc<Pool>,
    pending: Vec<(Handle, Task)>,
    broadcasts: usize,
    leases: Vec<Lease>,
    region: Option<u64>,
    /// The processes that started the job, if this is one of them.
    founders: Option<Members>,
    frozen_until: Duration,
}

enum Task {
    /// The tensor is overwritten as soon as the engine lets go of it.
    Send(Tensor),
    Receive(Rank, OwnedKey),
    Broadcast(usize),
    Lending(lending::Task),
    Close,
}

struct Sent {
    channel: (Rank, Rank, OwnedKey),
    len: usize,
    deliveries: usize,
}

struct World {
    die: Rng,
    now: Duration,
    processes: Vec<Option<Process>>,
    /// By the number that fills the tensor.
    sent: Vec<Sent>,
    /// The root and length of each broadcast, in order.
    broadcasts: Vec<(Rank, usize)>,
    /// For the one restart that there may be.
    spare: Option<Parts>,
    /// Each rank's latest process, which the others hear of at their own pace.
    directory: Roster,
    loans: lending::Loans,
    /// Tensors to overwrite as soon as that is allowed.
    lent: Vec<Tensor>,
    /// The ranks that have been killed, or frozen for longer than the peer timeout.
    faulty: HashSet<Rank>,
    is_closing: bool,
}

/// Every element tells both the tensor and its own place.
fn numbered(number: usize, len: usize) -> Tensor {
    Vec::from_iter((0..len as u64).map(|index| (number as u64) << 32 | index)).into()
}

impl World {
    fn new(seed: u64) -> Self {
        let mut die = Rng::with_seed(seed);
        let size = die.u32(2..7);
        let mut parts = join(seed, size + 1);
        let spare = parts.pop();
        let member = |rank| (rank, parts[0].roster.member(rank).clone());
        let directory = Roster::new(0, (0..size).map(member)).unwrap();
        let start = |(rank, parts)| Some(Process::start(rank, &directory, parts, true));
        let processes = (0..).zip(parts).map(start).collect();
        let (now, sent, broadcasts, loans, lent, faulty) = Default::default();
        Self {
            die,
            now,
            processes,
            sent,
            broadcasts,
            spare,
            directory,
            loans,
            lent,
            faulty,
            is_closing: false,
        }
    }

    fn size(&self) -> u32 {
        self.processes.len() as u32
    }

    fn len(&mut self) -> usize {
        self.die.choice([1, 9, 2000, 4096, 4097, 70_000]).unwrap()
    }

    /// Lets each rank that is running take a turn, after `act`.
    fn step(&mut self, elapsed: Duration, act: impl Fn(&mut Self, Rank, &mut Process)) {
        self.now += elapsed;
        for rank in 0..self.size() {
            let slot = &mut self.processes[rank as usize];
            let Some(mut process) = slot.take_if(|p| p.frozen_until <= self.now) else { continue };
            if self.die.u8(..4) == 0 {
                for (rank, member) in self.directory.iter() {
                    process
                        .engine
                        .admit(rank, member.clone(), self.now, &mut process.rails)
                        .unwrap();
                }
            }
            act(self, rank, &mut process);
            process.rails.poll(&mut process.engine);
            process.engine.flush(self.now, Flush::Everything, &mut process.rails);
            process.engine.drain_finished().for_each(drop);
            for (handle, task) in std::mem::take(&mut process.pending) {
                // A caller that is slow to collect is one that can still give up.
                match (process.engine.is_closed() || self.die.bool())
                    .then(|| process.engine.collect(handle))
                    .flatten()
                {
                    Some(outcome) => self.check(rank, &mut process, task, outcome),
                    None => process.pending.push((handle, task)),
                }
            }
            if process.engine.is_closed() {
                assert!(process.pending.is_empty(), "an operation has outlived its node");
            } else {
                self.processes[rank as usize] = Some(process);
            }
        }
        self.lent.retain_mut(|tensor| tensor.as_bytes_mut().map(|bytes| bytes.fill(0xff)).is_err());
    }

    fn act(&mut self, rank: Rank, process: &mut Process) {
        let peer = (rank + self.die.u32(1..self.size())) % self.size();
        let step = self.die.choice([None, None, Some(0), Some(1)]).unwrap();
        let key = OwnedKey { step, name: self.die.choice(["a", "b"]).unwrap().into() };
        match self.die.u32(..400) {
            0..50 => {
                let len = self.len();
                self.send(process, (rank, peer, key), len);
            }
            // Enough to run out of credit.
            50 if self.die.u8(..8) == 0 => {
                (0..135).for_each(|_| self.send(process, (rank, peer, key.clone()), 4096))
            }
            51..110 => {
                let into = self.die.bool().then(|| Tensor::from(vec![0u64; self.len()]));
                process.receive(peer, key, into);
            }
            110..130 if !process.pending.is_empty() => {
                let (handle, task) =
                    process.pending.swap_remove(self.die.usize(..process.pending.len()));
                process.engine.give_up(handle);
                if let Task::Send(tensor) = task {
                    self.lent.push(tensor);
                }
            }
            130..138 => self.broadcast(rank, process),
            138 => process.engine.end_step(self.die.u64(..2), "test"),
            139..142 => process.frozen_until = self.now + PEER_TIMEOUT / self.die.u32(5..50),
            142..230 => self.use_versions(rank, process),
            230..280 => self.use_pages(rank, process),
            _ => {}
        }
    }

    fn send(&mut self, process: &mut Process, channel: (Rank, Rank, OwnedKey), len: usize) {
        let (tensor, (_, peer, key)) = (numbered(self.sent.len(), len), channel.clone());
        self.sent.push(Sent { channel, len, deliveries: 0 });
        if let Ok(handle) = process.engine.send(peer, key, &tensor, &mut process.rails) {
            process.pending.push((handle, Task::Send(tensor)));
        }
    }

    fn broadcast(&mut self, rank: Rank, process: &mut Process) {
        let Some(world) = process.founders.clone() else {
            return process.broadcasts = self.broadcasts.len();
        };
        let number = process.broadcasts;
        if number == self.broadcasts.len() {
            let next = (self.die.u32(..self.size()), self.len() * 2);
            self.broadcasts.push(next);
        }
        let (root, len) = self.broadcasts[number];
        let ours = if rank == root { Some(number) } else { self.die.bool().then_some(usize::MAX) };
        let mut set = ours.map(|number| TensorSet::from([("w", numbered(number, len))]));
        match process.engine.broadcast(&world, root, &mut set) {
            Ok(handle) => process.pending.push((handle, Task::Broadcast(number))),
            Err(error) => assert!(self.explains(rank, &error), "it was refused: {error}"),
        }
        process.broadcasts += 1;
    }

    fn check(&mut self, rank: Rank, process: &mut Process, task: Task, outcome: Outcome) {
        if let Task::Lending(task) = task {
            return self.check_lending(rank, process, task, outcome);
        }
        let Outcome { result, goods } = outcome;
        if let Err(error) = &result {
            assert!(self.explains(rank, error), "rank {rank} failed for no reason: {error}");
        }
        match (task, result.is_ok(), goods) {
            (Task::Send(tensor), ..) => self.lent.push(tensor),
            (Task::Receive(peer, key), true, Goods::Tensor(tensor) | Goods::Pair(tensor, _)) => {
                let number = (tensor.as_slice::<u64>().unwrap()[0] >> 32) as usize;
                let sent = &mut self.sent[number];
                sent.deliveries += 1;
                assert_eq!((&sent.channel, sent.deliveries), (&(peer, rank, key), 1));
                assert!(tensor == numbered(number, sent.len), "a tensor has wrong bytes");
            }
            (Task::Broadcast(number), true, Goods::Sink(_, payload)) => {
                let tensors = payload.reclaim_or_copy(&process.pool).unwrap();
                assert!(tensors == [numbered(number, self.broadcasts[number].1)]);
                self.lent.extend(tensors);
            }
            (_, _, Goods::Set(set)) => self.lent.extend(set.into_iter().map(|(_, tensor)| tensor)),
            _ => {}
        }
    }

    /// Whether something that the simulation did accounts for an error.
    fn explains(&self, rank: Rank, error: &Error) -> bool {
        match error {
            Error::Mismatch(_) | Error::StepEnded { .. } => true,
            Error::Closed | Error::PeerLost { cause: crate::Loss::Left, .. } => self.is_closing,
            Error::PeerLost { cause: crate::Loss::Protocol(_), .. } => false,
            // A process that has the lost one's rank knows nothing of its work.
            Error::PeerFailed { .. } => self.spare.is_none(),
            Error::PeerLost { peer, .. } => {
                self.faulty.contains(peer) || self.faulty.contains(&rank) || self.is_closing
            }
            Error::Incomplete { failures } => {
                failures.iter().all(|(_, error)| self.explains(rank, error))
            }
            _ => false,
        }
    }

    fn strike(&mut self) {
        let victim = self.die.u32(..self.size());
        self.faulty.insert(victim);
        match &mut self.processes[victim as usize] {
            Some(process) if self.die.bool() => process.frozen_until = self.now + PEER_TIMEOUT * 2,
            slot => {
                *slot = self.spare.take_if(|_| self.die.bool()).map(|parts| {
                    let member = parts.roster.member(parts.roster.me).clone();
                    self.directory.insert(victim, member).unwrap();
                    Process::start(victim, &self.directory, parts, false)
                });
            }
        }
    }

    /// Receives the rest of what sound ranks have sent each other outside steps.
    fn drain(&mut self, rank: Rank, process: &mut Process) {
        while process.broadcasts < self.broadcasts.len() {
            self.broadcast(rank, process);
        }
        for (from, _, key) in self.owed().filter(|channel| channel.1 == rank) {
            let is_ours = |(_, task): &(Handle, Task)| matches!(task, Task::Receive(p, k) if (p, k) == (from, key));
            if process.pending.iter().filter(|task| is_ours(task)).count() < 8 {
                process.receive(*from, key.clone(), None);
            }
        }
    }

    /// Whether the task ends with no further call by any rank.
    fn must_end(&self, process: &Process, task: &Task) -> bool {
        match task {
            Task::Lending(task) => self.must_end_lending(process, task),
            _ => matches!(task, Task::Broadcast(_)),
        }
    }

    fn owed(&self) -> impl Iterator<Item = &(Rank, Rank, OwnedKey)> {
        let undelivered =
            self.sent.iter().filter(|sent| sent.deliveries == 0).map(|sent| &sent.channel);
        undelivered.filter(|(a, b, key)| {
            key.step.is_none() && !self.faulty.contains(a) && !self.faulty.contains(b)
        })
    }

    /// The loans that ranks still wait for.
    fn stuck(&self) -> Vec<(Rank, lending::Task)> {
        let of = |process: &Process| {
            Vec::from_iter(process.pending.iter().filter_map(|(_, task)| match task {
                Task::Lending(task) => Some((process.engine.roster().me, *task)),
                _ => None,
            }))
        };
        self.processes.iter().flatten().flat_map(of).collect()
    }

    fn run_until(
        &mut self,
        goal: &str,
        is_met: fn(&Self) -> bool,
        act: fn(&mut Self, Rank, &mut Process),
    ) {
        let deadline = self.now + PEER_TIMEOUT * 8;
        while !is_met(self) {
            assert!(self.now < deadline, "it hangs before {goal}: {:?}", self.stuck());
            self.step(STEP * 2, act);
        }
    }

    fn run(mut self) {
        for _ in 0..STEPS {
            if self.die.usize(..STEPS) == 0 {
                self.strike();
            }
            self.step(STEP, Self::act);
        }
        let is_drained = |world: &Self| {
            let is_done = |process: &Process| {
                process.broadcasts == world.broadcasts.len()
                    && !process.pending.iter().any(|(_, task)| world.must_end(process, task))
            };
            world.owed().next().is_none() && world.processes.iter().flatten().all(is_done)
        };
        self.run_until("all is delivered", is_drained, Self::drain);
        self.is_closing = true;
        self.run_until(
            "all have closed",
            |world| world.processes.iter().all(Option::is_none),
            |world, rank, process| {
                world.use_versions(rank, process);
                world.use_pages(rank, process);
                if world.die.u8(..16) == 0
                    && !process.pending.iter().any(|(_, task)| matches!(task, Task::Close))
                {
                    process.pending.push((process.engine.close(), Task::Close));
                }
            },
        );
        assert!(
            self.lent.iter_mut().all(|tensor| tensor.as_bytes_mut().is_ok()),
            "memory has leaked"
        );
        self.loans.check_quiet();
    }
}

impl Process {
    fn start(rank: Rank, directory: &Roster, parts: Parts, is_founder: bool) -> Self {
        let mut roster = directory.clone();
        roster.me = rank;
        let (roster, Parts { rails, pool, .. }) = (Arc::new(roster), parts);
        let everyone = roster.iter().map(|(rank, _)| rank);
        let founders = Members::new(&roster, everyone).ok().filter(|_| is_founder);
        let engine = Engine::new(roster.clone(), pool.clone(), Arc::default());
        let (pending, broadcasts, leases, region, frozen_until) = Default::default();
        let rails = Rails::new(roster, rails);
        Self { rails, engine, pool, pending, broadcasts, leases, region, founders, frozen_until }
    }

    fn receive(&mut self, peer: Rank, key: OwnedKey, mut into: Option<Tensor>) {
        if let Ok(handle) = self.engine.recv((peer, key.clone()), None, &mut into) {
            self.pending.push((handle, Task::Receive(peer, key)));
        }
    }
}

#[test]
fn the_promises_hold_under_random_faults() {
    let seeds = std::env::var("RAILCAST_TEST_SEEDS").unwrap_or("300".into());
    let (first, end) = seeds.split_once("..").unwrap_or(("0", &seeds));
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let outcome = std::panic::catch_unwind(|| World::new(seed).run());
        assert!(outcome.is_ok(), "replay it with RAILCAST_TEST_SEEDS={seed}..{}", seed + 1);
    }
}
