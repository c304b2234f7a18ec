//! Ranks that broadcast among themselves, and run collectives.

use smol_str::SmolStr;

use super::{JoinRole, Node, Operation, operation};
use crate::{
    Error, Failed, OperationKind, Rank, Result, Subject, Tensor, TensorSet, limits,
    protocol::{Arrays, BroadcastRequest, Matching, Members, Outcome, OwnedKey, Step},
};

/// The future of a broadcast.
pub(super) type Broadcasting = Operation<Result<TensorSet, Failed<TensorSet>>>;

/// Some of a job's ranks, or any nodes that can reach each other, made by [`Node::group`]. A group is known by its name and the processes
/// that have those ranks at the time, so making one takes no communication, and two alike are the
/// same.
#[derive(Clone, Debug)]
pub struct Group {
    pub(super) node: Node,
    pub(super) members: Members,
    pub(crate) label: SmolStr,
}

/// One of a group's processes.
pub(crate) struct GroupMember {
    /// This node's number for it.
    pub rank: Rank,
    pub host: u64,
    pub incarnation: u64,
}

impl GroupMember {
    /// In an order that is the same for all of them. Within a job, it is that of their ranks.
    pub fn all(members: &Members) -> Vec<Self> {
        let members = members.in_common_order().into_iter();
        members
            .map(|(rank, it)| Self { rank, host: it.host, incarnation: it.incarnation })
            .collect()
    }
}

impl Node {
    /// The group of `ranks`, in any order, which must include this one.
    ///
    /// It keeps the processes that have those ranks now. After one has been restarted, broadcasts
    /// fail with [`Loss::Replaced`](crate::Loss::Replaced) until every member has made it anew.
    pub fn group(&self, ranks: impl IntoIterator<Item = Rank>) -> Result<Group> {
        self.make_group(None, Vec::from_iter(ranks))
    }

    /// As [`group`](Self::group). Its broadcasts never match those of a group with another name.
    pub fn named_group(&self, name: &str, ranks: impl IntoIterator<Item = Rank>) -> Result<Group> {
        self.make_group(Some(name), Vec::from_iter(ranks))
    }

    fn make_group(&self, name: Option<&str>, ranks: Vec<Rank>) -> Result<Group> {
        let members = self.driver().try_call(|engine, _| engine.group(name, ranks))?;
        Ok(Group::new(self, members))
    }

    /// The group that another member has made, from its [`handle`](Group::handle). This node need
    /// not know the other members: it is connected to those that a broadcast needs.
    pub fn join_group(&self, handle: &[u8]) -> Result<Group> {
        let members = self.driver().try_call(|engine, _| engine.join_group(handle))?;
        Ok(Group::new(self, members))
    }

    /// The group of the processes that started the job, in which [`broadcast`](Self::broadcast) is.
    pub fn world(&self) -> Result<Group> {
        match &self.0.role {
            JoinRole::Founder(founders) => Ok(Group::new(self, founders.clone())),
            JoinRole::Latecomer => {
                Err(Error::Invalid("a rank that joined late can broadcast only in a group".into()))
            }
            JoinRole::Alone => {
                Err(Error::Invalid("a node with no job can broadcast only in a group".into()))
            }
        }
    }

    /// Gives every rank the tensors of `root`. Every rank that started the job must call
    /// this, and calls match by the order in which they were started, whether or not they fail.
    ///
    /// The root passes its tensors, and gets them back when all ranks have reported. The others
    /// pass `None` for new ones, or their own to fill, and get them back in the root's order.
    /// Their own need the root's names and element types. A shape may differ only by merging
    /// neighbouring axes, or by axes of length 1. Flat raw bytes fit anything of their size.
    ///
    /// A rank that is lost or mismatched holds up no other. It alone fails, and the root gets
    /// [`Error::Incomplete`]. If a read from a lost rank could still land in a receiver's tensor,
    /// that stays in quarantine and the receiver gets a copy.
    ///
    /// Dropping the operation does not stop it, since other ranks count on this one. If it had
    /// been waited for, as with a timeout, the next call fails with [`Error::BroadcastGivenUp`]
    /// until this one is [resumed](Group::resume_broadcast) or [skipped](Group::skip_broadcast)
    /// in the [`world`](Self::world).
    pub fn broadcast(&self, root: Rank, tensors: impl Into<Option<TensorSet>>) -> Broadcasting {
        self.broadcast_in_world(Matching::Next, root, tensors.into())
    }

    /// As [`broadcast`](Self::broadcast), but it matches the calls with the same `step`, in any
    /// order. A group has one broadcast for each step, and [`abort_step`](Self::abort_step) ends it.
    ///
    /// After a timeout, or dropping an operation that was waited for, repeat the call to resume
    /// it. A root goes on with the tensors that it first gave. Once a new broadcast has started in
    /// the group, only the two steps that were last given up can be resumed.
    pub fn broadcast_step(
        &self,
        step: u64,
        root: Rank,
        tensors: impl Into<Option<TensorSet>>,
    ) -> Broadcasting {
        self.broadcast_in_world(Matching::Step(step), root, tensors.into())
    }

    fn broadcast_in_world(
        &self,
        matching: Matching,
        root: Rank,
        tensors: Option<TensorSet>,
    ) -> Broadcasting {
        match self.world() {
            Ok(world) => world.start(matching, root, tensors, Arrays::default()),
            Err(error) => Operation::new(
                self,
                subject(matching, root),
                Err(Outcome::failed(error, tensors)),
                operation::set,
            ),
        }
    }
}

impl Group {
    fn new(node: &Node, members: Members) -> Self {
        Self { node: node.clone(), members, label: SmolStr::default() }
    }

    /// What another member needs in order to [make this group](Node::join_group).
    pub fn handle(&self) -> Result<Vec<u8>> {
        let secret = self.node.driver().tell(|engine| engine.roster().secret.clone())?;
        Ok(self.members.handle(&secret))
    }

    /// This node's numbers for the group's members, in order.
    pub fn ranks(&self) -> &[Rank] {
        &self.members.ranks
    }

    pub(crate) fn node(&self) -> &Node {
        &self.node
    }

    pub(crate) fn members(&self) -> Vec<GroupMember> {
        GroupMember::all(&self.members)
    }

    /// An internal step that is new, and the same in each member's n-th call.
    pub(crate) fn next_step(&self) -> Result<u64> {
        self.node.check()?;
        let (group, mut turns) = (self.members.digest(), self.node.0.turns.lock());
        let groups = turns.len() + usize::from(!turns.contains_key(&group));
        Error::check_limit(groups, limits::GROUPS, "groups with collectives")?;
        let turn = turns.entry(group).or_default();
        *turn += 1;
        Ok(group.wrapping_add(*turn))
    }

    /// As [`Node::broadcast`], among this group's ranks. `root` is this node's number for it.
    pub fn broadcast(&self, root: Rank, tensors: impl Into<Option<TensorSet>>) -> Broadcasting {
        self.start(Matching::Next, root, tensors.into(), Arrays::default())
    }

    /// As [`Node::broadcast_step`], among this group's ranks.
    pub fn broadcast_step(
        &self,
        step: u64,
        root: Rank,
        tensors: impl Into<Option<TensorSet>>,
    ) -> Broadcasting {
        self.start(Matching::Step(step), root, tensors.into(), Arrays::default())
    }

    /// Takes up the earliest [`broadcast`](Self::broadcast) that was given up, or starts the next
    /// if there is none. A root goes on with the tensors that it first gave.
    pub fn resume_broadcast(
        &self,
        root: Rank,
        tensors: impl Into<Option<TensorSet>>,
    ) -> Broadcasting {
        self.start(Matching::Resume, root, tensors.into(), Arrays::default())
    }

    /// Does without the result of the earliest [`broadcast`](Self::broadcast) that was given up,
    /// and says whether there was one. It still goes on for the other ranks.
    pub fn skip_broadcast(&self) -> Result<bool> {
        self.node.driver().tell(|engine| engine.skip_broadcast(&self.members))
    }

    pub(super) fn start(
        &self,
        matching: Matching,
        root: Rank,
        mut tensors: Option<TensorSet>,
        arrays: Arrays,
    ) -> Broadcasting {
        let request = BroadcastRequest { group: &self.members, matching, root, arrays };
        let all = tensors.iter().flat_map(TensorSet::iter).map(|(_, tensor)| tensor);
        let ordered = Tensor::order_after_callers(all);
        let started = self.node.driver().try_call(|engine, _| {
            ordered.inspect_err(|error| engine.refuse_broadcast(&request, error))?;
            engine.broadcast(request, &mut tensors)
        });
        let started = started.map_err(|error| Outcome::failed(error, tensors));
        Operation::new(&self.node, subject(matching, root), started, operation::set)
    }
}

fn subject(matching: Matching, root: Rank) -> Subject {
    let step = if let Matching::Step(step) = matching { Some(Step::callers(step)) } else { None };
    Subject::keyed(OperationKind::Broadcast, root, OwnedKey { step, name: "".into() })
}
