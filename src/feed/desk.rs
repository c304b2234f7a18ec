//! A caller's line to whichever [keeper](super::keeper) of the ledger leads.

use std::collections::{BTreeMap, VecDeque};

use futures_util::{StreamExt, stream::FuturesUnordered};
use serde::de::DeserializeOwned;

use super::{
    Feed, FeedError, background,
    connection::Connection,
    error::is_departure,
    ledger::{Occupant, Seat, keepers, succession},
    message::{Answer, Call, Request, Roll},
};
use crate::{Error, Loss, Rank, Result};

pub(super) struct Desk {
    feed: Feed,
    /// The keepers that are known and not yet lost, in the order in which they lead.
    keepers: VecDeque<(Seat, Occupant)>,
    /// To the first of those.
    connection: Option<Connection>,
    /// The process of each keeper's rank that has been heard of.
    known: BTreeMap<Rank, Option<u64>>,
    /// The last keeper to be lost, and how.
    departure: Option<(Seat, Error)>,
}

impl Desk {
    pub fn new(feed: &Feed) -> Self {
        let (keepers, known) = Default::default();
        Self { feed: feed.clone(), keepers, connection: None, known, departure: None }
    }

    /// Another line, which need not look for the keepers again.
    pub fn fork(&self) -> Self {
        Self {
            feed: self.feed.clone(),
            keepers: self.keepers.clone(),
            connection: None,
            known: self.known.clone(),
            departure: self.departure.clone(),
        }
    }

    /// A desk whose call has been dropped must not be used again.
    pub async fn call<T: DeserializeOwned>(&mut self, call: Call) -> Result<T> {
        let request = Request::Call(call);
        loop {
            if self.keepers.is_empty() {
                self.find_keepers().await?;
            }
            let (seat, (rank, incarnation)) = self.keepers[0];
            let connection =
                self.connection.get_or_insert_with(|| self.feed.connect_to(rank, incarnation));
            connection.send(&request);
            let departure = match connection.recv::<Answer<T>>().await {
                Ok(Some(answer)) => return Ok(answer?),
                Ok(None) => FeedError::WorkerStopped { worker: rank }.into(),
                // That keeper lives and goes on without us, so no other may take over for us.
                Err(error @ Error::PeerLost { cause: Loss::GaveUp, .. }) => return Err(error),
                Err(error) if is_departure(&error) => error,
                Err(error) => return Err(error),
            };
            self.keepers.pop_front();
            self.connection = None;
            self.departure = Some((seat, departure));
        }
    }

    /// Asks the processes of the keepers' ranks that are new to this desk who has the ledger.
    async fn find_keepers(&mut self) -> Result<()> {
        let (node, listed) = (&self.feed.node, &self.feed.listed);
        let mut strangers = Vec::new();
        for &rank in keepers(listed) {
            let incarnation = node.incarnation_of(rank);
            if self.known.insert(rank, incarnation) != Some(incarnation) {
                strangers.push(self.feed.connect_to(rank, incarnation));
            }
        }
        let roll = match &self.departure {
            None => first_roll(listed, strangers).await,
            Some((_, departure)) if strangers.is_empty() => return Err(departure.clone()),
            // A process that was given the ledger is serving, so it answers promptly.
            Some(_) => tokio::select! {
                roll = first_roll(listed, strangers) => roll,
                () = background::sleep(node.peer_timeout()) => None,
            },
        };
        self.keepers = match (roll, &self.departure) {
            (Some(roll), _) => succession(&roll.shape.listed, &roll.workers).collect(),
            // Nobody has a ledger, so the first that is there starts one.
            (None, None) => keepers(listed).iter().map(|&rank| (rank, None)).enumerate().collect(),
            (None, Some(_)) => VecDeque::new(),
        };
        for (_, (rank, incarnation)) in &mut self.keepers {
            *incarnation = incarnation.or(self.known.get(rank).copied().flatten());
        }
        // A process that the roll lacks may yet be given the ledger.
        let is_seated = |process| self.keepers.iter().any(|&(_, keeper)| keeper == process);
        if self.departure.is_none() {
            self.known.retain(|&rank, &mut incarnation| is_seated((rank, incarnation)));
        }
        if let Some((lost, departure)) = &self.departure {
            self.keepers.retain(|(seat, _)| seat > lost);
            if self.keepers.is_empty() {
                return Err(departure.clone());
            }
        }
        Ok(())
    }
}

/// The roll of the first of `workers` that has a ledger, or that lists other workers than we do.
async fn first_roll(listed: &[Rank], workers: Vec<Connection>) -> Option<Roll> {
    let mut rolls = FuturesUnordered::from_iter(workers.into_iter().map(roll_of));
    while let Some(roll) = rolls.next().await {
        let Some(roll) = roll else { continue };
        let has_keepers = succession(&roll.shape.listed, &roll.workers).next().is_some();
        if has_keepers && (roll.is_in_use || roll.shape.listed != listed) {
            return Some(roll);
        }
    }
    None
}

/// Waits until that worker serves the feed, or is gone.
pub(super) async fn roll_of(mut worker: Connection) -> Option<Roll> {
    worker.send(&Request::Call(Call::Roll { known: 0 }));
    worker.recv::<Answer<Roll>>().await.ok()??.ok()
}
