//! The holder's side of a chunk: pieces are gathered, verified, cast and perhaps cut to patches.

use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use super::{
    Bounds, CELL, HeldShard, Located,
    bounds::copy_shared,
    cast::{cast, uncast},
    changes::Changes,
    checksum,
    store::Custody,
};
use crate::{
    Result, Tensor,
    tensor::{Payload, Task},
};

/// About how many bytes one step of a task handles. It is a whole chunk: in two steps, a fetch within
/// a host takes up to a sixth longer.
pub(super) const STEP: usize = 8 * CELL;

/// Says how a piece lies in its chunk.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct PieceHeader {
    /// Of all its elements, in the type that was asked for.
    #[serde(with = "postcard::fixint::le")]
    pub checksum: u64,
    /// If only its changes travel, how many bytes those are.
    pub patch_len: Option<usize>,
}

/// A chunk's bytes: each piece or its patch, one after another.
pub(crate) struct Packed {
    pub headers: Vec<PieceHeader>,
    pub bytes: Tensor,
}

/// The pieces where they lie, if each is a whole block in host memory that needs no cast.
pub(crate) fn pack_in_place(pieces: &[Located]) -> Option<(Vec<PieceHeader>, Payload)> {
    let mut headers = Vec::new();
    let mut boxes = Vec::<(&Arc<HeldShard>, Bounds)>::new();
    for Located { piece, shard, blocks } in pieces {
        let is_as_it_lies = blocks[0].bounds == piece.bounds && shard.dtype() == piece.dtype;
        if !is_as_it_lies || shard.tensor.device().is_some() {
            return None;
        }
        headers.push(PieceHeader { checksum: blocks[0].checksum, patch_len: None });
        // Pieces that follow each other share one read.
        let last = boxes.last_mut().filter(|(last, _)| Arc::ptr_eq(last, shard));
        if !last.is_some_and(|(_, bounds)| bounds.append(&piece.bounds)) {
            boxes.push((shard, piece.bounds.clone()));
        }
    }
    let view = |(shard, bounds): (&Arc<HeldShard>, Bounds)| Tensor {
        buffer: shard.tensor.buffer.clone(),
        layout: shard.layout(&bounds).into(),
    };
    (!boxes.is_empty()).then(|| (headers, Payload::source(boxes.into_iter().map(view).collect())))
}

/// A task that packs `pieces` into `buffer`, and where it leaves the result. It fails with
/// [`Error::Corrupt`](crate::Error::Corrupt) if their blocks have changed.
pub(super) fn pack(
    pieces: Vec<Located>,
    is_delta: bool,
    mut buffer: Tensor,
) -> (Task, Arc<OnceLock<Packed>>) {
    let result = Arc::new(OnceLock::new());
    let (packed, mut headers, mut len) = (result.clone(), Vec::new(), 0);
    let mut scratch = Scratch::default();
    let task = Task::stepping(move || {
        let mut handled = 0;
        while let Some(located) = pieces.get(headers.len()) {
            if handled >= STEP {
                return Ok(false);
            }
            buffer.pin_for(&located.shard.tensor)?;
            let out = &mut buffer.as_bytes_mut()?[len..][..located.piece.byte_len()];
            let header = located.pack(is_delta, out, &mut scratch)?;
            len += header.patch_len.unwrap_or(out.len());
            handled += located.blocks.iter().map(|block| block.bounds.len()).sum::<usize>();
            headers.push(header);
        }
        let bytes = buffer.clone().narrow(0, 0..len)?;
        packed.get_or_init(|| Packed { headers: std::mem::take(&mut headers), bytes });
        Ok(true)
    });
    (task, result)
}

#[derive(Default)]
struct Scratch {
    block: Vec<u8>,
    piece: Vec<u8>,
}

impl Located {
    /// Fills `out` with the piece, or its start with a patch if that is shorter.
    fn pack(&self, is_delta: bool, out: &mut [u8], scratch: &mut Scratch) -> Result<PieceHeader> {
        let (stored, wanted) = (self.shard.dtype(), self.piece.dtype);
        let is_block = stored == wanted && self.blocks[0].bounds == self.piece.bounds;
        if stored == wanted {
            self.gather(out, &mut scratch.block)?;
        } else {
            scratch.piece.resize(self.piece.bounds.len() * stored.width(), 0);
            self.gather(&mut scratch.piece, &mut scratch.block)?;
            if wanted == self.shard.published {
                uncast(&scratch.piece, out, wanted);
            } else {
                cast(&scratch.piece, stored, out, wanted);
            }
        }
        let checksum = if is_block { self.blocks[0].checksum } else { checksum(out) };
        let changes = if is_delta { self.changes() } else { None };
        let patch = changes.map(|changes| changes.patch(out, wanted.width()));
        let patch = patch.filter(|patch| patch.len() < out.len());
        if let Some(patch) = &patch {
            out[..patch.len()].copy_from_slice(patch);
        }
        Ok(PieceHeader { checksum, patch_len: patch.as_ref().map(Vec::len) })
    }

    /// Fills `out` with the piece's elements as they were published or came.
    fn gather(&self, out: &mut [u8], scratch: &mut Vec<u8>) -> Result<()> {
        let Self { piece, shard, blocks } = self;
        if shard.custody == Custody::Snapshot {
            return shard.read(&piece.bounds, out);
        }
        // Only whole blocks have checksums. Each is copied first, so that what is verified is what
        // is sent.
        for block in blocks {
            if block.bounds == piece.bounds {
                shard.read_verified(block, out)?;
            } else {
                scratch.resize(block.bounds.len() * shard.dtype().width(), 0);
                shard.read_verified(block, scratch)?;
                copy_shared(scratch, &block.bounds, out, &piece.bounds);
            }
        }
        Ok(())
    }

    /// The piece's changes, if all its blocks know theirs.
    fn changes(&self) -> Option<Changes> {
        let mut positions = Vec::new();
        for block in &self.blocks {
            let changes = block.changes.as_ref()?;
            if block.bounds == self.piece.bounds {
                return Some(changes.clone());
            }
            let in_piece = |position| block.bounds.translate(position, &self.piece.bounds);
            positions.extend(changes.positions().into_iter().filter_map(in_piece));
        }
        positions.sort_unstable();
        Some(Changes::at(&positions))
    }
}
