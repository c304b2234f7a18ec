//! A trainer's side of a job: which workers it reads from, and in what order.

use std::{collections::VecDeque, fmt, sync::Arc};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::sync::watch;

use super::{
    Feed, FeedError, Options, Sharding, Target,
    candidates::Candidates,
    keeper::Desk,
    ledger::{Entry, JobId, Statement},
    message::{Call, Roll, Shape},
    source::{Parting, Pass, Source},
    unique,
};
use crate::{Error, Rank, Result, TensorSet, node::Distance};

/// Some tensors of a feed, and where they are from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Batch {
    /// What the worker's function yielded. From this rank's own worker, it is not copied.
    pub tensors: TensorSet,
    /// The worker that made it.
    pub worker: Rank,
    /// Its split's position in the feed's list.
    pub split: usize,
    /// How many times the job had been through the splits before, from 0.
    pub epoch: u64,
}

/// A trainer's batches, which keep arriving while it computes. [`Feed::read`] makes one.
///
/// Dropping it leaves the job, and discards the batches that it has prefetched.
pub struct Reader {
    pass: Arc<Pass>,
    /// What is being waited for. It is kept here, so that a wait can be dropped and taken up again.
    events: FuturesUnordered<BoxFuture<'static, Event>>,
    /// How many sources are among the `events`.
    awaited: usize,
    /// The other sources, in the order of their turns.
    line: VecDeque<Source>,
    /// The workers that are beyond our `reach`.
    spares: Candidates,
    reach: Distance,
    has_seen_end: bool,
    last_departure: Option<Error>,
    /// Rounds to drop, to get back in step with the other consumers.
    surplus: u64,
    skipped: u64,
    cut_short: Vec<usize>,
}

enum Event {
    Read(Source, Result<Batch, Parting>),
    /// The roll has grown, or can no longer be had.
    Roll(Desk, Result<Roll>),
    /// This node has heard of a new process.
    Admission(watch::Receiver<()>),
}

impl Reader {
    pub(super) async fn open(feed: &Feed, options: Options) -> Result<Self> {
        options.check()?;
        let (rank, terms) = (feed.node.rank(), options.terms);
        // Checked first, since a forked child must not look for doors.
        feed.node.check()?;
        if feed.listed.contains(&rank) && !feed.is_served_here() {
            return Err(Error::Invalid(format!(
                "rank {rank} is listed as a worker of feed {:?}, so it must serve before it reads",
                feed.name
            )));
        }
        let mut desk = Desk::new(feed);
        let Roll { shape, workers } = desk.call(Call::Roll { known: 0 }).await?;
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
            // An index is taken for good, so whatever may be given up must be waited for first.
            spares.await_service().await;
        }

        let trainer = unique();
        let job = options.job.clone().map_or(JobId::Private(trainer), JobId::Named);
        let open = Entry::Open { terms, trainer, consumer: options.consumer };
        let Statement { seats, .. } = desk.call(Call::Record(job.clone(), open)).await?;
        if is_fixed && seats != workers.len() {
            // A worker that came after the job began would start its share again.
            let mut roll: Roll = desk.call(Call::Roll { known: seats.saturating_sub(1) }).await?;
            roll.workers.truncate(seats);
            spares = Candidates::new(feed, &roll.workers, is_fixed)?;
        }
        let mut reader = Self {
            pass: Arc::new(Pass { feed: feed.clone(), shape, job, options, desk: desk.into() }),
            events: FuturesUnordered::new(),
            awaited: 0,
            line: VecDeque::new(),
            spares,
            reach,
            has_seen_end: false,
            last_departure: None,
            surplus: 0,
            skipped: 0,
            cut_short: Vec::new(),
        };
        reader.subscribe();
        for source in reader.line.iter_mut().filter(|_| terms.consumers.is_some()) {
            source.await_welcome().await;
        }
        if !is_fixed {
            reader.watch_roll(Desk::new(feed));
            reader.watch_admissions(admissions);
        }
        Ok(reader)
    }

    /// The next batch, or `None` when the job is over.
    ///
    /// A worker that is lost is left out, and what it owed is [`cut_short`](Self::cut_short). If
    /// none is left to finish the job, the error is that of the last. After the failure of a
    /// worker's function, a further call goes on with the other workers.
    ///
    /// Dropping the future, as a timeout does, loses nothing: the next call takes up the same
    /// requests, so no batch is skipped or repeated.
    pub async fn next(&mut self) -> Result<Option<Batch>> {
        self.pass.feed.node.check()?;
        loop {
            self.await_sources();
            let event = if self.awaited > 0 {
                self.events.next().await
            } else if self.has_seen_end && !self.pass.shape.is_endless {
                return Ok(None);
            } else if self.reach_further() {
                continue;
            } else {
                // A new worker is not waited for, but one may have come.
                self.events.next().now_or_never().flatten()
            };
            let Some(event) = event else {
                return self.last_departure.clone().map_or(Ok(None), Err);
            };
            match event {
                Event::Read(mut source, read) => {
                    self.awaited -= 1;
                    self.skipped += std::mem::take(&mut source.skipped);
                    match read {
                        Ok(batch) => {
                            self.line.push_back(source);
                            if self.surplus == 0 {
                                return Ok(Some(batch));
                            }
                            (self.surplus, self.skipped) = (self.surplus - 1, self.skipped + 1);
                        }
                        Err(parting) => self.part(parting)?,
                    }
                }
                Event::Roll(desk, Ok(Roll { workers, .. })) => {
                    self.spares.extend(&workers)?;
                    self.subscribe();
                    self.watch_roll(desk);
                }
                Event::Roll(_, Err(_)) => {}
                Event::Admission(admissions) => {
                    self.spares.extend(&[])?;
                    self.subscribe();
                    self.watch_admissions(admissions);
                }
            }
        }
    }

    /// The splits, by ascending position, of which this job may lack batches because one of this
    /// trainer's workers was lost, left or failed. What is lost with another trainer is not listed.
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

    fn subscribe(&mut self) {
        let open = |(seat, connection)| Source::open(&self.pass, seat, connection);
        self.line.extend(self.spares.connect(self.reach).map(open));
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
        if !cut_short.is_empty() {
            tracing::warn!("feed {:?} lacks batches of splits {cut_short:?}", self.pass.feed.name);
        }
        self.has_seen_end |= departure.is_none();
        self.last_departure = departure.or(self.last_departure.take());
        self.cut_short.extend(cut_short);
        self.cut_short.sort_unstable();
        self.cut_short.dedup();
        self.surplus += surplus;
        failure.map_or(Ok(()), Err)
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reader").field(&self.pass.feed).field(&self.pass.options).finish()
    }
}
