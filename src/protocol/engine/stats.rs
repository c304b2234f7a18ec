//! Gathers a snapshot from every layer.

use super::Engine;
use crate::{
    Health, PathStats, PeerStats, Rank, Stats, Waiting,
    protocol::link::{Link, path::Path},
};

impl Engine {
    /// The counts of registrations are left at zero, since only the rails have them.
    pub fn stats(&self) -> Stats {
        let links = self.cx.links.by_peer();
        let mut peers = Vec::from_iter(links.map(|(peer, link)| self.peer_stats(peer, link)));
        peers.sort_by_key(|peer| peer.rank);
        let aged =
            |waiting: Waiting| Waiting { age: self.watchdog.age(waiting.op.into()), ..waiting };
        let (pool_bytes, pinned_bytes) = self.cx.pool.mapped();
        Stats {
            peers,
            waiting: self.waits().map(aged).collect(),
            unread: self.mailboxes.0.values().flat_map(|(inbox, _)| inbox.unread()).collect(),
            versions: self.versions.held().collect(),
            regions: self.regions.held().collect(),
            pool_bytes: pool_bytes as u64,
            pinned_bytes: pinned_bytes as u64,
            quarantined_bytes: self.cx.transfers.quarantined_bytes() as u64,
            registrations: 0,
            registered_bytes: 0,
            bounced_bytes: self.cx.transfers.bounced_bytes,
        }
    }

    pub(super) fn waits(&self) -> impl Iterator<Item = Waiting> {
        let (mailboxes, cx) = (self.mailboxes.0.values(), &self.cx);
        let keyed = mailboxes.flat_map(|(inbox, outbox)| inbox.waits(cx).chain(outbox.waits(cx)));
        keyed
            .chain(self.broadcasts.waits(cx))
            .chain(self.regions.waits(cx))
            .chain(self.versions.waits())
            .chain(self.connection_waits())
            .chain(self.closing_waits())
    }

    fn peer_stats(&self, rank: Rank, link: &Link) -> PeerStats {
        let paths = Vec::from_iter(link.paths.tried.iter().map(|path| self.path_stats(path)));
        let best = paths.iter().map(|path| path.health).min();
        let inbox = self.mailboxes.0.get(&rank).map(|(inbox, _)| inbox);
        PeerStats {
            rank,
            health: best.filter(|_| link.lost.is_none()).unwrap_or(Health::Dead),
            loss: link.lost.clone(),
            bytes_sent: link.bytes_served + paths.iter().map(|path| path.bytes_sent).sum::<u64>(),
            bytes_received: link.bytes_imported
                + paths.iter().map(|path| path.bytes_received + path.bytes_read).sum::<u64>(),
            device_path: link.device_path,
            direct_bytes: link.direct_bytes,
            resent_messages: paths.iter().map(|path| path.resent_messages).sum(),
            duplicate_messages: paths.iter().map(|path| path.duplicate_messages).sum(),
            duplicate_requests: link.duplicate_requests,
            unreceived_tensors: inbox.map_or(0, |inbox| inbox.unreceived() as u64),
            paths,
        }
    }

    fn path_stats(&self, path: &Path) -> PathStats {
        PathStats {
            rail: path.route.ours.into(),
            far_end: self.roster().far_end(path.route).into(),
            health: path.health(),
            bytes_sent: path.counts.sent,
            bytes_received: path.counts.received,
            bytes_read: path.counts.read,
            duplicate_messages: path.counts.duplicates,
            resent_messages: path.counts.resent,
            retried_reads: path.counts.retried_reads,
            failures: path.counts.failures,
        }
    }
}
