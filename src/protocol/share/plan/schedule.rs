//! In what order a fetcher asks for the pieces that it needs, and whom it asks.
//!
//! All fetchers go through a version in one order, whatever their shards, so a relay has a piece
//! shortly before the next reader wants it. That order advances through every publisher's boxes at
//! once, so that none is idle. Pieces are made only as they are due.

use std::collections::{BTreeMap, VecDeque};

use foldhash::fast::FixedState;
use indexmap::{IndexMap, IndexSet};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::sharding::{Sharding, Tile};
use crate::{
    DType, Error, Rank,
    protocol::{
        Roster,
        wire::{frame::Violation, versions::Holder},
    },
    tensor::shard::{Bounds, CELL, Grid},
};

/// A relay passes on whole chunks, so a fetch between hosts has about this many, and a pipeline
/// fills quickly. Within a host, long ones save more than that.
const CHUNKS: usize = 512;
/// The most bytes and pieces in a chunk.
pub(crate) const CHUNK_LEN: usize = 8 * CELL;
pub(crate) const CHUNK_PIECES: usize = 1024;
/// The most chunks that a round is to fill, which bounds the time that it takes to plan.
const LANES: usize = 16;
/// The position of the end of the order.
const END: u128 = 1 << 48;

/// A box that a fetcher needs of the tensor at a place in the sharding.
pub(crate) struct Need {
    pub tensor: usize,
    pub bounds: Bounds,
    /// The type that it travels in.
    pub dtype: DType,
}

/// A fetcher's needs as others are told them.
#[derive(Default, Serialize, Deserialize)]
struct Offer {
    is_delta: bool,
    boxes: Vec<(Bounds, DType)>,
    /// Tensors in order, each with the place of a box.
    needs: Vec<(u32, u32)>,
}

/// Pieces with the same sources. Each is a box within one cell, with the place of its need.
pub(crate) struct Chunk {
    pub pieces: Vec<(usize, Bounds)>,
    pub len: usize,
    pub is_delta: bool,
    route: Route,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Route {
    /// Its place among the sources.
    relay: Option<usize>,
    owners: usize,
}

/// The publishers come first, and then the relays.
struct Source {
    holder: Holder,
    distance: Distance,
    health: Health,
    /// Chunks under way.
    load: usize,
    /// How many it has been asked for.
    turns: usize,
    offer: Offer,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Distance {
    Here,
    SameHost,
    Remote,
}

enum Health {
    Good,
    /// It is asked only for what nobody else has.
    Stalled,
    Failed(Error),
}

/// What remains of one need within one tile.
struct Fragment {
    need: usize,
    tile: usize,
    bounds: Bounds,
    next: Bounds,
}

/// A need that has been begun.
struct Begun {
    grid: Grid,
    /// The relays that have some of it, each with the place of that box in its offer.
    relays: SmallVec<[(usize, usize); 2]>,
}

pub(crate) struct Schedule {
    me: Rank,
    sharding: Sharding,
    needs: Vec<Need>,
    /// What we relay, unless that is what we need.
    offered: Option<Vec<Need>>,
    is_delta: bool,
    chunk_len: usize,
    /// By tensor, how many before it have its tiling. And by tiling, how many have that in all.
    places: Vec<usize>,
    counts: Vec<usize>,
    sources: Vec<Source>,
    /// Of the nearest in each set of owners.
    distances: Vec<Distance>,

    /// Needs that have not been begun, with their positions. The next is last.
    upcoming: Vec<(u64, usize)>,
    begun: Vec<Option<Begun>>,
    /// By position, and then by age.
    fragments: BTreeMap<(u64, u64), Fragment>,
    inserted: u64,
    ready: VecDeque<Chunk>,
}

impl Schedule {
    /// With `is_delta`, the destination holds the version's base.
    pub fn new(sharding: Sharding, needs: Vec<Need>, is_delta: bool, roster: &Roster) -> Self {
        let (mut counts, mut places) = (vec![0; sharding.tilings.len()], Vec::new());
        for tensor in &sharding.tensors {
            places.push(counts[tensor.tiling]);
            counts[tensor.tiling] += 1;
        }
        let sources = Vec::from_iter(sharding.publishers.iter().map(|&it| Source::new(it, roster)));
        let nearest =
            |owners: &Vec<usize>| owners.iter().map(|&owner| sources[owner].distance).min();
        let len = needs.iter().fold(0, |len: usize, it| len.saturating_add(it.len_of(&it.bounds)));
        let is_on_one_host = sources.iter().all(|source| source.distance < Distance::Remote);
        let mut this = Self {
            me: roster.me,
            offered: None,
            is_delta,
            chunk_len: if is_on_one_host {
                CHUNK_LEN
            } else {
                (len / CHUNKS).clamp(CELL, CHUNK_LEN)
            },
            places,
            counts,
            distances: sharding.owners.iter().filter_map(nearest).collect(),
            sources,
            upcoming: Vec::new(),
            begun: needs.iter().map(|_| None).collect(),
            fragments: BTreeMap::new(),
            inserted: 0,
            ready: VecDeque::new(),
            sharding,
            needs,
        };
        this.upcoming =
            this.needs.iter().map(|need| this.position(need.tensor, 0, 1)).zip(0..).collect();
        this.upcoming.sort_unstable_by(|a, b| b.cmp(a));
        this
    }

    pub fn offering(self, offered: Option<Vec<Need>>) -> Self {
        Self { offered, ..self }
    }

    pub fn need(&self, place: usize) -> (&str, &Need) {
        let need = &self.needs[place];
        (&self.sharding.tensors[need.tensor].name, need)
    }

    /// Our needs, for those that we may relay to. They are equal for fetchers that need the same.
    pub fn encode_offer(&self) -> Vec<u8> {
        let mut needs = Vec::from_iter(self.offered.as_ref().unwrap_or(&self.needs));
        needs.sort_by_key(|need| need.tensor);
        let (mut boxes, mut offer) = (IndexSet::<_, FixedState>::default(), Offer::default());
        for Need { tensor, bounds, dtype } in needs {
            offer.needs.push((*tensor as u32, boxes.insert_full((bounds, *dtype)).0 as u32));
        }
        offer.boxes = boxes.into_iter().map(|(bounds, dtype)| (bounds.clone(), dtype)).collect();
        offer.is_delta = self.is_delta;
        postcard::to_stdvec(&offer).expect("a vector can grow")
    }

    /// Takes the relays in order of preference, and their offers one after another.
    pub fn add_relays(
        &mut self,
        relays: &[Holder],
        mut offers: &[u8],
        roster: &Roster,
    ) -> Result<(), Violation> {
        for &relay in relays {
            let (offer, rest) =
                postcard::take_from_bytes::<Offer>(offers).or(Err("a bad offer"))?;
            offers = rest;
            let source = Source { offer, ..Source::new(relay, roster) };
            // One that has no changes to send would send everything.
            if source.offer.is_delta || !self.is_delta || source.distance < Distance::Remote {
                self.sources.push(source);
            }
        }
        Ok(())
    }

    pub fn holder(&self, source: usize) -> Holder {
        self.sources[source].holder
    }

    /// The next chunk and its source, if any is left. It fails if nobody can supply that.
    pub fn next(&mut self) -> Result<Option<(Chunk, usize)>, Error> {
        loop {
            if self.ready.is_empty() {
                self.plan_round();
            }
            let Some(chunk) = self.ready.pop_front() else { return Ok(None) };
            let source = match chunk.route.relay {
                Some(relay) if self.sources[relay].is_good() => relay,
                Some(_) => {
                    self.reroute(chunk);
                    continue;
                }
                None => self.choose_owner(chunk.route.owners)?,
            };
            self.engage(source);
            return Ok(Some((chunk, source)));
        }
    }

    /// A chunk is now under way from `source`.
    pub fn engage(&mut self, source: usize) {
        self.sources[source].load += 1;
        self.sources[source].turns += 1;
    }

    /// A chunk is no longer under way from `source`.
    pub fn settle(&mut self, source: usize) {
        self.sources[source].load -= 1;
    }

    /// Has a chunk asked for again, before any other.
    pub fn retry(&mut self, chunk: Chunk) {
        self.ready.push_front(chunk);
    }

    pub fn fail(&mut self, source: usize, error: Error) {
        self.sources[source].health = Health::Failed(error);
    }

    pub fn fail_rank(&mut self, rank: Rank, error: &Error) {
        for source in self.sources.iter_mut().filter(|source| source.holder.rank == rank) {
            source.health = Health::Failed(error.clone());
        }
    }

    /// Notes that `source` does not answer, and says whether another is a better hope for `chunk`.
    pub fn stall(&mut self, source: usize, chunk: &Chunk) -> bool {
        if self.sources[source].is_good() {
            self.sources[source].health = Health::Stalled;
        }
        let is_better = |&owner: &usize| match self.sources[owner].health {
            Health::Good => true,
            Health::Stalled => chunk.route.relay.is_some(),
            Health::Failed(_) => false,
        };
        self.sharding.owners[chunk.route.owners].iter().any(is_better)
    }

    /// The sources that could supply `chunk` in place of its relay, in order of preference. With
    /// `is_as_near`, none is further away than that.
    pub fn rivals(&self, chunk: &Chunk, is_as_near: bool) -> Vec<usize> {
        let Some(relay) = chunk.route.relay else { return Vec::new() };
        let has_it = |&source: &usize| {
            chunk.pieces.iter().all(|(need, piece)| {
                let mut relays = self.begun[*need].iter().flat_map(|begun| &begun.relays);
                relays.any(|&(other, place)| {
                    other == source && self.sources[other].offer.boxes[place].0.contains(piece)
                })
            })
        };
        let mut rivals = Vec::from_iter((relay + 1..self.sources.len()).filter(has_it));
        rivals.extend(self.choose_owner(chunk.route.owners));
        rivals.retain(|&rival| {
            let rival = &self.sources[rival];
            rival.is_good() && (!is_as_near || rival.distance <= self.sources[relay].distance)
        });
        rivals
    }

    /// The nearest replica that has the least to do for us. Fetchers start at different ones.
    fn choose_owner(&self, owners: usize) -> Result<usize, Error> {
        let owners = &self.sharding.owners[owners];
        let rotated = owners.iter().cycle().skip(self.me as usize % owners.len());
        let best = rotated.take(owners.len()).min_by_key(|&&owner| {
            let source = &self.sources[owner];
            let is_failed = matches!(source.health, Health::Failed(_));
            (is_failed, !source.is_good(), source.distance, source.load, source.turns)
        });
        let best = *best.expect("every tile has an owner");
        match &self.sources[best].health {
            Health::Failed(error) => Err(error.clone()),
            Health::Good | Health::Stalled => Ok(best),
        }
    }

    /// Where in the order a tensor is, after `done` of the `rows` of a tile.
    fn position(&self, tensor: usize, done: usize, rows: usize) -> u64 {
        let count = self.counts[self.sharding.tensors[tensor].tiling] as u128;
        ((self.places[tensor] as u128 * END + done as u128 * END / rows as u128) / count) as u64
    }

    /// Makes chunks of the next pieces: about one for each publisher. None waits for a later round
    /// to fill it, or whoever reads from us would wait too.
    fn plan_round(&mut self) {
        let lanes = self.sharding.publishers.len().min(LANES);
        let (mut round, mut len) = (Round::default(), 0);
        let mut pieces = 0;
        while len < lanes * self.chunk_len
            && pieces < LANES * CHUNK_PIECES
            && let Some(mut fragment) = self.next_fragment()
        {
            // A fragment's turn lasts for a chunk, so that its holder can serve that in one piece.
            let (need, turn_end) = (fragment.need, len + self.chunk_len);
            let owners = self.tiles(need)[fragment.tile].owners;
            let grid = &self.begun[need].as_ref().expect("it has fragments").grid;
            let mut next = Some(fragment.next);
            while let Some(piece) = next.take_if(|it| len + self.needs[need].len_of(it) <= turn_end)
            {
                next = grid.next(&fragment.bounds, &piece);
                len += self.needs[need].len_of(&piece);
                pieces += 1;
                self.route(need, owners, piece, &mut round);
            }
            if let Some(next) = next {
                fragment.next = next;
                self.insert(fragment);
            }
        }
        self.ready.extend(round.into_chunks());
    }

    fn reroute(&mut self, chunk: Chunk) {
        let mut round = Round::default();
        for (need, piece) in chunk.pieces {
            self.route(need, chunk.route.owners, piece, &mut round);
        }
        for chunk in round.into_chunks() {
            self.ready.push_front(chunk);
        }
    }

    fn next_fragment(&mut self) -> Option<Fragment> {
        while let Some(&(position, need)) = self.upcoming.last()
            && self.fragments.first_key_value().is_none_or(|(first, _)| position <= first.0)
        {
            self.upcoming.pop();
            self.begin(need);
        }
        self.fragments.pop_first().map(|(_, fragment)| fragment)
    }

    fn tiles(&self, need: usize) -> &[Tile] {
        &self.sharding.tilings[self.sharding.tensors[self.needs[need].tensor].tiling].tiles
    }

    fn insert(&mut self, fragment: Fragment) {
        let rows = &self.tiles(fragment.need)[fragment.tile].bounds.axes()[0];
        let done = fragment.next.axes()[0].start - rows.start;
        let position = self.position(self.needs[fragment.need].tensor, done, rows.len());
        self.inserted += 1;
        self.fragments.insert((position, self.inserted), fragment);
    }

    fn begin(&mut self, need: usize) {
        let Need { tensor, bounds, dtype } = &self.needs[need];
        let whole = self.sharding.tensors[*tensor].info.sliceable();
        let mut relays = SmallVec::new();
        for (relay, Source { offer, .. }) in
            self.sources.iter().enumerate().skip(self.sharding.publishers.len())
        {
            for (place, theirs, their_dtype) in offer.boxes_of(*tensor) {
                // What has been rounded to one type cannot be rounded to another.
                let is_faithful = their_dtype == *dtype || their_dtype == whole.dtype();
                if is_faithful && theirs.overlaps(bounds) {
                    relays.push((relay, place));
                }
            }
        }
        let (grid, mut fragments) = (Grid::of(&whole), Vec::new());
        for (tile, described) in self.tiles(need).iter().enumerate() {
            if let Some(bounds) = described.bounds.intersection(bounds) {
                fragments.push(Fragment { need, tile, next: grid.first(&bounds), bounds });
            }
        }
        self.begun[need] = Some(Begun { grid, relays });
        for fragment in fragments {
            self.insert(fragment);
        }
    }

    /// Gives each part of a piece to the first relay that has it, and the rest to its owners.
    fn route(&self, need: usize, owners: usize, piece: Bounds, round: &mut Round) {
        let owner_distance = self.distances[owners];
        let mut parts: SmallVec<[Bounds; 1]> = [piece].into();
        for &(relay, place) in &self.begun[need].as_ref().expect("it has pieces").relays {
            let source = &self.sources[relay];
            if !source.is_good() || source.distance > owner_distance {
                continue;
            }
            for part in std::mem::take(&mut parts) {
                let Some(shared) = part.intersection(&source.offer.boxes[place].0) else {
                    parts.push(part);
                    continue;
                };
                parts.extend(part.without(&shared));
                self.add_piece(Route { relay: Some(relay), owners }, need, shared, round);
            }
        }
        for part in parts {
            self.add_piece(Route { relay: None, owners }, need, part, round);
        }
    }

    fn add_piece(&self, route: Route, need: usize, piece: Bounds, round: &mut Round) {
        let len = self.needs[need].len_of(&piece);
        let new = || Chunk { pieces: Vec::new(), len: 0, is_delta: self.is_delta, route };
        let chunk = round.open.entry(route).or_insert_with(new);
        if chunk.len + len > self.chunk_len || chunk.pieces.len() == CHUNK_PIECES {
            round.full.push(std::mem::replace(chunk, new()));
        }
        chunk.pieces.push((need, piece));
        chunk.len += len;
    }
}

impl Chunk {
    pub fn relay(&self) -> Option<usize> {
        self.route.relay
    }
}

/// Chunks that are being made.
#[derive(Default)]
struct Round {
    full: Vec<Chunk>,
    open: IndexMap<Route, Chunk, FixedState>,
}

impl Round {
    fn into_chunks(self) -> impl Iterator<Item = Chunk> {
        self.full.into_iter().chain(self.open.into_values())
    }
}

impl Need {
    /// The bytes that travel for a part of it.
    pub fn len_of(&self, part: &Bounds) -> usize {
        part.len() * self.dtype.width()
    }
}

impl Source {
    fn new(holder: Holder, roster: &Roster) -> Self {
        let host = roster.get(holder.rank).map(|member| member.host);
        let distance = if holder.rank == roster.me {
            Distance::Here
        } else if host == Some(roster.member(roster.me).host) {
            Distance::SameHost
        } else {
            Distance::Remote
        };
        Self { holder, distance, health: Health::Good, load: 0, turns: 0, offer: Offer::default() }
    }

    fn is_good(&self) -> bool {
        matches!(self.health, Health::Good)
    }
}

impl Offer {
    /// Each with its place.
    fn boxes_of(&self, tensor: usize) -> impl Iterator<Item = (usize, &Bounds, DType)> {
        let first = self.needs.partition_point(|&(theirs, _)| (theirs as usize) < tensor);
        let needs =
            self.needs[first..].iter().take_while(move |(theirs, _)| *theirs as usize == tensor);
        needs.filter_map(|&(_, place)| {
            let (bounds, dtype) = self.boxes.get(place as usize)?;
            Some((place as usize, bounds, *dtype))
        })
    }
}
