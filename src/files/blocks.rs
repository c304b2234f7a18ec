//! The units in which files are compared and verified.
//!
//! A **content** is the bytes of one or more files. A **block** is the part of a content in one of the
//! version's cells. So every piece that a reader asks for is made of whole blocks.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt};

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;

use super::{manifest::Manifest, stamp::CHANGED};
use crate::tensor::shard::{self, CELL};

/// The first half of a block's BLAKE3 hash, by which two hosts find that they have the same bytes.
pub type Digest = [u8; 16];

/// Of one version.
pub struct Blocks {
    boundaries: Vec<usize>,
    /// By block, from when this host first had it in hand. Zero stands for none.
    checksums: Mutex<Vec<u64>>,
}

/// Whole blocks of one content.
#[derive(Clone)]
pub struct Run {
    pub content: usize,
    /// Where it starts in the content's files.
    pub offset: usize,
    pub range: Range<usize>,
}

pub struct Block {
    pub number: usize,
    pub range: Range<usize>,
}

pub fn digest(bytes: &[u8]) -> Digest {
    *blake3::hash(bytes).as_bytes().first_chunk().expect("a hash is longer")
}

pub fn checksum(bytes: &[u8]) -> u64 {
    shard::checksum(bytes).max(1)
}

impl Blocks {
    /// `manifest` must have all of the version's files.
    pub fn new(manifest: &Manifest) -> Result<Self> {
        let mut this = Self { boundaries: manifest.boundaries()?, checksums: Mutex::default() };
        this.checksums = vec![0; this.count()].into();
        Ok(this)
    }

    pub fn byte_len(&self) -> usize {
        self.boundaries[self.contents()]
    }

    pub fn contents(&self) -> usize {
        self.boundaries.len() - 1
    }

    /// Every block's number is below this.
    pub fn count(&self) -> usize {
        self.contents() + self.byte_len() / CELL
    }

    /// All of the content that has that byte.
    pub fn content_at(&self, byte: usize) -> Run {
        let content = self.boundaries.partition_point(|&start| start <= byte) - 1;
        Run { content, offset: 0, range: self.boundaries[content]..self.boundaries[content + 1] }
    }

    /// Cuts a range where contents end. It fails unless that is made of whole blocks.
    pub fn runs(&self, mut range: Range<usize>) -> Result<Vec<Run>> {
        let is_edge =
            |at: usize| at.is_multiple_of(CELL) || self.boundaries.binary_search(&at).is_ok();
        ensure!(
            is_edge(range.start) && is_edge(range.end) && range.end <= self.byte_len(),
            "a peer has asked for bytes that are not whole blocks"
        );
        let mut runs = Vec::new();
        while !range.is_empty() {
            let Run { content, range: whole, .. } = self.content_at(range.start);
            let (offset, end) = (range.start - whole.start, range.end.min(whole.end));
            runs.push(Run { content, offset, range: range.start..end });
            range.start = end;
        }
        Ok(runs)
    }

    /// Notes a block's checksum, and says whether it is the first. Fails if it has had another.
    pub fn record(&self, block: usize, checksum: u64) -> Result<bool> {
        let known = &mut self.checksums.lock()[block];
        ensure!(*known == 0 || *known == checksum, CHANGED);
        Ok(std::mem::replace(known, checksum) == 0)
    }

    /// Fails unless the bytes of `run` are those that have been recorded.
    pub fn verify(&self, run: &Run, bytes: &[u8]) -> Result<()> {
        for (number, checksum) in run.checksums(bytes) {
            ensure!(self.checksums.lock()[number] == checksum, CHANGED);
        }
        Ok(())
    }
}

impl Run {
    pub fn blocks(&self) -> impl Iterator<Item = Block> + use<> {
        let Self { content, range: Range { start, end }, .. } = *self;
        let cells = if start < end { start / CELL..end.div_ceil(CELL) } else { 0..0 };
        // From one block to the next, the content goes up, or the cell, or both.
        cells.map(move |cell| Block {
            number: content + cell,
            range: start.max(cell * CELL)..end.min((cell + 1) * CELL),
        })
    }

    /// Its whole blocks among the first `len` bytes of a file.
    pub fn within(&self, len: usize) -> Self {
        let Range { start, end } = self.range;
        let end = if len >= end - start { end } else { start.max((start + len) / CELL * CELL) };
        Self { range: start..end, ..*self }
    }

    /// Each block's number and checksum.
    pub fn checksums(&self, bytes: &[u8]) -> Vec<(usize, u64)> {
        let of =
            |block: &Block| &bytes[block.range.start - self.range.start..][..block.range.len()];
        self.blocks().map(|block| (block.number, checksum(of(&block)))).collect()
    }

    pub fn read(&self, file: &File, out: &mut [u8]) -> Result<()> {
        match file.read_exact_at(out, self.offset as u64) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => bail!(CHANGED),
            read => Ok(read?),
        }
    }

    /// Reads one block after another.
    pub fn for_each(
        &self,
        file: &File,
        mut visit: impl FnMut(&Self, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut buffer = vec![0; self.range.len().min(CELL)];
        for block in self.blocks() {
            let (part, bytes) = (self.part(&block), &mut buffer[..block.range.len()]);
            part.read(file, bytes)?;
            visit(&part, bytes)?;
        }
        Ok(())
    }

    pub fn part(&self, Block { range, .. }: &Block) -> Self {
        Self { offset: self.offset + range.start - self.range.start, range: range.clone(), ..*self }
    }
}
