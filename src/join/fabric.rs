//! Chooses this rank's NICs on one fabric, and opens a rail on each.

use std::{
    net::{IpAddr, UdpSocket},
    ops::RangeInclusive,
    sync::Arc,
};

use topology::{CpuList, Nic, PciAddress, Peer, Topology};

use crate::{
    GpuDirect, Provider, RailReport, Rank, limits,
    memory::{GpuSlots, Pool, PoolOptions},
    rail::{FabricNic, FabricRail, Fabrics, Rail, ThreadedRail},
};

/// All that the choice depends on.
pub(super) struct Site {
    pub rank: Rank,
    pub topology: Topology,
    /// The ranks on this machine, this one included.
    pub peers: Vec<Peer>,
    /// Our address on the network that reaches rank 0.
    pub ip: IpAddr,
    /// `RAILCAST_NICS`.
    pub named: Vec<String>,
    /// `RAILCAST_PORTS`.
    pub ports: Option<RangeInclusive<u16>>,
    /// `RAILCAST_GPUDIRECT`.
    pub gpudirect: GpuDirect,
    /// The PCI address of the rank's GPU.
    pub gpu: Option<String>,
    pub has_neighbours: bool,
    /// Whether nodes on other hosts may connect, so that loopback will not do for `ip`.
    pub is_open: bool,
    /// Whether it may have to reach nodes that lack its best fabric.
    pub wants_tcp_too: bool,
    /// `RAILCAST_RAIL_THREADS`.
    pub rail_threads: Option<bool>,
    /// This rank's share of the machine.
    pub cores: usize,
}

type OpenRails = Vec<(Box<dyn Rail>, RailReport)>;

pub(super) struct Opened {
    pub rails: OpenRails,
    pub pool: Arc<Pool>,
    pub cpus: Option<CpuList>,
    pub reason: String,
    pub notes: Vec<String>,
}

impl Site {
    pub fn open(
        &self,
        fabrics: Fabrics,
        candidate: (Provider, ofi::Provider),
    ) -> Result<Opened, String> {
        let mut opened = self.open_best(fabrics, candidate)?;
        // tcp cannot serve a pool that has slots on a GPU.
        let has_room = opened.rails.len() + 1 < limits::RAILS && opened.pool.gpu_slots().is_none();
        let is_placed = self.named.is_empty() && candidate.0 != Provider::Tcp;
        if self.wants_tcp_too && self.is_open && is_placed && has_room {
            match self.open_tcp(fabrics, &opened.pool) {
                Ok(rails) => opened.rails.extend(rails),
                Err(why) => opened.notes.push(format!("nodes with only tcp cannot connect: {why}")),
            }
        }
        Ok(opened)
    }

    fn open_tcp(&self, fabrics: Fabrics, pool: &Arc<Pool>) -> Result<OpenRails, String> {
        let (nics, _) = self.pick(&fabrics.nics(ofi::Provider::Tcp)?.0)?;
        self.open_rails(Provider::Tcp, &nics, pool).map_err(|(_, why)| why)
    }

    fn open_best(
        &self,
        fabrics: Fabrics,
        candidate: (Provider, ofi::Provider),
    ) -> Result<Opened, String> {
        if self.gpudirect == GpuDirect::Off {
            return self.open_nics(fabrics, candidate, None);
        }
        // A fabric that has no NICs is no reason to start CUDA.
        fabrics.nics(candidate.1)?;
        let slots = match candidate.0 {
            Provider::Tcp => Err("tcp reaches only host memory".into()),
            _ => GpuSlots::of(self.gpu.as_deref()).map_err(|error| error.to_string()),
        };
        match slots.and_then(|slots| self.open_nics(fabrics, candidate, Some(slots))) {
            Ok(opened) => Ok(opened),
            Err(why) if self.gpudirect == GpuDirect::On => {
                Err(format!("RAILCAST_GPUDIRECT is on, but {why}"))
            }
            Err(why) => {
                let mut opened = self.open_nics(fabrics, candidate, None)?;
                opened.notes.push(format!("GPUDirect is passed over: {why}"));
                Ok(opened)
            }
        }
    }

    /// A NIC that placement chose and that does not open is passed over. One that was named, or
    /// that alone reaches rank 0, is not, and neither is one that is to reach `gpu_slots`.
    fn open_nics(
        &self,
        fabrics: Fabrics,
        (provider, fabric): (Provider, ofi::Provider),
        gpu_slots: Option<&'static GpuSlots>,
    ) -> Result<Opened, String> {
        let (mut nics, mut notes) = fabrics.nics(fabric)?;
        let is_placed = self.named.is_empty() && provider != Provider::Tcp;
        if is_placed {
            for slower in ofi::off_the_best_network(nics.iter().map(FabricNic::name)) {
                nics.retain(|nic| nic.name() != slower.name);
                notes.push(slower.why);
            }
        }
        while !nics.is_empty() {
            let (chosen, reason) = if is_placed {
                self.place(&nics)
            } else {
                self.pick(&nics).map_err(|why| [&[why], &notes[..]].concat().join("; "))?
            };
            let first = chosen.first().and_then(|nic| self.locate_among_packages(nic));
            let numa_node = first.as_ref().and_then(Nic::numa_node);
            let pool = Pool::new(PoolOptions { shareable: self.has_neighbours, numa_node });
            if let Some(slots) = gpu_slots {
                pool.add_gpu_slots(slots);
            }
            match self.open_rails(provider, &chosen, &pool) {
                Ok(rails) => {
                    let cpus = first.and_then(|nic| self.topology.cpus_near(&nic));
                    return Ok(Opened { rails, pool, cpus, reason, notes });
                }
                Err((failed, why)) if is_placed && gpu_slots.is_none() => {
                    tracing::warn!("{why}");
                    notes.push(why);
                    nics.retain(|nic| nic.name() != failed.name());
                }
                Err((_, why)) => return Err(why),
            }
        }
        Err(notes.join("; "))
    }

    /// Fails with the first NIC that does not open, and the reason.
    fn open_rails<'a>(
        &self,
        provider: Provider,
        nics: &'a [FabricNic],
        pool: &Arc<Pool>,
    ) -> Result<OpenRails, (&'a FabricNic, String)> {
        let mut rails = OpenRails::new();
        for nic in nics.iter().take(limits::RAILS - 1) {
            let report = RailReport { provider, nic: Some(nic.name().into()), ip: nic.ip() };
            let cpus =
                self.locate_among_packages(nic).and_then(|nic| self.topology.cpus_near(&nic));
            let rail = FabricRail::open(nic, self.ports.clone(), pool, cpus.clone())
                .map_err(|why| (nic, why))?;
            if self.wants_threads(nics.len()) {
                rails.push((Box::new(ThreadedRail::new(rail, cpus)), report));
            } else {
                rails.push((Box::new(rail), report));
            }
        }
        Ok(rails)
    }

    /// One rail gains nothing from a thread. More need a core each, beside the caller's and the
    /// one that polls the node.
    fn wants_threads(&self, rails: usize) -> bool {
        self.rail_threads.unwrap_or(rails > 1 && self.cores >= rails + 2)
    }

    /// On a machine with one package there is nowhere better to be.
    fn locate_among_packages(&self, nic: &FabricNic) -> Option<Nic> {
        (self.topology.packages().len() > 1).then(|| self.locate(nic))
    }

    fn locate(&self, nic: &FabricNic) -> Nic {
        let pci =
            nic.pci().map(|pci| PciAddress::new(pci.domain, pci.bus, pci.device, pci.function));
        self.topology.locate(nic.name(), pci)
    }

    fn place(&self, nics: &[FabricNic]) -> (Vec<FabricNic>, String) {
        let located: Vec<Nic> = nics.iter().map(|nic| self.locate(nic)).collect();
        let placements = topology::place(&self.topology, &located, &self.peers);
        let ours = placements.into_iter().find(|placement| placement.rank == self.rank);
        let ours = ours.expect("we are one of the peers");
        let chosen = nics.iter().zip(&located).filter(|(_, located)| ours.nics.contains(located));
        (chosen.map(|(nic, _)| nic.clone()).collect(), ours.reason)
    }

    /// The NICs that were named, or else the interface that reaches rank 0 or other hosts.
    fn pick(&self, nics: &[FabricNic]) -> Result<(Vec<FabricNic>, String), String> {
        let lacking = |what: String| {
            let mut names: Vec<_> = nics.iter().map(FabricNic::name).collect();
            names.sort_unstable();
            names.dedup();
            format!("it has no {what}, only {}", names.join(", "))
        };
        if self.named.is_empty() && self.is_open && self.ip.is_loopback() {
            // Loopback is listed last.
            let routed =
                default_route().and_then(|ip| nics.iter().find(|nic| nic.ip() == Some(ip)));
            let nic = routed.or(nics.first()).ok_or_else(|| lacking("interface".into()))?;
            let why =
                if routed.is_some() { "has the default route" } else { "is the first interface" };
            return Ok((vec![nic.clone()], format!("{} {why}", nic.name())));
        }
        if self.named.is_empty() {
            let nic = nics.iter().find(|nic| nic.ip() == Some(self.ip));
            let nic =
                nic.ok_or_else(|| lacking(format!("interface with the address {}", self.ip)))?;
            return Ok((
                vec![nic.clone()],
                format!("{} is the interface that reaches rank 0", nic.name()),
            ));
        }
        // An interface can have several addresses. The likeliest to work is like our own.
        let unlikeness = |nic: &&FabricNic| {
            (
                nic.ip() != Some(self.ip),
                nic.ip().is_some_and(|ip| ip.is_ipv4() != self.ip.is_ipv4()),
            )
        };
        let find = |name: &String| {
            let nic = nics
                .iter()
                .filter(|nic| nic.name().eq_ignore_ascii_case(name))
                .min_by_key(unlikeness);
            nic.cloned().ok_or_else(|| lacking(format!("NIC called {name:?}")))
        };
        Ok((
            self.named.iter().map(find).collect::<Result<_, _>>()?,
            "named by RAILCAST_NICS".into(),
        ))
    }
}

/// Our address on the way to other networks. Connecting a UDP socket sends nothing.
fn default_route() -> Option<IpAddr> {
    // No host has this address, which is reserved for examples.
    const ELSEWHERE: &str = "192.0.2.1:9";
    let socket = UdpSocket::bind("0.0.0.0:0").ok()?;
    socket.connect(ELSEWHERE).ok()?;
    Some(socket.local_addr().ok()?.ip())
}
