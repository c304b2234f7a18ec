//! The hub's state: who is here, and what they have said.
//! Each round is an all-gather: the hub waits for a payload from every rank, and sends them all to
//! every rank, unread. The last round's payloads are the job's directory, which later joiners get.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
};

use tokio::sync::mpsc;

use super::channel::{self, Answer, Call, JobParameters};
use crate::{Rank, limits};

/// The encoded answers for one connection.
pub(super) type AnswerSender = mpsc::UnboundedSender<Arc<[u8]>>;

pub(super) struct HubState {
    parameters: JobParameters,
    phase: Phase,
    present: BTreeMap<Rank, AnswerSender>,
    payloads: BTreeMap<Rank, Vec<u8>>,
    /// The ranks that have come at some time.
    seen: BTreeSet<Rank>,
    /// The answers that some connection has yet to write.
    unwritten: Vec<Weak<[u8]>>,
    last_assigned: Rank,
}

enum Phase {
    Gathering,
    /// A round has ended, so nobody can be replaced.
    Negotiating,
    /// What has been said stays, as the directory.
    Running,
    /// With the answer to everybody.
    Failed(Answer),
}

impl HubState {
    pub fn new(parameters: JobParameters) -> Self {
        Self {
            parameters,
            phase: Phase::Gathering,
            present: BTreeMap::new(),
            payloads: BTreeMap::new(),
            seen: BTreeSet::new(),
            unwritten: Vec::new(),
            last_assigned: parameters.world_size - 1,
        }
    }

    /// Returns the caller's rank, or answers why it has none. A caller that claims no rank is late.
    pub fn admit(
        &mut self,
        claimed: Option<Rank>,
        parameters: JobParameters,
        sender: &AnswerSender,
    ) -> Option<Rank> {
        if let (Phase::Gathering, Some(rank)) = (&self.phase, claimed)
            && !self.present.contains_key(&rank)
            && let Some(difference) = self.parameters.difference(&parameters, rank)
        {
            self.fail(Answer::Failed(difference));
        }
        if let Some(rank) = claimed
            && rank < self.parameters.world_size
        {
            self.seen.insert(rank);
        }
        let (rank, answer) = match (&self.phase, claimed) {
            (Phase::Failed(failure), _) => (None, Some(failure.clone())),
            (_, Some(rank)) if self.present.contains_key(&rank) => (None, Some(Answer::Taken)),
            (Phase::Gathering, Some(rank)) => (Some(rank), None),
            (Phase::Running, None) if !self.parameters.is_elastic => {
                let why = "it admits nobody late; its ranks must set RAILCAST_ELASTIC=1 for that";
                (None, Some(Answer::Failed(why.into())))
            }
            (Phase::Running, _)
                if self.parameters.is_elastic && (parameters.is_elastic || claimed.is_none()) =>
            {
                let difference =
                    claimed.and_then(|rank| self.parameters.difference(&parameters, rank));
                match (difference, claimed.or_else(|| self.assign())) {
                    (Some(difference), _) => (None, Some(Answer::Failed(difference))),
                    (None, Some(rank)) => (Some(rank), Some(self.welcome(rank))),
                    (None, None) => (None, Some(Answer::Later)),
                }
            }
            _ => (None, Some(Answer::Later)),
        };
        if let Some(answer) = answer {
            _ = sender.send(self.encode(&answer));
        }
        if let Some(rank) = rank {
            self.present.insert(rank, sender.clone());
        }
        rank
    }

    /// Turns away a caller that can never join. If the job is waiting for it, that fails too.
    pub fn refuse(&mut self, claimed: Option<Rank>, why: String, sender: &AnswerSender) {
        let failure = Answer::Failed(why);
        _ = sender.send(self.encode(&failure));
        let Some(rank) = claimed.filter(|&rank| rank < self.parameters.world_size) else { return };
        self.seen.insert(rank);
        if matches!(self.phase, Phase::Gathering) && !self.present.contains_key(&rank) {
            self.fail(failure);
        }
    }

    /// Whether a rank of a running job has finished joining it.
    pub fn is_enrolled(&self, rank: Rank) -> bool {
        self.payloads.contains_key(&rank)
    }

    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running)
    }

    /// Ranks are not used again until they must be, so that few are ever seen to be replaced.
    fn assign(&mut self) -> Option<Rank> {
        let next = self.last_assigned + 1;
        let end = limits::RANKS as Rank;
        let mut ranks = (next..end).chain(self.parameters.world_size..next);
        self.last_assigned = ranks.find(|rank| !self.present.contains_key(rank))?;
        Some(self.last_assigned)
    }

    fn welcome(&self, rank: Rank) -> Answer {
        let directory =
            self.payloads.iter().map(|(&rank, payload)| (rank, payload.clone())).collect();
        Answer::Welcome { rank, world_size: self.parameters.world_size, directory }
    }

    pub fn handle_call(&mut self, rank: Rank, call: Call) {
        match (&self.phase, call) {
            (Phase::Running, Call::Contribute { payload, is_last: true }) => {
                self.send_to_all(&Answer::Arrived(rank, payload.clone()));
                self.payloads.insert(rank, payload);
            }
            (Phase::Running | Phase::Failed(_), _) | (_, Call::Pong) => {}
            (_, Call::Contribute { payload, is_last }) => {
                self.payloads.insert(rank, payload);
                self.finish_round(is_last);
            }
            (_, Call::Fail(why)) => self.fail(Answer::Failed(format!("rank {rank}: {why}"))),
            (_, Call::GiveUp | Call::Hello { .. }) => {
                let missing = Answer::Missing(self.missing(rank));
                if rank == 0 {
                    self.seen.extend(0..self.parameters.world_size);
                    self.fail(missing);
                } else {
                    let missing = self.encode(&missing);
                    _ = self.present[&rank].send(missing);
                }
            }
        }
    }

    /// The ranks that never came. Only if there are none is it those that came and went, since
    /// they have most likely just timed out before `asker`.
    fn missing(&self, asker: Rank) -> Vec<Rank> {
        let is_silent = |rank: &Rank| *rank != asker && !self.payloads.contains_key(rank);
        let silent = (0..self.parameters.world_size).filter(is_silent);
        let (came, never_came): (Vec<_>, _) = silent.partition(|rank| self.seen.contains(rank));
        if never_came.is_empty() { came } else { never_came }
    }

    pub fn leave(&mut self, rank: Rank) {
        self.present.remove(&rank);
        self.payloads.remove(&rank);
        if let Phase::Negotiating = self.phase {
            self.fail(Answer::Failed(format!("rank {rank} exited during the join")));
        }
    }

    /// Ends the round if everybody has spoken.
    fn finish_round(&mut self, is_last: bool) {
        if self.payloads.len() == self.parameters.world_size as usize {
            self.send_to_all(&Answer::All(self.payloads.values().cloned().collect()));
            if is_last {
                self.phase = Phase::Running;
            } else {
                self.phase = Phase::Negotiating;
                self.payloads.clear();
            }
        }
    }

    fn fail(&mut self, failure: Answer) {
        self.send_to_all(&failure);
        self.phase = Phase::Failed(failure);
    }

    fn encode(&mut self, answer: &Answer) -> Arc<[u8]> {
        let encoded = channel::encode(answer).into();
        self.unwritten.retain(|answer| answer.strong_count() > 0);
        self.unwritten.push(Arc::downgrade(&encoded));
        encoded
    }

    fn send_to_all(&mut self, answer: &Answer) {
        let encoded = self.encode(answer);
        for sender in self.present.values() {
            _ = sender.send(encoded.clone());
        }
    }

    /// Whether some rank has yet to be told something.
    pub fn has_unsent(&self) -> bool {
        let is_unheard = self.seen.len() < self.parameters.world_size as usize;
        (matches!(self.phase, Phase::Failed(_)) && is_unheard)
            || self.unwritten.iter().any(|answer| answer.strong_count() > 0)
    }
}
