//! What libfabric offers, as plain data, and the choice among offers.

use std::fmt;
use std::net::IpAddr;

use crate::Provider;

/// One way to open an endpoint on one NIC.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias = "fi_info")]
#[non_exhaustive]
pub struct Offer {
    /// The provider that was asked.
    pub provider: Provider,
    /// libfabric's name for the layers that answered, such as `verbs;ofi_rxm`.
    pub layers: String,
    /// The fabric: a subnet, or for efa a choice of protocol.
    pub fabric: String,
    /// The domain, which is named after the NIC.
    pub domain: String,
    /// The address that an endpoint would listen on.
    pub ip: Option<IpAddr>,
    /// Where the NIC is, unless it is made of software.
    pub pci: Option<PciAddress>,
    /// What an endpoint can do.
    pub limits: Limits,
    /// What the provider expects in return.
    pub modes: Modes,
}

/// Sizes, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The longest message that can be injected.
    pub inject: usize,
    /// The longest message that is sent whole, without asking the receiver. Two endpoints can
    /// talk only if they agree on this.
    pub eager: usize,
    /// The longest message, read or write.
    pub transfer: usize,
    /// The most pieces in one read. This one is a count.
    pub pieces: usize,
    /// About how much memory an endpoint locks for itself, some of it only when first used.
    pub locked: usize,
}

/// A provider's rules for memory. [`Region`](crate::Region) follows them all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Modes {
    /// Local buffers need registering too.
    #[doc(alias = "FI_MR_LOCAL")]
    pub local_regions: bool,
    /// Peers name memory by its address, not by its offset in a region.
    #[doc(alias = "FI_MR_VIRT_ADDR")]
    pub virtual_addresses: bool,
    /// The provider chooses keys.
    #[doc(alias = "FI_MR_PROV_KEY")]
    pub provider_keys: bool,
}

/// A device's place on the PCI bus, displayed as `0000:10:1b.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct PciAddress {
    pub domain: u16,
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
    }
}

impl Offer {
    /// The name of the RDMA device or network interface, as `ibv_devices` or `ip` shows it.
    pub fn nic(&self) -> &str {
        match self.provider {
            Provider::Efa => self.domain.strip_suffix("-rdm").unwrap_or(&self.domain),
            Provider::Verbs | Provider::Tcp => &self.domain,
        }
    }

    /// Keeps one offer for each device, or with tcp for each address. Those whose address is
    /// likeliest to reach other hosts come first.
    pub fn choose(mut offers: Vec<Self>) -> Vec<Self> {
        offers.retain(Self::is_usable);
        offers.sort_by_key(|offer| Scope::of(offer.ip));
        let mut chosen: Vec<Self> = Vec::new();
        for offer in offers {
            if !chosen.iter().any(|earlier| earlier.stands_for(&offer)) {
                chosen.push(offer);
            }
        }
        chosen
    }

    fn is_usable(&self) -> bool {
        self.layers.as_bytes() == self.provider.layers().to_bytes()
            && match self.provider {
                // efa-direct is listed first, but has no RMA at all on older devices.
                Provider::Efa => self.fabric == "efa",
                // Each device appears again for XRC, whose endpoints reach only their own kind.
                // One without an IP address has an `AF_IB` one, which no IP rail can connect to.
                Provider::Verbs => !self.domain.ends_with("-xrc") && self.ip.is_some(),
                // A link-local address means nothing without the sender's own interface number.
                Provider::Tcp => Scope::of(self.ip) < Scope::LinkLocalV6,
            }
    }

    fn stands_for(&self, other: &Self) -> bool {
        (self.provider, &self.domain) == (other.provider, &other.domain)
            && (self.provider != Provider::Tcp || self.ip == other.ip)
    }
}

/// Kinds of address, best first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    V4,
    V6,
    Loopback,
    LinkLocalV4,
    LinkLocalV6,
    NotIp,
}

impl Scope {
    fn of(ip: Option<IpAddr>) -> Self {
        match ip {
            Some(ip) if ip.is_loopback() => Self::Loopback,
            Some(IpAddr::V4(ip)) if ip.is_link_local() => Self::LinkLocalV4,
            Some(IpAddr::V6(ip)) if ip.is_unicast_link_local() => Self::LinkLocalV6,
            Some(IpAddr::V4(_)) => Self::V4,
            Some(IpAddr::V6(_)) => Self::V6,
            None => Self::NotIp,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Chooses among rows of layers, fabric, domain and address.
    fn choose(provider: Provider, rows: &[[&str; 4]]) -> Vec<String> {
        let offers = rows.iter().map(|[layers, fabric, domain, ip]| Offer {
            provider,
            layers: layers.to_string(),
            fabric: fabric.to_string(),
            domain: domain.to_string(),
            ip: ip.parse().ok(),
            pci: None,
            limits: Limits::default(),
            modes: Modes::default(),
        });
        let summary = |offer: Offer| match offer.ip {
            Some(ip) => format!("{} {ip}", offer.nic()),
            None => format!("{} {}", offer.nic(), offer.fabric),
        };
        Offer::choose(offers.collect()).into_iter().map(summary).collect()
    }

    #[test]
    fn efa_passes_over_the_direct_fabric_and_layered_datagrams() {
        let rows = [
            ["efa", "efa-direct", "rdmap79s0-rdm", ""],
            ["efa", "efa-direct", "rdmap80s0-rdm", ""],
            ["efa", "efa", "rdmap79s0-rdm", ""],
            ["efa", "efa", "rdmap80s0-rdm", ""],
            ["efa;ofi_rxd", "efa", "rdmap79s0-dgrm", ""],
        ];
        assert_eq!(choose(Provider::Efa, &rows), ["rdmap79s0 efa", "rdmap80s0 efa"]);
        assert!(choose(Provider::Efa, &rows[..2]).is_empty());
    }

    #[test]
    fn verbs_takes_each_device_once_at_its_best_ip_address() {
        let rows = [
            ["verbs;ofi_rxm", "IB", "mlx5_2", ""],
            ["verbs;ofi_rxm", "IB", "mlx5_0", "fe80::1"],
            ["verbs;ofi_rxm", "IB", "mlx5_0-xrc", "192.0.2.1"],
            ["verbs;ofi_rxm", "IB", "mlx5_0", "192.0.2.1"],
            ["verbs;ofi_rxm", "IB", "mlx5_1", "192.0.2.2"],
            ["verbs;ofi_rxd", "IB", "mlx5_1-dgram", ""],
        ];
        let chosen = choose(Provider::Verbs, &rows);
        assert_eq!(chosen, ["mlx5_0 192.0.2.1", "mlx5_1 192.0.2.2"]);
    }

    #[test]
    fn tcp_takes_each_address_once_and_under_no_other_layer() {
        let rows = [
            ["tcp;ofi_rxm", "", "eth1", "192.0.2.9"],
            ["tcp", "", "lo", "127.0.0.1"],
            ["tcp", "", "eth0", "fe80::1"],
            ["tcp", "", "eth0", "2001:db8::1"],
            ["tcp", "", "eth0", "192.0.2.1"],
            ["tcp", "", "eth0", "192.0.2.1"],
        ];
        let chosen = choose(Provider::Tcp, &rows);
        assert_eq!(chosen, ["eth0 192.0.2.1", "eth0 2001:db8::1", "lo 127.0.0.1"]);
    }
}
