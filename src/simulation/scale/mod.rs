//! Broadcasts among more hosts than we have, by the production protocol on a timed network.

mod heap;
mod network;

use std::{sync::Arc, time::Duration};

use memmap2::MmapOptions;

use super::{PEER_TIMEOUT, cards};
use crate::{
    DType, Rank, Tensor, TensorSet,
    memory::{Pool, PoolOptions},
    protocol::{BroadcastRequest, Engine, Flush, Handle, Matching, Member, Members, Roster},
    rail::{Rail, Rails},
};
use network::{BYTES_PER_SECOND, Network};

const GIB: usize = 1 << 30;
/// A receiver knows the root, and in each of two trees its parent and grandparent. In one of them
/// it also has two children and four grandchildren.
const MOST_PEERS: usize = 11;

/// A job with one rank on each host.
struct Job {
    network: Network,
    ranks: Vec<Process>,
    now: Duration,
}

struct Process {
    engine: Engine,
    rails: Rails,
    broadcast: Option<Handle>,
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
    fn of(size: u32) -> Self {
        let network = Network::new(size as usize);
        let rails = |rank: Rank| vec![Box::new(network.rail(rank as usize)) as Box<dyn Rail>];
        let member = |rank: Rank| Member {
            incarnation: fastrand::Rng::with_seed(rank.into()).u64(..),
            host: rank.into(),
            neighbourhood: rank.into(),
            rails: cards(&rails(rank)),
            peer_timeout: PEER_TIMEOUT,
            ..Member::default()
        };
        let mut roster = Roster::new(0, (0..size).map(|rank| (rank, member(rank)))).unwrap();
        let start = |rank| {
            roster.me = rank;
            let (roster, pool) = (Arc::new(roster.clone()), Pool::new(PoolOptions::default()));
            let engine = Engine::new(roster.clone(), pool, Arc::default());
            Process { engine, rails: Rails::new(roster, rails(rank)), broadcast: None }
        };
        Self { ranks: (0..size).map(start).collect(), network, now: Duration::ZERO }
    }

    /// Runs whichever rank is next to have work, and says whether that has ended its broadcast.
    fn step(&mut self) -> bool {
        let (now, host) = self.network.advance();
        let Process { engine, rails, broadcast } = &mut self.ranks[host];
        rails.poll(engine);
        engine.flush(now, Flush::Everything, rails);
        self.network.set_alarm(host, engine.deadline(now));
        self.now = now;
        let has_ended = engine.drain_finished().count() > 0;
        if has_ended {
            engine.collect(broadcast.take().unwrap()).unwrap().result.unwrap();
        }
        has_ended
    }

    /// Broadcasts from rank 0 with no link open yet, and returns the share of the link rate reached.
    fn broadcast(&mut self, len: usize) -> f64 {
        let everyone =
            Members::new(self.ranks[0].engine.roster(), None, 0..self.ranks.len() as Rank);
        for (host, process) in self.ranks.iter_mut().enumerate() {
            // Pages that are never touched take no memory.
            let pages = MmapOptions::new().len(len).no_reserve_swap().map_anon().unwrap();
            let tensor = Tensor::from_owner_mut(pages, DType::U8, &[len]).unwrap();
            let mut set = Some(TensorSet::from([("weights", tensor)]));
            let request = BroadcastRequest::new(everyone.as_ref().unwrap(), Matching::Next, 0);
            let started = process.engine.broadcast(request, &mut set);
            process.broadcast = Some(started.unwrap());
            self.network.set_alarm(host, self.now);
        }
        let (start, mut running) = (self.now, self.ranks.len());
        while running > 0 {
            assert!(self.now < start + PEER_TIMEOUT, "{running} ranks hang");
            running -= usize::from(self.step());
        }
        len as f64 / (self.now - start).as_secs_f64() / BYTES_PER_SECOND as f64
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
    let mut job = Job::of(size);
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
