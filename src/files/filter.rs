//! Which paths of a tree take part in a copy.

use std::path::Path;

use anyhow::ensure;
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use serde::{Deserialize, Serialize};

use super::manifest::Manifest;
use crate::{Error, Result};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Globs {
    pub included: Vec<String>,
    pub excluded: Vec<String>,
}

/// Paths count from the top of the tree. The top itself always takes part.
#[derive(Clone)]
pub struct Filter {
    pub globs: Globs,
    included: GlobSet,
    excluded: GlobSet,
}

impl Filter {
    pub fn new(globs: &Globs) -> Result<Self> {
        let (included, excluded) = (compile(&globs.included)?, compile(&globs.excluded)?);
        Ok(Self { globs: globs.clone(), included, excluded })
    }

    pub fn excludes(&self, path: &Path) -> bool {
        !path.as_os_str().is_empty() && self.excluded.is_match(path)
    }

    pub fn selects(&self, path: &Path) -> bool {
        let is_included = self.included.is_empty() || self.included.is_match(path);
        path.as_os_str().is_empty() || (is_included && !self.excludes(path))
    }

    /// Keeps the entries that it selects, and the directories that lead to them.
    pub fn apply(&self, manifest: &mut Manifest) -> anyhow::Result<()> {
        let (mut is_kept, mut next) = (Vec::new(), Path::new(""));
        for entry in manifest.entries.iter().rev() {
            let keeps = self.selects(entry.path()) || next.starts_with(entry.path());
            if keeps {
                next = entry.path();
            }
            is_kept.push(keeps);
        }
        manifest.entries.retain(|_| is_kept.pop() == Some(true));
        let included = &self.globs.included;
        ensure!(
            included.is_empty() || manifest.file_count() > 0,
            "no file of {:?} is included by {included:?}",
            manifest.name()
        );
        Ok(())
    }
}

fn compile(globs: &[String]) -> Result<GlobSet> {
    let mut set = GlobSetBuilder::new();
    for glob in globs {
        let invalid = |why: &dyn ToString| {
            Error::Invalid(format!("{glob:?} is no glob: {}", why.to_string()))
        };
        let path = glob.trim_end_matches('/');
        let depth = if path.contains('/') { "" } else { "**/" };
        let path = path.trim_start_matches("./").trim_start_matches('/');
        if path.is_empty() {
            return Err(invalid(&"it has no name"));
        }
        for pattern in [format!("{depth}{path}"), format!("{depth}{path}/**")] {
            let built = GlobBuilder::new(&pattern).literal_separator(true).build();
            set.add(built.map_err(|error| invalid(error.kind()))?);
        }
    }
    set.build().map_err(|error| Error::Invalid(error.to_string()))
}
