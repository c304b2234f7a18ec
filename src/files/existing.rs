//! Files that a host has already, at the destination or from an interrupted transfer.

use std::{
    collections::BTreeMap,
    fs::{self, File, Metadata},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use rustix::process::geteuid;

use super::{
    blocking::IsWanted,
    blocks::{self, Blocks, Digest, Run},
    manifest::{Entry, Manifest},
    permissions::set_mode,
    stamp::{self, CHANGED, FileStatus, Stamp, Stamper},
};

/// The files at the destination that stay, by entry. Each stamp is from before the file was compared.
pub type Kept = BTreeMap<usize, Stamp>;

/// A file that may have some of an entry's bytes.
pub struct Candidate {
    pub entry: usize,
    pub path: PathBuf,
    /// The blocks that it has room for. An empty file has none.
    pub run: Option<Run>,
}

/// What a candidate was found to hold.
pub struct Reading {
    pub stamp: Stamp,
    /// Each block's digest and checksum.
    pub blocks: Vec<(Digest, u64)>,
}

/// The files at `top` that may match the source's, as far as can be seen without reading them.
pub fn candidates(manifest: &Manifest, blocks: &Blocks, top: &Path) -> Result<Vec<Candidate>> {
    let mut candidates = Vec::new();
    manifest.walk(|index, entry| {
        let path = entry.under(top);
        let Ok(found) = fs::symlink_metadata(&path) else { return Ok(false) };
        if can_stand_for(&found, entry) {
            let run = (entry.len() > 0).then(|| blocks.content_at(entry.range().start));
            candidates.push(Candidate { entry: index, path, run });
        }
        Ok(found.is_dir())
    })?;
    Ok(candidates)
}

/// Reads each candidate. One that cannot be read has no reading, and so is fetched.
pub fn read(candidates: &[Candidate], is_wanted: IsWanted<'_>) -> Vec<Option<Reading>> {
    let mut stamper = Stamper::default();
    let mut read = |Candidate { path, run, .. }: &Candidate| {
        let ((file, stamp), mut blocks) = (stamper.open(path)?, Vec::new());
        if let Some(run) = run {
            run.for_each(&file, |_, bytes| {
                blocks.push((blocks::digest(bytes), blocks::checksum(bytes)));
                is_wanted().then_some(()).context("nobody waits for it")
            })?;
        }
        anyhow::Ok(Reading { stamp, blocks })
    };
    candidates.iter().map(|candidate| read(candidate).ok()).collect()
}

fn can_stand_for(found: &Metadata, entry: &Entry) -> bool {
    // New permissions would also reach the file's other names, which are not ours to change.
    let may_set_mode = found.uid() == geteuid().as_raw() && found.nlink() == 1;
    let is_alike = found.is_file() && !entry.is_dir() && found.len() == entry.len() as u64;
    is_alike && (entry.has_permissions_of(found) || may_set_mode)
}

/// Fails unless a kept file can still stand for the source's. One that has changed may pass, since
/// another cast may have put its like there.
pub fn confirm(path: &Path, entry: &Entry, stamp: &Stamp, blocks: &Blocks) -> Result<()> {
    let found = fs::symlink_metadata(path).context(CHANGED)?;
    ensure!(can_stand_for(&found, entry), CHANGED);
    let file = stamp::open(path)?;
    if entry.len() == 0 || stamp.check(&file)? == FileStatus::Untouched {
        return Ok(());
    }
    blocks.content_at(entry.range().start).for_each(&file, |run, bytes| blocks.verify(run, bytes))
}

/// Leaves a file, whether kept or staged, with the source's permissions.
pub fn finish(path: &Path, entry: &Entry, sync: bool) -> Result<()> {
    let file = File::open(path)?;
    if !entry.has_permissions_of(&file.metadata()?) {
        set_mode(path, entry.permissions())?;
    }
    if sync {
        file.sync_all()?;
    }
    Ok(())
}
