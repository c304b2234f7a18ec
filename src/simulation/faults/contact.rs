//! Who could reach whom, and so which errors the storm accounts for.
//!
//! That cuts both ways. A peer that cannot be heard must be reported in time, and one that was
//! out of reach only briefly, or only on some rails, must never be.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use super::{
    process::{Pid, Process, Task},
    storm::Fault,
    world::{MAX_PROCESSES, World},
};
use crate::{Error, Loss, OperationKind, Rank, simulation::PEER_TIMEOUT};

/// An outage up to this long must be survived. The rest of the timeout is for the heartbeat that
/// was due before it, and for finding the way again.
const SURVIVABLE: Duration = Duration::from_secs(6);
const LONGEST_WAIT: Duration = PEER_TIMEOUT.saturating_add(Duration::from_secs(2));

#[derive(Default)]
pub struct Contact {
    /// By pid.
    lives: Vec<Life>,
    /// For each pair, how long they have been apart, less what they have since made up for. Once
    /// past what is survivable, it stays there.
    outages: [[Duration; MAX_PROCESSES]; MAX_PROCESSES],
    /// How long each process has waited for another with no way of hearing from it.
    waits: BTreeMap<(Pid, Pid), Duration>,
    /// Who has had pages to read from whom.
    pages: BTreeSet<(Pid, Pid)>,
}

struct Life {
    rank: Rank,
    addresses: Range<usize>,
    /// Killed, closing or closed.
    is_departed: bool,
    /// Whether a read of its own has failed and not been stopped.
    has_strays: bool,
}

impl Contact {
    pub fn processes(&self) -> usize {
        self.lives.len()
    }

    pub fn note_start(&mut self, rank: Rank, addresses: Range<usize>) {
        self.lives.push(Life { rank, addresses, is_departed: false, has_strays: false });
    }

    pub fn note_departure(&mut self, pid: Pid) {
        self.lives[pid].is_departed = true;
    }

    pub fn is_departed(&self, pid: Pid) -> bool {
        self.lives[pid].is_departed
    }

    fn owner(&self, address: usize) -> Pid {
        self.lives.partition_point(|life| life.addresses.end <= address)
    }

    fn set_outage(&mut self, a: Pid, b: Pid, outage: Duration) {
        (self.outages[a][b], self.outages[b][a]) = (outage, outage);
    }

    pub fn note_pages(&mut self, reader: Pid, holder: Pid) {
        self.pages.insert((reader, holder));
    }

    fn are_estranged(&self, ours: Pid, theirs: Pid) -> bool {
        self.is_departed(theirs) || self.outages[ours][theirs] > SURVIVABLE
    }

    /// Whether any process has had cause to give up on one of `rank`.
    pub fn may_be_lost(&self, rank: Rank) -> bool {
        let mut theirs = (0..self.lives.len()).filter(|&pid| self.lives[pid].rank == rank);
        theirs.any(|pid| (0..self.lives.len()).any(|other| self.are_estranged(other, pid)))
    }

    /// Whether `process` has had cause to give up on a process of `rank`, or that on it.
    pub fn may_have_lost(&self, process: &Process, rank: Rank) -> bool {
        (0..self.lives.len())
            .any(|pid| self.lives[pid].rank == rank && self.are_estranged(process.pid, pid))
    }
}

impl World {
    /// Whether `from` is running, and has a way to `to`: or with `and_back`, a way there and back.
    fn reaches(&self, from: Pid, to: Pid, and_back: bool) -> bool {
        let (ours, theirs) = (&self.contact.lives[from], &self.contact.lives[to]);
        let is_sending = |process: &Process| {
            process.pid == from && process.knows(theirs.rank) == to && !self.storm.is_frozen(from)
        };
        let is_open = |a, b| !(self.storm.is_cut(a, b) || (and_back && self.storm.is_cut(b, a)));
        self.processes[ours.rank as usize].as_ref().is_some_and(is_sending)
            && ours.addresses.clone().any(|a| theirs.addresses.clone().any(|b| is_open(a, b)))
    }

    pub fn time_outages(&mut self, elapsed: Duration) {
        for (a, b) in (0..self.contact.processes()).flat_map(|a| (0..a).map(move |b| (a, b))) {
            let outage = self.contact.outages[a][b];
            if outage <= SURVIVABLE {
                let is_apart = !(self.reaches(a, b, true) && self.reaches(b, a, true));
                let outage =
                    if is_apart { outage + elapsed } else { outage.saturating_sub(elapsed / 2) };
                self.contact.set_outage(a, b, outage);
            }
        }
    }

    pub fn note_strays(&mut self) {
        for (reader, holder) in self.network.take_strayed() {
            let (reader, holder) = (self.contact.owner(reader), self.contact.owner(holder));
            self.contact.lives[reader].has_strays = true;
            // Pages cannot move out of a stray's way, so their reader gives up on the holder.
            if self.contact.pages.contains(&(reader, holder)) {
                self.contact.set_outage(reader, holder, Duration::MAX);
            }
        }
    }

    /// What `fault` held up on the way may come now, even from a peer that has since died.
    pub fn release_held_messages(&mut self, fault: Fault) {
        let Contact { lives, waits, .. } = &mut self.contact;
        waits.retain(|&(waiter, peer), _| {
            let is_cut = |a, b| self.storm.cuts(fault, a, b) || self.storm.cuts(fault, b, a);
            let (ours, theirs) = (&lives[waiter].addresses, &lives[peer].addresses);
            let was_cut = ours.clone().any(|a| theirs.clone().any(|b| is_cut(a, b)));
            !was_cut && fault != Fault::Freeze(waiter)
        });
    }

    /// No operation waits on a lost peer.
    pub fn time_waits(&mut self, process: &Process, elapsed: Duration) {
        let mut needed = BTreeSet::from_iter(process.pending.iter().filter_map(|p| p.needs));
        needed.extend(process.member.needs());
        if process.tasks().any(|task| matches!(task, Task::Broadcast(_))) {
            let waiting = process.engine.stats().waiting.into_iter();
            needed.extend(
                waiting.filter(|w| w.operation == OperationKind::Broadcast).flat_map(|w| w.peers),
            );
        }
        for rank in 0..self.size() {
            let pair = (process.pid, process.knows(rank));
            if needed.contains(&rank) && !self.reaches(pair.1, pair.0, false) {
                let unheard = self.contact.waits.entry(pair).or_default();
                *unheard += elapsed;
                assert!(*unheard <= LONGEST_WAIT, "rank {} waits on rank {rank}", process.rank);
            } else {
                self.contact.waits.remove(&pair);
            }
        }
    }

    /// A rank's earlier process is no excuse for losing the one that has it now.
    pub fn check_losses(&self, process: &Process) {
        for peer in process.engine.stats().peers.iter().filter(|peer| peer.loss.is_some()) {
            let has_cause = self.contact.is_departed(process.pid)
                || self.contact.are_estranged(process.pid, process.knows(peer.rank));
            assert!(has_cause, "rank {} has lost a peer for no reason: {peer:?}", process.rank);
        }
    }

    /// Whether a rail of `process` has yet to stop a failed read that it is able to stop.
    pub fn has_unstopped_reads(&self, process: &Process) -> bool {
        let mut addresses = self.contact.lives[process.pid].addresses.clone();
        addresses.any(|address| self.network.has_unstopped_reads(address))
    }

    /// Whether `process` may have had to put memory in quarantine.
    pub fn may_have_quarantine(&self, process: &Process) -> bool {
        self.contact.lives[process.pid].has_strays
            || (0..self.size()).any(|rank| self.contact.may_have_lost(process, rank))
    }

    /// Whether the storm accounts for an error that any operation can have.
    pub fn explains(&self, process: &Process, error: &Error) -> bool {
        let is_closing = self.contact.is_departed(process.pid);
        match error {
            Error::Closed => is_closing,
            Error::PeerLost { cause: Loss::Protocol(_), .. } => false,
            Error::PeerLost { peer, .. } => self.contact.may_have_lost(process, *peer),
            // A process that has taken a lost one's rank knows nothing of its work.
            Error::PeerFailed { peer, .. } => self.latest(*peer) != *peer as Pid,
            _ => false,
        }
    }
}
