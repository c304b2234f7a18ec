//! The ways in for the targets in `fuzz/`. Tests build them too, so that they keep working.

#[cfg(target_os = "linux")]
pub use crate::rail::fuzz_handshake as handshake;
pub use crate::{bootstrap::fuzz::join, protocol::fuzz_engine as engine};

#[test]
fn random_input_breaks_no_target() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        // Small numbers are the likeliest to be valid.
        let byte = |_| random.u8(..) >> random.u8(..8);
        let input = Vec::from_iter((0..seed * 2).map(byte));
        engine(&input);
        join(&input);
        #[cfg(target_os = "linux")]
        handshake(&input);
    }
}
