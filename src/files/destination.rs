//! Where a rank's copy goes, and how it gets there without harm to what is there already.

use std::{
    fs::{self, File, Metadata},
    io::{self, ErrorKind},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::{
    fs::{Access, Mode},
    io::Errno,
    process::geteuid,
};

use super::{
    blocks::Blocks,
    existing::{self, Kept},
    manifest::{Entry, Manifest},
    permissions::{modify, set_mode},
    staging::{Owner, Staging},
};
use crate::digest::digest;

pub struct Destination {
    /// Absolute. Symbolic links are followed on the way here, and never from here on.
    pub path: PathBuf,
    pub manifest: Manifest,
    /// Whether to flush the copy to disk.
    pub sync: bool,
    transfer: u64,
}

impl Destination {
    /// Interprets the user's DEST, which has been expanded. The ranks of a cast have one `transfer`.
    pub fn new(dest: &Path, manifest: Manifest, sync: bool, transfer: u64) -> Result<Self> {
        let is_inside = dest.as_os_str().as_bytes().ends_with(b"/");
        let cannot_use = || format!("cannot use {dest:?}");
        let mut path: PathBuf =
            path::absolute(dest).with_context(cannot_use)?.components().collect();
        // Past a directory that has yet to be made, `..` would hide where the copy goes.
        if let Some(way_back) = path.ancestors().find(|step| step.ends_with("..")) {
            fs::metadata(way_back).with_context(cannot_use)?;
        }
        if is_inside {
            path.push(manifest.name.as_ref().context("the source has no name to give its copy")?);
        } else if path.is_dir() {
            path = path.canonicalize().with_context(cannot_use)?;
        }
        Ok(Self { path, manifest, sync, transfer })
    }

    /// Whether this is the very file or directory that the root reads.
    pub fn is_source(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|found| self.is_origin(&found))
    }

    pub fn is_origin(&self, found: &Metadata) -> bool {
        self.manifest.origin.as_ref().is_some_and(|origin| origin.is(found))
    }

    fn owner(&self) -> Owner {
        Owner { destination: digest(self.path.as_os_str().as_bytes()), transfer: self.transfer }
    }

    /// Looks for anything that would stop an installation halfway.
    pub fn check(&self) -> Result<()> {
        self.manifest.walk(|_, entry| {
            let path = entry.under(&self.path);
            self.check_entry(entry, &path).with_context(|| format!("cannot write {path:?}"))
        })
    }

    /// Returns whether there is a directory to merge with.
    fn check_entry(&self, entry: &Entry, path: &Path) -> Result<bool> {
        let Some(found) = look(path)? else { return Ok(false) };
        ensure!(!self.is_origin(&found), "it is the source");
        if !entry.is_dir() {
            ensure!(!found.is_dir(), "it is a directory, but the source has a file there");
            ensure!(found.is_file() || found.is_symlink(), "it is a pipe, socket or device");
            ensure!(!is_mount_point(path), "it is a mount point, which a rename cannot replace");
            ensure!(!is_guarded(path, &found), "it is another user's, in a sticky directory");
            return Ok(false);
        }
        ensure!(!found.is_symlink(), "it is a symbolic link, but the source has a directory there");
        ensure!(found.is_dir(), "it is a file, but the source has a directory there");
        ensure!(is_same_mount(&self.path, path), "it is a mount point within the destination");
        match rustix::fs::access(path, Access::WRITE_OK | Access::EXEC_OK) {
            Err(Errno::ACCESS) if found.uid() == geteuid().as_raw() => Ok(true),
            Err(errno) => bail!(errno),
            Ok(()) => Ok(true),
        }
    }

    /// Makes a staging directory from which a rename reaches the destination: outside that if
    /// possible, so that nobody who looks there sees a partial file.
    pub fn stage(&self) -> Result<Staging> {
        let owner = self.owner();
        // Earlier casts staged higher up if fewer of these existed then.
        let mut abandoned = self.path.ancestors().find_map(|dir| owner.find_abandoned(dir));
        let mut create = |parent| Staging::create(parent, owner, &mut abandoned);
        let outside = self.path.ancestors().skip(1).find(|dir| dir.is_dir()).unwrap_or(&self.path);
        let staging = if !self.path.is_dir() || self.path.is_symlink() {
            create(outside)
        } else if is_same_mount(outside, &self.path)
            && !hands_down_its_group(&self.path)
            && let Ok(staging) = create(outside)
        {
            Ok(staging)
        } else {
            modify(&self.path, || create(&self.path))
        };
        staging.with_context(|| format!("cannot write {:?}", self.path))
    }

    /// Removes what killed transfers have left here. This comes last, since ranks that share a
    /// directory must first have taken over what is theirs.
    pub fn sweep(&self) {
        self.path.ancestors().for_each(|dir| self.owner().sweep(dir));
    }

    /// Moves the tree at `copy` into place, around the `existing` files that it lacks. A directory
    /// that is new here takes a single rename.
    pub fn install(&self, copy: &Path, existing: &Kept, blocks: &Blocks) -> Result<()> {
        // The transfer may have taken a long time.
        self.check()?;
        for (&index, stamp) in existing {
            self.keep(index, |path, entry| existing::confirm(path, entry, stamp, blocks))?;
        }
        let new_parents: Vec<_> =
            self.path.ancestors().skip(1).take_while(|dir| !dir.exists()).collect();
        let is_new = match self.merge(copy, existing) {
            Ok(is_new) => is_new,
            Err(error) => {
                for dir in &new_parents {
                    _ = fs::remove_dir(dir);
                }
                return Err(error);
            }
        };
        for &index in existing.keys() {
            self.keep(index, |path, entry| existing::finish(path, entry, self.sync))?;
        }
        for entry in self.manifest.entries.iter().rev().filter(|entry| entry.is_dir()) {
            let path = entry.under(&self.path);
            // The user's own directory, which may be /tmp, keeps its mode.
            let mode = (is_new || path != self.path).then(|| entry.permissions());
            self.finish(&path, mode).with_context(|| format!("cannot finish {path:?}"))?;
        }
        for dir in self.path.ancestors().skip(1).take(new_parents.len() + 1) {
            self.finish(dir, None).with_context(|| format!("cannot finish {dir:?}"))?;
        }
        Ok(())
    }

    /// Takes a `step` with an existing file, and names the file if that fails.
    fn keep(&self, index: usize, step: impl FnOnce(&Path, &Entry) -> Result<()>) -> Result<()> {
        let entry = &self.manifest.entries[index];
        let path = entry.under(&self.path);
        step(&path, entry).with_context(|| format!("cannot keep {path:?}"))
    }

    /// Returns whether the whole copy went in one rename.
    fn merge(&self, copy: &Path, existing: &Kept) -> Result<bool> {
        if let Some(parent) = self.path.parent() {
            fs::create_dir_all(parent).with_context(|| format!("cannot create {parent:?}"))?;
        }
        let mut is_whole = true;
        self.manifest.walk(|index, entry| {
            if existing.contains_key(&index) {
                return Ok(false);
            }
            let from = entry.under(copy);
            let to = entry.under(&self.path);
            let must_merge = || entry.is_dir() && to.symlink_metadata().is_ok_and(|to| to.is_dir());
            if !must_merge() {
                let rename = || fs::rename(&from, &to);
                let parent = to.parent().filter(|_| to != self.path);
                match parent.map_or_else(rename, |parent| modify(parent, rename)) {
                    // A rank that shares the destination has just put the directory there.
                    Err(_) if must_merge() => {}
                    renamed => {
                        return renamed
                            .map(|()| false)
                            .with_context(|| format!("cannot write {to:?}"));
                    }
                }
            }
            is_whole = false;
            Ok(true)
        })?;
        Ok(is_whole)
    }

    fn finish(&self, dir: &Path, mode: Option<u32>) -> io::Result<()> {
        if let Some(mode) = mode
            && fs::symlink_metadata(dir)?.mode() & 0o7777 != mode
            && let Err(error) = set_mode(dir, mode)
        {
            // It was there before, and is someone else's. The files in it are complete.
            tracing::warn!("cannot set the permissions of {dir:?}: {error}");
        }
        if self.sync { File::open(dir)?.sync_all() } else { Ok(()) }
    }
}

/// What is at `path`, without following a link.
fn look(path: &Path) -> io::Result<Option<Metadata>> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

/// Such as a file that has been bound into a container.
#[cfg(linux)]
fn is_mount_point(file: &Path) -> bool {
    use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};

    let found = statx(CWD, file, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty());
    found.is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

#[cfg(not(linux))]
fn is_mount_point(_file: &Path) -> bool {
    false
}

/// Whether a sticky directory keeps us from replacing the file.
fn is_guarded(file: &Path, found: &Metadata) -> bool {
    let me = geteuid().as_raw();
    let dir = file.parent().and_then(|dir| dir.metadata().ok());
    let is_sticky = |dir: &Metadata| mode(dir).contains(Mode::SVTX);
    dir.filter(is_sticky).is_some_and(|dir| ![0, found.uid(), dir.uid()].contains(&me))
}

/// Files get the group of such a directory only if they are created below it.
fn hands_down_its_group(dir: &Path) -> bool {
    dir.metadata().is_ok_and(|dir| mode(&dir).contains(Mode::SGID))
}

fn mode(metadata: &Metadata) -> Mode {
    // macOS has modes of 16 bits.
    Mode::from_raw_mode(metadata.mode() as _)
}

/// Whether a rename can lead from one directory to the other.
pub fn is_same_mount(a: &Path, b: &Path) -> bool {
    // A bind mount keeps its device number, but Linux refuses to cross into it even before it
    // looks for the file.
    const ABSENT: &str = ".railcast-no-such-file";
    let probe = fs::rename(a.join(ABSENT), b.join(ABSENT));
    let device = |dir: &Path| fs::metadata(dir).ok().map(|dir| dir.dev());
    device(a) == device(b) && !probe.is_err_and(|error| error.kind() == ErrorKind::CrossesDevices)
}
