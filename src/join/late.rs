//! The join of a process that comes to a running job, or that starts alone with no hub.

use std::{net::IpAddr, sync::Arc};

use super::{
    builder::{NodeBuilder, check_buffers},
    rounds::Rounds,
};
use crate::{
    Error, Provider, Rank, Result,
    protocol::{Member, Roster},
    rail::ShmRail,
};

/// Opens rails like those of the job's `members`, whose own choices stay as they are.
pub(super) async fn join(
    builder: &mut NodeBuilder,
    mut members: Vec<(Rank, Member)>,
    ip: IpAddr,
    rounds: &mut Rounds,
) -> Result<Roster> {
    let settings = Arc::clone(&builder.settings);
    let first = members.first().map(|(_, first)| first);
    let fabric =
        first.map_or(Some(settings.provider), Member::fabric).filter(|&p| p != Provider::Shm);
    let has_shm =
        |member: &Member| member.rails.iter().find(|card| card.provider == Provider::Shm).cloned();

    let mut is_beside_all = false;
    if let Some(first) =
        first.filter(|first| has_shm(first).is_some() && builder.host_info.shm_address().is_ok())
    {
        let is_neighbour = |member: &&Member| {
            has_shm(member).is_some_and(|card| ShmRail::probe(&card.address).is_ok())
        };
        let neighbour = members.iter().map(|(_, member)| member).find(is_neighbour);
        let neighbourhood =
            neighbour.map_or(builder.host_info.incarnation, |member| member.neighbourhood);
        is_beside_all = members.iter().all(|(_, member)| member.neighbourhood == neighbourhood);
        builder.open_shm(first.incarnation, neighbourhood)?;
    }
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
    let ours = builder.member(ip);
    if let Some((_, first)) = members.first() {
        check_buffers(first, settings.rank, &ours)?;
    }
    rounds.enrol(&ours).await?;
    members.push((settings.rank, ours));
    Roster::new(settings.rank, members)
}
