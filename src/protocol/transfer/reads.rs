//! The one scheduler of reads: it cuts grants into chunks, and spreads those over paths.

use std::{mem, ops::Range, time::Duration};

use slotmap::{DefaultKey, Key, KeyData};

use super::{
    Transfer, Transfers,
    fair_queue::Progress,
    fetch::{Checking, State},
    scatter::{BOUNCE_SLOTS, MAPPED_SCATTERS},
    slots::Slot,
};
use crate::{
    DevicePath, Rank,
    memory::Span,
    protocol::{
        Refusal, Registration, Remote, Route, Wire,
        link::{Link, links::Links, load::CHUNKS_IN_FLIGHT, path::Path},
        wire::frame::{Attempt, Descriptor, Frame, TransferId},
    },
};

/// Striping cuts no finer than this: below it, a read costs more than a second path saves.
const MIN_STRIPE: usize = 128 << 10;
/// A destination is registered this far ahead of its reads, so that the two overlap. A longer lead
/// would only make other transfers' registrations wait.
const REGISTRATION_LEAD: usize = 64 << 20;

/// Bytes that we may read, from `next` on. The descriptor points at `range.start`.
pub(super) struct Grant {
    pub attempt: Attempt,
    range: Range<usize>,
    next: usize,
    descriptor: Descriptor,
    checking: Checking,
    /// Whether a rail has refused to read straight into the destination.
    must_bounce: bool,
}

pub(super) struct Read {
    pub id: TransferId,
    pub route: Route,
    pub range: Range<usize>,
    checking: Checking,
    /// Where the bytes land first, unless they go straight into place.
    pub bounce: Option<Slot>,
    /// How long ago its path failed, if it has, counted in ticks.
    pub doubted_for: Option<Duration>,
    /// Whether its peer is lost. The link no longer counts it, and may be another process's.
    pub is_orphan: bool,
}

enum Choice {
    Read(Route, Remote, usize),
    Wait,
    Inline,
}

/// Where a read is to land.
enum Target {
    Registered {
        span: Span,
        bounce: Option<Slot>,
    },
    /// A slot or a registration is missing for now.
    Later,
    /// The rail cannot read into the memory that was tried.
    Unsuitable {
        was_bounce: bool,
    },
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
        if lane.grants.is_empty() {
            return;
        }
        let mut grants = mem::take(&mut lane.grants);
        let link = links.open(peer);
        grants.take_turns(|grant| self.start_read(peer, grant, now, link, wire));
        self.lanes.get_mut(&peer).expect("just found").grants = grants;
    }

    fn start_read(
        &mut self,
        peer: Rank,
        grant: &mut Grant,
        now: Duration,
        link: &mut Link,
        wire: &mut impl Wire,
    ) -> Progress {
        let Grant { attempt, next, checking, .. } = *grant;
        let id = attempt.id;
        let Some(transfer) = self.table.get_mut(&id) else { return Progress::Finished };
        let Some(source) = transfer.sources.get(&peer) else { return Progress::Finished };
        if source.attempt != attempt || source.state != State::Reading {
            return Progress::Finished;
        }
        if self.draining.contains(&id) || transfer.relocating.is_some() {
            return Progress::Blocked;
        }
        let wanted = source.wanted.get(next).map_or(0, |wanted| wanted.end - next);
        if link.paths.pin_memory && !grant.must_bounce {
            transfer.register_ahead(peer, next, link, wire);
        }
        let chunk = link.paths.chunk(transfer.chunk, wire);
        let (route, remote, len) = match grant.choose(link, chunk, wanted, now) {
            Choice::Read(route, remote, len) => (route, remote, len),
            Choice::Wait => return Progress::Blocked,
            Choice::Inline => {
                let range = next..grant.range.end;
                link.push(&Frame::Pull { attempt, range, is_inline: true }, |_| ());
                return Progress::Finished;
            }
        };
        if let Some(mapped) = self.map_to_scatter(grant, route, remote, len, link, wire) {
            if self.source(id, peer).scatters.len() >= MAPPED_SCATTERS {
                return Progress::Blocked;
            }
            let (len, task) = (mapped.len(), self.table[&id].payload.scatter_task(next, mapped));
            link.note_read(route, len);
            self.run_scatter(id, peer, next..next + len, task, None, checking);
            return grant.advance(len);
        }
        let (span, bounce) = match self.find_target(grant, route, len, link, wire) {
            Target::Registered { span, bounce } => (span, bounce),
            Target::Later => return Progress::Blocked,
            Target::Unsuitable { was_bounce } => return grant.fall_back(route, was_bounce),
        };
        let (range, was_bounce) = (next..next + span.len(), bounce.is_some());
        let read = Read { id, route, range, checking, bounce, doubted_for: None, is_orphan: false };
        let read = self.reads.insert(read);
        let path = link.paths.get(route);
        let Err(refusal) = wire.read(route, remote, &span, token(read)) else {
            path.load.start(span.len(), now);
            self.source(id, peer).reads += 1;
            return grant.advance(span.len());
        };
        self.reads.remove(read);
        match refusal {
            Refusal::Unsuitable => grant.fall_back(route, was_bounce),
            Refusal::Busy => {
                path.load.was_refused = true;
                self.is_refused = true;
                Progress::Blocked
            }
            trouble => {
                path.refused(trouble);
                Progress::Partial
            }
        }
    }

    /// Up to `len` of the grant's next bytes where a neighbour has them, if a job had best copy them
    /// from there: they are a slot's, or their place is in short runs.
    fn map_to_scatter(
        &self,
        grant: &Grant,
        route: Route,
        remote: Remote,
        len: usize,
        link: &Link,
        wire: &mut impl Wire,
    ) -> Option<Span> {
        let (payload, min_read) = (&self.table[&grant.attempt.id].payload, link.paths.min_read);
        let mut range = grant.next..grant.next + len;
        // A GPU copies by itself only from memory that we have pinned.
        if payload.has_device_memory() {
            return None;
        }
        if grant.checking != Checking::AtOnce {
            if payload.first_run(&range).len() >= len.min(min_read) {
                return None;
            }
            range.end = payload.next_long_run(&range, min_read).unwrap_or(range.end);
        }
        wire.map(route, remote, range.len())
    }

    /// Registered memory for up to `len` of the grant's next bytes: their place if a read into that
    /// pays, or else a bounce slot.
    fn find_target(
        &self,
        grant: &Grant,
        route: Route,
        len: usize,
        link: &Link,
        wire: &mut impl Wire,
    ) -> Target {
        let payload = &self.table[&grant.attempt.id].payload;
        let mut range = grant.next..grant.next + len;
        let (mut span, mut bounce) = (payload.first_run(&range), None);
        let is_short = span.len() < len.min(link.paths.min_read);
        let must_bounce = grant.must_bounce || span.device().is_some();
        if is_short || must_bounce {
            if !must_bounce {
                range.end = payload.next_long_run(&range, link.paths.min_read).unwrap_or(range.end);
            }
            let count = &self.lanes[&route.peer].bounce_slots;
            // Whatever comes by a rail from a neighbour lies in host memory.
            let path = match link.device_path {
                DevicePath::GpuDirect => self.slots.path_for(&span, DevicePath::GpuDirect),
                _ => DevicePath::Staged,
            };
            let slot = match self.slots.take(payload, range.len(), path, count, BOUNCE_SLOTS) {
                Ok(Some(slot)) => slot,
                Ok(None) => return Target::Later,
                Err(_) => return Target::Unsuitable { was_bounce: true },
            };
            span = slot.span.clone();
            bounce = Some(slot);
        }
        match wire.register(route, &span) {
            Registration::Ready(registered) => span.truncate(wire.fit_read(route, registered)),
            Registration::Pending(_) => return Target::Later,
            Registration::Refused => return Target::Unsuitable { was_bounce: bounce.is_some() },
        }
        if let Some(slot) = &mut bounce {
            slot.span.truncate(span.len());
        }
        Target::Registered { span, bounce }
    }

    pub fn handle_read(&mut self, token: u64, is_confirmed: bool, links: &mut Links) {
        let Some(read) = self.end_read(token) else { return };
        let Read { id, route, range, mut checking, bounce, is_orphan, .. } = read;
        if is_confirmed && checking == Checking::Batched {
            checking = Checking::Never;
        }
        let peer = route.peer;
        if !is_orphan {
            links.open(peer).note_read(route, range.len());
            self.untimed.push((route, range.len()));
        }
        let transfer = self.table.get_mut(&id).expect("a transfer outlives its reads");
        let source = transfer.sources.get_mut(&peer).expect("a source outlives its reads");
        if source.state != State::Reading {
            drop(bounce);
            self.settle_source(id, peer, links);
        } else if transfer.relocating.is_some() {
            source.missed.insert(range);
        } else if let Some(slot) = bounce {
            if slot.span.in_gpu_slots().is_some() {
                links.open(peer).direct_bytes += range.len() as u64;
            }
            self.start_scatter(id, peer, range, slot, checking);
        } else {
            self.arrived(id, peer, range, checking, links);
        }
    }

    /// Stops counting a read, unless it has been given up already.
    pub(super) fn end_read(&mut self, token: u64) -> Option<Read> {
        let read = self.reads.remove(KeyData::from_ffi(token).into())?;
        self.source(read.id, read.route.peer).reads -= 1;
        Some(read)
    }
}

pub(super) fn token(read: DefaultKey) -> u64 {
    read.data().as_ffi()
}

impl Transfer {
    /// Has the link's rails register the place of what `peer` is to supply after `next`.
    fn register_ahead(&mut self, peer: Rank, next: usize, link: &Link, wire: &mut impl Wire) {
        let source = self.sources.get_mut(&peer).expect("it has granted some bytes");
        let Some(wanted) = source.wanted.get(next) else { return };
        let mut ahead = source.registered_until.max(next)..wanted.end.min(next + REGISTRATION_LEAD);
        while !ahead.is_empty() {
            let run = self.payload.first_run(&(ahead.start..wanted.end));
            if run.len() < link.paths.min_read {
                let long = self.payload.next_long_run(&ahead, link.paths.min_read);
                ahead.start = long.unwrap_or(ahead.end);
                continue;
            }
            let mut asked = run.len();
            for path in link.paths.up() {
                match wire.register(path.route, &run) {
                    Registration::Ready(len) | Registration::Pending(len) => asked = asked.min(len),
                    Registration::Refused => {}
                }
            }
            ahead.start += asked;
        }
        source.registered_until = ahead.start;
    }
}

impl Grant {
    pub fn new(
        attempt: Attempt,
        range: Range<usize>,
        descriptor: Descriptor,
        checking: Checking,
    ) -> Self {
        Self { attempt, next: range.start, range, descriptor, checking, must_bounce: false }
    }

    fn advance(&mut self, len: usize) -> Progress {
        self.next += len;
        if self.next == self.range.end { Progress::Finished } else { Progress::Partial }
    }

    /// A rail that cannot read into place may read into a slot. One that cannot do that is left out.
    fn fall_back(&mut self, route: Route, was_bounce: bool) -> Progress {
        if was_bounce {
            self.descriptor.retain(|(rail, _)| *rail != route.theirs);
        } else {
            self.must_bounce = true;
        }
        Progress::Partial
    }

    /// Where `path` can read our next byte.
    fn remote(&self, path: &Path) -> Option<Remote> {
        let (_, start) = self.descriptor.iter().find(|(rail, _)| *rail == path.route.theirs)?;
        let address = start.address.wrapping_add((self.next - self.range.start) as u64);
        Some(Remote { address, ..*start })
    }

    /// How to get our next bytes, in a read no longer than `longest`. Later grants will bring the
    /// rest of the `wanted` bytes that follow.
    fn choose(&self, link: &Link, longest: usize, wanted: usize, now: Duration) -> Choice {
        let usable = || link.paths.up().filter_map(|path| Some((path, self.remote(path)?)));
        let (rest, stripes) = (self.range.end - self.next, usable().count());
        if stripes == 0 {
            return if link.paths.up().next().is_some() { Choice::Inline } else { Choice::Wait };
        }
        // With several paths, chunks shrink toward the end, so that all finish together.
        let share = if stripes > 1 { wanted / (CHUNKS_IN_FLIGHT * stripes) } else { longest };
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
