//! Closes an endpoint, or leaves it open where closing would crash or hang.
//!
//! An endpoint that is left open is never polled again, so it touches its buffers no more than if
//! it were closed. A device can reach them only until their regions are closed.

use std::mem::ManuallyDrop;
use std::thread;
use std::time::{Duration, Instant};

use crate::Endpoint;

/// How long a drop waits for tcp's reads to fail. They do so at once, where their sockets can be found.
const LAST_READS: Duration = Duration::from_secs(2);
/// How long it waits for efa's operations to end. A live peer takes microseconds, and a node may
/// have dozens of endpoints to close.
const LAST_PACKETS: Duration = Duration::from_millis(50);

/// What can go wrong in closing an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hazard {
    None,
    /// 1.17's tcp provider frees a half-received read twice, and crashes.
    PendingReads,
    /// Before 2.5, efa spins until every packet has been taken, and a frozen peer whose queue is
    /// full takes none. Any pending send or read may have such a packet.
    PendingPackets,
    /// As above, but with packets that belong to no operation of ours, so that we cannot wait.
    HiddenPackets,
}

impl Endpoint {
    /// Whether closing would wait for peers to take what has been sent. A drop then leaves the
    /// endpoint open if operations are pending, so its owner should first let them end.
    pub fn close_waits_for_peers(&self) -> bool {
        matches!(self.hazard, Hazard::PendingPackets | Hazard::HiddenPackets)
    }

    /// Closes the endpoint, which stops its reads. The caller has made sure that no packet waits for
    /// a peer: no send is pending, and one has ended since the last read from each peer was posted.
    pub fn close_flushed(mut self) {
        if self.hazard == Hazard::PendingPackets {
            self.hazard = Hazard::None;
        }
    }

    /// Says that a peer which may have been reading from this endpoint has stopped answering. Where
    /// the provider serves reads with packets of its own, those may now wait for ever.
    pub fn note_silent_reader(&mut self) {
        if self.close_waits_for_peers() && self.emulates_reads() {
            self.hazard = Hazard::HiddenPackets;
        }
    }

    fn can_close(&self) -> bool {
        let completions = &self.objects.completions;
        match self.hazard {
            Hazard::None => true,
            Hazard::PendingReads => completions.readers().next().is_none(),
            Hazard::PendingPackets => !completions.is_transmitting(),
            Hazard::HiddenPackets => false,
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let patience = match self.hazard {
            Hazard::None | Hazard::HiddenPackets => Duration::ZERO,
            Hazard::PendingReads => LAST_READS,
            Hazard::PendingPackets => LAST_PACKETS,
        };
        if self.hazard == Hazard::PendingReads && !self.can_close() {
            self.end_connections();
        }
        let deadline = Instant::now() + patience;
        while !self.can_close() {
            if Instant::now() >= deadline {
                tracing::debug!(hazard = ?self.hazard, "leaving an endpoint open");
                return;
            }
            // Only the ends of operations matter now, and not the endpoint's own errors.
            _ = self.poll(&mut Vec::new());
            thread::yield_now();
        }
        // SAFETY: nothing uses them after this.
        unsafe { ManuallyDrop::drop(&mut self.objects) };
    }
}

/// tcp on 127.0.0.1 stands in for efa, and its listener shows whether it was closed.
#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};

    use super::*;
    use crate::{Access, Domain, Libfabric, Provider, Region};

    fn domain() -> Domain {
        let path = std::env::var_os("RAILCAST_LIBFABRIC").map(std::path::PathBuf::from);
        let libfabric = Libfabric::load(path.as_deref(), 2).unwrap();
        let offers = libfabric.offers(Provider::Tcp).unwrap();
        let offer = offers.iter().find(|offer| offer.ip == Some(Ipv4Addr::LOCALHOST.into()));
        Domain::open(libfabric, offer.unwrap()).unwrap()
    }

    fn like_old_efa(domain: &Domain) -> Endpoint {
        let mut endpoint = Endpoint::open(domain, 8).unwrap();
        endpoint.hazard = Hazard::PendingPackets;
        endpoint
    }

    fn closes_on_drop(endpoint: Endpoint) -> bool {
        let address = endpoint.socket_address().unwrap();
        drop(endpoint);
        TcpListener::bind(address).is_ok()
    }

    #[test]
    fn an_endpoint_whose_close_could_hang_is_left_open() {
        const MORE_THAN_SOCKETS_HOLD: usize = 64 << 20;
        let domain = domain();
        let mut bytes = vec![0_u8; MORE_THAN_SOCKETS_HOLD];
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        // SAFETY: the bytes outlive the region, and every poll of the endpoints.
        let region = unsafe { Region::register(&domain, start, len, Access::MESSAGES, 1) }.unwrap();

        let mut idle = like_old_efa(&domain);
        // SAFETY: nothing else uses the bytes meanwhile.
        unsafe { idle.receive(region.local(0..8), 0) }.unwrap();
        assert!(closes_on_drop(idle), "a receive holds up no close");

        let mut sender = like_old_efa(&domain);
        let mut frozen = Endpoint::open(&domain, 8).unwrap();
        let peer = sender.add_peer(frozen.address()).unwrap();
        // SAFETY: the peer is this endpoint's, and the bytes are not written.
        while let Err(error) = unsafe { sender.send(peer, region.local(0..len), 0) } {
            assert!(error.is_busy(), "{error}");
            sender.poll(&mut Vec::new()).unwrap();
            frozen.poll(&mut Vec::new()).unwrap();
        }
        assert!(!closes_on_drop(sender));

        let mut holder = like_old_efa(&domain);
        holder.note_silent_reader();
        assert!(!closes_on_drop(holder));
    }
}
