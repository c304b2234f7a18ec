//! How processes become a job.
//!
//! Ranks meet at rank 0's hub over plain TCP, and tell each other, round by round:
//!
//! 1. where they run: machine, package and GPU;
//! 2. whom they can reach by shared memory, which decides whether a fabric is needed at all;
//! 3. for each fabric in turn, whether they could open their NICs on it, until all could;
//! 4. their rails' addresses.
//!
//! No transfer depends on the hub.

mod address;
mod channel;
mod fabric;
mod hub;
mod rounds;

use std::{net::IpAddr, sync::Arc};

use serde::{Deserialize, Serialize};
use topology::{Peer, Topology};

use crate::{
    Error, Node, Provider, RailReport, Rank, Report, Result,
    config::{self, Settings},
    driver::Parts,
    limits,
    memory::{Pool, PoolOptions},
    protocol::{Member, RailCard, Roster},
    rail::{Fabrics, Rail, ShmRail},
};
use fabric::{Opened, Site};
use rounds::{Ends, Rounds};

/// What a rank says in the first round.
#[derive(Clone, Serialize, Deserialize)]
struct Introduction {
    incarnation: u64,
    machine: String,
    peer: Peer,
    ends: Ends,
    /// The address of its same-host rail, or why it has none.
    shm: Result<Vec<u8>, String>,
}

/// What a rank says in the second round.
#[derive(Serialize, Deserialize)]
struct Reach {
    /// The ranks whose same-host rails it could connect to, in order.
    neighbours: Vec<Rank>,
    /// Whether its settings name a NIC or a libfabric, which must not go unchecked.
    names_fabric: bool,
}

/// What this process finds out by itself.
struct Survey {
    incarnation: u64,
    machine: String,
    topology: Topology,
    peer: Peer,
    shm: Result<ShmRail, String>,
}

pub(crate) async fn join(settings: Settings) -> Result<Node> {
    let settings = Arc::new(settings);
    let survey = blocking(settings.clone(), |settings| Survey::take(&settings)).await;
    let draft = survey.as_ref().map(Survey::introduction).map_err(Error::clone);
    let introduce = move |ends| draft.as_ref().map(|draft| draft(ends)).map_err(Error::clone);
    let (mut rounds, all) = Rounds::enter(&settings, introduce).await?;
    let Survey { topology, peer, shm, .. } = survey?;
    let mut report = Report { package: peer.package, ..Report::default() };

    let neighbours = probe_neighbours(&settings, &all, &mut report);
    let neighbours = rounds.share_failure(neighbours).await?;
    let names_fabric = !settings.nics.is_empty() || settings.libfabric.is_some();
    let reaches = rounds.exchange(Reach { neighbours, names_fabric }).await?;
    let me = settings.rank as usize;
    let reaches_us =
        |rank: &Rank| reaches[*rank as usize].neighbours.binary_search(&settings.rank).is_ok();
    report.neighbours = reaches[me].neighbours.iter().copied().filter(reaches_us).collect();

    let has_neighbours = !report.neighbours.is_empty();
    let needs_fabric = match settings.provider {
        Provider::Shm => false,
        Provider::Auto => {
            reaches.iter().any(|r| r.names_fabric || r.neighbours.len() + 1 < all.len())
        }
        _ => true,
    };
    let mut rails: Vec<Box<dyn Rail>> = Vec::new();
    if let (true, Ok(mut shm)) = (has_neighbours, shm) {
        let key = channel::derive_key(settings.token.as_ref(), "railcast 1 job", &salt(&all));
        let admitted = shm.admit(key.into()).map_err(|e| Error::os("open the same-host rail", e));
        rounds.share_failure(admitted).await?;
        rails.push(Box::new(shm));
        report.rails.push(RailReport { provider: Provider::Shm, nic: None, ip: None });
    }
    let (pool, cpus) = if needs_fabric {
        let on_this_machine = all.iter().filter(|other| other.machine == all[me].machine);
        let site = Site {
            rank: settings.rank,
            topology,
            peers: on_this_machine.map(|other| other.peer.clone()).collect(),
            ip: outward_ip(&all, me),
            named: settings.nics.clone(),
            has_neighbours,
        };
        let opened = agree_on_fabric(&settings, site, &mut rounds, &mut report).await?;
        for (rail, described) in opened.rails {
            rails.push(Box::new(rail));
            report.rails.push(described);
        }
        (opened.pool, opened.cpus)
    } else {
        report.placement = "all ranks are on this host, so no NIC is needed".into();
        (Pool::new(PoolOptions { shareable: has_neighbours, numa_node: None }), None)
    };

    let member = Member {
        incarnation: all[me].incarnation,
        host: all.iter().position(|other| is_same_host(other, &all[me])).unwrap_or(me) as u32,
        package: peer.package,
        neighbours: report.neighbours.clone(),
        rails: rails
            .iter()
            .zip(&report.rails)
            .map(|(rail, report)| card(&**rail, report))
            .collect(),
        peer_timeout: settings.peer_timeout,
    };
    let roster = Roster { me: settings.rank, members: rounds.exchange(member).await? };
    check_roster(&roster, settings.world_size)?;
    tracing::info!(rank = settings.rank, "joined: {report}");
    Node::start(Parts { roster, rails, pool, cpus, membership: rounds.into_membership() }, report)
}

/// Loading libfabric and opening devices take long enough to hold up an executor.
async fn blocking<A, T>(argument: A, work: impl FnOnce(A) -> T + Send + 'static) -> T
where
    A: Send + 'static,
    T: Send + 'static,
{
    let done = tokio::task::spawn_blocking(|| work(argument)).await;
    done.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

impl Survey {
    fn take(settings: &Settings) -> Result<Self> {
        let unknown = |error: topology::Error| Error::Unavailable(error.to_string());
        let topology = Topology::discover().map_err(unknown)?;
        if let Some(gpu) = &settings.gpu {
            topology.gpu(gpu).map_err(|error| config::bad(config::GPU, error.to_string()))?;
        }
        let package = topology::current_cpus().ok().and_then(|cpus| topology.package_of(&cpus));
        let shm = match settings.provider {
            Provider::Auto | Provider::Shm => ShmRail::open().map_err(|error| error.to_string()),
            named => Err(format!("{named} carries everything")),
        };
        let random = channel::random().map_err(|error| Error::os("get random bytes", error))?;
        Ok(Self {
            incarnation: u64::from_le_bytes(random),
            machine: topology::machine_id().map_err(unknown)?,
            topology,
            peer: Peer { rank: settings.rank, package, gpu: settings.gpu.clone() },
            shm,
        })
    }

    fn introduction(&self) -> impl Fn(Ends) -> Introduction + use<> {
        let (incarnation, machine, peer) =
            (self.incarnation, self.machine.clone(), self.peer.clone());
        let shm = self.shm.as_ref().map(Rail::address).map_err(String::clone);
        move |ends| Introduction {
            incarnation,
            machine: machine.clone(),
            peer: peer.clone(),
            ends,
            shm: shm.clone(),
        }
    }
}

/// Ranks are neighbours when they can really connect. Hostnames say nothing about that: two hosts
/// can have one, and two containers on one host can be walled off from each other.
fn probe_neighbours(
    settings: &Settings,
    all: &[Introduction],
    report: &mut Report,
) -> Result<Vec<Rank>> {
    if !matches!(settings.provider, Provider::Auto | Provider::Shm) {
        return Ok(Vec::new());
    }
    let (ours, mut neighbours) = (&all[settings.rank as usize], Vec::new());
    for (rank, theirs) in (0..).zip(all).filter(|(rank, _)| *rank != settings.rank) {
        let is_here = theirs.machine == ours.machine;
        let probed = if is_here {
            ours.shm.clone().and(theirs.shm.clone()).and_then(|address| ShmRail::probe(&address))
        } else {
            Err("it is on another machine".into())
        };
        match probed.map_err(|why| format!("shm cannot reach rank {rank}: {why}")) {
            Ok(()) => neighbours.push(rank),
            Err(why) if settings.provider == Provider::Shm => return Err(Error::Unavailable(why)),
            Err(why) => report.notes.extend(is_here.then_some(why)),
        }
    }
    Ok(neighbours)
}

/// Opens the best fabric that every rank can.
async fn agree_on_fabric(
    settings: &Arc<Settings>,
    site: Site,
    rounds: &mut Rounds,
    report: &mut Report,
) -> Result<Opened> {
    let discover =
        |s: Arc<Settings>| Fabrics::discover(s.libfabric.as_deref(), s.world_size as usize);
    let fabrics = rounds.share_failure(blocking(settings.clone(), discover).await).await?;
    report.libfabric = Some(format!("{} at {}", fabrics.version(), fabrics.path().display()));
    let (site, mut refusals) = (Arc::new(site), Vec::new());
    for candidate in settings.provider.fabrics() {
        let opened = blocking(site.clone(), move |site| site.open(fabrics, candidate)).await;
        let failures = rounds.exchange(opened.as_ref().err().cloned()).await?;
        let first = (0..).zip(failures).find_map(|(rank, why)| Some((rank, why?)));
        let (rank, why) = match (opened, first) {
            (Err(why), _) => (settings.rank, why),
            (Ok(_), Some(failure)) => failure,
            (Ok(mut opened), None) => {
                report.notes.extend(refusals.into_iter().chain(opened.notes.drain(..)));
                report.placement = std::mem::take(&mut opened.reason);
                return Ok(opened);
            }
        };
        refusals.push(format!("{} cannot be used on rank {rank}: {why}", candidate.0));
    }
    Err(Error::Unavailable(refusals.join("; ")))
}

/// Our address on the network that joins the ranks. Ranks on the hub's own host may have reached
/// it by loopback, and then take the address at which the others found it.
fn outward_ip(all: &[Introduction], me: usize) -> IpAddr {
    let candidates = [all[me].ends.rank].into_iter().chain(all.iter().map(|other| other.ends.hub));
    candidates.into_iter().find(|ip| !ip.is_loopback()).unwrap_or(all[me].ends.rank)
}

/// Containers with networks of their own count as hosts, since traffic between them is a link's.
fn is_same_host(a: &Introduction, b: &Introduction) -> bool {
    let is_beside_hub = |ends: &Ends| ends.rank.is_loopback() || ends.rank == ends.hub;
    a.machine == b.machine
        && (a.ends.rank == b.ends.rank || (is_beside_hub(&a.ends) && is_beside_hub(&b.ends)))
}

/// Differs from job to job, and is known only to those who saw the join.
fn salt(all: &[Introduction]) -> Vec<u8> {
    all.iter().flat_map(|member| member.incarnation.to_le_bytes()).collect()
}

pub(crate) fn card(rail: &dyn Rail, report: &RailReport) -> RailCard {
    RailCard {
        is_same_host: report.provider == Provider::Shm,
        address: rail.address(),
        ip: report.ip,
        label: report.to_string(),
        max_message: rail.sizes().message,
        max_chunk: rail.sizes().chunk,
    }
}

fn check_roster(roster: &Roster, world_size: u32) -> Result<()> {
    let is_usable = |card: &RailCard| card.max_message >= 256 && card.max_chunk > 0;
    let is_sound =
        |member: &Member| member.rails.len() <= limits::RAILS && member.rails.iter().all(is_usable);
    let is_whole =
        roster.members.len() == world_size as usize && roster.members.iter().all(is_sound);
    is_whole
        .then_some(())
        .ok_or_else(|| Error::Join("a rank has described its rails wrongly".into()))
}
