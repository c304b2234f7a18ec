//! Sleeping until a queue has work.

use std::ffi::c_int;

use crate::fid::call;
use crate::{CallError, Domain};

/// How to wait for an endpoint.
#[derive(Debug)]
pub enum Wait {
    /// It has work now: poll again.
    Ready,
    /// It needs no poll until one of its descriptors is ready.
    OnDescriptors,
    /// The provider cannot say when it has work, as efa cannot before libfabric 2.5.
    Unsupported,
}

/// A queue's wait object.
pub(crate) struct Waitable {
    queue: *mut sys::fid,
    kind: sys::fi_wait_obj,
    domain: Domain,
}

// SAFETY: every domain is opened with `FI_THREAD_SAFE`.
unsafe impl Send for Waitable {}

impl Waitable {
    /// For a queue of this domain, that was opened with this kind of wait object.
    pub fn new(domain: &Domain, queue: *mut sys::fid, kind: sys::fi_wait_obj) -> Self {
        Self { queue, kind, domain: domain.clone() }
    }

    /// Arms the queue's descriptors, and adds them to `watch`.
    ///
    /// # Safety
    /// The queue must still be open.
    #[doc(alias("fi_trywait", "FI_GETWAIT"))]
    pub unsafe fn prepare(&mut self, watch: &mut Vec<libc::pollfd>) -> Wait {
        if self.kind == sys::FI_WAIT_NONE {
            return Wait::Unsupported;
        }
        // SAFETY: the caller's promise.
        let armed = unsafe {
            call!("fi_trywait", self.domain.fabric(), ops.trywait(&raw mut self.queue, 1))
                .and_then(|_| self.list_descriptors(watch))
        };
        match armed {
            Ok(()) => Wait::OnDescriptors,
            Err(error) if error.is_busy() => Wait::Ready,
            Err(_) => Wait::Unsupported,
        }
    }

    unsafe fn list_descriptors(&self, watch: &mut Vec<libc::pollfd>) -> Result<(), CallError> {
        // SAFETY: the caller's promise. Each kind of wait object is given what it fills in.
        let get =
            |out| unsafe { call!("fi_control", self.queue, ops.control(sys::FI_GETWAIT, out)) };
        let unknown = libc::pollfd { fd: -1, events: libc::POLLIN, revents: 0 };
        if self.kind == sys::FI_WAIT_FD {
            let mut fd: c_int = -1;
            return get((&raw mut fd).cast()).map(|_| watch.push(libc::pollfd { fd, ..unknown }));
        }
        let mut list = sys::fi_wait_pollfd { change_index: 0, nfds: 0, fd: watch.as_mut_ptr() };
        // This fails for lack of room, and says how much is needed.
        _ = get((&raw mut list).cast());
        let first = watch.len();
        watch.resize(first + list.nfds, unknown);
        list.fd = watch[first..].as_mut_ptr();
        get((&raw mut list).cast())?;
        // The first says that the list has changed, and only the provider's own sleeps clear it.
        watch[first] = unknown;
        Ok(())
    }
}
