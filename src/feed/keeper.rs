//! Keeps the ledger alive when workers die.
//!
//! The first listed workers are the ledger's *keepers*. Callers go to the first that they can
//! reach, which thereby *leads*: it copies each change to the keepers behind it before it answers.
//! A keeper that has led takes no more copies from earlier ones, so two never both answer.

use futures_util::{StreamExt, stream::FuturesUnordered};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::{Mutex, watch};

use super::{
    Feed, FeedError,
    connection::Connection,
    error::is_departure,
    ledger::{Entry, Excerpt, JobId, Ledger, Occupant, Seat},
    message::{Answer, Call, Request, Roll, Shape},
};
use crate::{Error, Loss, Rank, Result};

/// Each costs every split a round trip, and lets the feed outlive one more of its first workers.
const KEEPERS: usize = 4;

impl Feed {
    fn keepers(&self) -> &[Rank] {
        &self.listed[..self.listed.len().min(KEEPERS)]
    }

    /// Ends if a later keeper says that `seat` is another process's than that `incarnation`'s.
    /// Such a successor lacks the ledger, and may never serve.
    async fn await_disowning(&self, seat: Seat, incarnation: Option<u64>) -> Error {
        let later = self.keepers()[seat + 1..].iter();
        let mut rolls = FuturesUnordered::from_iter(later.map(|&rank| roll_of(self.connect(rank))));
        while let Some(roll) = rolls.next().await {
            let enlisted = roll.and_then(|roll| roll.workers.get(seat)?.1);
            if enlisted.is_some() && enlisted != incarnation {
                return Error::PeerLost { peer: self.listed[seat], cause: Loss::Replaced };
            }
        }
        std::future::pending().await
    }
}

/// Waits until that worker serves the feed, or is gone.
pub(super) async fn roll_of(mut worker: Connection) -> Option<Roll> {
    worker.send(&Request::Call(Call::Roll { known: 0 }));
    worker.recv::<Answer<Roll>>().await.ok()??.ok()
}

/// A caller's line to whichever keeper leads.
pub(super) struct Desk {
    feed: Feed,
    /// The processes that were the keepers when the desk was made. Later ones lack the ledger.
    incarnations: Vec<Option<u64>>,
    keeper: Seat,
    connection: Connection,
    has_answered: bool,
}

impl Desk {
    pub fn new(feed: &Feed) -> Self {
        let incarnations =
            feed.keepers().iter().map(|&rank| feed.node.incarnation_of(rank)).collect();
        Self {
            feed: feed.clone(),
            incarnations,
            keeper: 0,
            connection: feed.connect(feed.listed[0]),
            has_answered: false,
        }
    }

    /// A desk whose call has been dropped must not be used again.
    pub async fn call<T: DeserializeOwned>(&mut self, call: Call) -> Result<T> {
        let request = Request::Call(call);
        loop {
            self.connection.send(&request);
            let disowning = self.feed.await_disowning(self.keeper, self.incarnations[self.keeper]);
            let answer = tokio::select! {
                biased;
                answer = self.connection.recv::<Answer<T>>() => answer,
                replaced = disowning, if !self.has_answered => Err(replaced),
            };
            self.has_answered = matches!(answer, Ok(Some(_)));
            let departure = match answer {
                Ok(Some(answer)) => return Ok(answer?),
                Ok(None) => FeedError::WorkerStopped { worker: self.connection.peer() }.into(),
                Err(error) if is_departure(&error) => error,
                Err(error) => return Err(error),
            };
            let &next = self.feed.keepers().get(self.keeper + 1).ok_or(departure)?;
            self.keeper += 1;
            self.connection = self.feed.connect_to(next, self.incarnations[self.keeper]);
        }
    }
}

pub(super) struct Keeper {
    shape: Shape,
    seat: Seat,
    state: Mutex<State>,
    /// The ledger's workers, or none once a later keeper leads.
    roll: watch::Sender<Option<Vec<Occupant>>>,
}

struct State {
    ledger: Ledger,
    /// The latest keeper that is known to have led.
    leader: Seat,
    followers: Vec<Connection>,
}

impl Keeper {
    /// Every worker has one, though only the keepers' are called.
    pub fn new(feed: &Feed, shape: Shape) -> Self {
        let keepers = feed.keepers();
        let seat = keepers.iter().position(|&rank| rank == feed.node.rank()).unwrap_or(KEEPERS);
        let followers = keepers.iter().skip(seat + 1).map(|&rank| feed.connect(rank)).collect();
        let ledger = Ledger::new(&shape.listed);
        let roll = watch::Sender::new(Some(ledger.workers()));
        Self { shape, seat, state: State { ledger, leader: 0, followers }.into(), roll }
    }

    /// Answers one caller until it leaves.
    pub async fn attend(&self, mut caller: Connection, mut call: Call) {
        let mut private_job = None;
        loop {
            if let Call::Record(job @ JobId::Private(_), Entry::Open { .. }) = &call {
                private_job = Some(job.clone());
            }
            self.answer(&mut caller, call).await;
            let Ok(Request::Call(next)) = caller.recv().await else { break };
            call = next;
        }
        if let Some(job) = private_job {
            self.lead(Some(&job), |ledger| ledger.record(&job, &Entry::Forget)).await;
        }
    }

    async fn answer(&self, caller: &mut Connection, call: Call) {
        match call {
            Call::Roll { known } => tokio::select! {
                roll = self.roll(known) => caller.send(&roll),
                // A caller says nothing while it waits, so it has left.
                _ = caller.recv::<()>() => {}
            },
            Call::Enlist { rank, incarnation, shape } => {
                let enlist = |ledger: &mut Ledger| {
                    self.shape.check_same(&shape).map(|()| ledger.enlist(rank, incarnation))
                };
                let answer = self.lead(None, enlist).await;
                caller.send(&answer);
            }
            Call::Record(job, entry) => {
                let answer = self.lead(Some(&job), |ledger| ledger.record(&job, &entry)).await;
                caller.send(&answer);
            }
            Call::Copy { leader, shape, excerpt } => {
                let answer = self.follow(leader, &shape, excerpt).await;
                caller.send(&answer);
            }
        }
    }

    async fn roll(&self, known: usize) -> Answer<Roll> {
        let mut roll = self.roll.subscribe();
        let news = roll.wait_for(|roll| roll.as_ref().is_none_or(|workers| workers.len() > known));
        let workers = news.await.ok()?.clone()?;
        Some(Ok(Roll { shape: self.shape.clone(), workers }))
    }

    async fn lead<T: Serialize>(
        &self,
        job: Option<&JobId>,
        change: impl FnOnce(&mut Ledger) -> Result<T, FeedError>,
    ) -> Answer<T> {
        let State { ledger, leader, followers } = &mut *self.state.lock().await;
        if *leader > self.seat {
            return None;
        }
        *leader = self.seat;
        let result = change(ledger);
        let (shape, excerpt) = (self.shape.clone(), ledger.commit(job));
        let copy = Request::Call(Call::Copy { leader: self.seat, shape, excerpt });
        // In order, so that no keeper knows more than one that would lead before it.
        for follower in followers {
            follower.send(&copy);
            match follower.recv::<Answer<()>>().await {
                Ok(Some(Ok(()))) => {}
                Ok(Some(Err(refusal))) => return Some(Err(refusal)),
                Err(error) if is_departure(&error) => {}
                // Either it has taken the lead, or our own node is closing.
                Ok(None) | Err(_) => {
                    *leader = Seat::MAX;
                    self.roll.send_replace(None);
                    return None;
                }
            }
        }
        self.announce(ledger);
        Some(result)
    }

    async fn follow(&self, from: Seat, shape: &Shape, excerpt: Excerpt) -> Answer<()> {
        // Before the lock, since two that each list themselves first both hold theirs.
        if let Err(refusal) = shape.check_same(&self.shape) {
            return Some(Err(refusal));
        }
        let State { ledger, leader, .. } = &mut *self.state.lock().await;
        (from >= *leader && ledger.copy(excerpt)).then(|| {
            *leader = from;
            self.announce(ledger);
            Ok(())
        })
    }

    fn announce(&self, ledger: &Ledger) {
        let workers = Some(ledger.workers());
        self.roll.send_if_modified(|roll| std::mem::replace(roll, workers) != *roll);
    }
}
