//! Makes and compares trees of files.

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use walkdir::WalkDir;

/// Each path's type and permissions, and the checksum of its contents.
pub type Snapshot = BTreeMap<PathBuf, (String, Option<blake3::Hash>)>;

/// A temporary directory. Its methods take paths within it, and make their parents.
pub struct Tree(tempfile::TempDir);

impl Tree {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// One in each kind of file system that is at hand: the usual one, and one in memory.
    pub fn everywhere() -> impl Iterator<Item = Self> {
        [Self::new()].into_iter().chain(tempfile::tempdir_in("/dev/shm").map(Self))
    }

    /// Adds a file of `len` random bytes.
    pub fn file(&self, path: impl AsRef<Path>, len: usize) {
        let mut bytes = vec![0; len];
        fastrand::Rng::new().fill(&mut bytes);
        fs::write(self.prepare(path), bytes).unwrap();
    }

    /// Adds a file of zeros that takes no room.
    pub fn sparse(&self, path: &str, len: u64) {
        File::create(self.prepare(path)).unwrap().set_len(len).unwrap();
    }

    pub fn dir(&self, path: &str) {
        fs::create_dir_all(self.join(path)).unwrap();
    }

    pub fn link(&self, path: &str, target: &str) {
        std::os::unix::fs::symlink(target, self.prepare(path)).unwrap();
    }

    pub fn fifo(&self, path: &str) {
        rustix::fs::mkfifoat(rustix::fs::CWD, self.prepare(path), 0o644.into()).unwrap();
    }

    pub fn chmod(&self, path: &str, mode: u32) {
        fs::set_permissions(self.join(path), Permissions::from_mode(mode)).unwrap();
    }

    /// What is at `path`, with links as links.
    pub fn snapshot(&self, path: &str) -> Snapshot {
        self.walk(path, false)
    }

    /// What a copy of `path` should hold.
    pub fn resolved(&self, path: &str) -> Snapshot {
        self.walk(path, true)
    }

    /// The hidden directories of casts, anywhere in the tree.
    pub fn staging(&self) -> Vec<PathBuf> {
        let paths = WalkDir::new(&**self).into_iter().flatten().map(|found| found.into_path());
        paths
            .filter(|path| path.file_name().unwrap().to_string_lossy().starts_with(".railcast"))
            .collect()
    }

    fn walk(&self, path: &str, follow_links: bool) -> Snapshot {
        let top = self.join(path);
        let describe = |found: walkdir::Result<walkdir::DirEntry>| {
            let found = found.unwrap();
            let (path, metadata) = (found.path(), found.metadata().unwrap());
            let checksum = metadata.is_file().then(|| blake3::hash(&fs::read(path).unwrap()));
            (path.strip_prefix(&top).unwrap().into(), (format!("{:o}", metadata.mode()), checksum))
        };
        WalkDir::new(&top).follow_links(follow_links).into_iter().map(describe).collect()
    }

    fn prepare(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = self.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }
}

impl std::ops::Deref for Tree {
    type Target = Path;

    fn deref(&self) -> &Path {
        self.0.path()
    }
}

/// Opens up read-only directories, which could not be emptied.
impl Drop for Tree {
    fn drop(&mut self) {
        for found in WalkDir::new(&self.0).into_iter().flatten() {
            if found.file_type().is_dir() {
                _ = fs::set_permissions(found.path(), Permissions::from_mode(0o700));
            }
        }
    }
}
