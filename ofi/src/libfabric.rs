//! The loaded library, and what it offers on this host.

use std::env;
use std::path::Path;

use crate::environment::Host;
use crate::info::Infos;
use crate::{Error, Offer, Provider, Result, Version};

/// The process's libfabric.
#[derive(Clone, Copy, Debug)]
pub struct Libfabric(pub(crate) &'static sys::Library);

impl Libfabric {
    /// Loads the library at `path`, or the system's, for a job of about `processes`. Only the
    /// first call loads anything, and a later one that names another library fails.
    ///
    /// Signal handlers are left as they were. On a host with RDMA devices, the first call sets
    /// some `FI_*` variables that the user has not, so make it before starting threads that read
    /// the environment from C. They have no effect if other code has started libfabric already.
    pub fn load(path: Option<&Path>, processes: usize) -> Result<Self> {
        let prepare = || Host::probe().prepare_environment(processes);
        Ok(Self(sys::Library::load(path, prepare)?))
    }

    /// The library's release.
    pub fn version(self) -> Version {
        self.0.version
    }

    /// The library's file.
    pub fn path(self) -> &'static Path {
        &self.0.path
    }

    /// What [`Offer::choose`] keeps of the provider's offers. If that is nothing, the error says
    /// why.
    #[doc(alias = "fi_getinfo")]
    pub fn offers(self, provider: Provider) -> Result<Vec<Offer>> {
        let infos = Infos::query(self.0, provider)?;
        let offers = Offer::choose(infos.iter().map(|info| info.describe(provider)).collect());
        if offers.is_empty() {
            let reason = self.why_missing(provider);
            return Err(Error::Unavailable { provider, reason });
        }
        Ok(offers)
    }

    fn why_missing(self, provider: Provider) -> String {
        let host = Host::probe();
        let filter = env::var("FI_PROVIDER").unwrap_or_default();
        let (has_device, needs) = match provider {
            Provider::Efa => (host.efa, "rdma-core's efa driver installed"),
            Provider::Verbs => (
                host.verbs,
                "an active port with an IP address, and rdma-core's driver for it installed",
            ),
            Provider::Tcp => {
                (true, "an interface that is up, has an address and matches any FI_TCP_IFACE")
            }
        };
        match (has_device, provider.is_hidden_by(&filter)) {
            (true, true) => format!("FI_PROVIDER={filter} hides {provider}; unset it"),
            (false, true) => format!(
                "/dev/infiniband has no {provider} device, and FI_PROVIDER={filter} would hide one"
            ),
            (false, false) => format!("/dev/infiniband has no {provider} device"),
            (true, false) => format!(
                "libfabric {} ({}) offers no {provider} endpoint: it must be built with that \
                 provider, and needs {needs}; FI_LOG_LEVEL=info shows more",
                self.version(),
                self.path().display()
            ),
        }
    }
}
