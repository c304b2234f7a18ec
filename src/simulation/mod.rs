//! Whole jobs on simulated rails. These add to the tests on real providers, and replace none.

#[path = "../bin/railcast/conformance/mod.rs"]
mod conformance;
mod faults;
mod peers;
mod planning;
mod scale;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::Duration,
};

use crate::{
    Config, Node, Provider, RailReport, Rank, Report,
    driver::Parts,
    join,
    join::JoinRole,
    memory::{Pool, PoolOptions},
    protocol::{Member, Members, RailCard, Roster},
    rail::{Rail, simulated::Network},
};

const PEER_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs the `usual` number of seeds, or those of `RAILCAST_TEST_SEEDS`, on all cores. Each core
/// has its own `state`.
fn for_each_seed<T>(usual: u64, state: fn() -> T, run: fn(u64, &T)) {
    let seeds = std::env::var("RAILCAST_TEST_SEEDS").unwrap_or(usual.to_string());
    let (first, end) = seeds.split_once("..").unwrap_or(("0", &seeds));
    let parse = |seed: &str| seed.trim().parse().expect("RAILCAST_TEST_SEEDS is N, or FIRST..END");
    let (next, end) = (AtomicU64::new(parse(first)), AtomicU64::new(parse(end)));
    let work = || {
        let state = state();
        while let seed = next.fetch_add(1, Relaxed)
            && seed < end.load(Relaxed)
        {
            if catch_unwind(AssertUnwindSafe(|| run(seed, &state))).is_err() {
                end.store(0, Relaxed);
                panic!("replay it with RAILCAST_TEST_SEEDS={seed}..{}", seed + 1);
            }
        }
    };
    let threads = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
}

/// The cards of `rank`'s rails, each on a NIC of its own.
fn cards(rank: Rank, rails: &[Box<dyn Rail>]) -> Vec<RailCard> {
    let mut cards = Vec::new();
    for (index, rail) in rails.iter().enumerate() {
        let nic = Some(format!("efa{rank:05}-{index}"));
        cards.push(join::card(&**rail, &RailReport { provider: Provider::Efa, nic, ip: None }));
    }
    cards
}

/// What each rank of a job would have after its join. Ranks have one to three rails.
fn joined(seed: u64, size: u32) -> Vec<Parts> {
    let network = Network::new(seed);
    let open = |rank| {
        (0..=(seed + u64::from(rank)) % 3).map(|_| Box::new(network.rail()) as Box<dyn Rail>)
    };
    let rails: Vec<Vec<_>> = (0..size).map(|rank: Rank| open(rank).collect()).collect();
    let member = |(rank, rails): (Rank, &Vec<Box<dyn Rail>>)| Member {
        incarnation: fastrand::Rng::with_seed(seed << 32 | u64::from(rank)).u64(..),
        host: u64::from(rank) / (1 + seed % 4),
        neighbourhood: rank.into(),
        rails: cards(rank, rails),
        peer_timeout: PEER_TIMEOUT,
        ..Member::default()
    };
    let members: Vec<_> = (0..).zip(&rails).map(member).collect();
    let parts = |(me, rails)| Parts {
        roster: Roster::of_job(me, (0..).zip(members.clone())),
        rails,
        pool: Pool::new(PoolOptions::default()),
        cpus: None,
        copiers: me as usize % 3,
    };
    (0..).zip(rails).map(parts).collect()
}

#[test]
fn the_simulated_rail_conforms() {
    for (seed, size) in [(1, 2), (2, 3), (3, 6)] {
        let run = |parts: Parts| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
            runtime.unwrap().block_on(async {
                let role = JoinRole::Founder(Members::new(&parts.roster, None, 0..size).unwrap());
                let config = Config::new().rank(0).world_size(size).addr("localhost:1");
                let settings = config.into_settings().unwrap().into();
                let node = Node::start(parts, Report::default(), settings, role).unwrap();
                conformance::run(&node, None, drop)
                    .await
                    .unwrap_or_else(|e| panic!("seed {seed}: {e:#}"));
                node.close().await.unwrap();
            });
        };
        std::thread::scope(|scope| {
            joined(seed, size).into_iter().for_each(|parts| _ = scope.spawn(move || run(parts)));
        });
    }
}
