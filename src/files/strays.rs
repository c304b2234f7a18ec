//! What a destination has and the source lacks.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use super::{
    destination::{Destination, is_same_mount},
    filter::Filter,
    permissions::modify,
    staging,
};

/// Paths within the destination. What a directory holds comes before it.
///
/// It follows no link, and spares mount points, what the source links to, and whatever one of the
/// `filters` does not select.
pub fn find(destination: &Destination, filters: &[Filter]) -> Result<Vec<PathBuf>> {
    let is_in_source =
        |found| destination.is_origin(&found) || destination.manifest.links_to(&found);
    let is_source = |dir: &Path| dir.metadata().is_ok_and(is_in_source);
    let top = &destination.path;
    ensure!(!top.ancestors().any(is_source), "cannot delete in {top:?}: it lies within the source");
    let mut search = Search { destination, filters, strays: Vec::new() };
    if top.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        search.enter(Path::new(""))?;
    }
    Ok(search.strays)
}

pub fn remove(destination: &Destination, strays: &[PathBuf]) -> Result<()> {
    for stray in strays {
        let path = destination.path.join(stray);
        let is_dir = path.symlink_metadata().is_ok_and(|found| found.is_dir());
        let remove = || if is_dir { fs::remove_dir(&path) } else { fs::remove_file(&path) };
        match modify(path.parent().expect("it was joined to one"), remove) {
            // A rank that shares the destination has been quicker.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            removed => removed.with_context(|| format!("cannot delete {path:?}"))?,
        }
    }
    Ok(())
}

struct Search<'a> {
    destination: &'a Destination,
    filters: &'a [Filter],
    strays: Vec<PathBuf>,
}

impl Search<'_> {
    /// Says whether all in the directory are strays.
    fn enter(&mut self, dir: &Path) -> Result<bool> {
        let path = self.destination.path.join(dir);
        let names = fs::read_dir(&path).and_then(|all| all.map(|it| Ok(it?.file_name())).collect());
        let mut names: Vec<_> = match names {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            names => names.with_context(|| format!("cannot read {path:?}"))?,
        };
        names.sort();
        let mut are_all_strays = true;
        for name in names {
            are_all_strays &= !staging::is_staging(&name) && self.visit(dir.join(name))?;
        }
        Ok(are_all_strays)
    }

    /// Says whether it is a stray.
    fn visit(&mut self, relative: PathBuf) -> Result<bool> {
        let Destination { path: top, manifest, .. } = self.destination;
        let path = top.join(&relative);
        let Ok(found) = path.symlink_metadata() else { return Ok(true) };
        if self.filters.iter().any(|filter| filter.excludes(&relative)) {
            return Ok(false);
        }
        ensure!(
            !self.destination.is_origin(&found),
            "cannot delete in {top:?}: {path:?} is the source"
        );
        if manifest.links_to(&found) {
            return Ok(false);
        }
        let is_emptied = !found.is_dir() || (is_same_mount(top, &path) && self.enter(&relative)?);
        let is_stray = is_emptied
            && !manifest.has(&relative)
            && self.filters.iter().all(|filter| filter.selects(&relative));
        self.strays.extend(is_stray.then_some(relative));
        Ok(is_stray)
    }
}
