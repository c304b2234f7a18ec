//! A NIC, opened.

use std::ops::RangeInclusive;
use std::ptr::{self, null_mut};
use std::sync::Arc;

use crate::completion::CompletionQueue;
use crate::error::check;
use crate::fid::{Fid, call};
use crate::info::{Info, Infos};
use crate::{CallError, Error, Libfabric, Offer, Provider, Result, Version, dmabuf};

/// An open NIC, on which regions are registered and endpoints opened. Clones share it.
#[derive(Clone)]
#[doc(alias("fid_domain", "fid_fabric"))]
pub struct Domain(Arc<Shared>);

/// Fields drop in order, which is the order that libfabric needs them closed in.
struct Shared {
    domain: Fid<sys::fid_domain>,
    fabric: Fid<sys::fid_fabric>,
    infos: Infos,
    /// Where in `infos` the offer is.
    position: usize,
    offer: Offer,
    /// Whether it was opened with `FI_HMEM`.
    has_hmem: bool,
}

impl Domain {
    /// Opens the NIC that `offer` describes.
    #[doc(alias("fi_domain", "fi_fabric"))]
    pub fn open(libfabric: Libfabric, offer: &Offer) -> Result<Self> {
        Self::open_with(libfabric, offer, false)
    }

    /// As [`Self::open`], for a NIC that is also to [reach GPUs](crate::Region::register_dmabuf).
    #[doc(alias = "FI_HMEM")]
    pub fn open_for_gpus(libfabric: Libfabric, offer: &Offer) -> Result<Self> {
        let (provider, version) = (offer.provider, libfabric.version());
        let reason = if provider == Provider::Tcp {
            "tcp reaches only host memory".into()
        } else if version < dmabuf::FIRST_RELEASE {
            format!("libfabric {version} takes no dmabuf, which needs {}", dmabuf::FIRST_RELEASE)
        } else {
            return Self::open_with(libfabric, offer, provider == Provider::Efa);
        };
        Err(Error::Unavailable { provider, reason })
    }

    fn open_with(libfabric: Libfabric, offer: &Offer, has_hmem: bool) -> Result<Self> {
        let provider = offer.provider;
        let query = if has_hmem { Infos::query_hmem } else { Infos::query };
        let infos = query(libfabric.0, provider)?;
        let found = infos.iter().enumerate().find(|(_, info)| info.describe(provider) == *offer);
        let Some((position, info)) = found else {
            let reason = if has_hmem {
                format!(
                    "{provider} offers no FI_HMEM on {}; libfabric must be built with CUDA",
                    offer.nic()
                )
            } else {
                format!("{provider} no longer offers {}", offer.nic())
            };
            return Err(Error::Unavailable { provider, reason });
        };
        let info = info.as_ptr();
        // SAFETY: the info is libfabric's own answer, and the domain drops before the fabric, both
        // here and in `Shared`.
        let (fabric, domain) = unsafe {
            let fabric = Fid::open(|out| {
                let status = (libfabric.0.fi_fabric)((*info).fabric_attr, out, null_mut());
                check("fi_fabric", status as isize)
            })?;
            let domain = Fid::open(|out| {
                call!("fi_domain", fabric.as_ptr(), ops.domain(info, out, null_mut()))
            })?;
            (fabric, domain)
        };
        Ok(Self(Arc::new(Shared {
            domain,
            fabric,
            infos,
            position,
            offer: offer.clone(),
            has_hmem,
        })))
    }

    /// The offer that was opened.
    pub fn offer(&self) -> &Offer {
        &self.0.offer
    }

    pub(crate) fn as_ptr(&self) -> *mut sys::fid_domain {
        self.0.domain.as_ptr()
    }

    pub(crate) fn fabric(&self) -> *mut sys::fid_fabric {
        self.0.fabric.as_ptr()
    }

    /// Opens an endpoint, binds it to the `others` and to `completions`, and enables it.
    ///
    /// # Safety
    /// All must be of this domain, and outlive the result.
    #[doc(alias("fi_endpoint", "fi_enable"))]
    pub(crate) unsafe fn open_endpoint(
        &self,
        info: Info<'_>,
        context: usize,
        others: [*mut sys::fid; 2],
        completions: &CompletionQueue,
    ) -> Result<Fid<sys::fid_ep>, CallError> {
        let (info, context) = (info.as_ptr(), ptr::without_provenance_mut(context));
        // SAFETY: the caller's promise. The provider only stores the context.
        unsafe {
            let endpoint = Fid::<sys::fid_ep>::open(|out| {
                call!("fi_endpoint", self.as_ptr(), ops.endpoint(info, out, context))
            })?;
            let both_ways = (completions.object.base(), sys::FI_SEND | sys::FI_RECV);
            for (other, flags) in others.map(|other| (other, 0)).into_iter().chain([both_ways]) {
                call!("fi_ep_bind", endpoint.base(), ops.bind(other, flags))?;
            }
            if self.0.has_hmem {
                dmabuf::require_peer_access(endpoint.as_ptr())?;
            }
            call!("fi_enable", endpoint.base(), ops.control(sys::FI_ENABLE, null_mut()))?;
            Ok(endpoint)
        }
    }

    /// Calls `listen` with an info for each of `ports`, until one is free. With no ports given, or
    /// no IP address, the provider chooses.
    pub(crate) fn listen_at<T>(
        &self,
        ports: Option<RangeInclusive<u16>>,
        listen: impl Fn(Info<'_>) -> Result<T, CallError>,
    ) -> Result<T, CallError> {
        let Some(ports) = ports.filter(|_| self.offer().ip.is_some()) else {
            return listen(self.info());
        };
        // Twice over, since two processes that try a port at the same moment can both fail.
        for port in ports.clone().chain(ports) {
            // SAFETY: the offer has an IP address.
            let infos = unsafe { self.infos().with_port(self.info(), port) }?;
            match listen(infos.iter().next().expect("the copy")) {
                // rxm asks verbs for the address again, which has no answer for a port in use.
                Err(CallError { code: libc::EADDRINUSE | libc::ENODATA, .. }) => {}
                result => return result,
            }
        }
        Err(CallError::new("fi_listen", libc::EADDRINUSE))
    }

    /// Whether this is the tcp provider that libfabric 1.18 replaced.
    pub(crate) fn is_old_tcp(&self) -> bool {
        self.is_older(Provider::Tcp, Version::new(1, 18))
    }

    /// Whether this is an efa provider that waits for its sends as it closes an endpoint.
    pub(crate) fn is_old_efa(&self) -> bool {
        self.is_older(Provider::Efa, Version::new(2, 5))
    }

    fn is_older(&self, provider: Provider, than: Version) -> bool {
        self.offer().provider == provider
            && sys::Library::loaded().is_some_and(|library| library.version < than)
    }

    pub(crate) fn infos(&self) -> &Infos {
        &self.0.infos
    }

    pub(crate) fn info(&self) -> Info<'_> {
        self.0.infos.iter().nth(self.0.position).expect("found there by `open`")
    }
}
