//! The endpoints that an efa rail posts from. [`Reopener`] says why, and when to replace them.

use std::{
    collections::hash_map::Entry,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use ofi::{Domain, Endpoint, Peer};
use parking_lot::Mutex;

use super::{
    DEVICE_QUEUES, FabricRail, Operation, Post, TRANSMITS, Target,
    locked::{Claim, Unregistered},
    reads,
};
use crate::rail::{
    Event, Port, Refusal, Traffic,
    reopen::{Action, Reopener, SenderId},
};

/// The reopener looks at every peer, so it is asked no more often than this.
const TICK: Duration = Duration::from_millis(10);
/// Opening an endpoint pins its buffers, which holds up the node. A dead peer makes all our rails
/// do that at once, so after each opening they all wait for this many times as long as it took.
const REST_AFTER_OPENING: u32 = 3;

/// When any rail of the process may next open a sender.
static NEXT_OPENING: Mutex<Option<Instant>> = Mutex::new(None);

pub(super) struct Senders {
    pub reopener: Reopener,
    pub open: Vec<Sender>,
    /// A sender learns a peer's address at its first post there.
    addresses: HashMap<Port, Vec<u8>>,
    domain: Domain,
    /// The zero of the reopener's clock.
    epoch: Instant,
    next_tick: Duration,
}

pub(super) struct Sender {
    pub id: SenderId,
    pub endpoint: Endpoint,
    peers: HashMap<Port, Peer>,
    _providers_share: Claim,
}

impl Senders {
    pub fn new(domain: Domain, reopener: Reopener) -> Result<Self, Unregistered> {
        let mut senders = Self {
            reopener,
            open: Vec::new(),
            addresses: HashMap::default(),
            domain,
            epoch: Instant::now(),
            next_tick: Duration::ZERO,
        };
        senders.open_another()?;
        Ok(senders)
    }

    fn open_another(&mut self) -> Result<(), Unregistered> {
        let claim = Claim::new(&self.domain, self.domain.offer().limits.locked + DEVICE_QUEUES)?;
        let mut endpoint = Endpoint::open(&self.domain, TRANSMITS)?;
        // efa pins its receive buffers at the first poll.
        endpoint.poll(&mut Vec::new())?;
        let id = self.reopener.add_sender();
        self.open.push(Sender { id, endpoint, peers: HashMap::default(), _providers_share: claim });
        Ok(())
    }

    pub fn add_peer(&mut self, port: Port, address: &[u8]) {
        self.addresses.insert(port, address.into());
    }

    pub fn address(&self, port: Port) -> Option<&[u8]> {
        self.addresses.get(&port).map(Vec::as_slice)
    }

    /// Forgets an abandoned peer and returns true, unless an open sender has posted to it.
    pub fn forget(&mut self, port: Port) -> bool {
        if self.reopener.knows(port) {
            self.reopener.abandon(port);
            return false;
        }
        self.addresses.remove(&port);
        for sender in &mut self.open {
            sender.peers.remove(&port);
        }
        true
    }

    /// Where to post to `port`: on the sender that is given, or else on the one whose turn it is.
    pub fn target(&mut self, port: Port, given: Option<SenderId>) -> Result<Target<'_>, Refusal> {
        let Some(address) = self.addresses.get(&port) else {
            return Err(Refusal::Dead("it has been given up on".into()));
        };
        let id = given.or_else(|| self.reopener.choose(port)).ok_or(Refusal::Busy)?;
        let sender = self.open.iter_mut().find(|sender| sender.id == id).expect("it is open");
        let peer = match sender.peers.entry(port) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(unknown) => {
                let added = sender.endpoint.add_peer(address);
                *unknown.insert(added.map_err(|error| Refusal::Broken(error.to_string()))?)
            }
        };
        Ok(Target { endpoint: &mut sender.endpoint, peer, sender: Some(id) })
    }

    fn due_actions(&mut self) -> Vec<Action> {
        let now = Instant::now();
        let elapsed = now - self.epoch;
        if elapsed < self.next_tick {
            return Vec::new();
        }
        self.next_tick = elapsed + TICK;
        let may_open = NEXT_OPENING.lock().is_none_or(|next| now >= next);
        self.reopener.poll(elapsed, may_open)
    }

    /// If this fails, the reopener asks again later.
    fn reopen(&mut self) {
        let began = Instant::now();
        match self.open_another() {
            Ok(()) => tracing::debug!(nic = self.domain.offer().nic(), "opened a new sender"),
            Err(why) => tracing::warn!("cannot open another endpoint to send from: {why}"),
        }
        *NEXT_OPENING.lock() = Some(Instant::now() + began.elapsed() * REST_AFTER_OPENING);
    }

    fn close(&mut self, id: SenderId) {
        let index = self.open.iter().position(|sender| sender.id == id).expect("it is open");
        self.open.remove(index).endpoint.close_flushed();
    }
}

impl FabricRail {
    /// Takes the senders' completions, and opens and closes senders as is due.
    pub(super) fn poll_senders(&mut self, on_event: &mut dyn FnMut(Event<'_>)) {
        let Some(senders) = &mut self.senders else { return };
        let mut completions = std::mem::take(&mut self.completions);
        for sender in &mut senders.open {
            if let Err(error) = sender.endpoint.poll(&mut completions) {
                tracing::warn!(%error, provider = %self.provider, "a sender reported an error");
            }
        }
        for done in completions.drain(..) {
            self.complete(done, on_event);
        }
        self.completions = completions;

        for action in self.senders().due_actions() {
            match action {
                Action::Open => self.senders().reopen(),
                Action::Flush(id, port) => {
                    // If it is refused, the reopener asks again at its next tick.
                    _ = self.post_send(port, Some(id), &[]);
                }
                Action::Close(id) => {
                    self.senders().close(id);
                    self.fail_operations(id, on_event);
                }
            }
        }
    }

    fn senders(&mut self) -> &mut Senders {
        self.senders.as_mut().expect("only a rail with senders asks")
    }

    /// Lets go of all that a closed sender had. Its reads have stopped, failed ones included.
    fn fail_operations(&mut self, closed: SenderId, on_event: &mut dyn FnMut(Event<'_>)) {
        let ours = self.operations.iter().filter(|(_, it)| it.sender() == Some(closed));
        for key in Vec::from_iter(ours.map(|(key, _)| key)) {
            let stopped = match &self.operations[key] {
                Operation::Receive(_) => unreachable!("a sender has no receives"),
                &Operation::Send(Post { port, .. }, _) => {
                    let connection = self.connection(port);
                    connection.completed(Traffic::Send, false);
                    if !connection.is_abandoned() {
                        on_event(Event::Broken(port, "a message was not taken in time".into()));
                    }
                    Default::default()
                }
                Operation::Read(post, pieces) => {
                    self.connections[post.port.0 as usize].completed(Traffic::Read, false);
                    reads::tokens(pieces)
                }
                Operation::FailedRead(_, pieces) => reads::tokens(pieces),
            };
            self.release(key);
            for token in stopped {
                on_event(Event::ReadStopped(token));
            }
        }
    }
}
