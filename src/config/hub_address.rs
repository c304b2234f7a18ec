//! Where the ranks of a job meet.

use std::{fmt, net::IpAddr, ops::RangeInclusive};

/// Below torchrun's ports, Kubernetes' node ports and those that the kernel hands out.
const FIRST_PORT: u16 = 20_000;
const PORTS: u16 = 9_000;
/// How many of them one job may try.
const TRIES: u16 = 4;

/// `job` tells a launcher's job from the others that it may share a host with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum HubAddress {
    /// The address that was set.
    Explicit { host: String, port: u16 },
    /// A launcher has named rank 0's host, where it takes the first free one of
    /// [`HubAddress::ports`].
    OnHost { host: String, job: u64 },
    /// A launcher has put all ranks on this host, where rank 0 takes any port and posts it.
    Local { job: u64 },
}

impl HubAddress {
    pub fn parse(addr: &str) -> Result<Self, String> {
        let parsed = Self::parse_to_listen(addr)?;
        if parsed.ports().contains(&0) { Err(malformed(addr)) } else { Ok(parsed) }
    }

    /// As [`Self::parse`], but port 0 stands for any.
    pub fn parse_to_listen(addr: &str) -> Result<Self, String> {
        let lowered = addr.trim().to_lowercase();
        let bare =
            lowered.strip_prefix("tcp://").map_or(&*lowered, |url| url.trim_end_matches('/'));
        let parsed = bare.rsplit_once(':').and_then(|(host, port)| {
            let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
            let host = bracketed.or((!host.contains([':', '/'])).then_some(host))?.trim();
            let port = port.trim().parse().ok().filter(|_| !host.is_empty())?;
            Some(Self::Explicit { host: host.into(), port })
        });
        parsed.ok_or_else(|| malformed(addr))
    }

    pub fn is_loopback(&self) -> bool {
        let is_loopback = |ip: IpAddr| ip.to_canonical().is_loopback();
        self.host() == "localhost" || self.host().parse().is_ok_and(is_loopback)
    }

    pub fn host(&self) -> &str {
        match self {
            Self::Explicit { host, .. } | Self::OnHost { host, .. } => host,
            Self::Local { .. } => "127.0.0.1",
        }
    }

    /// The ports that rank 0 may listen on, in the order that it tries them.
    pub fn ports(&self) -> RangeInclusive<u16> {
        match *self {
            Self::Explicit { port, .. } => port..=port,
            Self::OnHost { job, .. } => {
                let first = FIRST_PORT + (job % u64::from(PORTS - TRIES)) as u16;
                first..=first + (TRIES - 1)
            }
            Self::Local { .. } => 0..=0,
        }
    }

    pub fn job(&self) -> Option<u64> {
        match *self {
            Self::Explicit { .. } => None,
            Self::OnHost { job, .. } | Self::Local { job } => Some(job),
        }
    }
}

fn malformed(addr: &str) -> String {
    format!("{addr:?} is not like host:7100 or [::1]:7100")
}

impl fmt::Display for HubAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (first, last) = self.ports().into_inner();
        match self {
            Self::Explicit { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Explicit { host, port } => write!(f, "{host}:{port}"),
            Self::OnHost { host, .. } => write!(f, "{host}, ports {first} to {last}"),
            Self::Local { .. } => f.write_str("this host"),
        }
    }
}
