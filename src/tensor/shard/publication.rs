//! Turns a publisher's tensors into a store. This reads every byte, so it is done under no lock.

use std::{collections::HashMap, ops::Range, sync::Arc};

use indexmap::IndexMap;

use super::{
    Blob, Block, Bounds, HeldShard, Shard, Storage, Store, TensorKey, cast::cast, changes::Changes,
    checksum, store::Custody,
};
use crate::{DType, Error, Result, Tensor, TensorInfo, TensorSet, memory::Pool, tensor::Dims};

/// One rank's part of a version.
#[derive(Default)]
pub(crate) struct Publication {
    pub store: Store,
    /// The caller's tensors, or their snapshots.
    pub tensors: TensorSet,
    /// By the whole tensor's name.
    pub described: IndexMap<String, Described>,
}

/// What a publisher has of one tensor.
pub(crate) struct Described {
    pub whole: TensorInfo,
    /// Each box, with a digest of its elements by which replicas are compared.
    pub boxes: Vec<(Bounds, u32)>,
    /// The place of an earlier tensor that is the same memory, as tied weights are.
    pub same_as: Option<usize>,
}

/// How to copy the tensors.
pub(crate) struct Snapshot<'a> {
    pub pool: &'a Arc<Pool>,
    /// For those that can be cast.
    pub dtype: Option<DType>,
    /// The snapshot to find changes from.
    pub base: Option<&'a Store>,
}

/// Equal for the same elements of a whole tensor in the same memory.
#[derive(PartialEq, Eq, Hash)]
struct Identity {
    addresses: Range<usize>,
    strides: Dims<isize>,
    dtype: DType,
    bounds: Bounds,
    whole: TensorInfo,
}

/// A shard that has been added to the store.
struct Added {
    /// The place of its whole tensor's description.
    place: usize,
    number: usize,
    digest: u32,
    tensor: Tensor,
}

impl Publication {
    /// All `len` bytes of `storage`. None is read yet.
    pub fn of_blob(storage: Arc<dyn Storage>, len: usize) -> Result<Self> {
        let held = std::iter::once(0..len).filter(|all| !all.is_empty()).collect();
        let blob = Blob { storage, held, needed: Default::default(), is_offered: true };
        let (whole, boxes) =
            (TensorInfo::new(DType::U8, &[len])?, vec![(Bounds::whole(&[len]), 0)]);
        let described = [(Blob::NAME.into(), Described { whole, boxes, same_as: None })].into();
        Ok(Self { store: Store::of_blob(blob), described, ..Self::default() })
    }

    pub fn new(
        tensors: TensorSet,
        shards: &HashMap<String, Shard>,
        snapshot: Option<Snapshot<'_>>,
    ) -> Result<Self> {
        Tensor::order_after_callers(tensors.iter().map(|(_, tensor)| tensor))?;
        Tensor::fences(tensors.iter().map(|(_, tensor)| tensor)).wait()?;
        let (mut this, mut added) = (Self::default(), HashMap::<Identity, Added>::new());
        let mut scratch = Default::default();
        for (key, tensor) in tensors {
            let shard = shards.get(&key).unwrap_or(&Shard::WHOLE);
            let name = shard.name.as_deref().unwrap_or(&key);
            let cast_to = snapshot.as_ref().and_then(|snapshot| snapshot.dtype);
            let whole = describe_whole(name, tensor.info(), shard, cast_to)?;
            let bounds = shard.locate(name, tensor.info(), &whole)?;
            let place = this.place_of(name, &whole)?;
            if bounds.is_empty() {
                this.described[place].boxes.push((bounds, 0));
                this.tensors.insert(key, tensor);
                continue;
            }
            let identity = Identity {
                addresses: tensor.addresses(),
                strides: tensor.strides().into(),
                dtype: tensor.dtype(),
                bounds: bounds.clone(),
                whole: whole.clone(),
            };
            let (digest, tensor) = if let Some(first) = added.get(&identity) {
                this.store.add_name(TensorKey::of(name), first.number);
                this.described[place].same_as = (first.place < place).then_some(first.place);
                (first.digest, first.tensor.clone())
            } else {
                let lent = HeldShard::new(name, &tensor, bounds.clone(), &whole);
                let (held, tensor, blocks) = match &snapshot {
                    Some(snapshot) => snapshot.take(&lent, tensor.info(), &whole, &mut scratch)?,
                    None => {
                        let blocks = checksum_blocks(&lent, &mut scratch)?;
                        (lent, tensor, blocks)
                    }
                };
                let checksums = Vec::from_iter(blocks.iter().map(|block| block.checksum));
                let digest = checksum(bytemuck::cast_slice(&checksums)) as u32;
                let number = this.store.add(TensorKey::of(name), held);
                for block in blocks {
                    this.store.add_block(number, block);
                }
                added.insert(identity, Added { place, number, digest, tensor: tensor.clone() });
                (digest, tensor)
            };
            this.described[place].boxes.push((bounds, digest));
            this.tensors.insert(key, tensor);
        }
        this.untie_lists();
        Ok(this)
    }

    /// Where the tensor is described. Its shards must agree on what it is.
    fn place_of(&mut self, name: &str, whole: &TensorInfo) -> Result<usize> {
        let entry = self.described.entry(name.into());
        let place = entry.index();
        let new = || Described { whole: whole.clone(), boxes: Vec::new(), same_as: None };
        let first = &entry.or_insert_with(new).whole;
        if first != whole {
            let why = format!("one shard says that {name:?} is {first}, and another {whole}");
            return Err(Error::Sharding(why));
        }
        Ok(place)
    }

    /// Tensors with several shards each may be the same memory only in part.
    fn untie_lists(&mut self) {
        for place in 0..self.described.len() {
            let is_one_box = |place: usize| self.described[place].boxes.len() == 1;
            let same_as =
                self.described[place].same_as.filter(|&it| is_one_box(it) && is_one_box(place));
            self.described[place].same_as = same_as;
        }
    }
}

fn describe_whole(
    name: &str,
    part: &TensorInfo,
    shard: &Shard,
    cast_to: Option<DType>,
) -> Result<TensorInfo> {
    let shape = match &shard.shape {
        Some(shape) => shape,
        None if shard.is_whole() => part.shape(),
        None => {
            let why = format!("a shard of {name:?} is published without the whole tensor's shape");
            return Err(Error::Invalid(why));
        }
    };
    let dtype = cast_to.filter(|_| part.dtype().is_castable()).unwrap_or(part.dtype());
    TensorInfo::tagged(dtype, shape.into(), part.tag())
}

fn checksum_blocks(shard: &HeldShard, scratch: &mut Vec<u8>) -> Result<Vec<Block>> {
    let mut blocks = Vec::new();
    for bounds in shard.grid.cut(&shard.bounds) {
        scratch.resize(bounds.len() * shard.dtype().width(), 0);
        shard.read(&bounds, scratch)?;
        blocks.push(Block { bounds, checksum: checksum(scratch), changes: None });
    }
    Ok(blocks)
}

impl Snapshot<'_> {
    /// Copies a shard, whose tensor is described by `info`. Returns the copy both ways, and its blocks.
    fn take(
        &self,
        lent: &HeldShard,
        info: &TensorInfo,
        whole: &TensorInfo,
        scratch: &mut Vec<u8>,
    ) -> Result<(HeldShard, Tensor, Vec<Block>)> {
        let (dtype, width) = (lent.published, lent.published.width());
        let info = TensorInfo::tagged(whole.dtype(), info.shape().into(), info.tag())?;
        let mut copy = Tensor::pooled(self.pool, info)?;
        copy.buffer.prepare_to_fill(0..copy.byte_len());
        let mut old = self.base_of(lent).map(|base| base.tensor.as_bytes()).transpose()?;
        let (mut rest, mut blocks) = (copy.as_bytes_mut()?, Vec::new());
        // The copy is in row-major order, so its blocks lie one after another.
        for bounds in lent.grid.cut(&lent.bounds) {
            let new = rest.split_off_mut(..bounds.len() * width).expect("blocks add up to a shard");
            if lent.dtype() == dtype {
                lent.read(&bounds, new)?;
            } else {
                scratch.resize(bounds.len() * lent.dtype().width(), 0);
                lent.read(&bounds, scratch)?;
                cast(scratch, lent.dtype(), new, dtype);
            }
            let old = old.as_mut().and_then(|old| old.split_off(..new.len()));
            let changes = old.and_then(|old| Changes::between(old, new, width));
            blocks.push(Block { bounds, checksum: checksum(new), changes });
        }
        let held = HeldShard::new(&lent.name, &copy, lent.bounds.clone(), whole);
        Ok((HeldShard { custody: Custody::Snapshot, ..held }, copy, blocks))
    }

    /// The base's shard with the same box and type.
    fn base_of(&self, shard: &HeldShard) -> Option<&HeldShard> {
        let mut candidates = self.base?.shards_of(TensorKey::of(&shard.name)).map(|(_, it)| &**it);
        candidates.find(|base| base.bounds == shard.bounds && base.dtype() == shard.published)
    }
}
