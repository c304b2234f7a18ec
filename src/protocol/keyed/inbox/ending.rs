//! What becomes of an inbox when its sender goes, or a step ends.

use super::{Body, Inbox, Place, Receives, Stage, reject};
use crate::{
    Error, limits,
    protocol::{
        Context, Map, OpId, Step,
        wire::key::{OwnedKey, Scope},
    },
};

impl Inbox {
    pub(super) fn exhausted(&self) -> Option<&Error> {
        self.end.as_ref().filter(|_| !self.is_sender_starved)
    }

    /// The sender is closing: it will send only what already waits there.
    pub fn handle_closing(&mut self, error: Error, receives: &mut Receives, cx: &mut Context) {
        self.end = Some(error);
        self.handle_starved(self.is_sender_starved, receives, cx);
    }

    /// The sender is closing, and has no more of this key.
    pub fn handle_lacks(&mut self, key: &OwnedKey, receives: &mut Receives, cx: &mut Context) {
        while let Some(error) = self.end.clone()
            && let Some((_, recv)) = self.posted.pop(key)
        {
            reject(recv, error, receives, cx);
        }
    }

    /// The sender is gone. What has already come can still be received.
    pub fn handle_loss(&mut self, error: Error, receives: &mut Receives, cx: &mut Context) {
        for message in self.unexpected.values_mut() {
            if matches!(message.body, Body::Offered { .. }) {
                message.body = Body::Complete(Err(error.clone()));
            }
        }
        self.offers = Map::default();
        self.end = Some(error);
        self.handle_starved(false, receives, cx);
    }

    /// A new process has the lost sender's rank. What the old one left comes first.
    pub fn renew(&mut self) {
        self.inherited = self.next_ticket;
        self.unreturned_credit = 0;
        self.end = None;
        self.credit = limits::CREDIT as isize;
    }

    pub(super) fn fail_posted(
        &mut self,
        scope: &Scope,
        error: impl Fn(Option<Step>) -> Error,
        receives: &mut Receives,
        cx: &mut Context,
    ) {
        for (key, _, recv) in self.posted.extract(scope) {
            self.withdraw(&recv, receives, cx);
            reject(recv, error(key.step), receives, cx);
        }
    }

    /// Fails the unfinished receives in `scope`, and discards the tensors that nobody has claimed.
    pub fn fail(
        &mut self,
        scope: &Scope,
        error: impl Fn(Option<Step>) -> Error,
        receives: &mut Receives,
        cx: &mut Context,
    ) {
        self.fail_posted(scope, &error, receives, cx);
        for (key, ticket, message) in self.unexpected.extract(scope) {
            self.discard(&key, ticket, message, cx);
        }
        let steps = self.arriving.iter().map(|(&number, arriving)| (number, arriving.key.step));
        for (number, step) in Vec::from_iter(steps.filter(|(_, step)| scope.contains(*step))) {
            self.handle_arrived(number, Err(error(step)), receives, cx);
        }
    }

    /// Fails a finished receive that has not been collected, and frees its tensor.
    pub fn revoke(&mut self, op: OpId, error: Error, receives: &mut Receives, cx: &mut Context) {
        if matches!(receives.places.get(op), Some(Place { stage: Stage::Finished(_), .. })) {
            self.delivered(op, receives, cx);
            cx.ops.overrule(op, error);
        }
    }
}
