//! Leaving the job without losing what was sent.
//!
//! A closing node first says that it will receive no more, so that two nodes never wait for each
//! other to take something. It serves what it has sent until that is taken, says goodbye, and is
//! closed when every peer has acknowledged that, or is lost.

use super::{Engine, Handle};
use crate::{
    Error, OperationKind, Waiting,
    protocol::{
        OpId, Wire,
        wire::{frame::Frame, key::Scope},
    },
};

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    #[default]
    Open,
    Serving,
    SaidGoodbye,
    /// Our last acknowledgements are leaving the rails, for which no event comes.
    Lingering,
    Closed,
}

#[derive(Default)]
pub(super) struct Closing {
    phase: Phase,
    is_hurried: bool,
    callers: Vec<OpId>,
}

impl Closing {
    pub fn is_lingering(&self) -> bool {
        self.phase == Phase::Lingering
    }

    /// What we have said so far.
    pub fn frames(&self) -> impl Iterator<Item = Frame> + use<> {
        let closing = (self.phase >= Phase::Serving).then_some(Frame::Closing);
        let bye = (self.phase >= Phase::SaidGoodbye).then_some(Frame::Bye);
        [closing, bye].into_iter().flatten()
    }
}

impl Engine {
    /// Closes once all that we have sent is taken.
    pub fn close(&mut self) -> Handle {
        self.stop_receiving();
        let op = self.cx.ops.start();
        self.closing.callers.push(op);
        op.into()
    }

    /// Closes without waiting for any peer's application. Sends that have completed still arrive.
    pub fn close_now(&mut self) {
        self.stop_receiving();
        self.closing.is_hurried = true;
        for (_, outbox) in self.mailboxes.0.values_mut() {
            outbox.fail(&Scope::Everything, |_| Error::Closed, &mut self.cx);
        }
        self.broadcasts.close(true, &mut self.cx);
    }

    /// The peers that have yet to acknowledge our frames. Untaken sends are reported as sends.
    pub(super) fn closing_waits(&self) -> impl Iterator<Item = Waiting> {
        self.closing.callers.iter().map(|&op| {
            let unflushed = self.cx.links.by_peer().filter(|(_, link)| !link.is_flushed());
            Waiting::new(op, OperationKind::Close, unflushed.map(|(peer, _)| peer))
        })
    }

    pub fn is_closed(&self) -> bool {
        self.closing.phase == Phase::Closed
    }

    fn stop_receiving(&mut self) {
        if self.closing.phase == Phase::Open {
            self.react();
            self.closing.phase = Phase::Serving;
            self.cx.is_closing = true;
            self.news.note_change();
            self.cx.links.push_to_all(&Frame::Closing);
            for (inbox, outbox) in self.mailboxes.0.values_mut() {
                outbox.refuse_requests(&mut self.cx);
                inbox.fail(&Scope::Everything, |_| Error::Closed, &mut self.receives, &mut self.cx);
            }
            self.broadcasts.close(false, &mut self.cx);
            self.regions.close(&mut self.cx);
            self.versions.close(&mut self.cx);
        }
    }

    #[cold]
    pub(super) fn say_goodbye(&mut self) {
        let has_waiting = || self.mailboxes.0.values().any(|(_, outbox)| outbox.has_waiting());
        if self.closing.phase == Phase::Serving
            && (self.closing.is_hurried || (self.cx.transfers.is_empty() && !has_waiting()))
        {
            self.closing.phase = Phase::SaidGoodbye;
            self.cx.links.push_to_all(&Frame::Bye);
        }
    }

    #[cold]
    pub(super) fn finish_closing(&mut self, wire: &impl Wire) {
        let closing = &mut self.closing;
        let links = &self.cx.links;
        if closing.phase == Phase::SaidGoodbye && links.iter().all(|link| link.is_flushed()) {
            closing.phase = Phase::Lingering;
        }
        if closing.phase == Phase::Lingering && !links.iter().any(|link| link.is_lingering(wire)) {
            closing.phase = Phase::Closed;
        }
        if closing.phase == Phase::Closed {
            for op in closing.callers.drain(..) {
                self.cx.ops.finish(op, self.cx.undelivered.check());
            }
        }
    }
}
