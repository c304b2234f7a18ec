//! Random operations and faults, on one thread and in virtual time, so that a seed replays.
//!
//! A `world` of `process`es makes the calls of `keyed`, `broadcasts`, `collectives`, `versions` and `pages`,
//! each of which checks its own results, while a `storm` does its worst. `contact` knows which errors
//! that accounts for, and `memory` watches what callers have got back. At last the faults heal,
//! and everything must end.
//!
//! `RAILCAST_TEST_SEEDS=100000` runs more seeds, and `RAILCAST_TEST_SEEDS=41..42` only that one.

mod broadcasts;
mod collectives;
mod contact;
mod keyed;
mod memory;
mod pages;
mod process;
mod storm;
mod versions;
mod world;

use std::sync::Arc;

use super::for_each_seed;
use crate::memory::{Pool, PoolOptions};
use world::{MAX_PROCESSES, World};

/// A pool for each process. One seed after another uses them, since fresh pages cost more than
/// all the rest.
fn pools() -> [Arc<Pool>; MAX_PROCESSES] {
    std::array::from_fn(|_| Pool::new(PoolOptions::default()))
}

#[test]
fn the_promises_hold_under_random_faults() {
    for_each_seed(2000, pools, |seed, pools| _ = World::new(seed, pools).run());
}

#[test]
fn a_seed_replays_whatever_ran_before_it() {
    let used = pools();
    for seed in 0..20 {
        assert_eq!(World::new(seed, &used).run(), World::new(seed, &pools()).run(), "seed {seed}");
    }
}
