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
//! transfer depends on the hub.

mod address;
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
mod membership;
mod rounds;
mod user;

use crate::{Error, Report, Result, config::Settings, driver::Parts, protocol::Members};
#[cfg(test)]
pub(crate) use builder::card;
use builder::{HostInfo, NodeBuilder};
use founding::RankInfo;
use membership::Arrivals;
use rounds::{Entry, Rounds};

/// All that a node starts from.
pub(crate) struct Joined {
    pub parts: Parts,
    pub report: Report,
    pub world_size: u32,
    pub role: JoinRole,
    /// In an elastic job, the hub's announcements of later members.
    pub arrivals: Option<Arrivals>,
}

/// How a process came to its job.
pub(crate) enum JoinRole {
    /// It is one of these, who started the job.
    Founder(Members),
    /// Rank 0 admitted it to the running job.
    Latecomer,
    /// It knows only those that it is told to connect to.
    Standalone,
}

pub(crate) async fn run(mut settings: Settings) -> Result<Joined> {
    let for_discovery = settings.clone();
    let host_info = blocking(move || HostInfo::discover(&for_discovery)).await;
    // A rank that cannot join still goes to the hub, so that the others need not wait for it.
    let ours = host_info
        .as_ref()
        .map(|host_info| RankInfo::new(host_info, settings.rank))
        .map_err(Error::clone);
    let introduce = |ends| ours.clone().map(|ours| ours.at(ends));
    let (mut rounds, entry) = Rounds::enter(&settings, introduce).await?;
    settings.token = rounds.token.take();

    if let Entry::Late { rank, world_size, .. } = entry {
        settings.rank = rank;
        settings.world_size = world_size;
    }
    let world_size = settings.world_size;
    let is_elastic = settings.is_elastic || settings.is_late;
    let late =
        if settings.hub_address.is_some() { JoinRole::Latecomer } else { JoinRole::Standalone };
    let mut builder = NodeBuilder::new(settings, host_info?);
    let (roster, role) = match entry {
        Entry::Founding(all) => {
            let roster = founding::join(&mut builder, &all, &mut rounds).await?;
            let founders = Members::new(&roster, None, 0..world_size)?;
            (roster, JoinRole::Founder(founders))
        }
        Entry::Late { members, ip, .. } => {
            (late::join(&mut builder, members, ip, &mut rounds).await?, late)
        }
    };
    let (membership, arrivals) = rounds.into_membership(is_elastic)?;
    let (parts, report) = builder.finish(roster, membership.map(|kept| Box::new(kept) as _));
    Ok(Joined { parts, report, world_size, role, arrivals })
}

/// Loading libfabric and opening devices take long enough to hold up an executor.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    // efa allocates GPU memory as it starts. With no context current, it would leave one on GPU 0.
    let cuda = cuda::CurrentContext::get();
    let done = tokio::task::spawn_blocking(move || cuda.enter(work)).await;
    done.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
