//! Asks `fi_getinfo`, and translates its answers into [`Offer`]s.

use std::ffi::{CStr, c_char, c_int};
use std::net::IpAddr;
use std::ptr::{self, NonNull};
use std::{iter, marker::PhantomData};

use sys::{Library, fi_info};

use crate::endpoint::MAX_PIECES;
use crate::environment::rxm_buffer_size;
use crate::error::check;
use crate::{CallError, Limits, Modes, Offer, PciAddress, Provider, Version, dmabuf};

/// What fits in one packet of every EFA device, with the provider's headers.
const EFA_EAGER: usize = 8000;
/// tcp has no limit. This much spreads the cost of a system call thin, and stays in the cache.
/// With its headers it is under the 64 KiB that the kernel sends at a time.
const TCP_EAGER: usize = 65_000;
/// efa locks a packet buffer of about this size for each entry of its queues.
const EFA_PACKET: usize = 9 << 10;
/// rxm's two pools start with 1025 buffers each, behind headers of up to this size.
const RXM_BUFFERS: usize = 2 * 1025;
const RXM_HEADER: usize = 512;

/// A list that libfabric allocated. It may be empty.
pub(crate) struct Infos {
    library: &'static Library,
    head: *mut fi_info,
}

// SAFETY: the list is plain memory, which we only read.
unsafe impl Send for Infos {}
// SAFETY: as above.
unsafe impl Sync for Infos {}

impl Infos {
    pub fn query(library: &'static Library, provider: Provider) -> Result<Self, CallError> {
        let hints = Self::hints(library, provider)?;
        Self::answer(&hints, provider.api(library.version))
    }

    /// As [`Self::query`], for NICs that take GPU memory as such.
    pub fn query_hmem(library: &'static Library, provider: Provider) -> Result<Self, CallError> {
        let hints = Self::hints(library, provider)?;
        // SAFETY: the hints are ours alone, and complete.
        unsafe {
            (*hints.head).caps |= dmabuf::FI_HMEM;
            (*(*hints.head).domain_attr).mr_mode |= dmabuf::FI_MR_HMEM;
        }
        Self::answer(&hints, dmabuf::FIRST_RELEASE)
    }

    fn answer(hints: &Self, api: Version) -> Result<Self, CallError> {
        let (library, api) = (hints.library, api.packed());
        let mut head = ptr::null_mut();
        // SAFETY: the hints are complete, and a node and service are optional.
        let status = unsafe {
            (library.fi_getinfo)(api, ptr::null(), ptr::null(), 0, hints.head, &mut head)
        };
        match check("fi_getinfo", status as isize) {
            Ok(_) => Ok(Self { library, head }),
            Err(error) if error.code == libc::ENODATA => {
                Ok(Self { library, head: ptr::null_mut() })
            }
            Err(error) => Err(error),
        }
    }

    /// Asks for no ordering, and no more than every provider has.
    fn hints(library: &'static Library, provider: Provider) -> Result<Self, CallError> {
        // SAFETY: duplicating null allocates a zeroed info with all its attributes.
        let head = unsafe { (library.fi_dupinfo)(ptr::null()) };
        let hints = Self { library, head };
        // SAFETY: the info is ours alone, and `fi_freeinfo` frees its strings with `free`.
        unsafe {
            let info = hints.head.as_mut().ok_or(CallError::new("fi_allocinfo", libc::ENOMEM))?;
            info.caps = capabilities(provider);
            info.mode = sys::FI_CONTEXT | sys::FI_CONTEXT2;
            (*info.fabric_attr).prov_name = libc::strdup(provider.layers().as_ptr());
            let domain = &mut *info.domain_attr;
            domain.mr_mode = registration_modes(provider);
            domain.threading = sys::FI_THREAD_SAFE;
            // Without this, efa fails a message whose receiver is not ready.
            domain.resource_mgmt = sys::FI_RM_ENABLED;
            let endpoint = &mut *info.ep_attr;
            if provider == Provider::Tcp {
                (endpoint.type_, endpoint.rx_ctx_cnt) = (sys::FI_EP_MSG, sys::FI_SHARED_CONTEXT);
                // A thread of the provider's own would write to memory between our polls.
                domain.data_progress = sys::FI_PROGRESS_MANUAL;
            } else {
                endpoint.type_ = sys::FI_EP_RDM;
            }
        }
        Ok(hints)
    }

    /// Takes over another list from the same library.
    ///
    /// # Safety
    /// Nothing else may use or free it.
    pub unsafe fn adopt(&self, head: *mut fi_info) -> Self {
        Self { library: self.library, head }
    }

    /// A copy of `info` whose source address has that port.
    ///
    /// # Safety
    /// The address must be an IP one.
    pub unsafe fn with_port(&self, info: Info<'_>, port: u16) -> Result<Self, CallError> {
        // SAFETY: the copy is ours alone. Both IP families have their port in the same place.
        unsafe {
            let copy = self.adopt((self.library.fi_dupinfo)(info.as_ptr()));
            let head = copy.head.as_ref().ok_or(CallError::new("fi_dupinfo", libc::ENOMEM))?;
            (*head.src_addr.cast::<libc::sockaddr_in>()).sin_port = port.to_be();
            Ok(copy)
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Info<'_>> {
        // SAFETY: each entry lives as long as the list.
        let next = |entry: &NonNull<fi_info>| NonNull::new(unsafe { entry.as_ref() }.next);
        iter::successors(NonNull::new(self.head), next).map(|entry| Info(entry, PhantomData))
    }
}

impl Drop for Infos {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and may be null.
        unsafe { (self.library.fi_freeinfo)(self.head) };
    }
}

fn capabilities(provider: Provider) -> u64 {
    let transfers = sys::FI_MSG | sys::FI_RMA;
    match provider {
        // Asking for remote peers alone keeps efa from handing local ones to shm, which checks no
        // keys and cannot sleep. It still reaches them, through the NIC.
        Provider::Efa => transfers | sys::FI_REMOTE_COMM,
        Provider::Verbs | Provider::Tcp => transfers,
    }
}

/// The rules that we agree to follow.
fn registration_modes(provider: Provider) -> c_int {
    match provider {
        // Without `FI_MR_LOCAL`, the provider would register our buffers again for each transfer.
        Provider::Efa | Provider::Verbs => {
            sys::FI_MR_LOCAL | sys::FI_MR_VIRT_ADDR | sys::FI_MR_ALLOCATED | sys::FI_MR_PROV_KEY
        }
        // Keys chosen in software would count up from zero, for anyone to guess.
        Provider::Tcp => 0,
    }
}

/// One answer in a list.
#[derive(Clone, Copy)]
pub(crate) struct Info<'a>(NonNull<fi_info>, PhantomData<&'a Infos>);

impl Info<'_> {
    pub fn as_ptr(self) -> *mut fi_info {
        self.0.as_ptr()
    }

    /// In a request to connect, the caller's address.
    pub fn destination(&self) -> &[u8] {
        // SAFETY: the address is null or `dest_addrlen` bytes, which live as long as the list.
        unsafe {
            let fi_info { dest_addr, dest_addrlen, .. } = *self.0.as_ref();
            if dest_addr.is_null() {
                return &[];
            }
            std::slice::from_raw_parts(dest_addr.cast(), dest_addrlen)
        }
    }

    pub fn describe(self, provider: Provider) -> Offer {
        // SAFETY: an answer has all five sets of attributes, and its names are C strings or null.
        unsafe {
            let info = self.0.as_ref();
            let (fabric, domain) = (&*info.fabric_attr, &*info.domain_attr);
            let (tx, rx) = (&*info.tx_attr, &*info.rx_attr);
            let eager = match provider {
                Provider::Efa => EFA_EAGER,
                Provider::Verbs => rxm_buffer_size(),
                Provider::Tcp => TCP_EAGER,
            };
            Offer {
                provider,
                layers: text(fabric.prov_name),
                fabric: text(fabric.name),
                domain: text(domain.name),
                // An EFA address starts with a GID, which is no socket address.
                ip: self.ip().filter(|_| provider != Provider::Efa),
                pci: self.pci(),
                limits: Limits {
                    inject: tx.inject_size,
                    eager,
                    transfer: (*info.ep_attr).max_msg_size,
                    pieces: tx.iov_limit.min(tx.rma_iov_limit).clamp(1, MAX_PIECES),
                    locked: match provider {
                        Provider::Efa => (tx.size + rx.size) * EFA_PACKET,
                        Provider::Verbs => RXM_BUFFERS * (eager + RXM_HEADER),
                        Provider::Tcp => 0,
                    },
                },
                modes: Modes {
                    local_regions: domain.mr_mode & sys::FI_MR_LOCAL != 0,
                    virtual_addresses: domain.mr_mode & sys::FI_MR_VIRT_ADDR != 0,
                    provider_keys: domain.mr_mode & sys::FI_MR_PROV_KEY != 0,
                },
            }
        }
    }

    fn ip(self) -> Option<IpAddr> {
        // SAFETY: the source address is null or `src_addrlen` bytes from `malloc`, and we read no
        // more than that.
        unsafe {
            let fi_info { src_addr, src_addrlen, .. } = *self.0.as_ref();
            if src_addr.is_null() || src_addrlen < size_of::<libc::sockaddr_in>() {
                return None;
            }
            let v4 = &*src_addr.cast::<libc::sockaddr_in>();
            match c_int::from(v4.sin_family) {
                libc::AF_INET => Some(v4.sin_addr.s_addr.to_ne_bytes().into()),
                libc::AF_INET6 if src_addrlen >= size_of::<libc::sockaddr_in6>() => {
                    Some((*src_addr.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into())
                }
                _ => None,
            }
        }
    }

    fn pci(self) -> Option<PciAddress> {
        // SAFETY: each pointer is null or part of the list, and the bus type tags the union.
        let pci = unsafe {
            let bus = self.0.as_ref().nic.as_ref()?.bus_attr.as_ref()?;
            (bus.bus_type == sys::FI_BUS_PCI).then_some(bus.attr.pci)?
        };
        Some(PciAddress {
            domain: pci.domain_id,
            bus: pci.bus_id,
            device: pci.device_id,
            function: pci.function_id,
        })
    }
}

/// # Safety
/// `name` must be a C string or null.
unsafe fn text(name: *const c_char) -> String {
    if name.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Libfabric;

    #[test]
    fn describes_an_answer_shaped_like_efas() {
        let path = std::env::var_os("RAILCAST_LIBFABRIC").map(std::path::PathBuf::from);
        let library = Libfabric::load(path.as_deref(), 1).unwrap().0;
        let list = Infos::hints(library, Provider::Efa).unwrap();
        // SAFETY: the hints are ours alone, and free what is allocated here.
        unsafe {
            let info = &mut *list.head;
            assert_eq!(info.caps & (sys::FI_LOCAL_COMM | sys::FI_REMOTE_COMM), sys::FI_REMOTE_COMM);
            (*info.fabric_attr).name = libc::strdup(c"efa".as_ptr());
            (*info.domain_attr).name = libc::strdup(c"rdmap16s27-rdm".as_ptr());
            (info.src_addr, info.src_addrlen) = (libc::calloc(32, 1), 32);
            (*info.src_addr.cast::<libc::sockaddr>()).sa_family = libc::AF_INET as _;
        }
        let offers = list.iter().map(|info| info.describe(Provider::Efa)).collect();
        let [offer] = &Offer::choose(offers)[..] else { panic!("not one offer") };
        assert_eq!((offer.nic(), offer.ip), ("rdmap16s27", None));
        assert!(offer.limits.eager < 8 << 10);
        let modes = offer.modes;
        assert!(modes.local_regions && modes.virtual_addresses && modes.provider_keys);
    }
}
