//! A trainer's side of a job: which workers it reads from, and in what order.

use std::{
    collections::{BTreeSet, VecDeque},
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::sync::watch;

use super::{
    Batch, Feed, FeedError, Offer, Options, Sharding, Target,
    candidates::Candidates,
    desk::Desk,
    ledger::Seat,
    message::{Call, Roll, Shape},
    pass::{Membership, Pass},
    source::{Parting, Source},
};
use crate::{Error, Result, node::Distance};

/// A trainer's batches, which keep arriving while it computes. [`Feed::read`] makes one.
///
/// Dropping it leaves the job. What it has prefetched goes to the job's other trainers.
pub struct Reader {
    pass: Arc<Pass>,
    /// What is being waited for. It is kept here, so that a wait can be dropped and taken up again.
    events: FuturesUnordered<BoxFuture<'static, Event>>,
    /// How many of the `events` must come before the job is over.
    awaited: usize,
    /// The other sources, in the order of their turns.
    line: VecDeque<Source>,
    /// The workers that are beyond our `reach`.
    spares: Candidates,
    reach: Distance,
    /// The workers that it reads from, or has.
    seen: Vec<Seat>,
    /// The latest batch to come, which is the next unless it has been accepted.
    offer: Option<Offer>,
    /// For coordinated reads.
    membership: Option<Membership>,
    has_seen_end: bool,
    /// Whether the ledger has been asked what the job's other trainers and workers left unread.
    has_asked_ledger: bool,
    last_departure: Option<Error>,
    /// Rounds to drop, to get back in step with the other consumers.
    surplus: u64,
    skipped: u64,
    cut_short: Vec<usize>,
}

enum Event {
    Read(Source, Result<Offer, Parting>),
    /// The roll has grown, or can no longer be had.
    Roll(Desk, Result<Roll>),
    /// This node has heard of a new process.
    Admission(watch::Receiver<()>),
    /// Every consumer of coordinated reads has come, or one is lost.
    Consumers(Desk, Result<()>),
    UnreadSplits(Result<BTreeSet<usize>>),
}

impl Reader {
    pub(super) async fn open(feed: &Feed, options: Options) -> Result<Self> {
        options.check()?;
        feed.check_readable()?;
        let (terms, start) = (options.terms, Instant::now());
        let mut desk = Desk::new(feed);
        let Roll { shape, workers, .. } = desk.call(Call::Roll { known: 0 }).await?;
        shape.check_same(&Shape { listed: feed.listed.to_vec(), ..shape.clone() })?;
        if terms.cache.is_some() && !shape.is_endless {
            return Err(FeedError::CacheOfFiniteFeed.into());
        }
        let (admissions, is_fixed) = (feed.node.admissions(), terms.needs_fixed_workers());
        let mut spares = Candidates::new(feed, &workers, is_fixed)?;
        let reach = match (terms.target, spares.nearest()) {
            (Target::Local, Distance::Network) if terms.sharding == Sharding::Static => {
                return Err(FeedError::NoLocalShard.into());
            }
            (Target::Local, Distance::Network) => return Err(FeedError::NoLocalWorker.into()),
            (Target::Local, _) => Distance::Host,
            (Target::Auto, nearest) if options.any_worker_will_do() => nearest,
            (Target::Auto | Target::Any, _) => Distance::Network,
        };
        if terms.consumers.is_some() {
            // Every worker must be able to note that this consumer has come, and when it leaves.
            spares.await_service().await;
        }

        let mut watcher = desk.fork();
        let (pass, seats, claim) = Pass::open(feed, shape, options, desk).await?;
        if is_fixed && seats != workers.len() {
            // A worker that came after the job began would start its share again.
            let mut roll: Roll =
                watcher.call(Call::Roll { known: seats.saturating_sub(1) }).await?;
            roll.workers.truncate(seats);
            spares = Candidates::new(feed, &roll.workers, is_fixed)?;
        }
        let mut reader = Self {
            pass: Arc::new(pass),
            events: FuturesUnordered::new(),
            awaited: 0,
            line: VecDeque::new(),
            spares,
            reach,
            seen: Vec::new(),
            offer: None,
            membership: None,
            has_seen_end: false,
            has_asked_ledger: false,
            last_departure: None,
            surplus: 0,
            skipped: 0,
            cut_short: Vec::new(),
        };
        reader.subscribe();
        if let Some(claim) = claim {
            let welcomes = reader.line.iter_mut().filter_map(|source| source.welcome.take());
            reader.membership = Some(claim.keep(welcomes.collect()));
            reader.watch_consumers(watcher, start);
        } else if !is_fixed {
            reader.watch_roll(watcher);
            reader.watch_admissions(admissions);
        }
        Ok(reader)
    }

    /// The next batch, or `None` when the job is over.
    ///
    /// A worker that is lost is left out, and what it owed is [`cut_short`](Self::cut_short). If
    /// none is left to finish the job, the error is that of the last. After the failure of a
    /// worker's function, a further call goes on with the other workers. After
    /// [`FeedError::ConsumerLost`], it waits again for that consumer.
    ///
    /// Dropping the future, as a timeout does, loses nothing: the next call takes up the same
    /// requests, so no batch is skipped or repeated.
    pub async fn next(&mut self) -> Result<Option<Batch>> {
        while let Some(offer) = self.offer().await? {
            if let Some(batch) = offer.accept() {
                return Ok(Some(batch));
            }
        }
        Ok(None)
    }

    /// As [`next`](Self::next), but the batch counts as read only once it is
    /// [accepted](Offer::accept). Until then every call offers the same, unless another trainer of
    /// the job has run out of batches and been given it. Dropping the future loses nothing.
    pub async fn offer(&mut self) -> Result<Option<Offer>> {
        self.pass.feed.node.check()?;
        // A consumer that died before the ledger knew of it would count as yet to come.
        if let Some(membership) = &mut self.membership
            && let Some(recorded) = &mut membership.recorded
        {
            _ = recorded.await;
            membership.recorded = None;
        }
        while !self.offer.as_ref().is_some_and(Offer::is_open) {
            let Some(event) = self.next_event().await? else { return Ok(None) };
            self.handle(event)?;
        }
        Ok(self.offer.clone())
    }

    /// Returns none at the end of the job.
    async fn next_event(&mut self) -> Result<Option<Event>> {
        loop {
            self.await_sources();
            if self.awaited > 0 {
                return Ok(self.events.next().await);
            } else if self.has_seen_end && !self.pass.shape.is_endless {
                if self.has_asked_ledger || !self.pass.options.is_shared() {
                    return Ok(None);
                }
                self.ask_for_unread_splits();
            } else if !self.reach_further() {
                // A new worker is not waited for, but one may have come.
                return match self.events.next().now_or_never().flatten() {
                    Some(event) => Ok(Some(event)),
                    None => self.last_departure.clone().map_or(Ok(None), Err),
                };
            }
        }
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Read(mut source, read) => {
                self.awaited -= 1;
                self.skipped += std::mem::take(&mut source.skipped);
                self.report(source.lost.drain(..));
                match read {
                    Ok(offer) if self.surplus > 0 => {
                        offer.accept();
                        self.surplus -= 1;
                        self.skipped += 1;
                    }
                    Ok(offer) => self.offer = Some(offer),
                    Err(parting) => return self.part(parting),
                }
                self.line.push_back(source);
            }
            Event::Roll(desk, Ok(Roll { workers, .. })) => {
                self.spares.extend(&workers)?;
                self.subscribe();
                self.watch_roll(desk);
            }
            Event::Admission(admissions) => {
                self.spares.extend(&[])?;
                self.subscribe();
                self.watch_admissions(admissions);
            }
            Event::Consumers(desk, Err(lost @ Error::Feed(FeedError::ConsumerLost { .. }))) => {
                self.watch_consumers(desk, Instant::now());
                return Err(lost);
            }
            // If the ledger is lost, the sources say so.
            Event::Roll(_, Err(_)) | Event::Consumers(..) => {}
            Event::UnreadSplits(splits) => {
                self.awaited -= 1;
                match splits {
                    Ok(splits) => self.report(splits),
                    // A trainer that has read every worker has been told by them.
                    Err(_) if self.spares.is_empty() => {}
                    Err(_) if self.pass.options.terms.sharding != Sharding::Dynamic => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(())
    }

    /// The splits, by ascending position, of which this job may lack batches: those that were lost
    /// with a worker or with another trainer, or freed while the job had no trainer.
    pub fn cut_short(&self) -> &[usize] {
        &self.cut_short
    }

    /// How many batches were passed over: by falling behind a cache or, in coordinated reads, for
    /// want of a whole round.
    pub fn skipped(&self) -> u64 {
        self.skipped
    }

    /// Coordinated reads wait for one worker at a time, and all others for any.
    fn await_sources(&mut self) {
        let at_once = if self.pass.options.terms.consumers.is_some() { 1 } else { usize::MAX };
        while self.awaited < at_once
            && let Some(mut source) = self.line.pop_front()
        {
            self.awaited += 1;
            self.events.push(Box::pin(async move {
                let read = source.next().await;
                Event::Read(source, read)
            }));
        }
    }

    fn watch_roll(&mut self, mut desk: Desk) {
        let known = self.spares.seats;
        self.events.push(Box::pin(async move {
            let roll = desk.call(Call::Roll { known }).await;
            Event::Roll(desk, roll)
        }));
    }

    fn watch_admissions(&mut self, mut admissions: watch::Receiver<()>) {
        self.events.push(Box::pin(async move {
            admissions.changed().await.expect("the reader's node has a sender");
            Event::Admission(admissions)
        }));
    }

    fn watch_consumers(&mut self, mut desk: Desk, since: Instant) {
        // Time for a replacement to come, with the error still due within the peer timeout.
        let (job, grace) = (self.pass.job, self.pass.feed.node.peer_timeout() / 2);
        self.events.push(Box::pin(async move {
            let patience = grace.saturating_sub(since.elapsed());
            let mut come = desk.call(Call::AwaitConsumers { job, patience }).await;
            if come.is_err() {
                // That answer may have waited long for our caller, and be out of date.
                come = desk.call(Call::AwaitConsumers { job, patience: Duration::ZERO }).await;
            }
            Event::Consumers(desk, come)
        }));
    }

    fn ask_for_unread_splits(&mut self) {
        let (pass, seen) = (self.pass.clone(), self.seen.clone());
        self.has_asked_ledger = true;
        self.awaited += 1;
        self.events.push(Box::pin(async move {
            Event::UnreadSplits(pass.call(Call::UnreadSplits { job: pass.job, seen }).await)
        }));
    }

    fn subscribe(&mut self) {
        for (seat, connection) in self.spares.connect(self.reach) {
            self.seen.push(seat);
            self.line.push_back(Source::open(&self.pass, seat, connection));
        }
    }

    /// Turns to the next nearest workers, and says whether there were any.
    fn reach_further(&mut self) -> bool {
        if self.pass.options.terms.target == Target::Auto {
            self.reach = self.spares.nearest();
            self.subscribe();
        }
        !self.line.is_empty()
    }

    fn part(&mut self, Parting { departure, failure, cut_short, surplus }: Parting) -> Result<()> {
        self.report(cut_short);
        self.has_seen_end |= departure.is_none();
        self.last_departure = departure.or(self.last_departure.take());
        self.surplus += surplus;
        failure.map_or(Ok(()), Err)
    }

    fn report(&mut self, splits: impl IntoIterator<Item = usize>) {
        let is_new = |split: &usize| self.cut_short.binary_search(split).is_err();
        let new = BTreeSet::from_iter(splits.into_iter().filter(is_new));
        if !new.is_empty() {
            tracing::warn!("feed {:?} may lack batches of splits {new:?}", self.pass.feed.name);
            self.cut_short.extend(new);
            self.cut_short.sort_unstable();
        }
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reader").field(&self.pass.feed).field(&self.pass.options).finish()
    }
}
