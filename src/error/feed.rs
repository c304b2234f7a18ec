//! Why a feed is refused, or cannot go on.

use serde::{Deserialize, Serialize};

use crate::{Rank, inert::inert, limits};

/// Why a feed was refused, or could not go on. It comes in an [`Error::Feed`](crate::Error::Feed).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum FeedError {
    /// The target is local workers, and there is none.
    #[error(
        "the target is `local`, but no worker shares memory with this rank: run one on this host, \
         with the provider `auto` or `shm`, or set the target to `any` or `auto`"
    )]
    NoLocalWorker,
    /// The target is local workers under static sharding, and no listed worker is local.
    #[error(
        "the target is `local`, but no listed worker shares memory with this rank: static sharding \
         from local workers needs a worker on each trainer's host, and a fixed list of workers \
         that has them all; list one that runs here, or set the target to `any`"
    )]
    NoLocalShard,
    /// The target is local workers, and reads are coordinated.
    #[error(
        "coordinated reads take each round from the same worker on every host, so the target \
         cannot be `local`: set it to `any` or `auto`"
    )]
    LocalCoordinated,
    /// A cache was asked for with no job name.
    #[error("trainers find their shared cache by its job's name: give the job one")]
    CacheWithoutJob,
    /// A cache was asked of a finite feed.
    #[error(
        "a cache needs an endless feed, or a slow trainer would miss data for good: serve the \
         feed as endless, or read it without the cache"
    )]
    CacheOfFiniteFeed,
    /// A cache was asked for with more than one epoch.
    #[error("a cached job is one endless pass, and cannot repeat: leave its epochs at 1")]
    CacheWithEpochs,
    /// A cache was asked for with coordinated reads.
    #[error(
        "a cache gives trainers the same batches, and coordinated reads give them different \
         ones: turn one of the two off"
    )]
    CacheCoordinated,
    /// Coordinated reads were asked for with no job name.
    #[error("coordinated consumers find each other by their job's name: give the job one")]
    CoordinatedWithoutJob,
    /// The consumer's index is not below the number of consumers.
    #[error(
        "there is no consumer {index} of {consumers}: give an index from 0, below their number"
    )]
    #[non_exhaustive]
    ConsumerOutOfRange {
        /// The index that was given.
        index: u32,
        /// The number of consumers.
        consumers: u32,
    },
    /// Another trainer of the job has or had the consumer's index.
    #[error(
        "the job has had a consumer {index} already: give each trainer an index of its own, or \
         start a job of another name"
    )]
    #[non_exhaustive]
    ConsumerTaken {
        /// The index that was given.
        index: u32,
    },
    /// The job was started with other options.
    #[error(
        "the job has {}, and this trainer {}: use the same, or another job name",
        inert(theirs),
        inert(ours)
    )]
    #[non_exhaustive]
    OptionsDiffer {
        /// The first option that differs, as this trainer has it.
        ours: String,
        /// That option, as the job has it.
        theirs: String,
    },
    /// Two ranks describe the feed differently.
    #[error(
        "ranks describe the feed differently, with {} and with {}: make them agree",
        inert(one),
        inert(other)
    )]
    #[non_exhaustive]
    FeedsDiffer {
        /// One description.
        one: String,
        /// The other.
        other: String,
    },
    /// A batch would not fit in the cache.
    #[error(
        "a batch of {batch} bytes does not fit in a cache of {cache}: enlarge the cache under a \
         new job name, or make smaller batches"
    )]
    #[non_exhaustive]
    BatchExceedsCache {
        /// The batch's size in bytes.
        batch: usize,
        /// The cache's.
        cache: usize,
    },
    /// The feed has as many jobs being read as it can.
    #[error("more than {} jobs of one feed are being read at once", limits::FEED_JOBS)]
    TooManyJobs,
    /// The workers no longer know how far the job had come.
    #[error(
        "the workers have no record of this job any more, as after a restart of all the first \
         four at once: start a job of another name"
    )]
    JobForgotten,
    /// Coordinated reads wait for a consumer whose process is lost.
    #[error(
        "consumer {index} has not come, and rank {rank} is lost: start a trainer with that index \
         and read on, or start a job with fewer consumers"
    )]
    #[non_exhaustive]
    ConsumerLost {
        /// The index that the job lacks.
        index: u32,
        /// The rank that was expected to have it.
        rank: Rank,
    },
    /// The function that makes batches failed.
    #[error("rank {worker} failed on split {split}: {}", indented(message))]
    #[non_exhaustive]
    SplitFailed {
        /// The worker that ran it.
        worker: Rank,
        /// The split's position in the feed's list.
        split: usize,
        /// The function's own message.
        message: String,
    },
    /// A worker that was needed has stopped, though its rank may still be in the job.
    #[error("rank {worker} has stopped serving the feed")]
    #[non_exhaustive]
    WorkerStopped {
        /// The worker.
        worker: Rank,
    },
    /// A worker could not get its next split, or start on it.
    #[error("the job cannot go on: {}", inert(reason))]
    #[non_exhaustive]
    Halted {
        /// The worker's own error message.
        reason: String,
    },
}

/// A peer's text as inert lines, so that a traceback stays readable, yet plainly part of the error.
fn indented(text: &str) -> String {
    Vec::from_iter(text.lines().map(inert)).join("\n  ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_message_is_inert_but_keeps_its_lines() {
        let error = FeedError::SplitFailed { worker: 1, split: 2, message: "a\x1b[2J\nb".into() };
        assert_eq!(error.to_string(), "rank 1 failed on split 2: a\\u{1b}[2J\n  b");
    }
}
