//! Follows operations from posting to completion.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::mem::{self, MaybeUninit};
use std::ptr::null_mut;
use std::sync::Arc;

use sys::Padded;

use crate::fid::call;
use crate::queue::Queue;
use crate::{CallError, Domain, Provider};

/// The most completions taken in one poll. rxm finds up to 32 each time that it is asked.
const BATCH: usize = 64;

/// The end of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// What the operation was posted with.
    pub token: u64,
    /// For a receive, the length of the message.
    pub result: Result<usize, CallError>,
}

/// Each endpoint that is bound to it keeps one of these.
pub(crate) type CompletionQueue = Arc<Queue<sys::fid_cq>>;

/// A completion queue, with a context for each operation that it has room for. An operation needs
/// a free context, so the queue cannot overrun.
pub(crate) struct Completions {
    pub queue: CompletionQueue,
    /// Scratch space that the provider may use while an operation is pending.
    contexts: Box<[UnsafeCell<[usize; CONTEXT_WORDS]>]>,
    /// The operation of each context that is in use.
    pending: Box<[Option<Pending>]>,
    free: Vec<usize>,
    /// Whether operations may be pending on an endpoint that has been closed.
    has_orphans: bool,
}

#[derive(Clone, Copy)]
struct Pending {
    call: &'static str,
    token: u64,
    /// The address of the provider's endpoint that has it, or [`CLOSED`].
    endpoint: usize,
}

const CLOSED: usize = 0;

const CONTEXT_WORDS: usize = size_of::<sys::fi_context2>() / size_of::<usize>();

fn wait_object(provider: Provider, is_old_tcp: bool) -> sys::fi_wait_obj {
    match provider {
        // Where efa has a descriptor, only `fi_cq_sread` arms and drains it. A caller that slept
        // on it would miss completions, or spin.
        Provider::Efa => sys::FI_WAIT_NONE,
        // That provider polls through its wait object, and epoll adds a microsecond to a message.
        Provider::Tcp if is_old_tcp => sys::FI_WAIT_POLLFD,
        Provider::Tcp | Provider::Verbs => sys::FI_WAIT_FD,
    }
}

impl Completions {
    pub fn open(domain: &Domain, depth: usize) -> Result<Self, CallError> {
        // SAFETY: zeros are the default attributes.
        let open = |wait_obj| unsafe {
            let format = sys::FI_CQ_FORMAT_MSG;
            let mut attr =
                Padded::new(sys::fi_cq_attr { size: depth, format, wait_obj, ..mem::zeroed() });
            let attr = attr.as_mut_ptr();
            Queue::open(domain, wait_obj, |out| {
                call!("fi_cq_open", domain.as_ptr(), ops.cq_open(attr, out, null_mut()))
            })
        };
        let queue = match open(wait_object(domain.offer().provider, domain.is_old_tcp())) {
            Err(error) if error.code == libc::ENOSYS => open(sys::FI_WAIT_NONE),
            queue => queue,
        };
        Ok(Self {
            queue: Arc::new(queue?),
            contexts: (0..depth).map(|_| UnsafeCell::default()).collect(),
            pending: vec![None; depth].into(),
            free: (0..depth).rev().collect(),
            has_orphans: false,
        })
    }

    pub fn room(&self) -> usize {
        self.free.len()
    }

    /// The address of each open endpoint on which a read has yet to complete.
    pub fn readers(&self) -> impl Iterator<Item = usize> {
        let reads = self.pending.iter().flatten().filter(|it| it.call == "fi_readmsg");
        reads.map(|read| read.endpoint).filter(|&endpoint| endpoint != CLOSED)
    }

    /// Whether anything but receives is pending.
    pub fn is_transmitting(&self) -> bool {
        self.pending.iter().flatten().any(|operation| operation.call != "fi_recv")
    }

    /// Notes that `endpoint` has been closed. tcp drops a read in silence if its request had not
    /// left, so whatever is still pending there once the queue is empty is failed by us.
    pub fn orphan(&mut self, endpoint: *mut sys::fid_ep) {
        for operation in self.pending.iter_mut().flatten() {
            if operation.endpoint == endpoint.addr() {
                operation.endpoint = CLOSED;
                self.has_orphans = true;
            }
        }
    }

    pub fn has_orphans(&self) -> bool {
        self.has_orphans
    }

    #[cold]
    fn fail_orphans(&mut self, out: &mut Vec<Completion>) {
        self.has_orphans = false;
        for (index, entry) in self.pending.iter_mut().enumerate() {
            if let Some(Pending { call, token, .. }) = entry.take_if(|it| it.endpoint == CLOSED) {
                self.free.push(index);
                out.push(Completion { token, result: Err(CallError::new(call, libc::ECANCELED)) });
            }
        }
    }

    /// Lends `post` a context, which stays taken if it succeeds.
    pub fn track(
        &mut self,
        call: &'static str,
        endpoint: *mut sys::fid_ep,
        token: u64,
        post: impl FnOnce(*mut c_void) -> Result<usize, CallError>,
    ) -> Result<(), CallError> {
        let &index = self.free.last().ok_or(CallError::new(call, libc::EAGAIN))?;
        post(self.contexts[index].get().cast())?;
        self.free.pop();
        self.pending[index] = Some(Pending { call, token, endpoint: endpoint.addr() });
        Ok(())
    }

    /// Appends a batch of completions to `out`.
    pub fn poll(&mut self, out: &mut Vec<Completion>) -> Result<(), CallError> {
        let mut entries = [const { MaybeUninit::<sys::fi_cq_msg_entry>::uninit() }; BATCH];
        let (queue, buffer) = (self.queue.object.as_ptr(), entries.as_mut_ptr().cast());
        // SAFETY: the buffer has room for a batch in the queue's format.
        match unsafe { call!("fi_cq_read", queue, ops.read(buffer, BATCH)) } {
            Ok(count) => {
                for entry in &entries[..count] {
                    // SAFETY: the provider wrote `count` entries.
                    let entry = unsafe { entry.assume_init_ref() };
                    if let Some(Pending { token, .. }) = self.release(entry.op_context) {
                        out.push(Completion { token, result: Ok(entry.len) });
                    }
                }
                Ok(())
            }
            Err(error) if error.is_busy() => {
                if self.has_orphans {
                    self.fail_orphans(out);
                }
                Ok(())
            }
            Err(error) if error.code == sys::FI_EAVAIL => {
                out.push(self.take_failure()?);
                Ok(())
            }
            Err(error) => Err(error),
        }
    }

    /// A failure that belongs to no operation is returned as an error.
    fn take_failure(&mut self) -> Result<Completion, CallError> {
        let queue = self.queue.object.as_ptr();
        // SAFETY: zeros ask for no details to be copied out, and the entry has room to have grown.
        let entry = unsafe {
            let mut entry = Padded::<sys::fi_cq_err_entry>::new(mem::zeroed());
            call!("fi_cq_readerr", queue, ops.readerr(entry.as_mut_ptr(), 0))?;
            entry.known
        };
        match self.release(entry.op_context) {
            Some(Pending { call, token, .. }) => {
                Ok(Completion { token, result: Err(CallError::new(call, entry.err)) })
            }
            None => Err(CallError::new("fi_cq_read", entry.err)),
        }
    }

    fn release(&mut self, context: *mut c_void) -> Option<Pending> {
        let offset = context.addr().checked_sub(self.contexts.as_ptr().addr())?;
        let index = offset / size_of::<sys::fi_context2>();
        let operation = self.pending.get_mut(index)?.take()?;
        self.free.push(index);
        Some(operation)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn efa_alone_is_never_slept_on() {
        let is_polled = |provider| wait_object(provider, false) == sys::FI_WAIT_NONE;
        assert_eq!(Provider::ALL.map(is_polled), [true, false, false]);
    }
}
