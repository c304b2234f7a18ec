//! The ways in for the targets in `fuzz/`. Tests build them too, so that they keep working.

#[cfg(linux)]
pub use crate::rail::{fuzz_handshake as handshake, fuzz_ring as ring};
pub use crate::{feed::fuzz::feed, join::fuzz::join, protocol::fuzz_engine as engine};

/// `RAILCAST_TEST_INPUTS=1000000` tries more. It is far quicker than a fuzzer, though blind.
#[test]
fn random_input_breaks_no_target() {
    let inputs = std::env::var("RAILCAST_TEST_INPUTS").map_or(300, |count| count.parse().unwrap());
    let breaks_one = |&seed: &u64| {
        let mut random = fastrand::Rng::with_seed(seed);
        // Small numbers are the likeliest to be valid.
        let byte = |_| random.u8(..) >> random.u8(..=(seed % 2 * 7) as u8);
        let input = Vec::from_iter((0..seed % 300 * 2).map(byte));
        let outcome = std::panic::catch_unwind(|| {
            engine(&input);
            feed(&input);
            join(&input);
            #[cfg(linux)]
            [handshake, ring].iter().for_each(|target| target(&input));
        });
        outcome.is_err()
    };
    assert_eq!(Vec::from_iter((0..inputs).filter(breaks_one)), [0; 0], "these seeds fail");
}
