//! What the nodes call, and what must come of it.

use std::collections::{BTreeMap, BTreeSet};

use super::{Id, Node, World};
use crate::{
    Error, Loss, Rank, Tensor, TensorSet,
    protocol::{
        Access, BroadcastRequest, FetchRequest, Handle, Matching, Outcome, OwnedKey, Owner,
        PageBatch, PublishRequest, Returned, is_outsider,
    },
    tensor::{Selection, shard::Publication},
};

const PUBLISHERS: [Id; 2] = [0, 1];
/// In elements. The small one travels in a frame.
const SMALL: usize = 3;
const LARGE: usize = 6000;

/// A node, and its number for the other end.
type Connection = (Id, Rank);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    Connect(Rank),
    Disconnect(Rank),
    Send { peer: Rank, len: usize },
    Receive { peer: Rank, sender: Id, len: usize },
    Read(Id),
    Broadcast(u64),
    Fetch { must_succeed: bool },
}

#[derive(Default)]
pub struct Ledger {
    pub has_had_faults: bool,
    /// How many small tensors have been sent on each connection, and how many of those received.
    sent: BTreeMap<Connection, u64>,
    received: BTreeMap<Connection, u64>,
    /// The sender's end of each receiver's connection.
    ends: BTreeMap<Connection, Connection>,
    /// Connections that their senders have ended, and been told that all had come, with the receivers.
    flushed: BTreeMap<Connection, Id>,
    /// Who has disconnected from whom, and so has dropped what it had not received.
    dropped: BTreeSet<(Id, Id)>,
    regions: Vec<(Owner, u64)>,
    broadcasts: u64,
    versions: u64,
}

fn key(len: usize) -> OwnedKey {
    OwnedKey { step: None, name: len.to_string().into() }
}

/// Starts with `words`, and goes on from their sum.
fn pattern(words: [u64; SMALL], len: usize) -> Tensor {
    let rest = words.iter().sum::<u64>()..;
    Vec::from_iter(words.into_iter().chain(rest).take(len)).into()
}

fn words_of(tensor: &Tensor) -> [u64; SMALL] {
    let elements = tensor.as_slice::<u64>().unwrap();
    let words = *elements.first_chunk().unwrap();
    assert!(*tensor == pattern(words, elements.len()), "wrong bytes were delivered");
    words
}

fn set_of(number: u64) -> TensorSet {
    TensorSet::from([("w", pattern([number; SMALL], 5 * LARGE))])
}

impl World {
    pub fn call(&mut self, id: Id) {
        let peers = Vec::from_iter(self.node(id).peers.keys().copied());
        match (self.die.u8(..100), self.die.choice(peers)) {
            (0..12, _) => {
                let other = self.die.usize(..self.nodes.len());
                self.connect(id, other);
            }
            (12..16, Some(peer)) => self.disconnect(id, peer),
            (16..36, Some(peer)) => self.send(id, peer, SMALL),
            (36..40, Some(peer)) => self.send(id, peer, LARGE),
            (40, _) => self.expose(id),
            (41..44, _) => self.read(id),
            (44, _) => self.broadcast(id),
            (45, _) => _ = self.try_publish(),
            (46..48, _) => self.fetch(id, false),
            _ => {}
        }
    }

    fn wait_for(&mut self, id: Id, started: crate::Result<Handle>, task: Task) {
        match started {
            Ok(handle) => self.node(id).pending.push((handle, task)),
            Err(error) => self.check_error(&error, task),
        }
    }

    fn connect(&mut self, id: Id, other: Id) -> Option<Rank> {
        let address = self.addresses[other].clone();
        let peer = self.node(id).engine.connect(&address);
        assert_eq!(peer.is_err(), id == other, "{peer:?}");
        let peer = peer.ok()?;
        self.hear_news(id);
        self.add_peer(id, peer, other);
        let started = self.node(id).engine.wait_for_answer(peer);
        self.wait_for(id, started, Task::Connect(peer));
        Some(peer)
    }

    fn disconnect(&mut self, id: Id, peer: Rank) {
        let node = self.node(id);
        let started = node.engine.disconnect(peer);
        if let Some(other) = node.peers.remove(&peer) {
            self.ledger.dropped.insert((id, other));
            if self.node(id).engine.check_peer_stays(peer).is_err_and(is_our_doing) {
                self.ledger.flushed.insert((id, peer), other);
            }
        }
        self.wait_for(id, started, Task::Disconnect(peer));
    }

    fn send(&mut self, id: Id, peer: Rank, len: usize) {
        let count = self.ledger.sent.get(&(id, peer)).copied().unwrap_or(0);
        let tensor = pattern([id as u64, peer.into(), count], len);
        let Node { engine, rails, .. } = self.node(id);
        let started = engine.send(peer, &key(len), &tensor, rails);
        if started.is_ok() && len == SMALL {
            self.ledger.sent.insert((id, peer), count + 1);
        }
        self.wait_for(id, started, Task::Send { peer, len });
    }

    pub fn start_receiving(&mut self, id: Id, peer: Rank, sender: Id) {
        for len in [SMALL, LARGE] {
            let task = Task::Receive { peer, sender, len };
            if !self.node(id).pending.iter().any(|&(_, pending)| pending == task) {
                self.receive(id, peer, sender, len);
            }
        }
    }

    fn receive(&mut self, id: Id, peer: Rank, sender: Id, len: usize) {
        let started = self.node(id).engine.recv(peer, &key(len), None, &mut None);
        self.wait_for(id, started, Task::Receive { peer, sender, len });
    }

    fn expose(&mut self, id: Id) {
        let engine = &mut self.node(id).engine;
        let region = engine.expose(&mut vec![pattern([id as u64; SMALL], LARGE)], false).unwrap();
        let owner = engine.as_owner();
        self.ledger.regions.push((owner, region));
    }

    /// A handle connects its holder, as the call that follows shows.
    fn read(&mut self, id: Id) {
        let Some((owner, region)) = self.die.choice(&self.ledger.regions).cloned() else { return };
        let other = owner.incarnation as Id;
        if other == id {
            return;
        }
        let local = Selection::from(0..8 * LARGE);
        let access = Access { region, is_write: false, selection: local.clone() };
        let batch = PageBatch { access, local, notification: None };
        let started =
            self.node(id).engine.access(&owner, batch, &mut vec![vec![0u64; LARGE].into()]);
        self.wait_for(id, started, Task::Read(other));
        self.connect(id, other);
    }

    /// Our number for `other`, if each has told its caller of the other and neither has parted.
    fn mutual_number(&mut self, id: Id, other: Id) -> Option<Rank> {
        let mut number = |ours: Id, theirs| {
            let node = self.nodes.get_mut(ours)?.as_mut()?;
            let (&peer, _) = node.peers.iter().rfind(|&(_, &it)| it == theirs)?;
            node.engine.check_peer_stays(peer).ok().map(|()| peer)
        };
        number(other, id).and(number(id, other))
    }

    /// The members know the root, and each other only if they happen to.
    fn broadcast(&mut self, root: Id) {
        let others = self.living().into_iter().filter(|&id| id != root);
        let members =
            Vec::from_iter(others.filter_map(|id| Some((id, self.mutual_number(root, id)?))));
        self.ledger.broadcasts += 1;
        let number = self.ledger.broadcasts;
        let engine = &mut self.node(root).engine;
        let me = engine.roster().me;
        let ranks = members.iter().map(|&(_, peer)| peer).chain([me]).collect();
        let group = engine.group(Some(&number.to_string()), ranks).unwrap();
        let handle = group.handle(&engine.roster().secret);
        let request = BroadcastRequest::new(&group, Matching::Next, me);
        let started = engine.broadcast(request, &mut Some(set_of(number)));
        self.wait_for(root, started, Task::Broadcast(number));
        for (id, _) in members {
            let peer = self.mutual_number(id, root).expect("it is mutual");
            let engine = &mut self.node(id).engine;
            let group = engine.join_group(&handle).unwrap();
            let started =
                engine.broadcast(BroadcastRequest::new(&group, Matching::Next, peer), &mut None);
            self.wait_for(id, started, Task::Broadcast(number));
        }
    }

    /// Says whether both publishers could.
    fn try_publish(&mut self) -> bool {
        let [a, b] = PUBLISHERS;
        let (Some(at_a), Some(at_b)) = (self.mutual_number(a, b), self.mutual_number(b, a)) else {
            return false;
        };
        self.ledger.versions += 1;
        let number = self.ledger.versions;
        for (id, peer) in [(a, at_a), (b, at_b)] {
            let Node { engine, leases, .. } = self.node(id);
            let publication = Publication::new(set_of(number), &Default::default(), None).unwrap();
            let ranks = vec![engine.roster().me, peer];
            let request = PublishRequest::new(publication, ranks, None, false).unwrap();
            leases.push(engine.publish("w", number, request).unwrap());
        }
        true
    }

    fn fetch(&mut self, id: Id, must_succeed: bool) {
        let started = self.node(id).engine.fetch("w", FetchRequest::default(), &mut None, false);
        self.wait_for(id, started, Task::Fetch { must_succeed });
    }

    pub fn collect(&mut self, id: Id) {
        for (handle, task) in std::mem::take(&mut self.node(id).pending) {
            match self.node(id).engine.collect(handle) {
                Some(outcome) => self.check(id, task, outcome),
                None => self.node(id).pending.push((handle, task)),
            }
        }
    }

    fn check(&mut self, id: Id, task: Task, outcome: Outcome) {
        match (task, outcome.unpack()) {
            (Task::Disconnect(peer), (Err(error), _)) => {
                self.ledger.flushed.remove(&(id, peer));
                self.check_error(&error, task);
            }
            (Task::Receive { peer, sender, len }, (Err(error), _)) => {
                self.check_error(&error, task);
                if self.node(id).engine.check_peer_stays(peer).is_ok() {
                    self.receive(id, peer, sender, len);
                }
            }
            (_, (Err(error), _)) => self.check_error(&error, task),
            (Task::Receive { peer, sender, len }, (_, Returned::Tensor(tensor))) => {
                self.check_received((id, peer), sender, &tensor);
                self.receive(id, peer, sender, len);
            }
            (Task::Read(owner), (_, Returned::Tensors(tensors))) => {
                assert_eq!(words_of(&tensors[0]), [owner as u64; SMALL]);
            }
            (Task::Broadcast(number), (_, Returned::Filled(filled))) => {
                assert!(filled.finish(&self.pool).unwrap() == set_of(number));
            }
            (Task::Fetch { .. }, (_, Returned::Version(lease))) => {
                assert!(lease.tensors == set_of(lease.version));
                self.node(id).leases.push(*lease);
            }
            (Task::Connect(peer), _) => _ = self.node(id).answered.insert(peer),
            (Task::Disconnect(_) | Task::Send { .. } | Task::Broadcast(_), _) => {}
            (task, _) => panic!("{task:?} has succeeded with nothing"),
        }
    }

    /// One connection's tensors come under one number, each once and in order.
    fn check_received(&mut self, ours: Connection, sender: Id, tensor: &Tensor) {
        let [from, number, count] = words_of(tensor);
        assert!(sender == from as Id || sender == Id::MAX, "it is another node's tensor");
        let theirs = (from as Id, number as Rank);
        assert_eq!(*self.ledger.ends.entry(ours).or_insert(theirs), theirs);
        if tensor.shape() == [SMALL] {
            let received = self.ledger.received.entry(theirs).or_default();
            // A rank keeps its number from one connection to the next.
            assert!(count == *received || (count > *received && !is_outsider(ours.1)));
            *received = count + 1;
        }
    }

    fn check_error(&self, error: &Error, task: Task) {
        let is_explained = match error {
            _ if task == (Task::Fetch { must_succeed: true }) => false,
            Error::PeerLost { cause: Loss::Protocol(_), .. } => false,
            Error::PeerLost { cause: Loss::Left | Loss::Dismissed | Loss::GaveUp, .. } => true,
            Error::PeerLost { .. } => {
                self.ledger.has_had_faults || matches!(task, Task::Fetch { .. })
            }
            Error::Incomplete { failures } => {
                failures.iter().for_each(|(_, error)| self.check_error(error, task));
                true
            }
            // A peer has passed on its own loss, or has lost us and so taken its memory back.
            Error::PeerFailed { .. } | Error::NoSuchVersion { .. } | Error::WrongRoot { .. } => {
                matches!(task, Task::Fetch { .. } | Task::Broadcast(_))
            }
            // A part was lost with its connection, and the coordinator waited for it on the next.
            Error::Sharding(_) => matches!(task, Task::Fetch { .. }),
            _ => false,
        };
        assert!(is_explained, "{task:?} has failed for no reason: {error}");
    }

    /// Receives and fetches wait for others' callers, and may go on doing so.
    pub fn is_drained(&mut self, id: Id) -> bool {
        let may_wait = |task: &Task| {
            matches!(task, Task::Receive { .. } | Task::Fetch { must_succeed: false })
        };
        self.node(id).pending.iter().all(|(_, task)| may_wait(task))
    }

    /// What was sent before a `disconnect` that has succeeded is received.
    pub fn check_deliveries(&self) {
        let Ledger { sent, received, flushed, dropped, .. } = &self.ledger;
        for (connection @ &(sender, peer), &receiver) in flushed {
            let is_owed = self.nodes[sender].is_some()
                && self.nodes.get(receiver).is_some_and(Option::is_some)
                && is_outsider(peer)
                && !dropped.contains(&(receiver, sender));
            assert!(!is_owed || sent.get(connection) == received.get(connection), "{connection:?}");
        }
    }

    pub fn fetch_through_one_publisher(&mut self) {
        if PUBLISHERS.iter().any(|&id| self.nodes[id].is_none()) {
            return;
        }
        self.start(None);
        let fetcher = self.nodes.len() - 1;
        let known = self.die.choice(PUBLISHERS).unwrap();
        self.connect(fetcher, known);
        self.connect(PUBLISHERS[0], PUBLISHERS[1]);
        self.run_until("all have connected", Self::is_drained);
        assert!(self.try_publish(), "the publishers could not connect");
        for _ in 0..50 {
            self.step(super::LONG);
        }
        self.fetch(fetcher, true);
        self.run_until("it is fetched", Self::is_drained);
    }

    /// Says whether the node has nothing left of any outsider.
    pub fn disconnect_all(&mut self, id: Id) -> bool {
        let node = self.node(id);
        for (handle, _) in
            node.pending.extract_if(.., |(_, task)| matches!(task, Task::Fetch { .. }))
        {
            node.engine.give_up(handle, true);
        }
        // Half of the pairs are ended by each side, and only by that.
        for peer in node.engine.ranks().into_iter().filter(|&peer| is_outsider(peer)) {
            let node = self.node(id);
            let is_ours = node.engine.roster().member(peer).incarnation > id as u64;
            if is_ours && node.engine.check_peer_stays(peer).is_ok() {
                self.disconnect(id, peer);
            }
        }
        // That frees what a peer has left unreceived.
        let Node { engine, numbers, .. } = self.node(id);
        for &peer in numbers.iter() {
            if engine.roster().get(peer).is_none() {
                let handle = engine.disconnect(peer).unwrap();
                engine.give_up(handle, false);
            }
        }
        !engine.has_outsiders()
    }
}

fn is_our_doing(error: Error) -> bool {
    matches!(error, Error::PeerLost { cause: Loss::Dismissed, .. })
}
