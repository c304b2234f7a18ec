//! Reads on a path that has failed.
//!
//! Most rails then stop them, and their bytes are simply asked for again. A read that is not
//! known to have stopped may land at any time, and with anything once its source has been
//! released. So the transfer first moves to new memory, and leaves the old to the rail.

use std::{collections::BTreeSet, time::Duration};

use super::{
    Transfers,
    reads::{Read, token},
};
use crate::{
    Loss,
    protocol::{
        Route,
        frame::{Frame, TransferId},
        links::Links,
    },
};

impl Transfers {
    /// The bytes are staged this time, so that a read which always fails does not go on for ever.
    pub fn handle_read_stopped(&mut self, token: u64, links: &mut Links) {
        let Some(Read { id, route, range, .. }) = self.end_read(token) else { return };
        let link = links.open(route.peer);
        let path = link.paths.get(route);
        path.load.cancel(range.len());
        path.counts.retried_reads += 1;
        if !self.table[&id].sources[&route.peer].is_stopped {
            link.push(&Frame::Pull { id, range, staged: true }, |_| ());
        }
        self.release_source(route.peer, id, links);
    }

    pub fn condemn_reads(&mut self, route: Route) {
        for read in self.reads.values_mut().filter(|read| read.route == route) {
            read.condemned.get_or_insert_default();
        }
    }

    /// Lets `elapsed` pass, and gives up the condemned reads that have had time enough to end.
    pub fn forsake_reads(&mut self, elapsed: Duration, links: &mut Links) {
        let (timing, mut stuck) = (links.timing, BTreeSet::new());
        for read in self.reads.values_mut() {
            read.condemned = read.condemned.map(|ago| ago + elapsed);
            if read.condemned >= Some(timing.verdict + timing.peer_timeout) {
                let rail = links.roster.far_end(read.route);
                let why = format!("{rail}: a read into memory that cannot move did not end");
                links.lose(read.route.peer, Loss::Disconnected(why));
            } else if read.condemned >= Some(timing.verdict) {
                stuck.insert(read.id);
            }
        }
        self.draining.clear();
        for id in stuck {
            self.move_away(id, links);
        }
    }

    /// Forsakes the transfer's stuck reads, unless it must first wait for its others.
    fn move_away(&mut self, id: TransferId, links: &mut Links) {
        let transfer = self.table.get_mut(&id).expect("a transfer outlives its reads");
        let is_stuck = |read: &Read| read.condemned >= Some(links.timing.verdict);
        let reads = || self.reads.iter().filter(|(_, read)| read.id == id);
        let in_place = || reads().map(|(_, read)| read).filter(|read| read.bounce.is_none());
        if in_place().any(is_stuck) {
            // Bytes that have since come from elsewhere may be being read where they lie.
            let is_passed_on = |read: &Read| transfer.have.overlaps(&read.range);
            if !transfer.payload.can_move()
                || (!transfer.readers.is_empty() && in_place().any(is_passed_on))
            {
                return;
            }
            if !in_place().all(is_stuck) {
                // One of these may be stuck too, on a path that seems to work.
                for read in self.reads.values_mut().filter(|read| read.id == id) {
                    read.condemned.get_or_insert_default();
                }
                return self.draining.push(id);
            }
            if transfer.payload.move_from_quarantine(&self.pool).is_err() {
                return;
            }
        }
        for read in Vec::from_iter(reads().filter(|(_, r)| is_stuck(r)).map(|(read, _)| read)) {
            self.handle_read_stopped(token(read), links);
        }
    }
}
