//! Who takes part in a group's broadcasts.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    Error, Loss, Rank, Result,
    digest::digest,
    limits,
    protocol::{Member, Roster, Secret, wire::frame::GroupId},
};

/// The processes of a group. One that takes a member's rank later is not a member.
#[derive(Clone, Debug)]
pub(crate) struct Members {
    pub(super) id: GroupId,
    name: Option<Arc<str>>,
    /// In order.
    pub ranks: Arc<[Rank]>,
    members: Arc<[Arc<Member>]>,
}

impl Members {
    /// Of the nodes that have those numbers in the roster.
    pub fn new(
        roster: &Roster,
        name: Option<&str>,
        ranks: impl IntoIterator<Item = Rank>,
    ) -> Result<Self> {
        Error::check_limit(name.map_or(0, str::len), limits::TEXT, "bytes in a group's name")?;
        let group =
            Self::of(name, ranks.into_iter().map(|rank| (rank, roster.member(rank).clone())));
        if !group.contains(roster.me) {
            return Err(Error::Invalid(format!("rank {} is not in its own group", roster.me)));
        }
        Ok(group)
    }

    pub fn of(name: Option<&str>, members: impl IntoIterator<Item = (Rank, Arc<Member>)>) -> Self {
        let (ranks, members): (Vec<_>, Vec<_>) = BTreeMap::from_iter(members).into_iter().unzip();
        // Other members have other numbers for the same nodes.
        let mut ordered = Vec::from_iter(&members);
        ordered.sort_by_key(|member| member.order());
        let seats = Vec::from_iter(ordered.iter().map(|it| (it.seat.job, it.seat.rank)));
        let incarnations = Vec::from_iter(ordered.iter().map(|it| it.incarnation));
        let id = GroupId {
            label: digest(postcard::to_stdvec(&(name, seats)).expect("a vector can grow")),
            processes: digest(bytemuck::cast_slice(&incarnations)),
        };
        Self { id, name: name.map(Arc::from), ranks: ranks.into(), members: members.into() }
    }

    /// The same on all members.
    pub fn digest(&self) -> u64 {
        self.id.label ^ self.id.processes
    }

    pub fn in_common_order(&self) -> Vec<(Rank, &Arc<Member>)> {
        let mut members = Vec::from_iter(self.ranks.iter().copied().zip(&*self.members));
        members.sort_by_key(|(_, member)| member.order());
        members
    }

    /// All that a member needs in order to make the same group.
    pub fn handle(&self, secret: &Secret) -> Vec<u8> {
        secret.seal(&(&self.name, &self.members))
    }

    #[cfg(any(test, fuzzing))]
    pub(in crate::protocol) fn id(&self) -> GroupId {
        self.id
    }

    pub(super) fn contains(&self, rank: Rank) -> bool {
        self.ranks.binary_search(&rank).is_ok()
    }

    /// That of a member.
    pub(super) fn incarnation(&self, peer: Rank) -> Result<u64> {
        let stranger = |_| Error::Invalid(format!("rank {peer} is not in the group"));
        Ok(self.members[self.ranks.binary_search(&peer).map_err(stranger)?].incarnation)
    }

    /// Fails unless `peer` is a member, and no other process has its rank now.
    pub(super) fn check(&self, peer: Rank, roster: &Roster) -> Result<()> {
        let incarnation = self.incarnation(peer)?;
        if roster.get(peer).is_some_and(|member| member.incarnation != incarnation) {
            return Err(Error::lost(peer, Loss::Replaced));
        }
        Ok(())
    }
}
