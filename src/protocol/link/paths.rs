//! Which pairs of rails connect us to one peer.
//!
//! Peers may have different numbers of NICs, and only some pairs may reach each other. So we try
//! the likeliest matching first, and more pairs later for any rail that still has no partner.

use std::{cmp::Reverse, collections::BTreeSet, net::IpAddr, time::Duration};

use super::path::Path;
use crate::{
    Health, Rank,
    protocol::{RailCard, Roster, Route, Wire, wire::header::Kind},
};

/// Once the peer has been reached, a pair that has not answered for this long is given up, unless
/// neither of its rails has another use.
const PROBE_LIMIT: Duration = Duration::from_secs(3);
/// No chunk is shorter than this, however long its pipeline.
pub(crate) const MIN_CHUNK: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Paths {
    pub tried: Vec<Path>,
    /// The other pairs, the likeliest first, each with its longest read.
    untried: Vec<(Route, usize)>,
    /// The longest message that all can carry, since any may have to carry it again.
    pub max_message: usize,
    /// The one that carries the link's stream: the first to come up, for as long as it stays up.
    control_path: Option<usize>,
    /// The one by which the last message came.
    latest: usize,
    /// From what length a read costs less than a copy, on all of them.
    pub min_read: usize,
    /// The same, from memory of ours that no neighbour can map.
    pub min_private_read: usize,
    /// Whether any of our rails takes time to register memory.
    pub pin_memory: bool,
}

/// Some of our rails and some of the peer's, a bit for each.
#[derive(Clone, Copy, Default)]
struct Partnered(u64, u64);

impl Partnered {
    fn with(self, route: Route) -> Self {
        Self(self.0 | 1 << route.ours, self.1 | 1 << route.theirs)
    }

    /// How many of the route's two rails are not among these.
    fn lacks(self, route: Route) -> u64 {
        (!self.0 >> route.ours & 1) + (!self.1 >> route.theirs & 1)
    }
}

impl Paths {
    pub fn new(roster: &Roster, peer: Rank) -> Self {
        let provider = roster.ours().provider_with(roster.member(peer));
        let rails = |rank| {
            let cards = (0u8..).zip(&roster.member(rank).rails);
            cards.filter(move |(_, card)| Some(card.provider) == provider)
        };
        let mut pairs: Vec<_> = rails(roster.me)
            .flat_map(|ours| rails(peer).map(move |theirs| (ours, theirs)))
            .collect();
        // Symmetric, so that both ends try the same pairs.
        pairs.sort_by_key(|&((i, a), (j, b))| (Reverse(affinity(a, b)), i.abs_diff(j), i + j));
        let route = |((ours, a), (theirs, b)): ((u8, &RailCard), (u8, &RailCard))| {
            (Route { peer, ours, theirs }, a.max_chunk.min(b.max_chunk))
        };
        let sizes = rails(roster.me).chain(rails(peer)).map(|(_, card)| card.max_message);
        let mut paths = Self {
            tried: Vec::new(),
            untried: pairs.into_iter().map(route).collect(),
            max_message: sizes.min().unwrap_or(usize::MAX),
            control_path: None,
            latest: 0,
            min_read: rails(roster.me).map(|(_, card)| card.min_read).max().unwrap_or(1),
            min_private_read: rails(roster.me)
                .map(|(_, card)| card.min_private_read)
                .max()
                .unwrap_or(1),
            pin_memory: rails(roster.me).any(|(_, card)| card.pins_memory),
        };
        paths.try_more(Partnered::default());
        paths
    }

    /// How much to read at once, of a transfer that was planned in chunks of `planned` bytes.
    pub fn chunk(&self, planned: usize, wire: &impl Wire) -> usize {
        let chunks =
            self.up().map(|path| wire.chunk(path.route, planned, path.load.sustained_speed()));
        chunks.fold(MIN_CHUNK, usize::max)
    }

    /// The rails that have a partner. With no path up, one that has been down for `path_timeout`
    /// does not count: each end may have lost another rail, which leaves only an untried pair.
    fn partnered(&self, path_timeout: Duration) -> Partnered {
        let is_any_up = self.up().next().is_some();
        let working = |path: &&Path| match path.health() {
            Health::Up => true,
            Health::Doubted | Health::Failed => is_any_up || path.steady < path_timeout,
            Health::Unheard | Health::Dead => false,
        };
        self.tried
            .iter()
            .filter(working)
            .map(|path| path.route)
            .fold(Partnered::default(), Partnered::with)
    }

    /// Probes one more partner for each rail that has none, preferring partners that have none.
    fn try_more(&mut self, mut partnered: Partnered) {
        for needed in [2, 1] {
            self.untried.retain(|&(route, max_chunk)| {
                let is_useful = partnered.lacks(route) >= needed;
                if is_useful {
                    partnered = partnered.with(route);
                    let mut path = Path::new(route, max_chunk);
                    path.schedule(Kind::Probe);
                    self.tried.push(path);
                }
                !is_useful
            });
        }
    }

    /// Probes again wherever an answer is missing, and tries more pairs.
    pub fn probe(&mut self, path_timeout: Duration, wire: &mut impl Wire) {
        let partnered = self.partnered(path_timeout);
        for path in &mut self.tried {
            match path.health() {
                Health::Up | Health::Dead => {}
                Health::Unheard if is_past_probe_limit(path) && partnered.lacks(path.route) < 2 => {
                    path.unschedule(Kind::Probe);
                }
                Health::Unheard | Health::Doubted | Health::Failed => {
                    wire.revive(path.route);
                    path.schedule(Kind::Probe);
                }
            }
        }
        self.try_more(partnered);
    }

    /// The path of a message that came by `route`.
    pub fn heard(&mut self, route: Route) -> Option<&mut Path> {
        self.latest = match self.tried.iter().position(|path| path.route == route) {
            Some(index) => index,
            None => {
                let index = self.untried.iter().position(|(untried, _)| *untried == route)?;
                let (_, max_chunk) = self.untried.remove(index);
                self.tried.push(Path::new(route, max_chunk));
                self.tried.len() - 1
            }
        };
        Some(&mut self.tried[self.latest])
    }

    /// The path by which the peer last reached us, and so the one to answer on.
    pub fn latest(&mut self) -> Option<&mut Path> {
        self.tried.get_mut(self.latest)
    }

    pub fn get(&mut self, route: Route) -> &mut Path {
        let path = self.tried.iter_mut().find(|path| path.route == route);
        path.expect("rails are given only the routes that we have tried")
    }

    pub fn up(&self) -> impl Iterator<Item = &Path> {
        self.tried.iter().filter(|path| path.is_up())
    }

    /// Moves the stream off a path that is not up to one that is, and says whether it has.
    pub fn choose_control_path(&mut self) -> bool {
        let is_needed =
            self.control_path.is_none_or(|control_path| !self.tried[control_path].is_up());
        if is_needed && let Some(up) = self.tried.iter().position(Path::is_up) {
            self.control_path = Some(up);
            return true;
        }
        false
    }

    pub fn control_path(&mut self) -> Option<&mut Path> {
        Some(&mut self.tried[self.control_path?])
    }

    pub fn have_reached_peer(&self) -> bool {
        self.control_path.is_some()
    }

    /// Whether the peer will never be reached again.
    pub fn are_dead(&self) -> bool {
        let all_are_dead = self.untried.is_empty()
            && !self.tried.is_empty()
            && self.tried.iter().all(|path| path.health() == Health::Dead);
        all_are_dead || self.are_refused()
    }

    /// Whether the peer's host refuses connections to every rail that might reach it. A rail that
    /// is only silent may be slow or cut off for now, so only the peer timeout can decide.
    fn are_refused(&self) -> bool {
        if self.up().next().is_some() || !self.tried.iter().any(|path| path.is_refused) {
            return false;
        }
        self.tried.iter().all(|path| {
            let to_its_rail = || self.tried.iter().filter(|p| p.route.theirs == path.route.theirs);
            let is_out_of_reach = self.have_reached_peer()
                && to_its_rail().all(|path| path.health() == Health::Unheard)
                && to_its_rail().any(is_past_probe_limit);
            is_out_of_reach || to_its_rail().any(|path| path.is_refused)
        })
    }

    /// Where the peer has been sought, for an error.
    pub fn far_ends(&self, roster: &Roster) -> String {
        let tried = BTreeSet::from_iter(self.tried.iter().map(|path| roster.far_end(path.route)));
        let list = Vec::from_iter(tried).join(", ");
        let advice =
            self.tried.first().and_then(|path| roster.card(path.route).provider.if_unreachable());
        advice.map_or(list.clone(), |advice| format!("{list}, {advice}"))
    }

    /// What a rail has reported of a path that has not worked since.
    pub fn trouble(&self) -> Option<&String> {
        self.tried.iter().find_map(|path| path.trouble.as_ref())
    }
}

/// A pair that is refused does reach the peer's host, so it may yet work.
fn is_past_probe_limit(path: &Path) -> bool {
    path.steady > PROBE_LIMIT && !path.is_refused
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Provider,
        protocol::{Member, Refusal},
    };

    fn paths(ours: &[&str], theirs: &[&str]) -> Paths {
        let card = |ip: &&str| RailCard {
            provider: Provider::Tcp,
            ip: ip.parse().ok(),
            max_message: 256,
            max_chunk: 1,
            ..RailCard::default()
        };
        let member = |(rank, ips): (Rank, &[&str])| {
            let rails = ips.iter().map(card).collect();
            (rank, Member { neighbourhood: rank.into(), rails, ..Member::default() })
        };
        Paths::new(&Roster::of_job(0, [(0, ours), (1, theirs)].map(member)), 1)
    }

    fn tried(paths: &Paths) -> Vec<(u8, u8)> {
        let mut tried: Vec<_> =
            paths.tried.iter().map(|p| (p.route.ours, p.route.theirs)).collect();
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
    fn a_peer_is_dead_once_every_rail_that_might_reach_it_refuses() {
        let route = |rail| Route { peer: 1, ours: rail, theirs: rail };
        let refuse = |paths: &mut Paths, rail| {
            paths.get(route(rail)).refused(Refusal::NotListening("refused".into()));
            paths.are_dead()
        };
        let mut unheard = paths(&[""; 2], &[""; 2]);
        unheard.get(route(1)).steady = 2 * PROBE_LIMIT;
        assert!(!refuse(&mut unheard, 0), "the other rail may be slow to accept");
        assert!(refuse(&mut unheard, 1));

        let mut healed = paths(&[""; 2], &[""; 2]);
        assert!(!refuse(&mut healed, 0));
        healed.get(route(0)).confirm();
        healed.get(route(0)).refused(Refusal::Closed);
        assert!(!refuse(&mut healed, 1), "the first rail has answered since");

        let mut one_works = paths(&[""; 2], &[""; 2]);
        one_works.get(route(0)).confirm();
        one_works.choose_control_path();
        one_works.get(route(1)).steady = 2 * PROBE_LIMIT;
        assert!(refuse(&mut one_works, 0), "the other rail has never led anywhere");
    }

    #[test]
    fn no_rail_lies_idle_when_the_counts_differ() {
        assert_eq!(tried(&paths(&[""], &[""; 3])), [(0, 0), (0, 1), (0, 2)]);
    }

    #[test]
    fn only_rails_without_a_partner_try_more() {
        let mut paths = paths(&[""; 3], &[""; 3]);
        paths.heard(Route { peer: 1, ours: 0, theirs: 0 }).unwrap().hear(1);
        paths.try_more(paths.partnered(Duration::MAX));
        assert_eq!(tried(&paths), [(0, 0), (1, 1), (1, 2), (2, 1), (2, 2)]);
    }
}
