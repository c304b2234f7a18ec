//! The hub's state: who is here, and what they have said.
//! Each round is an all-gather: the hub waits for a payload from every rank, and sends them all to
//! every rank, unread. The last round's payloads are the job's directory, which later joiners get.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use tokio::sync::mpsc;

use super::{
    channel::{self, Answer, Call, JobParameters, Returning},
    membership::RETURN_PAUSE,
};
use crate::{Provider, Rank, limits, protocol::Seat};

/// Latecomers take turns at this many ranks, unless more are needed. Members keep about 5 KB for each
/// rank that has been used.
const LATE_RANKS: usize = 4096;

/// Latecomers may have outlived an earlier hub. They get this long to return, before ranks that may
/// be theirs are given out.
const LATECOMERS_RETURN: Duration = RETURN_PAUSE.saturating_mul(2);
/// How long a restarted rank 0 waits for the other founders, once one has shown that the job runs.
const FOUNDERS_RETURN: Duration = Duration::from_secs(2);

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
    job: u64,
    /// Tells the ranks that this hub gives out from those of its predecessors.
    issuer: u64,
    running_since: Instant,
    /// Whether the job was running before this hub.
    is_resumed: bool,
    outward_ip: Option<IpAddr>,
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
    pub fn new(parameters: JobParameters, job: u64, issuer: u64) -> Self {
        Self {
            parameters,
            phase: Phase::Gathering,
            present: BTreeMap::new(),
            payloads: BTreeMap::new(),
            seen: BTreeSet::new(),
            unwritten: Vec::new(),
            last_assigned: parameters.world_size - 1,
            job,
            issuer,
            running_since: Instant::now(),
            is_resumed: false,
            outward_ip: None,
        }
    }

    /// For a hub that only tells callers of this `member`.
    pub fn of_one(member: Vec<u8>) -> Self {
        let parameters =
            JobParameters { world_size: 1, provider: Provider::Auto, is_elastic: false };
        Self {
            phase: Phase::Running,
            payloads: [(0, member)].into(),
            ..Self::new(parameters, 0, 0)
        }
    }

    pub fn note_reached_at(&mut self, ip: IpAddr) {
        if !ip.is_loopback() {
            self.outward_ip = Some(ip);
        }
    }

    /// Returns the caller's rank, or answers why it has none.
    pub fn handle_first_call(&mut self, call: Call, sender: &AnswerSender) -> Option<Rank> {
        let answer = match call {
            Call::Hello { rank, parameters } => return self.admit(rank, parameters, sender),
            Call::Return(returning) => match self.find_place(&returning) {
                Ok(rank) => return Some(self.readmit(rank, returning, sender)),
                Err(answer) => answer,
            },
            Call::LookUp => match self.payloads.get(&0).filter(|_| self.is_running()) {
                Some(member) => Answer::Arrived(member.clone()),
                None => Answer::Later,
            },
            _ => return None,
        };
        _ = sender.send(self.encode(&answer));
        None
    }

    /// Where to list a member that returns. That is under its own rank, if that is still free.
    fn find_place(&mut self, returning: &Returning) -> Result<Rank, Answer> {
        let Returning { seat, world_size, last_rank, ref member } = *returning;
        if !self.parameters.is_elastic {
            return Err(Answer::Failed("the job there now is not elastic".into()));
        }
        let is_founder = world_size == self.parameters.world_size && seat.rank < world_size;
        let is_free = !self.present.contains_key(&seat.rank);
        match self.phase {
            Phase::Gathering if is_founder && is_free && seat.rank != 0 => self.resume(seat.job),
            Phase::Running => {}
            _ => return Err(Answer::Later),
        }
        if seat.job != self.job {
            return self.assign().ok_or(Answer::Later);
        }
        self.last_assigned = self.last_assigned.max(last_rank.min(limits::RANKS as Rank - 1));
        match self.payloads.get(&seat.rank) {
            _ if is_free => Ok(seat.rank),
            _ if !is_founder => self.assign().ok_or(Answer::Later),
            Some(holder) if holder != member => Err(Answer::Taken),
            _ => Err(Answer::Later),
        }
    }

    /// A founder is alive, so those that are gathering have been restarted. They join anew, as such.
    fn resume(&mut self, job: u64) {
        self.send_to_all(&Answer::Later);
        self.payloads.clear();
        self.job = job;
        self.is_resumed = true;
        self.run();
    }

    fn run(&mut self) {
        self.phase = Phase::Running;
        self.running_since = Instant::now();
    }

    fn readmit(&mut self, rank: Rank, returning: Returning, sender: &AnswerSender) -> Rank {
        _ = sender.send(self.encode(&self.welcome(rank)));
        self.enrol(rank, returning.member);
        self.present.insert(rank, sender.clone());
        rank
    }

    fn enrol(&mut self, rank: Rank, member: Vec<u8>) {
        self.send_to_all(&Answer::Arrived(member.clone()));
        self.payloads.insert(rank, member);
    }

    /// Whether members may yet return that a caller should know of, or whose rank it could be given.
    fn awaits_returns(&self, claimed: Option<Rank>) -> bool {
        let running = self.running_since.elapsed();
        let Some(claimed) = claimed else { return running < LATECOMERS_RETURN };
        let is_away = |rank| rank != claimed && !self.payloads.contains_key(&rank);
        self.is_resumed && running < FOUNDERS_RETURN && (1..self.parameters.world_size).any(is_away)
    }

    /// A caller that claims no rank is late.
    fn admit(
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
            (Phase::Running, _) if self.awaits_returns(claimed) => (None, Some(Answer::Later)),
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

    /// Ranks are used again only after a long while, so that few are ever seen to be replaced.
    fn assign(&mut self) -> Option<Rank> {
        let next = self.last_assigned + 1;
        let span = LATE_RANKS.max(2 * self.present.len());
        let end = limits::RANKS.min(self.parameters.world_size as usize + span) as Rank;
        let mut ranks = (next..end).chain(self.parameters.world_size..next.min(end));
        self.last_assigned = ranks.find(|rank| !self.present.contains_key(rank))?;
        Some(self.last_assigned)
    }

    fn welcome(&self, rank: Rank) -> Answer {
        let world_size = self.parameters.world_size;
        Answer::Welcome {
            seat: Seat { job: self.job, rank, issuer: (rank >= world_size).then_some(self.issuer) },
            world_size,
            directory: self.payloads.values().cloned().collect(),
            outward_ip: self.outward_ip,
        }
    }

    pub fn handle_call(&mut self, rank: Rank, call: Call) {
        match (&self.phase, call) {
            (Phase::Running, Call::Contribute { payload, is_last: true }) => {
                self.enrol(rank, payload)
            }
            (Phase::Running | Phase::Failed(_), _)
            | (_, Call::Pong | Call::Return(_) | Call::LookUp) => {}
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
                self.run();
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
