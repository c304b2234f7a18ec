//! When a thread that polls offers its core to others, and when it had better sleep.
//!
//! A yield lets a peer on the same core answer at once. But a thread that computes keeps the core
//! for its whole time slice, while one that has slept gets it back as soon as it is woken.

use std::time::{Duration, Instant};

/// Past a round trip over tcp, the peer may be waiting for our core, so we offer it this often.
const YIELD_AFTER: Duration = Duration::from_micros(50);
/// A yield this slow has run another thread. Until one does not, we offer the core this often.
const SHARED: Duration = Duration::from_micros(5);
/// A yield this slow has cost us a time slice.
const SLICE_LOST: Duration = Duration::from_millis(1);
/// We then do without yields for at least the first, and for longer while each new try fails.
const MIN_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Courtesy {
    last_yield: Duration,
    took: Duration,
    busy_until: Duration,
    backoff: Duration,
}

impl Courtesy {
    /// Whether other threads want the cores, so that we should neither yield nor spin for long.
    pub fn are_cores_busy(&self, now: Duration) -> bool {
        now < self.busy_until
    }

    /// Whether a thread that has found no work for `idle` should yield now.
    pub fn is_yield_due(&self, now: Duration, idle: Duration) -> bool {
        let patience = if self.took > SHARED { SHARED } else { YIELD_AFTER };
        !self.are_cores_busy(now) && idle.min(now.saturating_sub(self.last_yield)) > patience
    }

    /// Takes note of a yield that began at `start`.
    pub fn note_yield(&mut self, start: Duration, took: Duration) {
        (self.last_yield, self.took) = (start, took);
        if took > SLICE_LOST {
            let is_relapse = start < self.busy_until + self.backoff;
            self.backoff = if is_relapse { MAX_BACKOFF.min(4 * self.backoff) } else { MIN_BACKOFF };
            self.busy_until = start + took + self.backoff;
        }
    }
}

/// Offers the core, and returns how long it was gone.
pub(super) fn timed_yield() -> Duration {
    let start = Instant::now();
    std::thread::yield_now();
    start.elapsed()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lost_time_slices_end_yielding_for_longer_each_time_but_never_for_good() {
        let (mut courtesy, mut now, mut lost) = (Courtesy::default(), Duration::ZERO, 0);
        let slice = Duration::from_millis(3);
        while now < Duration::from_secs(10) {
            now += Duration::from_micros(100);
            if courtesy.is_yield_due(now, now) {
                courtesy.note_yield(now, slice);
                (now, lost) = (now + slice, lost + 1);
            }
        }
        assert!((10..=15).contains(&lost), "{lost}");

        now += 3 * MAX_BACKOFF;
        courtesy.note_yield(now, slice);
        assert!(courtesy.are_cores_busy(now + slice));
        assert!(
            !courtesy.are_cores_busy(now + slice + MIN_BACKOFF),
            "one slow yield is an accident"
        );
    }
}
