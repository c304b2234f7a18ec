//! Whom to fetch from: each stripe's first source, and the next if that fails.

use std::ops::Range;

use rangemap::RangeSet;

use super::{Notice, Transfers};
use crate::{
    Rank,
    protocol::{
        frame::{Descriptor, Stripe, TransferId},
        links::Links,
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
        let missing = transfer.stop_source(id, peer, links);
        if missing.is_some() || !transfer.stripes.is_empty() {
            self.replace_source(id, peer, &missing.unwrap_or_default(), links);
        }
    }

    /// `peer` will not supply the `missing` bytes after all.
    pub(super) fn replace_source(
        &mut self,
        id: TransferId,
        peer: Rank,
        missing: &RangeSet<usize>,
        links: &mut Links,
    ) {
        let Some(transfer) = self.table.get_mut(&id) else { return };
        for stripe in &mut transfer.stripes {
            stripe.sources.retain(|source| *source != peer);
        }
        if transfer.stripes.is_empty() {
            return self.notify(id, Notice::Stranded { peer });
        }
        tracing::debug!(peer, "a source has failed; turning to the next");
        self.fetch_missing(id, missing, peer, links);
    }

    fn fetch_missing(
        &mut self,
        id: TransferId,
        missing: &RangeSet<usize>,
        last: Rank,
        links: &mut Links,
    ) {
        let parts = self.table[&id].stripes.iter().flat_map(|Stripe { range, sources }| {
            let clip = |part: &Range<usize>| range.start.max(part.start)..range.end.min(part.end);
            missing.overlapping(range).map(move |part| (clip(part), sources.clone()))
        });
        for (range, sources) in Vec::from_iter(parts) {
            let is_usable =
                |&source: &Rank| links.roster.is_peer(source) && links.open(source).lost.is_none();
            let Some(source) = sources.into_iter().find(is_usable) else {
                return self.notify(id, Notice::Stranded { peer: last });
            };
            self.fetch(source, (id, range), Descriptor::new(), links);
        }
        self.notify(id, Notice::Progress);
    }
}
