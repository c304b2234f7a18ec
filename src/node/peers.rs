//! Peers that come and go.

use std::net::{SocketAddr, TcpListener};

use super::{Node, Operation, RegionHandle, operation};
use crate::{Error, OperationKind, Rank, Result, Subject, join, protocol::News};

/// Any node can connect to any other that has the same token, whatever their jobs. Each then has its
/// own number for the other, which goes wherever a rank does.
///
/// ```no_run
/// # async fn example(address: &[u8]) -> railcast::Result<()> {
/// let node = railcast::start().await?;
/// let peer = node.connect(address)?;
/// node.send(peer, "request", &railcast::Tensor::scalar(7u64)).await?;
/// node.disconnect(peer).await
/// # }
/// ```
impl Node {
    /// What another node needs in order to [`connect`](Self::connect) to this one. It is of no use
    /// without the token.
    pub fn address(&self) -> Vec<u8> {
        self.0.address.to_vec()
    }

    /// Makes the node with that [`address`](Self::address) a peer, and returns this node's number for
    /// it. The bytes of a [region's handle](RegionHandle::to_bytes) will do too.
    ///
    /// The other node learns of it from [`next_arrival`](Self::next_arrival). Nothing need wait for
    /// that: if it cannot be reached, operations on it fail with [`Error::PeerLost`].
    ///
    /// A peer that is connected already keeps its number. One that was lost or disconnected gets a
    /// new one, unless it has a rank in this node's job.
    pub fn connect(&self, address: &[u8]) -> Result<Rank> {
        let handle = RegionHandle::from_bytes(address);
        let address = handle.as_ref().map_or(address, |handle| &handle.0.owner.address);
        self.driver().try_call(|engine, _| engine.connect(address))
    }

    /// Waits until a peer that this node has [connected](Self::connect) to has answered. Dropping
    /// the operation has no effect.
    pub fn connected(&self, peer: Rank) -> Operation<Result<()>> {
        let started = self.driver().try_call(|engine, _| engine.wait_for_answer(peer));
        Operation::new(self, Subject::of(OperationKind::Connect, peer), started, operation::nothing)
    }

    /// Connects to the node that [listens](Self::listen) at `host:port`, or to the rank 0 there, and
    /// waits for its answer. If nobody listens yet, it tries for up to the join timeout.
    ///
    /// It needs a tokio runtime with I/O and time. Dropping the future may leave the two connected.
    pub async fn connect_to(&self, addr: &str) -> Result<Rank> {
        let member = tokio::select! {
            biased;
            error = self.end() => return Err(error),
            member = join::look_up(addr, &self.0.settings) => member?,
        };
        let peer = self.driver().try_call(|engine, _| engine.connect_to(member))?;
        self.connected(peer).await?;
        Ok(peer)
    }

    /// Lets nodes [connect to](Self::connect_to) this one at `host:port` until it closes, and returns
    /// where it listens. Port 0 is any that is free. Beyond loopback it needs a token.
    pub async fn listen(&self, addr: &str) -> Result<SocketAddr> {
        self.check()?;
        self.listen_on(join::bind(addr, &self.0.settings).await?)
    }

    pub(super) fn listen_on(&self, listener: TcpListener) -> Result<SocketAddr> {
        let at = listener.local_addr().map_err(|error| Error::os("listen", error))?;
        self.driver().keep(join::answer_look_ups(listener, &self.0.member, &self.0.settings)?)?;
        *self.0.listening.lock() = Some(at);
        Ok(at)
    }

    /// Where this node last began to [listen](Self::listen), if anywhere.
    pub fn listening_at(&self) -> Option<SocketAddr> {
        *self.0.listening.lock()
    }

    /// Parts from `peer`, and frees all that is held for it, its unreceived tensors too. Pending
    /// operations that need it fail with [`Error::PeerLost`], at both ends.
    ///
    /// It completes when the peer holds the tensors whose sends had completed, and fails if the peer
    /// is lost before. Dropping the operation does not stop it.
    pub fn disconnect(&self, peer: Rank) -> Operation<Result<()>> {
        let started = self.driver().try_call(|engine, _| engine.disconnect(peer));
        Operation::new(
            self,
            Subject::of(OperationKind::Disconnect, peer),
            started,
            operation::nothing,
        )
    }

    /// Waits for the next node to connect to this one, or to join its
    /// [elastic](crate::Config::elastic) job, and returns this node's number for it.
    ///
    /// Arrivals queue up until they are asked for, and dropping the future loses none.
    pub async fn next_arrival(&self) -> Result<Rank> {
        self.next_news(News::Arrival).await
    }

    /// Waits for the next peer to leave, disconnect or be lost, and returns its number. A peer that
    /// this node has disconnected, or that has never answered, does not count.
    ///
    /// From the first call on, all ranks of the job are
    /// watched, and not only those in use.
    ///
    /// Departures queue up until they are asked for, and dropping the future loses none.
    pub async fn next_departure(&self) -> Result<Rank> {
        self.next_news(News::Departure).await
    }

    /// Waits until this node is closing.
    async fn end(&self) -> Error {
        if let Err(error) = self.check() {
            return error;
        }
        let mut changes = self.driver().changes.subscribe();
        loop {
            if let Err(error) = self.driver().try_call(|engine, _| engine.check_open()) {
                return error;
            }
            changes.changed().await.expect("the node has a sender");
        }
    }

    async fn next_news(&self, news: News) -> Result<Rank> {
        self.check()?;
        let mut changes = self.driver().changes.subscribe();
        loop {
            if let Some(peer) = self.driver().try_call(|engine, _| engine.next_news(news))? {
                return Ok(peer);
            }
            changes.changed().await.expect("the node has a sender");
        }
    }
}
