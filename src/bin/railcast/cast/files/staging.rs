//! The hidden directory in which a rank builds its copy.
//!
//! Its owner holds a lock in it, so one whose lock is free was left by a killed process.

use std::{
    ffi::OsStr,
    fs::{self, DirBuilder, File},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use super::modify;

const PREFIX: &str = ".railcast-staging-";
const LOCK: &str = "lock";
const COPY: &str = "copy";

/// Dropping it removes the directory, with whatever has not been moved out.
pub struct Staging {
    dir: PathBuf,
    lock: Option<File>,
}

impl Staging {
    pub fn create(parent: &Path, cast: u64) -> io::Result<Self> {
        // Until it is locked, another cast's sweep can take a new directory for a stale one.
        loop {
            let dir = parent.join(format!("{}{:08x}", prefix(cast), getrandom::u32()?));
            DirBuilder::new().mode(0o700).create(&dir)?;
            let mut staging = Self { dir, lock: None };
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

    /// Where the copy of the source is to be made.
    pub fn copy(&self) -> PathBuf {
        self.dir.join(COPY)
    }

    /// The lock goes last, so that a sweep can finish what a killed removal began.
    fn remove(&mut self) -> io::Result<()> {
        if let Some(_lock) = self.lock.take() {
            match fs::symlink_metadata(self.copy()) {
                Ok(copy) if copy.is_dir() => fs::remove_dir_all(self.copy())?,
                Ok(_) => fs::remove_file(self.copy())?,
                Err(_) => {}
            }
            fs::remove_file(self.dir.join(LOCK))?;
        }
        modify(self.dir.parent().expect("it was joined to one"), || fs::remove_dir(&self.dir))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if let Err(error) = self.remove()
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!("cannot remove {:?}: {error}", self.dir);
        }
    }
}

pub fn is_staging(name: &OsStr) -> bool {
    name.as_bytes().starts_with(PREFIX.as_bytes())
}

/// Removes the staging directories that this user's killed casts left in `parent`.
pub fn sweep(parent: &Path, cast: u64) {
    let user = rustix::process::geteuid().as_raw();
    // Some network file systems lock within a host only, and would not protect our own ranks.
    let ours = prefix(cast);
    for found in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = found.file_name();
        let dir = found.path();
        let is_candidate = is_staging(&name)
            && !name.as_bytes().starts_with(ours.as_bytes())
            && found.metadata().is_ok_and(|found| found.is_dir() && found.uid() == user);
        if !is_candidate {
            continue;
        }
        match File::options().write(true).open(dir.join(LOCK)) {
            Ok(lock) if lock.try_lock().is_ok() => drop(Staging { dir, lock: Some(lock) }),
            Ok(_) => {}
            Err(_) => _ = fs::remove_dir(dir),
        }
    }
}

fn prefix(cast: u64) -> String {
    format!("{PREFIX}{cast:016x}-")
}
