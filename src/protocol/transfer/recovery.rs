//! Reads on a path that has failed, or from a peer that has.
//!
//! Most rails then stop them, and their bytes are simply asked for again. A read that is not
//! known to have stopped may land at any time, and with anything. So the transfer first moves to
//! new memory, and leaves the old to the rail.

use std::{collections::BTreeSet, time::Duration};

use super::{
    Notice, Transfers,
    fetch::State,
    reads::{Read, token},
};
use crate::{
    Loss, Rank, Result,
    protocol::{
        Route,
        jobs::{JobHandle, Purpose},
        link::links::Links,
        wire::frame::{Frame, TransferId},
    },
    tensor::Relocation,
};

/// A transfer's move to new memory, which a job is copying it to. Nothing is written meanwhile.
pub(super) struct Relocating {
    job: JobHandle,
    relocation: Relocation,
}

impl Transfers {
    /// The bytes come inline this time, so that a read which always fails does not go on for ever.
    pub fn handle_read_stopped(&mut self, token: u64, links: &mut Links) {
        let Some(Read { id, route, range, is_orphan, .. }) = self.end_read(token) else { return };
        if !is_orphan {
            let path = links.open(route.peer).paths.get(route);
            path.load.cancel(range.len());
            path.counts.retried_reads += 1;
        }
        let source = &self.table[&id].sources[&route.peer];
        if source.state == State::Reading {
            links
                .push(route.peer, &Frame::Pull { attempt: source.attempt, range, is_inline: true });
        }
        self.settle_source(id, route.peer, links);
    }

    /// The next tick gives up a lost peer's reads. By then most rails have let go of their memory.
    pub(super) fn orphan_reads(&mut self, peer: Rank, links: &Links) {
        for read in self.reads.values_mut().filter(|read| read.route.peer == peer) {
            read.is_orphan = true;
            read.doubted_for = Some(links.timing.path_timeout);
        }
    }

    /// Waits no longer for the transfer's reads from `peer`.
    pub(super) fn give_up_reads(&mut self, id: TransferId, peer: Rank, links: &Links) {
        for read in self.reads.values_mut().filter(|it| it.id == id && it.route.peer == peer) {
            read.doubted_for = read.doubted_for.max(Some(links.timing.path_timeout));
        }
    }

    pub fn doubt_reads(&mut self, route: Route) {
        for read in self.reads.values_mut().filter(|read| read.route == route) {
            read.doubted_for.get_or_insert_default();
        }
    }

    /// Lets `elapsed` pass, and gives up the doubted reads that have had time enough to end.
    pub fn expire_reads(&mut self, elapsed: Duration, links: &mut Links) {
        let (timing, mut stuck) = (links.timing, BTreeSet::new());
        for read in self.reads.values_mut() {
            read.doubted_for = read.doubted_for.map(|ago| ago + elapsed);
            if read.doubted_for >= Some(timing.path_timeout + timing.peer_timeout)
                && !read.is_orphan
            {
                let rail = links.roster.far_end(read.route);
                let why = format!("{rail}: a read into memory that cannot move did not end");
                links.lose(read.route.peer, Loss::Disconnected(why));
            } else if read.doubted_for >= Some(timing.path_timeout) {
                stuck.insert(read.id);
            }
        }
        self.draining.clear();
        for id in stuck {
            self.move_away(id, links);
        }
    }

    /// Gives up the transfer's stuck reads, unless it must first wait for its others.
    fn move_away(&mut self, id: TransferId, links: &mut Links) {
        let verdict = Some(links.timing.path_timeout);
        let is_stuck = |read: &Read| read.id == id && read.doubted_for >= verdict;
        let in_place = || self.reads.values().filter(|read| read.id == id && read.bounce.is_none());
        let orphan = in_place().find(|read| read.is_orphan).map(|read| read.route.peer);
        let transfer = self.table.get_mut(&id).expect("a transfer outlives its reads");
        // A stopped transfer has no more use for its memory, which the rail keeps if it must. But
        // the owner of a region waits for it, so that is given up only with the peer.
        let is_abandoned = transfer.is_stopped && (transfer.payload.can_move() || orphan.is_some());
        if in_place().any(is_stuck) && !is_abandoned {
            if !transfer.payload.can_move() {
                return;
            }
            if !in_place().all(is_stuck) {
                // One of these may be stuck too, on a path that seems to work.
                for read in self.reads.values_mut().filter(|read| read.id == id) {
                    read.doubted_for.get_or_insert_default();
                }
                return self.draining.push(id);
            }
            if transfer.relocating.is_some() {
                return;
            }
            if transfer.payload.is_quarantined() {
                if self.start_relocating(id).is_err()
                    && let Some(peer) = orphan
                {
                    self.notify(id, Notice::Stranded { peer });
                }
                return;
            }
        }
        self.stop_reads(is_stuck, links);
    }

    /// Treats the `chosen` reads as stopped, whatever their rails may yet say.
    fn stop_reads(&mut self, chosen: impl Fn(&Read) -> bool, links: &mut Links) {
        let reads = self.reads.iter().filter(|(_, read)| chosen(read));
        for read in Vec::from_iter(reads.map(|(read, _)| read)) {
            self.handle_read_stopped(token(read), links);
        }
    }

    fn start_relocating(&mut self, id: TransferId) -> Result<()> {
        let transfer = self.table.get_mut(&id).expect("a transfer outlives its reads");
        let (task, relocation) = transfer.payload.relocation_task(&self.slots.pool)?;
        for (_, source) in &mut transfer.sources {
            source.missed.extend(source.scatters.drain(..).map(|scatter| scatter.range));
        }
        let job = self.jobs.start(Purpose::Relocate(id), task);
        transfer.relocating = Some(Relocating { job, relocation });
        Ok(())
    }

    pub(super) fn finish_relocating(&mut self, id: TransferId, links: &mut Links) {
        let Some(transfer) = self.table.get_mut(&id) else { return };
        let Some(done) = transfer.relocating.take_if(|it| it.job.has_succeeded()) else { return };
        self.recall_grants(id, links);
        let transfer = self.table.get_mut(&id).expect("just found");
        transfer.payload.relocate(done.relocation);
        for (&peer, source) in &mut transfer.sources {
            source.pull_missed(peer, links);
        }
        self.stop_reads(|read| read.id == id && read.bounce.is_none(), links);
    }
}
