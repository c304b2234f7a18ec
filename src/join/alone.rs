//! The start of a node that has no job.

use std::net::Ipv4Addr;

use super::{JoinRole, Joined, builder::NodeBuilder, look_up, rounds::Rounds};
use crate::{Error, Provider, Result, protocol::Seat};

/// Stands for a job among the nodes that have chosen ranks for themselves.
const CHOSEN_RANKS: u64 = 1;

pub(super) async fn start(mut builder: NodeBuilder, has_rank: bool) -> Result<Joined> {
    let settings = builder.settings.clone();
    let mut listener = None;
    let mut ip = Ipv4Addr::LOCALHOST.into();
    if let Some(address) = &settings.hub_address {
        let bound = look_up::bind_at(address, &settings).await?;
        let at = bound.local_addr().map_err(|error| Error::os("listen", error))?.ip();
        if !at.is_unspecified() {
            ip = at;
        }
        listener = Some(bound);
    }

    let shm = builder.host_info.shm_address();
    builder.open_shm(builder.host_info.host)?;
    if settings.provider == Provider::Shm {
        shm.map_err(Error::Unavailable)?;
    } else {
        let is_needed = shm.is_err() || settings.names_a_fabric();
        let peers = vec![builder.host_info.peer(settings.rank)];
        let rounds = &mut Rounds::alone();
        if is_needed {
            builder.open_fabric(settings.provider, peers, ip, rounds).await?;
        } else if settings.is_open_to_other_hosts() || has_rank {
            builder.try_fabric(peers, ip, rounds).await?;
        }
    }

    let incarnation = builder.host_info.incarnation;
    let job = if has_rank { CHOSEN_RANKS } else { incarnation };
    let ours = builder.member(Seat { job, rank: settings.rank, issuer: Some(incarnation) });
    let roster = builder.roster(ours, [])?;
    Ok(Joined { listener, ..builder.finish(roster, JoinRole::Alone) })
}
