//! Rails: endpoints that carry messages and read peers' memory.
//!
//! A rail promises no more than EFA does. Messages are small, and arrive in any order or, after a
//! fault, not at all; any call may be refused for now; and a peer or a cable may die in silence.
//! Bulk data moves only by reading,
//! so it is the reader's own rail that knows when its memory is quiet.

mod fabric;
mod reopen;
mod set;
#[cfg_attr(not(linux), path = "no_shm.rs")]
mod shm;
#[cfg(test)]
pub(crate) mod simulated;
#[cfg(test)]
mod tests;
mod watch;

use std::time::Duration;

use crate::memory::Span;
pub(crate) use crate::protocol::{Refusal, Registration, Remote};
pub(crate) use fabric::{FabricNic, FabricRail, Fabrics, ThreadedRail};
pub(crate) use set::Rails;
pub(crate) use shm::ShmRail;
#[cfg(all(any(test, fuzzing), linux))]
pub use shm::fuzz::{handshake as fuzz_handshake, ring as fuzz_ring};
pub(crate) use watch::Watch;

/// How long a rail keeps the connection to a peer that has been abandoned, for the last messages.
const LAST_MESSAGES: Duration = Duration::from_secs(1);

/// A rail's own number for the endpoint of a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Port(pub u32);

/// What is posted to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Traffic {
    Send,
    Read,
}

/// The sizes that suit a rail.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    /// The longest message, in bytes.
    pub message: usize,
    /// The longest read, in bytes.
    pub chunk: usize,
    /// The shortest read that costs less than copying its bytes together with others.
    pub min_read: usize,
    /// The same, from memory that no neighbour can map.
    pub min_private_read: usize,
}

/// What a rail has registered for transfers.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Registered {
    /// How many regions it has ever registered.
    pub registrations: u64,
    /// The bytes of those that are in use.
    pub bytes: u64,
}

/// Something that happened on a rail.
#[derive(Debug)]
pub(crate) enum Event<'a> {
    /// A message came, from anyone. Its contents say from whom.
    Message(&'a [u8]),
    /// The read with this token has put all its bytes in place, and its span has been dropped.
    Read(u64),
    /// The same, and its holder has taken nothing back since it exposed the source.
    ConfirmedRead(u64),
    /// The read with this token has failed, will write no more, and its span has been dropped. A
    /// failed read that might still write gets no event of its own.
    ReadStopped(u64),
    /// Some memory is no longer [pending](Registration::Pending).
    Registered,
    /// The poll has copied bytes for a peer's read, and more are likely to be wanted.
    Served,
    /// An attempt to connect has had no answer for so long, and held up the whole rail meanwhile.
    Blocked(Duration),
    /// A message or read to this port failed. Later ones may succeed.
    Broken(Port, String),
    /// The connection to this port has ended, perhaps with its peer. The next message makes another.
    Closed(Port),
    /// This port's host has refused every connection for a while. The rail goes on trying.
    NotListening(Port, String),
    /// The rail will never reach this port again. Its reads get no events.
    Dead(Port, String),
    /// The rail has let go of this abandoned port, and may give its number to another peer.
    Forgotten(Port),
}

/// How the driver may wait for a rail.
pub(crate) enum Rest {
    /// There is work to do: poll again.
    NotYet,
    /// Nothing needs a poll until the watch ends. Cleaning up waits for the protocol's next tick.
    OnWatch,
    /// Poll again after this long.
    For(Duration),
    /// The rail cannot say when it has work, and its bytes move only as fast as it is polled.
    Polled,
}

/// An endpoint on one NIC. One thread calls it at a time, and no call waits for a peer.
pub(crate) trait Rail: Send {
    fn sizes(&self) -> Sizes;

    /// What a peer's rail of the same kind needs in order to reach this one.
    fn address(&self) -> Vec<u8>;

    /// How peers' errors are to name this rail, if it listens at a port.
    fn label(&self) -> Option<String> {
        None
    }

    /// Makes a peer's address known, unless it has a port already. Messages can come from peers
    /// that are not yet known. A peer that has been abandoned gets a port that is not.
    fn connect(&mut self, address: &[u8]) -> Result<Port, String>;

    /// Says that the peer does not answer. If a connection to it has died in silence, the rail
    /// should fail what is pending there, and make another.
    fn revive(&mut self, _port: Port) {}

    /// Says that the peer has been given up on. The rail stops our reads from it as soon as it
    /// safely can, and after [`LAST_MESSAGES`] at the latest cuts it off and frees the rest. The port
    /// takes messages until it is [forgotten](Event::Forgotten).
    fn abandon(&mut self, _port: Port) {}

    /// Copies `message` and sends it. A peer that has stopped taking messages must not use up
    /// what the rail needs to send to others.
    fn send(&mut self, to: Port, message: &[u8]) -> Result<(), Refusal>;

    /// Whether registering takes time, so that it pays to start early.
    fn pins_memory(&self) -> bool {
        false
    }

    /// Says whether the start of `span` can be exposed and read into. If it has yet to be
    /// registered, that begins.
    fn register(&mut self, span: &Span) -> Registration {
        Registration::Ready(span.len())
    }

    fn registered(&self) -> Registered {
        Registered::default()
    }

    /// Lets `reader` read the registered part of `span`, or returns `None` if it cannot be read in
    /// place. The caller keeps the span alive until the reader has finished.
    fn expose(&mut self, reader: Port, span: &Span) -> Option<Remote>;

    /// How much to read at once of a transfer that was `planned` in such chunks, on a path that has
    /// kept up `speed` bytes a second.
    fn chunk(&self, planned: usize, _speed: Option<f64>) -> usize {
        planned
    }

    /// How many of `len` bytes the next read had best take, which is at least one.
    fn fit_read(&self, _from: Port, len: usize) -> usize {
        len
    }

    /// Exposed memory where it lies, if this process has it mapped. It is only to be copied from,
    /// and the bytes may change at any time.
    fn map(&mut self, _from: Port, _source: Remote, _len: usize) -> Option<Span> {
        None
    }

    /// Starts to fill `into` from exposed memory. The span is registered and writable, and nobody holds a Rust
    /// reference to its bytes. The rail keeps a clone of it for as long as anything might still
    /// write there, which at worst is until the rail itself is dropped.
    ///
    /// [`Refusal::Unsuitable`] means that this read cannot be done in place.
    fn read(&mut self, from: Port, source: Remote, into: &Span, token: u64) -> Result<(), Refusal>;

    /// Makes a bounded amount of progress, which includes serving peers' reads and closing the
    /// registrations of retired blocks.
    fn poll(&mut self, on_event: &mut dyn FnMut(Event<'_>));

    /// Says whether bulk data has been moving for a while, so that a thread for it would pay.
    fn set_streaming(&mut self, _is_streaming: bool) {}

    /// Whether dropping the rail now could lose a message that it accepted for `port`.
    fn is_sending(&self, port: Port) -> bool;

    /// Prepares for the caller to sleep, and adds what it should wait on to `watch`.
    fn rest(&mut self, watch: &mut Watch) -> Rest;
}
