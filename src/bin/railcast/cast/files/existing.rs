//! Files that a destination holds already, and that need not be sent.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File, Metadata},
    os::unix::fs::MetadataExt,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use rustix::process::geteuid;

use super::{
    Manifest,
    manifest::Entry,
    set_mode,
    stamp::{self, CHANGED, FileStatus, Stamp, Stamper},
};

/// Indices into a manifest.
pub type FileSet = BTreeSet<usize>;
pub type Fingerprints = BTreeMap<usize, Fingerprint>;

/// A file's checksum, and enough to tell later that it still has it.
pub struct Fingerprint {
    pub checksum: blake3::Hash,
    stamp: Stamp,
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
    let mut stamper = Stamper::default();
    let take = |&index: &usize| {
        let entry = manifest.entries.get(index)?;
        Some((index, Fingerprint::take(&entry.under(top), entry, &mut stamper).ok()?))
    };
    files.iter().filter_map(take).collect()
}

/// Reads those `files` of the source. One that cannot be read, or changes meanwhile, is left out.
pub fn source_checksums(
    manifest: &Manifest,
    source: &Path,
    files: &FileSet,
) -> BTreeMap<usize, blake3::Hash> {
    let mut stamper = Stamper::default();
    let take = |&index: &usize| {
        let entry = manifest.entries.get(index)?;
        let path = entry.under(source);
        let fingerprint = Fingerprint::take(&path, entry, &mut stamper).ok()?;
        fingerprint.confirm_contents(&path).ok()?;
        Some((index, fingerprint.checksum))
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
    /// The checksum counts only once it has been confirmed.
    fn take(path: &Path, entry: &Entry, stamper: &mut Stamper) -> Result<Self> {
        let (file, stamp) = stamper.open(path)?;
        ensure!(stamp.len() == entry.len(), CHANGED);
        Ok(Self { checksum: stamp::hash(&file, entry.len())?, stamp })
    }

    /// Fails unless the file can still stand for the source's.
    pub(super) fn confirm(&self, path: &Path, entry: &Entry) -> Result<()> {
        let found = fs::symlink_metadata(path).context(CHANGED)?;
        ensure!(can_stand_for(&found, entry), CHANGED);
        self.confirm_contents(path)
    }

    /// A file that has changed may pass, since another cast may have put its like there.
    fn confirm_contents(&self, path: &Path) -> Result<()> {
        if self.stamp.check(&stamp::open(path)?)? == FileStatus::Untouched {
            return Ok(());
        }
        stamp::reread(path, self.stamp.len(), &self.checksum)
    }
}

/// Leaves a file that existed already as if it had been sent.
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
