//! A trainer's side of a job: which workers it reads from, and in what order.

use std::{collections::VecDeque, fmt, sync::Arc};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, join_all},
    stream::FuturesUnordered,
};

use super::{
    Feed, FeedError, Options, Sharding, Target,
    connection::Connection,
    keeper::Desk,
    ledger::{Entry, JobId, Occupant, Seat, Statement},
    message::{Answer, Call, Request, Roll, Shape},
    source::{Parting, Pass, Source},
    unique,
};
use crate::{
    Error, Rank, Result, TensorSet,
    node::{Distance, Process},
};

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
    spares: Vec<Candidate>,
    reach: Distance,
    has_seen_end: bool,
    last_departure: Option<Error>,
    /// Rounds to drop, to get back in step with the other consumers.
    surplus: u64,
    skipped: u64,
    cut_short: Vec<usize>,
}

struct Candidate {
    seat: Seat,
    rank: Rank,
    incarnation: u64,
    distance: Distance,
}

impl Candidate {
    fn connect(&self, feed: &Feed) -> Connection {
        feed.connect_to(self.rank, Some(self.incarnation))
    }

    /// Waits until it serves the feed, or is gone.
    async fn await_service(&self, feed: &Feed) {
        let mut connection = self.connect(feed);
        connection.send(&Request::Call(Call::Roll { known: 0 }));
        _ = connection.recv::<Answer<Roll>>().await;
    }
}

enum Event {
    Read(Source, Result<Batch, Parting>),
    /// The roll has grown beyond that many workers, or can no longer be had.
    Roll(Desk, usize, Result<Roll>),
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
        let mut spares = candidates(feed, &workers, 0)?;
        spares.retain(|spare| spare.seat < shape.listed.len() || !terms.needs_fixed_workers());
        let reach = match (terms.target, nearest(&spares)) {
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
            join_all(spares.iter().map(|spare| spare.await_service(feed))).await;
        }

        let trainer = unique();
        let job = options.job.clone().map_or(JobId::Private(trainer), JobId::Named);
        let open = Entry::Open { terms, trainer, consumer: options.consumer };
        desk.call::<Statement>(Call::Record(job.clone(), open)).await?;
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
        if !terms.needs_fixed_workers() {
            reader.watch_roll(Desk::new(feed), workers.len());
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
            if self.awaited == 0 {
                let is_over = self.has_seen_end && !self.pass.shape.is_endless;
                if is_over || !self.reach_further() {
                    return self.last_departure.clone().filter(|_| !is_over).map_or(Ok(None), Err);
                }
                continue;
            }
            match self.events.next().await.expect("a source is awaited") {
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
                Event::Roll(desk, known, Ok(Roll { workers, .. })) => {
                    self.spares.extend(candidates(&self.pass.feed, &workers, known)?);
                    self.subscribe();
                    self.watch_roll(desk, workers.len());
                }
                Event::Roll(_, _, Err(_)) => {}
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

    fn watch_roll(&mut self, mut desk: Desk, known: usize) {
        let watch = async move {
            let roll = desk.call(Call::Roll { known }).await;
            Event::Roll(desk, known, roll)
        };
        self.events.push(watch.boxed());
    }

    fn subscribe(&mut self) {
        let within_reach = self.spares.extract_if(.., |spare| spare.distance <= self.reach);
        self.line.extend(
            within_reach.map(|w| Source::open(&self.pass, w.seat, w.connect(&self.pass.feed))),
        );
    }

    /// Turns to the next nearest workers, and says whether there were any.
    fn reach_further(&mut self) -> bool {
        if self.pass.options.terms.target == Target::Auto {
            self.reach = nearest(&self.spares);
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

/// The `workers` from seat `first` on, but for any that this node has not heard of.
fn candidates(feed: &Feed, workers: &[Occupant], first: Seat) -> Result<Vec<Candidate>> {
    let processes = feed.node.processes()?;
    let candidate = |(seat, &(rank, enlisted)): (Seat, &Occupant)| {
        let index = processes.binary_search_by_key(&rank, |process| process.rank).ok()?;
        let Process { incarnation, distance, .. } = processes[index];
        Some(Candidate { seat, rank, incarnation: enlisted.unwrap_or(incarnation), distance })
    };
    Ok(workers.iter().enumerate().skip(first).filter_map(candidate).collect())
}

fn nearest(candidates: &[Candidate]) -> Distance {
    candidates.iter().map(|candidate| candidate.distance).min().unwrap_or(Distance::Network)
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reader").field(&self.pass.feed).field(&self.pass.options).finish()
    }
}
