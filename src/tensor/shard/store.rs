//! What a rank holds of a version, and which of that has come.

use std::{
    ops::Range,
    sync::{Arc, OnceLock, atomic::AtomicBool},
};

use cuda::Direction;
use foldhash::HashMap;
use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Blob, Bounds, Grid, Packed, changes::Changes, checksum, pack::pack, unpack::unpack};
use crate::{
    DType, Error, Result, Tensor, TensorInfo,
    memory::{Fences, copy::copy},
    tensor::{
        Layout, Task,
        copier::{self, Slot},
        in_flight::InFlight,
    },
};

/// A hash of a tensor's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct TensorKey(#[serde(with = "postcard::fixint::le")] u64);

/// What a reader asks for: a box within one cell of a tensor, in the type that it is to travel in.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Piece {
    pub tensor: TensorKey,
    pub bounds: Bounds,
    pub dtype: DType,
}

/// A box within one cell of a shard, as it was when it was published or came.
#[derive(Clone)]
pub(crate) struct Block {
    pub(super) bounds: Bounds,
    pub(super) checksum: u64,
    /// Since the version before, if that is known.
    pub(super) changes: Option<Changes>,
}

pub(crate) struct HeldShard {
    /// For errors.
    pub(super) name: Arc<str>,
    pub(super) tensor: Tensor,
    pub bounds: Bounds,
    pub grid: Grid,
    /// The type that the whole tensor was published in.
    pub(super) published: DType,
    pub(super) custody: Custody,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Custody {
    /// A publisher's own memory, which may change under us by accident.
    Lent,
    /// Our own copy, which cannot.
    Snapshot,
    /// A fetch's destination. It is ours to write until the fetch ends, and lent from then on.
    Destination,
}

#[derive(Clone, Default)]
pub(crate) struct Store {
    /// If it has this, it has no shards.
    blob: Option<Blob>,
    shards: Vec<Arc<HeldShard>>,
    by_tensor: HashMap<TensorKey, SmallVec<[usize; 1]>>,
    /// By shard and cell. Those of one shard do not overlap.
    blocks: HashMap<(usize, usize), SmallVec<[Block; 1]>>,
    block_count: usize,
    byte_len: usize,
}

pub(crate) enum Lookup {
    Found,
    /// Some of it has yet to come.
    NotYet,
    Never,
}

/// A piece, with the shard and the blocks that have it.
pub(crate) struct Located {
    pub(super) piece: Piece,
    pub(super) shard: Arc<HeldShard>,
    pub(super) blocks: SmallVec<[Block; 1]>,
}

impl TensorKey {
    pub fn of(name: &str) -> Self {
        Self(checksum(name.as_bytes()))
    }
}

impl Piece {
    pub fn byte_len(&self) -> usize {
        self.bounds.len().saturating_mul(self.dtype.width())
    }
}

impl HeldShard {
    pub(super) fn new(name: &str, tensor: &Tensor, bounds: Bounds, whole: &TensorInfo) -> Self {
        let whole = whole.sliceable();
        Self {
            name: name.into(),
            tensor: tensor.sliceable(),
            bounds,
            grid: Grid::of(&whole),
            published: whole.dtype(),
            custody: Custody::Lent,
        }
    }

    /// A shard to be filled. Its set must have passed [`TensorSet::check_writable`], and its caller
    /// must not get the tensor back while a task that unpacks into it can still run.
    ///
    /// [`TensorSet::check_writable`]: crate::TensorSet::check_writable
    pub fn destination(name: &str, tensor: &Tensor, bounds: Bounds, whole: &TensorInfo) -> Self {
        assert!(tensor.buffer.is_writable() && tensor.layout.is_injective());
        Self { custody: Custody::Destination, ..Self::new(name, tensor, bounds, whole) }
    }

    pub(super) fn dtype(&self) -> DType {
        self.tensor.dtype()
    }

    /// The type in which its elements come.
    pub fn wire_dtype(&self) -> DType {
        self.published.on_the_way_to(self.dtype())
    }

    /// Whether a cast of its elements gives what a cast of the published ones does.
    fn can_supply(&self, dtype: DType) -> bool {
        let is_lossless = self.wire_dtype() == self.published;
        dtype == self.dtype() || (is_lossless && self.dtype().can_become(dtype))
    }

    pub(super) fn layout(&self, bounds: &Bounds) -> Layout {
        let Tensor { buffer, layout } = &self.tensor;
        let mut skipped = 0;
        for ((theirs, ours), stride) in
            bounds.axes().iter().zip(self.bounds.axes()).zip(&layout.strides)
        {
            skipped += (theirs.start - ours.start).cast_signed() * stride;
        }
        let start = layout.start.wrapping_add_signed(skipped * self.dtype().width().cast_signed());
        let info = TensorInfo::tagged(self.dtype(), bounds.shape(), 0);
        info.and_then(|info| Layout::strided(info, &layout.strides, start, buffer.len()))
            .expect("the box lies in the shard")
    }

    /// Fills `out` with the elements of a box. It waits for a GPU if it must.
    pub(super) fn read(&self, bounds: &Bounds, out: &mut [u8]) -> Result<()> {
        let (from, bytes) = (self.layout(bounds).to_box(), 0..out.len());
        let (to, mut downloads) =
            (Slot::Host(out.as_mut_ptr()), InFlight::new(Direction::Download));
        // SAFETY: `out` is borrowed uniquely until the downloads have ended.
        unsafe { copier::start_gather(&self.tensor.buffer, &from, bytes, to, &mut downloads)? };
        downloads.wait()
    }

    /// As [`Self::read`], but fails if the block is not what it was.
    pub(super) fn read_verified(&self, block: &Block, out: &mut [u8]) -> Result<()> {
        self.read(&block.bounds, out)?;
        if checksum(out) == block.checksum { Ok(()) } else { Err(Error::Corrupt) }
    }

    /// With `is_streamed`, it writes around the cache where it can.
    pub(super) fn write(&self, bounds: &Bounds, elements: &[u8], is_streamed: bool) -> Result<()> {
        assert!(self.custody == Custody::Destination);
        let (buffer, to) = (&self.tensor.buffer, self.layout(bounds).to_box());
        let extent = to.extent();
        buffer.prepare_to_fill(extent.clone());
        if to.is_contiguous() && buffer.device().is_none() {
            assert_eq!(extent.len(), elements.len());
            let _hold = buffer.hold();
            // SAFETY: as below. The extent lies in the buffer, and the elements do not.
            unsafe { copy(elements.as_ptr(), buffer.pointer(extent), elements.len(), is_streamed) };
            return Ok(());
        }
        let from = Slot::Host(elements.as_ptr().cast_mut());
        let mut uploads = InFlight::new(Direction::Upload);
        // SAFETY: a destination is writable, and nobody holds a reference to its bytes until its
        // fetch has ended. We wait for the uploads.
        unsafe { copier::start_scatter(from, buffer, &to, 0..elements.len(), &mut uploads)? };
        uploads.wait()
    }

    /// Whether both are the same elements of a tensor in the same memory.
    fn is_same_as(&self, other: &Self) -> bool {
        self.bounds == other.bounds && self.tensor.is_same_view_as(&other.tensor)
    }
}

impl Store {
    pub fn of_blob(blob: Blob) -> Self {
        let byte_len = blob.extent().iter().map(Range::len).sum();
        Self { blob: Some(blob), byte_len, ..Self::default() }
    }

    /// Adds a shard that is not empty, and returns its number.
    pub fn add(&mut self, tensor: TensorKey, shard: HeldShard) -> usize {
        self.byte_len = self.byte_len.saturating_add(shard.tensor.byte_len());
        self.shards.push(shard.into());
        self.add_name(tensor, self.shards.len() - 1);
        self.shards.len() - 1
    }

    /// Lets a shard be found as part of `tensor` too.
    pub(super) fn add_name(&mut self, tensor: TensorKey, shard: usize) {
        self.by_tensor.entry(tensor).or_default().push(shard);
    }

    /// Notes the pieces that have been [unpacked](Self::unpack), with their blocks.
    pub fn add_pieces(&mut self, places: &[(usize, Bounds)], blocks: &[Block]) {
        if let Some(blob) = &mut self.blob {
            blob.held.extend(places.iter().map(|(_, bounds)| bounds.axes()[0].clone()));
            self.block_count += places.len();
        }
        for ((shard, _), block) in places.iter().zip(blocks) {
            self.add_block(*shard, block.clone());
        }
    }

    pub(super) fn add_block(&mut self, shard: usize, block: Block) {
        let cell = self.shards[shard].grid.number(&block.bounds);
        self.blocks.entry((shard, cell)).or_default().push(block);
        self.block_count += 1;
    }

    /// While this stays the same, so does the answer to a [lookup](Self::look_up).
    pub fn block_count(&self) -> usize {
        self.block_count
    }

    /// The size of all its shards, whether or not they have come.
    pub fn byte_len(&self) -> usize {
        self.byte_len
    }

    pub fn shard(&self, number: usize) -> &Arc<HeldShard> {
        &self.shards[number]
    }

    pub(super) fn shards_of(
        &self,
        tensor: TensorKey,
    ) -> impl Iterator<Item = (usize, &Arc<HeldShard>)> {
        self.by_tensor
            .get(&tensor)
            .into_iter()
            .flatten()
            .map(|&number| (number, &self.shards[number]))
    }

    /// Whether it has those very elements of `tensor` in that very memory.
    pub fn has(&self, tensor: TensorKey, shard: &HeldShard) -> bool {
        self.shards_of(tensor).any(|(_, ours)| ours.is_same_as(shard))
    }

    /// What must be passed before we touch the shards.
    pub fn fences(&self) -> Fences {
        Tensor::fences(self.shards.iter().map(|shard| &shard.tensor))
    }

    /// Adds to `found` where the `pieces` lie that follow those which it has already.
    pub fn look_up(&self, pieces: &[Piece], found: &mut Vec<Located>) -> Lookup {
        if let Some(blob) = &self.blob {
            return blob.look_up(pieces);
        }
        for piece in &pieces[found.len()..] {
            match self.locate(piece) {
                Ok(located) => found.push(located),
                Err(lookup) => return lookup,
            }
        }
        Lookup::Found
    }

    /// A task that packs `pieces`, which have been `found`, and where it leaves the result.
    pub fn pack(
        &self,
        pieces: &[Piece],
        found: Vec<Located>,
        is_delta: bool,
        buffer: Tensor,
    ) -> (Task, Arc<OnceLock<Packed>>) {
        match &self.blob {
            Some(blob) => blob.pack(pieces, buffer),
            None => pack(found, is_delta, buffer),
        }
    }

    /// A task that puts a chunk's pieces in their `places`, and where it leaves their blocks.
    pub fn unpack(
        &self,
        chunk: Packed,
        places: &[(usize, Bounds)],
        is_written: Arc<AtomicBool>,
    ) -> (Task, Arc<OnceLock<Vec<Block>>>) {
        match &self.blob {
            Some(blob) => (blob.unpack(chunk, places), Arc::default()),
            None => unpack(chunk, self, places, is_written),
        }
    }

    fn locate(&self, piece: &Piece) -> Result<Located, Lookup> {
        let mut lookup = Lookup::Never;
        for (number, shard) in self.shards_of(piece.tensor) {
            let is_inside = shard.bounds.contains(&piece.bounds) && !piece.bounds.is_empty();
            if !is_inside
                || !shard.can_supply(piece.dtype)
                || shard.grid.first(&piece.bounds) != piece.bounds
            {
                continue;
            }
            let (mut blocks, mut covered) = (SmallVec::new(), 0);
            let cell = self.blocks.get(&(number, shard.grid.number(&piece.bounds)));
            for block in cell.into_iter().flatten() {
                if let Some(shared) = block.bounds.intersection(&piece.bounds) {
                    covered += shared.len();
                    blocks.push(block.clone());
                }
            }
            if covered == piece.bounds.len() {
                return Ok(Located { piece: piece.clone(), shard: shard.clone(), blocks });
            }
            lookup = Lookup::NotYet;
        }
        Err(lookup)
    }

    /// The names of those of our shards that may share memory with `other`'s. Each comes with
    /// whether `other` has the same elements there.
    pub fn shared_with<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (&'a str, bool)> {
        let theirs = RangeSet::from_iter(other.shards.iter().map(|shard| shard.tensor.addresses()));
        let ours = self
            .by_tensor
            .keys()
            .flat_map(|&key| self.shards_of(key).map(move |(_, it)| (key, it)));
        ours.filter(move |(_, shard)| theirs.overlaps(&shard.tensor.addresses()))
            .map(|(key, shard)| (&*shard.name, other.has(key, shard)))
    }

    /// A task that fails if filling one shard has changed another, which tied weights can. There is
    /// none unless some shards may share memory.
    pub fn overlap_check(self: &Arc<Self>) -> Option<Task> {
        let mut by_address =
            Vec::from_iter(self.shards.iter().map(|it| it.tensor.addresses()).zip(0..));
        by_address.sort_by_key(|(addresses, _)| addresses.start);
        // Each suspect comes with a shard whose extent meets its own.
        let mut suspects = HashMap::<usize, usize>::default();
        let mut furthest: Option<(Range<usize>, usize)> = None;
        for (addresses, number) in by_address {
            if let Some((_, other)) = furthest.as_ref().filter(|(it, _)| addresses.start < it.end) {
                suspects.insert(number, *other);
                suspects.entry(*other).or_insert(number);
            }
            if furthest.as_ref().is_none_or(|(it, _)| addresses.end > it.end) {
                furthest = Some((addresses, number));
            }
        }
        if suspects.is_empty() {
            return None;
        }
        let mut cells = Vec::from_iter(
            self.blocks.keys().copied().filter(|(shard, _)| suspects.contains_key(shard)),
        );
        cells.sort_unstable();
        let (store, mut scratch) = (self.clone(), Vec::new());
        Some(Task::stepping(move || {
            let Some(cell @ (number, _)) = cells.pop() else { return Ok(true) };
            let shard = &store.shards[number];
            for block in &store.blocks[&cell] {
                scratch.resize(block.bounds.len() * shard.dtype().width(), 0);
                shard.read(&block.bounds, &mut scratch)?;
                if checksum(&scratch) != block.checksum {
                    let mut names = [number, suspects[&number]];
                    names.sort_unstable();
                    let names = names.map(|number| store.shards[number].name.to_string());
                    return Err(Error::Overlap { names: names.into() });
                }
            }
            Ok(false)
        }))
    }
}
