//! The one scheduler of reads: it cuts grants into chunks, and spreads those over paths.

use std::{ops::Range, time::Duration};

use slotmap::{DefaultKey, Key, KeyData};

use super::{Transfers, fetch::State};
use crate::{
    DType, Rank, Tensor, TensorInfo,
    memory::Span,
    protocol::{
        Refusal, Remote, Route, Wire,
        link::{Link, links::Links, load::CHUNKS_IN_FLIGHT, path::Path},
        wire::frame::{Attempt, Descriptor, Frame, TransferId},
    },
    tensor::Payload,
};

/// Striping cuts no finer than this: below it, a read costs more than a second path saves.
const MIN_STRIPE: usize = 128 << 10;
/// Small enough to be still in the cache when it is copied out.
const BOUNCE: usize = 256 << 10;

/// Bytes that we may read, from `next` on. The descriptor points at `range.start`.
pub(super) struct Grant {
    attempt: Attempt,
    range: Range<usize>,
    next: usize,
    descriptor: Descriptor,
    /// Whether a rail has refused to read straight into the destination.
    must_bounce: bool,
}

pub(super) struct Read {
    pub id: TransferId,
    pub route: Route,
    pub range: Range<usize>,
    /// Where the bytes land first, unless they go straight into place.
    pub bounce: Option<Tensor>,
    /// How long ago its path failed, if it has, counted in ticks.
    pub doubted_for: Option<Duration>,
    /// Whether its peer is lost. The link's books on it are closed, and may be another process's.
    pub is_orphan: bool,
}

enum Choice {
    Read(Route, Remote, usize),
    Wait,
    Stage,
}

impl Transfers {
    /// How soon to try again after a rail has refused a read.
    pub const RETRY: Duration = Duration::from_micros(200);

    pub(super) fn start_reads(
        &mut self,
        peer: Rank,
        now: Duration,
        links: &mut Links,
        wire: &mut impl Wire,
    ) {
        let Some(lane) = self.lanes.get_mut(&peer) else { return };
        while let Some(grant) = lane.grants.front_mut() {
            let (attempt, id, rest) =
                (grant.attempt, grant.attempt.id, grant.next..grant.range.end);
            let fetching = self.table.get_mut(&id).and_then(|transfer| {
                let source = transfer.sources.get_mut(&peer)?;
                let is_current = source.attempt == attempt && source.state == State::Reading;
                is_current.then_some((source, &transfer.payload, transfer.chunk))
            });
            let Some((source, payload, chunk)) = fetching.filter(|_| !rest.is_empty()) else {
                lane.grants.pop_front();
                continue;
            };
            if self.draining.contains(&id) {
                return;
            }
            let link = links.open(peer);
            let chunk = link.paths.chunk(chunk);
            let longest = if grant.must_bounce { chunk.min(BOUNCE) } else { chunk };
            let (route, remote, len) = match grant.choose(link, longest, now) {
                Choice::Read(route, remote, len) => (route, remote, wire.fit_read(route, len)),
                Choice::Wait => return,
                Choice::Stage => {
                    link.push(&Frame::Pull { attempt, range: rest, staged: true }, |_| ());
                    lane.grants.pop_front();
                    continue;
                }
            };
            let range = rest.start..rest.start + len;
            let info = || TensorInfo::new(DType::U8, &[len]);
            let bounce = grant.must_bounce.then(|| Tensor::pooled(&self.pool, info().ok()?).ok());
            let span = match &bounce {
                Some(bounce) => bounce.clone().and_then(whole_span),
                None => payload.span(range.clone()),
            };
            let read = Read {
                id,
                route,
                range,
                bounce: bounce.flatten(),
                doubted_for: None,
                is_orphan: false,
            };
            let read = self.reads.insert(read);
            let started = span.ok_or(Refusal::Unsuitable);
            let Err(refusal) =
                started.and_then(|span| wire.read(route, remote, &span, token(read)))
            else {
                link.paths.get(route).load.start(len, now);
                source.reads += 1;
                grant.next += len;
                continue;
            };
            self.reads.remove(read);
            match refusal {
                Refusal::Unsuitable if !grant.must_bounce => grant.must_bounce = true,
                Refusal::Unsuitable => grant.descriptor.retain(|(rail, _)| *rail != route.theirs),
                Refusal::Busy => {
                    link.paths.get(route).load.was_refused = true;
                    return self.is_refused = true;
                }
                trouble => link.paths.get(route).refused(trouble),
            }
        }
    }

    pub fn handle_read(&mut self, token: u64, links: &mut Links) {
        let Some(read) = self.end_read(token) else { return };
        let Read { id, route, range, bounce, is_orphan, .. } = read;
        if !is_orphan {
            links.open(route.peer).note_read(route, range.len());
            self.untimed.push((route, range.len()));
        }
        if let (Some(bounce), Some(transfer)) = (bounce, self.table.get_mut(&id)) {
            transfer.payload.write(range.start, bounce.as_bytes().expect("it is contiguous"));
        }
        self.arrived(id, route.peer, range, false, links);
    }

    /// Takes a read off the books, unless it has been forgotten already.
    pub(super) fn end_read(&mut self, token: u64) -> Option<Read> {
        let read = self.reads.remove(KeyData::from_ffi(token).into())?;
        let source = self.table.get_mut(&read.id).and_then(|t| t.sources.get_mut(&read.route.peer));
        source.expect("a source outlives its reads").reads -= 1;
        Some(read)
    }
}

pub(super) fn token(read: DefaultKey) -> u64 {
    read.data().as_ffi()
}

fn whole_span(tensor: Tensor) -> Option<Span> {
    let payload = Payload::source(vec![tensor]);
    payload.span(0..payload.len())
}

impl Grant {
    pub fn new(attempt: Attempt, range: Range<usize>, descriptor: Descriptor) -> Self {
        Self { attempt, next: range.start, range, descriptor, must_bounce: false }
    }

    /// Where `path` can read our next byte.
    fn remote(&self, path: &Path) -> Option<Remote> {
        let (_, start) = self.descriptor.iter().find(|(rail, _)| *rail == path.route.theirs)?;
        let address = start.address.wrapping_add((self.next - self.range.start) as u64);
        Some(Remote { address, ..*start })
    }

    /// How to get our next bytes, in a read no longer than `longest`.
    fn choose(&self, link: &Link, longest: usize, now: Duration) -> Choice {
        let usable = || link.paths.up().filter_map(|path| Some((path, self.remote(path)?)));
        let (rest, stripes) = (self.range.end - self.next, usable().count());
        if stripes == 0 {
            return if link.paths.up().next().is_some() { Choice::Stage } else { Choice::Wait };
        }
        // With several paths, chunks shrink toward the end, so that all finish together.
        let share = if stripes > 1 { rest / (CHUNKS_IN_FLIGHT * stripes) } else { longest };
        let len = share.max(MIN_STRIPE).min(longest).min(rest);
        let best = if stripes > 1 { soonest(usable(), len, now) } else { usable().next() };
        match best.filter(|(path, _)| path.load.has_room(path.max_chunk)) {
            Some((path, remote)) => Choice::Read(path.route, remote, len.min(path.max_chunk)),
            None => Choice::Wait,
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
