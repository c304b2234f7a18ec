//! The hub's state: who is here, and what they have said.
//!
//! It knows nothing of the words themselves. In each round it waits for one from every rank, and
//! gives all of them to all. The last round's are the job's directory, which later joiners get.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
};

use tokio::sync::mpsc;

use super::channel::{self, Answer, Call, Terms};
use crate::{Rank, limits};

/// The encoded answers for one connection.
pub(super) type Outbox = mpsc::UnboundedSender<Arc<[u8]>>;

pub(super) struct Meeting {
    terms: Terms,
    phase: Phase,
    present: BTreeMap<Rank, Outbox>,
    said: BTreeMap<Rank, Vec<u8>>,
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

impl Meeting {
    pub fn new(terms: Terms) -> Self {
        let (present, said, seen, unwritten) = Default::default();
        let last_assigned = terms.world_size - 1;
        Self { terms, phase: Phase::Gathering, present, said, seen, unwritten, last_assigned }
    }

    /// Returns the caller's rank, or answers why it has none. A caller that claims no rank is late.
    pub fn admit(&mut self, claimed: Option<Rank>, terms: Terms, outbox: &Outbox) -> Option<Rank> {
        if let (Phase::Gathering, Some(rank)) = (&self.phase, claimed)
            && !self.present.contains_key(&rank)
            && let Some(difference) = self.terms.difference(&terms, rank)
        {
            self.fail(Answer::Failed(difference));
        }
        self.seen.extend(claimed.filter(|&rank| rank < self.terms.world_size));
        let (rank, answer) = match (&self.phase, claimed) {
            (Phase::Failed(failure), _) => (None, Some(failure.clone())),
            (_, Some(rank)) if self.present.contains_key(&rank) => (None, Some(Answer::Taken)),
            (Phase::Gathering, Some(rank)) => (Some(rank), None),
            (Phase::Running, None) if !self.terms.is_elastic => {
                let why = "it admits nobody late; its ranks must set RAILCAST_ELASTIC=1 for that";
                (None, Some(Answer::Failed(why.into())))
            }
            (Phase::Running, _)
                if self.terms.is_elastic && (terms.is_elastic || claimed.is_none()) =>
            {
                let difference = claimed.and_then(|rank| self.terms.difference(&terms, rank));
                match (difference, claimed.or_else(|| self.assign())) {
                    (Some(difference), _) => (None, Some(Answer::Failed(difference))),
                    (None, Some(rank)) => (Some(rank), Some(self.welcome(rank))),
                    (None, None) => (None, Some(Answer::Later)),
                }
            }
            _ => (None, Some(Answer::Later)),
        };
        answer.into_iter().for_each(|answer| _ = outbox.send(self.encode(&answer)));
        self.present.extend(rank.map(|rank| (rank, outbox.clone())));
        rank
    }

    /// Turns away a caller that can never join. If the job is waiting for it, that fails too.
    pub fn refuse(&mut self, claimed: Option<Rank>, why: String, outbox: &Outbox) {
        let failure = Answer::Failed(why);
        _ = outbox.send(self.encode(&failure));
        let Some(rank) = claimed.filter(|&rank| rank < self.terms.world_size) else { return };
        self.seen.insert(rank);
        if matches!(self.phase, Phase::Gathering) && !self.present.contains_key(&rank) {
            self.fail(failure);
        }
    }

    /// Whether a rank of a running job has finished joining it.
    pub fn is_enrolled(&self, rank: Rank) -> bool {
        self.said.contains_key(&rank)
    }

    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running)
    }

    /// Ranks are not used again until they must be, so that few are ever seen to be replaced.
    fn assign(&mut self) -> Option<Rank> {
        let (next, end) = (self.last_assigned + 1, limits::RANKS as Rank);
        let mut ranks = (next..end).chain(self.terms.world_size..next);
        self.last_assigned = ranks.find(|rank| !self.present.contains_key(rank))?;
        Some(self.last_assigned)
    }

    fn welcome(&self, rank: Rank) -> Answer {
        let directory = self.said.iter().map(|(&rank, word)| (rank, word.clone())).collect();
        Answer::Welcome { rank, world_size: self.terms.world_size, directory }
    }

    pub fn hear(&mut self, rank: Rank, call: Call) {
        match (&self.phase, call) {
            (Phase::Running, Call::Say { word, is_last: true }) => {
                self.tell_all(&Answer::Arrived(rank, word.clone()));
                self.said.insert(rank, word);
            }
            (Phase::Running | Phase::Failed(_), _) | (_, Call::Pong) => {}
            (_, Call::Say { word, is_last }) => {
                self.said.insert(rank, word);
                self.settle(is_last);
            }
            (_, Call::Fail(why)) => self.fail(Answer::Failed(format!("rank {rank}: {why}"))),
            (_, Call::GiveUp | Call::Hello { .. }) => {
                let missing = Answer::Missing(self.missing(rank));
                if rank == 0 {
                    self.seen.extend(0..self.terms.world_size);
                    self.fail(missing);
                } else {
                    let missing = self.encode(&missing);
                    _ = self.present[&rank].send(missing);
                }
            }
        }
    }

    /// The ranks that never came. Only if there are none is it those that came and went, since
    /// they have most likely just run out of patience before `asker`.
    fn missing(&self, asker: Rank) -> Vec<Rank> {
        let is_silent = |rank: &Rank| *rank != asker && !self.said.contains_key(rank);
        let silent = (0..self.terms.world_size).filter(is_silent);
        let (came, never_came): (Vec<_>, _) = silent.partition(|rank| self.seen.contains(rank));
        if never_came.is_empty() { came } else { never_came }
    }

    pub fn leave(&mut self, rank: Rank) {
        self.present.remove(&rank);
        self.said.remove(&rank);
        if let Phase::Negotiating = self.phase {
            self.fail(Answer::Failed(format!("rank {rank} exited during the join")));
        }
    }

    /// Ends the round if everybody has spoken.
    fn settle(&mut self, is_last: bool) {
        if self.said.len() == self.terms.world_size as usize {
            self.tell_all(&Answer::All(self.said.values().cloned().collect()));
            self.phase = if is_last { Phase::Running } else { Phase::Negotiating };
            self.said.retain(|_, _| is_last);
        }
    }

    fn fail(&mut self, failure: Answer) {
        self.tell_all(&failure);
        self.phase = Phase::Failed(failure);
    }

    fn encode(&mut self, answer: &Answer) -> Arc<[u8]> {
        let encoded = channel::encode(answer).into();
        self.unwritten.retain(|answer| answer.strong_count() > 0);
        self.unwritten.push(Arc::downgrade(&encoded));
        encoded
    }

    fn tell_all(&mut self, answer: &Answer) {
        let encoded = self.encode(answer);
        self.present.values().for_each(|outbox| _ = outbox.send(encoded.clone()));
    }

    /// Whether some rank has yet to be told something.
    pub fn is_owing(&self) -> bool {
        let is_unheard = self.seen.len() < self.terms.world_size as usize;
        (matches!(self.phase, Phase::Failed(_)) && is_unheard)
            || self.unwritten.iter().any(|answer| answer.strong_count() > 0)
    }
}
