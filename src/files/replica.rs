//! A fetcher's storage: the files that it keeps, and those that it stages out of sight.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::{
        fd::IntoRawFd,
        unix::fs::{DirBuilderExt, FileExt},
    },
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use anyhow::{Context, Result, bail};
use parking_lot::RwLock;

use super::{
    blocks::{Blocks, Run},
    destination::Destination,
    existing::{self, Candidate, Kept},
    failure,
    manifest::Entry,
    permissions::set_mode,
    staging::{self, Staging},
    stamp,
};
use crate::tensor::shard::Storage;

pub struct Replica {
    pub destination: Destination,
    pub blocks: Arc<Blocks>,
    kept: Kept,
    /// By content, the entry whose file has it or is to get it. A filter may leave it with none.
    homes: Vec<Option<usize>>,
    /// Held for each read and write, so that nothing moves meanwhile.
    phase: RwLock<Phase>,
    /// Told of the bytes of each write.
    pub on_write: OnceLock<Box<dyn Fn(usize) + Send + Sync>>,
}

enum Phase {
    Unstaged,
    Staged(Staging),
    Installed,
}

/// Dropping it leaves the destination as it was, unless the replica has been installed.
pub struct Staged {
    pub replica: Arc<Replica>,
    /// Whether a repeat could get further than this transfer has.
    pub is_resumable: bool,
}

impl Replica {
    pub fn new(destination: Destination, blocks: Arc<Blocks>, kept: Kept) -> Self {
        let (entries, mut homes) = (&destination.manifest.entries, vec![None; blocks.contents()]);
        for index in kept.keys().copied().chain(0..entries.len()) {
            if entries[index].len() > 0 {
                homes[blocks.content_at(entries[index].range().start).content].get_or_insert(index);
            }
        }
        let (phase, on_write) = (Phase::Unstaged.into(), OnceLock::new());
        Self { destination, blocks, kept, homes, phase, on_write }
    }

    /// One entry for each content that a kept file has, or else for each that none has.
    pub fn contents(&self, are_kept: bool) -> impl Iterator<Item = (usize, &Entry)> {
        let homes =
            self.homes.iter().flatten().filter(move |it| self.kept.contains_key(it) == are_kept);
        homes.map(|&index| (index, &self.destination.manifest.entries[index]))
    }

    /// The files that the destination lacks.
    pub fn new_files(&self) -> impl Iterator<Item = (usize, &Entry)> {
        let entries = self.destination.manifest.entries.iter().enumerate();
        entries.filter(|(index, entry)| !entry.is_dir() && !self.kept.contains_key(index))
    }

    /// Makes the staging directory. Returns the files that an earlier transfer has left there.
    pub fn stage(self: Arc<Self>) -> Result<(Staged, Vec<Candidate>)> {
        let staging = self.destination.stage()?;
        let (copy, previous) = (staging.copy(), staging.previous());
        *self.phase.write() = Phase::Staged(staging);
        let staged = Staged { replica: self.clone(), is_resumable: true };
        for entry in self.destination.manifest.entries.iter().filter(|entry| entry.is_dir()) {
            // Ours to fill, move and remove, until it is in place and gets its own mode.
            let created =
                DirBuilder::new().mode(entry.permissions() | 0o700).create(entry.under(&copy));
            created.with_context(|| self.cannot_write(entry))?;
        }
        let mut candidates = Vec::new();
        for (index, entry) in self.contents(false).filter(|_| previous.exists()) {
            let path = entry.under(&copy);
            let len = take_over(&entry.under(&previous), &path, entry.len());
            if let Some(len) = len.with_context(|| self.cannot_write(entry))? {
                let run = Some(self.blocks.content_at(entry.range().start).within(len));
                candidates.push(Candidate { entry: index, path, run });
            }
        }
        staging::remove_tree(&previous).with_context(|| format!("cannot remove {previous:?}"))?;
        Ok((staged, candidates))
    }

    /// Completes a copy that has all its contents, and moves it into place.
    pub fn install(&self) -> Result<()> {
        let copy = match &*self.phase.read() {
            Phase::Staged(staging) => staging.copy(),
            Phase::Unstaged | Phase::Installed => bail!("the copy has been given up"),
        };
        for (index, entry) in self.new_files() {
            self.duplicate(index, &entry.under(&copy)).with_context(|| self.cannot_write(entry))?;
        }
        let mut phase = self.phase.write();
        for (_, entry) in self.new_files() {
            existing::finish(&entry.under(&copy), entry, self.destination.sync)
                .with_context(|| self.cannot_write(entry))?;
        }
        self.destination.install(&copy, &self.kept, &self.blocks)?;
        *phase = Phase::Installed;
        Ok(())
    }

    /// Makes a file at `path`, unless it is the one that its contents have been fetched into.
    fn duplicate(&self, index: usize, path: &Path) -> Result<()> {
        let range = self.destination.manifest.entries[index].range();
        let run = (!range.is_empty()).then(|| self.blocks.content_at(range.start));
        if run.as_ref().is_some_and(|run| self.homes[run.content] == Some(index)) {
            return Ok(());
        }
        let mut file = File::create_new(path)?;
        if let Some(run) = run {
            let from = self.path(&run, &self.phase.read())?;
            run.for_each(&stamp::open(&from)?, |block, bytes| {
                self.blocks
                    .verify(block, bytes)
                    .with_context(|| format!("cannot read {from:?}"))?;
                Ok(file.write_all(bytes)?)
            })?;
        }
        Ok(close(file)?)
    }

    fn home(&self, run: &Run) -> Result<(usize, &Entry)> {
        let index = self.homes[run.content].context("this rank has left that file out")?;
        Ok((index, &self.destination.manifest.entries[index]))
    }

    fn path(&self, run: &Run, phase: &Phase) -> Result<PathBuf> {
        let (index, entry) = self.home(run)?;
        match phase {
            Phase::Staged(staging) if !self.kept.contains_key(&index) => {
                Ok(entry.under(&staging.copy()))
            }
            Phase::Staged(_) | Phase::Installed => Ok(entry.under(&self.destination.path)),
            Phase::Unstaged => bail!("the copy has been given up"),
        }
    }

    fn read_run(&self, run: &Run, out: &mut [u8]) -> Result<()> {
        let phase = self.phase.read();
        let path = self.path(run, &phase)?;
        let read = stamp::open(&path).and_then(|file| run.read(&file, out));
        read.and_then(|()| self.blocks.verify(run, out))
            .with_context(|| format!("cannot read {path:?}"))
    }

    fn write_run(&self, run: &Run, bytes: &[u8]) -> Result<()> {
        let Phase::Staged(staging) = &*self.phase.read() else {
            bail!("the copy has been given up")
        };
        let (_, entry) = self.home(run)?;
        let write = || {
            let path = entry.under(&staging.copy());
            let file = File::options().write(true).create(true).truncate(false).open(path)?;
            file.write_all_at(bytes, run.offset as u64)?;
            close(file)
        };
        write().with_context(|| self.cannot_write(entry))?;
        for (block, checksum) in run.checksums(bytes) {
            self.blocks.record(block, checksum)?;
        }
        Ok(())
    }

    fn cannot_write(&self, entry: &Entry) -> String {
        format!("cannot write {:?}", entry.under(&self.destination.path))
    }
}

impl Storage for Replica {
    fn read(&self, start: usize, out: &mut [u8]) -> crate::Result<()> {
        for run in self.blocks.runs(start..start + out.len()).map_err(failure)? {
            let out = &mut out[run.range.start - start..run.range.end - start];
            self.read_run(&run, out).map_err(failure)?;
        }
        Ok(())
    }

    fn write(&self, start: usize, bytes: &[u8]) -> crate::Result<()> {
        for run in self.blocks.runs(start..start + bytes.len()).map_err(failure)? {
            let bytes = &bytes[run.range.start - start..run.range.end - start];
            self.write_run(&run, bytes).map_err(failure)?;
        }
        if let Some(report) = self.on_write.get() {
            report(bytes.len());
        }
        Ok(())
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let mut phase = self.replica.phase.write();
        if let Phase::Staged(staging) = &mut *phase {
            if self.is_resumable {
                staging.keep();
            }
            *phase = Phase::Unstaged;
        }
        drop(phase);
        self.replica.destination.sweep();
    }
}

/// Moves an earlier transfer's file, if there is one, and cuts it to `most` bytes. Returns its length.
fn take_over(from: &Path, to: &Path, most: usize) -> io::Result<Option<usize>> {
    let Some(found) = from.symlink_metadata().ok().filter(fs::Metadata::is_file) else {
        return Ok(None);
    };
    let len = most.min(found.len() as usize);
    fs::rename(from, to)?;
    set_mode(to, 0o600)?;
    File::options().write(true).open(to)?.set_len(len as u64)?;
    Ok(Some(len))
}

/// A network file system may report a full disk only now, which dropping the file would ignore.
fn close(file: File) -> io::Result<()> {
    // SAFETY: the descriptor is open, and `into_raw_fd` leaves it with no other owner.
    if unsafe { libc::close(file.into_raw_fd()) } == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}
