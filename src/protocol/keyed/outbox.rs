//! The sender's side of the rendezvous with one peer.
//!
//! While credit lasts, a tensor goes out as soon as it is sent: whole if small, as an offer if
//! large. After that, tensors wait here and the receiver requests them by key, so that an unread
//! key blocks no other. A small tensor on a GPU also waits here, until a job has downloaded it.

use std::collections::BTreeMap;

use super::{
    queues::Queues,
    ring::{Admission, Ring},
};
use crate::{
    Error, Loss, OperationKind, Rank, Result, Tensor, TensorInfo, Waiting, limits,
    protocol::{
        Context, OpId, Step, Wire,
        jobs::JobHandle,
        link::Link,
        transfer::{Exposure, expose},
        wire::{
            eager::is_small,
            frame::{Descriptor, Frame, TransferId, Violation},
            key::{KeyRef, OwnedKey, Scope},
        },
    },
    tensor::Payload,
};

pub(crate) struct Outbox {
    peer: Rank,
    /// Negative when requests have been answered beyond it.
    credit: isize,
    waiting: Queues<Send>,
    /// The keys of the waiting tensors, by number, so that new credit goes to the oldest.
    order: BTreeMap<u64, OwnedKey>,
    /// Those of them that are being copied from their GPUs, and where to.
    downloads: BTreeMap<u64, (JobHandle, Tensor)>,
    is_starved: bool,
    /// Requests that have yet to be answered, by id.
    requests: Queues<()>,
    /// Made at the first request. Most peers never send one.
    seen_requests: Option<Ring>,
    /// Sends whose offers have yet to be taken, by number.
    offered: BTreeMap<u64, (OwnedKey, OpId)>,
}

pub(crate) struct Send<T = Tensor> {
    pub op: OpId,
    /// Counts this node's sends.
    pub number: u64,
    pub tensor: T,
}

/// What holding a tensor or an offer costs its receiver, in bytes of credit.
#[inline]
pub(crate) fn cost(key: KeyRef<'_>, info: &TensorInfo) -> usize {
    const BOOKKEEPING: usize = 512;
    BOOKKEEPING + key.name.len() + if is_small(info) { info.byte_len() } else { 0 }
}

#[inline]
fn is_affordable(key: &OwnedKey, tensor: &Tensor, credit: isize) -> bool {
    cost(key.as_ref(), tensor.info()) as isize <= credit
}

/// Whether it is to go in a frame, and has yet to be copied to the host.
#[inline]
fn needs_download(tensor: &Tensor) -> bool {
    is_small(tensor.info()) && tensor.device().is_some()
}

fn fail(op: OpId, key: &OwnedKey, error: Error, cx: &mut Context) {
    // The caller needs no reminder of what it has cut off itself.
    let is_loss = matches!(&error, Error::PeerLost { cause, .. } if *cause != Loss::Dismissed);
    if cx.ops.is_detached(op) && !key.is_internal() && is_loss {
        cx.undelivered.note(&error);
    }
    cx.ops.finish(op, error);
}

impl Outbox {
    pub fn new(peer: Rank) -> Self {
        Self {
            peer,
            credit: limits::CREDIT as isize,
            waiting: Queues::default(),
            order: BTreeMap::new(),
            downloads: BTreeMap::new(),
            is_starved: false,
            requests: Queues::default(),
            seen_requests: None,
            offered: BTreeMap::new(),
        }
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn waits(&self, cx: &Context) -> impl Iterator<Item = Waiting> {
        let waiting = |op| Waiting::new(op, OperationKind::Send, [self.peer]);
        let offered = self.offered.iter().map(move |(&number, (key, op))| {
            let progress = cx.transfers.progress(TransferId::Tensor { sender: cx.me, number });
            waiting(*op).under(&key.name, key.step).with(progress)
        });
        let held_back = self.waiting.iter();
        held_back.map(move |(name, step, send)| waiting(send.op).under(name, step)).chain(offered)
    }

    /// Whether a tensor need not wait here.
    #[inline]
    fn may_go(&mut self, key: &OwnedKey, tensor: &Tensor) -> bool {
        self.waiting.first(key).is_none()
            && !needs_download(tensor)
            && (is_affordable(key, tensor, self.credit) || self.requests.first(key).is_some())
    }

    #[inline]
    fn charge(&mut self, key: &OwnedKey, tensor: &Tensor) {
        self.credit -= cost(key.as_ref(), tensor.info()) as isize;
        self.requests.pop(key);
    }

    /// Sends a tensor if that leaves nothing to wait for, and says whether it has.
    #[inline]
    pub fn send_at_once(&mut self, key: &OwnedKey, tensor: &Tensor, link: &mut Link) -> bool {
        let is_ready = is_small(tensor.info()) && self.may_go(key, tensor);
        if is_ready {
            self.charge(key, tensor);
            link.push_eager(key, tensor);
        }
        is_ready
    }

    pub fn send(
        &mut self,
        key: OwnedKey,
        send: Send<&Tensor>,
        cx: &mut Context,
        wire: Option<&mut dyn Wire>,
    ) {
        if self.may_go(&key, send.tensor) {
            self.dispatch(key, send, cx, wire);
        } else {
            let Send { op, number, tensor } = send;
            if needs_download(tensor)
                && let Err(error) = self.start_download(number, tensor, cx)
            {
                return cx.ops.finish(op, error);
            }
            self.order.insert(number, key.clone());
            self.waiting.insert(&key, number, Send { op, number, tensor: tensor.clone() });
            self.announce(cx);
        }
    }

    fn start_download(&mut self, number: u64, tensor: &Tensor, cx: &mut Context) -> Result<()> {
        let (task, copy) = Payload::download_task(tensor, &cx.pool)?;
        let id = TransferId::Tensor { sender: cx.me, number };
        self.downloads.insert(number, (cx.transfers.download(id, self.peer, task), copy));
        Ok(())
    }

    pub fn handle_downloaded(&mut self, number: u64, cx: &mut Context) {
        let Some((job, copy)) = self.downloads.remove(&number) else { return };
        match job.result().expect("only we can cancel it") {
            Ok(()) => self.replace_waiting(number, copy, cx),
            Err(error) => self.fail_send(number, error.clone(), cx),
        }
    }

    /// Has a send that waits go on from a flat `copy` of its tensor.
    fn replace_waiting(&mut self, number: u64, copy: Tensor, cx: &mut Context) {
        self.downloads.remove(&number);
        let tensor = self.waiting_tensor(number).expect("it waits");
        *tensor = copy.described_as(tensor.info().clone());
        self.resume(&self.order[&number].clone(), cx);
    }

    /// Sends what had to wait only for a download of `key`.
    fn resume(&mut self, key: &OwnedKey, cx: &mut Context) {
        while let Some(send) = self.waiting.first(key) {
            let is_wanted =
                is_affordable(key, &send.tensor, self.credit) || self.requests.first(key).is_some();
            if !is_wanted || !self.release(key, cx) {
                break;
            }
        }
        if cx.is_closing {
            self.refuse_requests(cx);
        }
        self.spend_credit(cx);
    }

    fn dispatch(
        &mut self,
        key: OwnedKey,
        Send { op, number, tensor }: Send<&Tensor>,
        cx: &mut Context,
        wire: Option<&mut dyn Wire>,
    ) {
        self.charge(&key, tensor);
        if is_small(tensor.info()) {
            cx.links.open(self.peer).push_eager(&key, tensor);
            return cx.ops.finish(op, Ok(()));
        }
        let info = tensor.info().clone();
        let payload = Payload::source(vec![tensor.clone()]);
        // Saying now where a large tensor lies spares its receiver the round trip of a pull.
        let run = payload.first_run(&(0..payload.len()));
        let wire = wire.filter(|_| run.len() == payload.len());
        let descriptor = match wire.map(|wire| expose(cx.links.open(self.peer), &run, wire)) {
            Some(Exposure::Ready { len, descriptor }) if len == run.len() => descriptor,
            _ => Descriptor::new(),
        };
        let id = TransferId::Tensor { sender: cx.me, number };
        cx.transfers.hold(id, payload);
        cx.transfers.add_reader(
            id,
            self.peer,
            if descriptor.is_empty() { 0 } else { info.byte_len() },
        );
        self.offered.insert(number, (key.clone(), op));
        cx.links.push(self.peer, &Frame::Offer { key, info, number, descriptor });
    }

    /// Sends the first waiting tensor of `key`, and says whether there was one that could go.
    fn release(&mut self, key: &OwnedKey, cx: &mut Context) -> bool {
        let ready = self.waiting.pop_if(key.as_ref(), |send| !needs_download(&send.tensor));
        let Some((number, Send { op, tensor, .. })) = ready else { return false };
        self.order.remove(&number);
        self.dispatch(key.clone(), Send { op, number, tensor: &tensor }, cx, None);
        true
    }

    /// Tells the receiver whether it must request what it wants, if that has changed.
    fn announce(&mut self, cx: &mut Context) {
        if self.is_starved != self.has_waiting() {
            self.is_starved = self.has_waiting();
            cx.links.push(self.peer, &Frame::Starved(self.is_starved));
        }
    }

    pub fn handle_credit(&mut self, credit: usize, cx: &mut Context) -> Result<(), Violation> {
        let credit = self.credit.checked_add_unsigned(credit);
        self.credit = credit.filter(|&c| c <= limits::CREDIT as isize).ok_or("too much credit")?;
        self.spend_credit(cx);
        Ok(())
    }

    fn spend_credit(&mut self, cx: &mut Context) {
        while let Some(key) = self.order.values().next().cloned() {
            let first = self.waiting.first(&key).expect("it waits");
            if !is_affordable(&key, &first.tensor, self.credit) || !self.release(&key, cx) {
                break;
            }
        }
        self.announce(cx);
    }

    pub fn handle_request(
        &mut self,
        key: OwnedKey,
        id: u64,
        cx: &mut Context,
    ) -> Result<(), Violation> {
        // Answering a request twice would part with a tensor that nobody has asked for.
        if self.seen_requests.get_or_insert_default().admit(id) != Admission::Fresh {
            tracing::debug!(peer = self.peer, id, "dropped a repeated request");
            cx.links.open(self.peer).duplicate_requests += 1;
            return Ok(());
        }
        if self.release(&key, cx) {
            self.announce(cx);
        } else if cx.is_closing && self.waiting.first(&key).is_none() {
            cx.links.push(self.peer, &Frame::Lacks { key });
        } else {
            self.requests.insert(&key, id, ());
        }
        if self.requests.len() > limits::OPERATIONS {
            return Err("too many requests");
        }
        Ok(())
    }

    /// We are closing, so a request that has found nothing never will.
    pub fn refuse_requests(&mut self, cx: &mut Context) {
        for (key, id, ()) in self.requests.extract(&Scope::Everything) {
            if self.waiting.first(&key).is_some() {
                self.requests.insert(&key, id, ());
            } else {
                cx.links.push(self.peer, &Frame::Lacks { key });
            }
        }
    }

    pub fn handle_withdraw(&mut self, key: &OwnedKey, id: u64) {
        self.requests.remove(key, id);
    }

    /// The receiver is done with an offer, or lost.
    pub fn handle_taken(&mut self, number: u64, complete: bool, cx: &mut Context) {
        // Dropped first, so that the tensor is the caller's alone when the send completes.
        cx.transfers.take_if_quiet(TransferId::Tensor { sender: cx.me, number });
        if let Some((key, op)) = self.offered.remove(&number) {
            // The receiver has the tensor only once our confirmation reaches it.
            cx.links.open(self.peer).holds_tensors |= complete && !key.is_internal();
            let declined =
                || Error::PeerFailed { peer: self.peer, reason: "declined".into(), during: None };
            cx.ops.finish(op, if complete { Ok(()) } else { Err(declined()) });
        }
    }

    /// The tensor of that send, if it waits for credit or a request.
    pub fn waiting_tensor(&mut self, number: u64) -> Option<&mut Tensor> {
        Some(&mut self.waiting.get_mut(self.order.get(&number)?, number)?.tensor)
    }

    /// Has a send go on from a flat `copy` of its tensor, or else fail.
    pub fn end_loan(&mut self, number: u64, copy: Result<Tensor>, cx: &mut Context) {
        let id = TransferId::Tensor { sender: cx.me, number };
        match copy {
            Ok(copy) if self.order.contains_key(&number) => self.replace_waiting(number, copy, cx),
            Ok(copy) => cx.transfers.move_source(id, copy, &mut cx.links),
            Err(error) => {
                cx.undelivered.note(&error);
                self.fail_send(number, error, cx);
            }
        }
    }

    /// Fails a send whose bytes we cannot get at.
    pub fn fail_send(&mut self, number: u64, error: Error, cx: &mut Context) {
        cx.transfers.discard(TransferId::Tensor { sender: cx.me, number }, &mut cx.links);
        self.downloads.remove(&number);
        let waiting = self.order.remove(&number).map(|key| {
            let send = self.waiting.remove(&key, number).expect("it waits");
            (key, send.op)
        });
        let Some((key, op)) = waiting.or_else(|| self.offered.remove(&number)) else { return };
        if cx.ops.is_detached(op) {
            cx.undelivered.note(&error);
        }
        cx.ops.finish(op, error);
        self.resume(&key, cx);
    }

    /// Fails the sends in `scope`, and lets go of their tensors.
    pub fn fail(&mut self, scope: &Scope, error: impl Fn(Option<Step>) -> Error, cx: &mut Context) {
        for (key, number, send) in self.waiting.extract(scope) {
            self.order.remove(&number);
            self.downloads.remove(&number);
            fail(send.op, &key, error(key.step), cx);
        }
        for (number, (key, op)) in
            self.offered.extract_if(.., |_, (key, _)| scope.contains(key.step))
        {
            cx.transfers.discard(TransferId::Tensor { sender: cx.me, number }, &mut cx.links);
            fail(op, &key, error(key.step), cx);
        }
        self.requests.extract(scope);
        self.announce(cx);
    }
}
