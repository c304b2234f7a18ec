//! The rules of libfabric's efa provider, under the production [`Reopener`].
//!
//! An endpoint's messages to a peer are delivered in order, so after one that fails the others
//! succeed and never arrive. A failed read may land until its endpoint is closed. On some networks,
//! closing an endpoint would hang while one of its messages waits for a peer.

use std::collections::BTreeMap;

use super::{Delivery, Message, Read, SimulatedRail, State};
use crate::rail::{
    Event, Port, Refusal, Traffic,
    reopen::{Action, Reopener, SenderId},
};

/// A message's place among those that one endpoint has sent to one peer.
#[derive(Clone, Copy)]
pub(super) struct Place {
    sender: SenderId,
    number: u64,
}

/// The network's side of a rail.
#[derive(Default)]
pub(super) struct Streams {
    /// By the address of the rail that sends, and its sender.
    incoming: BTreeMap<(usize, SenderId), Stream>,
    /// The sends that have ended since the rail's last poll.
    completions: Vec<Completion>,
}

#[derive(Default)]
struct Stream {
    next: u64,
    early: BTreeMap<u64, Vec<u8>>,
}

struct Completion {
    sender: SenderId,
    port: Port,
    is_ok: bool,
}

/// The rail's own side.
pub(super) struct Senders {
    pub reopener: Reopener,
    /// For each open sender, what it has sent to each peer.
    open: BTreeMap<SenderId, BTreeMap<Port, Sent>>,
}

#[derive(Default)]
struct Sent {
    count: u64,
    pending: usize,
}

impl Senders {
    pub fn new(close_waits_for_peers: bool) -> Self {
        let mut reopener = Reopener::new(close_waits_for_peers);
        let open = BTreeMap::from([(reopener.add_sender(), BTreeMap::new())]);
        Self { reopener, open }
    }

    pub fn choose(&mut self, port: Port) -> Result<SenderId, Refusal> {
        self.reopener.choose(port).ok_or(Refusal::Busy)
    }

    pub fn number_send(&mut self, sender: SenderId, port: Port) -> Place {
        self.reopener.handle_post(sender, port, Traffic::Send);
        let sent = self.open.get_mut(&sender).expect("it is open").entry(port).or_default();
        let number = sent.count;
        sent.count += 1;
        sent.pending += 1;
        Place { sender, number }
    }
}

impl State {
    /// Tells the rail that sent an ordered message how that ended, if it is alive.
    pub(super) fn complete_send(&mut self, message: &Message, to: usize, is_ok: bool) {
        if let Some(Place { sender, .. }) = message.place
            && let Some(endpoint) = &mut self.endpoints[message.from]
        {
            endpoint.streams.completions.push(Completion { sender, port: Port(to as u32), is_ok });
        }
    }

    /// The send succeeds, whether or not its turn ever comes.
    pub(super) fn deliver_in_order(
        &mut self,
        message: Message,
        to: usize,
        on_event: &mut dyn FnMut(Event<'_>),
    ) {
        self.complete_send(&message, to, true);
        let Place { sender, number } = message.place.expect("it is ordered");
        let stream = self.endpoint(to).streams.incoming.entry((message.from, sender)).or_default();
        stream.early.insert(number, message.bytes);
        while let Some(bytes) = stream.early.remove(&stream.next) {
            stream.next += 1;
            if !bytes.is_empty() {
                on_event(Event::Message(&bytes));
            }
        }
    }
}

impl SimulatedRail {
    pub(super) fn note_end_of_read(&mut self, read: &Read, is_ok: bool) {
        if let Some((senders, id)) = self.senders.as_mut().zip(read.sender) {
            senders.reopener.handle_completion(id, Port(read.from as u32), Traffic::Read, is_ok);
        }
    }

    /// Some failures are never reported, as when the holder's packets are the ones that are lost.
    pub(super) fn fail_read_until_closed(
        &mut self,
        read: Read,
        state: &mut State,
        on_event: &mut dyn FnMut(Event<'_>),
    ) {
        if state.throw(0.8) {
            self.note_end_of_read(&read, false);
            on_event(Event::Broken(Port(read.from as u32), "a read has failed".into()));
        }
        // Any frozen peer can then put off the close.
        if state.delivery == (Delivery::Ordered { close_waits_for_peers: true }) {
            state.strayed.push((self.address, read.from));
        }
        self.strays.push(read);
    }

    pub(super) fn poll_senders(&mut self, state: &mut State, on_event: &mut dyn FnMut(Event<'_>)) {
        let Some(senders) = &mut self.senders else { return };
        let completions = std::mem::take(&mut state.endpoint(self.address).streams.completions);
        for Completion { sender, port, is_ok } in completions {
            // A closed endpoint reports nothing.
            let Some(sent) = senders.open.get_mut(&sender) else { continue };
            sent.get_mut(&port).expect("it was sent").pending -= 1;
            senders.reopener.handle_completion(sender, port, Traffic::Send, is_ok);
            if !is_ok {
                on_event(Event::Broken(port, "a message was lost".into()));
            }
        }
        for action in senders.reopener.poll(state.now, true) {
            match action {
                Action::Open => self.open_sender(),
                Action::Flush(id, port) => self.post_send(port, Some(id), &[], state),
                Action::Close(id) => self.close_sender(id, state, on_event),
            }
        }
    }

    fn open_sender(&mut self) {
        let senders = self.senders.as_mut().expect("delivery is ordered");
        senders.open.insert(senders.reopener.add_sender(), BTreeMap::new());
    }

    fn close_sender(
        &mut self,
        id: SenderId,
        state: &mut State,
        on_event: &mut dyn FnMut(Event<'_>),
    ) {
        let senders = self.senders.as_mut().expect("delivery is ordered");
        for (port, sent) in senders.open.remove(&id).expect("it is open") {
            if sent.pending > 0 {
                let would_hang =
                    state.delivery == Delivery::Ordered { close_waits_for_peers: true };
                assert!(!would_hang, "a close waits for a peer");
                on_event(Event::Broken(port, "its endpoint was closed".into()));
            }
        }
        let is_stopped = |read: &mut Read| read.sender == Some(id);
        let mut stopped = Vec::from_iter(self.reads.extract_if(.., is_stopped));
        stopped.extend(self.strays.extract_if(.., is_stopped));
        for read in stopped {
            let token = read.token;
            state.land_in_part(&read, self.address);
            drop(read);
            on_event(Event::ReadStopped(token));
        }
    }
}
