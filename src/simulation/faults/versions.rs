//! Versions: a fetch gets its box of the very version that it names, from whoever holds that.
//!
//! A version is one matrix, which one to three ranks publish whole, as replicas, or in rows or
//! columns. Fetchers want all of it or a few boxes that they share, and may hold the one before.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

use super::{
    process::{Process, Task},
    world::World,
};
use crate::{
    DType, Error, Rank, Shard, Tensor, TensorInfo, TensorSet,
    protocol::{FetchRequest, Lease, Outcome, PublishRequest, Returned, Wanted},
    tensor::shard::{Publication, Snapshot},
};

const COORDINATOR: Rank = 0;
pub const NAME: &str = "weights";
const COLUMNS: usize = 6;

/// Rows, and then columns.
pub type Area = [Range<usize>; 2];

/// What a world's publishers have agreed on.
#[derive(Default)]
pub struct Versions {
    rows: usize,
    /// By rank, from the coordinator on.
    parts: Vec<Area>,
    is_delta: bool,
    /// By rank, how many versions it has published.
    published: HashMap<Rank, u64>,
    /// The versions whose memory a publisher may have used again.
    ended: HashSet<u64>,
}

impl Versions {
    pub fn new(size: u32, die: &mut fastrand::Rng) -> Self {
        // The longest has two cells.
        let rows = die.choice([3, 400, 900, 900, 6000]).unwrap();
        let (count, axis) = (die.usize(1..=3.min(size as usize)), die.usize(..2));
        let cuts = die.usize(1..=count);
        let part = |rank: usize| {
            let mut area = [0..rows, 0..COLUMNS];
            let len = area[axis].end;
            area[axis] = rank % cuts * len / cuts..(rank % cuts + 1) * len / cuts;
            area
        };
        Self {
            rows,
            parts: (0..count).map(part).collect(),
            is_delta: die.bool(),
            ..Self::default()
        }
    }

    pub fn note_end(&mut self, rank: Rank, lease: &Lease) {
        if self.publishers().contains(&rank) {
            self.ended.insert(lease.version);
        }
    }

    fn publishers(&self) -> Range<Rank> {
        0..self.parts.len() as Rank
    }
}

/// Each version changes one element in sixteen.
fn values(version: u64, [rows, columns]: &Area) -> impl Iterator<Item = u64> {
    let places = rows.clone().flat_map(|row| columns.clone().map(move |it| row * COLUMNS + it));
    places.map(move |place| ((version + place as u64) / 16) << 32 | place as u64)
}

fn matrix(version: u64, area: &Area, process: &Process) -> Tensor {
    let info = TensorInfo::new(DType::U64, &area.clone().map(|axis| axis.len())).unwrap();
    let mut tensor = Tensor::pooled(&process.pool, info).unwrap();
    for (element, value) in tensor.as_mut_slice().unwrap().iter_mut().zip(values(version, area)) {
        *element = value;
    }
    tensor
}

fn shard_at(area: &Area) -> Shard {
    Shard::at(&[area[0].start, area[1].start])
}

impl World {
    pub fn publish(&mut self, process: &mut Process) {
        let Versions { rows, parts, is_delta, published, .. } = &self.versions;
        let Some(area) = parts.get(process.rank as usize) else { return };
        let count = |rank| published.get(&rank).copied().unwrap_or(0);
        let number = count(process.rank);
        if self.versions.publishers().any(|rank| count(rank) + 1 < number) {
            return;
        }
        let set = TensorSet::from([("w", matrix(number, area, process))]);
        let shards = HashMap::from([("w".into(), shard_at(area).within(&[*rows, COLUMNS]))]);
        let base = process.engine.base(NAME);
        let snapshot =
            Snapshot { pool: &process.pool, dtype: None, base: base.as_ref().map(|it| &*it.store) };
        let publication = Publication::new(set, &shards, is_delta.then_some(snapshot)).unwrap();
        let ranks = self.versions.publishers().collect();
        let request = PublishRequest::new(publication, ranks, base.map(|it| it.version), *is_delta);
        match process.engine.publish(NAME, number, request.unwrap()) {
            Ok(lease) => process.leases.push(lease),
            Err(error) => return self.check_error(process, &error),
        }
        self.versions.published.insert(process.rank, number + 1);
    }

    pub fn fetch(&mut self, process: &mut Process) {
        let counts = self.versions.publishers().map(|rank| self.versions.published.get(&rank));
        let Some(latest) = counts.min().flatten().map(|count| count - 1) else { return };
        let rows = self.versions.rows;
        let areas = [
            [0..rows, 0..COLUMNS],
            [0..rows, 0..3],
            [rows / 3..rows, 0..COLUMNS],
            [0..rows / 2, 1..5],
        ];
        let area = self.die.choice(areas.clone()).unwrap();
        let mut request =
            FetchRequest { wanted: Wanted::Exactly(latest), ..FetchRequest::default() };
        let mut into = None;
        if area != areas[0] || self.die.bool() {
            // Now and then it does not hold the base that it claims.
            let held = if self.die.u8(..4) > 0 { latest.saturating_sub(1) } else { latest + 5 };
            request.base = latest.checked_sub(1);
            request.shards.insert("w".into(), shard_at(&area));
            into = Some(TensorSet::from([("w", matrix(held, &area, process))]));
        }
        match process.engine.fetch(NAME, request, &mut into, false) {
            Ok(handle) => process.wait_for(handle, Task::Fetch(latest, area), None),
            Err(error) => self.check_error(process, &error),
        }
    }

    pub fn end_a_lease(&mut self, process: &mut Process) {
        // Publishers mostly keep their latest, so that there is something to fetch.
        let is_publisher = self.versions.publishers().contains(&process.rank);
        let kept = if is_publisher && self.die.u8(..8) > 0 { 3 } else { 0 };
        let Some(index) = self.die.choice(0..process.leases.len().saturating_sub(kept)) else {
            return;
        };
        let lease = process.leases.remove(index);
        self.versions.note_end(process.rank, &lease);
        self.memory.take_back_when_free(lease.tensors["w"].clone());
        if self.die.bool() {
            process.engine.release_version(lease);
        } else {
            let handle = process.engine.withdraw(lease);
            process.wait_for(handle, Task::Withdraw, None);
        }
    }

    /// Whether every call has ended that must. A fetch that never heard of its coordinator waits
    /// for another. One whose publisher has been replaced may wait for that to publish.
    pub fn are_versions_drained(&self, process: &Process) -> bool {
        let is_replaced = |rank: Rank| self.latest(rank) != rank as usize;
        let may_wait = self.contact.may_have_lost(process, COORDINATOR)
            || self.versions.publishers().any(is_replaced);
        !process.tasks().any(|task| match task {
            Task::Fetch(..) => !may_wait,
            _ => matches!(task, Task::Withdraw),
        })
    }

    pub fn check_fetch(
        &mut self,
        process: &mut Process,
        number: u64,
        area: &Area,
        outcome: Outcome,
    ) {
        let (result, returned) = outcome.unpack();
        let is_publisher = |peer| self.versions.publishers().contains(peer);
        match (result, returned) {
            (Ok(()), Returned::Version(lease)) => {
                let elements = lease.tensors["w"].as_slice::<u64>().unwrap();
                assert!(
                    elements.iter().copied().eq(values(number, area)),
                    "wrong bytes were delivered"
                );
                process.leases.push(*lease);
            }
            (Ok(()), _) => panic!("a fetch has succeeded with no version"),
            (Err(error), returned) => {
                match &error {
                    // It was withdrawn before the fetch, or during it.
                    Error::NoSuchVersion { .. } => {}
                    Error::Corrupt if self.versions.ended.contains(&number) => {}
                    Error::PeerFailed { peer, .. } if is_publisher(peer) => {}
                    // The coordinator has lost a publisher that we may not have.
                    Error::PeerLost { peer, .. }
                        if is_publisher(peer) && self.has_coordinator_lost(*peer) => {}
                    _ => self.check_error(process, &error),
                }
                self.memory.take_back_set(returned);
            }
        }
    }

    fn has_coordinator_lost(&self, peer: Rank) -> bool {
        self.processes[COORDINATOR as usize]
            .as_ref()
            .is_none_or(|it| self.contact.may_have_lost(it, peer))
    }

    pub fn check_withdrawal(&mut self, outcome: Outcome) {
        let is_returned =
            matches!(outcome.unpack(), (Ok(()), Returned::Set(set)) if set.len() == 1);
        assert!(is_returned, "a withdrawal has not returned its tensors");
    }
}
