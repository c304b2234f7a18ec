//! Sends and receives: each tensor is delivered once and in its turn, or its loss is reported.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    memory::{LENGTHS, Pattern, blank},
    process::{Pid, Process, Task},
    world::World,
};
use crate::{
    Error, Rank, Result, Tensor, limits,
    protocol::{Outcome, OwnedKey, Returned, Step},
};

pub const STEPS: u64 = 2;
/// How many receives a rank keeps waiting on each channel as it drains them.
const DRAINING: usize = 16;

/// A sender's rank and a key.
type Origin = (Rank, OwnedKey);

#[derive(Default)]
pub struct Ledger {
    /// By receiver and origin.
    channels: BTreeMap<(Pid, Origin), Channel>,
    /// The tensors whose sends have succeeded, and the processes whose closes have.
    completed: BTreeSet<Pattern>,
    closed: BTreeSet<Pid>,
}

#[derive(Default)]
struct Channel {
    /// In order of sending, with the process that sent each.
    undelivered: Vec<(Pattern, Pid)>,
    /// Losses that have been reported since the storm. A predecessor of the sender accounts for
    /// one a tensor at most, so more than that means that the sender itself is lost.
    reports: usize,
}

/// A request. If it has an id, any number of calls may wait for it, or none.
pub struct Receive {
    origin: Origin,
    id: Option<u64>,
    /// The earlier requests on its channel that were live when it started. Only they can hold
    /// tensors that were sent before its own.
    rivals: usize,
    is_draining: bool,
    is_live: bool,
}

impl Process {
    fn live_receives(&self, origin: &Origin) -> usize {
        self.receives.iter().filter(|receive| receive.is_live && receive.origin == *origin).count()
    }

    fn receive(&mut self, origin: Origin, id: Option<u64>, mut into: Option<Tensor>) -> Result<()> {
        let handle = self.engine.recv(origin.0, &origin.1, id, &mut into)?;
        self.wait_for(handle, Task::Receive(self.receives.len()), Some(origin.0));
        let rivals = self.live_receives(&origin);
        self.receives.push(Receive { origin, id, rivals, is_draining: false, is_live: true });
        Ok(())
    }

    pub fn cancel(&mut self, index: usize) {
        let receive = &mut self.receives[index];
        if let Some(id) = receive.id.filter(|_| receive.is_live) {
            self.engine.cancel(id);
            receive.is_live = false;
        }
    }

    /// The caller has given up a call. Only a request with an id lives on.
    pub fn note_giving_up(&mut self, index: usize) {
        let receive = &mut self.receives[index];
        receive.is_live &= receive.id.is_some();
    }
}

impl World {
    fn any_origin(&mut self, process: &Process) -> Origin {
        let peer = (process.rank + self.die.u32(1..self.size())) % self.size();
        let step = (self.die.u8(..3) == 0).then(|| Step::callers(self.die.u64(..STEPS)));
        (peer, OwnedKey { step, name: self.die.choice(["a", "b"]).unwrap().into() })
    }

    fn any_named_receive(&mut self, process: &Process) -> Option<usize> {
        let named = (0..process.receives.len()).filter(|&at| process.receives[at].id.is_some());
        self.die.choice(Vec::from_iter(named.rev().take(4)))
    }

    pub fn send(&mut self, process: &mut Process) {
        let (to, len) = (self.any_origin(process), self.any_len());
        self.send_to(process, to, len);
    }

    pub fn send_past_the_credit(&mut self, process: &mut Process) {
        let (to, len) = (self.any_origin(process), limits::SMALL_TENSOR / 8);
        for _ in 0..limits::CREDIT / limits::SMALL_TENSOR + 4 {
            self.send_to(process, to.clone(), len);
        }
    }

    fn send_to(&mut self, process: &mut Process, (peer, key): (Rank, OwnedKey), len: usize) {
        let pattern = self.memory.new_pattern(len);
        let tensor = pattern.tensor(&process.pool);
        match process.engine.send(peer, &key, &tensor, &mut process.rails) {
            Ok(handle) => process.wait_for(handle, Task::Send(pattern), Some(peer)),
            Err(error) => return self.check_keyed_error(process, &error),
        }
        process.lend(Some(tensor));
        let channel = self.keyed.channels.entry((process.knows(peer), (process.rank, key)));
        channel.or_default().undelivered.push((pattern, process.pid));
    }

    pub fn receive(&mut self, process: &mut Process) {
        let origin = self.any_origin(process);
        let channel = self.keyed.channels.get(&(process.pid, origin.clone()));
        let next = channel.and_then(|channel| channel.undelivered.first());
        let likely_len = next.map_or(LENGTHS[0], |(pattern, _)| pattern.len);
        let into = self.die.bool().then(|| blank(&process.pool, likely_len));
        let id = (self.die.u8(..3) == 0).then(|| process.ids.mint());
        if let Err(error) = process.receive(origin, id, into) {
            self.check_keyed_error(process, &error);
        }
    }

    /// A repeat joins a request that is live, and is refused at once otherwise.
    pub fn repeat_a_receive(&mut self, process: &mut Process) {
        let Some(index) = self.any_named_receive(process) else { return };
        let Receive { ref origin, id, is_live, .. } = process.receives[index];
        match process.engine.recv(origin.0, &origin.1, id, &mut None) {
            Ok(handle) => {
                assert!(is_live, "a request that had ended was admitted again");
                process.wait_for(handle, Task::Receive(index), Some(origin.0));
            }
            Err(error) => self.check_receive_error(process, index, &error),
        }
    }

    pub fn cancel_a_receive(&mut self, process: &mut Process) {
        if let Some(index) = self.any_named_receive(process) {
            process.cancel(index);
        }
    }

    pub fn end_a_step(&mut self, process: &mut Process) {
        process.engine.end_step(Step::callers(self.die.u64(..STEPS)), "test");
    }

    pub fn check_send(&mut self, process: &Process, pattern: Pattern, result: Result<()>) {
        match result {
            Ok(()) => _ = self.keyed.completed.insert(pattern),
            Err(error) => self.check_keyed_error(process, &error),
        }
    }

    pub fn check_receive(&mut self, process: &mut Process, index: usize, outcome: Outcome) {
        let tensors = match outcome.returned {
            Returned::Tensor(tensor) => vec![tensor],
            Returned::Pair(came, into) => vec![came, into],
            _ => Vec::new(),
        };
        let Receive { origin, rivals, is_draining, is_live, .. } = &process.receives[index];
        let channel = self.keyed.channels.entry((process.pid, origin.clone())).or_default();
        if let Err(error) = &outcome.result {
            channel.reports += usize::from(*is_draining);
            self.check_receive_error(process, index, error);
        } else {
            assert!(is_live, "one request has had two results");
            let pattern = Pattern::of(&tensors[0]);
            let place = channel.undelivered.iter().position(|&(sent, _)| sent == pattern);
            let place = place.expect("a tensor was delivered twice, or to the wrong receive");
            channel.undelivered.remove(place);
            let is_in_turn = place <= *rivals || self.contact.may_have_lost(process, origin.0);
            assert!(is_in_turn, "a tensor has overtaken an earlier one");
        }
        process.receives[index].is_live = false;
        tensors.into_iter().for_each(|tensor| self.memory.take_back(tensor));
    }

    fn check_receive_error(&self, process: &Process, index: usize, error: &Error) {
        let Receive { origin: (_, key), id, is_live, .. } = &process.receives[index];
        match error {
            // The end of its step ends a request without its caller's knowing.
            Error::DuplicateRequest if id.is_some() && (!is_live || key.step.is_some()) => {}
            Error::Mismatch(mismatch) if mismatch.sent != mismatch.expected => {}
            _ => self.check_keyed_error(process, error),
        }
    }

    fn check_keyed_error(&self, process: &Process, error: &Error) {
        if !matches!(error, Error::StepEnded { .. }) {
            self.check_error(process, error);
        }
    }

    pub fn check_close(&mut self, process: &Process, result: Result<()>) {
        match result {
            Ok(()) => _ = self.keyed.closed.insert(process.pid),
            Err(error) => self.check_error(process, &error),
        }
    }

    /// The channels outside steps on which `process` lacks tensors, each with those of them that
    /// the latest process of the sender's rank has sent.
    fn lacking(
        &self,
        process: &Process,
    ) -> impl Iterator<Item = (&Origin, &Channel, Vec<Pattern>)> {
        let ours = self.keyed.channels.iter().filter(|((to, (_, key)), _)| {
            *to == process.pid && key.step.is_none() && !self.contact.is_departed(*to)
        });
        let lacking = ours.map(|((_, origin), channel)| {
            let sent = channel.undelivered.iter().filter(|(_, by)| *by == self.latest(origin.0));
            (origin, channel, Vec::from_iter(sent.map(|&(pattern, _)| pattern)))
        });
        lacking.filter(|(.., patterns)| !patterns.is_empty())
    }

    /// Receives what is left. Says whether all has been delivered, or reported lost.
    pub fn drain_channels(&mut self, process: &mut Process) -> bool {
        (0..process.receives.len()).for_each(|index| process.cancel(index));
        let open = self.lacking(process).filter(|(_, c, _)| c.reports <= c.undelivered.len());
        let open = Vec::from_iter(open.map(|(origin, ..)| origin.clone()));
        for origin in &open {
            for _ in process.live_receives(origin)..DRAINING {
                process.receive(origin.clone(), None, None).unwrap();
                process.receives.last_mut().unwrap().is_draining = true;
            }
        }
        open.is_empty()
    }

    /// A sender that has closed without an error was right that its completed sends had arrived.
    pub fn check_closes(&self, process: &Process) {
        for ((sender, _), _, patterns) in self.lacking(process) {
            let is_lost = patterns.iter().any(|pattern| self.keyed.completed.contains(pattern));
            let has_closed = self.keyed.closed.contains(&self.latest(*sender));
            assert!(!(is_lost && has_closed), "rank {sender} has lost a tensor in silence");
        }
    }
}
