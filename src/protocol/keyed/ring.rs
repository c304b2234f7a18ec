//! A lock-free record of which request ids have been seen.
//!
//! One requester's ids count up, so the record is a sliding window of bits. Each word covers 32
//! consecutive ids: its low half has their bits, and its high half says which lap of the ring
//! they belong to.
//!
//! **Invariant.** A word's lap never goes back, and within a lap its bits are only ever set. So
//! no id is admitted twice: it either finds its own lap, with an exact bit, or a later one.
//!
//! **Wraparound.** Laps are compared as serial numbers, modulo 2³². That is right while no two
//! ids in use are 2³¹ laps apart, which is 2⁴⁸ ids.
//!
//! **Progress.** A call repeats only when another has changed the same word, and so admitted an
//! id. Nobody waits for anybody.
//!
//! **Ordering.** An answer depends on one word alone, and all threads agree on the order of one
//! word's changes. Since the ring publishes no other memory, `Relaxed` is enough.

use std::sync::atomic::Ordering::Relaxed;

// The parent chooses the atomic, so that loom can check this very file.
use super::AtomicU64;

const IDS_PER_WORD: u64 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// The id is new, and has now been seen.
    Fresh,
    Duplicate,
    /// The id has slid out of the window, so it may or may not have been seen.
    Expired,
}

/// Exact for any id within `32 × (WORDS − 1)` of the highest seen: by default 131,040, in 32 KiB.
pub struct Ring<const WORDS: usize = 4096> {
    words: Box<[AtomicU64]>,
}

impl<const WORDS: usize> Default for Ring<WORDS> {
    fn default() -> Self {
        Self { words: (0..WORDS).map(|_| AtomicU64::new(0)).collect() }
    }
}

impl<const WORDS: usize> Ring<WORDS> {
    /// Of all the calls with one id, from any threads, at most one gets [`Admission::Fresh`].
    pub fn admit(&self, id: u64) -> Admission {
        let block = id / IDS_PER_WORD;
        let bit = 1 << (id % IDS_PER_WORD);
        let lap = (block / WORDS as u64) as u32;
        let word = &self.words[block as usize % WORDS];
        let mut seen = word.load(Relaxed);
        loop {
            let updated = match lap.wrapping_sub((seen >> 32) as u32).cast_signed() {
                ..0 => return Admission::Expired,
                0 if seen & bit != 0 => return Admission::Duplicate,
                0 => seen | bit,
                1.. => u64::from(lap) << 32 | bit,
            };
            match word.compare_exchange_weak(seen, updated, Relaxed, Relaxed) {
                Ok(_) => return Admission::Fresh,
                Err(current) => seen = current,
            }
        }
    }
}
