//! The reader's side of a transfer, with the scheduler that spreads chunks over paths.

use std::{ops::Range, time::Duration};

use rangemap::RangeSet;
use slotmap::{Key, KeyData};

use super::{Notice, Transfer, Transfers};
use crate::{
    Loss, Rank,
    protocol::{
        Refusal, Remote, Route, Wire,
        frame::{Descriptor, Frame, TransferId, Violation},
        links::Links,
        load::CHUNKS_IN_FLIGHT,
        paths::Path,
    },
};

/// Striping cuts no finer than this: below it, a read costs more than a second path saves.
const MIN_STRIPE: usize = 128 << 10;

#[derive(Default)]
pub(super) struct Source {
    /// What we asked this peer for, and has yet to arrive.
    pub wanted: RangeSet<usize>,
    reads: usize,
    is_stopped: bool,
}

/// Bytes that we may read, from `next` on. The descriptor points at `range.start`.
pub(super) struct Grant {
    id: TransferId,
    range: Range<usize>,
    next: usize,
    descriptor: Descriptor,
}

pub(super) struct Read {
    id: TransferId,
    pub route: Route,
    range: Range<usize>,
}

impl Transfers {
    /// How soon to try again after a rail has refused a read.
    pub const RETRY: Duration = Duration::from_micros(200);

    /// Fetches `range` from `peer`, without asking if an offer has already said where it is.
    pub fn fetch(
        &mut self,
        peer: Rank,
        (id, range): (TransferId, Range<usize>),
        offered: Descriptor,
        links: &mut Links,
    ) {
        let transfer = self.table.get_mut(&id).expect("fetches are of expected transfers");
        transfer.sources.entry(peer).or_default().wanted.insert(range.clone());
        if offered.is_empty() {
            links.push(peer, &Frame::Pull { id, range, staged: false });
        } else {
            let grant = Grant { id, next: range.start, range, descriptor: offered };
            self.lane(peer).grants.push_back(grant);
        }
    }

    /// The transfer, if we still fetch it from `peer`. What comes must be what we asked for.
    fn awaiting(
        &mut self,
        peer: Rank,
        id: TransferId,
        range: &Range<usize>,
    ) -> Result<Option<&mut Transfer>, Violation> {
        let Some(transfer) = self.table.get_mut(&id) else { return Ok(None) };
        let Some(source) = transfer.sources.get(&peer).filter(|source| !source.is_stopped) else {
            return Ok(None);
        };
        match source.wanted.get(&range.start) {
            Some(wanted) if range.start < range.end && range.end <= wanted.end => {
                Ok(Some(transfer))
            }
            _ => Err("a range came that was not asked for"),
        }
    }

    pub fn handle_grant(
        &mut self,
        peer: Rank,
        (id, range): (TransferId, Range<usize>),
        descriptor: Descriptor,
    ) -> Result<(), Violation> {
        if self.awaiting(peer, id, &range)?.is_some() {
            self.lane(peer).grants.push_back(Grant { id, next: range.start, range, descriptor });
        }
        Ok(())
    }

    pub fn handle_bytes(
        &mut self,
        peer: Rank,
        (id, offset): (TransferId, usize),
        bytes: &[u8],
        links: &mut Links,
    ) -> Result<(), Violation> {
        let range = offset..offset.wrapping_add(bytes.len());
        if let Some(transfer) = self.awaiting(peer, id, &range)? {
            transfer.payload.write(offset, bytes);
            self.arrived(peer, id, range, links);
        }
        Ok(())
    }

    pub fn handle_read(&mut self, token: u64, links: &mut Links) {
        let Some(Read { id, route, range }) = self.reads.remove(KeyData::from_ffi(token).into())
        else {
            return;
        };
        links.open(route.peer).note_life();
        self.untimed.push((route, range.len()));
        let source = self.table.get_mut(&id).and_then(|t| t.sources.get_mut(&route.peer));
        source.expect("a source outlives its reads").reads -= 1;
        self.arrived(route.peer, id, range, links);
    }

    fn arrived(&mut self, peer: Rank, id: TransferId, range: Range<usize>, links: &mut Links) {
        let transfer = self.table.get_mut(&id).expect("a transfer outlives its sources");
        transfer.have.insert(range.clone());
        transfer.sources.entry(peer).or_default().wanted.remove(range);
        let is_released = transfer.release_source(id, peer, links);
        self.resume_pulls(id);
        if is_released {
            self.notify(id, Notice::Progress);
        }
    }

    pub(super) fn start_reads(
        &mut self,
        peer: Rank,
        now: Duration,
        links: &mut Links,
        wire: &mut impl Wire,
    ) {
        let Some(lane) = self.lanes.get_mut(&peer) else { return };
        while let Some(grant) = lane.grants.front_mut() {
            let (id, rest) = (grant.id, grant.next..grant.range.end);
            let fetching = self.table.get_mut(&id).and_then(|transfer| {
                let source = transfer.sources.get_mut(&peer).filter(|source| !source.is_stopped)?;
                Some((source, &transfer.payload, transfer.chunk))
            });
            let Some((source, payload, chunk)) = fetching.filter(|_| !rest.is_empty()) else {
                lane.grants.pop_front();
                continue;
            };
            let link = links.open(peer);
            let usable = || link.paths.up().filter_map(|path| Some((path, grant.remote(path)?)));
            let stripes = usable().count();
            if stripes == 0 || payload.span(rest.clone()).is_none() {
                link.push(&Frame::Pull { id, range: rest, staged: true }, |_| ());
                lane.grants.pop_front();
                continue;
            }
            // With several paths, chunks shrink toward the end, so that all finish together.
            let share = if stripes > 1 { rest.len() / (CHUNKS_IN_FLIGHT * stripes) } else { chunk };
            let len = share.max(MIN_STRIPE).min(chunk).min(rest.len());
            let best = if stripes > 1 { soonest(usable(), len, now) } else { usable().next() };
            let Some((path, remote)) = best.filter(|(path, _)| path.load.has_room(path.max_chunk))
            else {
                return;
            };
            let len = len.min(path.max_chunk);
            let (route, range) = (path.route, rest.start..rest.start + len);
            let span = payload.span(range.clone()).expect("a part of a span");
            let read = self.reads.insert(Read { id, route, range });
            let Err(refusal) = wire.read(route, remote, &span, read.data().as_ffi()) else {
                link.paths.load(route).start(len, now);
                source.reads += 1;
                grant.next += len;
                continue;
            };
            self.reads.remove(read);
            match refusal {
                Refusal::Unsuitable => grant.descriptor.retain(|(rail, _)| *rail != route.theirs),
                Refusal::Busy => return self.is_refused = true,
                Refusal::Broken(why) => return links.lose(peer, Loss::Disconnected(why)),
            }
        }
    }
}

/// The path that would have `len` more bytes soonest. If that one is full it is worth waiting for,
/// so a slower path takes only as much of the work as it can finish in the same time.
fn soonest<'a>(
    paths: impl Iterator<Item = (&'a Path, Remote)>,
    len: usize,
    now: Duration,
) -> Option<(&'a Path, Remote)> {
    let estimated = paths.filter_map(|choice| Some((choice.0.load.estimate(len, now)?, choice)));
    estimated.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, choice)| choice)
}

impl Grant {
    /// Where `path` can read our next byte.
    fn remote(&self, path: &Path) -> Option<Remote> {
        let (_, start) = self.descriptor.iter().find(|(rail, _)| *rail == path.route.theirs)?;
        let address = start.address.wrapping_add((self.next - self.range.start) as u64);
        Some(Remote { address, ..*start })
    }
}

impl Transfer {
    /// Starts no more reads from `peer`, and returns what it had yet to supply.
    pub(super) fn stop_source(
        &mut self,
        id: TransferId,
        peer: Rank,
        links: &mut Links,
    ) -> Option<RangeSet<usize>> {
        let source = self.sources.get_mut(&peer).filter(|source| !source.is_stopped)?;
        source.is_stopped = true;
        let missing = std::mem::take(&mut source.wanted);
        self.release_source(id, peer, links);
        Some(missing)
    }

    /// Tells `peer` that we are done with its memory, if we are.
    fn release_source(&mut self, id: TransferId, peer: Rank, links: &mut Links) -> bool {
        let Source { wanted, reads, is_stopped } = &self.sources[&peer];
        let is_done = *reads == 0 && wanted.is_empty();
        if is_done {
            links.push(peer, &Frame::Done { id, complete: !is_stopped });
            self.sources.remove(&peer);
        }
        is_done
    }
}
