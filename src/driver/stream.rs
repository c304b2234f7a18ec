//! Tells a stream of bulk data from a short transfer, and from an offer that waits for its receiver.

use std::time::Duration;

/// A holder has no event while it is read, but for a check every 16 MiB. With none for this long,
/// nobody is reading.
pub(super) const QUIET: Duration = Duration::from_millis(100);
/// Bytes must have moved for this long before waking the rails' threads is worth its cost.
const SUSTAINED: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Stream {
    moving_since: Option<Duration>,
    is_streaming: bool,
}

impl Stream {
    #[inline]
    pub fn has_begun(&self) -> bool {
        self.moving_since.is_some()
    }

    /// Returns whether data is streaming, if that has changed.
    pub fn update(&mut self, are_bytes_moving: bool, now: Duration) -> Option<bool> {
        let is_streaming = if are_bytes_moving {
            now >= *self.moving_since.get_or_insert(now) + SUSTAINED
        } else {
            self.moving_since = None;
            false
        };
        if is_streaming == self.is_streaming {
            return None;
        }
        self.is_streaming = is_streaming;
        Some(is_streaming)
    }
}
