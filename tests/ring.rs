//! The request ring's own source, against a model, under real threads, and under loom.

#![allow(clippy::duplicate_mod, reason = "the one file is built on two kinds of atomic")]

use std::{collections::HashSet, sync::atomic::AtomicU64};

use proptest::{prelude::*, test_runner::RngSeed};
use ring::{Admission, Ring};

#[path = "../src/protocol/keyed/ring.rs"]
mod ring;

#[test]
fn the_last_100_000_ids_are_exact() {
    let ring: Ring = Ring::default();
    for id in (0..1_000_000).filter(|id| id % 3 != 0) {
        assert_eq!(ring.admit(id), Admission::Fresh);
    }
    for id in 900_000..1_000_000 {
        assert_eq!(
            ring.admit(id),
            if id % 3 == 0 { Admission::Fresh } else { Admission::Duplicate }
        );
    }
    assert!((0..850_000).all(|id| ring.admit(id) == Admission::Expired));
}

#[test]
fn laps_wrap_around() {
    let (ring, lap) = (Ring::<2>::default(), 64);
    let ids =
        [1 << 30, 1 << 31, 3 << 30, (1 << 32) - 1, 1 << 32, (1 << 32) + 1].map(|laps| laps * lap);
    assert!(ids.iter().all(|&id| ring.admit(id) == Admission::Fresh));
    assert_eq!(ring.admit(ids[3]), Admission::Expired);
    assert_eq!(ring.admit(ids[5]), Admission::Duplicate);
}

#[test]
fn each_id_goes_to_one_of_the_threads_that_race_for_it() {
    let ring: Ring = Ring::default();
    let race = || Vec::from_iter((0..100_000).filter(|&id| ring.admit(id) == Admission::Fresh));
    let mut won =
        std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(race)).map(|t| t.join().unwrap()))
            .concat();
    won.sort_unstable();
    assert!(won.into_iter().eq(0..100_000));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn it_agrees_with_a_set_unless_the_id_is_older_than_the_window(steps in prop::collection::vec(-150i64..160, 0..500)) {
        let (ring, mut seen) = (Ring::<4>::default(), HashSet::new());
        let (mut id, mut highest) = (0u64, 0);
        for step in steps {
            id = id.saturating_add_signed(step);
            highest = highest.max(id);
            match ring.admit(id) {
                Admission::Fresh => prop_assert!(seen.insert(id)),
                Admission::Duplicate => prop_assert!(seen.contains(&id)),
                Admission::Expired => prop_assert!(highest - id > 32 * 3),
            }
        }
    }
}

#[path = "../src/protocol/keyed"]
mod under_loom {
    use loom::sync::{Arc, atomic::AtomicU64};
    use ring::{Admission, Ring};

    mod ring;

    /// Checks every interleaving of one thread per id, on a ring of one word.
    fn race<const N: usize>(ids: [u64; N], check: fn([Admission; N], &Ring<1>)) {
        loom::model(move || {
            let ring = Arc::new(Ring::<1>::default());
            let threads = ids.map(|id| {
                let ring = ring.clone();
                loom::thread::spawn(move || ring.admit(id))
            });
            check(threads.map(|thread| thread.join().unwrap()), &ring);
        });
    }

    #[test]
    fn one_id_is_admitted_once_and_its_neighbour_is_not_lost() {
        race([5, 5, 6], |[a, b, neighbour], ring| {
            assert!((a == Admission::Fresh) != (b == Admission::Fresh));
            assert_eq!((neighbour, ring.admit(6)), (Admission::Fresh, Admission::Duplicate));
        });
    }

    #[test]
    fn a_new_lap_never_lets_an_old_id_in_twice() {
        race([5, 5, 37], |[a, b, newer], ring| {
            assert!(a != Admission::Fresh || b != Admission::Fresh);
            assert_eq!((newer, ring.admit(5)), (Admission::Fresh, Admission::Expired));
            assert_eq!(ring.admit(37), Admission::Duplicate);
        });
    }
}
