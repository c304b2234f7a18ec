//! One pair of rails between us and a peer, and whether it works.
//!
//! A rail need not say that it has failed. So a path that is silent, or on which work has stalled,
//! is doubted: it gets no more reads, and is probed until it answers.

use std::time::Duration;

use super::{Timing, load::Load};
use crate::{
    Health,
    protocol::{Refusal, Route, Wire, wire::header::Kind},
};

pub(crate) struct Path {
    pub route: Route,
    pub max_chunk: usize,
    health: Health,
    /// What its rail last reported, unless it has worked since.
    pub trouble: Option<String>,
    /// Whether the peer's host has kept refusing to connect, unless it has worked since.
    pub is_refused: bool,
    /// Whether it has failed since the transfers were last told.
    pub is_newly_failed: bool,
    /// The messages of only a header that have yet to go this way, a bit for each kind.
    scheduled: u8,
    backoff: Backoff,
    pub load: Load,
    pub counts: Counts,
    /// How long since its health changed, we last heard, and we last sent, counted in ticks.
    pub steady: Duration,
    silence: Duration,
    pub quiet: Duration,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub sent: u64,
    pub received: u64,
    pub read: u64,
    pub duplicates: u64,
    pub resent: u64,
    pub retried_reads: u64,
    pub failures: u64,
}

impl Path {
    pub fn new(route: Route, max_chunk: usize) -> Self {
        Self {
            route,
            max_chunk,
            health: Health::Unheard,
            trouble: None,
            is_refused: false,
            is_newly_failed: false,
            scheduled: 0,
            backoff: Backoff::default(),
            load: Load::default(),
            counts: Counts::default(),
            steady: Duration::ZERO,
            silence: Duration::ZERO,
            quiet: Duration::ZERO,
        }
    }

    pub fn health(&self) -> Health {
        self.health
    }

    pub fn is_up(&self) -> bool {
        self.health == Health::Up
    }

    /// Whether it is up, with nothing to send or to report.
    pub fn is_quiet(&self) -> bool {
        self.is_up() && self.scheduled == 0 && !self.is_newly_failed
    }

    fn set_health(&mut self, health: Health) {
        self.health = health;
        self.steady = Duration::ZERO;
    }

    /// A message came. That brings up a new path, but one that we doubt may work one way only.
    pub fn hear(&mut self, len: usize) {
        self.counts.received += len as u64;
        self.silence = Duration::ZERO;
        if self.health == Health::Unheard {
            self.confirm();
        }
    }

    /// Something went there and back: a probe, or a read.
    pub fn confirm(&mut self) {
        self.silence = Duration::ZERO;
        if !matches!(self.health, Health::Up | Health::Dead) {
            let Route { peer, ours, theirs } = self.route;
            match self.health {
                Health::Unheard => tracing::debug!(peer, ours, theirs, "a path is up"),
                Health::Failed => tracing::info!(peer, ours, theirs, "a path works again"),
                _ => {}
            }
            self.trouble = None;
            self.is_refused = false;
            self.set_health(Health::Up);
        }
    }

    /// Doubts a path that is up, unless it has only just proved itself.
    pub fn doubt(&mut self, timing: Timing) {
        if self.is_up() && self.steady >= timing.stall_timeout {
            self.set_health(Health::Doubted);
            self.schedule(Kind::Probe);
        }
    }

    /// A path that never worked stays as it is, apart from the reason.
    pub fn fail(&mut self, why: Option<String>) {
        self.is_newly_failed = true;
        if matches!(self.health, Health::Up | Health::Doubted) {
            let Route { peer, ours, theirs } = self.route;
            let why = why.as_deref();
            tracing::warn!(peer, ours, theirs, "a path has failed: {}", why.unwrap_or("no answer"));
            self.counts.failures += 1;
            self.set_health(Health::Failed);
            self.schedule(Kind::Probe);
        }
        self.trouble = self.trouble.take().or(why);
    }

    /// Takes note of why its rail would not start a message or read.
    pub fn refused(&mut self, refusal: Refusal) {
        match refusal {
            Refusal::Busy | Refusal::Unsuitable => {}
            Refusal::Broken(why) => self.fail(Some(why)),
            // The probe connects again, which shows at once whether the peer is still there.
            Refusal::Closed => {
                if self.is_up() {
                    self.set_health(Health::Doubted);
                }
                self.schedule(Kind::Probe);
            }
            Refusal::NotListening(why) => {
                self.fail(Some(why.clone()));
                self.trouble = Some(why);
                self.is_refused = true;
            }
            Refusal::Dead(why) => {
                tracing::debug!(peer = self.route.peer, "a path is dead: {why}");
                self.trouble = Some(why);
                self.scheduled = 0;
                self.is_newly_failed = true;
                self.set_health(Health::Dead);
            }
        }
    }

    /// Lets `elapsed` pass. `peer_silence` is how long ago the peer was heard, if any path is up.
    pub fn tick(&mut self, elapsed: Duration, timing: Timing, peer_silence: Option<Duration>) {
        self.steady += elapsed;
        self.silence += elapsed;
        self.quiet += elapsed;
        let stall = self.load.tick(elapsed);
        match self.health {
            Health::Up if stall >= timing.peer_timeout => {
                self.load.reset_stall();
                self.fail(Some(format!("no read completed for {:?}", timing.peer_timeout)));
            }
            Health::Up if stall >= timing.stall_timeout || self.silence > 2 * timing.heartbeat => {
                self.doubt(timing);
            }
            Health::Up if self.quiet >= timing.heartbeat => self.schedule(Kind::Ack),
            Health::Doubted
                if self.steady >= timing.path_timeout
                    && peer_silence.is_some_and(|ago| ago < self.steady) =>
            {
                self.fail(None);
            }
            _ => {}
        }
    }

    /// Has the next transmission send a message of only a header.
    pub fn schedule(&mut self, kind: Kind) {
        if self.health != Health::Dead {
            self.scheduled |= 1 << kind as u8;
        }
    }

    pub fn unschedule(&mut self, kind: Kind) {
        self.scheduled &= !(1 << kind as u8);
    }

    pub fn unschedule_all(&mut self) {
        self.scheduled = 0;
    }

    pub fn next_scheduled(&self) -> Option<Kind> {
        Kind::ALL.get(self.scheduled.trailing_zeros() as usize).copied()
    }

    /// Says whether the message went. If not, it can be offered again at [`Self::retry_at`].
    pub fn send(&mut self, message: &[u8], now: Duration, wire: &mut impl Wire) -> bool {
        if now < self.backoff.retry_at {
            return false;
        }
        let Err(refusal) = wire.send(self.route, message) else {
            self.backoff = Backoff::default();
            self.quiet = Duration::ZERO;
            self.counts.sent += message.len() as u64;
            // Every message carries an acknowledgement, so no separate one is needed.
            self.unschedule(Kind::Ack);
            return true;
        };
        self.backoff.refused(now);
        self.refused(refusal);
        false
    }

    pub fn retry_at(&self) -> Duration {
        self.backoff.retry_at
    }
}

/// Spaces out retries while a rail is busy. That may mean a full queue, which clears in
/// microseconds, or a dead peer, which never does: so the pause grows with the wait so far.
#[derive(Default)]
struct Backoff {
    busy_since: Option<Duration>,
    retry_at: Duration,
}

impl Backoff {
    fn refused(&mut self, now: Duration) {
        let waited = now.saturating_sub(*self.busy_since.get_or_insert(now));
        self.retry_at = now + (waited / 8).min(Duration::from_millis(100));
    }
}
