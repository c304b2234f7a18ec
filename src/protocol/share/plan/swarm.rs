//! The plan for ranks that come one at a time, as those who fetch a version do.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;

use crate::{
    Rank,
    protocol::{Roster, wire::frame::Stripe},
};

/// Who has or is fetching one version.
#[derive(Default)]
pub(crate) struct Swarm {
    /// In order of asking, with the source of each that is still fetching.
    current: IndexMap<Rank, Option<Rank>>,
    ever: BTreeSet<Rank>,
}

impl Swarm {
    /// Adds `fetcher`, and says where it is to get the `bytes`. We are its last resort.
    pub fn plan(&mut self, fetcher: Rank, bytes: usize, roster: &Roster) -> Vec<Stripe> {
        let sources = self.assign(fetcher, roster).into_iter().chain([roster.me]).collect();
        if bytes == 0 { Vec::new() } else { vec![Stripe { range: 0..bytes, sources }] }
    }

    /// Chooses a source for `fetcher`: one on its own host, else one that is feeding nobody else
    /// over the network, whole ones first. A crowd thus forms a pipeline behind each whole copy.
    fn assign(&mut self, fetcher: Rank, roster: &Roster) -> Option<Rank> {
        // Others may still be fetching from its last copy, and it must not wait for them in turn.
        if !self.ever.insert(fetcher) {
            self.current.entry(fetcher).or_insert(Some(roster.me));
            return None;
        }
        let is_beside = |a, b| roster.member(a).host == roster.member(b).host;
        let mut feeds = BTreeMap::<u64, usize>::new();
        for (&rank, source) in &self.current {
            if let Some(source) = source.filter(|&source| !is_beside(rank, source)) {
                *feeds.entry(roster.member(source).host).or_default() += 1;
            }
        }
        let candidates = [(&roster.me, &None)].into_iter().chain(&self.current);
        let (&source, _) = candidates.min_by_key(|&(&rank, source)| {
            (!is_beside(rank, fetcher), feeds.get(&roster.member(rank).host), source.is_some())
        })?;
        self.current.insert(fetcher, Some(source));
        Some(source)
    }

    pub fn update(&mut self, rank: Rank, holds: bool) {
        if !holds {
            self.current.shift_remove(&rank);
        } else {
            self.current.insert(rank, None);
        }
    }

    pub fn are_fetching(&self) -> bool {
        self.current.values().any(Option::is_some)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Member;

    #[test]
    fn a_crowd_queues_behind_itself_and_not_on_the_publisher() {
        let member = |rank: Rank| (rank, Member { host: (rank % 10).into(), ..Member::default() });
        let (roster, mut swarm) = (Roster::new(0, (0..20).map(member)).unwrap(), Swarm::default());
        let mut assign = |ranks: &[Rank]| {
            Vec::from_iter(ranks.iter().map(|&r| swarm.assign(r, &roster).unwrap()))
        };
        assert_eq!(assign(&[1, 2, 3, 12]), [0, 1, 2, 2]);
        [1, 2, 3, 12].into_iter().for_each(|rank| swarm.update(rank, true));
        swarm.update(1, false);
        assert_eq!([4, 5, 6, 7].map(|rank| swarm.assign(rank, &roster).unwrap()), [0, 2, 3, 4]);
    }
}
