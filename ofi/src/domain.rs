//! A NIC, opened.

use std::ptr::null_mut;
use std::sync::Arc;

use crate::error::check;
use crate::fid::{Fid, call};
use crate::info::{Info, Infos};
use crate::{Error, Libfabric, Offer, Result};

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
}

impl Domain {
    /// Opens the NIC that `offer` describes.
    #[doc(alias("fi_domain", "fi_fabric"))]
    pub fn open(libfabric: Libfabric, offer: &Offer) -> Result<Self> {
        let provider = offer.provider;
        let infos = Infos::query(libfabric.0, provider)?;
        let found = infos.iter().enumerate().find(|(_, info)| info.describe(provider) == *offer);
        let Some((position, info)) = found else {
            let reason = format!("{provider} no longer offers {}", offer.nic());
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
        Ok(Self(Arc::new(Shared { domain, fabric, infos, position, offer: offer.clone() })))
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

    pub(crate) fn info(&self) -> Info<'_> {
        self.0.infos.iter().nth(self.0.position).expect("found there by `open`")
    }
}
