//! One descriptor to sleep on, and when to spend a system call on looking at it.

use std::{
    io,
    mem::{self, MaybeUninit},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use rustix::{
    event::{EventfdFlags, Timespec, epoll, eventfd},
    time::{ClockId, clock_gettime},
};
use smallvec::SmallVec;

use crate::{fork::Generation, rail::Port};

/// Sources handled in one look. Any others are still ready at the next.
const BATCH: usize = 32;

/// What a descriptor belongs to.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Latch,
    /// The listener, or a connection that has yet to say hello.
    Acceptor,
    Peer(Port),
}

impl Source {
    fn encode(self) -> epoll::EventData {
        epoll::EventData::new_u64(match self {
            Self::Latch => 0,
            Self::Acceptor => 1,
            Self::Peer(port) => u64::from(port.0) + 2,
        })
    }

    fn decode(data: epoll::EventData) -> Self {
        match data.u64() {
            0 => Self::Latch,
            1 => Self::Acceptor,
            other => Self::Peer(Port((other - 2) as u32)),
        }
    }
}

#[derive(PartialEq)]
enum Sleeper {
    Absent,
    Waiting,
    /// The latch is set.
    Woken,
}

pub(super) struct Poller {
    epoll: Arc<OwnedFd>,
    latch: OwnedFd,
    sleeper: Sleeper,
    /// The coarse clock at the last look, or `None` if the next poll must look.
    last_look: Option<Timespec>,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let latch = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &latch, Source::Latch.encode(), epoll::EventFlags::IN)?;
        Ok(Self { epoll, latch, sleeper: Sleeper::Absent, last_look: None })
    }

    pub fn watch(&self, fd: OwnedFd, source: Source) -> io::Result<Watched> {
        epoll::add(&self.epoll, &fd, source.encode(), epoll::EventFlags::IN)?;
        Ok(Watched { fd, epoll: self.epoll.clone(), generation: Generation::current() })
    }

    pub fn look_soon(&mut self) {
        self.last_look = None;
    }

    /// True once per kernel tick, 1 to 10 ms. The coarse clock costs a few nanoseconds, and never
    /// a system call.
    pub fn is_time_to_look(&mut self) -> bool {
        let now = Some(clock_gettime(ClockId::MonotonicCoarse));
        mem::replace(&mut self.last_look, now) != now
    }

    pub fn look(&mut self) -> SmallVec<[Source; BATCH]> {
        let mut events = [MaybeUninit::uninit(); BATCH];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))
        else {
            return SmallVec::new();
        };
        if !events.is_empty() {
            self.wake_sleeper();
        }
        events.iter().map(|event| Source::decode(event.data)).collect()
    }

    /// Keeps the descriptor readable until the next sleep. A peer sends only one wake-up, so a
    /// thread that took it off the socket would otherwise leave another asleep for good.
    pub fn wake_sleeper(&mut self) {
        if self.sleeper == Sleeper::Waiting {
            self.sleeper = Sleeper::Woken;
            _ = rustix::io::write(&self.latch, &1u64.to_ne_bytes());
        }
    }

    pub fn prepare_to_sleep(&mut self) {
        if mem::replace(&mut self.sleeper, Sleeper::Waiting) == Sleeper::Woken {
            _ = rustix::io::read(&self.latch, &mut [0; size_of::<u64>()]);
        }
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// A descriptor that leaves the poller when dropped. Closing it would not be enough while a
/// forked child has a copy.
pub(super) struct Watched {
    fd: OwnedFd,
    epoll: Arc<OwnedFd>,
    generation: Generation,
}

impl Watched {
    pub fn reassign(&self, source: Source) -> io::Result<()> {
        Ok(epoll::modify(&self.epoll, &self.fd, source.encode(), epoll::EventFlags::IN)?)
    }

    pub fn unwatch(&self) {
        // A child shares the poller with its parent, and must leave it alone.
        if self.generation.check().is_ok() {
            _ = epoll::delete(&self.epoll, &self.fd);
        }
    }
}

impl AsFd for Watched {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.unwatch();
    }
}
