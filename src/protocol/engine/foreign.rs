//! For callers that cannot hand their memory over, and whose calls can be interrupted anywhere.

use super::{Engine, Handle, Kind};
use crate::{
    Error, Rank, Result, Tensor, TensorSet,
    protocol::{Loan, OpId, OwnedKey, Receipt, keyed::requests::Request, wire::frame::TransferId},
    tensor::Payload,
};

impl Engine {
    /// The caller's memory that the operation has yet to finish sending.
    pub fn lent(&mut self, op: OpId) -> Option<Payload> {
        let Loan { transfer, receiver } = *self.cx.loans.get(op)?;
        if !self.cx.ops.is_running(op) {
            return None;
        }
        if let (TransferId::Tensor { number, .. }, Some(peer)) = (transfer, receiver)
            && let Some(tensor) = self.mailboxes.outbox(peer).waiting_tensor(number)
        {
            return Some(Payload::source(vec![tensor.clone()]));
        }
        self.cx.transfers.payload(transfer).and_then(Payload::share)
    }

    /// Has the operation go on from a `copy` of what it was [`lent`](Self::lent), or else fail.
    pub fn end_loan(&mut self, op: OpId, copy: Result<Tensor>) {
        let Some(Loan { transfer, receiver }) = self.cx.loans.remove(op) else { return };
        let cx = &mut self.cx;
        if !cx.ops.is_running(op) {
            return;
        }
        cx.ops.drop_set(op);
        match (transfer, receiver, copy) {
            (TransferId::Tensor { number, .. }, Some(peer), copy) => {
                self.mailboxes.outbox(peer).end_loan(number, copy, cx);
            }
            (_, _, Ok(copy)) => cx.transfers.move_source(transfer, copy, &mut cx.links),
            (TransferId::Broadcast { id, .. }, _, Err(error)) => {
                self.broadcasts.abort(id, error, cx)
            }
            (_, _, Err(error)) => self.regions.fail(transfer, error, cx),
        }
    }

    /// The caller has stopped waiting, though it may wait again.
    pub fn interrupt(&mut self, handle: Handle) {
        if let Kind::Broadcast = handle.kind {
            self.broadcasts.interrupt(handle.op);
        }
    }

    pub fn receipt(&self, handle: Handle) -> Option<Receipt> {
        self.broadcasts.receipt(handle.op)
    }

    /// Undoes the collection of a broadcast, as if it had been given up just before.
    pub fn put_back_broadcast(&mut self, receipt: Receipt, result: Result<TensorSet>) {
        if !self.cx.is_closing {
            self.broadcasts.put_back(receipt, result, &mut self.cx);
        }
    }

    /// Undoes the collection of a receive, as if it had been given up just before.
    pub fn put_back(
        &mut self,
        peer: Rank,
        key: &OwnedKey,
        id: Option<u64>,
        tensor: Tensor,
    ) -> Result<(), Error> {
        self.cx.check_open(key.step, peer)?;
        let op = self.cx.ops.start();
        let into = Some(tensor.info().clone());
        self.mailboxes.inbox(peer).put_back(op, key, tensor, &mut self.receives, &mut self.cx);
        if let Some(id) = id {
            self.requests.keep(id, op, Request { peer, key: key.clone(), into });
        }
        self.give_up(Handle { op, kind: Kind::Recv { sender: peer, request: id } }, true);
        Ok(())
    }
}
