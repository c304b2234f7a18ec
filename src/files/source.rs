//! The publisher's storage: the source's files, read when somebody asks.
//!
//! A block must keep the checksum of its first reading. The last of a file's blocks to be read is
//! withheld unless the file has stayed the same since the first. So no copy mixes two states of a file.

use std::{
    collections::{HashMap, hash_map},
    fs::File,
    io::Read,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::Mutex;

use super::{
    blocks::{self, Blocks, Digest, Run},
    duplicates::{self, Pin},
    failure,
    manifest::Manifest,
    stamp::{self, CHANGED, FileStatus, Stamp, Stamper},
};
use crate::{Error, tensor::shard::Storage};

pub struct Source {
    top: PathBuf,
    pub manifest: Manifest,
    pub blocks: Blocks,
    /// By content, its first entry.
    originals: Vec<usize>,
    pins: HashMap<usize, Pin>,
    state: Mutex<State>,
    /// By block, for the next fetcher that asks. Zeros stand for none.
    digests: Mutex<Vec<Digest>>,
}

/// All of it is by content.
#[derive(Default)]
struct State {
    stamper: Stamper,
    /// Those of which some blocks have yet to be read.
    unsettled: HashMap<usize, Reading>,
    is_settled: Vec<bool>,
    failures: HashMap<usize, String>,
}

struct Reading {
    file: Arc<File>,
    stamp: Stamp,
    unread_blocks: usize,
}

impl Source {
    /// Takes the manifest of a scan of `top`.
    pub fn new(top: PathBuf, mut manifest: Manifest) -> Result<Self> {
        let pins = duplicates::lay_out(&mut manifest, &top)?;
        let blocks = Blocks::new(&manifest).with_context(|| format!("cannot cast {top:?}"))?;
        let (mut originals, mut end) = (Vec::new(), 0);
        for (index, entry) in manifest.entries.iter().enumerate() {
            if entry.range().end > end {
                end = entry.range().end;
                originals.push(index);
            } else if entry.len() == 0 && !entry.is_dir() {
                let path = entry.under(&top);
                check_empty(&path).with_context(|| format!("cannot read {path:?}"))?;
            }
        }
        let state = State { is_settled: vec![false; blocks.contents()], ..State::default() }.into();
        let digests = vec![Digest::default(); blocks.count()].into();
        Ok(Self { top, manifest, blocks, originals, pins, state, digests })
    }

    /// Whether a file has changed or could not be read, so that the source must be listed anew.
    pub fn has_failed(&self) -> bool {
        !self.state.lock().failures.is_empty()
    }

    /// That of each block in the `ranges`.
    pub fn digests(&self, ranges: &[Range<usize>]) -> Result<Vec<Digest>> {
        let (mut known, mut digests, mut bytes) = (self.digests.lock(), Vec::new(), Vec::new());
        for range in ranges {
            for run in self.blocks.runs(range.clone())? {
                for block in run.blocks() {
                    if known[block.number] == Digest::default() {
                        bytes.resize(block.range.len(), 0);
                        self.read_run(&run.part(&block), &mut bytes)?;
                        known[block.number] = blocks::digest(&bytes);
                    }
                    digests.push(known[block.number]);
                }
            }
        }
        Ok(digests)
    }

    fn read_run(&self, run: &Run, out: &mut [u8]) -> Result<()> {
        let path = self.manifest.entries[self.originals[run.content]].under(&self.top);
        let read = self.open(run, &path).and_then(|file| run.read(&file, out));
        let checksums = read.map(|()| run.checksums(out));

        let mut state = self.state.lock();
        if !state.failures.contains_key(&run.content)
            && let Err(error) = checksums.and_then(|it| self.record(run, it, &mut state))
        {
            state.unsettled.remove(&run.content);
            state.failures.insert(run.content, format!("cannot read {path:?}: {error:#}"));
        }
        state.failures.get(&run.content).map_or(Ok(()), |why| Err(anyhow!(why.clone())))
    }

    fn open(&self, run: &Run, path: &Path) -> Result<Arc<File>> {
        let state = &mut *self.state.lock();
        if state.is_settled[run.content] || state.failures.contains_key(&run.content) {
            return Ok(stamp::open(path)?.into());
        }
        let reading = match state.unsettled.entry(run.content) {
            hash_map::Entry::Occupied(reading) => reading.into_mut(),
            hash_map::Entry::Vacant(place) => {
                let (file, stamp) = state.stamper.open(path)?;
                let whole = self.blocks.content_at(run.range.start);
                let is_it = self.pin(run).inode.is_none_or(|inode| inode == stamp.inode());
                ensure!(is_it && stamp.len() == whole.range.len(), CHANGED);
                place.insert(Reading {
                    file: file.into(),
                    stamp,
                    unread_blocks: whole.blocks().count(),
                })
            }
        };
        Ok(reading.file.clone())
    }

    fn record(&self, run: &Run, checksums: Vec<(usize, u64)>, state: &mut State) -> Result<()> {
        let mut new_blocks = 0;
        for (block, checksum) in checksums {
            new_blocks += usize::from(self.blocks.record(block, checksum)?);
        }
        if let Some(reading) = state.unsettled.get_mut(&run.content) {
            reading.unread_blocks -= new_blocks;
            if reading.unread_blocks == 0 {
                self.settle(run, reading)?;
                state.unsettled.remove(&run.content);
                state.is_settled[run.content] = true;
            }
        }
        Ok(())
    }

    /// If a second reading agrees with the first, both are what the file held in between.
    fn settle(&self, run: &Run, Reading { file, stamp, .. }: &Reading) -> Result<()> {
        let pinned = self.pin(run).hash;
        match stamp.check(file)? {
            FileStatus::Changed => bail!(CHANGED),
            FileStatus::Untouched if pinned.is_none() => return Ok(()),
            FileStatus::Untouched | FileStatus::InDoubt => {}
        }
        let mut hasher = blake3::Hasher::new();
        self.blocks.content_at(run.range.start).for_each(file, |block, bytes| {
            if pinned.is_some() {
                hasher.update(bytes);
            }
            self.blocks.verify(block, bytes)
        })?;
        ensure!(pinned.is_none_or(|hash| hash == hasher.finalize()), CHANGED);
        Ok(())
    }

    fn pin(&self, run: &Run) -> Pin {
        self.pins.get(&self.originals[run.content]).copied().unwrap_or_default()
    }
}

impl Storage for Source {
    fn read(&self, start: usize, out: &mut [u8]) -> crate::Result<()> {
        for run in self.blocks.runs(start..start + out.len()).map_err(failure)? {
            let out = &mut out[run.range.start - start..run.range.end - start];
            self.read_run(&run, out).map_err(failure)?;
        }
        Ok(())
    }

    fn write(&self, _start: usize, _bytes: &[u8]) -> crate::Result<()> {
        Err(Error::Invalid("a source is only read".into()))
    }
}

/// Files such as those of `/proc` have bytes, although their size is zero.
fn check_empty(path: &Path) -> Result<()> {
    ensure!(stamp::open(path)?.read(&mut [0])? == 0, CHANGED);
    Ok(())
}
