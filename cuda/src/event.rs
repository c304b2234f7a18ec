//! Streams of work, and points in them.

use std::{
    ffi::c_void,
    sync::atomic::{
        AtomicBool,
        Ordering::{Acquire, Release},
    },
};

use crate::{
    Gpu, Result,
    driver::{Handle, NOT_READY, call},
};

/// `CU_EVENT_DISABLE_TIMING`, which makes an event cheaper.
const UNTIMED: u32 = 2;

/// A stream of one GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream {
    pub(crate) gpu: Gpu,
    pub(crate) handle: Handle,
}

/// It fires when the work that was on a stream before it has ended.
#[derive(Debug)]
pub struct Event {
    gpu: Gpu,
    handle: Handle,
    has_fired: AtomicBool,
}

impl Stream {
    /// The GPU's legacy default stream.
    pub fn default_of(gpu: Gpu) -> Self {
        Self { gpu, handle: Handle(0) }
    }

    /// Somebody else's stream.
    ///
    /// # Safety
    /// `raw` is a `CUstream` of the GPU's primary context, and outlives every use of the result.
    pub unsafe fn from_raw(gpu: Gpu, raw: *mut c_void) -> Self {
        Self { gpu, handle: Handle(raw.expose_provenance()) }
    }

    /// The GPU that runs it.
    pub fn gpu(self) -> Gpu {
        self.gpu
    }

    /// An event behind all that the stream has now. This waits for nothing.
    pub fn record(self) -> Result<Event> {
        self.gpu.enter(|driver| {
            let mut handle = Handle::default();
            // SAFETY: the call only writes the handle.
            unsafe { call!(driver, cuEventCreate(&mut handle, UNTIMED))? };
            let event = Event { gpu: self.gpu, handle, has_fired: AtomicBool::new(false) };
            // SAFETY: both handles are live, and of this context.
            unsafe { call!(driver, cuEventRecord(handle, self.handle))? };
            Ok(event)
        })
    }

    pub(crate) fn synchronize(self) -> Result<()> {
        // SAFETY: the stream is live.
        self.gpu.enter(|driver| unsafe { call!(driver, cuStreamSynchronize(self.handle)) })
    }
}

impl Event {
    /// Whether it has been seen to fire. This asks the driver nothing.
    pub fn is_known_to_have_fired(&self) -> bool {
        self.has_fired.load(Acquire)
    }

    /// Whether it has fired.
    pub fn poll(&self) -> Result<bool> {
        if self.is_known_to_have_fired() {
            return Ok(true);
        }
        self.gpu.enter(|driver| {
            // SAFETY: the event is live.
            let status = unsafe { (driver.cuEventQuery)(self.handle) };
            if status == NOT_READY {
                return Ok(false);
            }
            driver.check("cuEventQuery", status)?;
            self.has_fired.store(true, Release);
            Ok(true)
        })
    }

    /// Blocks until it has fired.
    pub fn wait(&self) -> Result<()> {
        if !self.is_known_to_have_fired() {
            // SAFETY: the event is live.
            self.gpu.enter(|driver| unsafe { call!(driver, cuEventSynchronize(self.handle)) })?;
            self.has_fired.store(true, Release);
        }
        Ok(())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle afterwards. The call does not wait for the event.
        _ = self.gpu.enter(|driver| unsafe { call!(driver, cuEventDestroy_v2(self.handle)) });
    }
}
