//! Nodes that connect, work, part and die at random, in virtual time, so that a seed replays.
//!
//! Two of them may be a job, and the rest have none, so no two have the same numbers for the others.
//! `work` makes their calls and checks the results. At last the faults heal: everything must end, a
//! fetch through one publisher must succeed, and after all have disconnected nothing may be left.

mod work;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;

use super::{PEER_TIMEOUT, cards, for_each_seed};
use crate::{
    Loss, OperationKind, Rank,
    memory::{Pool, PoolOptions},
    protocol::{Engine, Flush, Handle, Lease, Member, News, Roster, Seat, Secret, is_outsider},
    rail::{Rail, Rails, simulated::Network},
};
use work::Task;

const MAX_NODES: usize = 8;
const SHORT: Duration = Duration::from_millis(4);
const LONG: Duration = Duration::from_millis(100);

/// A node's place in its world, which is also its incarnation.
type Id = usize;

struct Node {
    engine: Engine,
    rails: Rails,
    /// The peers that its caller has been told of, and not that they have gone.
    peers: BTreeMap<Rank, Id>,
    /// The numbers of the outsiders that it has ever been told of.
    numbers: BTreeSet<Rank>,
    /// Those of them that have connected to it, and those that have answered it.
    arrived: BTreeSet<Rank>,
    answered: BTreeSet<Rank>,
    pending: Vec<(Handle, Task)>,
    leases: Vec<Lease>,
}

struct World {
    die: Rng,
    now: Duration,
    network: Network,
    pool: Arc<Pool>,
    /// Those that have been killed are gone.
    nodes: Vec<Option<Node>>,
    members: Vec<Member>,
    addresses: Vec<Arc<[u8]>>,
    /// By the network's address, whose each rail is.
    owners: Vec<Id>,
    /// A node that is cut off, and until when.
    outage: Option<(Id, Duration)>,
    ledger: work::Ledger,
}

impl World {
    fn new(seed: u64, pool: &Arc<Pool>) -> Self {
        let mut die = Rng::with_seed(seed);
        let (nodes, members, addresses, owners, ledger) = Default::default();
        let network = Network::new(die.u64(..));
        let (now, pool) = (Duration::ZERO, pool.clone());
        let mut world = Self {
            die,
            now,
            network,
            pool,
            nodes,
            members,
            addresses,
            owners,
            outage: None,
            ledger,
        };
        let is_job = world.die.bool();
        for id in 0..5 {
            world.start(Some(Seat { job: 0, rank: id, issuer: None }).filter(|_| is_job && id < 2));
        }
        for (id, other) in [(0, 1), (1, 0)].into_iter().filter(|_| is_job) {
            let member = world.members[other].clone();
            world.node(id).engine.admit(member).unwrap();
        }
        world
    }

    fn start(&mut self, seat: Option<Seat>) {
        let id = self.nodes.len();
        let open = |_| Box::new(self.network.rail()) as Box<dyn Rail>;
        let rails = Vec::from_iter((0..self.die.u8(1..=3)).map(open));
        self.owners.extend(rails.iter().map(|_| id));
        let member = Member {
            incarnation: id as u64,
            seat: seat.unwrap_or(Seat { job: self.die.u64(1..), rank: 0, issuer: Some(id as u64) }),
            host: self.die.u64(..4),
            neighbourhood: id as u64,
            rails: cards(0, &rails),
            peer_timeout: PEER_TIMEOUT,
            ..Member::default()
        };
        let roster = Roster::new(member.clone(), Secret::default());
        let engine = Engine::new(roster.into(), self.pool.clone(), Arc::default());
        self.members.push(member);
        self.addresses.push(engine.address().clone());
        let (peers, numbers, arrived, answered, pending, leases) = Default::default();
        self.nodes.push(Some(Node {
            engine,
            rails: Rails::new(rails),
            peers,
            numbers,
            arrived,
            answered,
            pending,
            leases,
        }));
    }

    fn node(&mut self, id: Id) -> &mut Node {
        self.nodes[id].as_mut().expect("it is alive")
    }

    fn living(&self) -> Vec<Id> {
        (0..self.nodes.len()).filter(|&id| self.nodes[id].is_some()).collect()
    }

    fn run(mut self) {
        let strikes_in_100 = self.die.choice([0, 2, 6]).unwrap();
        for _ in 0..3 {
            for _ in 0..60 {
                if self.die.u8(..100) < strikes_in_100 {
                    self.strike();
                }
                self.living().into_iter().for_each(|id| self.call(id));
                self.step(SHORT);
            }
            for _ in 0..self.die.choice([0, 15, 130]).unwrap() {
                self.step(LONG);
            }
        }
        self.set_outage(None);
        self.network.set_loss(0.0);
        // Whoever is going to be lost is lost by then.
        for _ in 0..2 * PEER_TIMEOUT.as_millis() / LONG.as_millis() {
            self.step(LONG);
        }
        self.run_until("all has ended", Self::is_drained);
        self.check_deliveries();
        self.fetch_through_one_publisher();
        self.run_until("nothing is left", Self::disconnect_all);
        for node in self.nodes.iter().flatten() {
            let is_missed = |&peer: &Rank| is_outsider(peer) && node.peers.contains_key(&peer);
            assert!(!node.arrived.union(&node.answered).any(is_missed), "a departure was missed");
        }
    }

    fn strike(&mut self) {
        let id = self.die.choice(self.living()).expect("one is always left");
        match self.die.u8(..8) {
            0 if self.living().len() > 2 => self.nodes[id] = None,
            1 | 2 if self.nodes.len() < MAX_NODES => self.start(None),
            3 | 4 => self.network.set_loss(self.die.f32() / 8.0),
            _ => {
                let seconds = self.die.choice([0.05, 0.5, 3.0, 14.0]).unwrap();
                self.set_outage(Some((id, self.now + Duration::from_secs_f32(seconds))));
            }
        }
        self.ledger.has_had_faults = true;
    }

    fn set_outage(&mut self, outage: Option<(Id, Duration)>) {
        self.outage = outage;
        let is_out = |address: usize| outage.is_some_and(|(id, _)| self.owners[address] == id);
        self.network.set_cuts(|from, to| is_out(from) || is_out(to));
    }

    fn run_until(&mut self, goal: &str, is_done: fn(&mut Self, Id) -> bool) {
        let start = self.now;
        loop {
            let unfinished =
                Vec::from_iter(self.living().into_iter().filter(|&id| !is_done(self, id)));
            if unfinished.is_empty() {
                return;
            }
            let waited = self.now - start;
            if waited > PEER_TIMEOUT * 8 {
                let waiting = self.node(unfinished[0]).engine.stats().waiting;
                let waiting = waiting.iter().filter(|it| it.operation != OperationKind::Recv);
                panic!("nodes {unfinished:?} hang before {goal}: {:?}", Vec::from_iter(waiting));
            }
            // Some networks read only a few bytes at each poll.
            let are_moving = self.nodes.iter().flatten().any(|node| node.engine.has_transfers());
            self.step(if are_moving { 2 * SHORT } else { (waited / 8).clamp(SHORT, LONG) });
        }
    }

    fn step(&mut self, elapsed: Duration) {
        self.now += elapsed;
        self.network.set_time(self.now);
        if self.outage.is_some_and(|(_, until)| until <= self.now) {
            self.set_outage(None);
        }
        for id in self.living() {
            let now = self.now;
            let Node { engine, rails, .. } = self.node(id);
            rails.poll(engine);
            while let Some(job) = engine.poll_job() {
                job.step();
                engine.handle_job(job);
            }
            engine.flush(now, Flush::Everything, rails);
            engine.drain_finished().for_each(drop);
            self.hear_news(id);
            self.collect(id);
        }
    }

    fn hear_news(&mut self, id: Id) {
        while let Some(peer) = self.node(id).engine.next_news(News::Arrival).unwrap() {
            let node = self.node(id);
            assert!(
                !is_outsider(peer) || node.arrived.insert(peer),
                "peer {peer} has arrived twice"
            );
            let other = node.engine.roster().get(peer).map(|member| member.incarnation as Id);
            // One that has been replaced within the step is gone already.
            let other = other.or(node.peers.get(&peer).copied());
            self.add_peer(id, peer, other.unwrap_or(Id::MAX));
        }
        while let Some(peer) = self.node(id).engine.next_news(News::Departure).unwrap() {
            let node = self.node(id);
            // A rank may be back already.
            assert!(
                !is_outsider(peer) || node.peers.remove(&peer).is_some(),
                "peer {peer} has left without arriving"
            );
        }
        let peers = self.node(id).engine.stats().peers;
        let is_breach = |loss: &Option<Loss>| matches!(loss, Some(Loss::Protocol(_)));
        assert!(!peers.iter().any(|peer| is_breach(&peer.loss)), "{peers:?}");
    }

    fn add_peer(&mut self, id: Id, peer: Rank, other: Id) {
        let node = self.node(id);
        let known = node.peers.insert(peer, other);
        assert!(known.is_none_or(|known| known == other), "two nodes have one number");
        if known.is_none() || !is_outsider(peer) {
            assert!(
                !is_outsider(peer) || node.numbers.insert(peer),
                "a number has been used again"
            );
            self.start_receiving(id, peer, other);
        }
    }
}

#[test]
fn peers_come_and_go_under_random_faults() {
    for_each_seed(
        200,
        || Pool::new(PoolOptions::default()),
        |seed, pool| World::new(seed, pool).run(),
    );
}

#[cfg(feature = "cli")]
#[test]
fn a_stalled_receive_warns_once_and_names_what_is_unread() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(Arc::new(log.reopen().unwrap()));
    let _logging = tracing::subscriber::set_default(subscriber.finish());
    let stalls = || {
        let text = std::fs::read_to_string(log.path()).unwrap();
        Vec::from_iter(text.lines().filter(|line| line.contains(r#""grads""#)).map(String::from))
    };
    let key = |name: &str| crate::protocol::OwnedKey { step: None, name: name.into() };

    let mut world = World::new(0, &Pool::new(PoolOptions::default()));
    let [first, second] = [3, 4].map(|id| world.addresses[id].clone());
    let peer = world.node(3).engine.connect(&second).unwrap();
    let back = world.node(4).engine.connect(&first).unwrap();
    world.node(3).engine.recv(peer, &key("grads"), None, &mut None).unwrap();
    let Node { engine, rails, .. } = world.node(4);
    engine.send(back, &key("grad"), &crate::Tensor::scalar(1u8), rails).unwrap();
    for (seconds, warnings) in [(59, 0), (75, 1), (200, 1)] {
        while world.now.as_secs() < seconds {
            world.step(LONG);
        }
        assert_eq!(stalls().len(), warnings, "after {seconds} s");
    }
    let expected = format!(
        r#"recv "grads" from rank {peer} has made no progress for a minute; unread from that rank: "grad""#
    );
    assert!(stalls()[0].ends_with(&expected), "{:?}", stalls());
}
