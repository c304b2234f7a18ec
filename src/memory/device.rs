//! Memory on a GPU, and the work that must end before we touch it.

use std::{ffi::c_void, fmt, sync::Arc};

use cuda::{Address, Event, Gpu, Stream};
use parking_lot::Mutex;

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
}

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
        Self { device, start, fence: Mutex::default() }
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
