//! Builds a node's parts during the join: what it knows of its host, and its rails.

use std::{net::IpAddr, sync::Arc};

use cuda::{CurrentContext, IpcHandle};
use topology::{CpuList, Peer, Topology};

use super::{JoinRole, Joined, blocking, channel, fabric::Site, rounds::Rounds, user};
use crate::{
    DevicePath, Error, GpuDirect, Provider, RailReport, Rank, Report, Result,
    config::{self, Mode, Settings},
    digest::digest,
    driver::Parts,
    inert::inert,
    memory::{GpuSlots, Pool, PoolOptions},
    protocol::{Member, RailCard, Roster, Seat, Secret},
    rail::{Fabrics, Rail, ShmRail},
};

/// About as many as it takes to fill the memory bandwidth that one rank can expect.
const MAX_COPIERS: usize = 4;

/// What this process finds out about its host, before it talks to any other.
pub(super) struct HostInfo {
    pub incarnation: u64,
    pub machine: String,
    /// Containers with networks of their own count as hosts, as traffic between them is a link's.
    pub host: u64,
    topology: Topology,
    package: Option<u32>,
    /// The PCI address of the rank's GPU.
    gpu: Option<String>,
    /// The slots on that which neighbours are to map.
    ipc: Option<(&'static GpuSlots, IpcHandle)>,
    shm: Result<ShmRail, String>,
}

pub(super) struct NodeBuilder {
    pub settings: Arc<Settings>,
    pub host_info: HostInfo,
    pub report: Report,
    rails: Vec<Box<dyn Rail>>,
    /// Set when the same-host rail is opened.
    neighbourhood: Option<u64>,
    /// Whether any neighbour is expected, so that the pool had better be one that they can map.
    pub has_neighbours: bool,
    placed: Option<(Arc<Pool>, Option<CpuList>)>,
}

impl HostInfo {
    pub fn discover(settings: &Settings) -> Result<Self> {
        let unknown = |error: topology::Error| Error::Unavailable(error.to_string());
        let topology = Topology::discover().map_err(unknown)?;
        let named = settings.gpu.as_ref().map(|name| topology.gpu(name)).transpose();
        let gpu = match named.map_err(|error| config::bad(config::GPU, error.to_string()))? {
            Some(gpu) => Some(gpu.pci().to_string()),
            None => CurrentContext::get().pci_address(),
        };
        let export = || GpuSlots::of(gpu.as_deref()).and_then(|it| Ok((it, it.ipc_handle()?)));
        let ipc = settings.cuda_ipc.then(export).transpose();
        let ipc = ipc.map_err(|error| config::bad(config::CUDA_IPC, error.to_string()))?;
        let random = channel::random().map_err(|error| Error::os("get random bytes", error))?;
        let machine = topology::machine_id().map_err(unknown)?;
        let network = std::fs::read_link("/proc/thread-self/ns/net").unwrap_or_default();
        Ok(Self {
            incarnation: u64::from_le_bytes(random),
            host: digest(format!("{machine} {}", network.display())),
            machine,
            package: topology::current_cpus().ok().and_then(|cpus| topology.package_of(&cpus)),
            topology,
            gpu,
            ipc,
            shm: match settings.provider {
                Provider::Auto | Provider::Shm => {
                    ShmRail::open().map_err(|error| error.to_string())
                }
                named => Err(format!("{named} carries everything")),
            },
        })
    }

    /// What the job is called if this process founds it. An elastic job is called after where it
    /// meets, so that it is the same one to its latecomers when all its founders have been restarted.
    pub fn job(&self, settings: &Settings) -> u64 {
        match &settings.hub_address {
            Some(address) if settings.is_elastic => {
                let is_local = address.is_loopback() || ["0.0.0.0", "::"].contains(&address.host());
                let host = is_local.then_some(self.host);
                digest(format!("{address:?} {host:?} {}", settings.world_size))
            }
            _ => self.incarnation,
        }
    }

    pub fn peer(&self, rank: Rank) -> Peer {
        // A virtual machine may hide the GPU's place from hwloc.
        let gpu = self.gpu.clone().filter(|pci| self.topology.gpu(pci).is_ok());
        Peer { rank, package: self.package, gpu }
    }

    /// The cores that this process can count on, if `ranks` share the machine.
    fn cores(&self, ranks: usize) -> usize {
        let packages = self.topology.packages().iter();
        let machine: usize = packages.map(|package| package.cpus.iter().count()).sum();
        let allowed = std::thread::available_parallelism().map_or(1, usize::from);
        allowed.min(machine / ranks.max(1))
    }

    pub fn shm_address(&self) -> Result<Vec<u8>, String> {
        self.shm.as_ref().map(Rail::address).map_err(String::clone)
    }
}

impl NodeBuilder {
    pub fn new(settings: Settings, host_info: HostInfo) -> Self {
        let placement = "all ranks are on this host, so no NIC is needed".into();
        let report = Report { package: host_info.package, placement, ..Report::default() };
        Self {
            settings: settings.into(),
            host_info,
            report,
            rails: Vec::new(),
            neighbourhood: None,
            has_neighbours: true,
            placed: None,
        }
    }

    /// Opens the same-host rail, if the settings allow one.
    pub fn open_shm(&mut self, neighbourhood: u64) -> Result<()> {
        if let Ok(mut shm) = std::mem::replace(&mut self.host_info.shm, Err("it is open".into())) {
            let key = channel::derive_key(self.settings.token.as_ref(), "railcast 2 host", &[]);
            let is_trusted: fn(u32) -> bool =
                if self.settings.may_expose() { |_| true } else { |uid| user::check(uid).is_ok() };
            let admitted = shm.admit(key.into(), is_trusted);
            admitted.map_err(|error| Error::os("open the same-host rail", error))?;
            self.rails.push(Box::new(shm));
            self.report.rails.push(RailReport { provider: Provider::Shm, nic: None, ip: None });
            self.neighbourhood = Some(neighbourhood);
        }
        Ok(())
    }

    fn is_pool_shareable(&self) -> bool {
        self.neighbourhood.is_some() && self.has_neighbours
    }

    /// As [`Self::open_fabric`], for nodes that may never come. With none, it notes why.
    pub async fn try_fabric(
        &mut self,
        peers: Vec<Peer>,
        ip: IpAddr,
        rounds: &mut Rounds,
    ) -> Result<()> {
        let failure = self.load_libfabric().await.err().map(|error| error.to_string());
        let opened = match rounds.all_gather(failure).await?.into_iter().flatten().next() {
            Some(why) => Err(Error::Unavailable(inert(&why))),
            None => self.open_fabric(Provider::Auto, peers, ip, rounds).await,
        };
        if let Err(Error::Unavailable(why)) = opened {
            self.report.notes.push(format!("nodes on other hosts cannot connect: {why}"));
            return Ok(());
        }
        opened
    }

    fn load_libfabric(&self) -> impl Future<Output = Result<Fabrics>> + use<> {
        let settings = self.settings.clone();
        blocking(move || {
            Fabrics::discover(settings.libfabric.as_deref(), settings.world_size as usize)
        })
    }

    /// Opens the best fabric that `provider` allows and every rank in `rounds` can open.
    pub async fn open_fabric(
        &mut self,
        provider: Provider,
        peers: Vec<Peer>,
        ip: IpAddr,
        rounds: &mut Rounds,
    ) -> Result<()> {
        let fabrics = rounds.share_failure(self.load_libfabric().await).await?;
        self.report.libfabric =
            Some(format!("{} at {}", fabrics.version(), fabrics.path().display()));
        let site = Arc::new(Site {
            rank: self.settings.rank,
            topology: self.host_info.topology.clone(),
            cores: self.host_info.cores(peers.len()),
            rail_threads: self.settings.rail_threads,
            peers,
            ip,
            named: self.settings.nics.clone(),
            ports: self.settings.ports.clone(),
            gpudirect: self.settings.gpudirect,
            gpu: self.host_info.gpu.clone(),
            has_neighbours: self.is_pool_shareable(),
            is_open: self.settings.is_open_to_other_hosts(),
            wants_tcp_too: provider == Provider::Auto
                && matches!(self.settings.mode, Mode::Alone { .. }),
        });
        let mut refusals = Vec::new();
        for candidate in provider.fabrics() {
            let site = site.clone();
            let opened = blocking(move || site.open(fabrics, candidate)).await;
            let failures = rounds.all_gather(opened.as_ref().err().cloned()).await?;
            let first = (0..).zip(failures).find_map(|(rank, why)| Some((rank, inert(&why?))));
            let (rank, why) = match (opened, first) {
                (Err(why), _) => (self.settings.rank, why),
                (Ok(_), Some(failure)) => failure,
                (Ok(opened), None) => {
                    for (rail, described) in opened.rails {
                        self.rails.push(rail);
                        self.report.rails.push(described);
                    }
                    self.report.notes.extend(refusals.into_iter().chain(opened.notes));
                    self.report.gpudirect = opened.pool.gpu_slots().is_some();
                    self.report.placement = opened.reason;
                    self.placed = Some((opened.pool, opened.cpus));
                    return Ok(());
                }
            };
            refusals.push(format!("{} cannot be used on rank {rank}: {why}", candidate.0));
        }
        Err(Error::Unavailable(refusals.join("; ")))
    }

    /// This node as its peers are to know it.
    pub fn member(&self, seat: Seat) -> Member {
        let cards =
            self.rails.iter().zip(&self.report.rails).map(|(rail, report)| card(&**rail, report));
        Member {
            incarnation: self.host_info.incarnation,
            seat,
            host: self.host_info.host,
            neighbourhood: self.neighbourhood.unwrap_or(self.host_info.incarnation),
            package: self.host_info.package,
            rails: cards.collect(),
            peer_timeout: self.settings.peer_timeout,
            ipc_handle: self.host_info.ipc.map(|(_, handle)| handle.0.into()),
            has_gpudirect: self.report.gpudirect,
        }
    }

    /// Has those of `members` that are of our job under their ranks. Any others will call us.
    pub fn roster(
        &self,
        ours: Member,
        members: impl IntoIterator<Item = Member>,
    ) -> Result<Roster> {
        let secret = channel::derive_key(self.settings.token.as_ref(), "railcast 2 peers", &[]);
        let mut roster = Roster::new(ours, Secret(secret.into()));
        for member in members {
            let member = member.checked()?;
            if let Some(rank) =
                roster.rank_in_job(&member).filter(|&rank| roster.get(rank).is_none())
            {
                roster.insert(rank, member);
            }
        }
        Ok(roster)
    }

    pub fn finish(mut self, roster: Roster, role: JoinRole) -> Joined {
        let others = roster.iter().map(|(rank, _)| rank).filter(|&rank| rank != roster.me);
        self.report.neighbours =
            others.filter(|&rank| roster.are_neighbours(roster.me, rank)).collect();
        let unplaced = PoolOptions { shareable: self.is_pool_shareable(), numa_node: None };
        let (pool, cpus) = self.placed.take().unwrap_or_else(|| (Pool::new(unplaced), None));
        if let Some((slots, _)) = self.host_info.ipc {
            pool.add_gpu_slots(slots);
        }
        self.report_direct_paths(&roster, &pool);
        tracing::info!(rank = roster.me, "joined: {}", self.report);
        let host = roster.ours().host;
        let ranks_here = roster.iter().filter(|(_, member)| member.host == host).count();
        // One core is the caller's, and one polls the node.
        let copiers = self.host_info.cores(ranks_here).saturating_sub(2).min(MAX_COPIERS);
        let parts = Parts { roster, rails: self.rails, pool, cpus, copiers };
        let Self { report, settings, .. } = self;
        Joined { parts, report, settings, role, membership: None, listener: None }
    }

    fn report_direct_paths(&mut self, roster: &Roster, pool: &Pool) {
        let report = &mut self.report;
        report.gpu = pool.gpu_slots().map(|slots| slots.gpu.index());
        for &rank in &report.neighbours {
            if roster.device_path(rank) == DevicePath::Ipc {
                report.ipc_neighbours.push(rank);
            } else if self.settings.cuda_ipc {
                report.notes.push(format!("CUDA IPC is passed over: rank {rank} has not set it"));
            }
        }
        if self.settings.gpudirect != GpuDirect::Off && roster.ours().fabric().is_none() {
            report.notes.push("GPUDirect is passed over: no NIC is in use".into());
        }
    }
}

/// libfabric connects only endpoints with equal buffers, whose size depends on the host.
pub(super) fn check_buffers(first: &Member, rank: Rank, other: &Member) -> Result<()> {
    let size = |member: &Member| {
        Some(member.rails.iter().find(|card| card.provider != Provider::Shm)?.max_message)
    };
    match size(first).zip(size(other)) {
        Some((first, other)) if first != other => Err(Error::Unavailable(format!(
            "libfabric's buffers hold {first} bytes on rank 0 but {other} on rank {rank}, as they \
             shrink where there is a verbs device and little locked memory; give every rank \
             `ulimit -l unlimited`, or set FI_OFI_RXM_BUFFER_SIZE={} for all",
            first.min(other)
        ))),
        _ => Ok(()),
    }
}

pub(crate) fn card(rail: &dyn Rail, report: &RailReport) -> RailCard {
    RailCard {
        provider: report.provider,
        address: rail.address(),
        nic: report.nic.clone(),
        ip: report.ip,
        label: rail.label().unwrap_or_else(|| report.to_string()),
        max_message: rail.sizes().message,
        max_chunk: rail.sizes().chunk,
        min_read: rail.sizes().min_read,
        min_private_read: rail.sizes().min_private_read,
        pins_memory: rail.pins_memory(),
    }
}
