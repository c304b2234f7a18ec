//! What a caller asks of a copy.

use std::{fmt, sync::Arc};

use super::filter::{Filter, Globs};
use crate::Result;

pub(super) type Progress = Arc<dyn Fn(u64, u64) + Send + Sync>;

/// How to copy. A [server](super::serve) heeds only the globs.
#[derive(Clone, Default)]
#[must_use]
pub struct Options {
    pub(super) globs: Globs,
    pub(super) deletes: bool,
    pub(super) is_dry_run: bool,
    pub(super) syncs: bool,
    pub(super) progress: Option<Progress>,
}

impl Options {
    /// Copies everything, and deletes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Copies only what matches this glob, or another that is included.
    ///
    /// A glob with no `/` matches a name at any depth, and any other a path from the top. One that
    /// matches a directory matches all that is in it.
    pub fn include(mut self, glob: impl Into<String>) -> Self {
        self.globs.included.push(glob.into());
        self
    }

    /// Leaves out what matches this glob, even if it is [included](Self::include).
    pub fn exclude(mut self, glob: impl Into<String>) -> Self {
        self.globs.excluded.push(glob.into());
        self
    }

    /// Removes what the source lacks, once all else is in place. What the globs leave out stays.
    pub fn delete(self, deletes: bool) -> Self {
        Self { deletes, ..self }
    }

    /// Only finds out what would be fetched and deleted.
    pub fn dry_run(self, is_dry_run: bool) -> Self {
        Self { is_dry_run, ..self }
    }

    /// Flushes the copy to disk before it counts as made.
    pub fn sync(self, syncs: bool) -> Self {
        Self { syncs, ..self }
    }

    /// Has `report` called, from any thread, with the bytes that have come and those that are needed.
    pub fn progress(self, report: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(report)), ..self }
    }

    /// Fails if a glob is malformed.
    pub fn check(&self) -> Result<()> {
        Filter::new(&self.globs).map(drop)
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options").field("globs", &self.globs).finish_non_exhaustive()
    }
}
