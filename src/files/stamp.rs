//! Tells whether a file has been written since it was opened, without reading it again.
//!
//! The modification time is not enough. A write through a mapping moves it only when a clean page
//! becomes dirty, and on tmpfs not even then. So a stamp also needs a [`WriteDetector`]. Where it
//! has none, or that has seen a writer, only a second reading can tell.

use std::{
    fs::{File, Metadata},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
    time::SystemTime,
};

use anyhow::{Result, ensure};

#[cfg(linux)]
use super::write_detector::{Watches, WriteDetector};

pub const CHANGED: &str = "it changed during the cast";

/// Opens files, and stamps them.
#[derive(Default)]
pub struct Stamper {
    #[cfg(linux)]
    watches: Watches,
}

pub struct Stamp {
    inode: u64,
    len: u64,
    modified: SystemTime,
    #[cfg(linux)]
    write_detector: Option<WriteDetector>,
}

#[derive(PartialEq, Eq)]
pub enum FileStatus {
    Untouched,
    /// Another process may have written it, or may only have had it open.
    InDoubt,
    Changed,
}

impl Stamper {
    pub fn open(&mut self, path: &Path) -> Result<(File, Stamp)> {
        let file = open(path)?;
        let metadata = current_metadata(&file)?;
        ensure!(metadata.is_file(), CHANGED);
        let modified = metadata.modified()?;
        let stamp = Stamp {
            inode: metadata.ino(),
            len: metadata.len(),
            modified,
            #[cfg(linux)]
            write_detector: WriteDetector::find(&file, modified, &mut self.watches),
        };
        Ok((file, stamp))
    }
}

impl Stamp {
    pub fn len(&self) -> usize {
        self.len as usize
    }

    pub fn inode(&self) -> u64 {
        self.inode
    }

    /// A stamp may answer only once, and be in doubt after that.
    pub fn check(&self, file: &File) -> Result<FileStatus> {
        #[cfg(linux)]
        let is_sure = self
            .write_detector
            .as_ref()
            .is_some_and(|write_detector| write_detector.saw_no_write(file));
        #[cfg(not(linux))]
        let is_sure = false;
        let now = current_metadata(file)?;
        if (now.ino(), now.len(), now.modified()?) != (self.inode, self.len, self.modified) {
            return Ok(FileStatus::Changed);
        }
        Ok(if is_sure { FileStatus::Untouched } else { FileStatus::InDoubt })
    }
}

/// A network file system would answer from a cache, and miss another host's writes for a minute.
fn current_metadata(file: &File) -> Result<Metadata> {
    #[cfg(linux)]
    {
        use rustix::fs::{AtFlags, StatxFlags, statx};

        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
        match statx(file, "", flags, StatxFlags::SIZE | StatxFlags::MTIME) {
            // Linux has the call from 4.11 on.
            Ok(_) | Err(rustix::io::Errno::NOSYS) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(file.metadata()?)
}

pub fn open(path: &Path) -> Result<File> {
    // Opening would otherwise wait for ever on a pipe that has taken the file's place.
    Ok(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?)
}
