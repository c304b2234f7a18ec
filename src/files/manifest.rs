//! The source's list of its files, and of where their bytes lie in its version.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, Metadata},
    ops::Range,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

/// Each host keeps 8 bytes for every 256 KiB of them, and the source up to 24.
pub const MAX_BYTES: usize = 16 << 40;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// The last component of the source's path. The root directory has none.
    pub name: Option<OsString>,
    pub origin: Option<FileId>,
    /// The device and inode of what its links lead to, and of the links on the way. In order.
    pub linked: Vec<(u64, u64)>,
    /// The source itself, under an empty path, then all that is in it, depth first and by name.
    pub entries: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub path: OsString,
    pub kind: Kind,
    pub mode: u32,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Directory,
    /// Files with the same contents have the same `start`.
    File {
        start: usize,
        len: usize,
    },
}

/// Tells a file from any other, on any host.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct FileId {
    boot: String,
    device: u64,
    inode: u64,
}

impl Manifest {
    pub fn name(&self) -> &Path {
        self.name.as_deref().map_or(Path::new("/"), Path::new)
    }

    pub fn byte_len(&self) -> u64 {
        self.entries.iter().fold(0, |sum, entry| sum.saturating_add(entry.len() as u64))
    }

    pub fn file_count(&self) -> usize {
        self.entries.iter().filter(|entry| !entry.is_dir()).count()
    }

    /// Refuses a manifest that is not a tree, or has a name that could lead out of one.
    pub fn validate(&self) -> Result<()> {
        if let Some(name) = &self.name {
            ensure!(is_plain_name(name.as_bytes()), "{name:?} is not a file name");
        }
        let top = self.entries.first().context("it is empty")?;
        ensure!(top.path.is_empty(), "it starts with {:?}", top.path);
        for (previous, entry) in self.entries.iter().zip(&self.entries[1..]) {
            let path = entry.path();
            let mut names = entry.path.as_bytes().split(|&byte| byte == b'/');
            ensure!(names.all(is_plain_name), "{path:?} is not a plain relative path");
            ensure!(previous.path() < path, "{path:?} is repeated or out of order");
            let parent = path.parent().expect("it ends in a name");
            let is_listed = previous.path().starts_with(parent)
                && (previous.is_dir() || previous.path() != parent);
            ensure!(is_listed, "{path:?} is in no directory");
        }
        self.boundaries().map(drop)
    }

    /// Where each distinct content starts, and where the last ends. An empty file has none.
    pub fn boundaries(&self) -> Result<Vec<usize>> {
        let mut boundaries = vec![0];
        for entry in self.entries.iter().filter(|entry| entry.len() > 0) {
            let Range { start, end } = entry.range();
            ensure!(end <= MAX_BYTES, "it has more than {} TiB", MAX_BYTES >> 40);
            let next = boundaries.binary_search(&start).ok().map(|at| boundaries.get(at + 1));
            match next {
                Some(None) => boundaries.push(end),
                Some(Some(&known)) if known == end => {}
                _ => bail!("{:?} overlaps another file, or leaves a gap", entry.path()),
            }
        }
        Ok(boundaries)
    }

    /// Whether the source needs that file or directory, although it may lie elsewhere.
    pub fn links_to(&self, file: &Metadata) -> bool {
        self.linked.binary_search(&(file.dev(), file.ino())).is_ok()
            && FileId::of(file)
                .zip(self.origin.as_ref())
                .is_some_and(|(it, origin)| it.boot == origin.boot)
    }

    pub fn has(&self, path: &Path) -> bool {
        self.entries.binary_search_by(|entry| entry.path().cmp(path)).is_ok()
    }

    /// Visits entries in order, passing over what is inside any for which `enter` returns false.
    pub fn walk(&self, mut enter: impl FnMut(usize, &Entry) -> Result<bool>) -> Result<()> {
        let mut passed = None;
        for (index, entry) in self.entries.iter().enumerate() {
            if !passed.is_some_and(|passed| entry.path().starts_with(passed))
                && !enter(index, entry)?
            {
                passed = Some(entry.path());
            }
        }
        Ok(())
    }
}

impl Entry {
    pub fn path(&self) -> &Path {
        Path::new(&self.path)
    }

    /// Where the entry lies when the source, or a copy of it, is at `top`.
    pub fn under(&self, top: &Path) -> PathBuf {
        // Joining an empty path would add a slash, which a file's path cannot have.
        if self.path.is_empty() { top.to_owned() } else { top.join(&self.path) }
    }

    pub fn is_dir(&self) -> bool {
        self.kind == Kind::Directory
    }

    /// Where its bytes lie in the version.
    pub fn range(&self) -> Range<usize> {
        match self.kind {
            Kind::Directory => 0..0,
            Kind::File { start, len } => start..start.saturating_add(len),
        }
    }

    pub fn len(&self) -> usize {
        self.range().len()
    }

    /// A copy has another owner, so it must not run with its owner's or group's rights.
    pub fn permissions(&self) -> u32 {
        self.mode & if self.is_dir() { 0o3777 } else { 0o777 }
    }

    pub fn has_permissions_of(&self, found: &Metadata) -> bool {
        found.mode() & 0o7777 == self.permissions()
    }
}

impl FileId {
    /// Nothing, on a system that does not identify its boots.
    pub fn of(file: &Metadata) -> Option<Self> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        Some(Self { boot, device: file.dev(), inode: file.ino() })
    }

    pub fn is(&self, file: &Metadata) -> bool {
        self.inode == file.ino() && Self::of(file).as_ref() == Some(self)
    }
}

fn is_plain_name(name: &[u8]) -> bool {
    !name.contains(&0)
        && Path::new(OsStr::from_bytes(name)).file_name().map(OsStr::as_bytes) == Some(name)
}
