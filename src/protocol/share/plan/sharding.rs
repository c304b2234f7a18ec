//! Who has which boxes of a version's tensors.
//!
//! A model has many tensors but few ways in which they are cut. Each way is described once, so the
//! size of a sharding grows with tensors plus ranks, and not with their product.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::{
    Rank, TensorInfo, limits,
    protocol::wire::{frame::Violation, versions::Holder},
    tensor::{Dims, shard::Bounds},
};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Sharding {
    pub publishers: Vec<Holder>,
    /// The version that all of them have kept their changes from.
    pub base: Option<u64>,
    /// Sets of replicas, by their places among the publishers.
    pub owners: Vec<Vec<usize>>,
    pub tilings: Vec<Tiling>,
    pub tensors: Vec<Published>,
}

/// Boxes that have each element of a shape once.
#[derive(Serialize, Deserialize)]
pub(crate) struct Tiling {
    pub shape: Dims<usize>,
    pub tiles: Vec<Tile>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Tile {
    pub bounds: Bounds,
    pub owners: usize,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Published {
    pub name: SmolStr,
    pub info: TensorInfo,
    pub tiling: usize,
    /// The place of another tensor that is the same memory at every publisher.
    pub same_as: Option<usize>,
}

impl Sharding {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a vector can grow")
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Violation> {
        postcard::from_bytes(bytes).ok().filter(Self::is_sound).ok_or("a bad sharding")
    }

    pub fn ranks(&self) -> Vec<Rank> {
        self.publishers.iter().map(|publisher| publisher.rank).collect()
    }

    /// Takes our numbers for its [`ranks`](Self::ranks), in place of the coordinator's.
    pub fn renumbered(mut self, ranks: &[Rank]) -> Result<Self, Violation> {
        if ranks.len() != self.publishers.len() {
            return Err("a bad sharding");
        }
        for (publisher, &rank) in self.publishers.iter_mut().zip(ranks) {
            publisher.rank = rank;
        }
        Ok(self)
    }

    /// The place of the tensor whose bytes travel for the one at `place`.
    pub fn original(&self, place: usize) -> usize {
        self.tensors[place].same_as.unwrap_or(place)
    }

    fn is_sound(&self) -> bool {
        let are_publishers = |owners: &Vec<usize>| {
            !owners.is_empty() && owners.iter().all(|&owner| owner < self.publishers.len())
        };
        let is_whole = |Tiling { shape, tiles }: &Tiling| {
            let whole = Bounds::whole(shape);
            let fits =
                |tile: &Tile| tile.owners < self.owners.len() && whole.contains(&tile.bounds);
            let len =
                tiles.iter().fold(0, |len: usize, tile| len.saturating_add(tile.bounds.len()));
            tiles.iter().all(fits) && len == whole.len()
        };
        let is_described = |tensor: &Published| {
            let tiling = self.tilings.get(tensor.tiling);
            let is_alike =
                |place: usize| self.tensors.get(place).is_some_and(|it| it.info == tensor.info);
            tensor.name.len() <= limits::TEXT
                && tiling.is_some_and(|tiling| *tiling.shape == *tensor.info.sliceable().shape())
                && tensor.same_as.is_none_or(is_alike)
        };
        self.owners.iter().all(are_publishers)
            && self.tilings.iter().all(is_whole)
            && self.tensors.iter().all(is_described)
    }
}
