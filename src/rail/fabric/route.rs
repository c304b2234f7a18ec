//! What a rail knows about one peer: whether it may be posted to now.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use ofi::{CallError, Peer, Provider};

use super::locked::Unregistered;
use crate::rail::Refusal;

/// A peer's sends, and likewise its reads, may take this fraction of the endpoint's free room. A
/// frozen peer keeps what it took, so each leaves most of the rest for the others.
const SHARE: usize = 32;

/// Each post to a dead peer is a new attempt to connect, so the pause after a refusal grows: to
/// this fraction of the time refused so far, which is also the most that it delays a live peer.
const PAUSE_FRACTION: u32 = 8;
const MAX_PAUSE: Duration = Duration::from_millis(100);
/// With verbs 1.17, an attempt on a NIC that does not answer blocks the node for two seconds. The
/// pause after such a one grows faster, and further.
const BLOCKED: Range<Duration> = Duration::from_millis(1900)..Duration::from_secs(5);
const MAX_BLOCKED_PAUSE: Duration = Duration::from_secs(60);

/// Sends and reads are counted apart, so that bulk data cannot crowd out heartbeats.
#[derive(Clone, Copy)]
pub(super) enum Traffic {
    Send,
    Read,
}

pub(super) struct Route {
    pub peer: Peer,
    pending: [usize; 2],
    stall: Option<Stall>,
    abandoned: bool,
}

/// The provider is busy though nothing is pending, so no completion will say when to retry. It is
/// connecting, perhaps to a peer that is dead.
#[derive(Clone, Copy)]
struct Stall {
    since: Instant,
    /// When the last attempt began, and when the next may.
    tried_at: Instant,
    retry_at: Instant,
}

impl Route {
    pub fn new(peer: Peer) -> Self {
        Self { peer, pending: [0; 2], stall: None, abandoned: false }
    }

    pub fn pending(&self, traffic: Traffic) -> usize {
        self.pending[traffic as usize]
    }

    /// Whether someone is waiting on this peer, with no event certain to wake them.
    pub fn needs_polling(&self, provider: Provider) -> bool {
        match self.stall {
            _ if self.abandoned => false,
            None => provider.has_silent_timers() && self.pending != [0; 2],
            // Whoever was refused has stopped trying, if the last attempt is long past.
            Some(stall) => stall.tried_at.elapsed() < 3 * MAX_PAUSE,
        }
    }

    pub fn abandon(&mut self) {
        self.abandoned = true;
    }

    /// Says whether to try a post, given the room left in the endpoint.
    pub fn admit(&mut self, traffic: Traffic, room: usize) -> Result<(), Refusal> {
        if let Some(stall) = &mut self.stall {
            let now = Instant::now();
            stall.tried_at = Some(now).filter(|&now| now >= stall.retry_at).ok_or(Refusal::Busy)?;
        }
        (self.pending(traffic) <= room / SHARE).then_some(()).ok_or(Refusal::Busy)
    }

    /// Whether no send is queued, behind which an injected one would wait unseen.
    pub fn is_idle(&self) -> bool {
        self.pending(Traffic::Send) == 0
    }

    /// Takes note of the provider's answer to a post.
    pub fn posted(
        &mut self,
        traffic: Traffic,
        answer: Result<(), CallError>,
    ) -> Result<(), Refusal> {
        self.injected(answer).map(|()| self.pending[traffic as usize] += 1)
    }

    /// The same, for a post that will have no completion.
    pub fn injected(&mut self, answer: Result<(), CallError>) -> Result<(), Refusal> {
        match answer {
            Ok(()) => {
                self.stall = None;
                Ok(())
            }
            Err(error) if error.is_busy() => Err(self.refuse_for_now()),
            Err(error) => Err(Refusal::Broken(self.fail(error))),
        }
    }

    pub fn refuse_for_now(&mut self) -> Refusal {
        if self.pending == [0; 2] {
            self.pause();
        }
        Refusal::Busy
    }

    fn pause(&mut self) {
        let now = Instant::now();
        let stall = self.stall.get_or_insert(Stall { since: now, tried_at: now, retry_at: now });
        let pause = if BLOCKED.contains(&(now - stall.tried_at)) {
            (now - stall.since).min(MAX_BLOCKED_PAUSE)
        } else {
            ((now - stall.since) / PAUSE_FRACTION).min(MAX_PAUSE)
        };
        stall.retry_at = now + pause;
    }

    pub fn completed(&mut self, traffic: Traffic) {
        self.pending[traffic as usize] -= 1;
    }

    /// Returns the reason. The provider connects again at the next post.
    pub fn fail(&mut self, error: CallError) -> String {
        self.pause();
        // Making a connection locks memory for its queues.
        match Unregistered::from(error) {
            over @ Unregistered::OverLimit { .. } => format!("{error}: {over}"),
            _ => error.to_string(),
        }
    }
}
