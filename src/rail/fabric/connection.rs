//! What a rail knows about one peer: whether it may be posted to now.

use std::{
    mem,
    ops::Range,
    time::{Duration, Instant},
};

use ofi::{CallError, Endpoint, Peer};
use parking_lot::Mutex;

use super::locked::Unregistered;
use crate::rail::{Refusal, Traffic};

/// A peer's sends, and likewise its reads, may take this fraction of the endpoint's free room. A
/// frozen peer keeps what it took, so each leaves most of the rest for the others.
const SHARE: usize = 32;

/// Each post to a dead peer is a new attempt to connect, so the pause after a refusal grows: to
/// this fraction of the time refused so far, which is also the most that it delays a live peer.
const PAUSE_FRACTION: u32 = 8;
const MAX_PAUSE: Duration = Duration::from_millis(100);
/// A stall that has lasted this long is no ordinary connecting, and can wait for its next retry.
const CONNECTING: Duration = Duration::from_secs(10);
/// With verbs 1.17, an attempt on a NIC that does not answer blocks the node for two seconds. That
/// peer's pause then grows faster and further, and all attempts wait, so that heartbeats can go.
const BLOCKED: Range<Duration> = Duration::from_millis(1900)..Duration::from_secs(5);
const MAX_BLOCKED_PAUSE: Duration = Duration::from_secs(60);
const CONNECT_BACKOFF: Duration = Duration::from_secs(1);
/// A connection on which nothing completes for this long is replaced. A device acknowledges even for
/// a process that is busy, and a mistake costs only a retry.
const STUCK: Duration = Duration::from_secs(2);
/// Calls must be refused for this long before we believe that nobody listens. Whatever resets a
/// connection on its way, such as a firewall that is being reloaded, may refuse the next few too.
const REFUSED: Duration = Duration::from_millis(500);

const GIVEN_UP: &str = "it has been given up on";

/// When the last backoff began. It is for all rails, since one's attempt would outlast another's.
static BACKOFF_BEGAN: Mutex<Option<Instant>> = Mutex::new(None);

pub(super) struct Connection {
    /// Its number in the rail's own endpoint. None if the rail posts from senders.
    pub peer: Option<Peer>,
    /// Sends and reads are counted apart, so that bulk data cannot crowd out heartbeats.
    pending: [usize; 2],
    is_connected: bool,
    /// Whether it has failed or blocked since it was last connected.
    is_suspect: bool,
    /// Whether the provider took the last post.
    was_accepted: bool,
    /// Whether all that was pending has failed, and nothing has succeeded since.
    has_failed: bool,
    /// Why the peer's address is gone from the endpoint, if it is.
    lost: Option<String>,
    /// When the post under way began, if it may have to connect.
    attempt: Option<Instant>,
    stall: Option<Stall>,
    /// Since when the peer has not answered, and nothing that is pending has completed.
    stuck_since: Option<Instant>,
    /// When it was last said not to answer.
    doubted_at: Option<Instant>,
    /// Once it has been abandoned: when the rail stops waiting for a better moment to forget it.
    pub deadline: Option<Instant>,
    is_forgotten: bool,
}

/// The provider is busy though nothing is pending, so no completion will say when to retry. It is
/// connecting, perhaps to a peer that is dead.
#[derive(Clone, Copy)]
struct Stall {
    since: Instant,
    retry_at: Instant,
    first_refused: Option<Instant>,
}

impl Connection {
    pub fn new(peer: Option<Peer>) -> Self {
        Self {
            peer,
            pending: [0; 2],
            is_connected: false,
            is_suspect: false,
            was_accepted: false,
            has_failed: false,
            lost: None,
            attempt: None,
            stall: None,
            stuck_since: None,
            doubted_at: None,
            deadline: None,
            is_forgotten: false,
        }
    }

    pub fn pending(&self, traffic: Traffic) -> usize {
        self.pending[traffic as usize]
    }

    /// Whether someone is waiting on this peer, with no event certain to wake them.
    pub fn needs_polling(&self) -> bool {
        !self.is_abandoned() && self.stall.is_some_and(|stall| stall.since.elapsed() < CONNECTING)
    }

    /// Whether the peer has been said not to answer just now, as it is several times a second.
    pub fn is_silent(&self) -> bool {
        self.doubted_at.is_some_and(|at| at.elapsed() < STUCK)
    }

    pub fn is_abandoned(&self) -> bool {
        self.deadline.is_some()
    }

    pub fn is_overdue(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }

    pub fn is_drained(&self) -> bool {
        self.pending == [0; 2]
    }

    pub fn was_accepted(&self) -> bool {
        self.was_accepted
    }

    /// Whether it has an address in the rail's own endpoint, and may post there.
    pub fn is_in_endpoint(&self) -> bool {
        self.peer.is_some() && self.lost.is_none()
    }

    /// Removes the peer from the endpoint, unless it is gone. What is pending then fails.
    ///
    /// # Safety
    /// The connection must be as [`Endpoint::remove_peer`] requires.
    pub unsafe fn remove(&mut self, endpoint: &mut Endpoint) {
        let Some(peer) = self.peer.filter(|_| self.lost.is_none()) else { return };
        // SAFETY: the caller's promise. With `lost` set, `admit` refuses every post.
        if let Err(error) = unsafe { endpoint.remove_peer(peer) } {
            tracing::debug!(%error, "cannot remove a lost peer's address");
        }
        self.lost = Some(GIVEN_UP.into());
    }

    /// Leaves the peer in the endpoint, if it is there, and never uses it again.
    pub fn let_go(&mut self) {
        self.lost.get_or_insert_with(|| GIVEN_UP.into());
    }

    /// Takes the connection out of use, whether or not its peer has been removed.
    pub fn forget(&mut self) {
        self.let_go();
        self.is_forgotten = true;
    }

    /// Whether another peer can have this connection's port.
    pub fn is_vacant(&self) -> bool {
        self.is_forgotten && self.is_drained()
    }

    /// Says whether to try a post, given the room left in the endpoint.
    pub fn admit(&mut self, traffic: Traffic, room: usize) -> Result<(), Refusal> {
        if let Some(why) = &self.lost {
            return Err(Refusal::Dead(why.clone()));
        }
        self.attempt = (!self.is_connected).then(Instant::now);
        if self.attempt.is_some() && self.attempt < self.next_attempt() {
            return Err(Refusal::Busy);
        }
        if self.pending(traffic) > room / SHARE {
            return Err(Refusal::Busy);
        }
        Ok(())
    }

    /// After a backoff others go first, or a few dead peers would keep us from a new, healthy one.
    fn next_attempt(&self) -> Option<Instant> {
        let backoff = if self.is_suspect { CONNECT_BACKOFF } else { CONNECT_BACKOFF / 2 };
        BACKOFF_BEGAN.lock().map(|began| began + backoff).max(self.stall.map(|s| s.retry_at))
    }

    /// Whether no send is queued, behind which an injected one would wait unseen.
    pub fn is_idle(&self) -> bool {
        self.pending(Traffic::Send) == 0
    }

    /// Takes note of the provider's answer to a post. An injected one will have no completion, and
    /// so is no `traffic`. A long attempt to connect is added to `blocked`.
    pub fn posted(
        &mut self,
        traffic: Option<Traffic>,
        answer: Result<(), CallError>,
        blocked: &mut Duration,
    ) -> Result<(), Refusal> {
        self.was_accepted = answer.is_ok();
        let refusal = match answer {
            Ok(()) => {
                if let Some(traffic) = traffic {
                    self.pending[traffic as usize] += 1;
                }
                self.is_connected = true;
                self.is_suspect = false;
                self.stall = None;
                return Ok(());
            }
            Err(error) if error.is_busy() => self.refuse_for_now(),
            Err(error) => Refusal::Broken(self.fail(error)),
        };
        if let Some(took) =
            self.attempt.map(|began| began.elapsed()).filter(|t| BLOCKED.contains(t))
            && let Some(Stall { since, retry_at, .. }) = &mut self.stall
        {
            *retry_at += since.elapsed().clamp(took, MAX_BLOCKED_PAUSE);
            self.is_suspect = true;
            *BACKOFF_BEGAN.lock() = Some(Instant::now());
            *blocked += took;
        }
        Err(refusal)
    }

    pub fn refuse_for_now(&mut self) -> Refusal {
        if self.is_drained() {
            self.pause();
        }
        Refusal::Busy
    }

    fn pause(&mut self) {
        let now = Instant::now();
        let since = self.stall.map_or(now, |stall| stall.since);
        let retry_at = now + ((now - since) / PAUSE_FRACTION).min(MAX_PAUSE);
        let first_refused = self.stall.and_then(|stall| stall.first_refused);
        self.is_connected = false;
        self.stall = Some(Stall { since, retry_at, first_refused });
    }

    /// Notes that a call was refused, and says whether that has gone on for long enough to report.
    pub fn note_refusal(&mut self) -> bool {
        let Some(stall) = &mut self.stall else { return false };
        stall.first_refused.get_or_insert_with(Instant::now).elapsed() >= REFUSED
    }

    pub fn completed(&mut self, traffic: Traffic, is_success: bool) {
        self.has_failed &= !is_success;
        self.pending[traffic as usize] -= 1;
        self.stuck_since = None;
    }

    /// Has the next post connect again, once all that was pending has failed for a second time.
    /// The first may be the peer's doing, whose new connection we would then end.
    pub fn reconnect_if_drained(&mut self, endpoint: &mut Endpoint, blocked: &mut Duration) {
        if !self.is_drained() {
            return;
        }
        let has_failed_before = mem::replace(&mut self.has_failed, true);
        if has_failed_before && self.was_accepted {
            // SAFETY: the last post was accepted.
            unsafe { self.reconnect(endpoint, blocked) };
        }
    }

    /// Notes that the peer does not answer.
    pub fn doubt(&mut self) {
        self.doubted_at = Some(Instant::now());
        if !self.is_drained() {
            self.stuck_since.get_or_insert_with(Instant::now);
        }
    }

    /// A device can retry for ever on a connection that the peer has ended during an outage, and
    /// meanwhile the provider refuses that peer's new one.
    ///
    /// # Safety
    /// The endpoint's last call must have been a poll that found nothing.
    pub unsafe fn reconnect_if_stuck(&mut self, endpoint: &mut Endpoint, blocked: &mut Duration) {
        if self.stuck_since.take_if(|since| since.elapsed() >= STUCK).is_some() {
            // SAFETY: nothing has completed since an operation was seen pending.
            unsafe { self.reconnect(endpoint, blocked) };
            // The failures come only with the next poll, and a post before that may block.
            self.pause();
        }
    }

    /// Closing the old connection waits for packets that cannot leave, which adds to `blocked`.
    ///
    /// # Safety
    /// The connection must be as [`Endpoint::reconnect`] requires.
    unsafe fn reconnect(&mut self, endpoint: &mut Endpoint, blocked: &mut Duration) {
        self.was_accepted = false;
        self.has_failed = false;
        if let Some(peer) = self.peer
            && !self.is_abandoned()
            && self.lost.is_none()
        {
            let began = Instant::now();
            // SAFETY: the caller's promise. Without a new peer, `admit` refuses every post.
            match unsafe { endpoint.reconnect(peer) } {
                Ok(peer) => self.peer = Some(peer),
                Err(error) => self.lost = Some(error.to_string()),
            }
            *blocked += began.elapsed().min(BLOCKED.end);
        }
    }

    /// Returns the reason.
    pub fn fail(&mut self, error: CallError) -> String {
        self.is_suspect = true;
        self.pause();
        // Making a connection locks memory for its queues.
        match Unregistered::from(error) {
            over @ Unregistered::OverLimit { .. } => format!("{error}: {over}"),
            _ => error.to_string(),
        }
    }
}
