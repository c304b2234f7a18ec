//! Whom to fetch from: each stripe's first source, and the next if that fails or stalls.

use std::{ops::Range, time::Duration};

use super::{Notice, Transfer, Transfers, ranges::Ranges, serve::RELAY_START_LIMIT};
use crate::{
    Rank,
    protocol::{
        link::links::Links,
        wire::frame::{Descriptor, Stripe, TransferId},
    },
};

impl Transfers {
    /// Fetches an expected transfer. The stripes must tile it, and end with the same `origin`.
    pub fn fetch_striped(
        &mut self,
        id: TransferId,
        stripes: Vec<Stripe>,
        origin: Rank,
        links: &mut Links,
    ) {
        let everything = stripes.iter().map(|stripe| stripe.range.clone()).collect();
        self.table.get_mut(&id).expect("fetches are of expected transfers").stripes = stripes;
        self.fetch_missing(id, &everything, origin, links);
    }

    /// Fetches no more of the transfer from `peer`.
    pub fn bypass(&mut self, id: TransferId, peer: Rank, links: &mut Links) {
        let Some(transfer) = self.table.get_mut(&id) else { return };
        for stripe in &mut transfer.stripes {
            stripe.sources.retain(|source| *source != peer);
        }
        if !transfer.sources.contains_key(&peer) {
            return;
        }
        tracing::debug!(peer, "leaving a source");
        self.stop_source(id, peer, links);
        let transfer = &self.table[&id];
        let source = &transfer.sources[&peer];
        if source.reads == 0 {
            self.settle_source(id, peer, links);
        } else if transfer.assign(&source.wanted, links).is_none() {
            // The caller need not wait for the reads to learn that.
            self.notify(id, Notice::Stranded { peer });
        }
    }

    /// Asks the next sources for what `last` will not supply.
    pub(super) fn fetch_missing(
        &mut self,
        id: TransferId,
        missing: &Ranges,
        last: Rank,
        links: &mut Links,
    ) {
        let Some(parts) = self.table[&id].assign(missing, links) else {
            return self.notify(id, Notice::Stranded { peer: last });
        };
        for (range, source) in parts {
            self.fetch(id, source, range, Descriptor::new(), links);
        }
        self.notify(id, Notice::Progress);
    }

    /// A peer that does not answer may be alive, but nobody waits for it who has another source.
    /// Nor does a relay wait for such a reader, since that has another source too. And one that
    /// waits for its caller's stream is as late as one that has not been called.
    pub(super) fn leave_stalled_peers(&mut self, elapsed: Duration, links: &mut Links) {
        let (mut sources, mut readers) = (Vec::new(), Vec::new());
        for (&id, transfer) in self.table.iter_mut().filter(|(_, t)| !t.stripes.is_empty()) {
            for (&peer, source) in &mut transfer.sources {
                source.age += elapsed;
                if links.is_stalled(peer, source.age) {
                    sources.push((id, peer));
                }
            }
            for (&peer, reader) in &mut transfer.readers {
                reader.age += elapsed;
                let are_we_late = transfer.ordering.is_some() && reader.age >= RELAY_START_LIMIT;
                if are_we_late || links.is_stalled(peer, reader.age) {
                    readers.push((id, peer));
                }
            }
        }
        for (id, peer) in readers {
            self.refuse_reader(id, peer, links);
            self.notify(id, Notice::ReaderDone { peer, complete: false });
        }
        for (id, peer) in sources {
            if self.table.get(&id).is_some_and(|transfer| transfer.can_do_without(peer, links)) {
                self.give_up_reads(id, peer, links);
                self.bypass(id, peer, links);
            }
        }
    }
}

impl Transfer {
    /// Whom to ask for each part of `missing`, unless some part has nobody.
    fn assign(&self, missing: &Ranges, links: &Links) -> Option<Vec<(Range<usize>, Rank)>> {
        if self.is_stopped || (self.stripes.is_empty() && !missing.is_empty()) {
            return None;
        }
        let mut parts = Vec::new();
        for Stripe { range, sources } in &self.stripes {
            for part in missing.overlapping(range) {
                let source = sources.iter().find(|&&source| links.may_reach(source))?;
                parts.push((range.start.max(part.start)..range.end.min(part.end), *source));
            }
        }
        Some(parts)
    }

    /// Whether every stripe has a source to fall back on after `peer`. The last is the origin,
    /// which we never leave.
    fn can_do_without(&self, peer: Rank, links: &Links) -> bool {
        let is_other = |&origin: &Rank| origin != peer && links.may_reach(origin);
        self.stripes.iter().all(|stripe| stripe.sources.last().is_some_and(is_other))
    }
}
