//! A stream of bytes each way, cut into numbered messages that may be lost, repeated or reordered.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use crate::protocol::wire::{frame::Violation, framing, header::Header};

/// Messages in flight to one peer. It bounds what a receiver must reorder, and what a frozen peer
/// can tie up.
const WINDOW: u32 = 64;

pub(crate) struct Outgoing {
    /// What has yet to be acknowledged, from `start` on. There is always room for a header before
    /// that, so that a message can be a slice of this.
    bytes: Vec<u8>,
    start: usize,
    /// Where each message in flight ends. The first has the number `acked`.
    ends: VecDeque<usize>,
    acked: u32,
    /// How many of those have gone since the last rewind, and where the next one starts.
    sent: usize,
    cursor: usize,
    /// How long we have waited for an acknowledgement, counted in ticks.
    stall: Duration,
}

impl Default for Outgoing {
    fn default() -> Self {
        Self {
            bytes: vec![0; Header::LEN],
            start: Header::LEN,
            ends: VecDeque::new(),
            acked: 0,
            sent: 0,
            cursor: Header::LEN,
            stall: Duration::ZERO,
        }
    }
}

impl Outgoing {
    /// Adds what `encode` appends as one frame.
    #[inline]
    pub fn push(&mut self, encode: impl FnOnce(&mut Vec<u8>)) {
        framing::append(&mut self.bytes, encode);
    }

    /// Bytes that have yet to be sent.
    pub fn backlog(&self) -> usize {
        self.bytes.len() - self.cursor
    }

    pub fn is_drained(&self) -> bool {
        self.start == self.bytes.len()
    }

    pub fn can_send(&self) -> bool {
        self.sent < WINDOW as usize && self.backlog() > 0
    }

    /// Whether the next message has been sent before.
    pub fn is_resending(&self) -> bool {
        self.sent < self.ends.len()
    }

    /// Offers `send` the next message, of up to `room` bytes after its header, and says whether
    /// that took it.
    pub fn send_next(
        &mut self,
        header: Header,
        room: usize,
        send: impl FnOnce(&[u8]) -> bool,
    ) -> bool {
        let start = self.cursor;
        let first_cut = self.ends.get(self.sent).copied();
        let end = first_cut.unwrap_or(self.bytes.len().min(start + room));
        let header = Header { sequence: self.acked.wrapping_add(self.sent as u32), ..header };
        let message = &mut self.bytes[start - Header::LEN..end];
        let front = message.first_chunk_mut().expect("there is room for a header");
        let covered = std::mem::replace(front, header.encode());
        let has_gone = send(message);
        message[..Header::LEN].copy_from_slice(&covered);
        if has_gone {
            self.sent += 1;
            self.cursor = end;
            if first_cut.is_none() {
                self.ends.push_back(end);
            }
        }
        has_gone
    }

    /// The peer has handled all messages before `ack`.
    pub fn acknowledge(&mut self, ack: u32) {
        let count = ack.wrapping_sub(self.acked) as usize;
        // One outside what is in flight was overtaken by a later one.
        if count == 0 || count > self.ends.len() {
            return;
        }
        self.start = self.ends[count - 1];
        self.acked = ack;
        self.stall = Duration::ZERO;
        if self.is_drained() {
            // The usual case when messages take turns, and much the quicker.
            self.bytes.truncate(Header::LEN);
            self.ends.clear();
            self.start = Header::LEN;
            self.cursor = Header::LEN;
            self.sent = 0;
        } else {
            self.forget(count);
        }
    }

    /// Drops the first `count` messages, which end at `start`.
    #[inline(never)]
    fn forget(&mut self, count: usize) {
        self.ends.drain(..count);
        self.sent = self.sent.saturating_sub(count);
        self.cursor = self.cursor.max(self.start);
        // Moving the rest forward only when it is the smaller part keeps the cost linear.
        let done = self.start - Header::LEN;
        let rest = self.bytes.len() - self.start;
        if done > rest {
            self.bytes.drain(Header::LEN..self.start);
            for end in &mut self.ends {
                *end -= done;
            }
            self.start = Header::LEN;
            self.cursor -= done;
        }
    }

    /// Has every message in flight sent again.
    pub fn rewind(&mut self) {
        self.sent = 0;
        self.cursor = self.start;
        self.stall = Duration::ZERO;
    }

    /// Lets `elapsed` pass, and returns how long the stream has been stalled.
    pub fn tick(&mut self, elapsed: Duration) -> Duration {
        if !self.is_drained() {
            self.stall += elapsed;
        }
        self.stall
    }

    /// Gives back the room that a burst took. Steady traffic keeps it, and so allocates nothing.
    pub fn trim(&mut self) {
        self.bytes.shrink_to(64 << 10);
    }

    pub fn discard(&mut self) {
        *self = Self::default();
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Arrival {
    Next,
    Early,
    Duplicate,
}

#[derive(Default)]
pub(crate) struct Incoming {
    /// We have handled all messages before this one.
    pub next: u32,
    /// The last value of that which we told the peer.
    pub told: u32,
    early: BTreeMap<u32, Vec<u8>>,
}

impl Incoming {
    /// Takes in a message, and keeps its body if that is early.
    pub fn receive(&mut self, sequence: u32, body: &[u8]) -> Result<Arrival, Violation> {
        if sequence != self.next {
            return self.receive_out_of_turn(sequence, body);
        }
        self.next = sequence.wrapping_add(1);
        Ok(Arrival::Next)
    }

    #[inline(never)]
    fn receive_out_of_turn(&mut self, sequence: u32, body: &[u8]) -> Result<Arrival, Violation> {
        match sequence.wrapping_sub(self.next) {
            1..WINDOW if self.early.insert(sequence, body.to_vec()).is_none() => Ok(Arrival::Early),
            ahead if ahead.cast_signed() < WINDOW.cast_signed() => Ok(Arrival::Duplicate),
            _ => Err("a message is beyond the window"),
        }
    }

    pub fn has_early(&self) -> bool {
        !self.early.is_empty()
    }

    /// The next piece of the stream, if it came early.
    pub fn next_piece(&mut self) -> Option<Vec<u8>> {
        let piece = self.early.remove(&self.next)?;
        self.next = self.next.wrapping_add(1);
        Some(piece)
    }

    /// Most acknowledgements ride on replies. A one-way stream needs some of its own to keep
    /// moving.
    pub fn is_ack_due(&self) -> bool {
        self.next.wrapping_sub(self.told) >= WINDOW / 4
    }

    pub fn discard(&mut self) {
        self.early.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::wire::header::Kind;

    #[test]
    fn bytes_arrive_once_and_in_order_through_loss_repeats_and_wrapping() {
        let mut die = fastrand::Rng::with_seed(3);
        let first = u32::MAX - 100;
        let mut outgoing = Outgoing { acked: first, ..Outgoing::default() };
        let mut incoming = Incoming { next: first, ..Incoming::default() };
        let header = Header { stamp: 0, sequence: 0, ack: 0, kind: Kind::Data, rail: 0 };
        let (mut written, mut read, mut network) = (Vec::new(), Vec::new(), Vec::new());
        let mut has_repeated = false;
        for round in 0.. {
            if round < 2000 {
                let frame = vec![round as u8; die.usize(..100)];
                framing::append(&mut written, |bytes| bytes.extend(&frame));
                outgoing.push(|bytes| bytes.extend(&frame));
            } else if outgoing.is_drained() {
                break;
            }
            if outgoing.can_send() {
                outgoing.send_next(header, 60, |message| {
                    network.extend((die.u8(..8) > 0).then(|| message.to_vec()));
                    die.u8(..8) > 0 || {
                        network.retain(|sent: &Vec<u8>| sent != message);
                        false
                    }
                });
            }
            if !network.is_empty() && die.u8(..8) > 0 {
                let message = network.swap_remove(die.usize(..network.len()));
                let (header, body) = Header::decode(&message).unwrap();
                let arrival = incoming.receive(header.sequence, body).unwrap();
                has_repeated |= arrival == Arrival::Duplicate;
                if arrival == Arrival::Next {
                    read.extend(body);
                    read.extend(std::iter::from_fn(|| incoming.next_piece()).flatten());
                }
            }
            match die.u8(..20) {
                0 => outgoing.rewind(),
                1..8 => outgoing.acknowledge(incoming.next.wrapping_sub(die.u32(..3))),
                _ => {}
            }
        }
        assert!(read == written);
        assert!(has_repeated);
    }
}
