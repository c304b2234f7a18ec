//! The one way in which bulk data moves.
//!
//! A transfer is a stream of bytes that some ranks hold and others fetch; a relay does both. A
//! reader *pulls* a range, the holder *grants* its parts as it comes to have them, and the reader
//! reads those in chunks over every path, until it is *done*. What was read counts only once the
//! holder *confirms* it: see [`lending`].
//!
//! Bytes that cannot be read where they lie are gathered into a slot first ([`staging`]), and those
//! that cannot be read into their place are [`scatter`]ed from one. A few bytes go *inline*, in
//! frames, as do any that no rail can read at all.
//!
//! Keyed tensors and broadcasts differ only in who holds and who pulls. They learn of progress
//! through [`Notice`]s.

mod fair_queue;
mod fetch;
mod ipc;
mod lending;
mod ordering;
mod progress;
mod ranges;
mod reads;
mod recovery;
mod scatter;
mod serve;
mod slots;
mod sources;
mod staging;

use std::{
    collections::{BTreeSet, VecDeque},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use litemap::LiteMap;
use slotmap::{DefaultKey, SlotMap};

use super::{
    Job, Map, Wire,
    jobs::{JobHandle, Jobs, Purpose},
    link::links::Links,
    wire::frame::{Attempt, Frame, Stripe, TransferId, Violation},
};
use crate::{
    Error, Rank,
    memory::{Import, Pool},
    tensor::{OverlapCheck, Payload, Task},
};
use fair_queue::FairQueue;
use fetch::{Checking, Source};
use lending::Mappings;
use ranges::Ranges;
use reads::{Grant, Read};
use recovery::Relocating;
pub(crate) use serve::Pull;
use serve::Reader;
pub(crate) use serve::{Exposure, expose};
use slots::{SlotCount, Slots};

pub(crate) enum Notice {
    /// A source or reader has gone, so the transfer may now be whole, or quiet.
    Progress,
    /// A reader is done, with all that it asked for or not.
    ReaderDone { peer: Rank, complete: bool },
    /// A transfer that was discarded while reads were in flight has now let go of its memory.
    Gone,
    /// Some bytes have no source left. This peer was the last.
    Stranded { peer: Rank },
    /// We cannot copy to or from the transfer's memory, so it is to be discarded.
    Failed(Box<Error>),
    /// The [download](Transfers::download) of a small tensor has ended, well or not.
    Downloaded { receiver: Rank },
}

struct Transfer {
    payload: Payload,
    /// The bytes that are in place. Their sources may have yet to confirm some.
    have: Ranges,
    /// How long a read should be. A relay can pass on nothing shorter than it reads.
    chunk: usize,
    sources: LiteMap<Rank, Source>,
    /// Whom to ask for what, if a source fails.
    stripes: Vec<Stripe>,
    readers: LiteMap<Rank, Reader>,
    /// Pulls that wait for us to have more.
    stalled: Vec<(Rank, Pull)>,
    /// Until the work that callers' streams had for the payload has ended.
    ordering: Option<JobHandle>,
    relocating: Option<Relocating>,
    is_stopped: bool,
}

/// The work for one peer, over all transfers.
#[derive(Default)]
struct Lane {
    pulls: FairQueue<Pull>,
    grants: FairQueue<Grant>,
    staged_slots: SlotCount,
    bounce_slots: SlotCount,
    /// The peer's slots on its GPU, once it has granted one.
    import: Option<Arc<Import>>,
}

pub(crate) struct Transfers {
    slots: Slots,
    pub notices: VecDeque<(TransferId, Notice)>,
    table: Map<TransferId, Transfer>,
    /// How many sources and readers all transfers have together.
    partners: usize,
    /// Numbers our attempts.
    attempts: u64,
    /// Pulls of transfers that we are yet to have, and when they came.
    early: Map<TransferId, Vec<(Rank, Pull, Duration)>>,
    now: Duration,
    lanes: Map<Rank, Lane>,
    /// The lanes that may have work.
    busy: Vec<Rank>,
    reads: SlotMap<DefaultKey, Read>,
    /// Transfers that start no read, so that they can move out of the way of one that is stuck.
    draining: Vec<TransferId>,
    /// Reads that have completed since we were last told the time.
    untimed: Vec<(super::Route, usize)>,
    /// Whether a rail has refused a read, so that no completion need come to prompt the next.
    pub is_refused: bool,
    /// How many bytes have come through bounce slots.
    pub bounced_bytes: u64,
    mappings: Mappings,
    jobs: Jobs,
}

impl Transfers {
    pub fn new(pool: Arc<Pool>) -> Self {
        Self {
            slots: Slots::new(pool),
            notices: VecDeque::new(),
            table: Map::default(),
            partners: 0,
            attempts: 0,
            early: Map::default(),
            now: Duration::ZERO,
            lanes: Map::default(),
            busy: Vec::new(),
            reads: SlotMap::new(),
            draining: Vec::new(),
            untimed: Vec::new(),
            is_refused: false,
            bounced_bytes: 0,
            mappings: Mappings::default(),
            jobs: Jobs::default(),
        }
    }

    /// Adds a transfer whose bytes we have.
    pub fn hold(&mut self, id: TransferId, payload: Payload) {
        let have = Ranges::from(0..payload.len());
        self.insert(id, payload, have, usize::MAX);
    }

    /// Adds a transfer whose bytes are to be fetched.
    pub fn expect(&mut self, id: TransferId, payload: Payload, chunk: usize, links: &mut Links) {
        self.insert(id, payload, Ranges::default(), chunk);
        self.answer_early_pulls(id, links);
    }

    fn insert(&mut self, id: TransferId, payload: Payload, have: Ranges, chunk: usize) {
        let (sources, stripes, readers, stalled) = Default::default();
        let ordering = self.start_ordering(id, &payload);
        let transfer = Transfer {
            payload,
            have,
            chunk,
            sources,
            stripes,
            readers,
            stalled,
            ordering,
            relocating: None,
            is_stopped: false,
        };
        self.table.insert(id, transfer);
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// Whether any transfer has a source or a reader.
    #[inline]
    pub fn are_moving(&self) -> bool {
        self.partners > 0
    }

    /// Whether there is nothing to pass on, to answer or to read.
    #[inline]
    pub fn are_quiet(&self) -> bool {
        let is_work_done = self.untimed.is_empty() && self.busy.is_empty() && !self.is_refused;
        self.notices.is_empty() && is_work_done
    }

    pub fn contains(&self, id: TransferId) -> bool {
        self.table.contains_key(&id)
    }

    pub fn payload(&self, id: TransferId) -> Option<&Payload> {
        Some(&self.table.get(&id)?.payload)
    }

    /// The peers that we fetch the transfer from, or wait for to finish reading it.
    pub fn partners(&self, id: TransferId) -> BTreeSet<Rank> {
        let transfer = self.table.get(&id).into_iter();
        transfer.flat_map(|t| t.sources.keys().chain(t.readers.keys())).copied().collect()
    }

    /// The payload, once we have every byte, confirmed, and no read of ours is in flight.
    pub fn filled(&mut self, id: TransferId) -> Option<&mut Payload> {
        let transfer = self.table.get_mut(&id)?;
        let is_whole = transfer.have.covers(&(0..transfer.payload.len()));
        (transfer.sources.is_empty() && is_whole).then_some(&mut transfer.payload)
    }

    /// Removes the transfer, if no peer is involved in it any more.
    pub fn take_if_quiet(&mut self, id: TransferId) -> Option<Payload> {
        let transfer = self.table.get(&id)?;
        let is_quiet = transfer.sources.is_empty() && transfer.readers.is_empty();
        is_quiet.then(|| self.table.remove(&id).expect("just found").payload)
    }

    /// Stops fetching and serving, and returns the memory unless reads of ours are in flight. In
    /// that case the transfer removes itself when they have ended.
    pub fn discard(&mut self, id: TransferId, links: &mut Links) -> Option<Payload> {
        let transfer = self.table.get_mut(&id)?;
        transfer.is_stopped = true;
        transfer.relocating = None;
        let readers = Vec::from_iter(transfer.readers.keys().copied());
        let sources = Vec::from_iter(transfer.sources.keys().copied());
        for peer in readers {
            self.refuse_reader(id, peer, links);
        }
        for peer in sources {
            self.stop_source(id, peer, links);
            self.remove_stopped_source(id, peer, links);
        }
        self.take_if_quiet(id)
    }

    /// Discards a transfer that we read from `peer`, and does not wait for reads that are stuck.
    pub fn abandon(&mut self, id: TransferId, peer: Rank, links: &mut Links) {
        self.give_up_reads(id, peer, links);
        self.discard(id, links);
    }

    fn notify(&mut self, id: TransferId, notice: Notice) {
        if self.table.get(&id).is_some_and(|transfer| transfer.is_stopped) {
            let gone = self.take_if_quiet(id).map(|_| (id, Notice::Gone));
            self.notices.extend(gone);
        } else {
            self.notices.push_back((id, notice));
        }
    }

    /// Takes one of the frames that concern a transfer, other than a pull.
    pub fn handle(
        &mut self,
        peer: Rank,
        frame: Frame,
        tail: &[u8],
        links: &mut Links,
    ) -> Result<(), Violation> {
        match frame {
            Frame::Grant { attempt, range, descriptor, is_slot } => {
                self.handle_grant(peer, attempt, range, descriptor, is_slot)?;
            }
            Frame::IpcGrant { attempt, range, offset } => {
                self.handle_ipc_grant(peer, attempt, range, offset, links)?;
            }
            Frame::Bytes { attempt, offset, is_confirmed } => {
                let checking = if is_confirmed { Checking::Never } else { Checking::Batched };
                self.handle_bytes(peer, attempt, offset, tail, checking, links)?;
            }
            Frame::Check { attempt, range } => self.handle_check(peer, attempt, range, links)?,
            Frame::Confirm { attempt, range } => {
                self.handle_confirm(peer, attempt, range, links)?
            }
            Frame::Recall { attempt } => self.handle_recall(peer, attempt, links),
            Frame::Refuse { attempt } => self.handle_refuse(peer, attempt, links),
            Frame::Done { id, complete } => self.handle_done(peer, id, complete, links),
            _ => unreachable!("the engine passes on only the frames of transfers"),
        }
        Ok(())
    }

    /// Starts a job that checks a [filled](Self::filled) transfer, and ends with a notice.
    pub(super) fn compare(&mut self, id: TransferId, check: OverlapCheck) -> JobHandle {
        self.start_job(id, self.table[&id].payload.compare_task(check))
    }

    /// Starts a job that ends with a notice of progress, whether or not there is such a transfer.
    pub(super) fn start_job(&mut self, id: TransferId, task: Task) -> JobHandle {
        self.jobs.start(Purpose::Owner(id), task)
    }

    /// Starts a job for a send that has no transfer. It ends with a notice.
    pub(super) fn download(&mut self, id: TransferId, receiver: Rank, task: Task) -> JobHandle {
        self.jobs.start(Purpose::Download { id, receiver }, task)
    }

    #[inline]
    pub fn has_jobs(&self) -> bool {
        !self.jobs.0.is_empty()
    }

    pub fn poll_job(&mut self) -> Option<Job> {
        self.jobs.0.pop_front()
    }

    pub fn handle_job(&mut self, job: Job, links: &mut Links) {
        if !job.is_over() {
            self.jobs.0.push_back(job);
            return;
        }
        match (job.purpose, job.error()) {
            (Purpose::Owner(id), _) => self.notify(id, Notice::Progress),
            (Purpose::Download { id, receiver }, _) => {
                self.notify(id, Notice::Downloaded { receiver });
            }
            (Purpose::Scatter { source, .. }, Some(_)) if self.lose_if_unmapped(source, links) => {}
            (
                Purpose::Order(id)
                | Purpose::Gather { id, .. }
                | Purpose::Scatter { id, .. }
                | Purpose::Relocate(id),
                Some(error),
            ) => self.fail(id, error.clone()),
            (Purpose::Order(id), None) => self.finish_ordering(id, links),
            (Purpose::Gather { id, reader }, None) => self.grant_gathered(id, reader, links),
            (Purpose::Scatter { id, source }, None) => self.finish_scatters(id, source, links),
            (Purpose::Relocate(id), None) => self.finish_relocating(id, links),
        }
    }

    fn fail(&mut self, id: TransferId, error: Error) {
        if self.contains(id) {
            self.notify(id, Notice::Failed(error.into()));
        }
    }

    fn handle_refuse(&mut self, peer: Rank, attempt: Attempt, links: &mut Links) {
        if self.live_source(peer, attempt).is_some() {
            self.bypass(attempt.id, peer, links);
        }
    }

    pub fn lose_peer(&mut self, peer: Rank, links: &mut Links) {
        self.lanes.remove(&peer);
        self.busy.retain(|&busy| busy != peer);
        self.untimed.retain(|(route, _)| route.peer != peer);
        self.early.values_mut().for_each(|early| early.retain(|(reader, ..)| *reader != peer));
        self.orphan_reads(peer, links);
        for id in Vec::from_iter(self.table.keys().copied()) {
            if self.refuse_reader(id, peer, links) {
                self.notify(id, Notice::ReaderDone { peer, complete: false });
            }
            self.bypass(id, peer, links);
        }
        self.mappings.lose_reader(peer, self.now);
    }

    /// Lets `elapsed` pass, up to `now`.
    pub fn tick(&mut self, now: Duration, elapsed: Duration, links: &mut Links) {
        self.now = now;
        self.mappings.expire(now);
        self.refuse_late_pulls(links);
        self.leave_stalled_peers(elapsed, links);
        self.expire_reads(elapsed, links);
    }

    fn lane(&mut self, peer: Rank) -> &mut Lane {
        let lane = self.lanes.entry(peer).or_default();
        if lane.is_empty() {
            self.busy.push(peer);
        }
        lane
    }

    /// Answers pulls and starts reads, as far as links and rails allow.
    #[inline]
    pub fn advance(&mut self, now: Duration, links: &mut Links, wire: &mut impl Wire) {
        self.is_refused = false;
        if !self.untimed.is_empty() || !self.busy.is_empty() {
            self.advance_lanes(now, links, wire);
        }
    }

    #[inline(never)]
    fn advance_lanes(&mut self, now: Duration, links: &mut Links, wire: &mut impl Wire) {
        for (route, len) in self.untimed.drain(..) {
            links.open(route.peer).paths.get(route).load.finish(len, now);
        }
        let mut busy = std::mem::take(&mut self.busy);
        busy.retain(|&peer| {
            self.serve_pulls(peer, now, links, wire);
            self.start_reads(peer, now, links, wire);
            self.lanes.get(&peer).is_some_and(|lane| !lane.is_empty())
        });
        self.busy = busy;
    }
}

impl Lane {
    fn is_empty(&self) -> bool {
        self.pulls.is_empty() && self.grants.is_empty()
    }
}

impl Transfer {
    fn check_range(&self, range: &Range<usize>) -> Result<(), Violation> {
        let is_inside = range.start < range.end && range.end <= self.payload.len();
        is_inside.then_some(()).ok_or("a range lies outside its transfer")
    }
}
