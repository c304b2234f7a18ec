//! Decides when a rail opens and closes the endpoints that it posts from. It has no I/O or clock.
//!
//! efa delivers an endpoint's messages to a peer in order, so after one failed send the later ones
//! report success and never arrive. And only closing an endpoint is sure to stop its reads. A rail
//! therefore receives at the address that its peers know, and posts from other endpoints, its
//! *senders*, which it can replace without telling anyone.
//!
//! A peer is served by the oldest sender on which nothing has failed for it. So the probes of a
//! dead peer wear out only spare senders, and healthy peers stay on the first. That one is retired
//! when it holds something that only closing it frees.

use std::{collections::BTreeMap, time::Duration};

use super::{Port, Traffic};

/// The least time between two openings. It is short beside any outage that is survived.
const OPEN_INTERVAL: Duration = Duration::from_millis(500);
/// How long a retired sender's operations have to finish. A transfer waits longer than this for a
/// failed read to stop, before it moves to new memory.
const DRAIN: Duration = Duration::from_millis(500);
/// efa reports nothing if the packets that answer a read are lost, so reads from one peer of which
/// none ends for this long have failed.
const STUCK: Duration = Duration::from_secs(2);
/// A sender is retired once it has the addresses of this many abandoned peers. Removing one would
/// restart the numbering of its messages, and the peer may yet wake and need an answer.
const MAX_ABANDONED: usize = 64;
/// Retired senders count too. Only a frozen peer can keep one from closing, and only one each.
const MAX_SENDERS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SenderId(u64);

/// What the rail must do next.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Action {
    /// Open an endpoint and, if that works, call [`Reopener::add_sender`].
    Open,
    /// Post an empty message. Once that has ended, no request for a read waits for the peer.
    Flush(SenderId, Port),
    /// Close the endpoint, and fail what was pending on it. It has been forgotten already.
    Close(SenderId),
}

pub(super) struct Reopener {
    /// The oldest first.
    senders: Vec<Sender>,
    next_id: u64,
    /// Whether closing an endpoint hangs while a packet waits for a frozen peer.
    close_waits_for_peers: bool,
    /// Whether a post has found no sender since the last attempt to open one.
    is_sender_wanted: bool,
    next_open: Duration,
}

struct Sender {
    id: SenderId,
    pairs: BTreeMap<Port, Pair>,
    /// Whether it holds memory or addresses that only closing it frees.
    must_close: bool,
    /// When it stopped taking posts.
    retired_at: Option<Duration>,
}

/// One sender and one peer.
#[derive(Default)]
struct Pair {
    sends: usize,
    reads: usize,
    /// Whether anything has failed, after which nothing more is posted.
    is_broken: bool,
    is_abandoned: bool,
    /// Whether the last post was a read.
    needs_flush: bool,
    /// Since when we have waited for an operation that could be stuck, with none ending.
    waiting_since: Option<Duration>,
}

impl Reopener {
    pub fn new(close_waits_for_peers: bool) -> Self {
        Self {
            senders: Vec::new(),
            next_id: 0,
            close_waits_for_peers,
            is_sender_wanted: false,
            next_open: Duration::ZERO,
        }
    }

    pub fn close_waits_for_peers(&self) -> bool {
        self.close_waits_for_peers
    }

    /// Names an endpoint that has been opened. It replaces any earlier spare.
    pub fn add_sender(&mut self) -> SenderId {
        for spare in self.senders.iter_mut().filter(|sender| sender.is_active()).skip(1) {
            spare.must_close = true;
        }
        let id = SenderId(self.next_id);
        self.next_id += 1;
        self.senders.push(Sender {
            id,
            pairs: BTreeMap::new(),
            must_close: false,
            retired_at: None,
        });
        id
    }

    /// The sender to post from, or `None` if the post must wait.
    pub fn choose(&mut self, port: Port) -> Option<SenderId> {
        let is_usable = |sender: &&Sender| {
            sender.is_active() && !sender.pairs.get(&port).is_some_and(|pair| pair.is_broken)
        };
        let chosen = self.senders.iter().find(is_usable).map(|sender| sender.id);
        // A frozen peer would otherwise keep one sender after another from closing.
        let is_held_elsewhere = |sender: &Sender| {
            Some(sender.id) != chosen && sender.pairs.get(&port).is_some_and(Pair::has_sends)
        };
        if self.senders.iter().any(is_held_elsewhere) {
            return None;
        }
        self.is_sender_wanted |= chosen.is_none();
        chosen
    }

    fn sender(&mut self, id: SenderId) -> &mut Sender {
        let sender = self.senders.iter_mut().find(|sender| sender.id == id);
        sender.expect("nothing is posted or completes on a sender that is closed")
    }

    pub fn handle_post(&mut self, id: SenderId, port: Port, traffic: Traffic) {
        let pair = self.sender(id).pairs.entry(port).or_default();
        match traffic {
            Traffic::Send => pair.sends += 1,
            Traffic::Read => pair.reads += 1,
        }
        pair.needs_flush = traffic == Traffic::Read;
    }

    /// A read that has failed may still write, until its sender is closed.
    pub fn handle_completion(&mut self, id: SenderId, port: Port, traffic: Traffic, is_ok: bool) {
        let sender = self.sender(id);
        let pair = sender.pairs.get_mut(&port).expect("it was posted");
        pair.is_broken |= !is_ok;
        match traffic {
            Traffic::Send => pair.sends -= 1,
            Traffic::Read => {
                pair.reads -= 1;
                pair.waiting_since = None;
                sender.must_close |= !is_ok;
            }
        }
    }

    /// Notes that the peer has been given up on. Saying so again covers any later posts.
    pub fn abandon(&mut self, port: Port) {
        for sender in &mut self.senders {
            let Some(pair) = sender.pairs.get_mut(&port) else { continue };
            pair.is_abandoned = true;
            sender.must_close |= pair.reads > 0;
            let abandoned = sender.pairs.values().filter(|pair| pair.is_abandoned).count();
            sender.must_close |= abandoned >= MAX_ABANDONED;
        }
    }

    /// An abandoned port is in use again. Senders that have failed it still cannot reach it.
    pub fn restore(&mut self, port: Port) {
        for pair in self.senders.iter_mut().filter_map(|sender| sender.pairs.get_mut(&port)) {
            pair.is_abandoned = false;
        }
    }

    /// Whether any sender has posted to the port, whose number can then go to no other peer.
    pub fn knows(&self, port: Port) -> bool {
        self.senders.iter().any(|sender| sender.pairs.contains_key(&port))
    }

    /// What is due by `now`. With `may_open` false, an opening waits for a later call.
    pub fn poll(&mut self, now: Duration, may_open: bool) -> Vec<Action> {
        for sender in &mut self.senders {
            sender.find_stuck_pairs(now);
        }
        self.retire(now);
        let mut actions = Vec::new();
        self.close_drained(now, &mut actions);

        let is_replacement_due = self.senders.iter().any(|it| it.is_active() && it.must_close);
        let has_room = self.senders.len() < MAX_SENDERS;
        if (self.is_sender_wanted || is_replacement_due)
            && may_open
            && has_room
            && now >= self.next_open
        {
            self.is_sender_wanted = false;
            self.next_open = now + OPEN_INTERVAL;
            actions.push(Action::Open);
        }
        actions
    }

    /// One sender always stays active, so that healthy peers never wait for an opening.
    fn retire(&mut self, now: Duration) {
        let mut active = self.senders.iter().filter(|sender| sender.is_active()).count();
        // The newest first, so that it is the spare which goes if both are due.
        for (index, sender) in self.senders.iter_mut().enumerate().rev() {
            let is_spent_spare = index > 0 && sender.serves_nobody();
            if sender.is_active() && active > 1 && (sender.must_close || is_spent_spare) {
                sender.retired_at = Some(now);
                active -= 1;
            }
        }
    }

    fn close_drained(&mut self, now: Duration, actions: &mut Vec<Action>) {
        self.senders.retain(|sender| {
            let Some(retired_at) = sender.retired_at else { return true };
            if sender.pairs.values().any(Pair::may_finish) && now < retired_at + DRAIN {
                return true;
            }
            if self.close_waits_for_peers {
                let unflushed = sender.pairs.iter().filter(|(_, pair)| pair.may_hide_packets());
                let flushes = unflushed.map(|(&port, _)| Action::Flush(sender.id, port));
                let before = actions.len();
                actions.extend(flushes);
                if actions.len() > before || sender.pairs.values().any(Pair::has_sends) {
                    return true;
                }
            }
            actions.push(Action::Close(sender.id));
            false
        });
    }
}

impl Sender {
    fn is_active(&self) -> bool {
        self.retired_at.is_none()
    }

    fn serves_nobody(&self) -> bool {
        !self.pairs.is_empty() && self.pairs.values().all(|pair| pair.is_broken)
    }

    /// Sends to a peer that is still wanted may wait for as long as it is frozen.
    fn find_stuck_pairs(&mut self, now: Duration) {
        for pair in self.pairs.values_mut() {
            let is_waiting = pair.reads > 0 || (pair.is_abandoned && pair.has_sends());
            if !is_waiting {
                pair.waiting_since = None;
            } else if now >= *pair.waiting_since.get_or_insert(now) + STUCK {
                pair.is_broken = true;
                self.must_close = true;
            }
        }
    }
}

impl Pair {
    fn has_sends(&self) -> bool {
        self.sends > 0
    }

    fn may_finish(&self) -> bool {
        self.sends + self.reads > 0 && !self.is_broken && !self.is_abandoned
    }

    /// A read that has not succeeded may have a packet waiting, of which no completion will tell.
    fn may_hide_packets(&self) -> bool {
        self.needs_flush && (self.reads > 0 || self.is_broken)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEALTHY: Port = Port(0);
    const SICK: Port = Port(1);

    fn with_one_sender(close_waits_for_peers: bool) -> (Reopener, SenderId) {
        let mut reopener = Reopener::new(close_waits_for_peers);
        let first = reopener.add_sender();
        (reopener, first)
    }

    fn post(reopener: &mut Reopener, port: Port, traffic: Traffic) -> Option<SenderId> {
        let id = reopener.choose(port)?;
        reopener.handle_post(id, port, traffic);
        Some(id)
    }

    fn replace(reopener: &mut Reopener, now: Duration) -> SenderId {
        assert_eq!(reopener.poll(now, true), [Action::Open]);
        reopener.add_sender()
    }

    #[test]
    fn a_dead_peers_probes_move_no_healthy_peer_and_open_few_senders() {
        let (mut reopener, first) = with_one_sender(true);
        let mut opened = 0;
        for now in (0..1000).map(|step| step * Duration::from_millis(10)) {
            for (port, is_ok) in [(HEALTHY, true), (SICK, false)] {
                let id = post(&mut reopener, port, Traffic::Send);
                assert!(port == SICK || id == Some(first));
                if let Some(id) = id {
                    reopener.handle_completion(id, port, Traffic::Send, is_ok);
                }
            }
            if reopener.poll(now, true).contains(&Action::Open) {
                reopener.add_sender();
                opened += 1;
            }
            assert!(reopener.senders.len() <= 2);
        }
        assert_eq!(opened, 20);
    }

    #[test]
    fn a_failed_read_closes_its_sender_once_healthy_reads_have_ended() {
        let (mut reopener, first) = with_one_sender(false);
        post(&mut reopener, HEALTHY, Traffic::Read);
        post(&mut reopener, SICK, Traffic::Read);
        reopener.handle_completion(first, SICK, Traffic::Read, false);
        assert_eq!(reopener.choose(HEALTHY), Some(first));
        let second = replace(&mut reopener, Duration::ZERO);
        assert_eq!(reopener.poll(Duration::ZERO, true), []);
        assert_eq!(reopener.choose(HEALTHY), Some(second));
        reopener.handle_completion(first, HEALTHY, Traffic::Read, true);
        assert_eq!(reopener.poll(Duration::ZERO, true), [Action::Close(first)]);
        assert!(reopener.senders.len() == 1 && !reopener.knows(SICK));
    }

    #[test]
    fn where_closing_waits_a_frozen_peer_keeps_one_sender_open_and_no_more() {
        let (mut reopener, first) = with_one_sender(true);
        post(&mut reopener, SICK, Traffic::Read);
        assert_eq!(reopener.poll(Duration::ZERO, true), []);
        let second = replace(&mut reopener, STUCK);
        assert_eq!(reopener.poll(STUCK, true), [Action::Flush(first, SICK)]);
        reopener.handle_post(first, SICK, Traffic::Send);
        assert_eq!(reopener.poll(100 * STUCK, true), []);
        assert_eq!([HEALTHY, SICK].map(|port| reopener.choose(port)), [Some(second), None]);

        reopener.handle_completion(first, SICK, Traffic::Send, true);
        assert_eq!(reopener.poll(100 * STUCK, true), [Action::Close(first)]);
        assert_eq!(reopener.choose(SICK), Some(second));
    }

    #[test]
    fn the_addresses_of_peers_that_have_left_are_freed_in_batches() {
        let (mut reopener, first) = with_one_sender(true);
        for port in (0..MAX_ABANDONED as u32).map(Port) {
            assert_eq!(reopener.poll(Duration::ZERO, true), []);
            post(&mut reopener, port, Traffic::Send);
            reopener.handle_completion(first, port, Traffic::Send, true);
            reopener.abandon(port);
        }
        assert_eq!(reopener.poll(Duration::ZERO, false), []);
        replace(&mut reopener, Duration::ZERO);
        assert_eq!(reopener.poll(Duration::ZERO, true), [Action::Close(first)]);
        assert!(!reopener.knows(Port(0)));
    }
}
