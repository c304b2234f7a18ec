//! The receiver's side of the rendezvous with one peer.
//! As in MPI, a tensor that no receive wants yet is *unexpected*, and a receive that has no tensor
//! yet is *posted*. No key ever has both. A matched receive has a *claim* on its tensor until the
//! caller collects it. If the caller gives up first, the tensor goes back to its old place.

mod claims;
mod credit;
mod ending;
mod stats;

use slotmap::SecondaryMap;

use super::{outbox::cost, queues::Queues};
use crate::{
    Error, Mismatch, Rank, Result, Tensor, TensorInfo, limits,
    protocol::{
        Context, Map, OpId, Outcome, Returned,
        wire::{
            eager::{Eager, is_small},
            frame::{Descriptor, Frame, TransferId, Violation},
            key::OwnedKey,
        },
    },
    tensor::Payload,
};

/// Buffers of small tensors that a node keeps for reuse, so that holding one allocates nothing.
const SPARE_BUFFERS: usize = 256;

/// Tickets below this count down, for tensors that go back to the head of their key.
const FIRST_TICKET: u64 = 1 << 62;

/// What all of a node's inboxes share.
#[derive(Default)]
pub(crate) struct Receives {
    /// Where each receive is, until it is collected.
    places: SecondaryMap<OpId, Place>,
    spare_buffers: Vec<Vec<u8>>,
}

pub(crate) struct Inbox {
    peer: Rank,
    unexpected: Queues<Unexpected>,
    posted: Queues<PostedRecv>,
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
    unreturned_credit: usize,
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
    Complete(Result<Tensor>),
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
    /// Whether it only waits for a tensor to come, and leaves that to the next receive.
    is_probe: bool,
    /// The id under which the sender has been asked.
    request: Option<u64>,
}

/// Where a receive is, until it is collected.
struct Place {
    key: OwnedKey,
    /// Its own while it waits, and then that of the tensor that it claims.
    ticket: u64,
    stage: Stage,
}

enum Stage {
    Posted,
    Arriving { number: u64 },
    Finished(TensorInfo),
}

struct Arriving {
    key: OwnedKey,
    ticket: u64,
    info: TensorInfo,
    recv: Option<PostedRecv>,
}

/// Fails a receive that has claimed nothing.
#[cold]
fn reject(
    PostedRecv { op, into, .. }: PostedRecv,
    error: Error,
    receives: &mut Receives,
    cx: &mut Context,
) {
    receives.places.remove(op);
    cx.ops.finish(op, Outcome::failed(error, into));
}

/// Finishes a receive with a claim on the tensor of that ticket.
#[inline]
fn finish(
    op: OpId,
    ticket: u64,
    info: TensorInfo,
    outcome: Outcome,
    receives: &mut Receives,
    cx: &mut Context,
) {
    let place = &mut receives.places[op];
    place.ticket = ticket;
    place.stage = Stage::Finished(info);
    cx.ops.finish(op, outcome);
}

/// The outcome of a receive that is given the bytes of a small tensor.
#[inline]
fn fill(into: Option<Tensor>, info: &TensorInfo, bytes: &[u8], cx: &Context) -> Outcome {
    let mut tensor = match into {
        Some(into) if into.device().is_some() => return fill_for_device(into, info, bytes, cx),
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

/// The bytes wait in host memory, for the caller to upload without the node's lock.
#[inline(never)]
fn fill_for_device(into: Tensor, info: &TensorInfo, bytes: &[u8], cx: &Context) -> Outcome {
    let came = Tensor::pooled(&cx.pool, info.clone());
    arrival_outcome(Some(into), came.and_then(|mut came| came.fill(bytes).map(|()| came)))
}

/// The outcome of a receive whose tensor has come, perhaps to other memory, or has been lost.
fn arrival_outcome(into: Option<Tensor>, tensor: Result<Tensor>) -> Outcome {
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
            unexpected: Queues::default(),
            posted: Queues::default(),
            offers: Map::default(),
            arriving: Map::default(),
            unrequested: Vec::new(),
            requests_sent: 0,
            next_ticket: FIRST_TICKET,
            lowest_ticket: FIRST_TICKET,
            inherited: FIRST_TICKET,
            unreturned_credit: 0,
            credit: limits::CREDIT as isize,
            overdrafts: 0,
            is_sender_starved: false,
            end: None,
        }
    }

    pub fn unreceived(&self) -> usize {
        self.unexpected.len()
    }

    pub fn is_empty(&self) -> bool {
        self.unreceived() == 0 && self.arriving.is_empty()
    }

    fn ticket(&mut self) -> u64 {
        self.next_ticket += 1;
        self.next_ticket
    }

    fn transfer(&self, number: u64) -> TransferId {
        TransferId::Tensor { sender: self.peer, number }
    }

    pub fn recv(
        &mut self,
        op: OpId,
        key: &OwnedKey,
        into: Option<Tensor>,
        receives: &mut Receives,
        cx: &mut Context,
    ) {
        self.post(key, PostedRecv { op, into, is_probe: false, request: None }, receives, cx);
    }

    /// Has `op` finish when a tensor of `key` comes that no earlier receive takes.
    pub fn probe(&mut self, op: OpId, key: &OwnedKey, receives: &mut Receives, cx: &mut Context) {
        self.post(key, PostedRecv { op, into: None, is_probe: true, request: None }, receives, cx);
    }

    /// Whether a receive of `key` would find a tensor.
    pub fn has(&mut self, key: &OwnedKey) -> bool {
        self.unexpected.first(key).is_some()
    }

    /// Takes a tensor that this node has sent to itself. That costs no credit.
    pub fn handle_own(
        &mut self,
        key: &OwnedKey,
        tensor: Tensor,
        receives: &mut Receives,
        cx: &mut Context,
    ) -> Result<()> {
        Error::check_limit(self.unreceived() + 1, limits::OPERATIONS, "unreceived tensors")?;
        let ticket = self.ticket();
        self.inherited = ticket;
        let message = Unexpected { info: tensor.info().clone(), body: Body::Complete(Ok(tensor)) };
        self.place(key, ticket, message, receives, cx);
        Ok(())
    }

    #[inline(always)]
    fn post(
        &mut self,
        key: &OwnedKey,
        recv: PostedRecv,
        receives: &mut Receives,
        cx: &mut Context,
    ) {
        let (op, ticket) = (recv.op, self.ticket());
        receives.places.insert(op, Place { key: key.clone(), ticket, stage: Stage::Posted });
        if let Some((ticket, message)) = self.unexpected.pop(key) {
            if let Some(message) = self.match_recv(key, ticket, message, recv, receives, cx) {
                self.unexpected.insert(key, ticket, message);
            }
            return;
        }
        let limit =
            Error::check_limit(self.unexpected.len(), limits::OPERATIONS, "unreceived tensors");
        if let Some(error) = self.exhausted().or(limit.as_ref().err()) {
            return reject(recv, error.clone(), receives, cx);
        }
        if self.peer != cx.me {
            cx.links.watch(self.peer);
        }
        self.posted.insert(key, ticket, recv);
        // Most of these have long finished. Clearing them out now and then keeps the cost linear.
        if self.unrequested.len() > 2 * self.posted.len() + 64 {
            let is_posted = |place: &Place| matches!(place.stage, Stage::Posted);
            self.unrequested.retain(|&op| receives.places.get(op).is_some_and(is_posted));
        }
        self.unrequested.push(op);
        if self.is_sender_starved {
            self.request_posted(receives, cx);
        }
    }

    #[inline]
    pub fn handle_eager(
        &mut self,
        eager: Eager<'_>,
        receives: &mut Receives,
        cx: &mut Context,
    ) -> Result<(), Violation> {
        let Eager { key, info, bytes } = eager;
        let ticket = self.admit(key, &info)?;
        let fits = |recv: &PostedRecv| {
            recv.into.as_ref().map_or(!recv.is_probe, |into| *into.info() == info)
        };
        let Some((_, recv)) = self.posted.pop_if(key, fits) else {
            return self.copy_eager(Eager { key, info, bytes }, ticket, receives, cx);
        };
        self.withdraw(&recv, receives, cx);
        let outcome = fill(recv.into, &info, bytes, cx);
        finish(recv.op, ticket, info, outcome, receives, cx);
        Ok(())
    }

    /// Copies an eager tensor that the first receive of its key, if there is one, cannot take.
    #[inline(never)]
    fn copy_eager(
        &mut self,
        eager: Eager<'_>,
        ticket: u64,
        receives: &mut Receives,
        cx: &mut Context,
    ) -> Result<(), Violation> {
        let key = eager.key.into_owned().ok_or("a key is not text")?;
        let mut copy = receives.spare_buffers.pop().unwrap_or_default();
        eager.bytes.clone_into(&mut copy);
        // Credit pays for the bytes and their bookkeeping, not for a large buffer.
        copy.shrink_to(2 * eager.bytes.len().max(128));
        self.place(
            &key,
            ticket,
            Unexpected { info: eager.info, body: Body::Bytes(copy) },
            receives,
            cx,
        );
        Ok(())
    }

    pub fn handle_offer(
        &mut self,
        key: OwnedKey,
        info: TensorInfo,
        number: u64,
        descriptor: Descriptor,
        receives: &mut Receives,
        cx: &mut Context,
    ) -> Result<(), Violation> {
        let is_known =
            self.offers.contains_key(&number) || cx.transfers.contains(self.transfer(number));
        if is_small(&info) || is_known {
            return Err("an offer is of a small tensor, or repeats another");
        }
        let ticket = self.admit(key.as_ref(), &info)?;
        self.offers.insert(number, descriptor);
        self.place(&key, ticket, Unexpected { info, body: Body::Offered { number } }, receives, cx);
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

    /// Gives a tensor to the first receive that can take it, or else queues it as unexpected.
    fn place(
        &mut self,
        key: &OwnedKey,
        ticket: u64,
        mut message: Unexpected,
        receives: &mut Receives,
        cx: &mut Context,
    ) {
        if cx.check_open(key.step, self.peer).is_err() {
            return self.discard(key, ticket, message, cx);
        }
        while let Some((_, recv)) = self.posted.pop(key) {
            self.withdraw(&recv, receives, cx);
            let Some(unmatched) = self.match_recv(key, ticket, message, recv, receives, cx) else {
                return;
            };
            message = unmatched;
        }
        self.unexpected.insert(key, ticket, message);
    }

    /// Matches a tensor with a receive. If the receive fails or is a probe, the tensor comes back.
    fn match_recv(
        &mut self,
        key: &OwnedKey,
        ticket: u64,
        message: Unexpected,
        mut recv: PostedRecv,
        receives: &mut Receives,
        cx: &mut Context,
    ) -> Option<Unexpected> {
        if recv.is_probe {
            receives.places.remove(recv.op);
            cx.ops.finish(recv.op, Ok(()));
            return Some(message);
        }
        if let Some(into) = recv.into.as_ref().filter(|into| *into.info() != message.info) {
            let sent = Some(message.info.clone());
            let expected = Some(into.info().clone());
            let mismatch = Mismatch { peer: self.peer, name: key.name.to_string(), sent, expected };
            reject(recv, Error::Mismatch(mismatch.into()), receives, cx);
            return Some(message);
        }
        let number = match message.body {
            Body::Bytes(bytes) => {
                let outcome = fill(recv.into, &message.info, &bytes, cx);
                finish(recv.op, ticket, message.info, outcome, receives, cx);
                if receives.spare_buffers.len() < SPARE_BUFFERS {
                    receives.spare_buffers.push(bytes);
                }
                return None;
            }
            Body::Complete(tensor) => {
                finish(
                    recv.op,
                    ticket,
                    message.info,
                    arrival_outcome(recv.into, tensor),
                    receives,
                    cx,
                );
                return None;
            }
            Body::Arriving { number } => number,
            Body::Offered { number } => {
                let into = match recv.into.take() {
                    Some(own) => Ok(own),
                    None => Tensor::pooled(&cx.pool, message.info.clone()),
                };
                let into = match into {
                    Ok(into) => into,
                    Err(error) => {
                        reject(recv, error, receives, cx);
                        return Some(message);
                    }
                };
                let id = self.transfer(number);
                let all = 0..into.byte_len();
                cx.transfers.expect(id, Payload::sink(vec![into]), usize::MAX, &mut cx.links);
                let descriptor = self.offers.remove(&number).expect("it is on offer");
                cx.transfers.fetch(id, self.peer, all, descriptor, &mut cx.links);
                number
            }
        };
        let place = &mut receives.places[recv.op];
        place.ticket = ticket;
        place.stage = Stage::Arriving { number };
        let arriving = Arriving { key: key.clone(), ticket, info: message.info, recv: Some(recv) };
        self.arriving.insert(number, arriving);
        None
    }

    /// A large tensor has come whole, or with `Err` never will.
    pub fn handle_arrived(
        &mut self,
        number: u64,
        result: Result<()>,
        receives: &mut Receives,
        cx: &mut Context,
    ) {
        let Some(Arriving { key, ticket, info, recv }) = self.arriving.remove(&number) else {
            return;
        };
        let payload = cx.transfers.discard(self.transfer(number), &mut cx.links);
        let mut tensor = payload.and_then(Payload::reclaim).and_then(|mut tensors| tensors.pop());
        let result = result.map(|()| tensor.take().expect("a whole transfer has no reads left"));
        if let Some(PostedRecv { op, into, .. }) = recv {
            finish(op, ticket, info, arrival_outcome(into.or(tensor), result), receives, cx);
        } else if let Some(mut message) = self.unexpected.remove(&key, ticket) {
            message.body = Body::Complete(result);
            self.unexpected.insert(&key, ticket, message);
        }
    }

    fn discard(&mut self, key: &OwnedKey, ticket: u64, message: Unexpected, cx: &mut Context) {
        match message.body {
            Body::Bytes(_) | Body::Complete(_) => {}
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
        self.return_credit(ticket, cost(key.as_ref(), &message.info), cx);
    }
}
