//! What the network does to the engine, and the engine to the network.

use std::{mem::take, time::Duration};

use super::Engine;
use crate::{
    Error, Loss, Rank, limits,
    protocol::{
        Access, Flush, Job, Refusal, Route, Wire,
        link::{Call, links::LinkEvent},
        transfer::{Notice, Pull},
        wire::{
            eager::Eager,
            frame::{Frame, TransferId, Violation},
            framing::Splitter,
            header::Header,
            key::Scope,
        },
    },
};

impl Engine {
    /// A message has come on one of our rails. It is dropped unless a holder of the token sent it
    /// to us.
    pub fn handle_message(&mut self, rail: u8, message: &[u8]) {
        let Some((header, body)) = Header::decode(message) else { return };
        let (peer, link) = match self.cx.links.open_stamped(header.stamp) {
            Some(found) => found,
            None => {
                self.handle_greeting(rail, header, body);
                let Some(found) = self.cx.links.open_stamped(header.stamp) else { return };
                found
            }
        };
        let route = Route { peer, ours: rail, theirs: header.rail };
        match link.receive(route, header, body) {
            Ok(true) => {
                let has_early = link.incoming.has_early();
                let splitter = take(&mut link.splitter);
                if let Err(violation) = self.handle_stream(peer, body, has_early, splitter) {
                    self.cx.links.lose(peer, Loss::Protocol(violation));
                }
            }
            Ok(false) => {}
            Err(cause) => self.cx.links.lose(peer, cause),
        }
        self.react();
    }

    /// Handles the next piece of a peer's stream, and any that came before their turn.
    #[inline]
    fn handle_stream(
        &mut self,
        peer: Rank,
        piece: &[u8],
        has_early: bool,
        mut splitter: Splitter,
    ) -> Result<(), Violation> {
        splitter.push(piece, |frame| self.handle_bytes(peer, frame))?;
        while has_early && let Some(piece) = self.cx.links.open(peer).incoming.next_piece() {
            splitter.push(&piece, |frame| self.handle_bytes(peer, frame))?;
        }
        self.cx.links.open(peer).splitter = splitter;
        Ok(())
    }

    fn handle_bytes(&mut self, peer: Rank, frame: &[u8]) -> Result<(), Violation> {
        // Each frame must find the consequences of the ones before it.
        self.react();
        if self.cx.links.open(peer).lost.is_some() {
            Ok(())
        } else if Eager::is_one(frame) {
            self.mailboxes.inbox(peer).handle_eager(
                Eager::decode(frame)?,
                &mut self.receives,
                &mut self.cx,
            )
        } else {
            self.handle_frame(peer, frame)
        }
    }

    #[inline(never)]
    fn handle_frame(&mut self, peer: Rank, frame: &[u8]) -> Result<(), Violation> {
        let (mut frame, tail) = Frame::decode(frame)?;
        if !matches!(frame, Frame::Introduce { .. }) {
            self.renumber(peer, &mut frame)?;
        }
        let cx = &mut self.cx;
        let (inbox, outbox) = self.mailboxes.of(peer);
        match frame {
            Frame::Offer { key, info, number, descriptor } => {
                inbox.handle_offer(key, info, number, descriptor, &mut self.receives, cx)?;
            }
            Frame::Starved(is_starved) => inbox.handle_starved(is_starved, &mut self.receives, cx),
            Frame::Lacks { key } => inbox.handle_lacks(&key, &mut self.receives, cx),
            Frame::Credit(credit) => outbox.handle_credit(credit, cx)?,
            Frame::Request { key, id } => outbox.handle_request(key, id, cx)?,
            Frame::Withdraw { key, id } => outbox.handle_withdraw(&key, id),
            Frame::EndSteps { steps, reason } => {
                if steps.is_empty() || reason.len() > limits::TEXT {
                    return Err("a bad end of steps");
                }
                self.handle_end_steps(peer, steps, &reason);
            }

            Frame::Expect { .. }
            | Frame::Decline { .. }
            | Frame::Plan { .. }
            | Frame::Bypass { .. }
            | Frame::Report { .. } => {
                self.broadcasts.handle(peer, frame, tail, cx)?;
            }
            Frame::Access { number, region, is_write, selection } => {
                let access = Access { region, is_write, selection };
                self.regions.handle_access(peer, number, access, cx)?;
            }
            Frame::Version(frame) => self.versions.handle(peer, frame, tail, cx)?,

            Frame::Pull { attempt, range, is_inline } => {
                let may_come = match attempt.id {
                    TransferId::Broadcast { id, .. } => self.broadcasts.may_come(id),
                    TransferId::Tensor { .. } | TransferId::Pages { .. } | TransferId::Chunk(_) => {
                        false
                    }
                };
                let may_come = may_come && !cx.is_closing;
                let pull = Pull { attempt, range, is_inline };
                cx.transfers.handle_pull(peer, pull, may_come, &mut cx.links);
            }
            Frame::Recall { attempt } | Frame::Refuse { attempt } => {
                inbox.forget_descriptor(attempt.id);
                cx.transfers.handle(peer, frame, tail, &mut cx.links)?;
            }
            Frame::Grant { .. }
            | Frame::IpcGrant { .. }
            | Frame::Bytes { .. }
            | Frame::Check { .. }
            | Frame::Confirm { .. }
            | Frame::Done { .. } => cx.transfers.handle(peer, frame, tail, &mut cx.links)?,

            Frame::Introduce { number, member } => {
                self.handle_introduction(peer, number, member)?
            }
            Frame::Connect => {
                cx.links.push(peer, &Frame::Connected);
                self.note_arrival(peer);
            }
            Frame::Connected => cx.links.open(peer).call = Call::Answered,
            Frame::Closing => {
                let error = Error::lost(peer, Loss::Left);
                cx.links.open(peer).is_peer_closing = true;
                outbox.fail(&Scope::Everything, |_| error.clone(), cx);
                self.broadcasts.handle_departure(peer, &error, cx);
                self.versions.handle_departure(peer, &error, cx);
                inbox.handle_closing(error, &mut self.receives, cx);
            }
            Frame::Bye => cx.links.lose(peer, Loss::Left),
        }
        Ok(())
    }

    /// A read has put all its bytes in place. Its rail may have seen that they were still lent.
    pub fn handle_read(&mut self, token: u64, is_confirmed: bool) {
        self.cx.transfers.handle_read(token, is_confirmed, &mut self.cx.links);
        self.react();
    }

    /// A read has failed, and will write no more.
    pub fn handle_read_stopped(&mut self, token: u64) {
        self.cx.transfers.handle_read_stopped(token, &mut self.cx.links);
        self.react();
    }

    #[inline]
    pub fn has_jobs(&self) -> bool {
        self.cx.transfers.has_jobs()
    }

    /// The next job, which must come back through [`Self::handle_job`].
    pub fn poll_job(&mut self) -> Option<Job> {
        self.cx.transfers.poll_job()
    }

    /// Takes back a job. If it has steps left, it waits for another turn.
    pub fn handle_job(&mut self, job: Job) {
        self.cx.transfers.handle_job(job, &mut self.cx.links);
        self.react();
    }

    /// Attempts to connect have gone unanswered for so long. That counts against a peer out of
    /// reach.
    pub fn handle_no_answer(&mut self, peer: Rank, waited: Duration) {
        if let Some(link) = self.cx.links.on_wire(peer)
            && link.lost.is_none()
            && link.paths.up().next().is_none()
        {
            link.silence += waited;
        }
    }

    /// A rail would now refuse this route. The next flush acts on that.
    pub fn handle_trouble(&mut self, route: Route, trouble: Refusal) {
        if let Some(link) = self.cx.links.on_wire(route.peer) {
            link.paths.get(route).refused(trouble);
        }
    }

    /// Passes what links and transfers have to tell on to the operations above them.
    #[inline]
    pub(super) fn react(&mut self) {
        if !self.cx.transfers.notices.is_empty() || !self.cx.links.events.is_empty() {
            self.dispatch();
        }
    }

    #[inline(never)]
    fn dispatch(&mut self) {
        loop {
            // Transfers first: one that was whole before its peer was lost has succeeded.
            if let Some((id, notice)) = self.cx.transfers.notices.pop_front() {
                self.handle_notice(id, notice);
                continue;
            }
            match self.cx.links.events.pop_front() {
                Some(LinkEvent::Opened(peer)) => self.greet(peer),
                Some(LinkEvent::PathFailed(route)) => self.cx.transfers.doubt_reads(route),
                Some(LinkEvent::Lost(peer, cause)) => self.handle_loss(peer, cause),
                None => return,
            }
        }
    }

    /// Tells a new peer what the others have been told.
    fn greet(&mut self, peer: Rank) {
        let (ended, names) =
            (self.cx.ended.frames(self.cx.me), self.versions.frames(peer, &self.cx));
        for frame in Vec::from_iter(ended.chain(names).chain(self.closing.frames())) {
            self.cx.links.push(peer, &frame);
        }
    }

    fn handle_notice(&mut self, id: TransferId, notice: Notice) {
        let cx = &mut self.cx;
        match (id, notice) {
            (TransferId::Broadcast { id, .. }, notice) => {
                self.broadcasts.handle_notice(id, notice, cx)
            }
            (TransferId::Tensor { number, .. }, Notice::ReaderDone { peer, complete }) => {
                self.mailboxes.outbox(peer).handle_taken(number, complete, cx);
            }
            (TransferId::Tensor { sender, number }, Notice::Progress) => {
                self.mailboxes.inbox(sender).handle_arrived(number, Ok(()), &mut self.receives, cx);
            }
            (TransferId::Tensor { number, .. }, Notice::Stranded { peer }) => {
                let error = cx.blame(peer, "withdrew the tensor");
                self.mailboxes.inbox(peer).handle_arrived(
                    number,
                    Err(error),
                    &mut self.receives,
                    cx,
                );
            }
            (TransferId::Tensor { number, .. }, Notice::Downloaded { receiver }) => {
                self.mailboxes.outbox(receiver).handle_downloaded(number, cx);
            }
            (TransferId::Tensor { sender, number }, Notice::Failed(error)) if sender == cx.me => {
                for peer in cx.transfers.partners(id) {
                    self.mailboxes.outbox(peer).fail_send(number, (*error).clone(), cx);
                }
            }
            (TransferId::Tensor { sender, number }, Notice::Failed(error)) => {
                self.mailboxes.inbox(sender).handle_arrived(
                    number,
                    Err(*error),
                    &mut self.receives,
                    cx,
                );
            }
            (TransferId::Tensor { .. }, Notice::Gone) => {}
            (TransferId::Chunk(id), notice) => self.versions.handle_notice(id, notice, cx),
            (TransferId::Pages { .. }, notice) => {
                if let Some(landed) = self.regions.handle_notice(id, notice, cx) {
                    self.finish_batch(landed);
                }
            }
        }
    }

    fn handle_loss(&mut self, peer: Rank, cause: Loss) {
        let cx = &mut self.cx;
        let (inbox, outbox) = self.mailboxes.of(peer);
        let has_left = matches!(cause, Loss::Left | Loss::Dismissed);
        let error = Error::lost(peer, cause);
        if has_left {
            tracing::debug!("{error}")
        } else {
            tracing::info!("{error}")
        }
        if !has_left && cx.links.open(peer).holds_tensors {
            cx.undelivered.note(&error);
        }
        cx.transfers.lose_peer(peer, &mut cx.links);
        outbox.fail(&Scope::Everything, |_| error.clone(), cx);
        self.broadcasts.handle_departure(peer, &error, cx);
        self.versions.handle_departure(peer, &error, cx);
        inbox.handle_loss(error, &mut self.receives, cx);
        self.news.note_departure(peer, cx.links.open(peer).session.peers_tag() != 0);
    }

    /// Does what is due by `now`, and puts all that it can on the wire.
    #[inline]
    pub fn flush(&mut self, now: Duration, flush: Flush, wire: &mut impl Wire) {
        // Most calls find nothing.
        let is_waiting = self.cx.is_closing || !self.callers.is_empty();
        if is_waiting || !self.cx.transfers.are_quiet() || !self.cx.links.are_quiet(now) {
            self.work(now, flush, wire);
        }
    }

    #[inline(never)]
    fn work(&mut self, now: Duration, flush: Flush, wire: &mut impl Wire) {
        if let Some(elapsed) = self.cx.links.tick(now, wire) {
            self.tick(now, elapsed);
        }
        loop {
            self.react();
            self.finish_calls();
            self.cx.links.update_wire(wire);
            self.cx.transfers.advance(now, &mut self.cx.links, wire);
            if self.cx.is_closing {
                self.say_goodbye();
            }
            self.cx.links.transmit(now, flush, wire);
            if self.cx.links.events.is_empty() && self.cx.transfers.notices.is_empty() {
                break;
            }
        }
        if self.cx.is_closing {
            self.finish_closing(wire);
        }
    }

    #[cold]
    fn tick(&mut self, now: Duration, elapsed: Duration) {
        self.cx.transfers.tick(now, elapsed, &mut self.cx.links);
        self.versions.tick(elapsed, &mut self.cx);
        self.sweep_outsiders();
        self.watch_for_stalls(now);
    }
}
