//! Broadcasts among more hosts than we have, by the production protocol on a timed network.

mod heap;
mod network;

use std::{sync::Arc, time::Duration};

use memmap2::MmapOptions;

use super::{PEER_TIMEOUT, cards};
use crate::{
    DType, Provider, RailReport, Rank, Tensor, TensorSet, join,
    memory::{Pool, PoolOptions},
    protocol::{
        BroadcastRequest, Engine, Flush, Handle, Matching, Member, Members, Returned, Roster,
    },
    rail::{Rail, Rails},
};
use network::{BYTES_PER_SECOND, Network};

const GIB: usize = 1 << 30;
/// A receiver knows the root, and in each of two trees its parent and grandparent. In one of them
/// it also has two children and four grandchildren.
const MOST_PEERS: usize = 11;

/// What the hosts of a job are like.
#[derive(Clone, Copy)]
struct Cluster {
    hosts: u32,
    ranks_per_host: u32,
    nics_per_rank: u32,
    /// How long one NIC takes to pin a gigabyte.
    pinning: Duration,
}

struct Job {
    cluster: Cluster,
    network: Network,
    ranks: Vec<Process>,
    now: Duration,
}

struct Process {
    engine: Engine,
    rails: Rails,
    broadcast: Option<Handle>,
    /// What the last broadcast has returned, for the next to use again.
    weights: Option<TensorSet>,
}

/// What it costs one rank to stay in the job after a broadcast.
#[derive(Clone, Copy, Debug)]
struct Upkeep {
    connections: usize,
    /// Messages sent in one peer timeout.
    heartbeats: usize,
    /// Bytes, apart from the roster's.
    memory: usize,
}

impl Job {
    fn on(cluster: Cluster) -> Self {
        let Cluster { hosts, ranks_per_host, nics_per_rank, pinning } = cluster;
        let network = Network::new((hosts * ranks_per_host) as usize, pinning);
        let (mut members, mut all_rails) = (Vec::new(), Vec::new());
        for rank in 0..hosts * ranks_per_host {
            let open =
                |is_same_host| Box::new(network.rail(rank as usize, is_same_host)) as Box<dyn Rail>;
            let mut rails = Vec::from_iter((0..nics_per_rank).map(|_| open(false)));
            let mut cards = cards(rank % ranks_per_host, &rails);
            if ranks_per_host > 1 {
                let same_host = open(true);
                cards.push(join::card(
                    &*same_host,
                    &RailReport { provider: Provider::Shm, nic: None, ip: None },
                ));
                rails.push(same_host);
            }
            let host = (rank / ranks_per_host).into();
            members.push(Member {
                incarnation: fastrand::Rng::with_seed(rank.into()).u64(..),
                host,
                neighbourhood: host,
                package: Some(rank % ranks_per_host * 2 / ranks_per_host),
                rails: cards,
                peer_timeout: PEER_TIMEOUT,
                ..Member::default()
            });
            all_rails.push(rails);
        }
        let mut roster = Roster::of_job(0, (0..).zip(members));
        let start = |(rank, rails)| {
            roster.me = rank;
            let (roster, pool) = (Arc::new(roster.clone()), Pool::new(PoolOptions::default()));
            let engine = Engine::new(roster, pool, Arc::default());
            Process { engine, rails: Rails::new(rails), broadcast: None, weights: None }
        };
        Self {
            cluster,
            ranks: (0..).zip(all_rails).map(start).collect(),
            network,
            now: Duration::ZERO,
        }
    }

    /// Runs whichever rank is next to have work, and says whether that has ended its broadcast.
    fn step(&mut self) -> bool {
        let (now, host) = self.network.advance();
        let Process { engine, rails, broadcast, weights } = &mut self.ranks[host];
        rails.poll(engine);
        engine.flush(now, Flush::Everything, rails);
        self.network.set_alarm(host, engine.deadline(now));
        self.now = now;
        let has_ended = engine.drain_finished().count() > 0;
        if has_ended {
            let (result, returned) = engine.collect(broadcast.take().unwrap()).unwrap().unpack();
            result.unwrap();
            *weights = match returned {
                Returned::Set(set) => Some(*set),
                Returned::Filled(filled) => filled.reclaim(),
                _ => None,
            };
        }
        has_ended
    }

    /// Broadcasts from rank 0 and returns the share of a host's total rate that it reached.
    fn broadcast(&mut self, len: usize) -> f64 {
        let everyone =
            Members::new(self.ranks[0].engine.roster(), None, 0..self.ranks.len() as Rank);
        for (host, process) in self.ranks.iter_mut().enumerate() {
            let mut set = process.weights.take().or_else(|| {
                // Pages that are never touched take no memory.
                let pages = MmapOptions::new().len(len).no_reserve_swap().map_anon().unwrap();
                let tensor = Tensor::from_owner_mut(pages, DType::U8, &[len]).unwrap();
                Some(TensorSet::from([("weights", tensor)]))
            });
            let request = BroadcastRequest::new(everyone.as_ref().unwrap(), Matching::Next, 0);
            let started = process.engine.broadcast(request, &mut set);
            process.broadcast = Some(started.unwrap());
            self.network.set_alarm(host, self.now);
        }
        let (start, mut running) = (self.now, self.ranks.len());
        while running > 0 {
            assert!(self.now < start + 10 * PEER_TIMEOUT, "{running} ranks hang");
            running -= usize::from(self.step());
        }
        let nics = self.cluster.ranks_per_host * self.cluster.nics_per_rank;
        len as f64 / (self.now - start).as_secs_f64() / (u64::from(nics) * BYTES_PER_SECOND) as f64
    }

    fn pinned(&self) -> usize {
        (0..self.ranks.len()).map(|rank| self.network.usage(rank).pinned).sum()
    }

    fn has_lost_a_peer(&self) -> bool {
        let mut peers = self.ranks.iter().flat_map(|process| process.engine.stats().peers);
        peers.any(|peer| peer.loss.is_some())
    }

    /// Idles for a peer timeout, and returns each rank's upkeep.
    fn upkeep(mut self) -> Vec<Upkeep> {
        let before = Vec::from_iter((0..self.ranks.len()).map(|host| self.network.usage(host)));
        let end = self.now + PEER_TIMEOUT;
        while self.now < end {
            self.step();
        }
        let upkeep = |(host, process): (usize, Process)| {
            let (usage, _roster) = (self.network.usage(host), process.engine.roster().clone());
            let heartbeats = usage.messages - before[host].messages;
            Upkeep { connections: usage.connections, heartbeats, memory: heap::weigh(process) }
        };
        self.ranks.into_iter().enumerate().map(upkeep).collect()
    }
}

/// Broadcasts 1 GiB at 85% of the link rate or better. Returns the upkeep of the root, and the
/// highest among the receivers.
fn measure(size: u32) -> (Upkeep, Upkeep) {
    let mut job = Job::on(Cluster {
        hosts: size,
        ranks_per_host: 1,
        nics_per_rank: 1,
        pinning: Duration::ZERO,
    });
    let share = job.broadcast(GIB);
    let all = job.upkeep();
    let most = |of: fn(&Upkeep) -> usize| all[1..].iter().map(of).max().unwrap();
    let receiver = Upkeep {
        connections: most(|upkeep| upkeep.connections),
        heartbeats: most(|upkeep| upkeep.heartbeats),
        memory: most(|upkeep| upkeep.memory),
    };
    println!("{size} ranks: {share:.3} of the link rate; root {:?}; others {receiver:?}", all[0]);
    assert!(share >= 0.85, "{size} ranks reach only {share:.3} of the link rate");
    (all[0], receiver)
}

#[test]
fn a_broadcast_to_a_few_ranks_fills_the_links() {
    for size in [2, 9] {
        measure(size);
    }
}

#[test]
fn a_broadcast_to_1024_ranks_fills_the_links_and_costs_each_only_its_own_peers() {
    let ((_, among_64), (root, among_1024)) = (measure(64), measure(1024));
    assert!(among_1024.connections <= MOST_PEERS);
    assert!(among_1024.heartbeats <= among_64.heartbeats * 5 / 4);
    assert!(among_1024.memory <= among_64.memory * 5 / 4);
    // The root uses every rank, and pays no more for each than the others do.
    let for_all = |cost: usize| cost * root.connections / among_1024.connections;
    assert!(root.heartbeats <= for_all(among_1024.heartbeats) * 5 / 4);
    assert!(root.memory <= for_all(among_1024.memory));
}

/// Broadcasts twice among hosts like AWS's p5: with everything to pin, and then with nothing.
fn over_all_nics(hosts: u32, len: usize) {
    let pinning = Duration::from_millis(48);
    let mut job = Job::on(Cluster { hosts, ranks_per_host: 8, nics_per_rank: 4, pinning });
    let first = job.broadcast(len);
    let pinned = job.pinned();
    let second = job.broadcast(len);
    println!("{len} bytes to {hosts} hosts: {first:.3} of their rate at first, then {second:.3}");
    assert!(!job.has_lost_a_peer());
    assert_eq!(job.pinned(), pinned, "something was pinned again");
    assert!(second >= 0.85, "it reaches only {second:.3} of the hosts' rate");
}

#[test]
fn a_broadcast_fills_all_32_nics_of_each_host() {
    over_all_nics(4, 8_000_000_000);
}

#[test]
#[ignore = "it takes minutes"]
fn a_model_of_140_gb_fills_all_32_nics_of_16_hosts() {
    over_all_nics(16, 140_000_000_000);
}

#[test]
fn pinning_for_longer_than_the_peer_timeout_loses_nobody_and_overlaps_the_transfer() {
    let pinning = 2 * PEER_TIMEOUT;
    let mut job = Job::on(Cluster { hosts: 3, ranks_per_host: 1, nics_per_rank: 4, pinning });
    job.broadcast(1_000_000_000);
    assert!(!job.has_lost_a_peer());
    // One after another, the rails and the ranks would take twelve times as long.
    assert!(job.now > pinning && job.now < pinning * 5 / 4, "it took {:?}", job.now);
}
