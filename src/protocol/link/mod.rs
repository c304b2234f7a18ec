//! The ordered, reliable stream of frames to one peer, and whether that peer is alive.

pub(super) mod links;
pub(super) mod load;
pub(super) mod path;
pub(super) mod paths;
pub(super) mod session;
mod stream;

use std::time::Duration;

use super::{
    Map, Roster, Route, Wire,
    link::{
        path::Path,
        paths::Paths,
        session::Session,
        stream::{Arrival, Incoming, Outgoing},
    },
    wire::{
        eager::Eager,
        frame::Frame,
        framing::Splitter,
        header::{Header, Kind},
        key::OwnedKey,
    },
};
use crate::{DevicePath, Health, Loss, Rank, Tensor};

/// How long we keep trying to tell a lost peer so, or to acknowledge its last frame.
const LINGER: Duration = Duration::from_secs(1);

/// The intervals by which links judge silence.
#[derive(Clone, Copy)]
pub(crate) struct Timing {
    pub tick: Duration,
    pub heartbeat: Duration,
    /// How long work may stall before its path is doubted, and the time between probes.
    pub stall_timeout: Duration,
    /// How long a path may be doubted, while another works, before it has failed.
    pub path_timeout: Duration,
    pub peer_timeout: Duration,
}

impl Timing {
    pub fn new(roster: &Roster) -> Self {
        let ours = roster.ours().peer_timeout;
        let timeouts = roster.iter().map(|(_, member)| member.peer_timeout);
        Self::with_shortest(ours, timeouts.fold(ours, Duration::min))
    }

    /// The same, with one more member that has `timeout`.
    fn allowing(self, timeout: Duration) -> Self {
        if timeout / 8 < self.heartbeat {
            Self::with_shortest(self.peer_timeout, timeout)
        } else {
            self
        }
    }

    /// Members' timeouts may differ, and heartbeats must be frequent enough for the shortest.
    fn with_shortest(peer_timeout: Duration, shortest: Duration) -> Self {
        let stall_timeout = (shortest / 8).min(Duration::from_millis(300));
        Self {
            tick: (shortest / 20).min(Duration::from_millis(100)),
            heartbeat: shortest / 8,
            stall_timeout,
            path_timeout: 4 * stall_timeout,
            peer_timeout,
        }
    }
}

/// Which bytes a transmission sends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flush {
    Everything,
    /// Leaves a last, partly filled message for more frames to join.
    FullMessages,
}

/// How far our application's connecting to the peer has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Call {
    NotMade,
    Made,
    Answered,
}

pub(crate) struct Link {
    pub paths: Paths,
    pub lost: Option<Loss>,
    /// Whether the rails have yet to hear of the loss.
    is_newly_lost: bool,
    pub is_peer_closing: bool,
    /// No frame may follow `Bye`, because the peer would answer probes but never acknowledge it.
    pub has_said_bye: bool,
    pub session: Session,
    pub call: Call,
    /// Our numbers for those that the peer has introduced for its next frame, by its own.
    pub introduced: Map<Rank, Rank>,

    pub outgoing: Outgoing,
    /// Whether the stream has stalled or its path failed, so that some of it may have been lost.
    is_suspect: bool,
    /// Whether the peer may lack a tensor whose send has completed.
    pub holds_tensors: bool,
    pub incoming: Incoming,
    pub splitter: Splitter,

    /// Bytes that the peer has read from us in place.
    pub bytes_served: u64,
    /// Bytes that we have copied from its slots by CUDA IPC.
    pub bytes_imported: u64,
    pub device_path: DevicePath,
    /// Bytes that have gone to or from it through slots on a GPU.
    pub direct_bytes: u64,
    pub duplicate_requests: u64,

    /// How long since we last heard and last probed, counted in ticks.
    pub silence: Duration,
    since_probe: Duration,
}

impl Link {
    pub fn new(roster: &Roster, peer: Rank, tag: u64) -> Self {
        Self {
            paths: Paths::new(roster, peer),
            session: Session::new(roster, peer, tag),
            device_path: roster.device_path(peer),
            ..Self::pathless()
        }
    }

    fn pathless() -> Self {
        Self {
            paths: Paths::default(),
            lost: None,
            is_newly_lost: false,
            is_peer_closing: false,
            has_said_bye: false,
            session: Session::default(),
            call: Call::NotMade,
            introduced: Map::default(),
            outgoing: Outgoing::default(),
            is_suspect: false,
            holds_tensors: false,
            incoming: Incoming::default(),
            splitter: Splitter::default(),
            bytes_served: 0,
            bytes_imported: 0,
            device_path: DevicePath::Staged,
            direct_bytes: 0,
            duplicate_requests: 0,
            silence: Duration::ZERO,
            since_probe: Duration::ZERO,
        }
    }

    /// Sends what `encode` appends as one frame.
    #[inline]
    pub fn push_with(&mut self, encode: impl FnOnce(&mut Vec<u8>)) {
        if self.lost.is_none() && !self.has_said_bye {
            self.outgoing.push(encode);
        }
    }

    pub fn push(&mut self, frame: &Frame, tail: impl FnOnce(&mut Vec<u8>)) {
        self.push_with(|stream| {
            frame.encode(stream);
            tail(stream);
        });
        self.has_said_bye |= matches!(frame, Frame::Bye);
    }

    #[inline]
    pub fn push_eager(&mut self, key: &OwnedKey, tensor: &Tensor) {
        self.holds_tensors |= !key.is_internal();
        self.push_with(|stream| Eager::encode(key, tensor, stream));
    }

    /// Whether closing need not wait for this peer: it has handled every frame, or never will, or
    /// lacks no tensor and has most likely exited.
    pub fn is_flushed(&self) -> bool {
        let may_work = |path: &Path| matches!(path.health(), Health::Up | Health::Doubted);
        let is_absent = self.silence >= LINGER && !self.paths.tried.iter().any(may_work);
        self.lost.is_some() || self.outgoing.is_drained() || (is_absent && !self.holds_tensors)
    }

    /// Whether closing the rails now would keep something from a peer that may be waiting for it.
    pub fn is_lingering(&self, wire: &impl Wire) -> bool {
        let sending = |path: &Path| path.next_scheduled().is_some() || wire.is_sending(path.route);
        self.lost == Some(Loss::Left) && self.silence < LINGER && self.paths.up().any(sending)
    }

    /// Whether it is lost, and has had time for its last messages.
    pub fn is_over(&self) -> bool {
        self.lost.is_some() && self.silence >= LINGER
    }

    /// Answers a peer that has yet to hear of our tag.
    pub fn greet_back(&mut self, route: Route) {
        if let Some(path) = self.paths.heard(route) {
            path.schedule(if self.lost.is_some() { Kind::Reset } else { Kind::Probe });
            self.silence = Duration::ZERO;
        }
    }

    /// A read has come by `route`.
    pub fn note_read(&mut self, route: Route, len: usize) {
        let path = self.paths.get(route);
        path.counts.read += len as u64;
        path.confirm();
        self.silence = Duration::ZERO;
    }

    /// Takes in a message, and says whether `body` is the next piece of the peer's stream.
    #[inline]
    pub fn receive(&mut self, route: Route, header: Header, body: &[u8]) -> Result<bool, Loss> {
        let Some(path) = self.paths.heard(route) else { return Ok(false) };
        path.hear(Header::LEN + body.len());
        self.silence = Duration::ZERO;
        self.session.is_confirmed = true;
        match (&self.lost, header.kind) {
            (None, Kind::Reset) => return Err(Loss::GaveUp),
            (None | Some(Loss::Left), Kind::Probe) => path.schedule(Kind::Answer),
            (None, Kind::Answer) => path.confirm(),
            (None, _) | (Some(Loss::Left), _) | (Some(_), Kind::Reset) => {}
            (Some(_), _) => path.schedule(Kind::Reset),
        }
        if self.lost.is_some() {
            return Ok(false);
        }
        self.outgoing.acknowledge(header.ack);
        if self.outgoing.is_drained() {
            self.holds_tensors = false;
            self.is_suspect = false;
        }
        // Sending again only to a peer that answers spares one that is just slow.
        if header.kind == Kind::Answer && std::mem::take(&mut self.is_suspect) {
            self.outgoing.rewind();
        }
        if header.kind != Kind::Data {
            return Ok(false);
        }
        let arrival = self.incoming.receive(header.sequence, body).map_err(Loss::Protocol)?;
        path.counts.duplicates += u64::from(arrival == Arrival::Duplicate);
        Ok(arrival == Arrival::Next)
    }

    /// Lets `elapsed` pass, and fails if the peer has been silent for too long.
    pub fn tick(
        &mut self,
        elapsed: Duration,
        timing: Timing,
        roster: &Roster,
        wire: &mut impl Wire,
    ) -> Result<(), Loss> {
        self.silence += elapsed;
        if self.lost.is_some() {
            if self.silence >= LINGER {
                self.paths.tried.iter_mut().for_each(Path::unschedule_all);
            }
            return Ok(());
        }
        if self.silence >= timing.peer_timeout {
            return Err(self.explain_silence(timing, roster));
        }
        self.since_probe += elapsed;
        if self.since_probe >= timing.stall_timeout {
            self.since_probe = Duration::ZERO;
            self.paths.probe(timing.path_timeout, wire);
        }
        let peer_silence = self.paths.up().next().map(|_| self.silence);
        for path in &mut self.paths.tried {
            path.tick(elapsed, timing, peer_silence);
        }
        let is_stalled = self.outgoing.tick(elapsed) >= timing.stall_timeout;
        if let Some(control_path) = self.paths.control_path() {
            if is_stalled {
                self.is_suspect = true;
                control_path.doubt(timing);
            } else if control_path.quiet >= timing.heartbeat {
                self.outgoing.trim();
            }
        }
        if self.incoming.told != self.incoming.next {
            self.schedule_ack();
        }
        Ok(())
    }

    fn explain_silence(&self, timing: Timing, roster: &Roster) -> Loss {
        match self.paths.trouble() {
            Some(why) => Loss::Disconnected(why.clone()),
            None if self.paths.have_reached_peer() => Loss::Silent(timing.peer_timeout),
            None => Loss::Unreachable(self.paths.far_ends(roster)),
        }
    }

    fn schedule_ack(&mut self) {
        if let Some(path) = self.paths.latest() {
            path.schedule(Kind::Ack);
        }
    }

    pub fn lose(&mut self, cause: Loss) {
        self.outgoing.discard();
        self.incoming.discard();
        self.silence = Duration::ZERO;
        let is_ours = matches!(cause, Loss::Silent(_) | Loss::Disconnected(_) | Loss::Protocol(_));
        for path in &mut self.paths.tried {
            path.unschedule_all();
            if is_ours && path.health() != Health::Unheard {
                path.schedule(Kind::Reset);
            }
        }
        if cause == Loss::Left {
            self.schedule_ack();
        }
        self.lost = Some(cause);
        self.is_newly_lost = true;
    }

    /// Whether a transmission would find nothing to do, as it would after most arrivals.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.outgoing.backlog() == 0
            && !self.incoming.is_ack_due()
            && self.lost.is_none()
            && self.paths.have_reached_peer()
            && self.paths.tried.iter().all(Path::is_quiet)
    }

    /// Sends what the window and the rails allow, and returns when to try again for the rest. A
    /// full window needs no timer, as the acknowledgement that opens it is a message.
    pub fn transmit(
        &mut self,
        our_address: &[u8],
        now: Duration,
        flush: Flush,
        wire: &mut impl Wire,
    ) -> Option<Duration> {
        if std::mem::take(&mut self.is_newly_lost) {
            for path in &self.paths.tried {
                wire.abandon(path.route);
            }
        }
        let Session { stamp, greeting, .. } = self.session;
        let ack = self.incoming.next;
        let header = Header { stamp, sequence: 0, ack, kind: Kind::Data, rail: 0 };
        let mut retry_at = self.transmit_stream(header, now, flush, wire);
        if self.incoming.is_ack_due() && self.lost.is_none() {
            self.schedule_ack();
        }
        for path in &mut self.paths.tried {
            while let Some(kind) = path.next_scheduled() {
                let header = Header { kind, rail: path.route.ours, ..header };
                let is_sent = if kind.has_greeting() {
                    let messages = greeting.messages(header, our_address, self.paths.max_message);
                    messages.iter().all(|message| path.send(message, now, wire))
                } else {
                    path.send(&header.encode(), now, wire)
                };
                if !is_sent {
                    retry_at = Some(retry_at.unwrap_or(Duration::MAX).min(path.retry_at()));
                    break;
                }
                path.unschedule(kind);
                self.incoming.told = ack;
            }
        }
        retry_at
    }

    fn transmit_stream(
        &mut self,
        header: Header,
        now: Duration,
        flush: Flush,
        wire: &mut impl Wire,
    ) -> Option<Duration> {
        if self.paths.choose_control_path() {
            self.outgoing.rewind();
        }
        let room = self.paths.max_message - Header::LEN;
        let control_path = self.paths.control_path()?;
        if control_path.health() == Health::Failed {
            self.is_suspect = true;
            return None;
        }
        let header = Header { rail: control_path.route.ours, ..header };
        while self.outgoing.can_send() {
            if flush == Flush::FullMessages && self.outgoing.backlog() < room {
                return Some(now);
            }
            let is_resending = self.outgoing.is_resending();
            if !self
                .outgoing
                .send_next(header, room, |message| control_path.send(message, now, wire))
            {
                return Some(control_path.retry_at());
            }
            control_path.counts.resent += u64::from(is_resending);
            self.incoming.told = header.ack;
        }
        None
    }
}
