//! What this host has to offer.

use std::{fmt, net::IpAddr, path::Path};

use anyhow::Result;
use indexmap::IndexSet;
use ofi::{Device, Domain, Endpoint, Libfabric, Offer, Provider};
use serde::Serialize;
use topology::{PciAddress, Topology};

use super::{
    finding::{self, Finding},
    limits::Limits,
};

#[derive(Serialize)]
pub struct Host {
    libfabric: Option<Library>,
    providers: Vec<Fabric>,
    limits: Limits,
    pub findings: Vec<Finding>,
}

#[derive(Serialize)]
struct Library {
    version: String,
    path: String,
}

#[derive(Serialize)]
struct Fabric {
    provider: &'static str,
    nics: Vec<Nic>,
    /// Why the provider, or some of its NICs, cannot be used.
    passed_over: Vec<String>,
    /// Settings of the host that its NICs may need, and that cannot be checked from here.
    tuning: Vec<&'static str>,
}

#[derive(Serialize)]
struct Nic {
    name: String,
    ip: Option<IpAddr>,
    pci: Option<String>,
    package: Option<u32>,
}

impl Host {
    pub fn examine(library: Option<&Path>) -> Result<Self> {
        let (limits, topology) = (Limits::read(), Topology::discover()?);
        let mut findings = Vec::new();
        let libfabric = match Libfabric::load(library, 1) {
            Ok(libfabric) => Some(libfabric),
            Err(error) => {
                let cure = "RAILCAST_LIBFABRIC can name the file. Without one, only shm works";
                findings.push(Finding::problem(error.to_string()).cured_by(cure));
                None
            }
        };
        let providers = Provider::ALL.map(|provider| match libfabric {
            Some(libfabric) => Fabric::examine(libfabric, provider, &topology, &mut findings),
            None => Fabric::without_libfabric(provider),
        });
        findings.extend(limits.findings(1));
        let libfabric = libfabric.map(|libfabric| Library {
            version: libfabric.version().to_string(),
            path: libfabric.path().display().to_string(),
        });
        Ok(Self { libfabric, providers: providers.into(), limits, findings })
    }

    /// Whether a finding says what this failure to join says.
    pub fn explains(&self, failure: &str) -> bool {
        self.libfabric.is_none() && self.findings.iter().any(|found| failure.contains(&found.what))
    }
}

impl Fabric {
    fn examine(
        libfabric: Libfabric,
        provider: Provider,
        topology: &Topology,
        findings: &mut Vec<Finding>,
    ) -> Self {
        let (mut offers, mut passed_over) = match libfabric.offers(provider) {
            Ok(offers) => (offers.clone(), libfabric.passed_over(provider, &offers)),
            Err(why) => (Vec::new(), vec![why.to_string()]),
        };
        if provider == Provider::Tcp {
            if offers.is_empty() {
                findings.extend(passed_over.iter().map(Finding::problem));
            } else {
                passed_over.extend(unused_interfaces(topology, &offers));
            }
        } else if devices(provider).next().is_some() {
            let slower = ofi::off_the_best_network(offers.iter().map(Offer::nic));
            offers.retain(|offer| slower.iter().all(|slower| slower.name != offer.nic()));
            for offer in std::mem::take(&mut offers) {
                match open(libfabric, &offer) {
                    Ok(()) => offers.push(offer),
                    Err(why) => passed_over.push(why),
                }
            }
            findings.extend(passed_over.iter().map(Finding::warning));
            // A host is meant to have those, so they are no finding.
            passed_over.extend(slower.into_iter().map(|slower| slower.why));
        }
        let in_use = devices(provider).filter(|it| offers.iter().any(|o| o.nic() == it.name));
        let tuning = Vec::from_iter(IndexSet::<_>::from_iter(in_use.flat_map(|it| it.tuning())));
        let nics = offers.iter().map(|offer| Nic::locate(offer, topology)).collect();
        Self { provider: provider.name(), nics, passed_over, tuning }
    }

    fn without_libfabric(provider: Provider) -> Self {
        let mut why = String::from("there is no libfabric");
        let names = Vec::from_iter(devices(provider).map(|device| device.name));
        if !names.is_empty() {
            why += &format!(" to drive {}", names.join(", "));
        }
        Self {
            provider: provider.name(),
            nics: Vec::new(),
            passed_over: vec![why],
            tuning: Vec::new(),
        }
    }
}

fn devices(provider: Provider) -> impl Iterator<Item = Device> {
    Device::all().into_iter().filter(move |device| device.provider == provider)
}

/// An RDMA device can be offered and still refuse an endpoint.
fn open(libfabric: Libfabric, offer: &Offer) -> Result<(), String> {
    let opened = Domain::open(libfabric, offer).and_then(|domain| Ok(Endpoint::open(&domain, 1)?));
    opened.map(drop).map_err(|error| format!("cannot open {}: {error}", offer.nic()))
}

/// One line for them all, since a host of containers has hundreds.
fn unused_interfaces(topology: &Topology, offers: &[Offer]) -> Option<String> {
    let devices = Device::all();
    let mut names = Vec::from_iter(topology.nics().map(topology::Nic::name));
    names.retain(|name| offers.iter().all(|offer| offer.nic() != *name));
    names.retain(|name| devices.iter().all(|device| device.name != *name));
    let why = "down, without an address that peers can use, or not in FI_TCP_IFACE";
    (!names.is_empty()).then(|| format!("passed over as {why}: {}", names.join(", ")))
}

impl Nic {
    fn locate(offer: &Offer, topology: &Topology) -> Self {
        let pci = offer.pci.map(|at| PciAddress::new(at.domain, at.bus, at.device, at.function));
        let located = topology.locate(offer.nic(), pci);
        Self {
            name: offer.nic().into(),
            ip: offer.ip,
            pci: located.pci().map(|pci| pci.to_string()),
            package: located.package(),
        }
    }
}

impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.name)?;
        if let Some(ip) = self.ip {
            write!(f, " ({ip})")?;
        }
        if let Some(pci) = &self.pci {
            write!(f, " at {pci}")?;
        }
        if let Some(package) = self.package {
            write!(f, " on package {package}")?;
        }
        Ok(())
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.libfabric {
            Some(Library { version, path }) => writeln!(f, "libfabric      {version} at {path}")?,
            None => writeln!(f, "libfabric      none")?,
        }
        for Fabric { provider, nics, passed_over, tuning } in &self.providers {
            let lines = nics.iter().map(Nic::to_string).chain(passed_over.iter().cloned());
            let lines = lines.chain(tuning.iter().map(|advice| format!("note: {advice}")));
            for (number, line) in lines.enumerate() {
                writeln!(f, "{:15}{line}", if number == 0 { provider } else { "" })?;
            }
        }
        write!(f, "{}", self.limits)?;
        finding::write_all(f, &self.findings)
    }
}
