//! Processes that join after the start.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::sync::{mpsc, watch};

use super::Node;
use crate::{
    Error, Provider, Rank, Result,
    driver::Driver,
    join::JoinRole,
    protocol::{Member, VERSION},
};

/// How the hub's announcements reach a node, without keeping it open.
pub(crate) struct Admitter {
    driver: Weak<Driver>,
    pub(super) arrivals: mpsc::Sender<Rank>,
    pub(super) admissions: watch::Sender<()>,
}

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

impl Admitter {
    pub(super) fn new(driver: &Arc<Driver>) -> (Self, mpsc::Receiver<Rank>) {
        let (arrivals, queue) = mpsc::channel(crate::limits::RANKS);
        let admissions = watch::Sender::new(());
        (Self { driver: Arc::downgrade(driver), arrivals, admissions }, queue)
    }

    pub fn admit(&self, rank: Rank, member: Member) {
        match self.driver.upgrade().map(|driver| driver.admit(rank, member)) {
            Some(Ok(true)) => {
                // A full queue is one that nobody reads.
                _ = self.arrivals.try_send(rank);
                self.admissions.send_replace(());
            }
            Some(Err(error)) => tracing::warn!("rank {rank} was not admitted: {error}"),
            _ => {}
        }
    }
}

/// Processes can join a job that is [elastic](crate::Config::elastic), at any time. Each is a new
/// incarnation of its rank: what was pending with the last one fails, and its handles and groups
/// stay stale, while new operations reach the new process.
impl Node {
    /// Waits for the next process that rank 0 admits after this one, and returns its rank.
    /// Arrivals queue up until they are asked for, and dropping the future loses none.
    pub async fn next_arrival(&self) -> Result<Rank> {
        self.driver().check()?;
        let none = "nobody can arrive: the job is not elastic, or rank 0 or this node has left it";
        self.0.arrivals.lock().await.recv().await.ok_or_else(|| Error::Invalid(none.into()))
    }

    /// Every rank that this node knows of, in order. Some may have left.
    pub fn ranks(&self) -> Result<Vec<Rank>> {
        self.driver().tell(|engine| engine.roster().iter().map(|(rank, _)| rank).collect())
    }

    /// Those [`ranks`](Self::ranks), grouped by host, in order of each host's lowest. A container
    /// with a network of its own is a host.
    pub fn hosts(&self) -> Result<Vec<Vec<Rank>>> {
        let mut hosts = indexmap::IndexMap::<u64, Vec<Rank>>::new();
        for (rank, member) in self.driver().tell(|engine| engine.roster().clone())?.iter() {
            hosts.entry(member.host).or_default().push(rank);
        }
        Ok(hosts.into_values().collect())
    }

    /// Whether `rank` founded the job before this process came, which was told only of those still
    /// there. An unknown latecomer is another matter, since it may be joining just now.
    pub(crate) fn came_after(&self, rank: Rank) -> bool {
        matches!(self.0.role, JoinRole::Latecomer) && rank < self.world_size()
    }

    pub(crate) fn is_founder(&self) -> bool {
        matches!(self.0.role, JoinRole::Founder(_))
    }

    pub(crate) fn peer_timeout(&self) -> Duration {
        self.0.member.peer_timeout
    }

    /// Whether traffic to the process that has `rank` now stays off the network.
    pub(crate) fn shares_host_with(&self, rank: Rank) -> bool {
        let host = self.driver().tell(|engine| Some(engine.roster().get(rank)?.host));
        host.ok().flatten() == Some(self.0.member.host)
    }

    /// The processes that have those [`ranks`](Self::ranks) now.
    pub(crate) fn processes(&self) -> Result<Vec<Process>> {
        let roster = self.driver().tell(|engine| engine.roster().clone())?;
        let us = &self.0.member;
        let process = |(rank, member): (Rank, &Member)| Process {
            rank,
            incarnation: member.incarnation,
            distance: Distance::between(us, member),
        };
        Ok(roster.iter().map(process).collect())
    }

    /// Changes whenever [`processes`](Self::processes) does, and takes no arrival from the caller.
    pub(crate) fn admissions(&self) -> watch::Receiver<()> {
        self.0.admissions.subscribe()
    }

    pub(crate) fn incarnation(&self) -> u64 {
        self.0.member.incarnation
    }

    /// The incarnation that has `rank` now, if this node is open and knows of one.
    pub(crate) fn incarnation_of(&self, rank: Rank) -> Option<u64> {
        self.driver().tell(|engine| Some(engine.roster().get(rank)?.incarnation)).ok()?
    }

    /// What another node needs in order to [`connect`](Self::connect) to this one. Whoever has it
    /// can pose as this node, so keep it where only the job can read it.
    pub fn address(&self) -> Vec<u8> {
        postcard::to_stdvec(&(VERSION, self.rank(), &self.0.member)).expect("a vector can grow")
    }

    /// Makes the node with that [`address`](Self::address) a peer, with no rank 0, and returns its
    /// rank. The other node must connect to this one too, within the peer timeout of first use.
    pub fn connect(&self, address: &[u8]) -> Result<Rank> {
        let invalid = |why: String| Error::Invalid(format!("cannot connect: {why}"));
        let garbled = |_| invalid("that is not a node's address".into());
        let (version, rest): (u32, _) = postcard::take_from_bytes(address).map_err(garbled)?;
        if version != VERSION {
            return Err(invalid(format!(
                "that node speaks version {version} of the protocol, and this one version \
                 {VERSION}; run the same release of railcast everywhere"
            )));
        }
        let (rank, theirs): (Rank, Member) = postcard::from_bytes(rest).map_err(garbled)?;
        let fabrics =
            [&self.0.member, &theirs].map(|member| member.fabric().unwrap_or(Provider::Shm));
        if theirs.neighbourhood != self.0.member.neighbourhood
            && (fabrics[0] != fabrics[1] || fabrics[0] == Provider::Shm)
        {
            let [ours, theirs] = fabrics;
            return Err(invalid(format!("this node's {ours} cannot reach rank {rank}'s {theirs}")));
        }
        self.driver().admit(rank, theirs)?;
        self.0.admissions.send_replace(());
        Ok(rank)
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
