//! Which pairs of rails connect us to one peer.
//!
//! Peers may have different numbers of NICs, and only some pairs may reach each other. So we try
//! the likeliest matching first, and more pairs later for any rail that still has no partner.

use std::{cmp::Reverse, net::IpAddr, time::Duration};

use super::{RailCard, Roster, Route, header::Kind, load::Load};
use crate::{Provider, Rank};

/// Once the peer has been reached, a probe that a rail has refused for this long is given up.
const HOPELESS: Duration = Duration::from_secs(3);

pub(super) struct Path {
    pub route: Route,
    pub max_message: usize,
    pub max_chunk: usize,
    /// Whether a message has come this way.
    pub is_up: bool,
    is_tried: bool,
    /// A message of only a header that has yet to go this way.
    pub owed: Option<Kind>,
    pub backoff: Backoff,
    pub load: Load,
}

/// Every possible path to one peer, the likeliest first.
pub(super) struct Paths {
    pub all: Vec<Path>,
    /// The one that carries the link: the first to come up.
    control: Option<usize>,
}

impl Paths {
    pub fn new(roster: &Roster, peer: Rank) -> Self {
        let same_host = roster.are_neighbours(roster.me, peer);
        let rails = |rank| {
            let cards = (0u8..).zip(&roster.member(rank).rails);
            cards.filter(move |(_, card)| (card.provider == Provider::Shm) == same_host)
        };
        let mut pairs: Vec<_> = rails(roster.me)
            .flat_map(|ours| rails(peer).map(move |theirs| (ours, theirs)))
            .collect();
        // Symmetric, so that both ends try the same pairs.
        pairs.sort_by_key(|&((i, a), (j, b))| (Reverse(affinity(a, b)), i.abs_diff(j), i + j));
        let path = |((ours, a), (theirs, b)): ((u8, &RailCard), (u8, &RailCard))| Path {
            route: Route { peer, ours, theirs },
            max_message: a.max_message.min(b.max_message),
            max_chunk: a.max_chunk.min(b.max_chunk),
            is_up: false,
            is_tried: false,
            owed: None,
            backoff: Backoff::default(),
            load: Load::default(),
        };
        let mut paths = Self { all: pairs.into_iter().map(path).collect(), control: None };
        paths.try_more();
        paths
    }

    /// Probes one more partner for each rail that has none, preferring partners that have none.
    pub fn try_more(&mut self) {
        // A peer drops what comes before it has heard of us.
        for path in self.all.iter_mut().filter(|path| path.is_tried && self.control.is_none()) {
            path.owed = Some(Kind::Probe);
        }
        let (mut ours, mut theirs) = (0u64, 0u64);
        for route in self.up().map(|path| path.route) {
            (ours, theirs) = (ours | 1 << route.ours, theirs | 1 << route.theirs);
        }
        for needed in [2, 1] {
            for path in self.all.iter_mut().filter(|path| !path.is_tried) {
                let (a, b) = (1 << path.route.ours, 1 << path.route.theirs);
                if u8::from(ours & a == 0) + u8::from(theirs & b == 0) >= needed {
                    (ours, theirs) = (ours | a, theirs | b);
                    (path.is_tried, path.owed) = (true, Some(Kind::Probe));
                }
            }
        }
    }

    /// Notes that a message came by `route`.
    pub fn heard(&mut self, route: Route) -> Option<&mut Path> {
        let index = self.all.iter().position(|path| path.route == route)?;
        self.control.get_or_insert(index);
        let path = &mut self.all[index];
        (path.is_up, path.is_tried) = (true, true);
        Some(path)
    }

    pub fn control(&mut self) -> Option<&mut Path> {
        Some(&mut self.all[self.control?])
    }

    pub fn load(&mut self, route: Route) -> &mut Load {
        let path = self.all.iter_mut().find(|path| path.route == route);
        &mut path.expect("reads go by known paths").load
    }

    /// Lets `elapsed` pass, and returns a path whose reads have stalled for `patience`. Heartbeats
    /// take only one path, and say nothing of the others.
    pub fn tick(&mut self, elapsed: Duration, patience: Duration) -> Option<Route> {
        let has_several = self.up().count() > 1;
        let mut stalled = None;
        for path in &mut self.all {
            if self.control.is_some() && !path.is_up && path.backoff.waited() > HOPELESS {
                path.owed = None;
            }
            stalled = stalled.or((path.load.tick(elapsed) >= patience).then_some(path.route));
        }
        stalled.filter(|_| has_several)
    }

    pub fn up(&self) -> impl Iterator<Item = &Path> {
        self.all.iter().filter(|path| path.is_up)
    }

    pub fn tried(&self) -> impl Iterator<Item = &Path> {
        self.all.iter().filter(|path| path.is_tried)
    }

    /// Whether the peer is lost if `route` breaks. A path that never worked is no loss.
    pub fn rely_on(&self, route: Route) -> bool {
        self.all.len() == 1 || self.up().any(|path| path.route == route)
    }
}

/// How likely two rails are to share a network: the bytes that their addresses start with, short
/// of those that usually number hosts.
fn affinity(a: &RailCard, b: &RailCard) -> usize {
    let common = |a: &[u8], b: &[u8]| 1 + a.iter().zip(b).take_while(|(a, b)| a == b).count();
    match (a.ip, b.ip) {
        (Some(IpAddr::V4(a)), Some(IpAddr::V4(b))) => common(&a.octets()[..3], &b.octets()),
        (Some(IpAddr::V6(a)), Some(IpAddr::V6(b))) => common(&a.octets()[..8], &b.octets()),
        _ => 0,
    }
}

/// Spaces out retries while a rail is busy. That may mean a full queue, which clears in
/// microseconds, or a dead peer, which never does: so the pause grows with the wait so far.
#[derive(Default)]
pub(super) struct Backoff {
    busy_since: Option<Duration>,
    pub retry_at: Duration,
}

impl Backoff {
    fn waited(&self) -> Duration {
        self.busy_since.map_or(Duration::ZERO, |since| self.retry_at - since)
    }

    pub fn refused(&mut self, now: Duration) {
        let waited = now.saturating_sub(*self.busy_since.get_or_insert(now));
        self.retry_at = now + (waited / 8).min(Duration::from_millis(100));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Member;

    fn paths(ours: &[&str], theirs: &[&str]) -> Paths {
        let card = |ip: &&str| RailCard {
            provider: Provider::Tcp,
            address: Vec::new(),
            ip: ip.parse().ok(),
            label: String::new(),
            max_message: 256,
            max_chunk: 1,
        };
        let member = |(rank, ips): (Rank, &[&str])| {
            let rails = ips.iter().map(card).collect();
            (rank, Member { neighbourhood: rank.into(), rails, ..Member::default() })
        };
        Paths::new(&Roster::new(0, [(0, ours), (1, theirs)].map(member)).unwrap(), 1)
    }

    fn tried(paths: &Paths) -> Vec<(u8, u8)> {
        let mut tried: Vec<_> = paths.tried().map(|p| (p.route.ours, p.route.theirs)).collect();
        tried.sort_unstable();
        tried
    }

    #[test]
    fn rails_pair_by_network_then_by_index() {
        let crossed = paths(&["10.0.1.1", "10.0.2.1"], &["10.0.2.2", "10.0.1.2"]);
        assert_eq!(tried(&crossed), [(0, 1), (1, 0)]);
        assert_eq!(tried(&paths(&[""; 3], &[""; 3])), [(0, 0), (1, 1), (2, 2)]);
    }

    #[test]
    fn no_rail_lies_idle_when_the_counts_differ() {
        assert_eq!(tried(&paths(&[""], &[""; 3])), [(0, 0), (0, 1), (0, 2)]);
    }

    #[test]
    fn only_rails_without_a_partner_try_more() {
        let mut paths = paths(&[""; 3], &[""; 3]);
        paths.heard(Route { peer: 1, ours: 0, theirs: 0 });
        paths.try_more();
        assert_eq!(tried(&paths), [(0, 0), (1, 1), (1, 2), (2, 1), (2, 2)]);
    }
}
