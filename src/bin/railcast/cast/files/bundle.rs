//! Cuts the files, laid end to end, into bundles. Every rank works out the same cuts.

use std::{iter, ops::Range};

use railcast::Tensor;

use super::{FileSet, Manifest, manifest::Entry};

/// Large enough to hide a broadcast's fixed cost. A rank holds about 14 bundles at once, and
/// over shared memory those of its neighbours count as resident too.
pub(super) const MAX_BYTES: usize = 2 << 20;
/// Keeps a bundle of tiny files about as quick to read and write as any other.
pub(super) const MAX_PIECES: usize = 1024;

pub struct Bundle {
    pub pieces: Vec<Piece>,
    pub data: Tensor,
    /// The root's checksum of each entry that ends in this bundle.
    pub checksums: Vec<blake3::Hash>,
}

/// The part of an entry that lies in one bundle. A directory has one piece, of no bytes.
pub struct Piece {
    /// An index into the manifest.
    entry: usize,
    /// Where the piece lies in the bundle.
    pub bytes: Range<usize>,
    pub is_last: bool,
    /// Set by the root on the last piece of a file that may have been written while it was read.
    pub(super) is_in_doubt: bool,
}

impl Piece {
    pub fn entry<'a>(&self, manifest: &'a Manifest) -> &'a Entry {
        &manifest.entries[self.entry]
    }

    /// The size of the bundle that `pieces` make up.
    pub fn span(pieces: &[Self]) -> usize {
        pieces.last().map_or(0, |piece| piece.bytes.end)
    }
}

/// The pieces of each bundle in turn. `skipped` files have none.
pub fn plan(manifest: &Manifest, skipped: &FileSet) -> impl Iterator<Item = Vec<Piece>> {
    let mut entry = 0;
    let mut offset = 0;
    iter::from_fn(move || {
        let mut pieces = Vec::new();
        let mut filled = 0;
        while entry < manifest.entries.len() && filled < MAX_BYTES && pieces.len() < MAX_PIECES {
            if skipped.contains(&entry) {
                entry += 1;
                continue;
            }
            let left = manifest.entries[entry].len() - offset;
            let len = left.min((MAX_BYTES - filled) as u64);
            let bytes = filled..filled + len as usize;
            let is_last = len == left;
            filled = bytes.end;
            pieces.push(Piece { entry, bytes, is_last, is_in_doubt: false });
            if is_last {
                entry += 1;
                offset = 0;
            } else {
                offset += len;
            }
        }
        (!pieces.is_empty()).then_some(pieces)
    })
}
