//! The node's time. Asking the system would be a tenth of the cost of a small message, so only
//! those who have time to spare do: a task that is waiting, and the background thread. Unless
//! that is asleep, one of them does every millisecond.

use std::time::{Duration, Instant};

pub(super) struct Clock {
    epoch: Instant,
    now: Duration,
    last_activity: Duration,
    is_active: bool,
}

impl Clock {
    pub fn start() -> Self {
        let (now, last_activity) = Default::default();
        Self { epoch: Instant::now(), now, last_activity, is_active: false }
    }

    /// The time when it was last read.
    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn read(&mut self) -> Duration {
        self.now = self.epoch.elapsed();
        if std::mem::take(&mut self.is_active) {
            self.last_activity = self.now;
        }
        self.now
    }

    /// An operation has started, or a rail has had an event.
    pub fn note_activity(&mut self) {
        self.is_active = true;
    }

    /// How long there had been no activity, when the time was last read.
    pub fn idle(&self) -> Duration {
        if self.is_active { Duration::ZERO } else { self.now - self.last_activity }
    }
}
