//! Reliable datagram endpoints.

use std::collections::HashMap;
use std::mem::{self, ManuallyDrop};
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::time::{Duration, Instant};
use std::{env, thread};

use sys::Padded;

use crate::completion::Completions;
use crate::fid::{Fid, call};
use crate::{CallError, Completion, Domain, Error, Local, Provider, Remote, Result, Version, Wait};

/// How long a drop waits for reads that it dare not cut short. Only a frozen peer takes as long.
const LAST_READS: Duration = Duration::from_millis(100);

/// No provider of ours reads more pieces at once.
pub(crate) const MAX_PIECES: usize = 4;

/// Room for an address. Ours take from 16 bytes to 48.
#[repr(C, align(8))]
struct AddressBuffer([u8; 64]);

/// An endpoint's number for a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "fi_addr_t")]
pub struct Peer(sys::fi_addr_t);

/// Sends messages to any number of peers, and reads and writes their memory, in no promised order.
///
/// Nothing moves unless the endpoint is polled, not even peers' reads. Any post may be
/// [busy](CallError::is_busy).
///
/// # Posting
/// A post that succeeds gives one [`Completion`] with its token, unless the peer falls silent.
/// The caller promises that:
///
/// - the [`Peer`] is from this endpoint, and the [`Local`] is from a region of its domain with the
///   right [`Access`](crate::Access);
/// - the region is kept, and the bytes are left to the fabric, until the operation succeeds, or
///   fails on a provider that [stops on failure](crate::Provider::stops_on_failure), or the
///   endpoint is dropped.
#[doc(alias("fid_ep", "FI_EP_RDM"))]
pub struct Endpoint {
    objects: ManuallyDrop<Objects>,
    address: Vec<u8>,
    peer_addresses: HashMap<Peer, Vec<u8>>,
    /// The event queue is looked at each time that this wraps.
    polls: u8,
}

/// Fields drop in order: the endpoint, then what is bound to it, then their parent.
struct Objects {
    fid: Fid<sys::fid_ep>,
    completions: Completions,
    peers: Fid<sys::fid_av>,
    /// efa aborts the process if it has an internal error and nowhere to report it.
    events: Fid<sys::fid_eq>,
    domain: Domain,
}

impl Endpoint {
    /// Opens an endpoint that can have `depth` operations pending, receives included.
    #[doc(alias("fi_endpoint", "fi_enable"))]
    pub fn open(domain: &Domain, depth: usize) -> Result<Self, CallError> {
        let completions = Completions::open(domain, depth)?;
        let (fabric, parent, info) = (domain.fabric(), domain.as_ptr(), domain.info().as_ptr());
        // SAFETY: zeros are the default attributes. The endpoint is opened last, so it is dropped
        // first on failure, as it is in `Self`.
        unsafe {
            let mut attr = Padded::<sys::fi_eq_attr>::new(mem::zeroed());
            let attr = attr.as_mut_ptr();
            let events =
                Fid::open(|out| call!("fi_eq_open", fabric, ops.eq_open(attr, out, null_mut())))?;
            let mut attr =
                Padded::new(sys::fi_av_attr { type_: sys::FI_AV_TABLE, ..mem::zeroed() });
            let attr = attr.as_mut_ptr();
            let peers =
                Fid::open(|out| call!("fi_av_open", parent, ops.av_open(attr, out, null_mut())))?;
            let fid =
                Fid::open(|out| call!("fi_endpoint", parent, ops.endpoint(info, out, null_mut())))?;

            let both_ways = sys::FI_SEND | sys::FI_RECV;
            for (other, flags) in
                [(events.base(), 0), (peers.base(), 0), (completions.base(), both_ways)]
            {
                call!("fi_ep_bind", fid.base(), ops.bind(other, flags))?;
            }
            call!("fi_enable", fid.base(), ops.control(sys::FI_ENABLE, null_mut()))?;

            let mut buffer = AddressBuffer([0; _]);
            let (name, mut len) = (buffer.0.as_mut_ptr().cast(), buffer.0.len());
            call!("fi_getname", fid.as_ptr(), cm.getname(name, &mut len))?;
            let address = buffer.0[..len].to_vec();
            let objects = Objects { fid, completions, peers, events, domain: domain.clone() };
            Ok(Self {
                objects: ManuallyDrop::new(objects),
                address,
                peer_addresses: HashMap::new(),
                polls: 0,
            })
        }
    }

    /// What peers pass to [`Self::add_peer`] in order to reach this endpoint.
    #[doc(alias = "fi_getname")]
    pub fn address(&self) -> &[u8] {
        &self.address
    }

    /// Learns a peer's address, without contacting it. Before RMA, each side adds the other.
    #[doc(alias = "fi_av_insert")]
    pub fn add_peer(&mut self, address: &[u8]) -> Result<Peer> {
        if address.len() != self.address.len() {
            return Err(Error::ForeignAddress);
        }
        let mut buffer = AddressBuffer([0; _]);
        buffer.0[..address.len()].copy_from_slice(address);
        let (name, mut peer) = (buffer.0.as_ptr().cast(), sys::FI_ADDR_UNSPEC);
        // SAFETY: the provider takes the length from the address's family, and the buffer is long
        // enough for any.
        let added = unsafe {
            call!(
                "fi_av_insert",
                self.objects.peers.as_ptr(),
                ops.insert(name, 1, &mut peer, 0, null_mut())
            )
        }?;
        if added != 1 {
            return Err(Error::ForeignAddress);
        }
        self.peer_addresses.insert(Peer(peer), address.to_vec());
        Ok(Peer(peer))
    }

    /// Over verbs, ends the connection to a peer and returns the peer's new number. What is pending
    /// fails, and the next post connects again. Left alone, rxm goes on using a queue pair that has
    /// failed, and the only way to stop that is to forget the peer.
    ///
    /// # Safety
    /// `peer` must be from this endpoint, and not be used again. rxm crashes on a connection that
    /// it could not start, so either the last post to the peer must have been accepted, or one
    /// must be pending though a poll has just found nothing.
    #[doc(alias = "fi_av_remove")]
    pub unsafe fn reconnect(&mut self, mut peer: Peer) -> Result<Peer> {
        if self.objects.domain.offer().provider != Provider::Verbs {
            return Ok(peer);
        }
        let address = self.peer_addresses[&peer].clone();
        // SAFETY: the caller's promise.
        unsafe {
            call!("fi_av_remove", self.objects.peers.as_ptr(), ops.remove(&mut peer.0, 1, 0))
        }?;
        self.add_peer(&address)
    }

    /// Over tcp on Linux, ends the connections that the network has stopped carrying. Their pending
    /// operations fail, and the next post connects again.
    pub fn break_dead_connections(&mut self) {
        #[cfg(target_os = "linux")]
        if self.objects.domain.offer().provider == Provider::Tcp {
            let peers = self.peer_addresses.values().map(Vec::as_slice).collect();
            crate::sockets::break_dead(&self.address, &peers);
        }
    }

    /// How many more operations can be pending.
    pub fn room(&self) -> usize {
        self.objects.completions.room()
    }

    /// Sends a copy of a message that is within [`Limits::inject`](crate::Limits::inject). Neither
    /// success nor failure is reported later.
    ///
    /// # Safety
    /// `to` must be from this endpoint.
    #[doc(alias = "fi_inject")]
    pub unsafe fn inject(&mut self, to: Peer, message: &[u8]) -> Result<(), CallError> {
        if message.len() > self.objects.domain.offer().limits.inject {
            return Err(CallError::new("fi_inject", libc::EMSGSIZE));
        }
        let (start, len) = (message.as_ptr().cast(), message.len());
        // SAFETY: the provider has finished with the bytes when it returns.
        unsafe { call!("fi_inject", self.objects.fid.as_ptr(), msg.inject(start, len, to.0)) }
            .map(drop)
    }

    /// Sends a message. Its completion frees the buffer, and says nothing about the receiver.
    ///
    /// # Safety
    /// See [Posting](Self#posting).
    #[doc(alias = "fi_send")]
    pub unsafe fn send(&mut self, to: Peer, from: Local<'_>, token: u64) -> Result<(), CallError> {
        let (endpoint, Local { start, len, descriptor, .. }) = (self.objects.fid.as_ptr(), from);
        // SAFETY: the caller's promise.
        self.objects.completions.track("fi_send", token, |context| unsafe {
            call!("fi_send", endpoint, msg.send(start, len, descriptor, to.0, context))
        })
    }

    /// Offers a buffer for one message from anyone.
    ///
    /// # Safety
    /// See [Posting](Self#posting).
    #[doc(alias = "fi_recv")]
    pub unsafe fn receive(&mut self, into: Local<'_>, token: u64) -> Result<(), CallError> {
        let (endpoint, Local { start, len, descriptor, .. }) = (self.objects.fid.as_ptr(), into);
        let anyone = sys::FI_ADDR_UNSPEC;
        // SAFETY: the caller's promise.
        self.objects.completions.track("fi_recv", token, |context| unsafe {
            call!("fi_recv", endpoint, msg.recv(start, len, descriptor, anyone, context))
        })
    }

    /// Fills each local piece from a peer's memory, in one operation of up to
    /// [`Limits::pieces`](crate::Limits::pieces). With tcp or verbs, a wrong key or range also fails
    /// the other operations pending with that peer.
    ///
    /// # Safety
    /// See [Posting](Self#posting).
    #[doc(alias("fi_read", "fi_readmsg"))]
    pub unsafe fn read<'a>(
        &mut self,
        from: Peer,
        pieces: impl IntoIterator<Item = (Remote, Local<'a>)>,
        token: u64,
    ) -> Result<(), CallError> {
        let endpoint = self.objects.fid.as_ptr();
        let mut sources = [sys::fi_rma_iov { addr: 0, len: 0, key: 0 }; MAX_PIECES];
        let mut targets = [libc::iovec { iov_base: null_mut(), iov_len: 0 }; MAX_PIECES];
        let (mut descriptors, mut count) = ([null_mut(); MAX_PIECES], 0);
        for (Remote { key, address }, Local { start, len, descriptor, .. }) in pieces {
            sources[count] = sys::fi_rma_iov { addr: address, len, key };
            targets[count] = libc::iovec { iov_base: start, iov_len: len };
            descriptors[count] = descriptor;
            count += 1;
        }
        self.objects.completions.track("fi_readmsg", token, |context| {
            let mut message = Padded::new(sys::fi_msg_rma {
                msg_iov: targets.as_ptr(),
                desc: descriptors.as_mut_ptr(),
                iov_count: count,
                addr: from.0,
                rma_iov: sources.as_ptr(),
                rma_iov_count: count,
                context,
                data: 0,
            });
            let flags = sys::FI_COMPLETION;
            // SAFETY: the caller's promise. The provider copies the message and its vectors.
            unsafe { call!("fi_readmsg", endpoint, rma.readmsg(message.as_mut_ptr(), flags)) }
        })
    }

    /// Writes to a peer's memory. It completes only when the bytes are in place there; by default,
    /// tcp would report success even for a write that was refused.
    ///
    /// # Safety
    /// See [Posting](Self#posting). efa can be busy with part of a long write already posted.
    #[doc(alias("fi_writemsg", "FI_DELIVERY_COMPLETE"))]
    pub unsafe fn write(
        &mut self,
        to: Peer,
        target: Remote,
        mut from: Local<'_>,
        token: u64,
    ) -> Result<(), CallError> {
        let endpoint = self.objects.fid.as_ptr();
        let source = libc::iovec { iov_base: from.start, iov_len: from.len };
        let target = sys::fi_rma_iov { addr: target.address, len: from.len, key: target.key };
        self.objects.completions.track("fi_writemsg", token, |context| {
            let mut message = Padded::new(sys::fi_msg_rma {
                msg_iov: &source,
                desc: &mut from.descriptor,
                iov_count: 1,
                addr: to.0,
                rma_iov: &target,
                rma_iov_count: 1,
                context,
                data: 0,
            });
            let flags = sys::FI_COMPLETION | sys::FI_DELIVERY_COMPLETE;
            // SAFETY: the caller's promise. The provider copies the message and its vectors.
            unsafe { call!("fi_writemsg", endpoint, rma.writemsg(message.as_mut_ptr(), flags)) }
        })
    }

    /// Makes progress, and appends a batch of completions to `out`. An error is one that the
    /// provider ties to no operation; the endpoint may well go on working.
    #[doc(alias = "fi_cq_read")]
    pub fn poll(&mut self, out: &mut Vec<Completion>) -> Result<(), CallError> {
        self.objects.completions.poll(out)?;
        self.polls = self.polls.wrapping_add(1);
        if self.polls == 0 { self.check_events() } else { Ok(()) }
    }

    /// Only errors ever come to a connectionless endpoint's event queue.
    fn check_events(&mut self) -> Result<(), CallError> {
        let events = self.objects.events.as_ptr();
        // SAFETY: zeros ask for no details to be copied out, and the entry has room to have grown.
        unsafe {
            let mut entry = Padded::<sys::fi_eq_err_entry>::new(mem::zeroed());
            match call!("fi_eq_readerr", events, ops.readerr(entry.as_mut_ptr(), 0)) {
                Ok(1..) => Err(CallError::new("fi_eq_read", entry.known.err)),
                Ok(0) | Err(_) => Ok(()),
            }
        }
    }

    /// What to sleep on, where the provider has such a thing.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.objects.completions.descriptor()
    }

    /// Says how to wait. Call it before every sleep: the descriptor is armed only by this.
    ///
    /// A connection that finishes during a poll leaves no trace, so a caller with a busy post and
    /// nothing pending must wake by itself to try again.
    #[doc(alias = "fi_trywait")]
    pub fn prepare_to_wait(&mut self) -> Wait {
        self.objects.completions.prepare_to_wait()
    }

    /// On closing, 1.17's tcp provider frees a half-received read twice, and crashes.
    fn must_stay_open(&self) -> bool {
        let Objects { domain, completions, .. } = &*self.objects;
        domain.offer().provider == Provider::Tcp
            && sys::Library::loaded().is_some_and(|library| library.version < Version::new(1, 18))
            && completions.has_pending("fi_readmsg")
            // That gives the endpoint a thread, which only closing stops.
            && env::var_os("FI_OFI_RXM_DATA_AUTO_PROGRESS").is_none()
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let deadline = Instant::now() + LAST_READS;
        while self.must_stay_open() {
            if Instant::now() > deadline {
                // Never polled again, it touches its buffers no more than if it were closed.
                return tracing::debug!("leaking an endpoint whose reads have stalled");
            }
            _ = self.poll(&mut Vec::new());
            thread::yield_now();
        }
        // SAFETY: nothing uses them after this.
        unsafe { ManuallyDrop::drop(&mut self.objects) };
    }
}
