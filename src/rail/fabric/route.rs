//! What a rail knows about one peer: whether it may be posted to now.

use std::time::{Duration, Instant};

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

/// Sends and reads are counted apart, so that bulk data cannot crowd out heartbeats.
#[derive(Clone, Copy)]
pub(super) enum Traffic {
    Send,
    Read,
}

pub(super) struct Route {
    pub peer: Peer,
    pending: [usize; 2],
    state: State,
    abandoned: bool,
}

enum State {
    Open,
    /// The provider is busy though nothing is pending, so no completion will say when to retry.
    /// It is connecting, perhaps to a peer that is dead.
    Stalled {
        since: Instant,
        retry_at: Instant,
    },
    Broken(String),
}

impl Route {
    pub fn new(peer: Peer) -> Self {
        Self { peer, pending: [0; 2], state: State::Open, abandoned: false }
    }

    pub fn pending(&self, traffic: Traffic) -> usize {
        self.pending[traffic as usize]
    }

    /// Whether someone is waiting on this peer, with no event certain to wake them.
    pub fn needs_polling(&self, provider: Provider) -> bool {
        match self.state {
            _ if self.abandoned => false,
            State::Open => provider.has_silent_timers() && self.pending != [0; 2],
            // Whoever was refused has stopped trying, if the time to retry is long past.
            State::Stalled { retry_at, .. } => retry_at.elapsed() < 2 * MAX_PAUSE,
            State::Broken(_) => false,
        }
    }

    pub fn abandon(&mut self) {
        self.abandoned = true;
    }

    /// Says whether to try a post, given the room left in the endpoint.
    pub fn admit(&self, traffic: Traffic, room: usize) -> Result<(), Refusal> {
        match &self.state {
            State::Broken(why) => Err(Refusal::Broken(why.clone())),
            State::Stalled { retry_at, .. } if Instant::now() < *retry_at => Err(Refusal::Busy),
            _ if self.pending(traffic) > room / SHARE => Err(Refusal::Busy),
            _ => Ok(()),
        }
    }

    /// Takes note of the provider's answer to a post.
    pub fn posted(
        &mut self,
        traffic: Traffic,
        answer: Result<(), CallError>,
    ) -> Result<(), Refusal> {
        match answer {
            Ok(()) => {
                self.pending[traffic as usize] += 1;
                self.state = State::Open;
                Ok(())
            }
            Err(error) if error.is_busy() => Err(self.refuse_for_now()),
            Err(error) => Err(Refusal::Broken(self.fail(error))),
        }
    }

    pub fn refuse_for_now(&mut self) -> Refusal {
        if self.pending == [0; 2] {
            let now = Instant::now();
            let since = match self.state {
                State::Stalled { since, .. } => since,
                _ => now,
            };
            let retry_at = now + ((now - since) / PAUSE_FRACTION).min(MAX_PAUSE);
            self.state = State::Stalled { since, retry_at };
        }
        Refusal::Busy
    }

    pub fn completed(&mut self, traffic: Traffic) {
        self.pending[traffic as usize] -= 1;
    }

    /// Refuses all later posts, and returns the reason. The provider would connect again, but
    /// messages may have been lost, and with verbs 1.17 each attempt can block for two seconds.
    pub fn fail(&mut self, error: CallError) -> String {
        if let State::Broken(why) = &self.state {
            return why.clone();
        }
        // Making a connection locks memory for its queues.
        let why = match Unregistered::from(error) {
            over @ Unregistered::OverLimit { .. } => format!("{error}: {over}"),
            _ => error.to_string(),
        };
        self.state = State::Broken(why.clone());
        why
    }
}
