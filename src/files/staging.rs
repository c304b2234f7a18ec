//! The hidden directory in which a rank builds its copy.
//!
//! Its owner holds a lock in it, so one whose lock is free has been abandoned. The next transfer to the
//! same destination takes that over. Any other removes it, unless it is worth resuming from.

use std::{
    ffi::OsStr,
    fs::{self, DirBuilder, File},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, MetadataExt},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use walkdir::WalkDir;

use super::permissions::modify;

const PREFIX: &str = ".railcast-staging-";
const LOCK: &str = "lock";
const COPY: &str = "copy";
/// The copy of the transfer that it was taken over from.
const PREVIOUS: &str = "previous";
/// Fewer bytes come again in about the time that it takes to start a command.
const WORTH_KEEPING: u64 = 64 << 20;
const KEPT_FOR: Duration = Duration::from_secs(24 * 3600);

/// Whose a staging directory is. Its name says both.
#[derive(Clone, Copy)]
pub struct Owner {
    /// A digest of the path.
    pub destination: u64,
    /// The ranks of one cast have the same.
    pub transfer: u64,
}

/// Dropping it removes the directory, with whatever has not been moved out.
pub struct Staging {
    dir: PathBuf,
    lock: Option<File>,
    is_kept: bool,
}

impl Owner {
    fn new_path(self, parent: &Path) -> io::Result<PathBuf> {
        let Self { destination, transfer } = self;
        Ok(parent
            .join(format!("{PREFIX}{destination:016x}-{transfer:016x}-{:08x}", getrandom::u32()?)))
    }

    /// This user's staging directories in `parent`, each with whether it is for our destination.
    ///
    /// Some network file systems lock within a host only, so those of our own cast are left out.
    fn others(self, parent: &Path) -> Vec<(PathBuf, bool)> {
        let user = rustix::process::geteuid().as_raw();
        let [destination, transfer] =
            [self.destination, self.transfer].map(|it| format!("-{it:016x}-"));
        let mut others = Vec::new();
        for found in fs::read_dir(parent).into_iter().flatten().flatten() {
            let name = found.file_name().to_string_lossy().into_owned();
            if name.starts_with(PREFIX)
                && !name.contains(&transfer)
                && found.metadata().is_ok_and(|found| found.is_dir() && found.uid() == user)
            {
                others.push((found.path(), name.contains(&destination)));
            }
        }
        others
    }

    /// An abandoned directory in `parent` that was for our destination.
    pub fn find_abandoned(self, parent: &Path) -> Option<Staging> {
        let ours = self.others(parent).into_iter().filter(|(_, is_ours)| *is_ours);
        ours.into_iter().find_map(|(dir, _)| Staging::take_over(dir))
    }

    /// Removes the abandoned directories in `parent` that no transfer will gain from.
    pub fn sweep(self, parent: &Path) {
        for (dir, is_ours) in self.others(parent) {
            if is_ours || !is_worth_keeping(&dir) {
                drop(Staging::take_over(dir));
            }
        }
    }
}

impl Staging {
    /// Makes one in `parent`. If the `abandoned` one can be moved there, it is that one.
    pub fn create(parent: &Path, owner: Owner, abandoned: &mut Option<Self>) -> io::Result<Self> {
        if let Some(staging) = abandoned.take_if(|it| it.move_to(parent, owner).is_ok()) {
            return Ok(staging);
        }
        // Until it is locked, another cast's sweep can take a new directory for a stale one.
        loop {
            let dir = owner.new_path(parent)?;
            DirBuilder::new().mode(0o700).create(&dir)?;
            let mut staging = Self { dir, lock: None, is_kept: false };
            let lock = match File::create_new(staging.dir.join(LOCK)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                created => staging.lock.insert(created?),
            };
            // Where the file system has no locks, no sweep can take this one either.
            _ = lock.lock();
            if lock.metadata()?.nlink() > 0 {
                return Ok(staging);
            }
        }
    }

    fn take_over(dir: PathBuf) -> Option<Self> {
        match File::options().write(true).open(dir.join(LOCK)) {
            Ok(lock) if lock.try_lock().is_ok() => {
                Some(Self { dir, lock: Some(lock), is_kept: false })
            }
            Ok(_) => None,
            Err(_) => fs::remove_dir(dir).ok().and(None),
        }
    }

    fn move_to(&mut self, parent: &Path, owner: Owner) -> io::Result<()> {
        let dir = owner.new_path(parent)?;
        fs::rename(&self.dir, &dir)?;
        self.dir = dir;
        // Both are there if the last transfer was killed while it moved files over.
        if self.previous().symlink_metadata().is_ok() {
            return remove_tree(&self.copy());
        }
        match fs::rename(self.copy(), self.previous()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            renamed => renamed,
        }
    }

    /// Where the copy of the source is to be made.
    pub fn copy(&self) -> PathBuf {
        self.dir.join(COPY)
    }

    /// Where an earlier transfer's files lie, if there was one.
    pub fn previous(&self) -> PathBuf {
        self.dir.join(PREVIOUS)
    }

    /// Leaves the directory for the next transfer, if that would gain from it.
    pub fn keep(&mut self) {
        self.is_kept = is_worth_keeping(&self.dir);
        if self.is_kept {
            tracing::warn!("{:?} is kept, so that a repeat can resume from it", self.dir);
        }
    }

    /// The lock goes last, so that a sweep can finish what a killed removal began.
    fn remove(&mut self) -> io::Result<()> {
        if let Some(_lock) = self.lock.take() {
            remove_tree(&self.copy())?;
            remove_tree(&self.previous())?;
            fs::remove_file(self.dir.join(LOCK))?;
        }
        modify(self.dir.parent().expect("it was joined to one"), || fs::remove_dir(&self.dir))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if !self.is_kept
            && let Err(error) = self.remove()
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!("cannot remove {:?}: {error}", self.dir);
        }
    }
}

pub fn is_staging(name: &OsStr) -> bool {
    name.as_bytes().starts_with(PREFIX.as_bytes())
}

/// Removes a file or a directory, if there is one.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

fn is_worth_keeping(dir: &Path) -> bool {
    let (mut bytes, mut is_recent) = (0, false);
    for found in WalkDir::new(dir).into_iter().flatten().flat_map(|found| found.metadata()) {
        bytes += if found.is_file() { found.len() } else { 0 };
        // A time in the future is recent.
        is_recent |=
            found.modified().is_ok_and(|time| time.elapsed().unwrap_or_default() < KEPT_FOR);
    }
    bytes >= WORTH_KEEPING && is_recent
}
