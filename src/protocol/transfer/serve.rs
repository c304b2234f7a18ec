//! The holder's side of a transfer.

use std::{ops::Range, time::Duration};

use super::{Notice, Transfers};
use crate::{
    Loss, Rank,
    memory::Span,
    protocol::{
        Flush, Wire,
        frame::{Descriptor, Frame, TransferId},
        link::Link,
        links::Links,
    },
    tensor::Payload,
};

/// The most bytes staged in one frame, and the backlog at which staging pauses: so about as much
/// as a control frame can have to wait behind.
const STAGED_FRAME: usize = 64 << 10;
/// Anything shorter is staged, since it costs less to copy than to read.
const MIN_READ: usize = 16 << 10;
/// How long a pull waits for its relay to start before it is sent elsewhere. Short of this,
/// waiting is better than loading the origin with a second copy.
const LATENESS: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Reader {
    /// Bytes that it has been allowed to read in place.
    pub granted: usize,
}

/// What remains to be answered of a reader's request.
pub(in crate::protocol) struct Pull {
    pub id: TransferId,
    pub range: Range<usize>,
    pub staged: bool,
}

/// Exposes `span` on each of our rails that may reach the link's peer.
pub(in crate::protocol) fn expose(link: &Link, span: &Span, wire: &mut dyn Wire) -> Descriptor {
    let mut descriptor = Descriptor::new();
    for route in link.paths.tried.iter().map(|path| path.route) {
        if descriptor.iter().all(|(rail, _)| *rail != route.ours) {
            descriptor.extend(wire.expose(route, span).map(|remote| (route.ours, remote)));
        }
    }
    descriptor
}

impl Transfers {
    /// Keeps the transfer for a reader that was offered it, and may read without a pull.
    pub fn add_reader(&mut self, id: TransferId, peer: Rank, granted: usize) {
        let transfer = self.table.get_mut(&id).expect("offers are of held transfers");
        transfer.readers.insert(peer, Reader { granted });
    }

    /// If we lack the transfer but it `may_come`, the pull waits a little for it.
    pub fn handle_pull(&mut self, peer: Rank, pull: Pull, may_come: bool, links: &mut Links) {
        let id = pull.id;
        let Some(transfer) = self.table.get_mut(&id) else {
            if may_come {
                return self.early.entry(id).or_default().push((peer, pull, self.now));
            }
            return links.push(peer, &Frame::Refuse { id });
        };
        if let Err(violation) = transfer.check_range(&pull.range) {
            links.lose(peer, Loss::Protocol(violation));
        } else if transfer.is_stopped || !(id.is_relayed() || transfer.readers.contains_key(&peer))
        {
            links.push(peer, &Frame::Refuse { id });
        } else {
            transfer.readers.entry(peer).or_default();
            self.lane(peer).pulls.push_back(pull);
        }
    }

    /// The transfer has come, or never will.
    pub fn answer_early_pulls(&mut self, id: TransferId, links: &mut Links) {
        for (peer, pull, _) in self.early.remove(&id).unwrap_or_default() {
            self.handle_pull(peer, pull, false, links);
        }
    }

    /// Sends the pulls that have waited too long for us to their next source.
    pub fn tick(&mut self, now: Duration, links: &mut Links) {
        self.now = now;
        while self.parting.front().is_some_and(|(until, _)| *until <= now) {
            self.parting.pop_front();
        }
        self.early.retain(|&id, early| {
            for (peer, ..) in early.extract_if(.., |(.., since)| now >= *since + LATENESS) {
                links.push(peer, &Frame::Refuse { id });
            }
            !early.is_empty()
        });
    }

    pub fn handle_done(&mut self, peer: Rank, id: TransferId, complete: bool, links: &mut Links) {
        if let Some(early) = self.early.get_mut(&id) {
            early.retain(|(reader, ..)| *reader != peer);
        }
        let Some(transfer) = self.table.get_mut(&id) else { return };
        transfer.stalled.retain(|(reader, _)| *reader != peer);
        if let Some(reader) = transfer.readers.remove(&peer) {
            links.open(peer).bytes_served += if complete { reader.granted as u64 } else { 0 };
            self.notify(id, Notice::ReaderDone { peer, complete });
        }
    }

    /// Puts the pulls that were waiting for more of this transfer back in line.
    pub(super) fn resume_pulls(&mut self, id: TransferId) {
        while let Some((peer, pull)) = self.table.get_mut(&id).and_then(|t| t.stalled.pop()) {
            self.lane(peer).pulls.push_back(pull);
        }
    }

    pub(super) fn serve_pulls(
        &mut self,
        peer: Rank,
        now: Duration,
        links: &mut Links,
        wire: &mut impl Wire,
    ) {
        let Some(lane) = self.lanes.get_mut(&peer) else { return };
        while let Some(mut pull) = lane.pulls.pop_front() {
            let Some(transfer) = self.table.get_mut(&pull.id) else { continue };
            let reader = transfer.readers.get_mut(&peer).filter(|_| !transfer.is_stopped);
            let Some(reader) = reader else { continue };
            let Some(held) = transfer.have.get(&pull.range.start) else {
                transfer.stalled.push((peer, pull));
                continue;
            };
            if links.open(peer).outgoing.backlog() >= STAGED_FRAME {
                links.transmit(now, Flush::FullMessages, wire);
                if links.open(peer).outgoing.backlog() >= STAGED_FRAME {
                    return lane.pulls.push_front(pull);
                }
            }
            let ready = pull.range.start..pull.range.end.min(held.end);
            let link = links.open(peer);
            let granted =
                (!pull.staged).then(|| grant(pull.id, &transfer.payload, &ready, link, wire));
            reader.granted += granted.flatten().map_or(0, |end| end - ready.start);
            pull.range.start =
                granted.flatten().unwrap_or_else(|| stage(pull.id, &transfer.payload, ready, link));
            if !pull.range.is_empty() {
                lane.pulls.push_front(pull);
            }
        }
    }
}

/// Grants the first tensor's part of `ready` if that is worth a read, and returns where it ends.
fn grant(
    id: TransferId,
    payload: &Payload,
    ready: &Range<usize>,
    link: &mut Link,
    wire: &mut impl Wire,
) -> Option<usize> {
    let range = payload.pieces(ready.clone()).next().filter(is_large)?;
    let descriptor = expose(link, &payload.span(range.clone())?, wire);
    (!descriptor.is_empty()).then(|| {
        link.push(&Frame::Grant { id, range: range.clone(), descriptor }, |_| ());
        range.end
    })
}

/// Sends the start of `ready` in a frame, and returns where that ends. Small tensors share one.
fn stage(id: TransferId, payload: &Payload, ready: Range<usize>, link: &mut Link) -> usize {
    let most = ready.start..ready.end.min(ready.start + STAGED_FRAME);
    let mut later = payload.pieces(ready).skip(1).take_while(|piece| piece.start < most.end);
    let end = later.find(is_large).map_or(most.end, |piece| piece.start);
    link.push(&Frame::Bytes { id, offset: most.start }, |tail| payload.read(most.start..end, tail));
    end
}

fn is_large(piece: &Range<usize>) -> bool {
    piece.len() >= MIN_READ
}
