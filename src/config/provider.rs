//! The choice of transport.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::Error;

/// What carries a job's traffic. A named provider carries all of it, or the join fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Provider {
    /// Shared memory within a host, and between hosts the best fabric that all ranks have.
    #[default]
    Auto,
    /// Amazon's Elastic Fabric Adapter.
    Efa,
    /// InfiniBand and RoCE.
    Verbs,
    /// The kernel's sockets.
    Tcp,
    /// Shared memory, for a job on one host.
    Shm,
}

impl Provider {
    fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Efa => "efa",
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
            Self::Shm => "shm",
        }
    }

    /// What to add to the address of a rail that never answers.
    pub(crate) fn if_unreachable(self) -> Option<&'static str> {
        (self == Self::Tcp)
            .then_some("which any firewall must pass (RAILCAST_PORTS sets the range)")
    }

    /// The fabrics that this choice allows, the best first.
    pub(crate) fn fabrics(self) -> impl Iterator<Item = (Self, ofi::Provider)> {
        let all = [
            (Self::Efa, ofi::Provider::Efa),
            (Self::Verbs, ofi::Provider::Verbs),
            (Self::Tcp, ofi::Provider::Tcp),
        ];
        all.into_iter().filter(move |(fabric, _)| self == Self::Auto || self == *fabric)
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Provider {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut all = [Self::Auto, Self::Efa, Self::Verbs, Self::Tcp, Self::Shm].into_iter();
        all.find(|provider| provider.name().eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
            super::bad(super::PROVIDER, format!("{text:?} is not auto, efa, verbs, tcp or shm"))
        })
    }
}
