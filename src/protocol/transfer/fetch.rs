//! The reader's side of a transfer: what it has asked of whom, what has come, and what counts.

use std::{mem, ops::Range, time::Duration};

use litemap::Entry;

use super::{Notice, Transfer, Transfers, ranges::Ranges, reads::Grant, scatter::Scatter};
use crate::{
    Rank,
    protocol::{
        link::links::Links,
        wire::frame::{Attempt, Descriptor, Frame, TransferId, Violation},
    },
};

/// We have what has come confirmed after this many bytes, and at the end. So the failure of a
/// source wastes little more than this, and the frames cost nothing beside the bytes.
pub(super) const CHECK_INTERVAL: usize = 16 << 20;
/// The first check comes sooner. It tells a holder whose rails must be polled that we have begun.
const FIRST_CHECK: usize = 2 << 20;

/// When bytes that have come are to be checked with their holder.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Checking {
    /// The holder copied them, or our rail saw that they were still lent.
    Never,
    /// They are from a slot, which the check frees.
    AtOnce,
    Batched,
}

pub(super) struct Source {
    pub attempt: Attempt,
    pub state: State,
    /// What we asked this peer for, and has yet to arrive.
    pub wanted: Ranges,
    /// What has arrived since we last sent checks, and how many bytes that is.
    unchecked: Ranges,
    unchecked_len: usize,
    check_after: usize,
    /// What the holder has been asked to confirm, and has yet to.
    checking: Ranges,
    pub reads: usize,
    pub scatters: Vec<Scatter>,
    /// What came while the transfer was being relocated or had no slot, and must be asked for again.
    pub missed: Ranges,
    /// How far the rails have been asked to register the destination.
    pub registered_until: usize,
    /// How long it has been a source, counted in ticks.
    pub age: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Reading,
    /// We have said that we are done, and wait for the holder to confirm the rest.
    Done,
    /// Once our reads and the caller's stream have ended, we ask this peer for what we want.
    Recalled,
    /// Once our reads have ended, we ask the next source.
    Stopped,
}

impl Source {
    fn new(attempt: Attempt) -> Self {
        Self {
            attempt,
            state: State::Reading,
            wanted: Ranges::default(),
            unchecked: Ranges::default(),
            unchecked_len: 0,
            check_after: FIRST_CHECK,
            checking: Ranges::default(),
            reads: 0,
            scatters: Vec::new(),
            missed: Ranges::default(),
            registered_until: 0,
            age: Duration::ZERO,
        }
    }

    /// The parts of `range` that have come from here, and do not count yet.
    pub fn unconfirmed(&self, range: &Range<usize>) -> impl Iterator<Item = &Range<usize>> {
        self.unchecked.overlapping(range).iter().chain(self.checking.overlapping(range))
    }

    pub fn pull_missed(&mut self, peer: Rank, links: &mut Links) {
        for range in mem::take(&mut self.missed) {
            links.push(peer, &Frame::Pull { attempt: self.attempt, range, is_inline: true });
        }
    }

    fn send_checks(&mut self, peer: Rank, links: &mut Links) {
        for range in mem::take(&mut self.unchecked) {
            links.push(peer, &Frame::Check { attempt: self.attempt, range: range.clone() });
            self.checking.insert(range);
        }
        self.unchecked_len = 0;
        self.check_after = CHECK_INTERVAL;
    }

    /// Wants again what has not been confirmed, and returns that.
    fn void_unconfirmed(&mut self) -> Ranges {
        let mut void = mem::take(&mut self.checking);
        void.extend(mem::take(&mut self.unchecked));
        self.unchecked_len = 0;
        self.wanted.extend(void.iter().cloned());
        void
    }
}

impl Transfers {
    fn new_attempt(&mut self, id: TransferId) -> Attempt {
        self.attempts += 1;
        Attempt { id, number: self.attempts }
    }

    /// Fetches `range` from `peer`, without asking if an offer has already said where it is.
    pub fn fetch(
        &mut self,
        id: TransferId,
        peer: Rank,
        range: Range<usize>,
        offered: Descriptor,
        links: &mut Links,
    ) {
        let attempt = if offered.is_empty() { self.new_attempt(id) } else { Attempt::offered(id) };
        let transfer = self.table.get_mut(&id).expect("fetches are of expected transfers");
        let source = match transfer.sources.entry(peer) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                self.partners += 1;
                entry.insert(Source::new(attempt))
            }
        };
        source.wanted.insert(range.clone());
        if matches!(source.state, State::Recalled | State::Stopped) {
            return;
        }
        if transfer.ordering.is_some() {
            source.state = State::Recalled;
            return;
        }
        source.state = State::Reading;
        let attempt = source.attempt;
        if offered.is_empty() {
            links.push(peer, &Frame::Pull { attempt, range, is_inline: false });
        } else {
            self.queue_grant(peer, Grant::new(attempt, range, offered, Checking::Batched));
        }
    }

    fn queue_grant(&mut self, peer: Rank, grant: Grant) {
        let len = self.table[&grant.attempt.id].payload.len();
        self.lane(peer).grants.push(len, grant);
    }

    pub(super) fn source(&mut self, id: TransferId, peer: Rank) -> &mut Source {
        let transfer = self.table.get_mut(&id).expect("a transfer outlives its sources");
        transfer.sources.get_mut(&peer).expect("a source outlives its reads")
    }

    /// The source, if what `peer` says of that attempt still matters.
    pub(super) fn live_source(&mut self, peer: Rank, attempt: Attempt) -> Option<&mut Source> {
        let source = self.table.get_mut(&attempt.id)?.sources.get_mut(&peer)?;
        (source.attempt == attempt && source.state != State::Stopped).then_some(source)
    }

    /// The transfer, if we still read it in that attempt. What comes must be what we asked for.
    pub(super) fn awaiting(
        &mut self,
        peer: Rank,
        attempt: Attempt,
        range: &Range<usize>,
    ) -> Result<Option<&mut Transfer>, Violation> {
        let Some(transfer) = self.table.get_mut(&attempt.id) else { return Ok(None) };
        let Some(source) = transfer.sources.get(&peer) else { return Ok(None) };
        if source.attempt != attempt || matches!(source.state, State::Recalled | State::Stopped) {
            return Ok(None);
        }
        if range.is_empty() || !source.wanted.covers(range) {
            return Err("a range came that was not asked for");
        }
        Ok(Some(transfer))
    }

    pub(super) fn handle_grant(
        &mut self,
        peer: Rank,
        attempt: Attempt,
        range: Range<usize>,
        descriptor: Descriptor,
        is_slot: bool,
    ) -> Result<(), Violation> {
        if self.awaiting(peer, attempt, &range)?.is_some() {
            let checking = if is_slot { Checking::AtOnce } else { Checking::Batched };
            self.queue_grant(peer, Grant::new(attempt, range, descriptor, checking));
        }
        Ok(())
    }

    /// Takes bytes that have come in a frame.
    pub(super) fn handle_bytes(
        &mut self,
        peer: Rank,
        attempt: Attempt,
        offset: usize,
        bytes: &[u8],
        checking: Checking,
        links: &mut Links,
    ) -> Result<(), Violation> {
        let range = offset..offset.wrapping_add(bytes.len());
        let Some(transfer) = self.awaiting(peer, attempt, &range)? else { return Ok(()) };
        if transfer.relocating.is_some() {
            self.source(attempt.id, peer).missed.insert(range);
        } else if transfer.payload.has_device_memory() {
            self.scatter_inline(attempt.id, peer, offset, bytes, checking);
        } else {
            transfer.payload.write(offset, bytes).expect("only a GPU's copies can fail");
            self.arrived(attempt.id, peer, range, checking, links);
        }
        Ok(())
    }

    /// Bytes from `peer` are in place. Relays pass them on at once, and confirm them later.
    pub(super) fn arrived(
        &mut self,
        id: TransferId,
        peer: Rank,
        range: Range<usize>,
        mut checking: Checking,
        links: &mut Links,
    ) {
        let transfer = self.table.get_mut(&id).expect("a transfer outlives its sources");
        let source = transfer.sources.get_mut(&peer).expect("a source outlives its reads");
        transfer.have.insert(range.clone());
        source.wanted.remove(&range);
        if checking == Checking::Batched && id.has_checksums() {
            checking = Checking::Never;
        }
        if checking != Checking::Never {
            source.unchecked_len += range.len();
            source.unchecked.insert(range);
        }
        if checking == Checking::AtOnce || source.unchecked_len >= source.check_after {
            source.send_checks(peer, links);
        }
        let is_over = source.wanted.is_empty();
        self.resume_pulls(id);
        if is_over {
            self.settle_source(id, peer, links);
        }
    }

    pub(super) fn handle_confirm(
        &mut self,
        peer: Rank,
        attempt: Attempt,
        range: Range<usize>,
        links: &mut Links,
    ) -> Result<(), Violation> {
        if range.is_empty() {
            return Err("an empty range is confirmed");
        }
        if let Some(source) = self.live_source(peer, attempt) {
            source.checking.remove(&range);
            self.answer_all_checks(attempt.id, links);
            self.settle_source(attempt.id, peer, links);
        }
        Ok(())
    }

    pub(super) fn handle_recall(&mut self, peer: Rank, attempt: Attempt, links: &mut Links) {
        if self.live_source(peer, attempt).is_some() {
            self.end_attempt(attempt.id, peer, State::Recalled, links);
            self.settle_source(attempt.id, peer, links);
        }
    }

    /// Starts no more reads from `peer`.
    pub(super) fn stop_source(&mut self, id: TransferId, peer: Rank, links: &mut Links) {
        self.end_attempt(id, peer, State::Stopped, links);
    }

    /// Whatever the holder has not confirmed may be garbage, here and wherever we passed it on.
    fn end_attempt(&mut self, id: TransferId, peer: Rank, next: State, links: &mut Links) {
        let transfer = self.table.get_mut(&id).expect("a transfer outlives its sources");
        let source = transfer.sources.get_mut(&peer).expect("it is a source");
        source.state = next;
        source.scatters.clear();
        source.missed = Ranges::default();
        for range in source.void_unconfirmed() {
            transfer.recall_speculation(&range, links);
            transfer.have.remove(&range);
        }
    }

    /// Takes the source's next step, if no read from it is in flight. One that is could put garbage
    /// over bytes that we fetched again.
    pub(super) fn settle_source(&mut self, id: TransferId, peer: Rank, links: &mut Links) {
        let Some(transfer) = self.table.get_mut(&id) else { return };
        let Some(source) = transfer.sources.get_mut(&peer) else { return };
        if source.reads > 0 {
            return;
        }
        if source.state == State::Reading && source.wanted.is_empty() {
            source.send_checks(peer, links);
            links.push(peer, &Frame::Done { id, complete: true });
            source.state = State::Done;
        }
        match source.state {
            State::Done if source.checking.is_empty() => {
                transfer.sources.remove(&peer);
                self.partners -= 1;
                self.notify(id, Notice::Progress);
            }
            State::Reading | State::Done => {}
            State::Recalled if transfer.ordering.is_some() => {}
            State::Recalled => {
                self.attempts += 1;
                let attempt = Attempt { id, number: self.attempts };
                source.attempt = attempt;
                source.state = State::Reading;
                for range in source.wanted.iter().cloned() {
                    links.push(peer, &Frame::Pull { attempt, range, is_inline: false });
                }
            }
            State::Stopped => {
                let missing = self.remove_stopped_source(id, peer, links).expect("it has no reads");
                self.fetch_missing(id, &missing, peer, links);
            }
        }
    }

    /// Lets go of a stopped source unless it has reads in flight, and returns what we lack of it.
    pub(super) fn remove_stopped_source(
        &mut self,
        id: TransferId,
        peer: Rank,
        links: &mut Links,
    ) -> Option<Ranges> {
        let sources = &mut self.table.get_mut(&id)?.sources;
        if sources.get(&peer)?.reads > 0 {
            return None;
        }
        links.push(peer, &Frame::Done { id, complete: false });
        self.partners -= 1;
        sources.remove(&peer).map(|source| source.wanted)
    }
}
