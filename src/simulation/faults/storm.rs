//! The faults: what can go wrong, and what is wrong now.

use std::time::Duration;

use super::{
    process::Pid,
    world::{MAX_PROCESSES, World},
};
use crate::Rank;

/// Most must be survived. The last outlasts the peer timeout.
const SECONDS: [f32; 6] = [0.02, 0.1, 0.5, 2.0, 5.0, 14.0];

/// A fault that passes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Freeze(Pid),
    /// Nothing enters or leaves the rail at this address.
    RailCut(usize),
    /// Nothing passes from the ranks whose bits are set to the others, nor back unless `one_way`.
    Partition {
        ranks: u8,
        one_way: bool,
    },
    /// Any message or read fails with this chance.
    Loss(f32),
}

#[derive(Default)]
pub struct Storm {
    /// With the time at which each ends.
    faults: Vec<(Fault, Duration)>,
    /// By address, the rank that each rail belongs to.
    pub owners: Vec<Rank>,
}

impl Storm {
    fn faults(&self) -> impl Iterator<Item = Fault> {
        self.faults.iter().map(|&(fault, _)| fault)
    }

    pub fn is_frozen(&self, pid: Pid) -> bool {
        self.faults().any(|fault| fault == Fault::Freeze(pid))
    }

    /// Whether the way from one address to another is cut.
    pub fn is_cut(&self, from: usize, to: usize) -> bool {
        self.faults().any(|fault| self.cuts(fault, from, to))
    }

    pub fn cuts(&self, fault: Fault, from: usize, to: usize) -> bool {
        match fault {
            Fault::RailCut(address) => address == from || address == to,
            Fault::Partition { ranks, one_way } => {
                let [from, to] = [from, to].map(|address| ranks >> self.owners[address] & 1 == 1);
                from != to && (from || !one_way)
            }
            Fault::Freeze(_) | Fault::Loss(_) => false,
        }
    }

    fn loss(&self) -> f32 {
        let chance = |fault| if let Fault::Loss(chance) = fault { chance } else { 0.0 };
        self.faults().map(chance).fold(0.0, f32::max)
    }
}

impl World {
    pub fn strike(&mut self) {
        let rank = self.die.u32(..self.size());
        let fault = match self.die.u8(..21) {
            0..3 => Fault::Freeze(self.latest(rank)),
            3..10 => Fault::RailCut(self.die.usize(..self.storm.owners.len())),
            10..13 => Fault::Partition { ranks: self.die.u8(..), one_way: self.die.u8(..3) == 0 },
            13..17 => Fault::Loss(self.die.f32() / 8.0),
            17 => return self.kill(rank),
            18 if self.contact.processes() < MAX_PROCESSES => return self.restart(rank),
            _ => return self.leave(rank),
        };
        let until = self.now + Duration::from_secs_f32(self.die.choice(SECONDS).unwrap());
        self.log(format_args!("{fault:?} until {until:?}"));
        self.storm.faults.push((fault, until));
        self.apply_faults();
    }

    fn kill(&mut self, rank: Rank) {
        if let Some(process) = self.processes[rank as usize].take() {
            self.log(format_args!("process {} is killed", process.pid));
            self.contact.note_departure(process.pid);
        }
    }

    fn restart(&mut self, rank: Rank) {
        self.kill(rank);
        let rails = self.enrol(rank);
        self.start(rank, rails);
        self.log(format_args!("process {} takes rank {rank}", self.latest(rank)));
        self.apply_faults();
    }

    fn leave(&mut self, rank: Rank) {
        if let Some(mut process) = self.processes[rank as usize].take() {
            self.close(&mut process);
            self.processes[rank as usize] = Some(process);
        }
    }

    /// Ends the faults that were to end by `time`.
    pub fn heal(&mut self, time: Duration) {
        let ended = self.storm.faults.extract_if(.., |(_, until)| *until <= time);
        for (fault, _) in Vec::from_iter(ended) {
            self.apply_faults();
            self.release_held_messages(fault);
        }
    }

    fn apply_faults(&self) {
        self.network.set_cuts(|from, to| self.storm.is_cut(from, to));
        self.network.set_loss(self.storm.loss());
    }
}
