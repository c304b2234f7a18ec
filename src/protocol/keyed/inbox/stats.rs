//! What an inbox waits for, and what waits in it.

use super::Inbox;
use crate::{
    OperationKind, Unread, Waiting,
    protocol::{Context, Step},
};

impl Inbox {
    pub fn waits(&self, cx: &Context) -> impl Iterator<Item = Waiting> {
        let waiting = |op| Waiting::new(op, OperationKind::Recv, [self.peer]);
        let arriving = self.arriving.iter().filter_map(move |(&number, arriving)| {
            let progress = cx.transfers.progress(self.transfer(number));
            let waiting = waiting(arriving.recv.as_ref()?.op);
            Some(waiting.under(&arriving.key.name, arriving.key.step).with(progress))
        });
        let posted = self.posted.iter();
        posted.map(move |(name, step, recv)| waiting(recv.op).under(name, step)).chain(arriving)
    }

    pub fn unread(&self) -> Vec<Unread> {
        let mut unread: Vec<Unread> = Vec::new();
        let entries = self.unexpected.iter();
        for (key, step, _) in entries.filter(|(_, step, _)| !step.is_some_and(Step::is_internal)) {
            let step = step.map(|step| step.number);
            if let Some(last) = unread.last_mut().filter(|it| it.key == key && it.step == step) {
                last.tensors += 1;
            } else {
                unread.push(Unread { peer: self.peer, key: key.into(), step, tensors: 1 });
            }
        }
        unread
    }
}
