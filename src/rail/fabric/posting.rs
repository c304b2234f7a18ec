//! Posts messages, and finds the endpoint from which any post goes.

use ofi::{Endpoint, Peer};
use slotmap::Key;

use super::{FabricRail, Operation, connection::Connection, senders::Senders};
use crate::rail::{Port, Refusal, Traffic, reopen::SenderId};

/// Where a send or read has gone, and from which sender if the rail has any.
#[derive(Clone, Copy)]
pub(super) struct Post {
    pub port: Port,
    pub sender: Option<SenderId>,
}

/// An endpoint to post from, and its number for the peer.
pub(super) struct Target<'a> {
    pub endpoint: &'a mut Endpoint,
    pub peer: Peer,
    pub sender: Option<SenderId>,
}

impl<'a> Target<'a> {
    /// It takes the rail's fields one by one, so that the caller can go on using the others.
    pub fn find(
        endpoint: &'a mut Endpoint,
        senders: &'a mut Option<Senders>,
        connection: &Connection,
        wanted: Post,
    ) -> Result<Self, Refusal> {
        if let Some(senders) = senders {
            return senders.target(wanted.port, wanted.sender);
        }
        let peer = connection.peer.expect("a rail without senders adds each peer to its endpoint");
        Ok(Self { endpoint, peer, sender: None })
    }
}

impl FabricRail {
    /// Sends from `sender`, if one is given. A short message is injected, which spares a completion,
    /// and over tcp two system calls. That hides a failure, which the link finds by itself.
    pub(super) fn post_send(
        &mut self,
        port: Port,
        sender: Option<SenderId>,
        message: &[u8],
    ) -> Result<(), Refusal> {
        let connection = &mut self.connections[port.0 as usize];
        let Target { endpoint, peer, sender } =
            Target::find(&mut self.endpoint, &mut self.senders, connection, Post { port, sender })?;
        connection.admit(Traffic::Send, endpoint.room())?;
        if sender.is_none() && message.len() <= self.max_inject && connection.is_idle() {
            // SAFETY: the peer is this endpoint's.
            let answer = unsafe { endpoint.inject(peer, message) };
            return connection.posted(None, answer, &mut self.blocked);
        }
        let slot = self.slots.take_filled(message).ok_or_else(|| connection.refuse_for_now())?;
        let from = self.slots.local(&slot, message.len());
        let post = Post { port, sender };
        let key = self.operations.insert(Operation::Send(post, slot));
        // SAFETY: the peer is this endpoint's, and the table keeps the slot until the send is over.
        let answer = unsafe { endpoint.send(peer, from, key.data().as_ffi()) };
        if let Err(refusal) = connection.posted(Some(Traffic::Send), answer, &mut self.blocked) {
            self.release(key);
            return Err(refusal);
        }
        self.note_post(post, Traffic::Send);
        Ok(())
    }

    pub(super) fn note_post(&mut self, post: Post, traffic: Traffic) {
        if let (Some(senders), Some(id)) = (&mut self.senders, post.sender) {
            senders.reopener.handle_post(id, post.port, traffic);
        }
    }
}
