//! Receiving from whichever peer sends first.
//!
//! It probes them all, and receives from one. So it never holds a tensor that it may not keep.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};

use super::{Key, Node, Operation, operation};
use crate::{Error, Loss, OperationKind, Rank, Result, Subject, Tensor, protocol::OwnedKey};

/// A [receive from any peer](Node::recv_any) that has started. Await it for the peer and its tensor.
#[must_use = "dropping a receive gives it up"]
pub struct RecvAny {
    future: BoxFuture<'static, Result<(Rank, Tensor)>>,
    subject: Subject,
}

impl RecvAny {
    /// What it is, as a timeout would name it.
    pub fn subject(&self) -> &Subject {
        &self.subject
    }
}

impl Future for RecvAny {
    type Output = Result<(Rank, Tensor)>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.future.as_mut().poll(cx)
    }
}

impl fmt::Debug for RecvAny {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecvAny").field("subject", &self.subject).finish_non_exhaustive()
    }
}

impl Node {
    /// Receives the next tensor that any of `peers` sends under `key`, and says which has. A receive
    /// that names its peer comes first.
    ///
    /// While none has sent anything, it fails if one of them is lost, or if all have left. It makes
    /// progress whether or not it is polled, and dropping it loses nothing.
    pub fn recv_any(&self, peers: impl IntoIterator<Item = Rank>, key: impl Into<Key>) -> RecvAny {
        let (node, peers, Key(key)) = (self.clone(), Vec::from_iter(peers), key.into());
        let subject = Subject::named(OperationKind::Recv, &key.name);
        let matched = self.spawn(Box::pin(async move { node.match_any(peers, &key).await }));
        let future = Box::pin(async {
            let (peer, receive) = matched.await?;
            Ok((peer, receive.await?))
        });
        RecvAny { future, subject }
    }

    async fn match_any(
        &self,
        mut peers: Vec<Rank>,
        key: &OwnedKey,
    ) -> Result<(Rank, Operation<Result<Tensor>>)> {
        let mut failure = Error::Invalid("there is no peer to receive from".into());
        if !peers.is_empty() {
            // Or the first would be served for as long as it keeps sending.
            let first = self.request_id().counter.wrapping_mul(0x9e37_79b9) >> 16;
            let first = first as usize % peers.len();
            peers.rotate_left(first);
        }
        let mut probes = FuturesUnordered::from_iter(peers.iter().map(|&it| self.probe(it, key)));
        while let Some((peer, probed)) = probes.next().await {
            match probed {
                Ok(()) => match self.try_recv(&[peer], key)? {
                    Some(matched) => return Ok(matched),
                    None => probes.push(self.probe(peer, key)),
                },
                Err(error @ Error::PeerLost { cause: Loss::Left, .. }) => failure = error,
                Err(error @ Error::PeerLost { .. }) => {
                    return self.try_recv(&peers, key)?.ok_or(error);
                }
                Err(error) => return Err(error),
            }
        }
        Err(failure)
    }

    fn probe(
        &self,
        peer: Rank,
        key: &OwnedKey,
    ) -> impl Future<Output = (Rank, Result<()>)> + use<> {
        let started = self.driver().try_call(|engine, _| engine.probe_key(peer, key));
        let subject = Subject::keyed(OperationKind::Recv, peer, key.clone());
        let probe = Operation::new(self, subject, started, operation::nothing).untimed();
        async move { (peer, probe.await) }
    }

    /// Receives from the first of `peers` whose tensor is waiting, if any is.
    fn try_recv(
        &self,
        peers: &[Rank],
        key: &OwnedKey,
    ) -> Result<Option<(Rank, Operation<Result<Tensor>>)>> {
        for &peer in peers {
            if let Some(handle) = self.driver().try_call(|engine, _| engine.try_recv(peer, key))? {
                let subject = Subject::keyed(OperationKind::Recv, peer, key.clone());
                let started = Ok::<_, Error>(handle);
                return Ok(Some((
                    peer,
                    Operation::new(self, subject, started, operation::new_tensor),
                )));
            }
        }
        Ok(None)
    }
}
