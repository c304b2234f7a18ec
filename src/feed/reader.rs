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
    ledger::WorkerId,
    ledger_client::LedgerClient,
    message::{Call, FeedSpec, WorkerList},
    pass::{Membership, Pass},
    source::{Source, SourceEnd},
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
    seen: Vec<WorkerId>,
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
    Read(Source, Result<Offer, SourceEnd>),
    /// The worker list has grown, or the ledger is lost.
    WorkerList(LedgerClient, Result<WorkerList>),
    /// This node has heard of a new process.
    Admission(watch::Receiver<()>),
    /// Every consumer of coordinated reads has come, or one is lost.
    Consumers(LedgerClient, Result<()>),
    UnreadSplits(Result<BTreeSet<usize>>),
}

impl Reader {
    pub(super) async fn open(feed: &Feed, options: Options) -> Result<Self> {
        options.check()?;
        feed.check_readable()?;
        let job_options = options.job_options;
        let start = Instant::now();
        let mut client = LedgerClient::new(feed);
        let WorkerList { spec, workers, .. } = client.call(Call::WorkerList { known: 0 }).await?;
        spec.check_same(&FeedSpec { listed: feed.listed.to_vec(), ..spec.clone() })?;
        if job_options.cache.is_some() && !spec.is_endless {
            return Err(FeedError::CacheOfFiniteFeed.into());
        }
        let admissions = feed.node.admissions();
        let is_fixed = job_options.needs_fixed_workers();
        let mut spares = Candidates::new(feed, &workers, is_fixed)?;
        let reach = match (job_options.target, spares.nearest()) {
            (Target::Local, Distance::Network) if job_options.sharding == Sharding::Static => {
                return Err(FeedError::NoLocalShard.into());
            }
            (Target::Local, Distance::Network) => return Err(FeedError::NoLocalWorker.into()),
            (Target::Local, _) => Distance::Host,
            (Target::Auto, nearest) if options.any_worker_will_do() => nearest,
            (Target::Auto | Target::Any, _) => Distance::Network,
        };
        if job_options.consumers.is_some() {
            // Every worker must be able to note that this consumer has come, and when it leaves.
            spares.await_service().await;
        }

        let mut watcher = client.fork();
        let (pass, worker_count, claim) = Pass::open(feed, spec, options, client).await?;
        if is_fixed && worker_count != workers.len() {
            // A worker that came after the job began would start its share again.
            let mut worker_list: WorkerList =
                watcher.call(Call::WorkerList { known: worker_count.saturating_sub(1) }).await?;
            worker_list.workers.truncate(worker_count);
            spares = Candidates::new(feed, &worker_list.workers, is_fixed)?;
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
            reader.watch_worker_list(watcher);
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
            } else if self.has_seen_end && !self.pass.spec.is_endless {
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
                    Err(end) => return self.finish(end),
                }
                self.line.push_back(source);
            }
            Event::WorkerList(client, Ok(WorkerList { workers, .. })) => {
                self.spares.extend(&workers)?;
                self.subscribe();
                self.watch_worker_list(client);
            }
            Event::Admission(admissions) => {
                self.spares.extend(&[])?;
                self.subscribe();
                self.watch_admissions(admissions);
            }
            Event::Consumers(client, Err(lost @ Error::Feed(FeedError::ConsumerLost { .. }))) => {
                self.watch_consumers(client, Instant::now());
                return Err(lost);
            }
            // If the ledger is lost, the sources say so.
            Event::WorkerList(_, Err(_)) | Event::Consumers(..) => {}
            Event::UnreadSplits(splits) => {
                self.awaited -= 1;
                match splits {
                    Ok(splits) => self.report(splits),
                    // A trainer that has read every worker has been told by them.
                    Err(_) if self.spares.is_empty() => {}
                    Err(_) if self.pass.options.job_options.sharding != Sharding::Dynamic => {}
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
        let at_once =
            if self.pass.options.job_options.consumers.is_some() { 1 } else { usize::MAX };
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

    fn watch_worker_list(&mut self, mut client: LedgerClient) {
        let known = self.spares.worker_count;
        self.events.push(Box::pin(async move {
            let worker_list = client.call(Call::WorkerList { known }).await;
            Event::WorkerList(client, worker_list)
        }));
    }

    fn watch_admissions(&mut self, mut admissions: watch::Receiver<()>) {
        self.events.push(Box::pin(async move {
            admissions.changed().await.expect("the reader's node has a sender");
            Event::Admission(admissions)
        }));
    }

    fn watch_consumers(&mut self, mut client: LedgerClient, since: Instant) {
        // Time for a replacement to come, with the error still due within the peer timeout.
        let job = self.pass.job;
        let grace = self.pass.feed.node.peer_timeout() / 2;
        self.events.push(Box::pin(async move {
            let wait = grace.saturating_sub(since.elapsed());
            let mut come = client.call(Call::AwaitConsumers { job, wait }).await;
            if come.is_err() {
                // That answer may have waited long for our caller, and be out of date.
                come = client.call(Call::AwaitConsumers { job, wait: Duration::ZERO }).await;
            }
            Event::Consumers(client, come)
        }));
    }

    fn ask_for_unread_splits(&mut self) {
        let pass = self.pass.clone();
        let seen = self.seen.clone();
        self.has_asked_ledger = true;
        self.awaited += 1;
        self.events.push(Box::pin(async move {
            Event::UnreadSplits(pass.call(Call::UnreadSplits { job: pass.job, seen }).await)
        }));
    }

    fn subscribe(&mut self) {
        for (worker_id, connection) in self.spares.connect(self.reach) {
            self.seen.push(worker_id);
            self.line.push_back(Source::open(&self.pass, worker_id, connection));
        }
    }

    /// Turns to the next nearest workers, and says whether there were any.
    fn reach_further(&mut self) -> bool {
        if self.pass.options.job_options.target == Target::Auto {
            self.reach = self.spares.nearest();
            self.subscribe();
        }
        !self.line.is_empty()
    }

    fn finish(
        &mut self,
        SourceEnd { departure, failure, cut_short, surplus }: SourceEnd,
    ) -> Result<()> {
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
