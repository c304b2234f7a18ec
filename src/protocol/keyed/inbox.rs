//! The receiver's side of the rendezvous with one peer.
//!
//! Tensors that no receive wants yet are *held*, and receives that have no tensor yet *wait*; no
//! key ever has both. A receive that is matched has a *claim* on its tensor until the caller
//! collects it. If the caller gives up first, the claim puts the tensor back in its old place.

use super::{outbox::cost, queues::Queues};
use crate::{
    Error, Mismatch, OperationKind, Rank, Result, Tensor, TensorInfo, Waiting, limits,
    protocol::{
        Context, Map, OpId, Outcome, Returned, Step,
        wire::{
            eager::{Eager, is_small},
            frame::{Descriptor, Frame, TransferId, Violation},
            key::{KeyRef, OwnedKey, Scope},
        },
    },
    tensor::Payload,
};

/// Buffers of small tensors that a node keeps for reuse, so that holding one allocates nothing.
const SPARE_BUFFERS: usize = 256;

/// Tickets below this count down, for tensors that go back to the head of their key.
const FIRST_TICKET: u64 = 1 << 62;

pub(crate) struct Inbox {
    peer: Rank,
    held: Queues<Unexpected>,
    waiting: Queues<PostedRecv>,
    /// Where each offered tensor lies, by number, until a receive takes it.
    offers: Map<u64, Descriptor>,
    arriving: Map<u64, Arriving>,
    /// Receives that the sender has not been asked for, and would be if it starved.
    unrequested: Vec<OpId>,
    requests_sent: u64,
    /// Numbers both arrivals and receives, which keeps each queue in order.
    next_ticket: u64,
    lowest_ticket: u64,
    /// Tickets up to this were put back or are from earlier processes, and cost the sender nothing.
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

struct Unexpected {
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
    },
    /// On its way, for a receive that was given up.
    Arriving {
        number: u64,
    },
}

struct PostedRecv {
    op: OpId,
    into: Option<Tensor>,
    /// The id under which the sender has been asked.
    request: Option<u64>,
}

/// Where a receive is, until it is collected.
pub(crate) struct Place {
    key: OwnedKey,
    /// Its own while it waits, and then that of the tensor that it claims.
    ticket: u64,
    stage: Stage,
}

enum Stage {
    Waiting,
    Arriving { number: u64 },
    Finished(TensorInfo),
}

struct Arriving {
    key: OwnedKey,
    ticket: u64,
    info: TensorInfo,
    waiter: Option<PostedRecv>,
}

/// Fails a receive that has claimed nothing.
#[cold]
fn reject(PostedRecv { op, into, .. }: PostedRecv, error: Error, cx: &mut Context) {
    cx.places.remove(op);
    cx.ops.finish(op, Outcome::failed(error, into));
}

/// Finishes a receive with a claim on the tensor of that ticket.
#[inline]
fn finish(op: OpId, (ticket, info): (u64, TensorInfo), outcome: Outcome, cx: &mut Context) {
    let place = &mut cx.places[op];
    (place.ticket, place.stage) = (ticket, Stage::Finished(info));
    cx.ops.finish(op, outcome);
}

/// The outcome of a receive that is given the bytes of a small tensor.
#[inline]
fn fill(into: Option<Tensor>, info: &TensorInfo, bytes: &[u8], cx: &Context) -> Outcome {
    let mut tensor = match into {
        Some(into) => into,
        None => match Tensor::pooled(&cx.pool, info.clone()) {
            Ok(tensor) => tensor,
            Err(error) => return error.into(),
        },
    };
    match tensor.fill(bytes) {
        Ok(()) => Outcome::ok(Returned::Tensor(tensor)),
        Err(error) => error.into(),
    }
}

/// The outcome of a receive whose tensor has come, perhaps to other memory, or has been lost.
fn settle(into: Option<Tensor>, tensor: Result<Tensor>) -> Outcome {
    match (tensor, into) {
        (Ok(tensor), Some(into)) => Outcome::ok(Returned::Pair(tensor, into)),
        (Ok(tensor), None) => Outcome::ok(Some(tensor)),
        (Err(error), into) => Outcome::failed(error, into),
    }
}

impl Inbox {
    pub fn new(peer: Rank) -> Self {
        Self {
            peer,
            held: Queues::default(),
            waiting: Queues::default(),
            offers: Map::default(),
            arriving: Map::default(),
            unrequested: Vec::new(),
            requests_sent: 0,
            next_ticket: FIRST_TICKET,
            lowest_ticket: FIRST_TICKET,
            inherited: FIRST_TICKET,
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
        let keys = self.waiting.keys().chain(arriving.map(|arriving| arriving.key.parts()));
        keys.map(|(name, step)| Waiting::new(OperationKind::Recv, [self.peer]).under(name, step))
    }

    fn ticket(&mut self) -> u64 {
        self.next_ticket += 1;
        self.next_ticket
    }

    fn transfer(&self, number: u64) -> TransferId {
        TransferId::Tensor { sender: self.peer, number }
    }

    pub fn recv(&mut self, op: OpId, key: &OwnedKey, into: Option<Tensor>, cx: &mut Context) {
        let (ticket, waiter) = (self.ticket(), PostedRecv { op, into, request: None });
        cx.places.insert(op, Place { key: key.clone(), ticket, stage: Stage::Waiting });
        if let Some((ticket, held)) = self.held.pop(key) {
            if let Some(held) = self.pair(key, ticket, held, waiter, cx) {
                self.held.insert(key, ticket, held);
            }
            return;
        }
        let limit = Error::check_limit(self.held.len(), limits::OPERATIONS, "unreceived tensors");
        if let Some(error) = self.exhausted().or(limit.as_ref().err()) {
            return reject(waiter, error.clone(), cx);
        }
        cx.links.watch(self.peer);
        self.waiting.insert(key, ticket, waiter);
        // Most of these have long finished. Clearing them out now and then keeps the cost linear.
        if self.unrequested.len() > 2 * self.waiting.len() + 64 {
            let is_waiting = |place: &Place| matches!(place.stage, Stage::Waiting);
            self.unrequested.retain(|&op| cx.places.get(op).is_some_and(is_waiting));
        }
        self.unrequested.push(op);
        if self.is_sender_starved {
            self.request_waiting(cx);
        }
    }

    fn request_waiting(&mut self, cx: &mut Context) {
        for op in self.unrequested.drain(..) {
            if let Some(Place { key, ticket, stage: Stage::Waiting }) = cx.places.get(op)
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
    pub fn retry(&mut self, op: OpId, cx: &mut Context) {
        if let Some(Place { key, ticket, stage: Stage::Waiting }) = cx.places.get(op)
            && let Some(&mut PostedRecv { request: Some(id), .. }) =
                self.waiting.get_mut(key, *ticket)
        {
            cx.links.push(self.peer, &Frame::Request { key: key.clone(), id });
        }
    }

    #[inline]
    pub fn handle_eager(&mut self, eager: Eager<'_>, cx: &mut Context) -> Result<(), Violation> {
        let Eager { key, info, bytes } = eager;
        let ticket = self.admit(key, &info)?;
        let fits =
            |waiter: &PostedRecv| waiter.into.as_ref().is_none_or(|into| *into.info() == info);
        let Some((_, waiter)) = self.waiting.pop_if(key, fits) else {
            return self.keep(Eager { key, info, bytes }, ticket, cx);
        };
        self.withdraw(&waiter, cx);
        let outcome = fill(waiter.into, &info, bytes, cx);
        finish(waiter.op, (ticket, info), outcome, cx);
        Ok(())
    }

    /// Copies an eager tensor that the first receive of its key, if there is one, cannot take.
    #[inline(never)]
    fn keep(&mut self, eager: Eager<'_>, ticket: u64, cx: &mut Context) -> Result<(), Violation> {
        let key = eager.key.into_owned().ok_or("a key is not text")?;
        let mut copy = cx.spare_buffers.pop().unwrap_or_default();
        eager.bytes.clone_into(&mut copy);
        // Credit pays for the bytes and their bookkeeping, not for a large buffer.
        copy.shrink_to(2 * eager.bytes.len().max(128));
        self.place(&key, ticket, Unexpected { info: eager.info, body: Body::Bytes(copy) }, cx);
        Ok(())
    }

    pub fn handle_offer(
        &mut self,
        (key, info): (OwnedKey, TensorInfo),
        number: u64,
        descriptor: Descriptor,
        cx: &mut Context,
    ) -> Result<(), Violation> {
        let is_known =
            self.offers.contains_key(&number) || cx.transfers.contains(self.transfer(number));
        if is_small(&info) || is_known {
            return Err("an offer is of a small tensor, or repeats another");
        }
        let ticket = self.admit(key.as_ref(), &info)?;
        self.offers.insert(number, descriptor);
        self.place(&key, ticket, Unexpected { info, body: Body::Offered { number } }, cx);
        Ok(())
    }

    /// The sender has taken back the memory of that transfer, so an offer of it must be pulled.
    pub fn forget_descriptor(&mut self, id: TransferId) {
        if let TransferId::Tensor { number, .. } = id
            && let Some(descriptor) = self.offers.get_mut(&number)
        {
            descriptor.clear();
        }
    }

    /// Charges an arrival to its sender's credit, and returns its ticket.
    #[inline]
    fn admit(&mut self, key: KeyRef<'_>, info: &TensorInfo) -> Result<u64, Violation> {
        // Each request allows one tensor beyond the credit.
        self.credit -= cost(key, info) as isize;
        self.overdrafts += u64::from(self.credit < 0);
        if self.overdrafts > self.requests_sent {
            return Err("a tensor came beyond its sender's credit");
        }
        Ok(self.ticket())
    }

    /// Gives a tensor to the first receive that can take it, or else holds it.
    fn place(&mut self, key: &OwnedKey, ticket: u64, mut held: Unexpected, cx: &mut Context) {
        if cx.check_open(key.step, self.peer).is_err() {
            return self.discard(key, ticket, held, cx);
        }
        while let Some((_, waiter)) = self.waiting.pop(key) {
            self.withdraw(&waiter, cx);
            let Some(unmatched) = self.pair(key, ticket, held, waiter, cx) else { return };
            held = unmatched;
        }
        self.held.insert(key, ticket, held);
    }

    /// Matches a tensor with a receive. If the receive fails, the tensor comes back.
    fn pair(
        &mut self,
        key: &OwnedKey,
        ticket: u64,
        held: Unexpected,
        mut waiter: PostedRecv,
        cx: &mut Context,
    ) -> Option<Unexpected> {
        if let Some(into) = waiter.into.as_ref().filter(|into| *into.info() != held.info) {
            let (sent, expected) = (Some(held.info.clone()), Some(into.info().clone()));
            let mismatch = Mismatch { peer: self.peer, name: key.name.to_string(), sent, expected };
            reject(waiter, Error::Mismatch(mismatch.into()), cx);
            return Some(held);
        }
        let number = match held.body {
            Body::Bytes(bytes) => {
                let outcome = fill(waiter.into, &held.info, &bytes, cx);
                finish(waiter.op, (ticket, held.info), outcome, cx);
                cx.spare_buffers.extend((cx.spare_buffers.len() < SPARE_BUFFERS).then_some(bytes));
                return None;
            }
            Body::Settled(tensor) => {
                finish(waiter.op, (ticket, held.info), settle(waiter.into, tensor), cx);
                return None;
            }
            Body::Arriving { number } => number,
            Body::Offered { number } => {
                let own = waiter.into.take().map(Ok);
                let into = match own.unwrap_or_else(|| Tensor::pooled(&cx.pool, held.info.clone()))
                {
                    Ok(into) => into,
                    Err(error) => {
                        reject(waiter, error, cx);
                        return Some(held);
                    }
                };
                let (id, all) = (self.transfer(number), 0..into.byte_len());
                cx.transfers.expect(id, Payload::sink(vec![into]), usize::MAX, &mut cx.links);
                let descriptor = self.offers.remove(&number).expect("it is on offer");
                cx.transfers.fetch(id, self.peer, all, descriptor, &mut cx.links);
                number
            }
        };
        let place = &mut cx.places[waiter.op];
        (place.ticket, place.stage) = (ticket, Stage::Arriving { number });
        let arriving = Arriving { key: key.clone(), ticket, info: held.info, waiter: Some(waiter) };
        self.arriving.insert(number, arriving);
        None
    }

    /// A large tensor has come whole, or with `Err` never will.
    pub fn handle_arrived(&mut self, number: u64, result: Result<()>, cx: &mut Context) {
        let Some(Arriving { key, ticket, info, waiter }) = self.arriving.remove(&number) else {
            return;
        };
        let payload = cx.transfers.discard(self.transfer(number), &mut cx.links);
        let mut tensor = payload.and_then(Payload::reclaim).and_then(|mut tensors| tensors.pop());
        let result = result.map(|()| tensor.take().expect("a whole transfer has no reads left"));
        if let Some(PostedRecv { op, into, .. }) = waiter {
            finish(op, (ticket, info), settle(into.or(tensor), result), cx);
        } else if let Some(mut held) = self.held.remove(&key, ticket) {
            held.body = Body::Settled(result);
            self.held.insert(&key, ticket, held);
        }
    }

    /// The caller has collected the outcome, so its tensor is delivered. Returns the sender's tag.
    #[inline]
    pub fn delivered(&mut self, op: OpId, cx: &mut Context) -> u8 {
        let Some(Place { key, ticket, stage: Stage::Finished(info) }) = &cx.places.remove(op)
        else {
            return 0;
        };
        self.repay(*ticket, cost(key.as_ref(), info), cx);
        info.tag()
    }

    /// Finishes the receive `op` with a tensor that was delivered, and comes before all others.
    pub fn put_back(&mut self, op: OpId, key: &OwnedKey, tensor: Tensor, cx: &mut Context) {
        self.lowest_ticket -= 1;
        let stage = Stage::Finished(tensor.info().clone());
        cx.places.insert(op, Place { key: key.clone(), ticket: self.lowest_ticket, stage });
        cx.ops.finish(op, Outcome::ok(Some(tensor)));
    }

    /// Undoes a receive, and returns its own tensor if that has not been used.
    pub fn give_up(&mut self, op: OpId, cx: &mut Context) -> Option<Tensor> {
        if let Some(Place { key, ticket, stage: Stage::Waiting }) = cx.places.get(op)
            && let Some(waiter) = self.waiting.remove(key, *ticket)
        {
            self.withdraw(&waiter, cx);
            cx.places.remove(op);
            cx.ops.remove(op);
            return waiter.into;
        }
        let (tensor, unused) = match cx.ops.remove(op).map(Outcome::unpack) {
            Some((_, Returned::Pair(tensor, into))) => (Some(Ok(tensor)), Some(into)),
            Some((Ok(()), Returned::Tensor(tensor))) => (Some(Ok(tensor)), None),
            Some((Err(error), Returned::Tensor(into))) => (Some(Err(error)), Some(into)),
            Some((result, _)) => (result.err().map(Err), None),
            None => (None, None),
        };
        let Some(Place { key, ticket, stage }) = cx.places.remove(op) else { return unused };
        let (held, unused) = match stage {
            Stage::Arriving { number } => {
                let Arriving { info, waiter, .. } = self.arriving.get_mut(&number)?;
                (
                    Unexpected { info: info.clone(), body: Body::Arriving { number } },
                    waiter.take()?.into,
                )
            }
            Stage::Finished(info) => (Unexpected { info, body: Body::Settled(tensor?) }, unused),
            Stage::Waiting => unreachable!("a receive that waits is in its queue"),
        };
        self.place(&key, ticket, held, cx);
        unused
    }

    /// Tells the sender that a receive needs no answer any more, if it was asked for one.
    #[inline]
    fn withdraw(&self, waiter: &PostedRecv, cx: &mut Context) {
        if let Some(id) = waiter.request {
            let key = cx.places[waiter.op].key.clone();
            cx.links.push(self.peer, &Frame::Withdraw { key, id });
        }
    }

    fn discard(&mut self, key: &OwnedKey, ticket: u64, held: Unexpected, cx: &mut Context) {
        match held.body {
            Body::Bytes(_) | Body::Settled(_) => {}
            Body::Offered { number } => {
                self.offers.remove(&number);
                cx.links
                    .push(self.peer, &Frame::Done { id: self.transfer(number), complete: false });
            }
            Body::Arriving { number } => {
                self.arriving.remove(&number);
                cx.transfers.discard(self.transfer(number), &mut cx.links);
            }
        }
        self.repay(ticket, cost(key.as_ref(), &held.info), cx);
    }

    /// Credit goes back in batches, unless the sender is waiting for it.
    #[inline]
    fn repay(&mut self, ticket: u64, credit: usize, cx: &mut Context) {
        self.owed += if ticket > self.inherited { credit } else { 0 };
        if self.owed >= if self.is_sender_starved { 1 } else { limits::CREDIT / 4 } {
            self.credit += self.owed as isize;
            cx.links.push(self.peer, &Frame::Credit(std::mem::take(&mut self.owed)));
        }
    }

    pub fn handle_starved(&mut self, is_starved: bool, cx: &mut Context) {
        self.is_sender_starved = is_starved;
        if is_starved {
            self.repay(0, 0, cx);
            self.request_waiting(cx);
        } else if let Some(error) = self.exhausted().cloned() {
            self.fail_waiting(&Scope::Everything, |_| error.clone(), cx);
        }
    }

    fn exhausted(&self) -> Option<&Error> {
        self.end.as_ref().filter(|_| !self.is_sender_starved)
    }

    /// The sender is closing: it will send only what already waits there.
    pub fn handle_closing(&mut self, error: Error, cx: &mut Context) {
        self.end = Some(error);
        self.handle_starved(self.is_sender_starved, cx);
    }

    /// The sender is closing, and has no more of this key.
    pub fn handle_lacks(&mut self, key: &OwnedKey, cx: &mut Context) {
        while let Some(error) = self.end.clone()
            && let Some((_, waiter)) = self.waiting.pop(key)
        {
            reject(waiter, error, cx);
        }
    }

    /// The sender is gone. What has already come can still be received.
    pub fn handle_loss(&mut self, error: Error, cx: &mut Context) {
        for held in self.held.values_mut() {
            if matches!(held.body, Body::Offered { .. }) {
                held.body = Body::Settled(Err(error.clone()));
            }
        }
        self.offers = Map::default();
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
        error: impl Fn(Option<Step>) -> Error,
        cx: &mut Context,
    ) {
        for (key, _, waiter) in self.waiting.extract(scope) {
            self.withdraw(&waiter, cx);
            reject(waiter, error(key.step), cx);
        }
    }

    /// Fails the unfinished receives in `scope`, and discards the tensors that nobody has claimed.
    pub fn fail(&mut self, scope: &Scope, error: impl Fn(Option<Step>) -> Error, cx: &mut Context) {
        self.fail_waiting(scope, &error, cx);
        for (key, ticket, held) in self.held.extract(scope) {
            self.discard(&key, ticket, held, cx);
        }
        let steps = self.arriving.iter().map(|(&number, arriving)| (number, arriving.key.step));
        for (number, step) in Vec::from_iter(steps.filter(|(_, step)| scope.contains(*step))) {
            self.handle_arrived(number, Err(error(step)), cx);
        }
    }

    /// Fails a finished receive that has not been collected, and frees its tensor.
    pub fn revoke(&mut self, op: OpId, error: Error, cx: &mut Context) {
        if matches!(cx.places.get(op), Some(Place { stage: Stage::Finished(_), .. })) {
            self.delivered(op, cx);
            cx.ops.overrule(op, error);
        }
    }
}
