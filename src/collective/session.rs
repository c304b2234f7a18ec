//! One member's part in one collective: its messages, and how the others hear that it has failed.
//!
//! Each collective has an internal step of its own. A member that cannot go on ends that step, which
//! fails whatever the others wait for from it. They end the step in turn, with the same reason.

use crate::{DType, Error, Group, Key, Loss, Node, Operation, Result, Tensor, node::GroupMember};

pub(super) struct Session {
    pub node: Node,
    pub members: Vec<GroupMember>,
    /// Our index among them.
    pub me: usize,
    step: u64,
    is_over: bool,
}

impl Session {
    /// Takes this member's next turn in the group.
    pub fn open(group: &Group) -> Result<Self> {
        let (node, step, members) = (group.node().clone(), group.next_step()?, group.members());
        let me = members.iter().position(|member| member.rank == node.rank());
        Ok(Self { me: me.expect("a node is in its groups"), node, members, step, is_over: false })
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub fn scratch(&self, len: usize) -> Result<Tensor> {
        self.node.alloc_unfilled(DType::U8, &[len])
    }

    pub fn send(&self, to: usize, key: &str, tensor: &Tensor) -> Result<Operation<Result<()>>> {
        let send = self.node.send(self.members[to].rank, self.key(key), tensor);
        self.check_not_replaced(to).map(|()| send)
    }

    pub fn recv(&self, from: usize, key: &str) -> Result<Operation<Result<Tensor>>> {
        let receive = self.node.recv(self.members[from].rank, self.key(key));
        self.check_not_replaced(from).map(|()| receive)
    }

    /// Fails unless a tensor from that member has the length that we have agreed on.
    pub fn check_len(&self, from: usize, tensor: Tensor, len: usize) -> Result<Tensor> {
        if tensor.byte_len() == len { Ok(tensor) } else { Err(self.violation(from)) }
    }

    pub fn violation(&self, by: usize) -> Error {
        Error::lost(self.members[by].rank, Loss::Protocol("a bad message of a collective"))
    }

    fn key(&self, name: &str) -> Key {
        Key::from(name).in_internal_step(self.step)
    }

    /// A process that has taken a member's rank would never take part. If one comes after this
    /// check, the operation that we have started fails by itself.
    fn check_not_replaced(&self, index: usize) -> Result<()> {
        let GroupMember { rank, incarnation, .. } = self.members[index];
        match self.node.incarnation_of(rank) {
            Some(current) if current != incarnation => Err(Error::lost(rank, Loss::Replaced)),
            _ => Ok(()),
        }
    }

    /// Says that no member waits for another any more.
    pub fn finish(&mut self) {
        self.is_over = true;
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
    fn explain(&self, reason: &str, by: crate::Rank) -> Option<Error> {
        let (index, what) = reason.split_once(' ')?;
        let peer = self.members.get(index.parse::<usize>().ok()?)?.rank;
        Some(match what.strip_prefix("failed: ") {
            Some(reason) => Error::PeerFailed { peer, reason: reason.into(), during: None },
            None if peer == self.node.rank() => Error::lost(by, Loss::GaveUp),
            None => {
                Error::lost(peer, Loss::Disconnected(format!("rank {by} says that it is lost")))
            }
        })
    }

    fn abort(&mut self, reason: &str) {
        if !std::mem::replace(&mut self.is_over, true) {
            self.node.abort_internal_step(self.step, reason);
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
