//! The ordered, acknowledged stream of frames to one peer, and whether that peer is alive.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    Refusal, Roster, Route, Wire,
    frame::{Decoder, Frame, Violation},
    header::{Header, Kind},
    paths::{Backoff, Path, Paths},
};
use crate::{Loss, Rank};

/// Messages in flight to one peer. It bounds what a receiver must reorder, and what a frozen peer
/// can tie up.
const WINDOW: u32 = 64;
/// How long we keep trying to tell a lost peer so, or to acknowledge its last frame.
const LINGER: Duration = Duration::from_secs(1);
/// How long a probe gets before other pairs of rails are tried as well.
const PROBE_PATIENCE: Duration = Duration::from_millis(300);
/// An idle link keeps this much room for its stream, so that steady traffic allocates nothing.
const KEPT_CAPACITY: usize = 1 << 20;

/// The intervals by which links judge silence.
#[derive(Clone, Copy)]
pub(super) struct Timing {
    pub tick: Duration,
    pub heartbeat: Duration,
    pub peer_timeout: Duration,
}

impl Timing {
    pub fn new(roster: &Roster) -> Self {
        let peer_timeout = roster.member(roster.me).peer_timeout;
        // Members may differ in patience, and heartbeats must satisfy the least patient.
        let shortest =
            roster.iter().map(|(_, member)| member.peer_timeout).fold(peer_timeout, Duration::min);
        Self {
            tick: (shortest / 20).min(Duration::from_millis(100)),
            heartbeat: shortest / 8,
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

pub(super) struct Link {
    pub paths: Paths,
    pub lost: Option<Loss>,
    /// Whether the rails have yet to hear of the loss.
    is_newly_lost: bool,
    pub is_peer_closing: bool,
    /// The header of our next message.
    header: Header,

    /// Frames to send, from `cursor` on. Each message's header is written over the bytes before
    /// it, which have gone already, so that a message is a slice of this.
    stream: Vec<u8>,
    cursor: usize,
    /// The peer has handled all our messages before this one.
    acked: u32,
    /// Whether the peer may lack a tensor whose send has completed.
    pub holds_tensors: bool,

    /// The last acknowledgement that we sent.
    told: u32,
    early: BTreeMap<u32, Vec<u8>>,
    pub decoder: Decoder,

    /// How long since we last heard, last sent and last probed, counted in ticks.
    silence: Duration,
    quiet: Duration,
    since_probe: Duration,
}

impl Link {
    pub fn new(roster: &Roster, peer: Rank) -> Self {
        let (from, stamp) = (roster.me, roster.stamp(roster.me, peer));
        Self {
            paths: Paths::new(roster, peer),
            lost: None,
            is_newly_lost: false,
            is_peer_closing: false,
            header: Header { stamp, from, sequence: 0, ack: 0, kind: Kind::Data, rail: 0 },
            stream: vec![0; Header::LEN],
            cursor: Header::LEN,
            acked: 0,
            holds_tensors: false,
            told: 0,
            early: BTreeMap::new(),
            decoder: Decoder::default(),
            silence: Duration::ZERO,
            quiet: Duration::ZERO,
            since_probe: Duration::ZERO,
        }
    }

    pub fn push(&mut self, frame: &Frame, tail: impl FnOnce(&mut Vec<u8>)) {
        if self.lost.is_none() {
            frame.encode(&mut self.stream, tail);
        }
    }

    /// Bytes that have yet to be sent.
    pub fn backlog(&self) -> usize {
        self.stream.len() - self.cursor
    }

    fn is_drained(&self) -> bool {
        self.backlog() == 0 && self.acked == self.header.sequence
    }

    /// Whether closing need not wait for this peer: it has handled every frame, or never will, or
    /// is owed nothing and has most likely exited before we first called.
    pub fn is_settled(&self) -> bool {
        let is_absent = self.paths.up().next().is_none() && self.silence >= LINGER;
        self.lost.is_some() || self.is_drained() || (is_absent && !self.holds_tensors)
    }

    /// Whether closing the rails now would keep something from a peer that may be waiting for it.
    pub fn is_lingering(&self, wire: &impl Wire) -> bool {
        let sending = |path: &Path| path.owed.is_some() || wire.is_sending(path.route);
        self.lost == Some(Loss::Left) && self.silence < LINGER && self.paths.up().any(sending)
    }

    pub fn note_life(&mut self) {
        self.silence = Duration::ZERO;
    }

    /// Takes in a message, and says whether `body` is the next piece of the peer's stream.
    pub fn receive(&mut self, route: Route, header: Header, body: &[u8]) -> Result<bool, Loss> {
        let Some(path) = self.paths.heard(route) else { return Ok(false) };
        self.silence = Duration::ZERO;
        match (&self.lost, header.kind) {
            (None, Kind::Reset) => return Err(Loss::GaveUp),
            (None, Kind::Probe) => path.owed = Some(Kind::Ack),
            (None, _) => {}
            (Some(Loss::Left), _) | (Some(_), Kind::Reset) => return Ok(false),
            (Some(_), _) => {
                path.owed = Some(Kind::Reset);
                return Ok(false);
            }
        }
        // An acknowledgement outside what is in flight was overtaken by a later one.
        if header.ack.wrapping_sub(self.acked) <= self.in_flight() {
            self.acked = header.ack;
            self.holds_tensors &= !self.is_drained();
        }
        if header.kind != Kind::Data {
            return Ok(false);
        }
        self.order(header.sequence, body).map_err(Loss::Protocol)
    }

    fn order(&mut self, sequence: u32, body: &[u8]) -> Result<bool, Violation> {
        match sequence.wrapping_sub(self.header.ack) {
            0 => {
                self.advance();
                return Ok(true);
            }
            1..WINDOW => _ = self.early.insert(sequence, body.to_vec()),
            ahead if ahead.cast_signed() < 0 => {}
            _ => return Err("a message is beyond the window"),
        }
        Ok(false)
    }

    /// The next piece of the peer's stream, if it came early.
    pub fn next_piece(&mut self) -> Option<Vec<u8>> {
        self.early.remove(&self.header.ack).inspect(|_| self.advance())
    }

    fn advance(&mut self) {
        self.header.ack = self.header.ack.wrapping_add(1);
        // Most acknowledgements ride on replies. These keep a one-way stream moving.
        if self.header.ack.wrapping_sub(self.told) >= WINDOW / 4 {
            self.owe(Kind::Ack);
        }
    }

    fn in_flight(&self) -> u32 {
        self.header.sequence.wrapping_sub(self.acked)
    }

    fn owe(&mut self, kind: Kind) {
        if let Some(path) = self.paths.control() {
            path.owed = Some(kind);
        }
    }

    /// Lets `elapsed` pass, and fails if the peer or a path has been silent for too long.
    pub fn tick(&mut self, elapsed: Duration, timing: Timing, roster: &Roster) -> Result<(), Loss> {
        self.silence += elapsed;
        self.quiet += elapsed;
        self.since_probe += elapsed;
        if self.lost.is_some() {
            if self.silence >= LINGER {
                self.paths.all.iter_mut().for_each(|path| path.owed = None);
            }
            return Ok(());
        }
        if self.silence >= timing.peer_timeout {
            let tried =
                BTreeSet::from_iter(self.paths.tried().map(|path| roster.far_end(path.route)));
            return Err(match self.paths.up().next() {
                Some(_) => Loss::Silent(timing.peer_timeout),
                None => Loss::Unreachable(Vec::from_iter(tried).join(", ")),
            });
        }
        if let Some(route) = self.paths.tick(elapsed, timing.peer_timeout) {
            let (rail, after) = (roster.far_end(route), timing.peer_timeout);
            return Err(Loss::Disconnected(format!("{rail}: no read completed for {after:?}")));
        }
        if self.quiet >= timing.heartbeat || self.told != self.header.ack {
            self.owe(Kind::Ack);
        }
        if self.since_probe >= PROBE_PATIENCE.min(timing.heartbeat) {
            self.since_probe = Duration::ZERO;
            self.paths.try_more();
        }
        Ok(())
    }

    pub fn lose(&mut self, cause: Loss) {
        (self.stream, self.cursor) = (Vec::new(), 0);
        self.early.clear();
        self.silence = Duration::ZERO;
        self.paths.all.iter_mut().for_each(|path| path.owed = None);
        match cause {
            Loss::Left => self.owe(Kind::Ack),
            Loss::Silent(_) | Loss::Disconnected(_) | Loss::Protocol(_) => self.owe(Kind::Reset),
            _ => {}
        }
        (self.lost, self.is_newly_lost) = (Some(cause), true);
    }

    /// Sends what the window and the rails allow, and returns when to try again for the rest. A
    /// full window needs no timer, as the acknowledgement that opens it is a message.
    pub fn transmit(
        &mut self,
        now: Duration,
        flush: Flush,
        wire: &mut impl Wire,
    ) -> Result<Option<Duration>, Loss> {
        if std::mem::take(&mut self.is_newly_lost) {
            self.paths.tried().for_each(|path| wire.abandon(path.route));
        }
        let mut retry_at = self.transmit_stream(now, flush, wire)?;
        for index in 0..self.paths.all.len() {
            let path = &mut self.paths.all[index];
            let Some(kind) = path.owed else { continue };
            let (route, header) =
                (path.route, Header { kind, rail: path.route.ours, ..self.header });
            match send(path, &header.encode(), now, wire) {
                Ok(true) => (path.owed, self.told, self.quiet) = (None, header.ack, Duration::ZERO),
                Ok(false) => retry_at = retry_at.into_iter().chain([path.backoff.retry_at]).min(),
                Err(loss) => {
                    path.owed = None;
                    if self.paths.rely_on(route) {
                        return Err(loss);
                    }
                }
            }
        }
        Ok(retry_at)
    }

    fn transmit_stream(
        &mut self,
        now: Duration,
        flush: Flush,
        wire: &mut impl Wire,
    ) -> Result<Option<Duration>, Loss> {
        let mut retry_at = None;
        while self.backlog() > 0 && self.in_flight() < WINDOW {
            let backlog = self.backlog();
            let Some(path) = self.paths.control() else { break };
            let room = path.max_message - Header::LEN;
            if flush == Flush::FullMessages && backlog < room {
                retry_at = Some(now);
                break;
            }
            let end = self.cursor + backlog.min(room);
            let message = &mut self.stream[self.cursor - Header::LEN..end];
            let header = Header { rail: path.route.ours, ..self.header };
            message[..Header::LEN].copy_from_slice(&header.encode());
            if !send(path, message, now, wire)? {
                retry_at = Some(path.backoff.retry_at);
                break;
            }
            path.owed.take_if(|kind| *kind == Kind::Ack);
            self.header.sequence = header.sequence.wrapping_add(1);
            (self.cursor, self.told, self.quiet) = (end, header.ack, Duration::ZERO);
        }
        // Moving the rest forward only when it is the smaller part keeps the cost linear.
        if self.cursor > Header::LEN + self.backlog() {
            self.stream.drain(Header::LEN..self.cursor);
            self.stream.shrink_to(KEPT_CAPACITY.max(2 * self.stream.len()));
            self.cursor = Header::LEN;
        }
        Ok(retry_at)
    }
}

/// Says whether the message went.
fn send(
    path: &mut Path,
    message: &[u8],
    now: Duration,
    wire: &mut impl Wire,
) -> Result<bool, Loss> {
    if now < path.backoff.retry_at {
        return Ok(false);
    }
    match wire.send(path.route, message) {
        Ok(()) => path.backoff = Backoff::default(),
        Err(Refusal::Broken(why)) => return Err(Loss::Disconnected(why)),
        Err(Refusal::Busy | Refusal::Unsuitable) => {
            path.backoff.refused(now);
            return Ok(false);
        }
    }
    Ok(true)
}
