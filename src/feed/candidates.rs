//! The workers that a trainer knows of, and does not read from yet.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use super::{
    Feed,
    connection::Connection,
    desk::roll_of,
    ledger::{Occupant, Seat},
};
use crate::{
    Rank, Result,
    node::{Distance, Process},
};

pub(super) struct Candidates {
    feed: Feed,
    known: Vec<Candidate>,
    /// Latecomers that the ledger has seated, but rank 0 has yet to tell this node of.
    unheard: Vec<(Seat, Occupant)>,
    /// How much of the roll has been seen.
    pub seats: usize,
}

struct Candidate {
    seat: Seat,
    rank: Rank,
    incarnation: Option<u64>,
    /// Whether this node knows it as the process that has its rank.
    is_current: bool,
    distance: Distance,
}

impl Candidates {
    /// With `is_fixed`, only the latest process of each listed rank, in the list's order.
    pub fn new(feed: &Feed, roll: &[Occupant], is_fixed: bool) -> Result<Self> {
        let mut this = Self { feed: feed.clone(), known: vec![], unheard: vec![], seats: 0 };
        if !is_fixed {
            return this.extend(roll).map(|()| this);
        }
        let processes = feed.node.processes()?;
        let latest = BTreeMap::from_iter(roll.iter().map(|&(rank, _)| rank).zip(0..));
        let seats = feed.listed.iter().filter_map(|rank| latest.get(rank));
        this.known.extend(seats.map(|&seat| Candidate::find(&processes, seat, roll[seat])));
        Ok(this)
    }

    /// Takes in the seats that are new on the `roll`, and the processes that are new to this node.
    pub fn extend(&mut self, roll: &[Occupant]) -> Result<()> {
        self.unheard.extend(roll.iter().copied().enumerate().skip(self.seats));
        self.seats = self.seats.max(roll.len());
        let processes = self.feed.node.processes()?;
        self.unheard.retain(|&(seat, occupant)| {
            let found = Candidate::find(&processes, seat, occupant);
            // A listed worker that is gone counts too, so that its loss is reported.
            let counts = found.is_current || seat < self.feed.listed.len();
            self.known.extend(counts.then_some(found));
            !counts
        });
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.known.is_empty() && self.unheard.is_empty()
    }

    pub fn nearest(&self) -> Distance {
        self.known.iter().map(|candidate| candidate.distance).min().unwrap_or(Distance::Network)
    }

    /// Waits until each serves the feed, or is gone.
    pub async fn await_service(&self) {
        join_all(self.known.iter().map(|candidate| roll_of(candidate.connect(&self.feed)))).await;
    }

    /// Takes out those within `reach`.
    pub fn connect(&mut self, reach: Distance) -> impl Iterator<Item = (Seat, Connection)> {
        let within = self.known.extract_if(.., move |candidate| candidate.distance <= reach);
        within.map(|candidate| (candidate.seat, candidate.connect(&self.feed)))
    }
}

impl Candidate {
    fn find(processes: &[Process], seat: Seat, (rank, enlisted): Occupant) -> Self {
        let index = processes.binary_search_by_key(&rank, |process| process.rank);
        let process = index.ok().map(|index| &processes[index]);
        let incarnation = enlisted.or(process.map(|process| process.incarnation));
        let is_current = process.is_some_and(|process| Some(process.incarnation) == incarnation);
        let distance = process.map_or(Distance::Network, |process| process.distance);
        Self { seat, rank, incarnation, is_current, distance }
    }

    fn connect(&self, feed: &Feed) -> Connection {
        feed.connect_to(self.rank, self.incarnation)
    }
}
