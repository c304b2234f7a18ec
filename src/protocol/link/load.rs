//! The reads in flight on one path, and how fast that path has been.

use std::time::Duration;

/// A path has at most this many of its largest chunks in flight.
pub(crate) const CHUNKS_IN_FLIGHT: usize = 4;
/// And at most this many reads, however small, so that many peers fit in one rail's queue.
const READS_IN_FLIGHT: usize = 64;
/// One of several paths gets no more reads than this until it has shown its speed.
const TRIAL_READS: usize = 2;
/// The speed is that of about this many last bytes.
const MEMORY: usize = 8 << 20;
/// A path that has been idle this long gets a new trial, so that a bad moment does not last.
const SPEED_EXPIRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Load {
    bytes: usize,
    reads: usize,
    /// Bytes that have been read, and the time that they took, up to `timed_until`.
    done: usize,
    busy: Duration,
    timed_until: Duration,
    /// Whether the rail has been too busy for a read since the last tick.
    pub was_refused: bool,
    /// How long reads have been in flight or refused with none completing, counted in ticks.
    stall: Duration,
}

impl Load {
    pub fn has_room(&self, max_chunk: usize) -> bool {
        self.bytes < CHUNKS_IN_FLIGHT * max_chunk && self.reads < READS_IN_FLIGHT
    }

    /// In how many seconds `len` more bytes would have come, or `None` if it is too soon to ask.
    pub fn estimate(&self, len: usize, now: Duration) -> Option<f64> {
        if self.done == 0 || self.is_rested(now) {
            return (self.reads < TRIAL_READS).then_some(0.0);
        }
        Some((self.bytes + len) as f64 * self.busy.as_secs_f64() / self.done as f64)
    }

    /// In bytes a second, once so much has come that a short burst cannot flatter it.
    pub fn sustained_speed(&self) -> Option<f64> {
        (self.done >= MEMORY / 2).then(|| self.done as f64 / self.busy.as_secs_f64())
    }

    fn is_rested(&self, now: Duration) -> bool {
        self.reads == 0 && now > self.timed_until + SPEED_EXPIRY
    }

    pub fn start(&mut self, len: usize, now: Duration) {
        if self.is_rested(now) {
            *self = Self::default();
        }
        if self.reads == 0 {
            self.timed_until = now;
        }
        self.bytes += len;
        self.reads += 1;
    }

    pub fn finish(&mut self, len: usize, now: Duration) {
        self.cancel(len);
        self.busy += now.saturating_sub(std::mem::replace(&mut self.timed_until, now));
        self.done += len;
        if self.done > MEMORY {
            self.done /= 2;
            self.busy /= 2;
        }
    }

    pub fn cancel(&mut self, len: usize) {
        self.bytes -= len;
        self.reads -= 1;
        self.stall = Duration::ZERO;
    }

    /// Counts a stall from now.
    pub fn reset_stall(&mut self) {
        self.stall = Duration::ZERO;
    }

    /// Lets `elapsed` pass, and returns how long the path has been stalled.
    pub fn tick(&mut self, elapsed: Duration) -> Duration {
        let has_work = std::mem::take(&mut self.was_refused) || self.reads > 0;
        self.stall = if has_work { self.stall + elapsed } else { Duration::ZERO };
        self.stall
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_gives_no_sustained_speed() {
        let after = |mib: usize| {
            let mut load = Load::default();
            load.start(mib << 20, Duration::ZERO);
            load.finish(mib << 20, Duration::from_secs(1));
            load.sustained_speed()
        };
        assert_eq!([after(1), after(16)], [None, Some(f64::from(16 << 20))]);
    }
}
