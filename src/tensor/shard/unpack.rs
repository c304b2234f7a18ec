//! The reader's side of a chunk. Each piece is verified before any of it is written.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use super::{
    Block, Bounds, HeldShard, Packed, PieceHeader, Store,
    cast::{cast, uncast},
    changes::Changes,
    checksum,
    pack::STEP,
};
use crate::{Error, Result, memory::copy::should_stream, tensor::Task};

/// A task that puts a chunk's pieces in their `places` in shards, and where it leaves their blocks. It fails
/// with [`Error::Corrupt`] at the first piece that lacks its checksum, as a patch of the wrong
/// base does. The chunk must have as many bytes as its headers say.
pub(super) fn unpack(
    chunk: Packed,
    store: &Store,
    places: &[(usize, Bounds)],
    is_written: Arc<AtomicBool>,
) -> (Task, Arc<OnceLock<Vec<Block>>>) {
    let in_shard =
        |(number, bounds): &(usize, Bounds)| (store.shard(*number).clone(), bounds.clone());
    let places = Vec::from_iter(places.iter().map(in_shard));
    let (result, is_streamed) = (Arc::new(OnceLock::new()), should_stream(store.byte_len()));
    let (unpacked, mut blocks, mut start) = (result.clone(), Vec::new(), 0);
    let (mut patched, mut stored) = (Vec::new(), Vec::new());
    let task = Task::stepping(move || {
        let mut handled = 0;
        while let Some((shard, bounds)) = places.get(blocks.len()) {
            if handled >= STEP {
                return Ok(false);
            }
            chunk.bytes.pin_for(&shard.tensor)?;
            let PieceHeader { checksum: expected, patch_len } = chunk.headers[blocks.len()];
            let (dtype, len) = (shard.wire_dtype(), bounds.len() * shard.wire_dtype().width());
            let mut elements = &chunk.bytes.as_bytes()?[start..][..patch_len.unwrap_or(len)];
            start += elements.len();
            handled += len;

            let mut block = Block { bounds: bounds.clone(), checksum: expected, changes: None };
            if patch_len.is_some() {
                shard.read_as_it_came(bounds, &mut patched, &mut stored)?;
                let changes = Changes::apply(elements, &mut patched, dtype.width());
                block.changes = Some(changes.ok_or(Error::Corrupt)?);
                elements = &patched;
            }
            if checksum(elements) != expected {
                return Err(Error::Corrupt);
            }
            if dtype != shard.dtype() {
                stored.resize(bounds.len() * shard.dtype().width(), 0);
                cast(elements, dtype, &mut stored, shard.dtype());
                elements = &stored;
                block.checksum = checksum(elements);
            }
            // Relaxed, as the flag is read only after this task has ended or been cancelled.
            is_written.store(true, Relaxed);
            shard.write(bounds, elements, is_streamed)?;
            blocks.push(block);
        }
        unpacked.get_or_init(|| std::mem::take(&mut blocks));
        Ok(true)
    });
    (task, result)
}

impl HeldShard {
    /// Makes `out` what a box holds now, in the type in which elements come.
    fn read_as_it_came(
        &self,
        bounds: &Bounds,
        out: &mut Vec<u8>,
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        out.resize(bounds.len() * self.wire_dtype().width(), 0);
        if self.wire_dtype() == self.dtype() {
            return self.read(bounds, out);
        }
        scratch.resize(bounds.len() * self.dtype().width(), 0);
        self.read(bounds, scratch)?;
        uncast(scratch, out, self.wire_dtype());
        Ok(())
    }
}
