//! Plans for versions that are too large to move here. The planner is the real one.

use std::time::{Duration, Instant};

use indexmap::IndexMap;
use memmap2::MmapOptions;

use crate::{
    DType, Rank, Shard, Tensor, TensorInfo, TensorSet,
    memory::{Pool, PoolOptions},
    protocol::{
        FetchRequest, Member, Roster,
        planning::{Assembly, Holder, Schedule, Sharding, Swarm, encode_part},
    },
    tensor::shard::{Bounds, Described},
};

/// An expert's three matrices, each with the axis that tensor parallelism cuts.
const MATRICES: [(&str, [usize; 2], usize); 3] =
    [("gate", [2048, 7168], 0), ("up", [2048, 7168], 0), ("down", [7168, 2048], 1)];
const RANKS_PER_HOST: Rank = 8;

/// Every publisher has some rows of every tensor, as under FSDP. Fetchers divide the experts among
/// groups, and cut each expert within its group.
#[derive(Clone, Copy)]
struct Job {
    tensors: usize,
    publishers: Rank,
    fetchers: Rank,
    tensor_parallelism: Rank,
}

/// How long each step has taken one rank, and what the last fetcher's plan comes to.
#[derive(Debug, Default)]
struct Planned {
    publisher: Duration,
    coordinator: Duration,
    fetcher: Duration,
    /// Making all its chunks, which a real fetch does as they fall due.
    chunking: Duration,
    pieces: usize,
    bytes: usize,
    needed_bytes: usize,
    sharding_len: usize,
}

fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let (start, result) = (Instant::now(), work());
    *total += start.elapsed();
    result
}

impl Job {
    /// Each with its name, its expert, its shape and its axis.
    fn matrices(self) -> impl Iterator<Item = (String, usize, [usize; 2], usize)> {
        (0..self.tensors).map(|index| {
            let (expert, (matrix, shape, axis)) = (index / 3, MATRICES[index % 3]);
            let name = format!(
                "model.layers.{}.mlp.experts.{}.{matrix}_proj.weight",
                expert / 384,
                expert % 384
            );
            (name, expert, shape, axis)
        })
    }

    fn roster(self, me: Rank) -> Roster {
        let member = |rank: Rank| {
            (rank, Member { host: (rank / RANKS_PER_HOST).into(), ..Member::default() })
        };
        Roster::of_job(me, (0..self.publishers + self.fetchers).map(member))
    }

    fn assemble(self, planned: &mut Planned) -> Vec<u8> {
        let described = |(name, _, shape, _): (String, usize, [usize; 2], usize)| {
            let whole = TensorInfo::new(DType::BF16, &shape).unwrap();
            (name, Described { whole, boxes: Vec::new(), same_as: None })
        };
        let mut tensors: IndexMap<_, _> = self.matrices().map(described).collect();
        let mut assembly = Assembly::default();
        for rank in 0..self.publishers {
            for Described { whole, boxes, .. } in tensors.values_mut() {
                let [rows, columns] =
                    [whole.shape()[0] / self.publishers as usize, whole.shape()[1]];
                boxes.clear();
                boxes.push((Bounds::at(&[rank as usize * rows, 0], &[rows, columns]), rank));
            }
            let part = timed(&mut planned.publisher, || encode_part(&tensors, None).unwrap());
            timed(&mut planned.coordinator, || {
                assembly.add(Holder { rank, holding: 0 }, &part).unwrap()
            });
        }
        planned.publisher /= self.publishers;
        timed(&mut planned.coordinator, || assembly.finish().unwrap().encode())
    }

    /// Views of pages that are never touched, and so take no memory.
    fn shards(self, fetcher: Rank) -> (TensorSet, FetchRequest) {
        let (ways, groups) =
            (self.tensor_parallelism as usize, (self.fetchers / self.tensor_parallelism) as usize);
        let (group, place) = (fetcher as usize / ways, fetcher as usize % ways);
        let len = 2048 * 7168 / ways;
        let count = (self.tensors / 3).div_ceil(groups) * 3 + 3;
        let pages = MmapOptions::new().len(2 * len * count).no_reserve_swap().map_anon().unwrap();
        let memory = Tensor::from_owner_mut(pages, DType::BF16, &[count, len]).unwrap();
        let (mut tensors, mut request) = (TensorSet::new(), FetchRequest::default());
        for (name, _, mut shape, axis) in
            self.matrices().filter(|(_, expert, ..)| expert % groups == group)
        {
            let mut offset = [0, 0];
            shape[axis] /= ways;
            offset[axis] = place * shape[axis];
            let row = memory.clone().narrow(0, tensors.len()..tensors.len() + 1).unwrap();
            request.shards.insert(name.clone(), Shard::at(&offset));
            tensors.insert(name, row.reshape(&shape).unwrap());
        }
        (tensors, request)
    }

    /// Only the last two hosts' fetchers plan, since none is given more relays than that.
    fn plan(self) -> Planned {
        let (mut planned, mut swarm) = (Planned::default(), Swarm::default());
        let (sharding, pool) = (self.assemble(&mut planned), Pool::new(PoolOptions::default()));
        planned.sharding_len = sharding.len();
        let mut last = None;
        for fetcher in self.fetchers.saturating_sub(2 * RANKS_PER_HOST)..self.fetchers {
            let (rank, (tensors, request)) = (self.publishers + fetcher, self.shards(fetcher));
            let roster = self.roster(rank);
            planned.fetcher = Duration::ZERO;
            planned.needed_bytes = tensors.byte_len();
            let (mut schedule, offer) = timed(&mut planned.fetcher, || {
                let sharding = Sharding::decode(&sharding).unwrap();
                let needs = request.place(Some(&tensors), &sharding, 0, &pool).unwrap().needs;
                let schedule = Schedule::new(sharding, needs, false, &roster);
                let offer = schedule.encode_offer();
                (schedule, offer)
            });
            let offered = timed(&mut planned.coordinator, || {
                swarm.join(Holder { rank, holding: 0 }, &offer, None, &roster)
            });
            let (relays, offers): (Vec<_>, Vec<_>) = offered.into_iter().unzip();
            timed(&mut planned.fetcher, || {
                schedule.add_relays(&relays, &offers.concat(), &roster).unwrap()
            });
            last = Some(schedule);
        }
        let mut schedule = last.unwrap();
        timed(&mut planned.chunking, || {
            while let Some((chunk, source)) = schedule.next().unwrap() {
                schedule.settle(source);
                planned.pieces += chunk.pieces.len();
                planned.bytes += chunk.len;
            }
        });
        planned
    }
}

#[test]
fn a_fetcher_asks_for_just_its_bytes_and_is_told_no_more_for_more_publishers() {
    let plan =
        |publishers| Job { tensors: 600, publishers, fetchers: 16, tensor_parallelism: 8 }.plan();
    let (few, many) = (plan(4), plan(256));
    assert_eq!([few.bytes, many.bytes], [few.needed_bytes; 2]);
    assert!(many.sharding_len < few.sharding_len * 5 / 4, "{many:?}");
}

/// `cargo test --release --lib time_the_planner -- --ignored --nocapture`
#[test]
#[ignore = "it is a benchmark"]
fn time_the_planner() {
    for (tensors, tensor_parallelism) in
        [(7_000, 8), (70_000, 8), (700_000, 8), (70_000, 1), (70_000, 128)]
    {
        let planned = Job { tensors, publishers: 256, fetchers: 128, tensor_parallelism }.plan();
        println!("{tensors} tensors, cut {tensor_parallelism} ways: {planned:.1?}");
        assert_eq!(planned.bytes, planned.needed_bytes);
    }
}
