//! The bounds on everything that a node holds. `docs/guarantees.md` lists them for users.

use std::time::Duration;

/// Ranks in a job.
pub(crate) const RANKS: usize = 1 << 16;
/// Peers beyond its job that a node has at once.
pub(crate) const OUTSIDERS: usize = 1 << 16;
/// Arrivals, and likewise departures, that nobody has asked for.
pub(crate) const UNREAD_NEWS: usize = 1 << 16;
/// Bytes of the tensors that peers which have been forgotten have left unreceived.
pub(crate) const LEFTOVERS: usize = 64 << 20;
/// Rails of one rank. The largest hosts have 32 NICs.
pub(crate) const RAILS: usize = 64;
/// Operations that are unfinished or uncollected, on one node.
pub(crate) const OPERATIONS: usize = 1 << 20;
/// Bytes in a key, a tensor's name or a reason.
pub(crate) const TEXT: usize = 4096;
pub(crate) const DIMENSIONS: usize = 64;
/// Bytes of names and shapes in one broadcast or version.
pub(crate) const MANIFEST: usize = 64 << 20;
/// Bytes in one frame. The longest is a manifest with its plan.
pub(crate) const FRAME: usize = MANIFEST + (1 << 20);
/// Bytes of plans from one root, for broadcasts that we have yet to start.
pub(crate) const EARLY_PLANS: usize = 1 << 30;
/// Pages or blocks in one batch.
pub(crate) const PAGES: usize = 1 << 20;
/// Arrays in one region.
pub(crate) const REGION_ARRAYS: usize = 1 << 16;
/// Regions that one node exposes, and names and versions that it publishes.
pub(crate) const EXPOSURES: usize = 1 << 16;
/// Groups that one node broadcasts in.
pub(crate) const GROUPS: usize = 1 << 16;
/// Broadcasts by step that were given up, and can still be repeated after a new one has started.
pub(crate) const GIVEN_UP_STEPS: usize = 2;
/// Versions of one name that are kept although nobody holds them.
pub(crate) const DETACHED_VERSIONS: usize = 2;
/// Runs of consecutive steps that are remembered as ended, per rank, or as broadcast, per group.
pub(crate) const ENDED_STEPS: usize = 1 << 16;
/// Below this, heartbeats cannot be told from scheduling noise.
pub(crate) const MIN_TIMEOUT: Duration = Duration::from_millis(100);
/// Jobs of one feed: those that are being read, and all that have a name.
pub(crate) const FEED_JOBS: usize = 1 << 16;
/// Tensors in one batch of a feed.
pub(crate) const BATCH_TENSORS: usize = 4096;
/// Batches that a trainer asks of one worker in advance.
pub(crate) const PREFETCH: usize = 64;
/// Batches in one cache, however small they are.
pub(crate) const CACHED_BATCHES: usize = 1 << 20;

/// The largest tensor that travels inside frames. Above this, saving two copies is worth the
/// round trip of a read.
pub(crate) const SMALL_TENSOR: usize = 32 << 10;
/// Bytes that a sender may have a receiver hold for receives that have not started.
pub(crate) const CREDIT: usize = 4 << 20;
