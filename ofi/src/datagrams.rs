//! Reaching peers through the provider's own reliable datagram endpoint, as efa and verbs do.

use std::collections::HashMap;
use std::mem;
use std::ops::RangeInclusive;
use std::ptr::null_mut;

use sys::Padded;

use crate::address::Address;
use crate::completion::CompletionQueue;
use crate::events::Events;
use crate::fid::{Fid, call};
use crate::{CallError, Error, Peer, Result};

/// Fields drop in order: the endpoint, then what is bound to it.
#[doc(alias = "FI_EP_RDM")]
pub(crate) struct Datagrams {
    pub endpoint: Fid<sys::fid_ep>,
    table: Fid<sys::fid_av>,
    /// efa aborts the process if it has an internal error and nowhere to report it.
    events: Events,
    _completions: CompletionQueue,
    pub address: Address,
    peers: HashMap<Peer, Address>,
    /// The event queue is looked at each time that this wraps.
    polls: u8,
}

impl Datagrams {
    pub fn open(
        completions: CompletionQueue,
        ports: Option<RangeInclusive<u16>>,
    ) -> Result<Self, CallError> {
        let domain = &completions.domain;
        let events = Events::open(domain, sys::FI_WAIT_NONE)?;
        // SAFETY: zeros are the default attributes. The endpoint is opened last, so it is dropped
        // first on failure, as it is in `Self`.
        unsafe {
            let mut attr =
                Padded::new(sys::fi_av_attr { type_: sys::FI_AV_TABLE, ..mem::zeroed() });
            let (parent, attr) = (domain.as_ptr(), attr.as_mut_ptr());
            let table =
                Fid::open(|out| call!("fi_av_open", parent, ops.av_open(attr, out, null_mut())))?;
            let others = [events.queue.object.base(), table.base()];
            let endpoint = domain
                .listen_at(ports, |info| domain.open_endpoint(info, 0, others, &completions))?;
            let address = Address::of(endpoint.as_ptr())?;
            let (peers, polls) = Default::default();
            Ok(Self { endpoint, table, events, _completions: completions, address, peers, polls })
        }
    }

    #[doc(alias = "fi_av_insert")]
    pub fn add_peer(&mut self, address: Address) -> Result<Peer> {
        if address.len() != self.address.len() {
            return Err(Error::ForeignAddress);
        }
        let (table, mut peer) = (self.table.as_ptr(), sys::FI_ADDR_UNSPEC);
        // SAFETY: the provider takes the length from the address's family, and there is room for any.
        let added = unsafe {
            call!("fi_av_insert", table, ops.insert(address.as_raw(), 1, &mut peer, 0, null_mut()))
        }?;
        if added != 1 {
            return Err(Error::ForeignAddress);
        }
        self.peers.insert(Peer(peer), address);
        Ok(Peer(peer))
    }

    /// Forgets a peer, and returns its address.
    ///
    /// # Safety
    /// As for [`Endpoint::reconnect`](crate::Endpoint::reconnect).
    #[doc(alias = "fi_av_remove")]
    pub unsafe fn remove_peer(&mut self, mut peer: Peer) -> Result<Address> {
        let address = self.peers.remove(&peer).expect("one of our peers");
        // SAFETY: the caller's promise.
        unsafe { call!("fi_av_remove", self.table.as_ptr(), ops.remove(&mut peer.0, 1, 0)) }?;
        Ok(address)
    }

    /// Call it with each poll. Only errors ever come to this kind of endpoint's event queue.
    pub fn tend(&mut self) -> Result<(), CallError> {
        self.polls = self.polls.wrapping_add(1);
        if self.polls == 0
            && let Some(failure) = self.events.next_failure()
        {
            return Err(failure.error);
        }
        Ok(())
    }
}
