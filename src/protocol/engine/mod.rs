//! One node's protocol state. This file has the callers' side, and `events` the network's.

mod close;
mod connections;
mod events;
mod foreign;
#[cfg(any(test, fuzzing))]
pub(super) mod fuzz;
mod greetings;
mod membership;
mod sharing;
mod stats;
mod watchdog;

use std::{sync::Arc, time::Duration};

use super::{
    BroadcastRequest, Context, Ids, Members, OpId, Outcome, OwnedKey, Returned, Roster, Step,
    StickyMap, Wire,
    keyed::{
        inbox::{Inbox, Receives},
        outbox::{Outbox, Send},
        requests::{Live, Request, Requests},
    },
    link::links::Links,
    share::{broadcast::Broadcasts, regions::Regions, versions::Versions},
    transfer::Transfers,
    wire::{
        frame::{Frame, TransferId},
        greeting::Greetings,
        key::Scope,
        versions::HoldingId,
    },
};
use crate::{Error, Rank, Result, Tensor, TensorSet, limits, memory::Pool};
use close::Closing;
pub(crate) use connections::News;
use connections::{Caller, Newsfeed};
use watchdog::Watchdog;

pub(crate) struct Engine {
    cx: Context,
    mailboxes: Mailboxes,
    receives: Receives,
    broadcasts: Broadcasts,
    regions: Regions,
    versions: Versions,
    requests: Requests,
    request_ids: Arc<Ids>,
    closing: Closing,
    greetings: Greetings,
    news: Newsfeed,
    callers: Vec<Caller>,
    watchdog: Watchdog,
    sends: u64,
}

/// A caller's hold on an operation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Handle {
    pub op: OpId,
    kind: Kind,
}

/// What giving an operation up involves.
#[derive(Clone, Copy, Debug)]
enum Kind {
    /// Nothing: it goes on, since peers count on it.
    Lasting,
    /// With the id, if its caller has named it.
    Recv {
        sender: Rank,
        request: Option<u64>,
    },
    Broadcast,
    /// A batch that reads a region, by its number.
    Read(u64),
    Fetch(HoldingId),
    Withdraw(HoldingId),
    Revoke {
        region: u64,
    },
}

impl From<OpId> for Handle {
    fn from(op: OpId) -> Self {
        Self { op, kind: Kind::Lasting }
    }
}

impl Handle {
    /// Only a fetch, and a receive with no id of its caller's, are undone by giving them up.
    pub fn outlives_caller(&self) -> bool {
        !matches!(self.kind, Kind::Recv { request: None, .. } | Kind::Fetch(_))
    }
}

#[derive(Default)]
struct Mailboxes(StickyMap<Rank, (Inbox, Outbox)>);

impl Mailboxes {
    #[inline]
    fn of(&mut self, peer: Rank) -> &mut (Inbox, Outbox) {
        let index = self.0.find_or_insert(peer, || (Inbox::new(peer), Outbox::new(peer)));
        &mut self.0[index]
    }

    #[inline]
    fn inbox(&mut self, peer: Rank) -> &mut Inbox {
        &mut self.of(peer).0
    }

    #[inline]
    fn outbox(&mut self, peer: Rank) -> &mut Outbox {
        &mut self.of(peer).1
    }
}

/// A call that takes memory through `&mut Option` leaves it there if the call is refused.
impl Engine {
    pub fn new(roster: Arc<Roster>, pool: Arc<Pool>, ids: Arc<Ids>) -> Self {
        let cx = Context {
            me: roster.me,
            links: Links::new(roster),
            transfers: Transfers::new(pool.clone()),
            ops: Default::default(),
            loans: Default::default(),
            ended: Default::default(),
            pool,
            is_closing: false,
            undelivered: Default::default(),
        };
        Self {
            cx,
            mailboxes: Mailboxes::default(),
            receives: Receives::default(),
            broadcasts: Broadcasts::default(),
            regions: Regions::default(),
            versions: Versions::default(),
            requests: Requests::default(),
            request_ids: ids,
            closing: Closing::default(),
            greetings: Greetings::default(),
            news: Newsfeed::default(),
            callers: Vec::new(),
            watchdog: Watchdog::default(),
            sends: 0,
        }
    }

    #[inline]
    fn check_peer(&self, peer: Rank) -> Result<()> {
        if peer == self.cx.me {
            return Err(Error::Invalid(format!("rank {peer} cannot be its own peer")));
        }
        self.cx.links.roster.check(peer)
    }

    pub fn check_open(&self) -> Result<()> {
        self.cx.check_open(None, self.cx.me)
    }

    fn check_usable(&self) -> Result<()> {
        self.check_open()?;
        self.cx.ops.check_room()
    }

    #[inline]
    fn check_keyed(&self, peer: Rank, key: &OwnedKey) -> Result<()> {
        self.cx.links.roster.check(peer)?;
        Error::check_limit(key.name.len(), limits::TEXT, "bytes in a key")
    }

    /// The peer must be another node.
    #[inline]
    pub fn send(
        &mut self,
        peer: Rank,
        key: &OwnedKey,
        tensor: &Tensor,
        wire: &mut impl Wire,
    ) -> Result<Handle> {
        self.check_keyed(peer, key)?;
        self.cx.check_open(key.step, peer)?;
        let link = self.cx.links.staying(peer)?;
        self.cx.ops.check_room()?;
        if self.mailboxes.outbox(peer).send_at_once(key, tensor, link) {
            return Ok(OpId::succeeded().into());
        }
        let op = self.cx.ops.start();
        self.cx.links.update_wire(wire);
        self.enqueue(op, peer, key.clone(), tensor, Some(wire));
        Ok(op.into())
    }

    /// Keeps `copy` for our own receives.
    pub fn send_to_self(&mut self, key: &OwnedKey, copy: Tensor) -> Result<Handle> {
        let me = self.cx.me;
        self.check_keyed(me, key)?;
        self.cx.check_open(key.step, me)?;
        self.mailboxes.inbox(me).handle_own(key, copy, &mut self.receives, &mut self.cx)?;
        Ok(OpId::succeeded().into())
    }

    fn enqueue(
        &mut self,
        op: OpId,
        peer: Rank,
        key: OwnedKey,
        tensor: &Tensor,
        wire: Option<&mut dyn Wire>,
    ) {
        self.sends += 1;
        self.cx.lend(op, TransferId::Tensor { sender: self.cx.me, number: self.sends }, Some(peer));
        let send = Send { op, number: self.sends, tensor };
        self.mailboxes.outbox(peer).send(key, send, &mut self.cx, wire);
    }

    /// Starts a receive, or joins the one that `id` names. Joining leaves `into` with the caller.
    #[inline]
    pub fn recv(
        &mut self,
        peer: Rank,
        key: &OwnedKey,
        id: Option<u64>,
        into: &mut Option<Tensor>,
    ) -> Result<Handle> {
        self.check_keyed(peer, key)?;
        if let Some(into) = into {
            into.check_writable()?;
        }
        let op = match id {
            Some(id) => self.recv_named(peer, key, id, into)?,
            None => self.start_recv(peer, key, self.request_ids.mint(), into)?,
        };
        Ok(Handle { op, kind: Kind::Recv { sender: peer, request: id } })
    }

    /// Waits for a tensor that no receive has taken, and leaves it where it is.
    pub fn probe_key(&mut self, peer: Rank, key: &OwnedKey) -> Result<Handle> {
        self.check_keyed(peer, key)?;
        self.cx.check_open(key.step, peer)?;
        self.cx.ops.check_room()?;
        let op = self.cx.ops.start();
        if self.cx.links.roster.get(peer).is_none() {
            self.end_inbox(peer);
        }
        self.mailboxes.inbox(peer).probe(op, key, &mut self.receives, &mut self.cx);
        Ok(Handle { op, kind: Kind::Recv { sender: peer, request: None } })
    }

    /// Starts a receive only if its tensor is waiting.
    pub fn try_recv(&mut self, peer: Rank, key: &OwnedKey) -> Result<Option<Handle>> {
        if !self.mailboxes.0.get_mut(&peer).is_some_and(|(inbox, _)| inbox.has(key)) {
            return Ok(None);
        }
        self.recv(peer, key, None, &mut None).map(Some)
    }

    #[cold]
    fn count_duplicate(&mut self, peer: Rank) {
        if peer != self.cx.me {
            self.cx.links.open(peer).duplicate_requests += 1;
        }
    }

    #[inline(never)]
    fn recv_named(
        &mut self,
        peer: Rank,
        key: &OwnedKey,
        id: u64,
        into: &mut Option<Tensor>,
    ) -> Result<OpId> {
        let expected = into.as_ref().map(|into| into.info().clone());
        let request = Request { peer, key: key.clone(), into: expected };
        if let Some(op) = self.requests.join(id, &request)? {
            self.count_duplicate(peer);
            self.mailboxes.inbox(peer).retry(op, &mut self.receives, &mut self.cx);
            return Ok(op);
        }
        let op = self.start_recv(peer, key, id, into)?;
        self.requests.keep(id, op, request);
        Ok(op)
    }

    #[inline]
    fn start_recv(
        &mut self,
        peer: Rank,
        key: &OwnedKey,
        id: u64,
        into: &mut Option<Tensor>,
    ) -> Result<OpId> {
        self.cx.check_open(key.step, peer)?;
        self.cx.ops.check_room()?;
        if let Err(error) = self.requests.admit(id) {
            self.count_duplicate(peer);
            return Err(error);
        }
        let op = self.cx.ops.start();
        if self.cx.links.roster.get(peer).is_none() {
            self.end_inbox(peer);
        }
        self.mailboxes.inbox(peer).recv(op, key, into.take(), &mut self.receives, &mut self.cx);
        Ok(op)
    }

    /// The inbox of a peer that has been forgotten may be new, and must not wait for it.
    #[cold]
    fn end_inbox(&mut self, peer: Rank) {
        if let Err(error) = self.cx.links.check_staying(peer) {
            self.mailboxes.inbox(peer).handle_loss(error, &mut self.receives, &mut self.cx);
        }
    }

    /// Ends a named request as if it had been an ordinary receive that was given up.
    pub fn cancel(&mut self, id: u64) {
        // Marking the id as seen keeps a receive that has yet to start from using it.
        _ = self.requests.admit(id);
        if let Some(Live { op, request, .. }) = self.requests.forget(id) {
            self.mailboxes.inbox(request.peer).give_up(op, &mut self.receives, &mut self.cx);
            self.cx.ops.finished.push(op);
        }
    }

    pub fn broadcast(
        &mut self,
        request: BroadcastRequest<'_>,
        tensors: &mut Option<TensorSet>,
    ) -> Result<Handle> {
        self.cx.check_open(None, request.root)?;
        let op = self.broadcasts.start(request, tensors, &mut self.cx)?;
        Ok(Handle { op, kind: Kind::Broadcast })
    }

    /// Counts a broadcast that the caller could not start, and tells the peers why.
    pub fn refuse_broadcast(&mut self, request: &BroadcastRequest<'_>, error: &Error) {
        if !self.cx.is_closing {
            self.broadcasts.refuse(request, error, &mut self.cx);
        }
    }

    pub fn skip_broadcast(&mut self, group: &Members) -> bool {
        self.broadcasts.skip(group, &mut self.cx)
    }

    /// Ends a step between us and every peer. Only the first reason counts.
    pub fn end_step(&mut self, step: Step, reason: &str) {
        // Also while closing, which then waits no longer for the step's tensors to be taken.
        if !self.is_closed() && self.cx.ended.check(Some(step), [self.cx.me; 2]).is_ok() {
            let reason = &reason[..reason.floor_char_boundary(limits::TEXT)];
            self.cx
                .links
                .push_to_all(&Frame::EndSteps { steps: step..=step, reason: reason.into() });
            self.handle_end_steps(self.cx.me, step..=step, reason);
        }
    }

    fn handle_end_steps(&mut self, by: Rank, steps: std::ops::RangeInclusive<Step>, reason: &str) {
        self.cx.ended.insert(by, steps.clone(), reason);
        let me = self.cx.me;
        let scope = Scope::Steps(steps.clone());
        let is_affected = |peer| by == me || by == peer;
        let error = |step: Option<Step>| Error::StepEnded {
            step: step.expect("within the scope").number,
            by,
            reason: reason.into(),
        };
        for (_, (inbox, outbox)) in self.mailboxes.0.iter_mut().filter(|(p, _)| is_affected(**p)) {
            inbox.fail(&scope, error, &mut self.receives, &mut self.cx);
            outbox.fail(&scope, error, &mut self.cx);
        }
        self.broadcasts.end_steps(by, &steps, error, &mut self.cx);
        for Live { op, request, futures } in self.requests.extract(steps, is_affected) {
            let inbox = self.mailboxes.inbox(request.peer);
            inbox.revoke(op, error(request.key.step), &mut self.receives, &mut self.cx);
            if futures == 0 {
                inbox.give_up(op, &mut self.receives, &mut self.cx);
            }
        }
    }

    /// Takes the operation's outcome, if it has one. This is the moment of delivery.
    #[inline]
    pub fn collect(&mut self, handle: Handle) -> Option<Outcome> {
        let mut outcome = self.cx.ops.collect(handle.op)?;
        match handle.kind {
            Kind::Recv { sender, request } => {
                let inbox = self.mailboxes.inbox(sender);
                outcome.set_tag(inbox.delivered(handle.op, &mut self.receives, &mut self.cx));
                if let Some(id) = request {
                    self.requests.forget(id);
                }
            }
            Kind::Broadcast => self.broadcasts.collected(handle.op, &mut outcome),
            Kind::Lasting
            | Kind::Read(_)
            | Kind::Fetch(_)
            | Kind::Withdraw(_)
            | Kind::Revoke { .. } => {}
        }
        Some(outcome)
    }

    /// The caller's time is up. It must collect the operation all the same if this says so: that is
    /// a read whose owner may have been told that it succeeded.
    pub fn must_collect(&mut self, handle: Handle) -> bool {
        matches!(handle.kind, Kind::Read(number) if !self.regions.silence(number, &self.cx))
    }

    /// The caller will not collect the operation. Returns the memory that can go back at once.
    pub fn give_up(&mut self, Handle { op, kind }: Handle, has_waited: bool) -> Returned {
        let cx = &mut self.cx;
        match kind {
            // It stays for a retry.
            Kind::Recv { request: Some(id), .. } if self.requests.leave(id) => {}
            Kind::Recv { sender, .. } => {
                return self.mailboxes.inbox(sender).give_up(op, &mut self.receives, cx).into();
            }
            Kind::Broadcast => self.broadcasts.give_up(op, has_waited, cx),
            Kind::Lasting => cx.ops.detach(op),
            Kind::Read(number) => {
                cx.ops.detach(op);
                self.regions.silence(number, cx);
            }
            Kind::Fetch(id) => {
                self.versions.give_up(id, cx);
                return match cx.ops.remove(op).map(|outcome| outcome.returned) {
                    Some(Returned::Version(lease)) => Returned::Incomplete(lease.tensors.into()),
                    returned => returned.unwrap_or_default(),
                };
            }
            // The memory is its owner's again from now on, so those who still use it must fail.
            Kind::Withdraw(id) => {
                cx.ops.detach(op);
                self.versions.release(id, cx);
            }
            Kind::Revoke { region } => {
                cx.ops.detach(op);
                self.regions.cut_off(region, cx);
            }
        }
        Returned::None
    }

    /// The operations that have finished since the last call.
    pub fn drain_finished(&mut self) -> impl Iterator<Item = OpId> {
        self.cx.ops.finished.drain(..)
    }

    /// Whether bulk data may be moving. A rail can be busy with it and have no event to show.
    pub fn has_transfers(&self) -> bool {
        self.cx.transfers.are_moving()
    }

    /// When [`Self::flush`] is next due, if no event comes.
    pub fn deadline(&self, now: Duration) -> Duration {
        if self.has_jobs() {
            return now;
        }
        let is_polling = self.cx.transfers.is_refused || self.closing.is_lingering();
        let deadline = self.cx.links.deadline();
        if is_polling { deadline.min(now + Transfers::RETRY) } else { deadline }
    }
}
