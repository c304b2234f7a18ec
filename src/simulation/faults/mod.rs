//! Random operations and faults, on one thread and in virtual time, so that a seed replays.
//!
//! A `world` of `process`es makes the calls of `keyed`, `broadcasts`, `versions` and `pages`, each
//! of which checks its own results, while a `storm` does its worst. `contact` knows which errors
//! that accounts for, and `memory` watches what callers have got back. At last the faults heal,
//! and everything must end.
//!
//! `RAILCAST_TEST_SEEDS=100000` runs more seeds, and `RAILCAST_TEST_SEEDS=41..42` only that one.

mod broadcasts;
mod contact;
mod keyed;
mod memory;
mod pages;
mod process;
mod storm;
mod versions;
mod world;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use crate::memory::{Pool, PoolOptions};
use world::{MAX_PROCESSES, World};

/// A pool for each process. One seed after another uses them, since fresh pages cost more than
/// all the rest.
fn pools() -> [Arc<Pool>; MAX_PROCESSES] {
    std::array::from_fn(|_| Pool::new(PoolOptions::default()))
}

#[test]
fn the_promises_hold_under_random_faults() {
    let seeds = std::env::var("RAILCAST_TEST_SEEDS").unwrap_or("2000".into());
    let (first, end) = seeds.split_once("..").unwrap_or(("0", &seeds));
    let parse = |seed: &str| seed.trim().parse().expect("RAILCAST_TEST_SEEDS is N, or FIRST..END");
    let (next, end) = (AtomicU64::new(parse(first)), AtomicU64::new(parse(end)));
    let work = || {
        let pools = pools();
        while let seed = next.fetch_add(1, Relaxed)
            && seed < end.load(Relaxed)
        {
            if catch_unwind(AssertUnwindSafe(|| World::new(seed, &pools).run())).is_err() {
                end.store(0, Relaxed);
                panic!("replay it with RAILCAST_TEST_SEEDS={seed}..{}", seed + 1);
            }
        }
    };
    let threads = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
}

#[test]
fn a_seed_replays_whatever_ran_before_it() {
    let used = pools();
    for seed in 0..20 {
        assert_eq!(World::new(seed, &used).run(), World::new(seed, &pools()).run(), "seed {seed}");
    }
}
