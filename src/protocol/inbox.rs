//! The receiver's side of the rendezvous with one peer.
//!
//! Tensors that no receive wants yet are *held*, and receives that have no tensor yet *wait*; no
//! key ever has both. A receive that is matched has a *claim* on its tensor until the caller
//! collects it. If the caller gives up first, the claim puts the tensor back in its old place.

use super::{
    Common, Goods, Map, OpId, Outcome,
    frame::{Descriptor, Frame, TransferId, Violation},
    keyed::{OwnedKey, Scope},
    outbox::{cost, is_small},
    queues::Queues,
};
use crate::{
    Error, Loss, Mismatch, OperationKind, Rank, Result, Tensor, TensorInfo, Waiting, limits,
    tensor::Payload,
};

/// Buffers of small tensors that a node keeps for reuse, so that holding one allocates nothing.
const SPARE_BUFFERS: usize = 256;

pub(super) struct Inbox {
    peer: Rank,
    held: Queues<Held>,
    waiting: Queues<Waiter>,
    arriving: Map<u64, Arriving>,
    /// Receives that the sender has not been asked for, and would be if it starved.
    unrequested: Vec<OpId>,
    requests_sent: u64,
    /// Numbers both arrivals and receives, which keeps each queue in order.
    next_ticket: u64,
    /// Tickets up to this are from earlier processes of the sender's rank, and cost this one nothing.
    inherited: u64,
    /// Credit that we have yet to give back.
    owed: usize,
    /// The most credit that the sender can have, and how often it has sent what that did not cover.
    credit: isize,
    overdrafts: u64,
    is_sender_starved: bool,
    /// Why no more tensors will come, once the sender has no more waiting.
    end: Option<Error>,
}

struct Held {
    info: TensorInfo,
    body: Body,
}

enum Body {
    /// A small tensor, as it came.
    Bytes(Vec<u8>),
    /// Here, or lost with its sender. A lost tensor keeps its place, to be reported in turn.
    Settled(Result<Tensor>),
    Offered {
        number: u64,
        descriptor: Descriptor,
    },
    /// On its way, for a receive that was given up.
    Arriving {
        number: u64,
    },
}

struct Waiter {
    op: OpId,
    into: Option<Tensor>,
    /// The id under which the sender has been asked.
    request: Option<u64>,
}

#[derive(Clone)]
pub(super) struct Claim {
    key: OwnedKey,
    ticket: u64,
    info: TensorInfo,
}

pub(super) enum Place {
    Waiting(OwnedKey, u64),
    Arriving(u64),
    Finished(Claim),
}

struct Arriving {
    claim: Claim,
    waiter: Option<Waiter>,
}

impl Inbox {
    pub fn new(peer: Rank) -> Self {
        Self {
            peer,
            held: Queues::default(),
            waiting: Queues::default(),
            arriving: Map::default(),
            unrequested: Vec::new(),
            requests_sent: 0,
            next_ticket: 0,
            inherited: 0,
            owed: 0,
            credit: limits::CREDIT as isize,
            overdrafts: 0,
            is_sender_starved: false,
            end: None,
        }
    }

    pub fn unreceived(&self) -> usize {
        self.held.len()
    }

    pub fn waits(&self) -> impl Iterator<Item = Waiting> {
        let arriving = self.arriving.values().filter(|arriving| arriving.waiter.is_some());
        let keys = self.waiting.keys().chain(arriving.map(|arriving| arriving.claim.key.parts()));
        keys.map(|(name, step)| Waiting::new(OperationKind::Recv, [self.peer]).under(name, step))
    }

    fn ticket(&mut self) -> u64 {
        self.next_ticket += 1;
        self.next_ticket
    }

    fn transfer(&self, number: u64) -> TransferId {
        TransferId::Tensor { sender: self.peer, number }
    }

    pub fn recv(&mut self, op: OpId, key: OwnedKey, into: Option<Tensor>, cx: &mut Common) {
        let waiter = Waiter { op, into, request: None };
        if let Some((ticket, held)) = self.held.pop(&key) {
            if let Some(held) = self.pair(&key, ticket, held, waiter, cx) {
                self.held.insert(key, ticket, held);
            }
            return;
        }
        let limit = Error::check_limit(self.held.len(), limits::OPERATIONS, "unreceived tensors");
        if let Some(error) = self.exhausted().or(limit.err()) {
            return cx.ops.finish(op, Outcome::failed(error, waiter.into));
        }
        // Opened so that the peer is watched while we wait for it.
        cx.links.open(self.peer);

        let ticket = self.ticket();
        cx.places.insert(op, Place::Waiting(key.clone(), ticket));
        self.waiting.insert(key, ticket, waiter);
        // Most of these have long finished. Clearing them out now and then keeps the cost linear.
        if self.unrequested.len() > 2 * self.waiting.len() + 64 {
            self.unrequested.retain(|op| matches!(cx.places.get(*op), Some(Place::Waiting(..))));
        }
        self.unrequested.push(op);
        if self.is_sender_starved {
            self.request_waiting(cx);
        }
    }

    fn request_waiting(&mut self, cx: &mut Common) {
        for op in self.unrequested.drain(..) {
            if let Some(Place::Waiting(key, ticket)) = cx.places.get(op)
                && let Some(waiter) = self.waiting.get_mut(key, *ticket)
            {
                // Not the receive's own id, which may be older than the sender's ring can vouch for.
                self.requests_sent += 1;
                waiter.request = Some(self.requests_sent);
                cx.links
                    .push(self.peer, &Frame::Request { key: key.clone(), id: self.requests_sent });
            }
        }
    }

    /// Asks the sender again for a receive that its caller has retried.
    pub fn retry(&mut self, op: OpId, cx: &mut Common) {
        if let Some(Place::Waiting(key, ticket)) = cx.places.get(op)
            && let Some(&mut Waiter { request: Some(id), .. }) = self.waiting.get_mut(key, *ticket)
        {
            cx.links.push(self.peer, &Frame::Request { key: key.clone(), id });
        }
    }

    pub fn handle_tensor(
        &mut self,
        (key, info): (OwnedKey, TensorInfo),
        bytes: &[u8],
        cx: &mut Common,
    ) -> Result<(), Violation> {
        if bytes.len() != info.byte_len() || !is_small(&info) {
            return Err("a tensor's bytes do not fit its shape");
        }
        let ticket = self.admit(&key, &info)?;
        let fits = |waiter: &Waiter| waiter.into.as_ref().is_none_or(|into| *into.info() == info);
        if let Some((_, waiter)) = self.waiting.pop_if(&key, fits) {
            self.withdraw(&key, &waiter, cx);
            self.fill(Claim { key, ticket, info }, waiter, bytes, cx);
        } else {
            let mut copy = cx.spare_buffers.pop().unwrap_or_default();
            bytes.clone_into(&mut copy);
            // Credit pays for the bytes and their bookkeeping, not for a large buffer.
            copy.shrink_to(2 * bytes.len().max(128));
            self.place(key, ticket, Held { info, body: Body::Bytes(copy) }, cx);
        }
        Ok(())
    }

    pub fn handle_offer(
        &mut self,
        (key, info): (OwnedKey, TensorInfo),
        number: u64,
        descriptor: Descriptor,
        cx: &mut Common,
    ) -> Result<(), Violation> {
        if is_small(&info) || cx.transfers.contains(self.transfer(number)) {
            return Err("an offer is of a small tensor, or repeats another");
        }
        let ticket = self.admit(&key, &info)?;
        self.place(key, ticket, Held { info, body: Body::Offered { number, descriptor } }, cx);
        Ok(())
    }

    /// Charges an arrival to its sender's credit, and returns its ticket.
    fn admit(&mut self, key: &OwnedKey, info: &TensorInfo) -> Result<u64, Violation> {
        // Each request allows one tensor beyond the credit.
        self.credit -= cost(key, info) as isize;
        self.overdrafts += u64::from(self.credit < 0);
        if self.overdrafts > self.requests_sent {
            return Err("a tensor came beyond its sender's credit");
        }
        Ok(self.ticket())
    }

    /// Gives a tensor to the first receive that can take it, or else holds it.
    fn place(&mut self, key: OwnedKey, ticket: u64, mut held: Held, cx: &mut Common) {
        if cx.check_open(key.step, self.peer).is_err() {
            return self.discard(&key, ticket, held, cx);
        }
        while let Some((_, waiter)) = self.waiting.pop(&key) {
            cx.places.remove(waiter.op);
            self.withdraw(&key, &waiter, cx);
            let Some(unmatched) = self.pair(&key, ticket, held, waiter, cx) else { return };
            held = unmatched;
        }
        self.held.insert(key, ticket, held);
    }

    /// Matches a tensor with a receive. If the receive fails, the tensor comes back.
    fn pair(
        &mut self,
        key: &OwnedKey,
        ticket: u64,
        held: Held,
        mut waiter: Waiter,
        cx: &mut Common,
    ) -> Option<Held> {
        if let Some(into) = waiter.into.take_if(|into| *into.info() != held.info) {
            let (sent, expected) = (Some(held.info.clone()), Some(into.info().clone()));
            let mismatch = Mismatch { peer: self.peer, name: key.name.to_string(), sent, expected };
            cx.ops.finish(waiter.op, Outcome::failed(Error::Mismatch(mismatch.into()), Some(into)));
            return Some(held);
        }
        let claim = Claim { key: key.clone(), ticket, info: held.info.clone() };
        let number = match held.body {
            Body::Bytes(bytes) => {
                self.fill(claim, waiter, &bytes, cx);
                cx.spare_buffers.extend((cx.spare_buffers.len() < SPARE_BUFFERS).then_some(bytes));
                return None;
            }
            Body::Settled(tensor) => {
                self.finish(claim, waiter, tensor, cx);
                return None;
            }
            Body::Arriving { number } => number,
            Body::Offered { number, .. } if cx.transfers.contains(self.transfer(number)) => {
                let cause = Loss::Protocol("an offer repeats another");
                cx.links.lose(self.peer, cause.clone());
                self.finish(claim, waiter, Err(Error::PeerLost { peer: self.peer, cause }), cx);
                return None;
            }
            Body::Offered { number, ref descriptor } => {
                let own = waiter.into.take().map(Ok);
                let into = match own.unwrap_or_else(|| Tensor::pooled(&cx.pool, held.info.clone()))
                {
                    Ok(into) => into,
                    Err(error) => {
                        cx.ops.finish(waiter.op, Err(error));
                        return Some(held);
                    }
                };
                let (id, all) = (self.transfer(number), 0..into.byte_len());
                cx.transfers.expect(id, Payload::sink(vec![into]), usize::MAX, &mut cx.links);
                cx.transfers.fetch(self.peer, (id, all), descriptor.clone(), &mut cx.links);
                number
            }
        };
        cx.places.insert(waiter.op, Place::Arriving(number));
        self.arriving.insert(number, Arriving { claim, waiter: Some(waiter) });
        None
    }

    fn fill(&mut self, claim: Claim, mut waiter: Waiter, bytes: &[u8], cx: &mut Common) {
        let own = waiter.into.take().map(Ok);
        let tensor = own.unwrap_or_else(|| Tensor::pooled(&cx.pool, claim.info.clone()));
        let filled = tensor.and_then(|mut tensor| tensor.fill(bytes).map(|()| tensor));
        self.finish(claim, waiter, filled, cx);
    }

    fn finish(
        &mut self,
        claim: Claim,
        Waiter { op, into, .. }: Waiter,
        tensor: Result<Tensor>,
        cx: &mut Common,
    ) {
        cx.places.insert(op, Place::Finished(claim));
        let outcome = match (tensor, into) {
            (Ok(tensor), Some(into)) => Outcome::ok(Goods::Pair(tensor, into)),
            (Ok(tensor), None) => Outcome::ok(Some(tensor)),
            (Err(error), into) => Outcome::failed(error, into),
        };
        cx.ops.finish(op, outcome);
    }

    /// A large tensor has come whole, or with `Err` never will.
    pub fn handle_arrived(&mut self, number: u64, result: Result<()>, cx: &mut Common) {
        let Some(Arriving { claim, waiter }) = self.arriving.remove(&number) else { return };
        let payload = cx.transfers.discard(self.transfer(number), &mut cx.links);
        let mut tensor = payload.and_then(Payload::reclaim).and_then(|mut tensors| tensors.pop());
        let result = result.map(|()| tensor.take().expect("a whole transfer has no reads left"));
        if let Some(mut waiter) = waiter {
            waiter.into = waiter.into.or(tensor);
            self.finish(claim, waiter, result, cx);
        } else if let Some(mut held) = self.held.remove(&claim.key, claim.ticket) {
            held.body = Body::Settled(result);
            self.held.insert(claim.key, claim.ticket, held);
        }
    }

    /// The caller has collected the outcome, so its tensor is delivered.
    pub fn delivered(&mut self, op: OpId, cx: &mut Common) {
        if let Some(Place::Finished(claim)) = cx.places.remove(op) {
            self.repay(claim.ticket, cost(&claim.key, &claim.info), cx);
        }
    }

    /// Undoes a receive, and returns its own tensor if that has not been used.
    pub fn give_up(&mut self, op: OpId, cx: &mut Common) -> Option<Tensor> {
        let outcome = cx.ops.remove(op);
        let (claim, body, unused) = match cx.places.remove(op) {
            Some(Place::Waiting(key, ticket)) => {
                let waiter = self.waiting.remove(&key, ticket)?;
                self.withdraw(&key, &waiter, cx);
                return waiter.into;
            }
            Some(Place::Arriving(number)) => {
                let arriving = self.arriving.get_mut(&number)?;
                (arriving.claim.clone(), Body::Arriving { number }, arriving.waiter.take()?.into)
            }
            place => {
                let (tensor, unused) = match outcome? {
                    Outcome { goods: Goods::Pair(tensor, into), .. } => (Ok(tensor), Some(into)),
                    Outcome { result, goods } => {
                        let mut tensor =
                            if let Goods::Tensor(tensor) = goods { Some(tensor) } else { None };
                        (result.map(|()| tensor.take().expect("a receive ends with one")), tensor)
                    }
                };
                let Some(Place::Finished(claim)) = place else { return unused };
                (claim, Body::Settled(tensor), unused)
            }
        };
        self.place(claim.key, claim.ticket, Held { info: claim.info, body }, cx);
        unused
    }

    fn withdraw(&mut self, key: &OwnedKey, waiter: &Waiter, cx: &mut Common) {
        if let Some(id) = waiter.request {
            cx.links.push(self.peer, &Frame::Withdraw { key: key.clone(), id });
        }
    }

    fn discard(&mut self, key: &OwnedKey, ticket: u64, held: Held, cx: &mut Common) {
        match held.body {
            Body::Bytes(_) | Body::Settled(_) => {}
            Body::Offered { number, .. } => {
                cx.links
                    .push(self.peer, &Frame::Done { id: self.transfer(number), complete: false });
            }
            Body::Arriving { number } => {
                self.arriving.remove(&number);
                cx.transfers.discard(self.transfer(number), &mut cx.links);
            }
        }
        self.repay(ticket, cost(key, &held.info), cx);
    }

    /// Credit goes back in batches, unless the sender is waiting for it.
    fn repay(&mut self, ticket: u64, credit: usize, cx: &mut Common) {
        self.owed += if ticket > self.inherited { credit } else { 0 };
        if self.owed >= if self.is_sender_starved { 1 } else { limits::CREDIT / 4 } {
            self.credit += self.owed as isize;
            cx.links.push(self.peer, &Frame::Credit(std::mem::take(&mut self.owed)));
        }
    }

    pub fn handle_starved(&mut self, is_starved: bool, cx: &mut Common) {
        self.is_sender_starved = is_starved;
        if is_starved {
            self.repay(0, 0, cx);
            self.request_waiting(cx);
        } else if let Some(error) = self.exhausted() {
            self.fail_waiting(&Scope::Everything, |_| error.clone(), cx);
        }
    }

    fn exhausted(&self) -> Option<Error> {
        self.end.clone().filter(|_| !self.is_sender_starved)
    }

    /// The sender is closing: it will send only what already waits there.
    pub fn handle_closing(&mut self, error: Error, cx: &mut Common) {
        self.end = Some(error);
        self.handle_starved(self.is_sender_starved, cx);
    }

    /// The sender is closing, and has no more of this key.
    pub fn handle_lacks(&mut self, key: &OwnedKey, cx: &mut Common) {
        while let Some(error) = self.end.clone()
            && let Some((_, waiter)) = self.waiting.pop(key)
        {
            cx.places.remove(waiter.op);
            cx.ops.finish(waiter.op, Outcome::failed(error, waiter.into));
        }
    }

    /// The sender is gone. What has already come can still be received.
    pub fn handle_loss(&mut self, error: Error, cx: &mut Common) {
        for held in self.held.values_mut() {
            if matches!(held.body, Body::Offered { .. }) {
                held.body = Body::Settled(Err(error.clone()));
            }
        }
        self.end = Some(error);
        self.handle_starved(false, cx);
    }

    /// A new process has the lost sender's rank. What the old one left comes first.
    pub fn renew(&mut self) {
        (self.inherited, self.owed, self.end) = (self.next_ticket, 0, None);
        self.credit = limits::CREDIT as isize;
    }

    fn fail_waiting(
        &mut self,
        scope: &Scope,
        error: impl Fn(Option<u64>) -> Error,
        cx: &mut Common,
    ) {
        for (key, _, waiter) in self.waiting.extract(scope) {
            cx.places.remove(waiter.op);
            self.withdraw(&key, &waiter, cx);
            cx.ops.finish(waiter.op, Outcome::failed(error(key.step), waiter.into));
        }
    }

    /// Fails the unfinished receives in `scope`, and discards the tensors that nobody has claimed.
    pub fn fail(&mut self, scope: &Scope, error: impl Fn(Option<u64>) -> Error, cx: &mut Common) {
        self.fail_waiting(scope, &error, cx);
        for (key, ticket, held) in self.held.extract(scope) {
            self.discard(&key, ticket, held, cx);
        }
        let steps =
            self.arriving.iter().map(|(&number, arriving)| (number, arriving.claim.key.step));
        for (number, step) in Vec::from_iter(steps.filter(|(_, step)| scope.contains(*step))) {
            self.handle_arrived(number, Err(error(step)), cx);
        }
    }

    /// Fails a finished receive that has not been collected, and frees its tensor.
    pub fn revoke(&mut self, op: OpId, error: Error, cx: &mut Common) {
        if matches!(cx.places.get(op), Some(Place::Finished(_))) {
            self.delivered(op, cx);
            cx.ops.overrule(op, error);
        }
    }
}
