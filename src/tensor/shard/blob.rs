//! A version that is one long array of bytes, and lies on a disk.
//!
//! Each holder has ranges of it. Nothing is read beforehand, so a piece gets its checksum as it is
//! packed. It is for the storage to refuse bytes that are not what they were.

use std::{
    fmt,
    ops::Range,
    sync::{Arc, OnceLock},
};

use rangemap::RangeSet;

use super::{Bounds, Lookup, Packed, Piece, PieceHeader, checksum};
use crate::{DType, Error, Result, Tensor, tensor::Task};

/// Its calls may block. Several run at once, and one may outlast the operation that it was for.
pub(crate) trait Storage: Send + Sync {
    fn read(&self, start: usize, out: &mut [u8]) -> Result<()>;

    fn write(&self, start: usize, bytes: &[u8]) -> Result<()>;
}

#[derive(Clone)]
pub(crate) struct Blob {
    pub storage: Arc<dyn Storage>,
    /// What others can get from here now.
    pub held: RangeSet<usize>,
    /// What a fetch is to bring.
    pub needed: RangeSet<usize>,
    /// Whether others may be sent here for it.
    pub is_offered: bool,
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Blob").field("needed", &self.needed).finish_non_exhaustive()
    }
}

impl Blob {
    /// That of the version's only tensor.
    pub const NAME: &str = "bytes";

    /// All that it has or will have.
    pub fn extent(&self) -> RangeSet<usize> {
        self.held.union(&self.needed).collect()
    }

    pub(super) fn look_up(&self, pieces: &[Piece]) -> Lookup {
        let mut lookup = Lookup::Found;
        for Piece { bounds, dtype, .. } in pieces {
            let ([range], DType::U8, false) = (bounds.axes(), dtype, bounds.is_empty()) else {
                return Lookup::Never;
            };
            for gap in self.held.gaps(range) {
                if self.needed.gaps(&gap).next().is_some() {
                    return Lookup::Never;
                }
                lookup = Lookup::NotYet;
            }
        }
        lookup
    }

    /// A task that reads `pieces`, which have been found, into `buffer`.
    pub(super) fn pack(&self, pieces: &[Piece], buffer: Tensor) -> (Task, Arc<OnceLock<Packed>>) {
        let ranges = ranges(pieces.iter().map(|piece| &piece.bounds));
        let (storage, result) = (self.storage.clone(), Arc::new(OnceLock::new()));
        let (packed, mut bytes) = (result.clone(), buffer);
        let task = Task::blocking(move || {
            let all = bytes.as_bytes_mut()?;
            for (start, place) in runs(&ranges) {
                storage.read(start, &mut all[place])?;
            }
            let header = |checksum| PieceHeader { checksum, patch_len: None };
            let headers = checksums(all, &ranges).map(header).collect();
            packed.get_or_init(|| Packed { headers, bytes });
            Ok(())
        });
        (task, result)
    }

    /// A task that verifies a chunk, and then writes it.
    pub(super) fn unpack(&self, chunk: Packed, places: &[(usize, Bounds)]) -> Task {
        let (storage, ranges) = (self.storage.clone(), ranges(places.iter().map(|it| &it.1)));
        Task::blocking(move || {
            let all = chunk.bytes.as_bytes()?;
            if !checksums(all, &ranges).eq(chunk.headers.iter().map(|header| header.checksum)) {
                return Err(Error::Corrupt);
            }
            runs(&ranges).try_for_each(|(start, place)| storage.write(start, &all[place]))
        })
    }
}

fn ranges<'a>(boxes: impl Iterator<Item = &'a Bounds>) -> Vec<Range<usize>> {
    boxes.map(|bounds| bounds.axes()[0].clone()).collect()
}

/// Joins the ranges that follow each other. Each run has its start, and its place in their chunk.
fn runs(ranges: &[Range<usize>]) -> impl Iterator<Item = (usize, Range<usize>)> {
    let mut end = 0;
    ranges.chunk_by(|a, b| a.end == b.start).map(move |run| {
        let start = end;
        end += run.iter().map(Range::len).sum::<usize>();
        (run[0].start, start..end)
    })
}

fn checksums(mut chunk: &[u8], ranges: &[Range<usize>]) -> impl Iterator<Item = u64> {
    let next = move |range: &Range<usize>| chunk.split_off(..range.len()).expect("it has them all");
    ranges.iter().map(next).map(checksum)
}
