//! How old each operation is, and the warning for one that has stalled.
//!
//! Starting an operation reads no clock. A look at all of them, once a second, finds the new ones.

use std::time::Duration;

use slotmap::SecondaryMap;

use super::Engine;
use crate::{OperationKind, Waiting, protocol::OpId};

const LOOK: Duration = Duration::from_secs(1);
/// Listing what operations wait for costs more than counting them, so it is done only this often.
const LISTING: Duration = Duration::from_secs(10);
const STALL: Duration = Duration::from_secs(60);
/// How many operations get a warning each at one time, and how many unread keys that names.
const NAMED: usize = 4;

#[derive(Default)]
pub(super) struct Watchdog {
    seen: SecondaryMap<OpId, Seen>,
    looked_at: Duration,
    listed_at: Duration,
}

struct Seen {
    first_at: Duration,
    activity: u64,
    active_at: Duration,
    is_reported: bool,
}

impl Watchdog {
    pub fn age(&self, op: OpId) -> Duration {
        self.seen.get(op).map_or(Duration::ZERO, |seen| self.looked_at - seen.first_at)
    }

    /// Notes the operations that are new, and says whether any has been quiet for long.
    fn look(&mut self, running: impl Iterator<Item = OpId>, now: Duration) -> bool {
        self.looked_at = now;
        let mut is_any_quiet = false;
        for op in running {
            let new = Seen { first_at: now, activity: 0, active_at: now, is_reported: false };
            let seen = self.seen.entry(op).expect("it is running").or_insert(new);
            is_any_quiet |= !seen.is_reported && now - seen.active_at >= LISTING;
        }
        is_any_quiet
    }

    /// Says so only once for each operation.
    fn has_stalled(&mut self, waiting: &Waiting) -> bool {
        let Some(seen) = self.seen.get_mut(waiting.op.into()) else { return false };
        if seen.activity != waiting.activity {
            (seen.activity, seen.active_at) = (waiting.activity, self.looked_at);
        }
        self.looked_at - seen.active_at >= STALL
            && !std::mem::replace(&mut seen.is_reported, true)
            && !waiting.is_internal
    }
}

impl Engine {
    pub(super) fn watch_for_stalls(&mut self, now: Duration) {
        let watchdog = &mut self.watchdog;
        if now < watchdog.looked_at + LOOK
            || !watchdog.look(self.cx.ops.running(), now)
            || now < watchdog.listed_at + LISTING
        {
            return;
        }
        watchdog.listed_at = now;
        let mut stalled = Vec::from_iter(self.waits());
        stalled.retain(|waiting| self.watchdog.has_stalled(waiting));
        let me = self.cx.me;
        for waiting in stalled.iter().take(NAMED) {
            let hint = self.hint(waiting);
            tracing::warn!("on rank {me}, {waiting} has made no progress for a minute{hint}");
        }
        if stalled.len() > NAMED {
            let more = stalled.len() - NAMED;
            tracing::warn!("on rank {me}, so have {more} more; `railcast status` lists them");
        }
    }

    /// What has come from the peer of a receive under other keys. One of those may be mistyped.
    fn hint(&self, waiting: &Waiting) -> String {
        let (OperationKind::Recv, [peer]) = (waiting.operation, &waiting.peers[..]) else {
            return String::new();
        };
        let unread = self.mailboxes.0.get(peer).into_iter().flat_map(|(inbox, _)| inbox.unread());
        let keys = Vec::from_iter(unread.take(NAMED).map(|unread| match unread.step {
            Some(step) => format!("{:?} of step {step}", unread.key),
            None => format!("{:?}", unread.key),
        }));
        if keys.is_empty() {
            return String::new();
        }
        format!("; unread from that rank: {}", keys.join(", "))
    }
}
