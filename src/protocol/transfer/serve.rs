//! The holder's side of a transfer.

use std::{mem, ops::Range, time::Duration};

use super::{
    Notice, Transfers,
    fair_queue::Progress,
    lending::confirmed_end,
    ranges::Ranges,
    slots::{Slot, slot_len},
    staging::{Handover, STAGED_SLOTS, Staged},
};
use crate::{
    DevicePath, Health, Loss, Rank, Result, limits,
    memory::Span,
    protocol::{
        Flush, Registration, Wire,
        jobs::Purpose,
        link::{Link, links::Links},
        wire::frame::{Attempt, Descriptor, Frame, TransferId},
    },
};

/// The most bytes of a transfer in one frame, and the backlog at which serving pauses: so about as
/// much as a control frame can have to wait behind.
const INLINE_FRAME: usize = 64 << 10;
/// How long a pull waits for its relay to start before it is sent elsewhere. Short of this,
/// waiting is better than loading the origin with a second copy.
pub(super) const RELAY_START_LIMIT: Duration = Duration::from_millis(500);

pub(super) struct Reader {
    pub attempt: Attempt,
    /// Bytes that it has been, or is about to be, allowed to read.
    pub granted: usize,
    /// Bytes that it has said it has read.
    pub checked: usize,
    pub staged: Vec<Staged>,
    /// What we passed on before it was confirmed to us.
    pub speculation: Ranges,
    /// What it has asked us to confirm, and we have not.
    pub checks: Ranges,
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
            checked: 0,
            staged: Vec::new(),
            speculation: Ranges::default(),
            checks: Ranges::default(),
            is_recalled: false,
            is_done: false,
            age: Duration::ZERO,
        }
    }
}

/// What remains to be answered of a reader's request.
#[derive(Clone)]
pub(crate) struct Pull {
    pub attempt: Attempt,
    pub range: Range<usize>,
    /// Whether it wants the bytes in frames.
    pub is_inline: bool,
}

pub(crate) enum Exposure {
    /// The first `len` bytes can be read where the descriptor says.
    Ready { len: usize, descriptor: Descriptor },
    /// Ask again after the rails' next event.
    Registering,
    /// This memory cannot be read in place, though other memory may be.
    Refused,
    /// The rails have lost their way to the peer, so that no memory would do.
    Unreachable,
}

/// Exposes `span` on each of our rails that may reach the link's peer. They register it together.
pub(crate) fn expose(link: &Link, span: &Span, wire: &mut dyn Wire) -> Exposure {
    if span.device().is_some() {
        return Exposure::Refused;
    }
    let mut len = span.len();
    let mut descriptor = Descriptor::new();
    let mut is_registering = false;
    let mut is_refused = span.is_borrowed();
    for path in &link.paths.tried {
        let route = path.route;
        if descriptor.iter().any(|(rail, _)| *rail == route.ours) {
            continue;
        }
        match wire.register(route, span) {
            Registration::Ready(registered) => {
                len = len.min(registered);
                descriptor.extend(wire.expose(route, span).map(|remote| (route.ours, remote)));
            }
            // A device that has failed may take for ever.
            Registration::Pending(_) if matches!(path.health(), Health::Failed | Health::Dead) => {}
            Registration::Pending(_) => is_registering = true,
            Registration::Refused => is_refused = true,
        }
    }
    if is_registering {
        Exposure::Registering
    } else if !descriptor.is_empty() {
        Exposure::Ready { len, descriptor }
    } else if is_refused {
        Exposure::Refused
    } else {
        Exposure::Unreachable
    }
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
            Some(reader) if reader.attempt == attempt => {
                reader.is_done = false;
                reader.release_slots(&pull.range);
            }
            Some(reader) => *reader = Reader::new(attempt),
            None if id.is_relayed() && !transfer.is_stopped => {
                transfer.readers.insert(peer, Reader::new(attempt));
                self.partners += 1;
            }
            None => return links.push(peer, &Frame::Refuse { attempt }),
        }
        let len = transfer.payload.len();
        self.lane(peer).pulls.push(len, pull);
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
        let Some(transfer) = self.table.get_mut(&id) else { return };
        let len = transfer.payload.len();
        for (peer, pull) in mem::take(&mut transfer.stalled) {
            self.lane(peer).pulls.push(len, pull);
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
        if lane.pulls.is_empty() {
            return;
        }
        let mut pulls = mem::take(&mut lane.pulls);
        pulls.take_turns(|pull| self.serve_pull(peer, pull, now, links, wire));
        self.lanes.get_mut(&peer).expect("just found").pulls = pulls;
    }

    fn serve_pull(
        &mut self,
        peer: Rank,
        pull: &mut Pull,
        now: Duration,
        links: &mut Links,
        wire: &mut impl Wire,
    ) -> Progress {
        let id = pull.attempt.id;
        let Some(transfer) = self.table.get_mut(&id) else { return Progress::Finished };
        let is_current = |reader: &Reader| reader.attempt == pull.attempt && !reader.is_recalled;
        if !transfer.readers.get(&peer).is_some_and(is_current) {
            return Progress::Finished;
        }
        let held = transfer.have.get(pull.range.start).filter(|_| transfer.ordering.is_none());
        let Some(held) = held else {
            transfer.stalled.push((peer, pull.clone()));
            return Progress::Finished;
        };
        let ready = pull.range.start..pull.range.end.min(held.end);
        let confirmed_end = confirmed_end(&transfer.sources, &ready);
        if links.open(peer).outgoing.backlog() >= INLINE_FRAME {
            links.transmit(now, Flush::FullMessages, wire);
            if links.open(peer).outgoing.backlog() >= INLINE_FRAME {
                return Progress::Blocked;
            }
        }
        let link = links.open(peer);
        let mut granted = if pull.is_inline {
            Served::Unsuitable
        } else {
            self.grant(peer, pull.attempt, &ready, link, wire)
        };
        if matches!(granted, Served::Unsuitable) && self.table[&id].payload.has_device_memory() {
            granted = self.stage_for_frame(peer, id, &ready);
        }
        let end = match granted {
            Served::UpTo(end) => end,
            Served::Later => return Progress::Blocked,
            Served::Unsuitable => self.send_inline(pull.attempt, &ready, confirmed_end, link),
        };
        if confirmed_end < end {
            self.reader(id, peer).speculation.insert(confirmed_end..end);
        }
        pull.range.start = end;
        if pull.range.is_empty() { Progress::Finished } else { Progress::Partial }
    }

    fn reader(&mut self, id: TransferId, peer: Rank) -> &mut Reader {
        let transfer = self.table.get_mut(&id).expect("a transfer outlives its readers");
        transfer.readers.get_mut(&peer).expect("pulls are served to readers")
    }

    /// Lets `peer` read the start of `ready`: where it lies if that pays, or else from a slot.
    fn grant(
        &mut self,
        peer: Rank,
        attempt: Attempt,
        ready: &Range<usize>,
        link: &mut Link,
        wire: &mut impl Wire,
    ) -> Served {
        let payload = &self.table[&attempt.id].payload;
        let run = payload.first_run(ready);
        let min_read =
            if run.is_private() { link.paths.min_private_read } else { link.paths.min_read };
        let path = self.slots.path_for(&run, link.device_path);
        let mut end = ready.end.min(ready.start + slot_len(payload, path));
        if run.device().is_some() {
            return self.stage(peer, attempt, ready.start..end, path, link, wire);
        }
        // A lone run gains nothing from a slot, but a frame may spare it the read.
        let is_short = run.len().max(payload.run_len(ready.start)) < min_read;
        if is_short && (run.len() < ready.len() || run.len() <= limits::SMALL_TENSOR) {
            end = payload.next_long_run(&(ready.start..end), min_read).unwrap_or(end);
            return self.stage(peer, attempt, ready.start..end, path, link, wire);
        }
        match expose(link, &run, wire) {
            Exposure::Ready { len, mut descriptor } => {
                let range = ready.start..ready.start + len;
                if confirmed_end(&self.table[&attempt.id].sources, &range) < range.end {
                    // The reader must ask, since we do not know ourselves.
                    descriptor.iter_mut().for_each(|(_, remote)| remote.take_backs = None);
                }
                link.push(&Frame::Grant { attempt, range, descriptor, is_slot: false }, |_| ());
                self.reader(attempt.id, peer).granted += len;
                Served::UpTo(ready.start + len)
            }
            Exposure::Registering => Served::Later,
            Exposure::Unreachable => Served::Unsuitable,
            Exposure::Refused => self.stage(peer, attempt, ready.start..end, path, link, wire),
        }
    }

    /// Starts to gather `range` into a slot, unless it is so short that a frame costs less.
    fn stage(
        &mut self,
        peer: Rank,
        attempt: Attempt,
        range: Range<usize>,
        path: DevicePath,
        link: &Link,
        wire: &mut impl Wire,
    ) -> Served {
        if range.len() <= limits::SMALL_TENSOR {
            return Served::Unsuitable;
        }
        let mut slot = match self.take_slot(peer, attempt.id, range.len(), path) {
            Ok(Some(slot)) => slot,
            Ok(None) => return Served::Later,
            Err(_) => return Served::Unsuitable,
        };
        if let (DevicePath::Ipc, Some((_, offset))) = (path, slot.span.in_gpu_slots()) {
            return self.start_gather(
                peer,
                attempt.id,
                range.start,
                slot,
                Handover::Ipc { offset },
            );
        }
        let (len, descriptor) = match expose(link, &slot.span, wire) {
            Exposure::Ready { len, descriptor } => (len, descriptor),
            Exposure::Registering => return Served::Later,
            Exposure::Refused | Exposure::Unreachable => return Served::Unsuitable,
        };
        slot.span.truncate(len);
        self.start_gather(peer, attempt.id, range.start, slot, Handover::Read(descriptor))
    }

    /// Starts to gather the start of `ready` from a GPU, to be sent in a frame.
    fn stage_for_frame(&mut self, peer: Rank, id: TransferId, ready: &Range<usize>) -> Served {
        match self.take_slot(peer, id, ready.len().min(INLINE_FRAME), DevicePath::Staged) {
            Ok(Some(slot)) => self.start_gather(peer, id, ready.start, slot, Handover::Frame),
            Ok(None) => Served::Later,
            Err(error) => {
                self.fail(id, error);
                Served::Later
            }
        }
    }

    /// A slot for up to `len` bytes, unless `peer` has all that it may for now.
    fn take_slot(
        &self,
        peer: Rank,
        id: TransferId,
        len: usize,
        path: DevicePath,
    ) -> Result<Option<Slot>> {
        let (payload, count) = (&self.table[&id].payload, &self.lanes[&peer].staged_slots);
        self.slots.take(payload, len, path, count, STAGED_SLOTS)
    }

    fn start_gather(
        &mut self,
        peer: Rank,
        id: TransferId,
        start: usize,
        slot: Slot,
        handover: Handover,
    ) -> Served {
        let range = start..start + slot.span.len();
        let task = self.table[&id].payload.gather_task(start, slot.span.clone());
        let job = self.jobs.start(Purpose::Gather { id, reader: peer }, task);
        let reader = self.reader(id, peer);
        reader.granted += range.len();
        reader.staged.push(Staged::new(range.clone(), slot, job, handover));
        Served::UpTo(range.end)
    }

    /// Sends the start of `ready` in a frame, and returns where that ends. Short runs share one.
    fn send_inline(
        &self,
        attempt: Attempt,
        ready: &Range<usize>,
        confirmed_end: usize,
        link: &mut Link,
    ) -> usize {
        let payload = &self.table[&attempt.id].payload;
        let most = ready.start..ready.end.min(ready.start + INLINE_FRAME);
        let end = payload.next_long_run(&most, link.paths.min_read).unwrap_or(most.end);
        let frame =
            Frame::Bytes { attempt, offset: most.start, is_confirmed: end <= confirmed_end };
        link.push(&frame, |tail| payload.append(most.start..end, tail));
        end
    }
}

/// What has come of an attempt to grant the start of a range.
enum Served {
    UpTo(usize),
    /// A slot or a registration is missing for now.
    Later,
    /// The bytes must go in a frame.
    Unsuitable,
}
