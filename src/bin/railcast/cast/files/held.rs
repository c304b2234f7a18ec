//! Files that a destination holds already, and that need not be sent.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File, Metadata},
    os::unix::fs::MetadataExt,
    path::Path,
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use rustix::process::geteuid;

use super::{
    Manifest,
    manifest::Entry,
    read::{self, CHANGED},
    set_mode,
};

/// Indices into a manifest.
pub type FileSet = BTreeSet<usize>;
pub type Fingerprints = BTreeMap<usize, Fingerprint>;

/// A file's checksum, and enough to tell later that it still has it.
pub struct Fingerprint {
    pub checksum: blake3::Hash,
    stamp: (u64, SystemTime),
}

/// The files at `top` that may match the source's, as far as can be seen without reading them.
pub fn candidates(manifest: &Manifest, top: &Path) -> Result<FileSet> {
    let mut candidates = FileSet::new();
    manifest.walk(|index, entry| {
        let Ok(found) = fs::symlink_metadata(entry.under(top)) else { return Ok(false) };
        if can_stand_for(&found, entry) {
            candidates.insert(index);
        }
        Ok(found.is_dir())
    })?;
    Ok(candidates)
}

/// Reads those `files` at `top`. One that cannot be read is left out, and so is sent.
pub fn fingerprint(manifest: &Manifest, top: &Path, files: &FileSet) -> Fingerprints {
    let take = |&index: &usize| {
        let entry = manifest.entries.get(index)?;
        Some((index, Fingerprint::take(&entry.under(top), entry).ok()?))
    };
    files.iter().filter_map(take).collect()
}

fn can_stand_for(found: &Metadata, entry: &Entry) -> bool {
    // New permissions would also reach the file's other names, which are not ours to change.
    let may_set_mode = found.uid() == geteuid().as_raw() && found.nlink() == 1;
    let is_alike = found.is_file() && !entry.is_dir() && found.len() == entry.len();
    is_alike && (entry.has_permissions_of(found) || may_set_mode)
}

impl Fingerprint {
    fn take(path: &Path, entry: &Entry) -> Result<Self> {
        let (file, modified) = read::open(path)?;
        let checksum = blake3::Hasher::new().update_reader(&file)?.finalize();
        let after = file.metadata()?;
        ensure!(after.len() == entry.len() && after.modified()? == modified, CHANGED);
        Ok(Self { checksum, stamp: (after.ino(), modified) })
    }

    /// Fails unless the file is still what it was. Another cast may have put its like there.
    pub(super) fn confirm(&self, path: &Path, entry: &Entry) -> Result<()> {
        let found = fs::symlink_metadata(path).context(CHANGED)?;
        ensure!(can_stand_for(&found, entry), CHANGED);
        let is_untouched = (found.ino(), found.modified()?) == self.stamp;
        ensure!(is_untouched || Self::take(path, entry)?.checksum == self.checksum, CHANGED);
        Ok(())
    }
}

/// Leaves a file that was held as if it had been sent.
pub(super) fn adopt(path: &Path, entry: &Entry, sync: bool) -> Result<()> {
    let file = File::open(path)?;
    if !entry.has_permissions_of(&file.metadata()?) {
        set_mode(path, entry.permissions())?;
    }
    if sync {
        file.sync_all()?;
    }
    Ok(())
}
