//! Who takes part in a group's broadcasts.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    Error, Loss, Rank, Result,
    digest::digest,
    limits,
    protocol::{Roster, wire::frame::GroupId},
};

/// The processes of a group. One that takes a member's rank later is not a member.
#[derive(Clone, Debug)]
pub(crate) struct Members {
    pub(super) id: GroupId,
    /// In order.
    pub ranks: Arc<[Rank]>,
    incarnations: Arc<[u64]>,
}

impl Members {
    pub fn new(
        roster: &Roster,
        name: Option<&str>,
        ranks: impl IntoIterator<Item = Rank>,
    ) -> Result<Self> {
        Error::check_limit(name.map_or(0, str::len), limits::TEXT, "bytes in a group's name")?;
        let ranks = ranks.into_iter().map(|rank| roster.check(rank).map(|()| rank));
        let ranks: Arc<[Rank]> = ranks.collect::<Result<BTreeSet<_>>>()?.into_iter().collect();
        if ranks.binary_search(&roster.me).is_err() {
            return Err(Error::Invalid(format!("rank {} is not in its own group", roster.me)));
        }
        let incarnations: Arc<[u64]> =
            ranks.iter().map(|&rank| roster.member(rank).incarnation).collect();
        let id = GroupId {
            label: digest(postcard::to_stdvec(&(name, &*ranks)).expect("a vector can grow")),
            processes: digest(bytemuck::cast_slice(&incarnations)),
        };
        Ok(Self { id, ranks, incarnations })
    }

    #[cfg(any(test, fuzzing))]
    pub(in crate::protocol) fn id(&self) -> GroupId {
        self.id
    }

    pub(super) fn contains(&self, rank: Rank) -> bool {
        self.ranks.binary_search(&rank).is_ok()
    }

    /// Fails unless the process that has that rank now is a member.
    pub(super) fn check(&self, peer: Rank, roster: &Roster) -> Result<()> {
        let stranger = |_| Error::Invalid(format!("rank {peer} is not in the group"));
        let index = self.ranks.binary_search(&peer).map_err(stranger)?;
        if self.incarnations[index] == roster.member(peer).incarnation {
            Ok(())
        } else {
            Err(Error::PeerLost { peer, cause: Loss::Replaced })
        }
    }
}
