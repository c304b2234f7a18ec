//! What a caller asks of a fetch, and whether its tensors fit the version.

use std::{
    cmp::Reverse,
    collections::HashMap,
    ops::Range,
    sync::{Arc, atomic::AtomicBool},
};

use crate::{
    DType, Error, Mismatch, Rank, Result, Shard, Tensor, TensorInfo, TensorSet,
    memory::Pool,
    protocol::{
        Context, Map, is_outsider,
        share::plan::{schedule::Need, sharding::Sharding},
        wire::versions::Wanted,
    },
    tensor::{
        Placeholders,
        shard::{Blob, Bounds, HeldShard, Store, TensorKey},
    },
};

/// A fetcher compares each range that it needs with each that its relays offer.
const OFFERED_RANGES: usize = 64;

#[derive(Clone, Debug, Default)]
pub(crate) struct FetchRequest {
    pub wanted: Wanted,
    /// The rank and incarnation that numbered the version which the wanted one must come after.
    pub numbered_by: Option<(Rank, u64)>,
    /// The version that the tensors hold.
    pub base: Option<u64>,
    /// By their tensors' names in the caller's set.
    pub shards: HashMap<String, Shard>,
    pub placeholders: Placeholders,
    /// What to fill in place of tensors.
    pub blob: Option<Blob>,
    /// Set once the fetch has begun to write.
    pub is_written: Arc<AtomicBool>,
}

/// The shards that a fetch fills, and the need for each.
#[derive(Default)]
pub(crate) struct Placement {
    pub store: Store,
    pub needs: Vec<Need>,
    /// What it relays, unless that is what it needs.
    pub offered: Option<Vec<Need>>,
    /// Tensors that the caller did not bring.
    pub new: TensorSet,
}

impl FetchRequest {
    /// What to ask of `coordinator`. One that succeeds a lost publisher may have gone back to an
    /// earlier number, so any of its versions comes after that publisher's.
    pub(super) fn wanted_from(&self, coordinator: Rank, cx: &Context) -> Wanted {
        let Some((rank, incarnation)) = self.numbered_by else { return self.wanted };
        let is_the_same =
            |peer| cx.links.roster.get(peer).is_some_and(|it| it.incarnation == incarnation);
        let is_gone = !is_the_same(rank) || (rank != cx.me && !cx.links.may_reach(rank));
        let is_successor = coordinator == rank || is_outsider(coordinator) || is_outsider(rank);
        if is_gone && is_successor && !is_the_same(coordinator) {
            Wanted::Latest
        } else {
            self.wanted
        }
    }

    /// Finds each tensor's place in the version. With no tensors, it makes new ones for all of it.
    pub fn place(
        &self,
        tensors: Option<&TensorSet>,
        sharding: &Sharding,
        coordinator: Rank,
        pool: &Arc<Pool>,
    ) -> Result<Placement> {
        if let Some(blob) = &self.blob {
            return Placement::of_blob(blob, sharding);
        }
        let mut places = Map::from_iter(sharding.tensors.iter().map(|it| &*it.name).zip(0..));
        let (mut placement, mut found) = (Placement::default(), Vec::new());
        for (key, tensor) in tensors.into_iter().flat_map(TensorSet::iter) {
            let shard = self.shards.get(key).unwrap_or(&Shard::WHOLE);
            let name = shard.name.as_deref().unwrap_or(key);
            let place = places.get(name).copied();
            let whole = place.map(|place: usize| &sharding.tensors[place].info);
            let expected = expectation(tensor.info(), shard, whole)?;
            let fits = |whole: &TensorInfo| {
                whole.shape() == expected.shape() && whole.dtype().can_become(expected.dtype())
            };
            let Some(place) = place.filter(|_| whole.is_some_and(fits)) else {
                let (name, sent, expected) = (name.into(), whole.cloned(), Some(expected));
                return Err(Error::Mismatch(
                    Mismatch { peer: coordinator, name, sent, expected }.into(),
                ));
            };
            placement.add(tensor, shard, place, sharding)?;
            found.push(name);
        }
        for name in found {
            places.remove(name);
        }
        for (place, published) in sharding.tensors.iter().enumerate() {
            let is_wanted = tensors.is_none() || self.placeholders.cover(&published.name);
            if is_wanted && places.contains_key(&*published.name) {
                let tensor = Tensor::pooled(pool, published.info.clone())?;
                placement.add(&tensor, &Shard::WHOLE, place, sharding)?;
                placement.new.insert(published.name.clone(), tensor);
            }
        }
        Ok(placement)
    }
}

/// The whole tensor as far as the caller has described it, and otherwise as it was `published`.
fn expectation(
    ours: &TensorInfo,
    shard: &Shard,
    published: Option<&TensorInfo>,
) -> Result<TensorInfo> {
    match (&shard.shape, published) {
        (Some(shape), _) => TensorInfo::new(ours.dtype(), shape),
        (None, Some(whole)) if !shard.is_whole() => TensorInfo::new(ours.dtype(), whole.shape()),
        (None, _) => Ok(ours.clone()),
    }
}

impl Placement {
    fn of_blob(blob: &Blob, sharding: &Sharding) -> Result<Self> {
        let mut offered = Vec::from_iter(blob.extent());
        let end = offered.last().map_or(0, |last| last.end);
        let has_it = |info: &TensorInfo| {
            info.dtype() == DType::U8 && matches!(info.shape(), &[len] if len >= end)
        };
        if !sharding.tensors.first().is_some_and(|tensor| has_it(&tensor.info)) {
            return Err(Error::Sharding(format!("the version is no array of {end} bytes")));
        }
        offered.sort_by_key(|range| Reverse(range.len()));
        offered.truncate(if blob.is_offered { OFFERED_RANGES } else { 0 });
        let need = |range: &Range<usize>| Need {
            tensor: 0,
            bounds: Bounds::at(&[range.start], &[range.len()]),
            dtype: DType::U8,
        };
        Ok(Self {
            store: Store::of_blob(blob.clone()),
            needs: blob.needed.iter().map(need).collect(),
            offered: Some(offered.iter().map(need).collect()),
            new: TensorSet::new(),
        })
    }

    fn add(
        &mut self,
        tensor: &Tensor,
        shard: &Shard,
        place: usize,
        sharding: &Sharding,
    ) -> Result<()> {
        let (published, original) = (&sharding.tensors[place], sharding.original(place));
        let bounds = shard.locate(&published.name, tensor.info(), &published.info)?;
        if bounds.is_empty() {
            return Ok(());
        }
        let key = TensorKey::of(&sharding.tensors[original].name);
        let held = HeldShard::destination(&published.name, tensor, bounds.clone(), &published.info);
        // Weights that are tied at both ends travel once.
        if !self.store.has(key, &held) {
            self.needs.push(Need { tensor: original, bounds, dtype: held.wire_dtype() });
            self.store.add(key, held);
        }
        Ok(())
    }
}
