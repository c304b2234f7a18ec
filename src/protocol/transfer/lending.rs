//! The one rule for lent memory: bytes count only if their holder confirms them.
//!
//! A reader sends a *check* for what it has read. That comes after the reads, so a holder that
//! still lends the memory knows that they found the right bytes, and *confirms* them. A holder can
//! therefore take its memory back at any moment, and wait for nobody. It either *refuses* its
//! readers, who turn elsewhere or fail, or goes on from other memory and *recalls* its grants.
//!
//! Within a host the reader needs no message for that. The holder counts its take-backs in shared
//! memory, and a read is confirmed if the count is still that of its grant.
//!
//! A version's chunks have checksums, which tell more than a confirmation does, and need none.
//!
//! A relay passes bytes on before they are confirmed to it, so the rule costs a pipeline one round
//! trip at its end. It confirms them only afterwards, and recalls them if they never are.

use std::{collections::VecDeque, mem, ops::Range, sync::Arc, time::Duration};

use litemap::LiteMap;

use super::{
    Notice, Transfer, Transfers,
    fetch::{CHECK_INTERVAL, Source},
    serve::Reader,
};
use crate::{
    Rank, Tensor,
    memory::Block,
    protocol::{
        Map,
        link::links::Links,
        wire::frame::{Attempt, Frame, TransferId, Violation},
    },
    tensor::Payload,
};

/// How long the rails get to end what they were doing for a reader that is lost. tcp takes 1 s.
const GRACE: Duration = Duration::from_secs(2);

/// Memory that has been taken back, while a reader may not know that yet. Its owner may write it.
/// But it stays mapped and registered, or a late read could break a connection, or crash us.
#[derive(Default)]
pub(super) struct Mappings {
    /// Until that reader is done with that transfer.
    by_reader: Map<(Rank, TransferId), Mapping>,
    /// Those of lost readers, until the given time.
    expiring: VecDeque<(Duration, Mapping)>,
}

#[derive(Default)]
struct Mapping {
    blocks: Vec<Arc<Block>>,
    len: usize,
}

impl Mappings {
    fn keep(&mut self, peer: Rank, reader: &Reader, payload: &Payload) {
        let mapping = self.by_reader.entry((peer, reader.attempt.id)).or_default();
        for block in payload.blocks() {
            block.memory().take_back();
            mapping.blocks.push(block);
        }
        mapping.blocks.extend(reader.staged.iter().map(|staged| staged.slot.span.block().clone()));
        mapping.len += payload.len();
    }

    pub fn release(&mut self, reader: Rank, id: TransferId) {
        if !self.by_reader.is_empty() {
            self.by_reader.remove(&(reader, id));
        }
    }

    pub fn lose_reader(&mut self, lost: Rank, now: Duration) {
        for (_, mapping) in self.by_reader.extract_if(|(reader, _), _| *reader == lost) {
            self.expiring.push_back((now + GRACE, mapping));
        }
    }

    pub fn expire(&mut self, now: Duration) {
        while self.expiring.front().is_some_and(|(until, _)| *until <= now) {
            self.expiring.pop_front();
        }
    }
}

impl Transfers {
    /// The bytes that are kept mapped for readers, counted once for each.
    pub fn quarantined_bytes(&self) -> usize {
        let Mappings { by_reader, expiring } = &self.mappings;
        by_reader.values().chain(expiring.iter().map(|(_, it)| it)).map(|it| it.len).sum()
    }

    pub(super) fn handle_check(
        &mut self,
        peer: Rank,
        attempt: Attempt,
        range: Range<usize>,
        links: &mut Links,
    ) -> Result<(), Violation> {
        match self.table.get_mut(&attempt.id) {
            Some(transfer) if transfer.readers.contains_key(&peer) => {
                transfer.check_range(&range)?;
                let reader = transfer.readers.get_mut(&peer).expect("just found");
                let slots = reader.staged.len();
                reader.release_slots(&range);
                reader.checked += range.len();
                reader.checks.insert(range);
                // A slot is checked at once only to free it, so the answer can wait for others.
                let unanswered: usize = reader.checks.iter().map(Range::len).sum();
                if reader.staged.len() == slots || unanswered >= CHECK_INTERVAL || reader.is_done {
                    self.answer_checks(attempt.id, peer, links);
                }
            }
            _ => links.push(peer, &Frame::Refuse { attempt }),
        }
        Ok(())
    }

    /// More of the transfer has been confirmed to us.
    pub(super) fn answer_all_checks(&mut self, id: TransferId, links: &mut Links) {
        for peer in Vec::from_iter(self.table[&id].readers.keys().copied()) {
            self.answer_checks(id, peer, links);
        }
    }

    /// Confirms what we can, and lets the reader go if that is all that it waits for.
    pub(super) fn answer_checks(&mut self, id: TransferId, peer: Rank, links: &mut Links) {
        let transfer = self.table.get_mut(&id).expect("a transfer outlives its readers");
        let reader = transfer.readers.get_mut(&peer).expect("it is a reader");
        if !reader.is_recalled {
            for asked in mem::take(&mut reader.checks) {
                let end = confirmed_end(&transfer.sources, &asked);
                if end > asked.start {
                    let range = asked.start..end;
                    links.push(peer, &Frame::Confirm { attempt: reader.attempt, range });
                }
                reader.checks.insert(end..asked.end);
            }
        }
        if reader.is_done && reader.checks.is_empty() {
            links.open(peer).bytes_served += reader.granted as u64;
            transfer.readers.remove(&peer);
            self.partners -= 1;
            self.notify(id, Notice::ReaderDone { peer, complete: true });
        }
    }

    /// Confirms nothing more to `peer`, and says whether it was a reader.
    pub(super) fn refuse_reader(&mut self, id: TransferId, peer: Rank, links: &mut Links) -> bool {
        let Some(transfer) = self.table.get_mut(&id) else { return false };
        let Some(reader) = transfer.readers.remove(&peer) else { return false };
        self.partners -= 1;
        transfer.stalled.retain(|(stalled, _)| *stalled != peer);
        links.push(peer, &Frame::Refuse { attempt: reader.attempt });
        if reader.granted > 0 && !reader.is_done {
            self.mappings.keep(peer, &reader, &transfer.payload);
        }
        true
    }

    /// Serves the transfer from `copy`, which has the bytes of its payload, and lets go of that.
    pub fn move_source(&mut self, id: TransferId, copy: Tensor, links: &mut Links) {
        if self.contains(id) {
            self.recall_grants(id, links);
            self.table.get_mut(&id).expect("just found").payload = Payload::source(vec![copy]);
        }
    }

    /// The transfer is about to move to other memory.
    pub(super) fn recall_grants(&mut self, id: TransferId, links: &mut Links) {
        let transfer = self.table.get_mut(&id).expect("it is about to move");
        for (&peer, reader) in transfer.readers.iter_mut().filter(|(_, it)| it.granted > 0) {
            reader.recall(peer, links);
            if !reader.is_done {
                self.mappings.keep(peer, reader, &transfer.payload);
            }
        }
    }
}

/// How far from the start of `range` our own sources have confirmed it.
pub(super) fn confirmed_end(sources: &LiteMap<Rank, Source>, range: &Range<usize>) -> usize {
    let unconfirmed = sources.values().flat_map(|source| source.unconfirmed(range));
    unconfirmed.map(|part| part.start.max(range.start)).min().unwrap_or(range.end)
}

impl Transfer {
    /// Our source will never confirm `void`, so neither can we.
    pub(super) fn recall_speculation(&mut self, void: &Range<usize>, links: &mut Links) {
        for (&peer, reader) in &mut self.readers {
            if !reader.speculation.overlapping(void).is_empty() {
                reader.recall(peer, links);
            }
        }
    }
}

impl Reader {
    fn recall(&mut self, peer: Rank, links: &mut Links) {
        self.cancel_gathers();
        if !mem::replace(&mut self.is_recalled, true) {
            links.push(peer, &Frame::Recall { attempt: self.attempt });
        }
    }
}
