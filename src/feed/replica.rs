//! Keeps the ledger alive when workers die.
//!
//! The first listed workers are the ledger's *keepers*. Callers go to the first that they can
//! reach, which thereby *leads*: it copies each change to the keepers behind it before it answers.
//! A keeper that has led takes no more copies from earlier ones, so two never both answer. A new
//! process of a keeper's rank is sent the whole ledger as it enlists, and is then last in line.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::{
    Feed, FeedError,
    connection::Connection,
    error::is_departure,
    ledger::{Excerpt, Ledger, Occupant, Seat, succession},
    liveness::Liveness,
    message::{Answer, Call, Request, Shape},
};
use crate::{Error, Loss};

pub(super) struct Replica {
    feed: Feed,
    liveness: Liveness,
    pub ledger: Ledger,
    /// The latest keeper that is known to have led.
    leader: Seat,
    /// Whether the others go on without this one.
    pub is_deposed: bool,
    followers: BTreeMap<Seat, Follower>,
    /// When a keeper was last lost in a way that a network partition could explain.
    pub suspected_partition: Option<Instant>,
}

struct Follower {
    incarnation: Option<u64>,
    connection: Connection,
    has_snapshot: bool,
}

impl Replica {
    pub fn new(feed: &Feed, liveness: &Liveness, shape: Shape) -> Self {
        Self {
            feed: feed.clone(),
            liveness: liveness.clone(),
            ledger: Ledger::new(shape),
            leader: 0,
            is_deposed: false,
            followers: BTreeMap::new(),
            suspected_partition: None,
        }
    }

    /// Makes a change and has it copied. The future must not be dropped.
    pub async fn lead<T>(
        &mut self,
        change: impl FnOnce(&mut Ledger) -> Result<T, FeedError>,
    ) -> Answer<T> {
        let seat = self.ledger.seat_of(self.feed.node.rank(), self.feed.node.incarnation())?;
        if self.is_deposed || self.leader > seat {
            return None;
        } else if self.leader < seat {
            self.take_over(seat).await;
        }
        let result = change(&mut self.ledger);
        let excerpt = self.ledger.commit();
        let copy = self.copy_of(excerpt);
        // In order, so that no keeper knows more than one that would lead before it.
        for (seat, occupant) in self.keepers().into_iter().filter(|&(other, _)| other > seat) {
            match self.send_copy(seat, occupant, &copy).await {
                Some(Ok(())) => {}
                Some(Err(refusal)) => return Some(Err(refusal)),
                None => {
                    self.is_deposed = true;
                    return None;
                }
            }
        }
        Some(result)
    }

    pub fn follow(&mut self, leader: Seat, excerpt: Excerpt) -> Answer<()> {
        if self.is_deposed || leader < self.leader || !self.ledger.copy(excerpt) {
            return None;
        }
        self.leader = leader;
        Some(Ok(()))
    }

    fn keepers(&self) -> Vec<(Seat, Occupant)> {
        succession(&self.ledger.shape.listed, self.ledger.workers()).collect()
    }

    fn copy_of(&self, excerpt: Excerpt) -> Request {
        Request::Call(Call::Copy { leader: self.leader, shape: self.ledger.shape.clone(), excerpt })
    }

    /// A caller has lost the earlier keepers. Those on other hosts may only be cut off.
    async fn take_over(&mut self, seat: Seat) {
        for (_, (rank, incarnation)) in self.keepers().into_iter().filter(|&(s, _)| s < seat) {
            if incarnation.is_some() && !self.feed.node.shares_host_with(rank) {
                let mut keeper = self.feed.connect_to(rank, incarnation);
                keeper.send(&Request::Ping);
                if let Err(error) = keeper.recv::<()>().await {
                    self.note_loss(&error);
                }
            }
        }
        self.leader = seat;
    }

    /// Succeeds too if that keeper is gone.
    async fn send_copy(&mut self, seat: Seat, occupant: Occupant, copy: &Request) -> Answer<()> {
        let (rank, enlisted) = occupant;
        let current = self.feed.node.incarnation_of(rank);
        if enlisted.is_some() && enlisted != current {
            self.followers.remove(&seat);
            return Some(Ok(()));
        }
        let known = self.followers.remove(&seat);
        let known = known.filter(|known| enlisted.is_none() || known.incarnation == enlisted);
        let mut follower = known.unwrap_or_else(|| {
            let connection = self.feed.connect_to(rank, current);
            Follower { incarnation: current, connection, has_snapshot: false }
        });
        let answer = self.update(&mut follower, copy).await;
        self.followers.insert(seat, follower);
        answer
    }

    async fn update(&mut self, follower: &mut Follower, copy: &Request) -> Answer<()> {
        if follower.connection.has_failed() {
            return Some(Ok(()));
        } else if follower.has_snapshot {
            follower.connection.send(copy);
        } else {
            follower.connection.send(&self.copy_of(self.ledger.snapshot()));
            follower.has_snapshot = true;
        }
        match follower.connection.recv().await {
            Ok(answer) => answer,
            // It took us for lost, perhaps while this process was frozen, and leads in our place.
            Err(Error::PeerLost { cause: Loss::GaveUp, .. }) => None,
            Err(error) if is_departure(&error) => {
                self.note_loss(&error);
                Some(Ok(()))
            }
            // Our own node is closing.
            Err(_) => None,
        }
    }

    fn note_loss(&mut self, error: &Error) {
        if let Error::PeerLost { peer, cause } = error
            && self.liveness.may_be_partition(*peer, cause)
        {
            self.suspected_partition = Some(Instant::now());
        }
    }
}
