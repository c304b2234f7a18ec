//! The providers that we support, and how to ask for each.

use std::ffi::CStr;
use std::fmt;

use crate::Version;

/// A kind of fabric. The order is that of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Provider {
    /// Amazon's Elastic Fabric Adapter.
    Efa,
    /// InfiniBand, RoCE and iWARP.
    Verbs,
    /// The kernel's sockets.
    Tcp,
}

impl Provider {
    /// Every provider, fastest first.
    pub const ALL: [Self; 3] = [Self::Efa, Self::Verbs, Self::Tcp];

    /// The name that users know.
    pub fn name(self) -> &'static str {
        match self {
            Self::Efa => "efa",
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
        }
    }

    /// Whether registering memory locks it, and so counts against the process's limit.
    pub fn locks_memory(self) -> bool {
        self != Self::Tcp
    }

    /// Whether an operation that has failed has also stopped. Over a connection it has, since the
    /// connection is gone; efa can report a failure with segments still in flight.
    pub fn stops_on_failure(self) -> bool {
        self != Self::Efa
    }

    /// Whether a failed send keeps every later one to that peer from arriving. efa numbers an
    /// endpoint's messages, and its receiver waits for the missing number for ever.
    pub fn failed_sends_leave_gaps(self) -> bool {
        self == Self::Efa
    }

    /// libfabric's name for it. Verbs needs rxm on top to make a reliable datagram endpoint.
    pub(crate) fn layers(self) -> &'static CStr {
        match self {
            Self::Efa => c"efa",
            Self::Verbs => c"verbs;ofi_rxm",
            Self::Tcp => c"tcp",
        }
    }

    /// The API to ask `library` for. Below 1.18, efa leaves the RDMA of p4d and p5 devices off.
    pub(crate) fn api(self, library: Version) -> Version {
        match self {
            Self::Efa => library.min(Version::new(1, 18)),
            Self::Verbs | Self::Tcp => Version::OLDEST,
        }
    }

    /// Whether `filter`, a value of `FI_PROVIDER`, hides this provider. It lists the providers to
    /// keep, or after a `^` those to drop; rxm is kept unless it is dropped by name.
    pub(crate) fn is_hidden_by(self, filter: &str) -> bool {
        let layers = self.layers().to_string_lossy();
        let is_ours = |name: &str| layers.split(';').any(|layer| layer.eq_ignore_ascii_case(name));
        let is_core = |name: &str| self.name().eq_ignore_ascii_case(name);
        match filter.strip_prefix('^') {
            Some(dropped) => dropped.split(',').any(is_ours),
            None => !filter.is_empty() && !filter.split([',', ';']).any(is_core),
        }
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::Provider::{Efa, Tcp, Verbs};
    use super::*;

    #[test]
    fn efa_asks_for_the_api_that_turns_rdma_on() {
        assert_eq!(Efa.api(Version::new(2, 6)), Version::new(1, 18));
        assert_eq!(Efa.api(Version::new(1, 18)), Version::new(1, 18));
        assert_eq!(Efa.api(Version::OLDEST), Version::OLDEST);
    }

    #[test]
    fn filters_hide_what_libfabric_hides() {
        for (filter, hidden) in [
            ("", &[][..]),
            ("tcp", &[Efa, Verbs]),
            ("TCP,efa", &[Verbs]),
            ("verbs;ofi_rxm", &[Efa, Tcp]),
            ("^efa,shm", &[Efa]),
            ("^ofi_rxm", &[Verbs]),
        ] {
            let found = Provider::ALL.into_iter().filter(|p| p.is_hidden_by(filter));
            assert_eq!(found.collect::<Vec<_>>(), hidden, "{filter}");
        }
    }
}
