//! The holder's side of a transfer.

use std::{ops::Range, time::Duration};

use rangemap::RangeSet;

use super::{Notice, Transfer, Transfers};
use crate::{
    Loss, Rank,
    memory::Span,
    protocol::{
        Flush, Wire,
        link::{Link, links::Links},
        wire::frame::{Attempt, Descriptor, Frame, TransferId},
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
const RELAY_START_LIMIT: Duration = Duration::from_millis(500);

pub(super) struct Reader {
    pub attempt: Attempt,
    /// Bytes that it has been allowed to read in place.
    pub granted: usize,
    /// What we passed on before it was confirmed to us.
    pub speculation: RangeSet<usize>,
    /// What it has asked us to confirm, and we have not.
    pub checks: RangeSet<usize>,
    /// Whether it gets nothing more in this attempt.
    pub is_recalled: bool,
    /// Whether it has read all that it wants.
    pub is_done: bool,
    /// How long it has been a reader, counted in ticks.
    pub age: Duration,
}

impl Reader {
    fn new(attempt: Attempt) -> Self {
        Self {
            attempt,
            granted: 0,
            speculation: RangeSet::new(),
            checks: RangeSet::new(),
            is_recalled: false,
            is_done: false,
            age: Duration::ZERO,
        }
    }
}

/// What remains to be answered of a reader's request.
pub(crate) struct Pull {
    pub attempt: Attempt,
    pub range: Range<usize>,
    pub staged: bool,
}

/// Exposes `span` on each of our rails that may reach the link's peer.
pub(crate) fn expose(link: &Link, span: &Span, wire: &mut dyn Wire) -> Descriptor {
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
        transfer.readers.insert(peer, Reader { granted, ..Reader::new(Attempt::offered(id)) });
        self.partners += 1;
    }

    /// If we lack the transfer but it `may_come`, the pull waits a little for it.
    pub fn handle_pull(&mut self, peer: Rank, pull: Pull, may_come: bool, links: &mut Links) {
        let attempt @ Attempt { id, .. } = pull.attempt;
        let Some(transfer) = self.table.get_mut(&id) else {
            if may_come {
                return self.early.entry(id).or_default().push((peer, pull, self.now));
            }
            return links.push(peer, &Frame::Refuse { attempt });
        };
        if let Err(violation) = transfer.check_range(&pull.range) {
            return links.lose(peer, Loss::Protocol(violation));
        }
        match transfer.readers.get_mut(&peer) {
            Some(reader) if reader.attempt == attempt => reader.is_done = false,
            Some(reader) => *reader = Reader::new(attempt),
            None if id.is_relayed() && !transfer.is_stopped => {
                transfer.readers.insert(peer, Reader::new(attempt));
                self.partners += 1;
            }
            None => return links.push(peer, &Frame::Refuse { attempt }),
        }
        self.lane(peer).pulls.push_back(pull);
    }

    /// The transfer has come, or never will.
    pub fn answer_early_pulls(&mut self, id: TransferId, links: &mut Links) {
        for (peer, pull, _) in self.early.remove(&id).unwrap_or_default() {
            self.handle_pull(peer, pull, false, links);
        }
    }

    /// Sends the pulls that have waited too long for us to their next source.
    pub(super) fn refuse_late_pulls(&mut self, links: &mut Links) {
        self.early.retain(|_, early| {
            for (peer, pull, _) in
                early.extract_if(.., |(.., since)| self.now >= *since + RELAY_START_LIMIT)
            {
                links.push(peer, &Frame::Refuse { attempt: pull.attempt });
            }
            !early.is_empty()
        });
    }

    pub(super) fn handle_done(
        &mut self,
        peer: Rank,
        id: TransferId,
        complete: bool,
        links: &mut Links,
    ) {
        self.mappings.release(peer, id);
        if let Some(early) = self.early.get_mut(&id) {
            early.retain(|(reader, ..)| *reader != peer);
        }
        let Some(transfer) = self.table.get_mut(&id) else { return };
        transfer.stalled.retain(|(reader, _)| *reader != peer);
        let Some(reader) = transfer.readers.get_mut(&peer) else { return };
        if complete {
            reader.is_done = true;
            self.answer_checks(id, peer, links);
        } else {
            transfer.readers.remove(&peer);
            self.partners -= 1;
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
            let Some(transfer) = self.table.get_mut(&pull.attempt.id) else { continue };
            let is_current =
                |reader: &Reader| reader.attempt == pull.attempt && !reader.is_recalled;
            if !transfer.readers.get(&peer).is_some_and(is_current) {
                continue;
            }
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
            pull.range.start = transfer.serve(peer, &pull, ready, links.open(peer), wire);
            if !pull.range.is_empty() {
                lane.pulls.push_front(pull);
            }
        }
    }
}

impl Transfer {
    /// Grants or stages the start of `ready`, and returns where that ends.
    fn serve(
        &mut self,
        peer: Rank,
        pull: &Pull,
        ready: Range<usize>,
        link: &mut Link,
        wire: &mut impl Wire,
    ) -> usize {
        let (start, confirmed_end) = (ready.start, self.confirmed_end(&ready));
        let reader = self.readers.get_mut(&peer).expect("pulls are served to readers");
        let end = if !pull.staged
            && let Some(end) = grant(pull.attempt, &self.payload, &ready, link, wire)
        {
            reader.granted += end - start;
            end
        } else {
            stage(pull.attempt, &self.payload, ready, confirmed_end, link)
        };
        if confirmed_end < end {
            reader.speculation.insert(confirmed_end..end);
        }
        end
    }
}

/// Grants the first tensor's part of `ready` if that is worth a read, and returns where it ends.
fn grant(
    attempt: Attempt,
    payload: &Payload,
    ready: &Range<usize>,
    link: &mut Link,
    wire: &mut impl Wire,
) -> Option<usize> {
    let range = payload.pieces(ready.clone()).next().filter(is_large)?;
    let descriptor = expose(link, &payload.span(range.clone())?, wire);
    (!descriptor.is_empty()).then(|| {
        link.push(&Frame::Grant { attempt, range: range.clone(), descriptor }, |_| ());
        range.end
    })
}

/// Sends the start of `ready` in a frame, and returns where that ends. Small tensors share one.
fn stage(
    attempt: Attempt,
    payload: &Payload,
    ready: Range<usize>,
    confirmed_end: usize,
    link: &mut Link,
) -> usize {
    let most = ready.start..ready.end.min(ready.start + STAGED_FRAME);
    let mut later = payload.pieces(ready).skip(1).take_while(|piece| piece.start < most.end);
    let end = later.find(is_large).map_or(most.end, |piece| piece.start);
    let frame = Frame::Bytes { attempt, offset: most.start, is_confirmed: end <= confirmed_end };
    link.push(&frame, |tail| payload.read(most.start..end, tail));
    end
}

fn is_large(piece: &Range<usize>) -> bool {
    piece.len() >= MIN_READ
}
