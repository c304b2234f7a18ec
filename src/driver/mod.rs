//! Runs the protocol on rails.
//!
//! One lock guards the engine and the rails, and whoever holds it makes progress. While a task is
//! waiting, that is the task itself (`wait`), so a small message crosses no thread. When none is,
//! it is the node's own thread (`background`), which sleeps on the rails' descriptors. Either lets
//! go of the lock in order to run the engine's `jobs`.

mod background;
mod clock;
mod courtesy;
mod exit;
mod jobs;
mod stream;
mod wait;

use std::{
    ops::{Deref, DerefMut},
    os::unix::net::UnixDatagram,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Waker,
    thread::{JoinHandle, ThreadId},
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};
use slotmap::SecondaryMap;
use smallvec::SmallVec;
use tokio::sync::watch;
use topology::CpuList;

use crate::{
    Error, Result, Stats,
    fork::Generation,
    memory::{Deferral, Pool},
    mover::Copiers,
    protocol::{Engine, Flush, Ids, Map, OpId, Roster},
    rail::{Rail, Rails},
};
use background::Background;
use clock::Clock;
use courtesy::Courtesy;
use stream::Stream;
pub(crate) use wait::Wait;

/// What a join leaves behind.
pub(crate) struct Parts {
    pub roster: Roster,
    /// In the order of our member's cards.
    pub rails: Vec<Box<dyn Rail>>,
    pub pool: Arc<Pool>,
    /// Where the node's threads belong.
    pub cpus: Option<CpuList>,
    /// How many threads may copy, beside the one that polls.
    pub copiers: usize,
}

pub(crate) struct Driver {
    pub pool: Arc<Pool>,
    pub ids: Arc<Ids>,
    /// Tells of each arrival, departure and change of the roster.
    pub changes: watch::Sender<()>,
    core: Mutex<Core>,
    /// Whether a task has polled the rails since the background thread last looked. It is outside
    /// the lock so that a look cannot stall that task, and publishes nothing, so it is `Relaxed`.
    is_attended: AtomicBool,
    /// Whether anybody wants to know how long operations take. Reading the clock for that would
    /// add a tenth to the time of a small message.
    is_timing: AtomicBool,
    /// Wakes the background thread.
    doorbell: Arc<UnixDatagram>,
    thread: Mutex<Option<JoinHandle<()>>>,
    thread_id: OnceLock<ThreadId>,
    generation: Generation,
}

struct Core {
    /// Before the engine, so that the rails are closed before the memory that peers read is freed.
    rails: Rails,
    engine: Engine,
    copiers: Copiers,
    pool: Arc<Pool>,
    /// Listeners and the like, which end when the node closes.
    kept: Vec<Box<dyn Send>>,
    changes: watch::Sender<()>,
    wakers: Map<OpId, SmallVec<[Waker; 1]>>,
    /// When operations have finished, if they are timed. Their callers may look much later.
    finished_at: Option<SecondaryMap<OpId, Instant>>,
    background: Background,
    spinner: wait::Spinner,
    courtesy: Courtesy,
    clock: Clock,
    stream: Stream,
    /// How many operations have been ready at once since the rails were last polled.
    unpolled: u32,
    /// Whether starting an operation has sent a message since anybody last waited.
    is_in_burst: bool,
}

/// The lock. Callers' destructors that fall due under it run when it has been released.
struct Locked<'a> {
    core: MutexGuard<'a, Core>,
    _deferral: Deferral,
}

impl Deref for Locked<'_> {
    type Target = Core;

    fn deref(&self) -> &Core {
        &self.core
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Core {
        &mut self.core
    }
}

impl Driver {
    pub fn start(Parts { roster, rails, pool, cpus, copiers }: Parts) -> Result<Arc<Self>> {
        let failed = |error| Error::os("start the node's thread", error);
        let (doorbell, bell) = UnixDatagram::pair().map_err(failed)?;
        doorbell.set_nonblocking(true).and(bell.set_nonblocking(true)).map_err(failed)?;
        let doorbell = Arc::new(doorbell);
        let (roster, ids) = (Arc::new(roster), Arc::<Ids>::default());
        let changes = watch::Sender::new(());
        let core = Mutex::new(Core {
            rails: Rails::new(rails),
            engine: Engine::new(roster, pool.clone(), ids.clone()),
            copiers: Copiers::new(copiers, cpus.clone(), doorbell.clone()),
            pool: pool.clone(),
            kept: Vec::new(),
            changes: changes.clone(),
            stream: Stream::default(),
            wakers: Map::default(),
            finished_at: None,
            background: Background::Awake,
            spinner: Default::default(),
            courtesy: Courtesy::default(),
            clock: Clock::start(),
            unpolled: 0,
            is_in_burst: false,
        });
        let ((thread, thread_id), generation) = (Default::default(), Generation::current());
        let is_attended = AtomicBool::new(false);
        let driver = Arc::new(Self {
            pool,
            ids,
            changes,
            core,
            is_attended,
            is_timing: AtomicBool::new(false),
            doorbell,
            thread,
            thread_id,
            generation,
        });
        let background = driver.clone();
        let thread = std::thread::Builder::new().name("railcast".into());
        let thread =
            thread.spawn(move || background.run_background(&bell, cpus)).map_err(failed)?;
        driver.thread_id.get_or_init(|| thread.thread().id());
        *driver.thread.lock() = Some(thread);
        exit::shut_down_at_exit(&driver);
        Ok(driver)
    }

    #[inline]
    fn lock(&self) -> Locked<'_> {
        let mut core = self.core.lock();
        if matches!(core.background, Background::Asleep) {
            core.clock.read();
        }
        Locked { core, _deferral: Deferral::begin() }
    }

    /// Fails in a forked child, which must not touch the node.
    pub fn check(&self) -> Result<()> {
        self.generation.check()
    }

    /// As [`Self::try_call`], for what cannot fail but in a forked child.
    pub fn tell<T>(&self, act: impl FnOnce(&mut Engine) -> T) -> Result<T> {
        self.try_call(|engine, _| Ok(act(engine)))
    }

    /// As [`Self::call`], but fails in a forked child.
    pub fn try_call<T>(&self, act: impl FnOnce(&mut Engine, &mut Rails) -> Result<T>) -> Result<T> {
        self.check()?;
        self.call(act)
    }

    pub fn stats(&self) -> Result<Stats> {
        self.try_call(|engine, rails| {
            let registered = rails.registered();
            let (registrations, registered_bytes) = (registered.registrations, registered.bytes);
            Ok(Stats { registrations, registered_bytes, ..engine.stats() })
        })
    }

    pub fn start_timing(&self) {
        self.lock().finished_at.get_or_insert_default();
        self.is_timing.store(true, Relaxed);
    }

    #[inline]
    pub fn is_timing(&self) -> bool {
        self.is_timing.load(Relaxed)
    }

    pub fn finished_at(&self, op: OpId) -> Option<Instant> {
        self.lock().finished_at.as_mut()?.remove(op)
    }

    /// Drops `thing` when the node closes.
    pub fn keep(&self, thing: impl Send + 'static) -> Result<()> {
        self.check()?;
        let mut core = self.lock();
        if core.engine.is_closed() {
            return Err(Error::Closed);
        }
        core.kept.push(Box::new(thing));
        Ok(())
    }

    /// Acts on the engine, and sends what comes of it.
    ///
    /// A lone operation goes out at once. Those that follow it with no wait in between share
    /// messages, and the last of them leaves with the next wait or the background's next look.
    fn call<T>(&self, act: impl FnOnce(&mut Engine, &mut Rails) -> T) -> T {
        let mut guard = self.lock();
        let core = &mut *guard;
        let (sent, result) = (core.rails.sent, act(&mut core.engine, &mut core.rails));
        core.flush(if core.is_in_burst { Flush::FullMessages } else { Flush::Everything });
        core.is_in_burst |= core.rails.sent != sent;
        core.clock.note_activity();
        self.unlock(guard);
        result
    }

    /// Unlocks, and wakes those who wait for what has finished. Says whether there were any.
    #[inline]
    fn unlock(&self, mut core: Locked<'_>) -> bool {
        // The background thread chose what to sleep on, and how long, before this change.
        if matches!(core.background, Background::Asleep) {
            self.ring(&mut core);
        }
        wake_finished(core)
    }

    /// Leaves the rails to the background thread at once.
    fn hand_over(&self, core: &mut Core) {
        self.is_attended.store(false, Relaxed);
        if matches!(core.background, Background::Dozing | Background::Asleep) {
            self.ring(core);
        }
    }

    #[cold]
    fn ring(&self, core: &mut Core) {
        core.background = Background::Awake;
        // If the socket is full, it has been rung already.
        _ = self.doorbell.send(&[0]);
    }

    /// Closes without waiting for any peer's application, and ends the background thread.
    pub fn shut_down(&self) {
        if self.check().is_ok() {
            self.call(|engine, _| engine.close_now());
            self.hand_over(&mut self.lock());
            // A waker that it runs can drop the last handle, and it then ends by itself.
            if self.thread_id.get() != Some(&std::thread::current().id()) {
                // Held while we join, so that an exit waits for a close that another thread began.
                let mut thread = self.thread.lock();
                _ = thread.take().map(JoinHandle::join);
            }
        }
    }
}

/// Wakers run foreign code, so they are called without the lock.
#[inline]
fn wake_finished(mut core: Locked<'_>) -> bool {
    if core.engine.take_change() {
        return wake_watchers(core);
    }
    if core.wakers.is_empty() && core.finished_at.is_none() {
        drop(core.engine.drain_finished());
        return false;
    }
    wake_parked(core)
}

#[cold]
fn wake_watchers(core: Locked<'_>) -> bool {
    let changes = core.changes.clone();
    wake_parked(core);
    changes.send_replace(());
    true
}

#[inline(never)]
fn wake_parked(mut guard: Locked<'_>) -> bool {
    let core = &mut *guard;
    let mut wakers = SmallVec::<[Waker; 4]>::new();
    for op in core.engine.drain_finished() {
        if let Some(finished_at) = &mut core.finished_at {
            finished_at.insert(op, Instant::now());
        }
        wakers.extend(core.wakers.remove(&op).into_iter().flatten());
    }
    drop(guard);
    let has_woken = !wakers.is_empty();
    wakers.into_iter().for_each(Waker::wake);
    has_woken
}

impl Core {
    #[inline]
    fn flush(&mut self, flush: Flush) {
        // Reads are timed, to find how fast each path is.
        let now = if self.engine.has_transfers() { self.clock.read() } else { self.clock.now() };
        self.engine.flush(now, flush, &mut self.rails);
        if self.engine.has_transfers() || self.stream.has_begun() {
            self.update_stream(now);
        }
        if self.engine.is_closed() {
            self.close();
        }
    }

    #[inline(never)]
    fn update_stream(&mut self, now: Duration) {
        if let Some(is_streaming) = self.stream.update(self.are_bytes_moving(), now) {
            self.rails.set_streaming(is_streaming);
        }
    }

    fn are_bytes_moving(&self) -> bool {
        self.engine.has_transfers() && self.clock.idle() < stream::QUIET
    }

    #[cold]
    fn close(&mut self) {
        self.rails.close();
        self.copiers.close();
        self.pool.close();
        self.kept.clear();
    }

    /// Takes in what the rails have, and says whether they had anything.
    fn poll_rails(&mut self) -> bool {
        let is_eventful = self.rails.poll(&mut self.engine);
        if is_eventful {
            self.clock.note_activity();
        }
        is_eventful
    }

    /// Sends all that there is to send.
    #[inline]
    fn end_burst(&mut self) {
        self.flush(Flush::Everything);
        self.is_in_burst = false;
    }
}
