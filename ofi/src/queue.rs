//! What completion and event queues share: sleeping until one has work.

use std::ffi::c_int;

use crate::fid::{Fid, call};
use crate::{CallError, Domain};

/// How to wait for an endpoint.
#[derive(Debug)]
pub enum Wait {
    /// It has work now: poll again.
    Ready,
    /// It needs no poll until one of its descriptors is ready.
    OnDescriptors,
    /// The provider cannot say when it has work, as efa cannot.
    Unsupported,
}

/// Fields drop in order: the queue, then its parent.
pub(crate) struct Queue<T> {
    pub object: Fid<T>,
    kind: sys::fi_wait_obj,
    pub domain: Domain,
}

impl<T> Queue<T> {
    /// # Safety
    /// If `open` succeeds, it must have stored a new queue of this domain, with this kind of wait
    /// object, through its argument.
    pub unsafe fn open(
        domain: &Domain,
        kind: sys::fi_wait_obj,
        open: impl FnOnce(*mut *mut T) -> Result<usize, CallError>,
    ) -> Result<Self, CallError> {
        // SAFETY: the caller's promise, and the queue is stored with its domain.
        Ok(Self { object: unsafe { Fid::open(open) }?, kind, domain: domain.clone() })
    }

    /// Arms the queue's descriptors, and adds them to `watch`.
    #[doc(alias("fi_trywait", "FI_GETWAIT"))]
    pub fn prepare_to_wait(&self, watch: &mut Vec<libc::pollfd>) -> Wait {
        if self.kind == sys::FI_WAIT_NONE {
            return Wait::Unsupported;
        }
        let (fabric, mut queue) = (self.domain.fabric(), self.object.base());
        // SAFETY: the queue is open, and of this fabric.
        let armed = unsafe { call!("fi_trywait", fabric, ops.trywait(&raw mut queue, 1)) };
        match armed.and_then(|_| self.list_descriptors(watch)) {
            Ok(()) => Wait::OnDescriptors,
            Err(error) if error.is_busy() => Wait::Ready,
            Err(_) => Wait::Unsupported,
        }
    }

    fn list_descriptors(&self, watch: &mut Vec<libc::pollfd>) -> Result<(), CallError> {
        let queue = self.object.base();
        // SAFETY: the queue is open, and each kind of wait object is given what it fills in.
        let get = |out| unsafe { call!("fi_control", queue, ops.control(sys::FI_GETWAIT, out)) };
        let unknown = libc::pollfd { fd: -1, events: libc::POLLIN, revents: 0 };
        if self.kind == sys::FI_WAIT_FD {
            let mut fd: c_int = -1;
            get((&raw mut fd).cast())?;
            watch.push(libc::pollfd { fd, ..unknown });
            return Ok(());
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
