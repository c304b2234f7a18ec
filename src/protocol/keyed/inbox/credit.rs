//! Credit bounds what an inbox holds. A sender that is out of it is asked for what receives wait for.

use super::{Inbox, Place, PostedRecv, Receives, Stage};
use crate::{
    TensorInfo, limits,
    protocol::{
        Context, OpId,
        keyed::outbox::cost,
        wire::{
            frame::{Frame, Violation},
            key::{KeyRef, Scope},
        },
    },
};

impl Inbox {
    /// About the bytes that it takes to keep the unreceived tensors, if there are any.
    pub fn leftovers(&self) -> Option<usize> {
        let charged = limits::CREDIT.saturating_add_signed(-self.credit);
        let bytes = size_of::<Self>() + charged.saturating_sub(self.unreturned_credit);
        (self.unreceived() > 0).then_some(bytes)
    }

    /// Charges an arrival to its sender's credit, and returns its ticket.
    #[inline]
    pub(super) fn admit(&mut self, key: KeyRef<'_>, info: &TensorInfo) -> Result<u64, Violation> {
        // Each request allows one tensor beyond the credit.
        self.credit -= cost(key, info) as isize;
        self.overdrafts += u64::from(self.credit < 0);
        if self.overdrafts > self.requests_sent {
            return Err("a tensor came beyond its sender's credit");
        }
        Ok(self.ticket())
    }

    /// Credit goes back in batches, unless the sender is waiting for it.
    #[inline]
    pub(super) fn return_credit(&mut self, ticket: u64, credit: usize, cx: &mut Context) {
        if ticket > self.inherited {
            self.unreturned_credit += credit;
        }
        let batch = if self.is_sender_starved { 1 } else { limits::CREDIT / 4 };
        if self.unreturned_credit >= batch {
            self.credit += self.unreturned_credit as isize;
            cx.links.push(self.peer, &Frame::Credit(std::mem::take(&mut self.unreturned_credit)));
        }
    }

    pub fn handle_starved(&mut self, is_starved: bool, receives: &mut Receives, cx: &mut Context) {
        self.is_sender_starved = is_starved;
        if is_starved {
            self.return_credit(0, 0, cx);
            self.request_posted(receives, cx);
        } else if let Some(error) = self.exhausted().cloned() {
            self.fail_posted(&Scope::Everything, |_| error.clone(), receives, cx);
        }
    }

    pub(super) fn request_posted(&mut self, receives: &mut Receives, cx: &mut Context) {
        for op in self.unrequested.drain(..) {
            if let Some(Place { key, ticket, stage: Stage::Posted }) = receives.places.get(op)
                && let Some(recv) = self.posted.get_mut(key, *ticket)
            {
                // Not the receive's own id, which may be older than the sender's ring can vouch
                // for.
                self.requests_sent += 1;
                recv.request = Some(self.requests_sent);
                cx.links
                    .push(self.peer, &Frame::Request { key: key.clone(), id: self.requests_sent });
            }
        }
    }

    /// Asks the sender again for a receive that its caller has retried.
    pub fn retry(&mut self, op: OpId, receives: &mut Receives, cx: &mut Context) {
        if let Some(Place { key, ticket, stage: Stage::Posted }) = receives.places.get(op)
            && let Some(&mut PostedRecv { request: Some(id), .. }) =
                self.posted.get_mut(key, *ticket)
        {
            cx.links.push(self.peer, &Frame::Request { key: key.clone(), id });
        }
    }

    /// Tells the sender that a receive needs no answer any more, if it was asked for one.
    #[inline]
    pub(super) fn withdraw(&self, recv: &PostedRecv, receives: &mut Receives, cx: &mut Context) {
        if let Some(id) = recv.request {
            let key = receives.places[recv.op].key.clone();
            cx.links.push(self.peer, &Frame::Withdraw { key, id });
        }
    }
}
