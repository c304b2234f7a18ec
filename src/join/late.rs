//! The join of a process that comes to a running job.

use std::{net::IpAddr, sync::Arc};

use super::{
    builder::{NodeBuilder, check_buffers},
    rounds::Rounds,
};
use crate::{
    Error, Provider, Result,
    protocol::{Member, Roster, Seat},
    rail::ShmRail,
};

/// Opens rails like those of the job's `members`, whose own choices stay as they are.
pub(super) async fn join(
    builder: &mut NodeBuilder,
    seat: Seat,
    members: Vec<Member>,
    ip: IpAddr,
    rounds: &mut Rounds,
) -> Result<Roster> {
    let settings = Arc::clone(&builder.settings);
    let first = members.first().ok_or_else(|| Error::Join("the job has no member left".into()))?;

    let mut is_beside_all = false;
    if first.has(Provider::Shm) && builder.host_info.shm_address().is_ok() {
        let neighbourhood = find_neighbourhood(builder, &members);
        is_beside_all = members.iter().all(|member| member.neighbourhood == neighbourhood);
        builder.open_shm(neighbourhood)?;
    }
    let fabric = first.fabric();
    match fabric.filter(|&fabric| [Provider::Auto, fabric].contains(&settings.provider)) {
        Some(fabric) => {
            let peers = vec![builder.host_info.peer(settings.rank)];
            builder.open_fabric(fabric, peers, ip, &mut Rounds::alone()).await?;
        }
        None if is_beside_all => {}
        None => {
            let ours = settings.provider;
            let theirs = fabric.unwrap_or(Provider::Shm);
            return Err(Error::Unavailable(format!(
                "{ours} cannot reach the job's ranks, which use {theirs}"
            )));
        }
    }
    let ours = builder.member(seat);
    check_buffers(first, settings.rank, &ours)?;
    rounds.enrol(&ours).await?;
    builder.roster(ours, members)
}

/// That of a member which we can connect to. Otherwise it is the host's, unless those that we cannot
/// connect to have that.
fn find_neighbourhood(builder: &NodeBuilder, members: &[Member]) -> u64 {
    let is_neighbour = |member: &&Member| {
        let shm = member.rails.iter().find(|card| card.provider == Provider::Shm);
        shm.is_some_and(|card| ShmRail::probe(&card.address).is_ok())
    };
    let host = builder.host_info.host;
    match members.iter().find(is_neighbour) {
        Some(neighbour) => neighbour.neighbourhood,
        None if members.iter().any(|it| it.neighbourhood == host) => builder.host_info.incarnation,
        None => host,
    }
}
