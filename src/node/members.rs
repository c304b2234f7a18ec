//! Who is in the job now, and how near.

use std::time::Duration;

use tokio::sync::watch;

use super::Node;
use crate::{
    Provider, Rank, Result,
    join::JoinRole,
    protocol::{Member, is_outsider},
};

/// A process of the job, as this one sees it.
pub(crate) struct Process {
    pub rank: Rank,
    pub incarnation: u64,
    pub distance: Distance,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Distance {
    /// It shares memory with us, and is not known to be on another CPU package.
    Package,
    /// It shares memory with us.
    Host,
    Network,
}

impl Distance {
    fn between(us: &Member, them: &Member) -> Self {
        match us.package.zip(them.package) {
            _ if them.neighbourhood != us.neighbourhood => Self::Network,
            Some((ours, theirs)) if ours != theirs => Self::Host,
            _ => Self::Package,
        }
    }
}

impl Node {
    /// Every rank of the job that this node knows of, in order. Some may have left. Then come its
    /// peers from beyond the job.
    pub fn ranks(&self) -> Result<Vec<Rank>> {
        self.driver().tell(|engine| engine.ranks())
    }

    /// Those [`ranks`](Self::ranks), grouped by host, in order of each host's lowest. A container
    /// with a network of its own is a host.
    pub fn hosts(&self) -> Result<Vec<Vec<Rank>>> {
        let mut hosts = indexmap::IndexMap::<u64, Vec<Rank>>::new();
        self.driver().tell(|engine| {
            for rank in engine.ranks() {
                hosts.entry(engine.roster().member(rank).host).or_default().push(rank);
            }
        })?;
        Ok(hosts.into_values().collect())
    }

    /// Whether `rank` founded the job before this process came, which was told only of those still
    /// there. An unknown latecomer is another matter, since it may be joining just now.
    pub(crate) fn came_after(&self, rank: Rank) -> bool {
        matches!(self.0.role, JoinRole::Latecomer) && rank < self.world_size()
    }

    /// Those [`ranks`](Self::ranks) that are not known to have gone.
    pub(crate) fn present(&self) -> Result<Vec<Rank>> {
        self.driver().tell(|engine| engine.present())
    }

    pub(crate) fn is_founder(&self) -> bool {
        matches!(self.0.role, JoinRole::Founder(_))
    }

    pub(crate) fn pins_memory(&self) -> bool {
        self.0.member.rails.iter().any(|card| card.pins_memory)
    }

    pub(crate) fn has_shm(&self) -> bool {
        self.0.member.rails.iter().any(|card| card.provider == Provider::Shm)
    }

    pub(crate) fn peer_timeout(&self) -> Duration {
        self.0.member.peer_timeout
    }

    /// Whether traffic to the process that has `rank` now stays off the network.
    pub(crate) fn shares_host_with(&self, rank: Rank) -> bool {
        let host = self.driver().tell(|engine| Some(engine.roster().get(rank)?.host));
        host.ok().flatten() == Some(self.0.member.host)
    }

    /// The processes that have the ranks of the job now.
    pub(crate) fn processes(&self) -> Result<Vec<Process>> {
        let roster = self.driver().tell(|engine| engine.roster().clone())?;
        let us = &self.0.member;
        let process = |(rank, member): (Rank, &std::sync::Arc<Member>)| Process {
            rank,
            incarnation: member.incarnation,
            distance: Distance::between(us, member),
        };
        Ok(roster.iter().take_while(|&(rank, _)| !is_outsider(rank)).map(process).collect())
    }

    /// Changes whenever [`processes`](Self::processes) does, and takes no arrival from the caller.
    pub(crate) fn admissions(&self) -> watch::Receiver<()> {
        self.driver().changes.subscribe()
    }

    pub(crate) fn incarnation(&self) -> u64 {
        self.0.member.incarnation
    }

    /// The incarnation that has `rank` now, if this node is open and knows of one.
    pub(crate) fn incarnation_of(&self, rank: Rank) -> Option<u64> {
        self.driver().tell(|engine| Some(engine.roster().get(rank)?.incarnation)).ok()?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_package_is_nearer_than_our_host_and_that_than_any_other() {
        let member =
            |neighbourhood, package| Member { neighbourhood, package, ..Member::default() };
        let to = |host, package| Distance::between(&member(1, Some(0)), &member(host, package));
        assert!(to(1, Some(0)) < to(1, Some(1)) && to(1, Some(1)) < to(2, Some(0)));
        assert_eq!([to(1, None), to(2, None)], [Distance::Package, Distance::Network]);
    }
}
