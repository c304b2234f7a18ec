//! A fetcher's side: it finds what it lacks, fetches that, and puts the copy in place.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::Context;
use rangemap::RangeSet;

use super::{
    Options, Totals, blocking,
    blocks::Blocks,
    channel::{Channel, Listing, Mode, Request},
    compare::compare,
    destination::Destination,
    existing::{self, Candidate, Kept},
    filter::Filter,
    manifest::Manifest,
    replica::Replica,
    session::total_len,
    strays,
};
use crate::{Error, Node, Rank, Result, Version, config::path, tensor::shard::Blob};

/// Readers that keep up with a relay end soon after it. This is how long it waits for them.
const LINGER: Duration = Duration::from_millis(250);
const LINGER_POLL: Duration = Duration::from_millis(5);

/// What a copy has come to.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// Where it is.
    pub dest: PathBuf,
    /// Its size.
    pub totals: Totals,
    /// What this host lacked.
    pub bytes_received: u64,
    /// In a dry run, the files that it lacks, as paths within `dest`.
    pub lacking: Vec<PathBuf>,
    /// Likewise, what was deleted, or in a dry run would be.
    pub deleted: Vec<PathBuf>,
}

/// A copy that is in place. This node relays it to other fetchers for as long as the value lives.
pub struct Fetched {
    /// What it has come to.
    pub summary: Summary,
    version: Option<Version>,
    /// To a server, which keeps the version until we say goodbye.
    channel: Option<Channel>,
}

/// Copies what the peer `server` [serves](super::serve) to `dest`. It waits until that serves.
///
/// `{rank}`, `~` and `$NAME` in `dest` are expanded, and a final `/` means inside that directory. The
/// copy is made out of sight, and renamed into place when it is whole. If the future is dropped or the
/// process killed, a repeat resumes from what had come.
pub async fn fetch(
    node: &Node,
    server: Rank,
    dest: impl AsRef<Path>,
    options: &Options,
) -> Result<Fetched> {
    run(node, server, Mode::Serve, dest.as_ref(), options).await
}

pub(super) async fn run(
    node: &Node,
    source: Rank,
    mode: Mode,
    dest: &Path,
    options: &Options,
) -> Result<Fetched> {
    let mut channel = Channel::open(node, source, mode).await?;
    let fetched = copy(&channel, dest, options).await.map_err(|error| channel.explain(error));
    let outcome = match &fetched {
        Ok(_) if mode == Mode::Serve && options.is_dry_run => Err("it was a dry run".into()),
        Ok(fetched) => Ok(fetched.summary.totals),
        Err(error) => Err(error.to_string()),
    };
    let owes_goodbye = mode == Mode::Serve && outcome.is_ok();
    let told = channel.tell(&Request::Outcome(outcome)).await;
    channel.is_over = true;
    let mut fetched = fetched?;
    if let Err(error) = told {
        tracing::warn!("the files are in place, but their source could not be told: {error}");
    }
    fetched.channel = owes_goodbye.then_some(channel);
    Ok(fetched)
}

async fn copy(channel: &Channel, dest: &Path, options: &Options) -> Result<Fetched> {
    let listing: Listing<Manifest> = channel.next_reply().await?;
    let (name, version) = (listing.name.clone(), listing.version);
    let (rank, transfer) = (channel.node.rank(), channel.step);
    let (dest, ours) = (dest.to_owned(), options.clone());
    let Survey { destination, blocks, filters, candidates } = blocking::read(move |_| {
        Survey::new(listing, &path::expand(&dest, Some(rank))?, &ours, transfer)
    })
    .await?;
    let mut summary = Summary::of(&destination);
    let Some(candidates) = candidates else {
        summary.count(channel, &RangeSet::new()).await?;
        return Ok(Fetched { summary, version: None, channel: None });
    };

    let matches = compare(channel, &blocks, candidates).await?;
    let kept = Kept::from_iter(matches.into_iter().filter_map(|it| Some((it.entry, it.whole?))));
    let replica = Arc::new(Replica::new(destination, blocks.clone(), kept));
    let ranges = |are_kept| replica.contents(are_kept).map(|(_, entry)| entry.range()).collect();
    let (mut held, mut needed): (RangeSet<usize>, RangeSet<usize>) = (ranges(true), ranges(false));
    let filters = options.deletes.then_some(filters);
    if options.is_dry_run {
        summary.count(channel, &needed).await?;
        summary.lacking = replica.new_files().map(|(_, entry)| entry.path().into()).collect();
        summary.deleted = blocking::read(move |_| find_strays(&replica, filters)).await?;
        return Ok(Fetched { summary, version: None, channel: None });
    }

    let staging = replica.clone();
    let (mut staged, leftovers) = blocking::write(|| staging.stage()).await?;
    for range in compare(channel, &blocks, leftovers).await?.into_iter().flat_map(|it| it.ranges) {
        needed.remove(range.clone());
        held.insert(range);
    }
    summary.count(channel, &needed).await?;
    if let Some(report) = options.progress.clone() {
        let (written, total) = (AtomicUsize::new(0), summary.bytes_received);
        let on_write = move |len| report((written.fetch_add(len, Relaxed) + len) as u64, total);
        replica.on_write.get_or_init(|| Box::new(on_write));
    }
    // The source's own copy would only share the source's link.
    let blob = Blob { storage: replica.clone(), held, needed, is_offered: channel.peer != rank };
    let version = channel.node.fetch_blob(&name, version, blob).await;
    // A copy that this host cannot write should not go on filling its disk.
    staged.is_resumable = !matches!(version, Ok(_) | Err(Error::Files(_)));
    let version = Some(version?);
    summary.deleted = blocking::write(move || {
        staged.replica.install()?;
        drop(staged);
        let strays = find_strays(&replica, filters)?;
        strays::remove(&replica.destination, &strays).map(|()| strays)
    })
    .await?;
    Ok(Fetched { summary, version, channel: None })
}

fn find_strays(replica: &Replica, filters: Option<[Filter; 2]>) -> anyhow::Result<Vec<PathBuf>> {
    filters.map_or(Ok(Vec::new()), |filters| strays::find(&replica.destination, &filters))
}

/// What a fetcher makes of a listing before it reads any file.
struct Survey {
    destination: Destination,
    blocks: Arc<Blocks>,
    /// The source's and ours.
    filters: [Filter; 2],
    /// None if the destination is the source itself, and so needs nothing.
    candidates: Option<Vec<Candidate>>,
}

impl Survey {
    fn new(
        listing: Listing<Manifest>,
        dest: &Path,
        options: &Options,
        transfer: u64,
    ) -> anyhow::Result<Self> {
        let Listing { globs, mut manifest, .. } = listing;
        manifest.validate().context("the source's list of files is invalid")?;
        let blocks = Arc::new(Blocks::new(&manifest)?);
        let filters = [Filter::new(&globs)?, Filter::new(&options.globs)?];
        filters[1].apply(&mut manifest)?;
        let destination = Destination::new(dest, manifest, options.syncs, transfer)?;
        let mut candidates = None;
        if !destination.is_source() {
            destination.check()?;
            if options.deletes {
                // What would stop the deletion should stop the copy, before anything moves.
                strays::find(&destination, &filters)?;
            }
            candidates =
                Some(existing::candidates(&destination.manifest, &blocks, &destination.path)?);
        }
        Ok(Self { destination, blocks, filters, candidates })
    }
}

impl Summary {
    fn of(Destination { path, manifest, .. }: &Destination) -> Self {
        let totals = Totals {
            files: manifest.file_count(),
            bytes: manifest.byte_len(),
            ..Totals::default()
        };
        Self { dest: path.clone(), totals, ..Self::default() }
    }

    /// Tells the source what is `needed`, and notes how much that sends in all.
    async fn count(&mut self, channel: &Channel, needed: &RangeSet<usize>) -> Result<()> {
        let sent: usize = channel.ask(&Request::Lacks(needed.iter().cloned().collect())).await?;
        self.bytes_received = total_len(needed.iter().cloned()) as u64;
        self.totals.bytes_sent = self.totals.bytes.min(sent as u64);
        self.totals.bytes_skipped = self.totals.bytes - self.totals.bytes_sent;
        Ok(())
    }
}

impl Fetched {
    /// Relays for that much `time`, and then for a moment more if a reader has yet to finish. Readers
    /// that are left go on from other hosts.
    pub async fn linger(self, time: Duration) -> Result<()> {
        blocking::sleep(time).await?;
        let end = Instant::now() + LINGER;
        while self.version.as_ref().is_some_and(Version::has_readers) && Instant::now() < end {
            blocking::sleep(LINGER_POLL).await?;
        }
        Ok(())
    }
}

impl Drop for Fetched {
    fn drop(&mut self) {
        if let Some(channel) = &self.channel {
            drop(channel.tell(&Request::Goodbye));
        }
    }
}

impl fmt::Debug for Fetched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fetched").field("summary", &self.summary).finish_non_exhaustive()
    }
}
