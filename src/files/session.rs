//! The source's side of one fetch.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{
    blocking,
    channel::{Channel, Hello, Listing, Request, encode_reply},
    filter::Globs,
    source::Source,
};
use crate::{Error, Node, Rank, Result, Tensor, Version};

/// How much there is, and how much of it has to be sent.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Totals {
    /// Directories do not count.
    pub files: usize,
    /// The size of those files.
    pub bytes: u64,
    /// What this host lacked, or in a cast what any did. Equal files count once.
    pub bytes_sent: u64,
    /// The rest.
    pub bytes_skipped: u64,
}

/// What became of one fetcher.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Served {
    /// This node's number for it.
    pub rank: Rank,
    /// Its host's name, as it gave that.
    pub host: String,
    /// How many fetchers have had the same listing of the source, and so could relay to each other.
    pub batch: usize,
    /// From its request to its report.
    pub elapsed: Duration,
    /// What it has, or why it lacks the files.
    pub outcome: Result<Totals>,
}

/// One listing of a source, for as long as its version is published.
pub(super) struct Offer {
    pub source: Arc<Source>,
    listing: Tensor,
    _version: Version,
    fetchers: AtomicUsize,
    /// Fetchers that compare the same files take turns, so that one thread reads them, and once.
    digesting: tokio::sync::Mutex<()>,
}

impl Offer {
    pub fn new(node: &Node, source: Source, globs: &Globs) -> Result<Self> {
        /// Locked while a number is used, since versions must rise.
        static LAST_VERSION: Mutex<u64> = Mutex::new(0);

        let (source, name) = (Arc::new(source), format!("files of {:016x}", node.incarnation()));
        let mut version = LAST_VERSION.lock();
        *version += 1;
        let published =
            node.publish_blob(&name, *version, source.clone(), source.blocks.byte_len())?;
        let listing =
            Listing { name, version: *version, globs: globs.clone(), manifest: &source.manifest };
        drop(version);
        let (listing, (fetchers, digesting)) = (encode_reply(Ok(&listing)), Default::default());
        Ok(Self { source, listing, _version: published, fetchers, digesting })
    }
}

pub(super) struct Session {
    pub channel: Channel,
    host: String,
    started: Instant,
}

impl Session {
    pub fn new(node: &Node, peer: Rank, Hello { step, host }: Hello) -> Self {
        Self { channel: Channel::accept(node, peer, step), host, started: Instant::now() }
    }

    /// Answers the fetcher until it reports. `tally` gives the reply to what it lacks.
    pub async fn run<F: Future<Output = usize>>(
        &mut self,
        offer: &Result<Arc<Offer>>,
        tally: impl Fn(Vec<Range<usize>>) -> F,
    ) -> Served {
        let fetchers = |added| offer.as_ref().map_or(1, |it| it.fetchers.fetch_add(added, Relaxed));
        fetchers(1);
        let outcome = self.answer(offer, tally).await;
        self.channel.is_over |=
            matches!(outcome, Ok(_) | Err(Error::PeerLost { .. } | Error::StepEnded { .. }));
        let outcome = match outcome {
            Ok(reported) => reported.map_err(|reason| self.channel.failed(&reason)),
            Err(error) => Err(self.channel.explain(error)),
        };
        let (rank, host, elapsed) = (self.channel.peer, self.host.clone(), self.started.elapsed());
        Served { rank, host, batch: fetchers(0), elapsed, outcome }
    }

    async fn answer<F: Future<Output = usize>>(
        &self,
        offer: &Result<Arc<Offer>>,
        tally: impl Fn(Vec<Range<usize>>) -> F,
    ) -> Result<Result<Totals, String>> {
        let refusal = |error| encode_reply(Err::<&(), _>(error));
        let mut reply = offer.as_ref().map_or_else(refusal, |offer| offer.listing.clone());
        loop {
            self.channel.reply(&reply).await?;
            reply = match (self.channel.next_request().await?, offer) {
                (Request::Outcome(outcome), _) => return Ok(outcome),
                (Request::Goodbye, _) => return Ok(Err("it has left without a report".into())),
                (_, Err(error)) => refusal(error),
                (Request::Lacks(ranges), Ok(_)) => encode_reply(Ok(&tally(ranges).await)),
                (Request::Digests(ranges), Ok(offer)) => {
                    let (_turn, source) = (offer.digesting.lock().await, offer.source.clone());
                    encode_reply(blocking::read(move |_| source.digests(&ranges)).await.as_ref())
                }
            };
        }
    }
}

pub(super) fn total_len(ranges: impl IntoIterator<Item = Range<usize>>) -> usize {
    ranges.into_iter().fold(0, |sum, range| sum.saturating_add(range.len()))
}
