//! One member's part in one collective: its messages, and how the others hear that it has failed.
//!
//! Each collective has an internal step of its own. A member that cannot go on ends that step, which
//! fails whatever the others wait for from it. They end the step in turn, with the same reason.

use smol_str::SmolStr;

use super::transport::{Started, Transport};
use crate::{DType, Error, Group, Loss, Rank, Result, Tensor, node::GroupMember};

/// Long beside the cost of waking a peer. Shorter pieces would fit the cache better, but are slower.
const PIECE_LEN: usize = 4 << 20;

pub(crate) struct Session {
    pub(super) transport: Box<dyn Transport>,
    pub(super) members: Vec<GroupMember>,
    /// Our index among them.
    pub(super) me: usize,
    /// The most bytes in one send.
    pub(super) piece_len: usize,
    /// See [`Group::labelled`].
    pub(super) label: SmolStr,
    step: u64,
    is_over: bool,
}

impl Session {
    /// Takes this member's next turn in the group.
    pub fn open(group: &Group) -> Result<Self> {
        let (node, step, members) = (group.node(), group.next_step()?, group.members());
        let mut session = Self::new(Box::new(node.clone()), node.rank(), members, step, PIECE_LEN);
        session.label.clone_from(&group.label);
        Ok(session)
    }

    pub fn new(
        transport: Box<dyn Transport>,
        rank: Rank,
        members: Vec<GroupMember>,
        step: u64,
        piece_len: usize,
    ) -> Self {
        let me = members.iter().position(|it| it.rank == rank).expect("a node is in its groups");
        Self { transport, members, me, piece_len, label: SmolStr::default(), step, is_over: false }
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub fn scratch(&self, len: usize) -> Result<Tensor> {
        self.transport.alloc(DType::U8, &[len])
    }

    pub fn send(&self, to: usize, key: &str, tensor: &Tensor) -> Result<Started<()>> {
        let send = self.transport.send(self.members[to].rank, self.step, key, tensor);
        self.check_not_replaced(to).map(|()| send)
    }

    pub fn recv(&self, from: usize, key: &str, into: Option<Tensor>) -> Result<Started<Tensor>> {
        let receive = self.transport.recv(self.members[from].rank, self.step, key, into);
        self.check_not_replaced(from).map(|()| receive)
    }

    /// Fails unless a tensor from that member has the length that we have agreed on.
    pub fn check_len(&self, from: usize, tensor: Tensor, len: usize) -> Result<Tensor> {
        if tensor.byte_len() == len { Ok(tensor) } else { Err(self.violation(from)) }
    }

    pub fn violation(&self, by: usize) -> Error {
        Error::lost(self.members[by].rank, Loss::Protocol("a bad message of a collective"))
    }

    /// A process that has taken a member's rank would never take part. If one comes after this
    /// check, the operation that we have started fails by itself.
    fn check_not_replaced(&self, index: usize) -> Result<()> {
        let GroupMember { rank, incarnation, .. } = self.members[index];
        match self.transport.incarnation_of(rank) {
            Some(current) if current != incarnation => Err(Error::lost(rank, Loss::Replaced)),
            _ => Ok(()),
        }
    }

    /// Says that no member waits for another any more.
    pub fn finish(&mut self) {
        self.is_over = true;
    }

    /// Ends our part with its `result`, and returns what our caller should hear of that.
    pub fn conclude<T>(mut self, result: Result<T>) -> Result<T> {
        let value = result.map_err(|error| self.fail(error))?;
        self.finish();
        Ok(value)
    }

    /// Tells the others of an error, and returns what our caller should hear of it.
    pub fn fail(&mut self, error: Error) -> Error {
        let lost = match &error {
            Error::StepEnded { by, reason, .. } => {
                self.abort(reason);
                return self.explain(reason, *by).unwrap_or(error);
            }
            Error::PeerLost { peer, .. } => self.members.iter().position(|it| it.rank == *peer),
            _ => None,
        };
        match lost {
            Some(index) => self.abort(&format!("{index} lost")),
            None => self.abort(&format!("{} failed: {error}", self.me)),
        }
        error
    }

    /// The error that another member's reason stands for. Members have an index in common, whereas
    /// their numbers for each other may differ.
    fn explain(&self, reason: &str, by: Rank) -> Option<Error> {
        let (index, what) = reason.split_once(' ')?;
        let peer = self.members.get(index.parse::<usize>().ok()?)?.rank;
        Some(match what.strip_prefix("failed: ") {
            Some(reason) => Error::PeerFailed { peer, reason: reason.into(), during: None },
            None if peer == self.members[self.me].rank => Error::lost(by, Loss::GaveUp),
            None => {
                Error::lost(peer, Loss::Disconnected(format!("rank {by} says that it is lost")))
            }
        })
    }

    fn abort(&mut self, reason: &str) {
        if !std::mem::replace(&mut self.is_over, true) {
            self.transport.abort_step(self.step, reason);
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if !self.is_over {
            self.abort(&format!("{} failed: it has given the collective up", self.me));
        }
    }
}
