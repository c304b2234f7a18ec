//! Streams of batches, from workers that prepare them to trainers that consume them.
//!
//! ```no_run
//! use railcast::{Tensor, TensorSet, feed::{Options, Sharding}};
//!
//! # async fn example(node: railcast::Node) -> railcast::Result<()> {
//! let feed = node.feed("lines", [0, 1])?;
//! if node.rank() < 2 {
//!     let _worker = feed.serve(["a.txt", "b.txt", "c.txt"], |file| {
//!         let lines = std::io::BufRead::split(std::io::Cursor::new(std::fs::read(file)?), b'\n');
//!         Ok(lines.map(|line| Ok(TensorSet::from([("line", Tensor::from(line?))]))))
//!     })?;
//!     node.recv(2, "done").await?;
//! } else {
//!     let mut reader = feed.read(Options::new().sharding(Sharding::Dynamic)).await?;
//!     while let Some(batch) = reader.next().await? {
//!         println!("{:?} from split {}", batch.tensors["line"], batch.split);
//!     }
//!     for worker in [0, 1] {
//!         node.send(worker, "done", &Tensor::scalar(0u8)).await?;
//!     }
//! }
//! # Ok(()) }
//! ```

// A trainer's `reader` has a `source` for each `worker`, which a `stream` fills over a
// `connection`. Each of a worker's `jobs` has a `producer`, which fills its `queue` from the user's
// function. Which splits a job's workers have taken is in its `job_state` in the `ledger`. Each of
// the first few workers has a `replica` of that and a `ledger_server`, which a `ledger_client`
// calls.
mod background;
mod candidates;
mod connection;
mod error;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod job;
mod job_state;
mod jobs;
mod keys;
mod ledger;
mod ledger_client;
mod ledger_server;
mod listener;
mod liveness;
mod message;
mod offer;
mod options;
mod pass;
mod producer;
mod queue;
mod reader;
mod recorder;
mod replica;
mod source;
mod stream;
mod view;
mod worker;

use std::{collections::BTreeSet, sync::Arc};

pub use error::FeedError;
pub use offer::{Batch, Offer};
pub use options::{Options, Sharding, Target};
pub use reader::Reader;
pub use worker::Worker;

use crate::{Error, Node, Rank, Result, TensorSet, limits};

/// Any error of the function that makes batches. Its message goes to the trainers.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A feed, as its workers and its trainers both name it. [`Node::feed`] makes one.
#[derive(Clone, Debug)]
pub struct Feed {
    node: Node,
    name: Arc<str>,
    listed: Arc<[Rank]>,
}

impl Node {
    /// The feed called `name` that `workers` serve. Every rank that uses it must list the same
    /// workers in the same order, and making it takes no communication.
    ///
    /// Trainers wait for the listed workers, and the first of those hands out the splits. Ranks
    /// that are not listed may serve the feed too, and come and go.
    pub fn feed(&self, name: &str, workers: impl IntoIterator<Item = Rank>) -> Result<Feed> {
        Error::check_limit(name.len(), limits::TEXT, "bytes in a feed's name")?;
        let listed = Vec::from_iter(workers.into_iter().take(limits::RANKS + 1));
        let ranks = Vec::from_iter(self.processes()?.iter().map(|process| process.rank));
        let mut seen = BTreeSet::new();
        let invalid = |why: String| Err(Error::Invalid(format!("feed {name:?} lists {why}")));
        let has_joined = |&rank: &Rank| ranks.binary_search(&rank).is_ok() || self.came_after(rank);
        if listed.is_empty() {
            invalid("no worker".into())
        } else if let Some(rank) = listed.iter().find(|rank| !has_joined(rank)) {
            invalid(format!("rank {rank}, which has not joined the job"))
        } else if let Some(rank) = listed.iter().find(|&&rank| !seen.insert(rank)) {
            invalid(format!("rank {rank} twice"))
        } else {
            Ok(Feed { node: self.clone(), name: name.into(), listed: listed.into() })
        }
    }
}

impl Feed {
    /// Makes this rank a worker of a finite feed, for as long as the result lives. Every worker
    /// must have the same `splits`, and a node can serve a name only once.
    ///
    /// `batches` yields the batches of one split. It runs on a thread for each job, so it may
    /// block. Its errors and panics go to that job's trainers.
    pub fn serve<S, I>(
        &self,
        splits: impl IntoIterator<Item = S>,
        batches: impl Fn(S) -> Result<I, BoxError> + Send + Sync + 'static,
    ) -> Result<Worker>
    where
        S: Clone + Send + Sync + 'static,
        I: IntoIterator<Item = Result<TensorSet, BoxError>> + 'static,
    {
        Worker::start(self, producer::Dataset::new(splits, batches), false)
    }

    /// As [`serve`](Self::serve), for an endless feed: it starts over whenever its splits run out.
    pub fn serve_endless<S, I>(
        &self,
        splits: impl IntoIterator<Item = S>,
        batches: impl Fn(S) -> Result<I, BoxError> + Send + Sync + 'static,
    ) -> Result<Worker>
    where
        S: Clone + Send + Sync + 'static,
        I: IntoIterator<Item = Result<TensorSet, BoxError>> + 'static,
    {
        Worker::start(self, producer::Dataset::new(splits, batches), true)
    }

    /// Starts or joins a job as a trainer. Options that cannot work are refused with a
    /// [`FeedError`] before any batch is made. If this rank is also a worker, serve first.
    ///
    /// Like a receive, this waits for workers that are alive but have yet to serve the feed.
    /// Dropping the future loses no batch, and leaves a consumer's index free.
    pub async fn read(&self, options: Options) -> Result<Reader> {
        Reader::open(self, options).await
    }

    /// Where a trainer that joined late starts, among passes that are the jobs `NAME/0`, `NAME/1`
    /// and so on. `options` has the job `NAME`. The result is the latest pass that has begun, which
    /// may be over, or the next if this consumer of coordinated reads cannot join that.
    ///
    /// It is `None` if no pass has begun, or if this process is one of those that started the job.
    /// The trainer then starts at pass 0. Dropping the future does nothing.
    pub async fn pass_to_join(&self, options: &Options) -> Result<Option<u64>> {
        options.check()?;
        self.check_readable()?;
        let Some(name) = options.job.clone().filter(|_| !self.node.is_founder()) else {
            return Ok(None);
        };
        let call = message::Call::PassToJoin { name, index: options.consumer };
        ledger_client::LedgerClient::new(self).call(call).await
    }

    fn check_readable(&self) -> Result<()> {
        // Checked first, since a forked child must not look for listeners.
        self.node.check()?;
        let rank = self.node.rank();
        if self.listed.contains(&rank) && !self.is_served_here() {
            return Err(Error::Invalid(format!(
                "rank {rank} is listed as a worker of feed {:?}, so it must serve before it reads",
                self.name
            )));
        }
        Ok(())
    }
}

/// A number that no other process comes up with.
fn unique() -> u64 {
    use std::hash::BuildHasher;
    std::hash::RandomState::new().hash_one(std::process::id())
}
