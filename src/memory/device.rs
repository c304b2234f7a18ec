//! Memory on a GPU, and the work that must end before we touch it.

use std::{
    ffi::c_void,
    fmt,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use cuda::{Address, Copies, Direction, Event, Flat, Gpu, Rows, Stream};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::{Buffer, Memory};
use crate::{Error, Result};

/// A GPU, and the stream on which the program works with its tensors there.
///
/// An operation on such a tensor begins after the work that is on that stream when it is started.
/// Once the operation has ended, any stream may use the tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Device(Stream);

/// Some bytes on a device. Nothing here gives the CPU a pointer to them.
pub(crate) struct DeviceMemory {
    pub device: Device,
    pub start: Address,
    /// Behind the caller's work, as of the last operation that was started on these bytes.
    fence: Mutex<Option<Arc<Event>>>,
    /// No copy has gone beyond this. It is relaxed, as the lock below orders its uses.
    reached: AtomicUsize,
    stand_in: RwLock<StandIn>,
}

/// Host memory that takes the place of bytes which their owner has taken back, or why there is none.
pub(crate) type StandIn = Option<Result<Buffer>>;

/// Points in callers' streams that have yet to be seen passed.
#[derive(Clone, Default)]
pub(crate) struct Fences(Vec<Arc<Event>>);

impl Device {
    /// The GPU that CUDA numbers so, with its default stream. The first call loads CUDA's driver.
    pub fn cuda(index: usize) -> Result<Self> {
        Ok(Self(Stream::default_of(Gpu::open(index)?)))
    }

    /// The same GPU, with another stream.
    ///
    /// # Safety
    /// `stream` is a `CUstream` or `cudaStream_t` of this GPU's primary context. It outlives the
    /// tensors that are made with the result.
    #[must_use]
    pub unsafe fn with_stream(self, stream: *mut c_void) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { Stream::from_raw(self.gpu(), stream) })
    }

    /// CUDA's number for the GPU.
    pub fn index(self) -> usize {
        self.gpu().index()
    }

    pub(crate) fn gpu(self) -> Gpu {
        self.0.gpu()
    }

    /// Fails unless CUDA knows `address` as this GPU's.
    pub(crate) fn check_owns(self, address: Address) -> Result<()> {
        let why = match self.gpu().locate(address) {
            Ok(index) if index == self.index() => return Ok(()),
            Ok(index) => format!("it is on cuda:{index}"),
            Err(error) => error.to_string(),
        };
        Err(Error::Invalid(format!("address {:#x} is not memory of {self}: {why}", address.0)))
    }
}

impl DeviceMemory {
    pub fn new(device: Device, start: Address) -> Self {
        let (fence, reached, stand_in) = Default::default();
        Self { device, start, fence, reached, stand_in }
    }

    /// Must be held while copies are started. Once there is a stand-in, they go to that.
    pub fn hold(&self) -> RwLockReadGuard<'_, StandIn> {
        self.stand_in.read()
    }

    /// The address of `range`, for a copy that is started under a [hold](Self::hold).
    pub fn address_of(&self, range: Range<usize>) -> Address {
        self.reached.fetch_max(range.end, Relaxed);
        self.start.offset(range.start)
    }

    /// Waits for the copies in flight, and moves to a stand-in that has what `parts` have so far.
    /// Our streams never wait for a caller's, so neither does this.
    ///
    /// # Safety
    /// The memory must still be valid, and `len` bytes long.
    pub unsafe fn take_back(&self, len: usize, parts: impl Iterator<Item = Range<usize>>) {
        let mut stand_in = self.stand_in.write();
        // SAFETY: the caller's promise.
        let bytes = unsafe { self.download_reached(len, parts) };
        let buffer = |bytes| Buffer::whole(Memory::writable(bytes, Vec::as_mut_slice));
        *stand_in = Some(bytes.map(buffer));
        *self.fence.lock() = None;
    }

    /// # Safety
    /// As for [`Self::take_back`].
    unsafe fn download_reached(
        &self,
        len: usize,
        parts: impl Iterator<Item = Range<usize>>,
    ) -> Result<Vec<u8>> {
        // Fresh pages cost nothing until they are touched.
        let mut bytes = vec![0; len];
        let (gpu, reached) = (self.device.gpu(), self.reached.load(Relaxed));
        // Each direction has one stream, so a wait is also for all copies that were started before.
        Copies::new(gpu, Direction::Upload).wait()?;
        let mut downloads = Copies::new(gpu, Direction::Download);
        for part in parts.filter(|part| part.start < reached) {
            let part = part.start..part.end.min(reached);
            let rows = Rows::one(self.start.offset(part.start), part.len());
            // SAFETY: the part lies within both sides, and the downloads end before `bytes` does.
            unsafe { downloads.start(rows, Flat::Host(bytes.as_mut_ptr()).offset(part.start))? };
        }
        downloads.wait()?;
        Ok(bytes)
    }

    /// Puts our next use of `memories` behind the work that their streams have now.
    pub fn order_after_callers<'a>(memories: impl Iterator<Item = &'a Self>) -> Result<()> {
        // One event for each stream, since a model has thousands of tensors.
        let mut events: Vec<(Device, Arc<Event>)> = Vec::new();
        for memory in memories {
            let event = match events.iter().find(|(device, _)| *device == memory.device) {
                Some((_, event)) => event.clone(),
                None => {
                    let event = Arc::new(memory.device.0.record()?);
                    events.push((memory.device, event.clone()));
                    event
                }
            };
            *memory.fence.lock() = Some(event);
        }
        Ok(())
    }
}

impl Fences {
    /// This asks the driver nothing, so it can be done under a node's lock.
    pub fn of<'a>(memories: impl Iterator<Item = &'a DeviceMemory>) -> Self {
        let mut events: Vec<Arc<Event>> = Vec::new();
        for memory in memories {
            if let Some(event) = &*memory.fence.lock()
                && !event.is_known_to_have_fired()
                && !events.iter().any(|other| Arc::ptr_eq(other, event))
            {
                events.push(event.clone());
            }
        }
        Self(events)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether all have been passed.
    pub fn poll(&self) -> Result<bool> {
        for event in &self.0 {
            if !event.poll()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn wait(&self) -> Result<()> {
        for event in &self.0 {
            event.wait()?;
        }
        Ok(())
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.gpu())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
