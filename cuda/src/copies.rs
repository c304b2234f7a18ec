//! Copies between a GPU and the host, on streams of our own.

use crate::{
    Address, Event, Gpu, Result, Stream,
    driver::{Copy2d, Side, call},
};

/// Which way bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the host to the GPU.
    Upload,
    /// From the GPU to the host.
    Download,
}

/// Runs of bytes at regular steps on a GPU. On the host, they follow one another.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    /// Where the first starts.
    pub start: Address,
    /// The bytes in each.
    pub width: usize,
    /// How many there are.
    pub height: usize,
    /// From the start of one to that of the next.
    pub pitch: isize,
}

/// Some copies that have been started. None can be cancelled, so dropping this waits for them.
#[derive(Debug)]
pub struct Copies {
    stream: Stream,
    direction: Direction,
    /// Behind the last of them, once somebody has asked whether they have ended.
    end: Option<Event>,
}

impl Copies {
    /// With no copy yet.
    pub fn new(gpu: Gpu, direction: Direction) -> Self {
        Self { stream: Stream { gpu, handle: gpu.stream(direction) }, direction, end: None }
    }

    /// The GPU that makes them.
    pub fn gpu(&self) -> Gpu {
        self.stream.gpu
    }

    /// Starts to copy between `rows` and the bytes from `host` on. It waits for no other stream.
    ///
    /// # Safety
    /// Both sides stay valid until the copies have ended or been dropped. Until then nothing else
    /// writes the source or uses the destination.
    pub unsafe fn start(&mut self, rows: Rows, host: *mut u8) -> Result<()> {
        self.end = None;
        // The driver takes only rows that rise, apart from each other, by what fits an `int`.
        let is_rectangle = (rows.width as isize..=i32::MAX as isize).contains(&rows.pitch);
        if rows.height > 1 && is_rectangle {
            // SAFETY: the caller's promise.
            return unsafe { self.start_rectangle(rows, host) };
        }
        for row in 0..rows.height {
            let device = rows.start.0.wrapping_add_signed(row as i64 * rows.pitch as i64);
            // SAFETY: the caller's promise.
            unsafe { self.start_run(device, host.add(row * rows.width), rows.width)? };
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::start`].
    unsafe fn start_run(&self, device: u64, host: *mut u8, len: usize) -> Result<()> {
        let (host, stream) = (host.cast(), self.stream.handle);
        // SAFETY: the caller's promise.
        self.gpu().enter(|driver| unsafe {
            match self.direction {
                Direction::Upload => call!(driver, cuMemcpyHtoDAsync_v2(device, host, len, stream)),
                Direction::Download => {
                    call!(driver, cuMemcpyDtoHAsync_v2(host, device, len, stream))
                }
            }
        })
    }

    /// # Safety
    /// As for [`Self::start`].
    unsafe fn start_rectangle(&self, rows: Rows, host: *mut u8) -> Result<()> {
        let host = Side::host(host.cast(), rows.width);
        let device = Side::device(rows.start.0, rows.pitch as usize);
        let (source, destination) = match self.direction {
            Direction::Upload => (host, device),
            Direction::Download => (device, host),
        };
        let copy = Copy2d { source, destination, width: rows.width, height: rows.height };
        let stream = self.stream.handle;
        // SAFETY: the caller's promise.
        self.gpu().enter(|driver| unsafe { call!(driver, cuMemcpy2DAsync_v2(&copy, stream)) })
    }

    fn end(&mut self) -> Result<&Event> {
        let end = match self.end.take() {
            Some(end) => end,
            None => self.stream.record()?,
        };
        Ok(self.end.insert(end))
    }

    /// Whether all have ended.
    pub fn poll(&mut self) -> Result<bool> {
        self.end()?.poll()
    }

    /// Blocks until all have ended.
    pub fn wait(&mut self) -> Result<()> {
        self.end()?.wait()
    }
}

impl Drop for Copies {
    fn drop(&mut self) {
        // With no event to be had, there is still the stream. If that fails too, it runs nothing.
        if self.wait().is_err() {
            _ = self.stream.synchronize();
        }
    }
}
