//! How a receive's claim ends: its caller collects the tensor, or gives up and leaves it to the next.

use super::{Arriving, Body, Inbox, Place, Receives, Stage, Unexpected};
use crate::{
    Tensor,
    protocol::{Context, OpId, Outcome, Returned, keyed::outbox::cost, wire::key::OwnedKey},
};

impl Inbox {
    /// The caller has collected the outcome, so its tensor is delivered. Returns the sender's tag.
    #[inline]
    pub fn delivered(&mut self, op: OpId, receives: &mut Receives, cx: &mut Context) -> u8 {
        let Some(Place { key, ticket, stage: Stage::Finished(info) }) = &receives.places.remove(op)
        else {
            return 0;
        };
        self.return_credit(*ticket, cost(key.as_ref(), info), cx);
        info.tag()
    }

    /// Finishes the receive `op` with a tensor that was delivered, and comes before all others.
    pub fn put_back(
        &mut self,
        op: OpId,
        key: &OwnedKey,
        tensor: Tensor,
        receives: &mut Receives,
        cx: &mut Context,
    ) {
        self.lowest_ticket -= 1;
        let stage = Stage::Finished(tensor.info().clone());
        receives.places.insert(op, Place { key: key.clone(), ticket: self.lowest_ticket, stage });
        cx.ops.finish(op, Outcome::ok(Some(tensor)));
    }

    /// Undoes a receive, and returns its own tensor if that has not been used.
    pub fn give_up(
        &mut self,
        op: OpId,
        receives: &mut Receives,
        cx: &mut Context,
    ) -> Option<Tensor> {
        if let Some(Place { key, ticket, stage: Stage::Posted }) = receives.places.get(op)
            && let Some(recv) = self.posted.remove(key, *ticket)
        {
            self.withdraw(&recv, receives, cx);
            receives.places.remove(op);
            cx.ops.remove(op);
            return recv.into;
        }
        let (tensor, unused) = match cx.ops.remove(op).map(Outcome::unpack) {
            Some((_, Returned::Pair(tensor, into))) => (Some(Ok(tensor)), Some(into)),
            Some((Ok(()), Returned::Tensor(tensor))) => (Some(Ok(tensor)), None),
            Some((Err(error), Returned::Tensor(into))) => (Some(Err(error)), Some(into)),
            Some((result, _)) => (result.err().map(Err), None),
            None => (None, None),
        };
        let Some(Place { key, ticket, stage }) = receives.places.remove(op) else { return unused };
        let (message, unused) = match stage {
            Stage::Arriving { number } => {
                let Arriving { info, recv, .. } = self.arriving.get_mut(&number)?;
                (
                    Unexpected { info: info.clone(), body: Body::Arriving { number } },
                    recv.take()?.into,
                )
            }
            Stage::Finished(info) => (Unexpected { info, body: Body::Complete(tensor?) }, unused),
            Stage::Posted => unreachable!("a receive that waits is in its queue"),
        };
        self.place(&key, ticket, message, receives, cx);
        unused
    }
}
