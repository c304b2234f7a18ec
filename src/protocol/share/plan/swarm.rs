//! Which earlier fetchers of a version a new one can get its pieces from.
//!
//! A fetcher is given only those that joined before it, so none can wait for another in a circle.

use std::sync::Arc;

use indexmap::IndexMap;
use smallvec::SmallVec;

use crate::{
    limits,
    protocol::{Map, Roster, wire::versions::Holder},
};

/// The most relays that a fetcher is given on its own host, and on others.
const NEAR: usize = 32;
const FAR: usize = 8;
/// The most twins that it is given, to turn to if the first is slow or leaves.
const TWINS: usize = 4;

/// Who has or is fetching one version.
#[derive(Default)]
pub(crate) struct Swarm {
    /// Those that have joined are in the order in which they did.
    fetchers: IndexMap<Holder, Fetcher>,
}

#[derive(Default)]
struct Fetcher {
    /// Encoded, once it has joined. *Twins*, which need the same, share this.
    needs: Option<Arc<[u8]>>,
    host: u64,
    /// The twin on another host that it reads from, while it does.
    feeder: Option<Holder>,
    /// Whether it reads from the publishers, on another host.
    is_first: bool,
    is_whole: bool,
}

impl Swarm {
    /// Notes a fetch that has been told of the version.
    pub fn start(&mut self, fetcher: Holder) {
        self.fetchers.insert(fetcher, Fetcher::default());
    }

    /// The relays of `fetcher` in order of preference, each with its needs.
    ///
    /// Its neighbours come first, so that bytes enter a host once. Then comes the twin whose host
    /// feeds the fewest others, so that twins form a pipeline, and in case that fails its feeder
    /// and the latest others. `origin` is the publishers' host, if they have one in common.
    pub fn join(
        &mut self,
        fetcher: Holder,
        needs: &[u8],
        origin: Option<u64>,
        roster: &Roster,
    ) -> Vec<(Holder, Arc<[u8]>)> {
        self.fetchers.shift_remove(&fetcher);
        let known =
            self.fetchers.values().filter_map(|it| it.needs.as_ref()).find(|it| ***it == *needs);
        let needs = known.cloned().unwrap_or_else(|| needs.into());
        let host = roster.member(fetcher.rank).host;
        let is_twin =
            |other: &Fetcher| other.needs.as_ref().is_some_and(|it| Arc::ptr_eq(it, &needs));

        let latest_first = || self.fetchers.iter().rev().filter(|(_, it)| it.needs.is_some());
        let near = latest_first().filter(|(_, it)| it.host == host);
        let mut relays: SmallVec<[Holder; 8]> =
            near.take(NEAR).map(|(&holder, _)| holder).collect();
        let (mut feeder, mut is_first) = (None, false);
        if origin != Some(host) && !relays.iter().any(|relay| is_twin(&self.fetchers[relay])) {
            let mut feeds = Map::<u64, usize>::default();
            for twin in self.fetchers.values().filter(|it| is_twin(it)) {
                let feeder = twin.feeder.and_then(|it| self.fetchers.get(&it));
                if let Some(host) = feeder.map(|it| it.host).or(origin.filter(|_| twin.is_first)) {
                    *feeds.entry(host).or_default() += 1;
                }
            }
            let twins = self.fetchers.iter().filter(|(_, it)| is_twin(it));
            match twins.min_by_key(|(_, it)| (feeds.get(&it.host), !it.is_whole)) {
                Some((&holder, twin)) => {
                    feeder = Some(holder);
                    relays.push(holder);
                    relays.extend(twin.feeder.filter(|it| self.fetchers.contains_key(it)));
                    let others = latest_first()
                        .filter(|(holder, it)| is_twin(it) && !relays.contains(holder));
                    let others = Vec::from_iter(others.take(TWINS - 2).map(|(&holder, _)| holder));
                    relays.extend(others);
                }
                None => {
                    is_first = true;
                    let far = latest_first().filter(|(_, it)| it.host != host);
                    relays.extend(far.take(FAR).map(|(&holder, _)| holder));
                }
            }
        }
        let (mut offered, mut room) = (Vec::new(), limits::MANIFEST);
        for relay in relays {
            let needs = self.fetchers[&relay].needs.clone().expect("relays have joined");
            if let Some(rest) = room.checked_sub(needs.len()) {
                room = rest;
                offered.push((relay, needs));
            }
        }
        self.fetchers.insert(
            fetcher,
            Fetcher { needs: Some(needs), host, feeder, is_first, is_whole: false },
        );
        offered
    }

    pub fn finish(&mut self, fetcher: Holder) {
        if let Some(fetcher) = self.fetchers.get_mut(&fetcher) {
            fetcher.is_whole = true;
            (fetcher.feeder, fetcher.is_first) = (None, false);
        }
    }

    pub fn leave(&mut self, fetcher: Holder) {
        self.fetchers.shift_remove(&fetcher);
    }

    pub fn fetchers(&self) -> impl Iterator<Item = Holder> {
        self.fetchers.keys().copied()
    }

    pub fn are_fetching(&self) -> bool {
        self.fetchers.values().any(|fetcher| !fetcher.is_whole)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Rank, protocol::Member};

    #[test]
    fn twins_queue_behind_each_other_and_neighbours_come_first() {
        let member = |rank: Rank| (rank, Member { host: (rank % 10).into(), ..Member::default() });
        let (roster, mut swarm) = (Roster::of_job(0, (0..20).map(member)), Swarm::default());
        let holder = |rank| Holder { rank, holding: 0 };
        let join = |swarm: &mut Swarm, rank, needs: &[u8]| {
            Vec::from_iter(
                swarm.join(holder(rank), needs, Some(0), &roster).iter().map(|(it, _)| it.rank),
            )
        };
        let relays = [1, 2, 3, 12].map(|rank| join(&mut swarm, rank, b"left"));
        assert_eq!(relays, [&[][..], &[1], &[2, 1], &[2]]);
        assert_eq!(join(&mut swarm, 13, b"right"), [3, 12, 2, 1]);
        assert_eq!(join(&mut swarm, 11, b"right"), [1, 13]);

        [1, 2, 3, 12].into_iter().for_each(|rank| swarm.finish(holder(rank)));
        swarm.leave(holder(1));
        assert_eq!([4, 5, 6].map(|rank| join(&mut swarm, rank, b"left")[0]), [2, 3, 4]);

        // The publisher's host feeds one already, so a twin there is passed over.
        let mut swarm = Swarm::default();
        assert_eq!(
            [10, 1, 2].map(|rank| join(&mut swarm, rank, b"all")),
            [&[][..], &[10], &[1, 10]]
        );
        let mut swarm = Swarm::default();
        assert_eq!([1, 10, 2].map(|rank| join(&mut swarm, rank, b"all")), [&[][..], &[], &[1, 10]]);
    }
}
