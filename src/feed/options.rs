//! What a trainer asks for, and what of that cannot work.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::FeedError;
use crate::{Error, Result, limits};

/// Which workers a trainer reads from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Target {
    /// The nearest, where that loses no data: those on the trainer's CPU package, else on its
    /// host, else all. If they are lost, the next nearest.
    #[default]
    Auto,
    /// Only those that it reaches through shared memory, and its own process.
    Local,
    /// All.
    Any,
}

/// How a job's splits are divided among the workers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Sharding {
    /// Every worker yields every split.
    #[default]
    Off,
    /// Splits are handed out on demand, each once per epoch.
    Dynamic,
    /// Of N listed workers, the i-th has every N-th split from split i.
    Static,
}

/// How a trainer reads a feed. Trainers of one job must agree on all but their prefetch and index.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) job: Option<String>,
    pub(super) job_options: JobOptions,
    pub(super) consumer: u32,
    pub(super) prefetch: usize,
}

/// The options that belong to the job.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct JobOptions {
    pub target: Target,
    pub sharding: Sharding,
    pub epochs: u32,
    pub consumers: Option<u32>,
    pub cache: Option<usize>,
}

impl Default for Options {
    fn default() -> Self {
        let job_options = JobOptions {
            target: Target::default(),
            sharding: Sharding::default(),
            epochs: 1,
            consumers: None,
            cache: None,
        };
        Self { job: None, job_options, consumer: 0, prefetch: 4 }
    }
}

impl Options {
    /// One epoch of a job of the trainer's own, with no sharding, from the nearest workers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Which workers to read from.
    pub fn target(mut self, target: Target) -> Self {
        self.job_options.target = target;
        self
    }

    /// How to divide the splits among the workers.
    pub fn sharding(mut self, sharding: Sharding) -> Self {
        self.job_options.sharding = sharding;
        self
    }

    /// Shares one pass over the data with the other trainers that give this name. A job that has
    /// ended stays ended.
    pub fn job(self, name: impl Into<String>) -> Self {
        Self { job: Some(name.into()), ..self }
    }

    /// How many times the job goes through the splits of a finite feed.
    pub fn epochs(mut self, epochs: u32) -> Self {
        self.job_options.epochs = epochs;
        self
    }

    /// Reads in rounds, as consumer `index` of `consumers`. In each round they get consecutive
    /// batches of one worker, in the order of their indices.
    pub fn coordinated(mut self, index: u32, consumers: u32) -> Self {
        self.consumer = index;
        self.job_options.consumers = Some(consumers);
        self
    }

    /// Gives all the job's trainers the same batches, from a window of the latest `bytes` on each
    /// worker. One that falls out of the window [skips](super::Reader::skipped) ahead.
    pub fn cache(mut self, bytes: usize) -> Self {
        self.job_options.cache = Some(bytes);
        self
    }

    /// How many batches each worker may send before they are read: 4 by default, and at most 64.
    pub fn prefetch(self, batches: usize) -> Self {
        Self { prefetch: batches, ..self }
    }

    /// Refuses what no feed could do.
    pub(super) fn check(&self) -> Result<()> {
        let Self { job, job_options, consumer: index, prefetch } = self;
        let consumers = job_options.consumers.unwrap_or(1);
        if job_options.epochs == 0 || *prefetch == 0 {
            return Err(Error::Invalid("epochs and prefetch must each be at least 1".into()));
        }
        Error::check_limit(*prefetch, limits::PREFETCH, "batches of prefetch")?;
        Error::check_limit(consumers as usize, limits::RANKS, "consumers")?;
        Error::check_limit(job.as_ref().map_or(0, String::len), limits::TEXT, "bytes in a name")?;
        let is_cached = job_options.cache.is_some();
        let is_coordinated = job_options.consumers.is_some();
        let refusals = [
            (is_coordinated && job_options.target == Target::Local, FeedError::LocalCoordinated),
            (is_cached && is_coordinated, FeedError::CacheCoordinated),
            (is_cached && job_options.epochs > 1, FeedError::CacheWithEpochs),
            (is_cached && job.is_none(), FeedError::CacheWithoutJob),
            (*index >= consumers, FeedError::ConsumerOutOfRange { index: *index, consumers }),
            (is_coordinated && job.is_none(), FeedError::CoordinatedWithoutJob),
        ];
        for (applies, refusal) in refusals {
            if applies {
                return Err(refusal.into());
            }
        }
        Ok(())
    }

    /// Whether the job has batches for one trainer only, and may have other trainers.
    pub(super) fn is_shared(&self) -> bool {
        self.job.is_some() && self.job_options.cache.is_none()
    }

    /// Whether the job loses nothing if this trainer reads from only some workers.
    pub(super) fn any_worker_will_do(&self) -> bool {
        match self.job_options.sharding {
            _ if self.job_options.consumers.is_some() => false,
            Sharding::Off => true,
            // In a shared job other workers take splits too, and their trainers may leave.
            Sharding::Dynamic => self.job.is_none(),
            Sharding::Static => false,
        }
    }
}

impl JobOptions {
    /// Whether shares or rounds depend on the list of workers, so that no others can take part.
    pub fn needs_fixed_workers(&self) -> bool {
        self.sharding == Sharding::Static || self.consumers.is_some()
    }

    /// Whether each batch goes to whichever trainer asks first.
    pub fn takes_turns(&self) -> bool {
        self.consumers.is_none() && self.cache.is_none()
    }

    pub fn check_same(&self, job: &Self) -> Result<(), FeedError> {
        let mut pairs = self.describe().into_iter().zip(job.describe());
        let difference = pairs.find(|(ours, theirs)| ours != theirs);
        difference.map_or(Ok(()), |(ours, theirs)| Err(FeedError::OptionsDiffer { ours, theirs }))
    }

    fn describe(&self) -> [String; 5] {
        [
            format!("target `{}`", self.target),
            format!("sharding `{}`", self.sharding),
            format!("epochs {}", self.epochs),
            self.consumers.map_or("no coordinated reads".into(), |n| format!("{n} consumers")),
            self.cache.map_or("no cache".into(), |bytes| format!("a cache of {bytes} bytes")),
        ]
    }
}

/// Lets a setting be shown and parsed by its names, whatever their case and surrounding spaces.
macro_rules! named {
    ($type:ident $setting:literal: $($variant:ident $name:literal),*) => {
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $name,)* })
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                match &*text.trim().to_lowercase() {
                    $($name => Ok(Self::$variant),)*
                    _ => Err(Error::Invalid(format!(
                        "{} is one of {}, not {text:?}", $setting, [$($name),*].join(", ")
                    ))),
                }
            }
        }
    };
}

named!(Target "the target": Auto "auto", Local "local", Any "any");
named!(Sharding "sharding": Off "off", Dynamic "dynamic", Static "static");
