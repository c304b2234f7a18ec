//! The coordinator's side: which versions exist, and who is fetching each.

use std::collections::{BTreeMap, BTreeSet};

use smol_str::SmolStr;

use super::mail::Mail;
use crate::{
    Rank, limits,
    protocol::{
        Context, Map, Roster, is_outsider,
        share::plan::{
            assembly::{Assembly, fingerprint},
            sharding::Sharding,
            swarm::Swarm,
        },
        wire::{
            frame::Violation,
            versions::{Holder, Unavailable, VersionFrame, Wanted},
        },
    },
};

#[derive(Default)]
pub(super) struct Directory {
    catalogues: Map<SmolStr, Catalogue>,
    /// The name of each publication and fetch, and its version once it has one.
    members: Map<Holder, (SmolStr, Option<u64>)>,
}

/// One name's versions.
#[derive(Default)]
struct Catalogue {
    versions: BTreeMap<u64, Entry>,
    /// The highest of which a part has ever come.
    highest: Option<u64>,
    waiting: Vec<Query>,
}

/// A fetch, or with `is_probe` only a wish to know that a version exists.
pub(super) struct Query {
    pub asker: Holder,
    pub wanted: Wanted,
    pub is_probe: bool,
}

/// One rank's part of a version.
pub(super) struct Part<'a> {
    pub name: SmolStr,
    pub version: u64,
    pub ranks: Vec<Rank>,
    pub publisher: Holder,
    pub shards: &'a [u8],
}

struct Entry {
    state: State,
    publishers: BTreeSet<Holder>,
    /// Of each rank's part, so that a restarted rank can take its predecessor's place.
    fingerprints: Map<Rank, u64>,
    swarm: Swarm,
    /// Once any publisher has withdrawn, it stays only for the fetches that have started.
    is_withdrawn: bool,
}

enum State {
    Assembling {
        ranks: Vec<Rank>,
        missing: BTreeSet<Rank>,
        assembly: Assembly,
    },
    Whole {
        /// Encoded.
        sharding: Vec<u8>,
        ranks: Vec<Rank>,
    },
    Broken(Unavailable),
}

impl Entry {
    fn new(ranks: Vec<Rank>, cx: &mut Context) -> Self {
        // This also has them watched.
        let mut is_lost = |rank: Rank| {
            let is_known = is_outsider(rank) || cx.links.roster.is_peer(rank);
            is_known && cx.check_reachable(rank).is_err()
        };
        let state = match ranks.iter().find(|&&rank| is_lost(rank)) {
            Some(&lost) => State::Broken(Unavailable::Lost(lost)),
            None => State::Assembling {
                missing: ranks.iter().copied().collect(),
                ranks,
                assembly: Assembly::default(),
            },
        };
        Self {
            state,
            publishers: BTreeSet::new(),
            fingerprints: Map::default(),
            swarm: Swarm::default(),
            is_withdrawn: false,
        }
    }

    fn add(&mut self, part: &Part<'_>) -> Result<(), Violation> {
        let (rank, ours) = (part.publisher.rank, fingerprint(part.shards));
        self.publishers.insert(part.publisher);
        let earlier = self.fingerprints.insert(rank, ours);
        let sharding = match &mut self.state {
            State::Broken(_) => return Ok(()),
            State::Whole { sharding: encoded, .. } if earlier == Some(ours) => {
                let mut sharding = Sharding::decode(encoded)?;
                for publisher in sharding.publishers.iter_mut().filter(|it| it.rank == rank) {
                    *publisher = part.publisher;
                }
                Ok(sharding)
            }
            State::Whole { .. } if earlier.is_some() => {
                Err(format!("rank {rank} has been restarted, and its part is not what it was"))
            }
            State::Whole { .. } => Err(format!(
                "rank {rank} has published another part after it was whole; all must give the same `ranks`"
            )),
            State::Assembling { ranks, .. } if *ranks != part.ranks => {
                let theirs = &part.ranks;
                Err(format!(
                    "rank {rank} publishes it with ranks {theirs:?}, and another with {ranks:?}"
                ))
            }
            State::Assembling { missing, assembly, .. } => {
                assembly.add(part.publisher, part.shards)?;
                missing.remove(&rank);
                if !missing.is_empty() {
                    return Ok(());
                }
                std::mem::take(assembly).finish()
            }
        };
        let why = match sharding.map(|sharding| (sharding.encode(), sharding.ranks())) {
            Ok((sharding, ranks)) if sharding.len() <= limits::MANIFEST => {
                self.state = State::Whole { sharding, ranks };
                return Ok(());
            }
            Ok(_) => format!("it has more than {} bytes of names and shapes", limits::MANIFEST),
            Err(why) => why,
        };
        let why = format!("version {} of {:?} cannot be fetched: {why}", part.version, part.name);
        tracing::warn!("{why}");
        self.state = State::Broken(Unavailable::Inconsistent(why));
        Ok(())
    }

    /// The publishers' host, if they have one in common.
    fn origin(&self, roster: &Roster) -> Option<u64> {
        let mut hosts = self.publishers.iter().map(|it| Some(roster.get(it.rank)?.host));
        hosts.next()?.filter(|&first| hosts.all(|host| host == Some(first)))
    }

    fn is_assembling(&self) -> bool {
        matches!(self.state, State::Assembling { .. })
    }

    fn awaits(&self, rank: Rank) -> bool {
        matches!(&self.state, State::Assembling { missing, .. } if missing.contains(&rank))
    }

    /// Whether a fetch gets an answer from it.
    fn is_listed(&self) -> bool {
        !self.is_withdrawn && !self.is_assembling()
    }
}

impl Catalogue {
    /// The answer to a fetch, unless it must wait.
    fn look_up(&self, wanted: Wanted) -> Option<Result<u64, Unavailable>> {
        let latest =
            || self.versions.iter().rfind(|(_, entry)| entry.is_listed()).map(|(&it, _)| it);
        let version = match wanted {
            Wanted::Latest => latest()?,
            Wanted::After(known) => latest().filter(|&latest| latest > known)?,
            Wanted::Exactly(version) => version,
        };
        match self
            .versions
            .get(&version)
            .filter(|entry| !entry.is_withdrawn)
            .map(|entry| &entry.state)
        {
            Some(State::Whole { .. }) => Some(Ok(version)),
            Some(State::Broken(why)) => Some(Err(why.clone())),
            Some(State::Assembling { .. }) => None,
            None => (Some(version) <= self.highest).then_some(Err(Unavailable::Gone)),
        }
    }
}

impl Directory {
    pub fn names(&self) -> impl Iterator<Item = &SmolStr> {
        self.catalogues.keys()
    }

    pub fn handle_part(
        &mut self,
        part: Part<'_>,
        mail: &mut Mail,
        cx: &mut Context,
    ) -> Result<(), Violation> {
        let Part { ref name, version, publisher, .. } = part;
        if self.members.contains_key(&publisher) {
            return Err("a holding is used twice");
        }
        let catalogue = self.catalogues.entry(name.clone()).or_default();
        if !catalogue.versions.contains_key(&version) {
            if Some(version) <= catalogue.highest {
                // Another publisher has withdrawn it already, or passed it over.
                mail.send(publisher.rank, VersionFrame::Release { holding: publisher.holding }, cx);
                return Ok(());
            }
            catalogue.highest = Some(version);
            let entry = Entry::new(part.ranks.clone(), cx);
            for &rank in part.ranks.iter().filter(|&&it| it != publisher.rank && entry.awaits(it)) {
                mail.send(rank, VersionFrame::Awaits { name: name.clone(), version }, cx);
            }
            catalogue.versions.insert(version, entry);
        }
        self.members.insert(publisher, (name.clone(), Some(version)));
        let entry = catalogue.versions.get_mut(&version).expect("just added");
        let was_assembling = entry.is_assembling();
        entry.add(&part)?;
        if !entry.is_assembling() {
            settle(
                entry.publishers.iter().filter(|&&it| was_assembling || it == publisher),
                mail,
                cx,
            );
        }

        // A rank's versions rise, so those before this one that lack its part never get it.
        let mut passed_over = Vec::new();
        for (&earlier, entry) in catalogue.versions.range_mut(..version).rev() {
            if entry.publishers.iter().any(|it| it.rank == publisher.rank) {
                break;
            }
            if entry.awaits(publisher.rank) {
                entry.is_withdrawn = true;
                passed_over.push(earlier);
            }
        }
        for earlier in passed_over {
            self.release_if_unused(name, earlier, mail, cx);
        }
        self.answer_waiting(name, mail, cx);
        Ok(())
    }

    /// A rank's versions rise, so none up to this one will get a part from it any more.
    pub fn handle_disagreement(
        &mut self,
        rank: Rank,
        name: &SmolStr,
        version: u64,
        coordinator: Rank,
        mail: &mut Mail,
        cx: &mut Context,
    ) {
        let Some(catalogue) = self.catalogues.get_mut(name) else { return };
        for (&number, entry) in catalogue.versions.range_mut(..=version) {
            let has_its_part = number == version && entry.fingerprints.contains_key(&rank);
            if !has_its_part && !entry.awaits(rank) {
                continue;
            }
            let why = disagreement(name, number, rank, [cx.me, coordinator]);
            tracing::warn!("{why}");
            entry.state = State::Broken(Unavailable::Inconsistent(why));
            settle(entry.publishers.iter(), mail, cx);
        }
        self.answer_waiting(name, mail, cx);
    }

    pub fn handle_query(&mut self, name: SmolStr, query: Query, mail: &mut Mail, cx: &mut Context) {
        let Holder { rank, holding } = query.asker;
        let mut publishers = Vec::new();
        let Some(catalogue) = self.catalogues.get_mut(&name) else {
            let version = Err(Unavailable::Gone);
            return mail.send(rank, VersionFrame::Found { holding, version, publishers }, cx);
        };
        let Some(version) = catalogue.look_up(query.wanted) else {
            self.members.insert(query.asker, (name, None));
            return catalogue.waiting.push(query);
        };
        self.members.remove(&query.asker);
        let mut tail = &[][..];
        if let Ok(number) = version
            && let Some(Entry { state: State::Whole { sharding, ranks }, swarm, .. }) =
                catalogue.versions.get_mut(&number)
            && !query.is_probe
        {
            swarm.start(query.asker);
            self.members.insert(query.asker, (name, Some(number)));
            tail = sharding;
            publishers.clone_from(ranks);
        }
        mail.send_with_tail(rank, VersionFrame::Found { holding, version, publishers }, tail, cx);
    }

    fn answer_waiting(&mut self, name: &SmolStr, mail: &mut Mail, cx: &mut Context) {
        let catalogue = self.catalogues.get_mut(name).expect("names stay");
        for query in std::mem::take(&mut catalogue.waiting) {
            self.handle_query(name.clone(), query, mail, cx);
        }
    }

    fn entry_of(&mut self, member: Holder) -> Option<&mut Entry> {
        let (name, version) = self.members.get(&member)?;
        self.catalogues.get_mut(name)?.versions.get_mut(version.as_ref()?)
    }

    pub fn handle_join(
        &mut self,
        fetcher: Holder,
        version: u64,
        needs: &[u8],
        mail: &mut Mail,
        cx: &mut Context,
    ) {
        // A fetch that has asked us twice may have been given two versions, and taken the first.
        let is_listed = self.members.get(&fetcher).is_some_and(|(_, ours)| *ours == Some(version));
        let offered = self.entry_of(fetcher).filter(|_| is_listed).map(|entry| {
            entry.swarm.join(fetcher, needs, entry.origin(&cx.links.roster), &cx.links.roster)
        });
        let (relays, needs): (_, Vec<_>) = offered.into_iter().flatten().unzip();
        let frame = VersionFrame::Relays { holding: fetcher.holding, relays };
        mail.send_with_tail(fetcher.rank, frame, &needs.concat(), cx);
    }

    pub fn handle_whole(&mut self, fetcher: Holder, mail: &mut Mail, cx: &mut Context) {
        if let Some(entry) = self.entry_of(fetcher) {
            entry.swarm.finish(fetcher);
        }
        if let Some((name, Some(version))) = self.members.get(&fetcher).cloned() {
            self.release_if_unused(&name, version, mail, cx);
        }
    }

    pub fn handle_leave(&mut self, member: Holder, mail: &mut Mail, cx: &mut Context) {
        match self.entry_of(member) {
            Some(entry) if entry.publishers.contains(&member) => entry.is_withdrawn = true,
            _ => return self.remove(member, mail, cx),
        }
        if let (name, Some(version)) = self.members[&member].clone() {
            self.release_if_unused(&name, version, mail, cx);
            self.answer_waiting(&name, mail, cx);
        }
    }

    /// A version stays listed when it loses a publisher, since replicas and relays may make it whole.
    fn remove(&mut self, member: Holder, mail: &mut Mail, cx: &mut Context) {
        if let Some(entry) = self.entry_of(member) {
            entry.swarm.leave(member);
            entry.publishers.remove(&member);
            entry.is_withdrawn |= entry.publishers.is_empty();
        }
        match self.members.remove(&member) {
            Some((name, Some(version))) => self.release_if_unused(&name, version, mail, cx),
            Some((name, None)) => {
                let catalogue = self.catalogues.get_mut(&name).expect("names stay");
                catalogue.waiting.retain(|query| query.asker != member);
            }
            None => {}
        }
    }

    fn release_if_unused(
        &mut self,
        name: &SmolStr,
        version: u64,
        mail: &mut Mail,
        cx: &mut Context,
    ) {
        let versions = &mut self.catalogues.get_mut(name).expect("names stay").versions;
        if !versions.get(&version).is_some_and(|it| it.is_withdrawn && !it.swarm.are_fetching()) {
            return;
        }
        let Entry { publishers, swarm, .. } = versions.remove(&version).expect("just found");
        for member in swarm.fetchers().chain(publishers.iter().copied()) {
            self.members.remove(&member);
        }
        for Holder { rank, holding } in publishers {
            mail.send(rank, VersionFrame::Release { holding }, cx);
        }
    }

    /// Only the names stay, so that a new peer learns that their coordinator has left.
    pub fn close(&mut self) {
        self.members.clear();
        self.catalogues.values_mut().for_each(|catalogue| *catalogue = Catalogue::default());
    }

    pub fn handle_departure(&mut self, peer: Rank, mail: &mut Mail, cx: &mut Context) {
        for member in Vec::from_iter(self.members.keys().copied().filter(|it| it.rank == peer)) {
            self.remove(member, mail, cx);
        }
        for entry in self.catalogues.values_mut().flat_map(|it| it.versions.values_mut()) {
            if entry.awaits(peer) {
                entry.state = State::Broken(Unavailable::Lost(peer));
                settle(entry.publishers.iter(), mail, cx);
            }
        }
        for name in Vec::from_iter(self.catalogues.keys().cloned()) {
            self.answer_waiting(&name, mail, cx);
        }
    }
}

/// Why a version cannot be fetched when two coordinators count `rank` among its publishers.
pub(super) fn disagreement(name: &str, version: u64, rank: Rank, [a, b]: [Rank; 2]) -> String {
    format!(
        "version {version} of {name:?} cannot be fetched: its publishers give different `ranks`; \
         rank {rank} is in one list that starts with {}, and in another that starts with {}",
        a.min(b),
        a.max(b),
    )
}

fn settle<'a>(publishers: impl Iterator<Item = &'a Holder>, mail: &mut Mail, cx: &mut Context) {
    for &Holder { rank, holding } in publishers {
        mail.send(rank, VersionFrame::Settled { holding }, cx);
    }
}
