//! How processes become a job.
//!
//! Founding ranks meet at rank 0's hub over plain TCP, and tell each other, round by round:
//!
//! 1. where they run: machine, package and GPU;
//! 2. whom they can reach by shared memory, which decides whether a fabric is needed at all;
//! 3. for each fabric in turn, whether they could open their NICs on it, until all could;
//! 4. their rails' addresses.
//!
//! A later joiner is given those addresses, and the hub passes its own on to the others. No
//! transfer depends on the hub. A node with no job only opens its rails.

mod address;
mod alone;
mod builder;
mod channel;
mod discovery;
mod fabric;
mod founding;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod hub;
mod hub_state;
mod late;
mod look_up;
mod membership;
mod rounds;
pub(crate) mod user;

use std::{net::TcpListener, sync::Arc};

use crate::{
    Error, Report, Result,
    config::{Mode, Settings},
    driver::Parts,
    protocol::Members,
};
#[cfg(test)]
pub(crate) use builder::card;
use builder::{HostInfo, NodeBuilder};
use founding::RankInfo;
pub(crate) use look_up::{answer_look_ups, bind, look_up};
use membership::Membership;
use rounds::{Entry, Rounds};

/// All that a node starts from.
pub(crate) struct Joined {
    pub parts: Parts,
    pub report: Report,
    pub settings: Arc<Settings>,
    pub role: JoinRole,
    pub membership: Option<Membership>,
    /// Where a node with no job has chosen to listen.
    pub listener: Option<TcpListener>,
}

/// How a process came to its job.
pub(crate) enum JoinRole {
    /// It is one of these, who started the job.
    Founder(Members),
    /// Rank 0 admitted it to the running job.
    Latecomer,
    /// It has none.
    Alone,
}

pub(crate) async fn run(mut settings: Settings) -> Result<Joined> {
    let for_discovery = settings.clone();
    let host_info = blocking(move || HostInfo::discover(&for_discovery)).await;
    if let Mode::Alone { has_rank } = settings.mode {
        return alone::start(NodeBuilder::new(settings, host_info?), has_rank).await;
    }
    // A rank that cannot join still goes to the hub, so that the others need not wait for it.
    let job = host_info.as_ref().map_or(0, |host_info| host_info.job(&settings));
    let ours = host_info
        .as_ref()
        .map(|host_info| RankInfo::new(host_info, settings.rank, job))
        .map_err(Error::clone);
    let introduce = |ends| ours.clone().map(|ours| ours.at(ends));
    let (mut rounds, entry) = Rounds::enter(&settings, job, introduce).await?;

    if let Entry::Late { seat, world_size, .. } = entry {
        settings.rank = seat.rank;
        settings.world_size = world_size;
        settings.is_elastic = true;
    }
    let mut builder = NodeBuilder::new(settings, host_info?);
    let (roster, role) = match entry {
        Entry::Founding(all) => {
            let roster = founding::join(&mut builder, &all, &mut rounds).await?;
            let founders = Members::new(&roster, None, 0..builder.settings.world_size)?;
            (roster, JoinRole::Founder(founders))
        }
        Entry::Late { seat, members, ip, .. } => {
            (late::join(&mut builder, seat, members, ip, &mut rounds).await?, JoinRole::Latecomer)
        }
    };
    let membership = rounds.into_membership(&builder.settings, &roster)?;
    Ok(Joined { membership, ..builder.finish(roster, role) })
}

/// Loading libfabric and opening devices take long enough to hold up an executor.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    // efa allocates GPU memory as it starts. With no context current, it would leave one on GPU 0.
    let cuda = cuda::CurrentContext::get();
    let done = tokio::task::spawn_blocking(move || cuda.enter(work)).await;
    done.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
