//! Reliable datagram endpoints.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::ptr::null_mut;

use sys::Padded;

use crate::address::Address;
use crate::closing::Hazard;
use crate::completion::Completions;
use crate::connections::Connections;
use crate::datagrams::Datagrams;
use crate::fid::call;
use crate::{CallError, Completion, Domain, Error, Local, Offer, Provider, Remote, Result, Wait};

/// `FI_OPT_ENDPOINT`, and an option that is newer than the headers of our bindings.
const OPT_ENDPOINT: c_int = 0;
const OPT_EMULATED_READ: c_int = 1 - (0xefa << 16);

/// No provider of ours reads more pieces at once.
pub(crate) const MAX_PIECES: usize = 4;

/// An endpoint's number for a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "fi_addr_t")]
pub struct Peer(pub(crate) sys::fi_addr_t);

/// What has become of the connection to a peer. Only tcp says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Notice {
    /// Its last connection has ended. The next post makes another.
    Closed,
    /// A call was refused: nothing listens at its address, or something else does.
    Refused,
}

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
#[doc(alias = "fid_ep")]
pub struct Endpoint {
    pub(crate) objects: ManuallyDrop<Objects>,
    pub(crate) hazard: Hazard,
}

/// Fields drop in order: the provider's endpoints, then the contexts of their operations.
pub(crate) struct Objects {
    reach: Reach,
    pub completions: Completions,
    domain: Domain,
}

/// How posts get to peers.
#[expect(clippy::large_enum_variant, reason = "a rail has one, and every post goes through it")]
enum Reach {
    Datagrams(Datagrams),
    Connections(Connections),
}

impl Endpoint {
    /// Opens an endpoint that can have `depth` operations pending, receives included.
    pub fn open(domain: &Domain, depth: usize) -> Result<Self, CallError> {
        Self::open_at(domain, depth, None)
    }

    /// As [`Self::open`], at the first free one of `ports`, or else fails with `EADDRINUSE`. efa has
    /// no ports, and ignores them.
    pub fn open_at(
        domain: &Domain,
        depth: usize,
        ports: Option<RangeInclusive<u16>>,
    ) -> Result<Self, CallError> {
        let completions = Completions::open(domain, depth)?;
        let queue = completions.queue.clone();
        let reach = match domain.offer().provider {
            Provider::Tcp => Reach::Connections(Connections::open(queue, ports)?),
            _ => Reach::Datagrams(Datagrams::open(queue, ports)?),
        };
        let hazard = if domain.is_old_tcp() {
            Hazard::PendingReads
        } else if domain.is_old_efa() {
            Hazard::PendingPackets
        } else {
            Hazard::None
        };
        let objects = ManuallyDrop::new(Objects { reach, completions, domain: domain.clone() });
        Ok(Self { objects, hazard })
    }

    /// What peers pass to [`Self::add_peer`] in order to reach this endpoint. Over tcp it holds a
    /// secret, without which nobody can.
    pub fn address(&self) -> &[u8] {
        match &self.objects.reach {
            Reach::Datagrams(datagrams) => &datagrams.address,
            Reach::Connections(connections) => &connections.address,
        }
    }

    /// The offer that its domain was opened for.
    pub fn offer(&self) -> &Offer {
        self.objects.domain.offer()
    }

    /// Where it listens, if its provider uses IP addresses.
    pub fn socket_address(&self) -> Option<SocketAddr> {
        // Both IP families have the port after the family.
        let &[_, _, high, low, ..] = self.address() else { return None };
        Some(SocketAddr::new(self.offer().ip?, u16::from_be_bytes([high, low])))
    }

    /// Learns a peer's address, without contacting it. Before RMA, each side adds the other.
    pub fn add_peer(&mut self, address: &[u8]) -> Result<Peer> {
        let address = Address::new(address).ok_or(Error::ForeignAddress)?;
        match &mut self.objects.reach {
            Reach::Datagrams(datagrams) => datagrams.add_peer(address),
            Reach::Connections(connections) => connections.add_peer(address),
        }
    }

    /// The provider's endpoint that posts to `peer`.
    #[inline]
    fn to(&mut self, peer: Peer) -> Result<*mut sys::fid_ep, CallError> {
        match &mut self.objects.reach {
            Reach::Datagrams(datagrams) => Ok(datagrams.endpoint.as_ptr()),
            Reach::Connections(connections) => connections.to(peer),
        }
    }

    /// Over verbs, ends the connection to a peer and returns the peer's new number. What is pending
    /// fails, and the next post connects again. Left alone, rxm goes on using a queue pair that has
    /// failed, and the only way to stop that is to forget the peer.
    ///
    /// # Safety
    /// `peer` must be from this endpoint, and not be used again. rxm crashes on a connection that
    /// it could not start, so either the last post to the peer must have been accepted, or one
    /// must be pending though a poll has just found nothing.
    pub unsafe fn reconnect(&mut self, peer: Peer) -> Result<Peer> {
        let is_verbs = self.objects.domain.offer().provider == Provider::Verbs;
        match &mut self.objects.reach {
            Reach::Datagrams(datagrams) if is_verbs => {
                // SAFETY: the caller's promise.
                let address = unsafe { datagrams.remove_peer(peer) }?;
                datagrams.add_peer(address)
            }
            _ => Ok(peer),
        }
    }

    /// Forgets a peer and ends the connections to it, so that it reads our memory no further. What
    /// is pending fails in the next polls. It can be added again.
    ///
    /// # Safety
    /// `peer` must be from this endpoint, and not be used again. Over verbs it must be as
    /// [`Self::reconnect`] requires. Over efa, nothing may be pending.
    pub unsafe fn remove_peer(&mut self, peer: Peer) -> Result<()> {
        let Objects { reach, completions, .. } = &mut *self.objects;
        match reach {
            // SAFETY: the caller's promise.
            Reach::Datagrams(datagrams) => unsafe { datagrams.remove_peer(peer) }.map(drop),
            Reach::Connections(connections) => {
                connections.remove_peer(peer, completions);
                Ok(())
            }
        }
    }

    /// Over tcp on Linux, ends the connections that the network has stopped carrying. Their pending
    /// operations fail, and the next post connects again.
    pub fn break_dead_connections(&mut self) {
        if let Reach::Connections(connections) = &self.objects.reach {
            connections.break_dead();
        }
    }

    /// How many receives frozen peers could tie up. Over tcp, each connection holds one from the
    /// first byte of a message to the last.
    pub fn receives_at_risk(&self) -> usize {
        match &self.objects.reach {
            Reach::Datagrams(_) => 0,
            Reach::Connections(connections) => connections.up,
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
        let (endpoint, start, len) = (self.to(to)?, message.as_ptr().cast(), message.len());
        // SAFETY: the provider has finished with the bytes when it returns.
        unsafe { call!("fi_inject", endpoint, msg.inject(start, len, to.0)) }.map(drop)
    }

    /// Sends a message. Its completion frees the buffer, and says nothing about the receiver.
    ///
    /// # Safety
    /// See [Posting](Self#posting).
    #[doc(alias = "fi_send")]
    pub unsafe fn send(&mut self, to: Peer, from: Local<'_>, token: u64) -> Result<(), CallError> {
        let (endpoint, Local { start, len, descriptor, .. }) = (self.to(to)?, from);
        // SAFETY: the caller's promise.
        self.objects.completions.track("fi_send", endpoint, token, |context| unsafe {
            call!("fi_send", endpoint, msg.send(start, len, descriptor, to.0, context))
        })
    }

    /// Offers a buffer for one message from anyone.
    ///
    /// # Safety
    /// See [Posting](Self#posting).
    #[doc(alias = "fi_recv")]
    pub unsafe fn receive(&mut self, into: Local<'_>, token: u64) -> Result<(), CallError> {
        let endpoint = match &self.objects.reach {
            Reach::Datagrams(datagrams) => datagrams.endpoint.as_ptr(),
            Reach::Connections(connections) => connections.receiver.as_ptr(),
        };
        let (Local { start, len, descriptor, .. }, anyone) = (into, sys::FI_ADDR_UNSPEC);
        // SAFETY: the caller's promise.
        self.objects.completions.track("fi_recv", endpoint, token, |context| unsafe {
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
        let endpoint = self.to(from)?;
        let mut sources = [sys::fi_rma_iov { addr: 0, len: 0, key: 0 }; MAX_PIECES];
        let mut targets = [libc::iovec { iov_base: null_mut(), iov_len: 0 }; MAX_PIECES];
        let (mut descriptors, mut count) = ([null_mut(); MAX_PIECES], 0);
        for (Remote { key, address }, Local { start, len, descriptor, .. }) in pieces {
            sources[count] = sys::fi_rma_iov { addr: address, len, key };
            targets[count] = libc::iovec { iov_base: start, iov_len: len };
            descriptors[count] = descriptor;
            count += 1;
        }
        self.objects.completions.track("fi_readmsg", endpoint, token, |context| {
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
        let endpoint = self.to(to)?;
        let source = libc::iovec { iov_base: from.start, iov_len: from.len };
        let target = sys::fi_rma_iov { addr: target.address, len: from.len, key: target.key };
        self.objects.completions.track("fi_writemsg", endpoint, token, |context| {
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
        let (Objects { reach, completions, .. }, old) = (&mut *self.objects, out.len());
        let polled = completions.poll(out);
        match reach {
            Reach::Datagrams(datagrams) => polled.and_then(|()| datagrams.tend()),
            Reach::Connections(connections) => {
                let is_urgent = out.get(old).is_some_and(|done| done.result.is_err());
                connections.tend(is_urgent, completions);
                polled
            }
        }
    }

    /// Takes something that polls have found out about a peer.
    #[inline]
    pub fn next_notice(&mut self) -> Option<(Peer, Notice)> {
        match &mut self.objects.reach {
            Reach::Datagrams(_) => None,
            Reach::Connections(connections) => connections.notices.pop(),
        }
    }

    /// Says how to wait, and adds what to wait on to `watch`. Call it before every sleep: the
    /// descriptors are armed only by this, and any other call may change them.
    ///
    /// A connection that finishes during a poll leaves no trace, so a caller with a busy post and
    /// nothing pending must wake by itself to try again. Any caller should wake a few times a
    /// second, which is when idle connections of strangers are closed.
    pub fn prepare_to_wait(&mut self, watch: &mut Vec<libc::pollfd>) -> Wait {
        let Objects { reach, completions, .. } = &mut *self.objects;
        match reach {
            Reach::Datagrams(_) => completions.queue.prepare_to_wait(watch),
            Reach::Connections(connections) => connections.prepare_to_wait(watch, completions),
        }
    }

    /// Over tcp, ends every connection. What is pending fails in the next polls.
    pub(crate) fn end_connections(&mut self) {
        if let Objects { reach: Reach::Connections(connections), completions, .. } =
            &mut *self.objects
        {
            connections.remove_all_peers(completions);
        }
    }

    /// Whether efa moves the bytes of reads in software. A provider that does not say may do so.
    #[doc(alias("fi_getopt", "FI_OPT_EFA_EMULATED_READ"))]
    pub fn emulates_reads(&self) -> bool {
        let Reach::Datagrams(datagrams) = &self.objects.reach else { return true };
        let (mut is_emulated, mut len) = (true, size_of::<bool>());
        let (endpoint, out) = (datagrams.endpoint.as_ptr(), (&raw mut is_emulated).cast());
        // SAFETY: the endpoint is open, and the option is a C `bool`, for which there is room.
        let answer = unsafe {
            call!("fi_getopt", endpoint, ops.getopt(OPT_ENDPOINT, OPT_EMULATED_READ, out, &mut len))
        };
        answer.is_err() || is_emulated
    }
}
