//! The loaded library, and what it offers on this host.

use std::env;
use std::path::Path;

use crate::environment::Host;
use crate::info::Infos;
use crate::{Device, Error, Offer, Provider, Result, Version};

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

    /// For each of the provider's RDMA devices that is not among `offers`, why not.
    pub fn passed_over(self, provider: Provider, offers: &[Offer]) -> Vec<String> {
        let is_left_out = |device: &Device| {
            device.provider == provider && offers.iter().all(|offer| offer.nic() != device.name)
        };
        Device::all().into_iter().filter(is_left_out).map(|d| d.why_not_offered()).collect()
    }

    fn why_missing(self, provider: Provider) -> String {
        let mut causes = self.passed_over(provider, &[]);
        if provider == Provider::Tcp {
            causes.push(
                "it must be built with that provider, and needs an interface that is up, has an \
                 address and matches any FI_TCP_IFACE; FI_LOG_LEVEL=info shows more"
                    .into(),
            );
        }
        let filter = env::var("FI_PROVIDER").unwrap_or_default();
        match (!causes.is_empty(), provider.is_hidden_by(&filter)) {
            (true, true) => format!("FI_PROVIDER={filter} hides {provider}; unset it"),
            (false, true) => format!(
                "/dev/infiniband has no {provider} device, and FI_PROVIDER={filter} would hide one"
            ),
            (false, false) => format!("/dev/infiniband has no {provider} device"),
            (true, false) => format!(
                "libfabric {} ({}) offers no {provider} endpoint: {}",
                self.version(),
                self.path().display(),
                causes.join("; ")
            ),
        }
    }
}
