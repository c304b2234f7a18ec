//! The NICs that libfabric can drive on this host.

use std::{net::IpAddr, path::Path};

use ofi::{Libfabric, Offer, PciAddress, Provider, Version};

use crate::{Error, Result};

/// The process's libfabric.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fabrics(Libfabric);

impl Fabrics {
    /// Loads libfabric. The first call can take half a second, and on a host with RDMA devices it
    /// sets `FI_*` variables: see [`Libfabric::load`].
    pub fn discover(library: Option<&Path>, world_size: usize) -> Result<Self> {
        let libfabric = Libfabric::load(library, world_size);
        libfabric.map(Self).map_err(|error| match library {
            Some(_) => Error::Setting { name: "RAILCAST_LIBFABRIC", reason: error.to_string() },
            None => Error::Unavailable(format!("{error}, or set RAILCAST_LIBFABRIC to its path")),
        })
    }

    pub fn version(self) -> Version {
        self.0.version()
    }

    pub fn path(self) -> &'static Path {
        self.0.path()
    }

    /// One entry for each device, or with tcp for each address, or else why there is none. IPv4
    /// comes first, then IPv6, then loopback. With them come the reasons for any device left out.
    pub fn nics(self, provider: Provider) -> Result<(Vec<FabricNic>, Vec<String>), String> {
        let offers = self.0.offers(provider).map_err(|error| error.to_string())?;
        let passed_over = self.0.passed_over(provider, &offers);
        let nic = |offer| FabricNic { libfabric: self.0, offer };
        Ok((offers.into_iter().map(nic).collect(), passed_over))
    }
}

/// A device or an interface address, on which a rail can be opened.
#[derive(Clone, Debug)]
pub(crate) struct FabricNic {
    pub(super) libfabric: Libfabric,
    pub(super) offer: Offer,
}

impl FabricNic {
    pub fn provider(&self) -> Provider {
        self.offer.provider
    }

    /// The name as it is written in `RAILCAST_NICS`.
    pub fn name(&self) -> &str {
        self.offer.nic()
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.offer.ip
    }

    pub fn pci(&self) -> Option<PciAddress> {
        self.offer.pci
    }
}
