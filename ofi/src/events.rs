//! An endpoint's event queue.

use std::mem;
use std::ptr::null_mut;

use sys::Padded;

use crate::fid::call;
use crate::info::Infos;
use crate::queue::Queue;
use crate::{CallError, Domain};

/// With room for the most that a caller can send with its request.
#[repr(C)]
#[doc(alias = "fi_eq_cm_entry")]
struct Entry {
    object: *mut sys::fid,
    info: *mut sys::fi_info,
    greeting: [u8; 256],
}

/// The objects named here are open, since closing one removes its events.
pub(crate) enum Event {
    /// Someone asks to connect, and says this. The info is for accepting or rejecting.
    Request(Infos, Vec<u8>),
    Connected(*mut sys::fid),
    /// The connection is over, or could not be made.
    Ended(*mut sys::fid),
    /// The host refused or reset the call, or the listener rejected it and gave no reason.
    Refused(*mut sys::fid),
}

pub(crate) struct Failure {
    object: *mut sys::fid,
    pub error: CallError,
    /// Whether a listener that rejected the call sent anything with that.
    has_reason: bool,
}

pub(crate) struct Events {
    pub queue: Queue<sys::fid_eq>,
}

impl Events {
    #[doc(alias = "fi_eq_open")]
    pub fn open(domain: &Domain, wait_obj: sys::fi_wait_obj) -> Result<Self, CallError> {
        // SAFETY: zeros are the default attributes.
        let queue = unsafe {
            let mut attr = Padded::new(sys::fi_eq_attr { wait_obj, ..mem::zeroed() });
            let (fabric, attr) = (domain.fabric(), attr.as_mut_ptr());
            let open = |out| call!("fi_eq_open", fabric, ops.eq_open(attr, out, null_mut()));
            Queue::open(domain, wait_obj, open)?
        };
        Ok(Self { queue })
    }

    /// Advances handshakes, and takes the next event. Over tcp it costs a system call.
    #[doc(alias = "fi_eq_read")]
    pub fn next(&mut self) -> Option<Event> {
        // 1.17 takes the end of a socket for whatever error this thread last had, and so may spin.
        errno::set_errno(errno::Errno(0));
        let queue = self.queue.object.as_ptr();
        // SAFETY: zeros are a valid entry, and it has the length given. A request's info is ours.
        unsafe {
            let (mut kind, mut entry) = (0, mem::zeroed::<Entry>());
            let (start, room) = ((&raw mut entry).cast(), size_of::<Entry>());
            let read = call!("fi_eq_read", queue, ops.read(&mut kind, start, room, 0));
            match (read, kind) {
                (Ok(len), sys::FI_CONNREQ) => {
                    let greeting =
                        entry.greeting[..len - mem::offset_of!(Entry, greeting)].to_vec();
                    Some(Event::Request(self.queue.domain.infos().adopt(entry.info), greeting))
                }
                (Ok(_), sys::FI_CONNECTED) => Some(Event::Connected(entry.object)),
                (Ok(_), sys::FI_SHUTDOWN) => Some(Event::Ended(entry.object)),
                (Err(error), _) if error.code == sys::FI_EAVAIL => {
                    let Failure { object, error, has_reason } = self.next_failure()?;
                    tracing::trace!(%error, "a connection has failed");
                    if matches!(error.code, libc::ECONNREFUSED | libc::ECONNRESET) && !has_reason {
                        Some(Event::Refused(object))
                    } else {
                        Some(Event::Ended(object))
                    }
                }
                _ => None,
            }
        }
    }

    #[doc(alias = "fi_eq_readerr")]
    pub fn next_failure(&mut self) -> Option<Failure> {
        let queue = self.queue.object.as_ptr();
        // SAFETY: zeros ask for no details to be copied out, and the entry has room to have grown.
        unsafe {
            let mut entry = Padded::<sys::fi_eq_err_entry>::new(mem::zeroed());
            let read = call!("fi_eq_readerr", queue, ops.readerr(entry.as_mut_ptr(), 0));
            let failure = Failure {
                object: entry.known.fid,
                error: CallError::new("fi_eq_read", entry.known.err),
                has_reason: entry.known.err_data_size > 0,
            };
            matches!(read, Ok(1..)).then_some(failure)
        }
    }
}
