//! The reader's side of a transfer: what it has asked of whom, and what has come.

use std::ops::Range;

use rangemap::RangeSet;

use super::{Notice, Transfer, Transfers, reads::Grant};
use crate::{
    Rank,
    protocol::{
        frame::{Descriptor, Frame, TransferId, Violation},
        links::Links,
    },
};

#[derive(Default)]
pub(super) struct Source {
    /// What we asked this peer for, and has yet to arrive.
    pub wanted: RangeSet<usize>,
    pub reads: usize,
    pub is_stopped: bool,
}

impl Transfers {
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
            self.lane(peer).grants.push_back(Grant::new(id, range, offered));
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
            self.lane(peer).grants.push_back(Grant::new(id, range, descriptor));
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

    pub(super) fn arrived(
        &mut self,
        peer: Rank,
        id: TransferId,
        range: Range<usize>,
        links: &mut Links,
    ) {
        let transfer = self.table.get_mut(&id).expect("a transfer outlives its sources");
        transfer.have.insert(range.clone());
        transfer.sources.entry(peer).or_default().wanted.remove(range);
        self.resume_pulls(id);
        self.release_source(peer, id, links);
    }

    pub(super) fn release_source(&mut self, peer: Rank, id: TransferId, links: &mut Links) {
        if self.table.get_mut(&id).is_some_and(|t| t.release_source(id, peer, links)) {
            self.notify(id, Notice::Progress);
        }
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
