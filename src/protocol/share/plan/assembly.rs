//! Puts the parts that publishers have of a version together, and sees that they fit.
//!
//! A part is a *schema*, which names tensors, and the *patterns* of boxes that its rank has of them.
//! The ranks of a data-parallel job differ only in their few patterns, so each schema is read once.

use foldhash::fast::FixedState;
use indexmap::{IndexMap, IndexSet};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use smol_str::SmolStr;

use super::sharding::{Published, Sharding, Tile, Tiling};
use crate::{
    Error, Rank, Result, TensorInfo, limits,
    protocol::wire::{frame::Violation, versions::Holder},
    tensor::{
        Dims,
        shard::{Bounds, Described, checksum},
    },
};

#[derive(Serialize, Deserialize)]
struct EncodedPart<'a> {
    base: Option<u64>,
    schema: &'a [u8],
    patterns: Vec<Vec<Bounds>>,
    /// Four bytes for each box of each tensor.
    digests: &'a [u8],
}

#[derive(Serialize, Deserialize)]
struct Entry {
    name: SmolStr,
    info: TensorInfo,
    pattern: usize,
    same_as: Option<usize>,
}

#[derive(Serialize, Deserialize)]
struct Schema {
    entries: Vec<Entry>,
    /// How many boxes each pattern has.
    pattern_lens: Vec<usize>,
}

/// The parts that have one schema.
struct Group {
    encoded: Vec<u8>,
    schema: Schema,
    /// Where each entry's digests start, and at last how many there are.
    first_boxes: Vec<usize>,
    parts: Vec<Part>,
}

struct Part {
    holder: Holder,
    base: Option<u64>,
    patterns: Vec<Vec<Bounds>>,
    digests: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Assembly {
    groups: Vec<Group>,
}

/// Where a tensor is named: by group, and by place in that group's schema.
type Mentions = SmallVec<[(usize, usize); 2]>;

/// One publisher's copy of a tile.
#[derive(Clone, Copy)]
struct Replica {
    mention: usize,
    part: usize,
    place_in_pattern: usize,
}

/// The tiles of a tiling that have more than one copy.
type Replicated = Vec<(Bounds, Vec<Replica>)>;

/// What a rank tells the coordinator. `base` is the version that it has kept its changes from.
pub(crate) fn encode_part(
    tensors: &IndexMap<String, Described>,
    base: Option<u64>,
) -> Result<Vec<u8>> {
    let (mut patterns, mut entries, mut digests) = (IndexSet::new(), Vec::new(), Vec::new());
    for (name, Described { whole, boxes, same_as }) in tensors {
        Error::check_limit(name.len(), limits::TEXT, "bytes in a tensor's name")?;
        let bounds = Vec::from_iter(boxes.iter().map(|(bounds, _)| bounds.clone()));
        // With the shape in the key, every rank numbers its patterns alike.
        let (pattern, _) = patterns.insert_full((whole.shape(), bounds));
        entries.push(Entry { name: name.into(), info: whole.clone(), pattern, same_as: *same_as });
        digests.extend(boxes.iter().flat_map(|(_, digest)| digest.to_le_bytes()));
    }
    let patterns = Vec::from_iter(patterns.into_iter().map(|(_, bounds)| bounds));
    let schema = Schema { entries, pattern_lens: patterns.iter().map(Vec::len).collect() };
    let schema = &postcard::to_stdvec(&schema).expect("a vector can grow");
    let part = EncodedPart { base, schema, patterns, digests: &digests };
    let part = postcard::to_stdvec(&part).expect("a vector can grow");
    Error::check_limit(part.len(), limits::MANIFEST, "bytes of names and shapes in a set")?;
    Ok(part)
}

/// Equal for parts with the same boxes and values, whatever their bases.
pub(crate) fn fingerprint(part: &[u8]) -> u64 {
    checksum(postcard::take_from_bytes::<Option<u64>>(part).map_or(part, |(_, rest)| rest))
}

impl Group {
    fn decode(encoded: &[u8]) -> Option<Self> {
        let schema: Schema = postcard::from_bytes(encoded).ok()?;
        let mut first_boxes = vec![0usize];
        for (place, entry) in schema.entries.iter().enumerate() {
            if entry.name.len() > limits::TEXT || entry.same_as.is_some_and(|it| it >= place) {
                return None;
            }
            first_boxes
                .push(first_boxes[place].checked_add(*schema.pattern_lens.get(entry.pattern)?)?);
        }
        Some(Self { encoded: encoded.into(), schema, first_boxes, parts: Vec::new() })
    }

    fn rank(&self) -> Rank {
        self.parts[0].holder.rank
    }
}

impl Assembly {
    pub fn add(&mut self, holder: Holder, encoded: &[u8]) -> Result<(), Violation> {
        const BAD: Violation = "a bad part of a version";
        let EncodedPart { base, schema, patterns, digests } =
            postcard::from_bytes(encoded).or(Err(BAD))?;
        // A rank that has been restarted takes its predecessor's place.
        for group in &mut self.groups {
            group.parts.retain(|part| part.holder.rank != holder.rank);
        }
        self.groups.retain(|group| !group.parts.is_empty());
        let known = self.groups.iter().position(|group| group.encoded == schema);
        let mut group = match known {
            Some(index) => self.groups.swap_remove(index),
            None => Group::decode(schema).ok_or(BAD)?,
        };
        let fits = patterns.iter().map(Vec::len).eq(group.schema.pattern_lens.iter().copied())
            && group.first_boxes.last() == Some(&(digests.len() / 4));
        if fits {
            group.parts.push(Part { holder, base, patterns, digests: digests.into() });
        }
        if !group.parts.is_empty() {
            self.groups.push(group);
        }
        if fits { Ok(()) } else { Err(BAD) }
    }

    /// The sharding, or what is wrong with the parts.
    pub fn finish(mut self) -> Result<Sharding, String> {
        // The result must not depend on the order in which the parts came.
        for group in &mut self.groups {
            group.parts.sort_by_key(|part| part.holder);
        }
        self.groups.sort_by_key(Group::rank);
        let parts = || self.groups.iter().flat_map(|group| &group.parts);
        let base = parts().next().and_then(|first| first.base);
        let mut sharding = Sharding {
            publishers: parts().map(|part| part.holder).collect(),
            base: base.filter(|_| parts().all(|part| part.base == base)),
            ..Sharding::default()
        };
        sharding.publishers.sort();

        let tensors = self.mentions()?;
        let mut owners = IndexSet::new();
        let mut tilings = IndexMap::<_, Replicated, FixedState>::default();
        for (&name, mentions) in &tensors {
            let info = &self.entry(mentions[0]).info;
            let shape = Dims::from_slice(info.sliceable().shape());
            let patterns = mentions.iter().map(|&mention| (mention.0, self.entry(mention).pattern));
            let key = (shape, Mentions::from_iter(patterns));
            let tiling = match tilings.get_index_of(&key) {
                Some(tiling) => tiling,
                None => {
                    let tiles = self.tiles(name, &key.0, mentions)?;
                    let tiling =
                        self.tiling(&key.0, &tiles, mentions, &sharding.publishers, &mut owners);
                    sharding.tilings.push(tiling);
                    tilings
                        .insert_full(
                            key,
                            tiles.into_iter().filter(|(_, it)| it.len() > 1).collect(),
                        )
                        .0
                }
            };
            self.compare_replicas(name, mentions, &tilings[tiling])?;
            let same_as =
                self.original(mentions).and_then(|original| tensors.get_index_of(original));
            sharding.tensors.push(Published {
                name: name.into(),
                info: info.clone(),
                tiling,
                same_as,
            });
        }
        sharding.owners = owners.into_iter().collect();
        Ok(sharding)
    }

    fn entry(&self, (group, place): (usize, usize)) -> &Entry {
        &self.groups[group].schema.entries[place]
    }

    /// Every tensor, unless two ranks disagree on one.
    fn mentions(&self) -> Result<IndexMap<&str, Mentions, FixedState>, String> {
        let mut tensors = IndexMap::<&str, Mentions, FixedState>::default();
        for (number, group) in self.groups.iter().enumerate() {
            for (place, Entry { name, info, .. }) in group.schema.entries.iter().enumerate() {
                let mentions = tensors.entry(name).or_default();
                mentions.push((number, place));
                let first = &self.entry(mentions[0]).info;
                if first != info {
                    let (a, b) = (self.groups[mentions[0].0].rank(), group.rank());
                    return Err(format!("{name:?} is {first} on rank {a}, but {info} on rank {b}"));
                }
            }
        }
        Ok(tensors)
    }

    /// A tensor's distinct boxes with their copies, if they have each element once.
    fn tiles(
        &self,
        name: &str,
        shape: &[usize],
        mentions: &Mentions,
    ) -> Result<Replicated, String> {
        let mut tiles = IndexMap::<&Bounds, Vec<Replica>, FixedState>::default();
        for (mention, &(group, place)) in mentions.iter().enumerate() {
            let pattern = self.entry((group, place)).pattern;
            for (part, Part { patterns, .. }) in self.groups[group].parts.iter().enumerate() {
                for (place_in_pattern, bounds) in patterns[pattern].iter().enumerate() {
                    if !bounds.is_empty() {
                        tiles.entry(bounds).or_default().push(Replica {
                            mention,
                            part,
                            place_in_pattern,
                        });
                    }
                }
            }
        }
        let whole = Bounds::whole(shape);
        if let Some(outside) = tiles.keys().find(|bounds| !whole.contains(bounds)) {
            return Err(format!("the shard {outside} lies outside {name:?}"));
        }
        let mut tiles = Vec::from_iter(tiles.into_iter().map(|(bounds, it)| (bounds.clone(), it)));
        tiles.sort_by_key(|(bounds, _)| bounds.axes()[0].start);
        for (index, (bounds, replicas)) in tiles.iter().enumerate() {
            let is_near = |(other, _): &&(Bounds, _)| other.axes()[0].start < bounds.axes()[0].end;
            let mut near = tiles[index + 1..].iter().take_while(is_near);
            if let Some((other, others)) = near.find(|(other, _)| other.overlaps(bounds)) {
                let [a, b] = [replicas[0], others[0]].map(|it| self.part(mentions, it).holder.rank);
                return Err(format!(
                    "rank {a} publishes {bounds} of {name:?} and rank {b} {other}, which overlap \
                     but are not the same box"
                ));
            }
        }
        let published: usize = tiles.iter().map(|(bounds, _)| bounds.len()).sum();
        if published < whole.len() {
            let gap = find_gap(whole, tiles.iter().map(|(bounds, _)| bounds));
            return Err(format!(
                "no rank publishes {gap} of {name:?}. Do all name each other in `ranks`?"
            ));
        }
        Ok(tiles)
    }

    fn part(&self, mentions: &Mentions, replica: Replica) -> &Part {
        &self.groups[mentions[replica.mention].0].parts[replica.part]
    }

    fn tiling(
        &self,
        shape: &Dims<usize>,
        tiles: &Replicated,
        mentions: &Mentions,
        publishers: &[Holder],
        owner_sets: &mut IndexSet<Vec<usize>>,
    ) -> Tiling {
        let mut tiling = Tiling { shape: shape.clone(), tiles: Vec::new() };
        for (bounds, replicas) in tiles {
            let place = |&replica| {
                publishers.partition_point(|it| *it < self.part(mentions, replica).holder)
            };
            let mut owners = Vec::from_iter(replicas.iter().map(place));
            owners.sort_unstable();
            owners.dedup();
            tiling
                .tiles
                .push(Tile { bounds: bounds.clone(), owners: owner_sets.insert_full(owners).0 });
        }
        tiling
    }

    /// Readers take from any replica, so replicas that differ would give them a mixture.
    fn compare_replicas(
        &self,
        name: &str,
        mentions: &Mentions,
        tiles: &Replicated,
    ) -> Result<(), String> {
        let digest = |replica: Replica| {
            let (group, place) = mentions[replica.mention];
            let index = self.groups[group].first_boxes[place] + replica.place_in_pattern;
            self.part(mentions, replica).digests.as_chunks::<4>().0[index]
        };
        for (bounds, replicas) in tiles {
            let first = digest(replicas[0]);
            if let Some(&other) = replicas.iter().find(|&&other| digest(other) != first) {
                let [a, b] = [replicas[0], other].map(|it| self.part(mentions, it).holder.rank);
                return Err(format!(
                    "ranks {a} and {b} publish different values for {bounds} of {name:?}"
                ));
            }
        }
        Ok(())
    }

    /// The name of the tensor that this one is the same memory as, on every rank that has any of it.
    fn original(&self, mentions: &Mentions) -> Option<&str> {
        let original_in = |&(group, place): &(usize, usize)| {
            let same_as = self.entry((group, place)).same_as?;
            Some(&*self.entry((group, same_as)).name)
        };
        let has_elements = |&&(group, place): &&(usize, usize)| {
            let pattern = self.entry((group, place)).pattern;
            self.groups[group]
                .parts
                .iter()
                .flat_map(|it| &it.patterns[pattern])
                .any(|it| !it.is_empty())
        };
        let original = mentions.iter().find_map(original_in)?;
        let mut holders = mentions.iter().filter(has_elements);
        holders.all(|mention| original_in(mention) == Some(original)).then_some(original)
    }
}

/// A box of `whole` that none of `tiles` has. They must not overlap, and must leave one.
fn find_gap<'a>(whole: Bounds, tiles: impl Iterator<Item = &'a Bounds> + Clone) -> Bounds {
    let has_gap = |part: &Bounds| {
        let covered = tiles.clone().filter_map(|tile| tile.intersection(part));
        covered.map(|it| it.len()).sum::<usize>() < part.len()
    };
    let mut gap = whole;
    for tile in tiles.clone() {
        if let Some(covered) = tile.intersection(&gap) {
            gap = gap.without(&covered).into_iter().find(has_gap).expect("the tiles leave a gap");
        }
    }
    gap
}
