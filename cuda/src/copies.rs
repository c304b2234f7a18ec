//! Copies between rows on a GPU and flat memory, on streams of our own.

use crate::{
    Address, Event, Gpu, Result, Stream,
    driver::{Copy2d, Side, call},
};

/// Which way bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the flat memory to the rows.
    Upload,
    /// From the rows to the flat memory.
    Download,
}

/// Where bytes follow one another without gaps.
#[derive(Clone, Copy, Debug)]
pub enum Flat {
    /// In host memory.
    Host(*mut u8),
    /// In memory that the copying GPU can reach.
    Device(Address),
}

impl Flat {
    /// The place so many bytes further on.
    #[must_use]
    pub fn offset(self, bytes: usize) -> Self {
        match self {
            Self::Host(start) => Self::Host(start.wrapping_add(bytes)),
            Self::Device(start) => Self::Device(start.offset(bytes)),
        }
    }
}

/// Runs of bytes at regular steps on a GPU.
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

impl Rows {
    /// A single run.
    pub fn one(start: Address, len: usize) -> Self {
        Self { start, width: len, height: 1, pitch: 0 }
    }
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

    /// Starts to copy between `rows` and the bytes from `flat` on. It waits for no other stream.
    ///
    /// # Safety
    /// Both sides stay valid until the copies have ended or been dropped. Until then nothing else
    /// writes the source or uses the destination.
    pub unsafe fn start(&mut self, rows: Rows, flat: Flat) -> Result<()> {
        self.end = None;
        // The driver takes only rows that rise, apart from each other, by what fits an `int`.
        let is_rectangle = (rows.width as isize..=i32::MAX as isize).contains(&rows.pitch);
        if rows.height > 1 && is_rectangle {
            // SAFETY: the caller's promise.
            return unsafe { self.start_rectangle(rows, flat) };
        }
        for row in 0..rows.height {
            let device = rows.start.0.wrapping_add_signed(row as i64 * rows.pitch as i64);
            // SAFETY: the caller's promise.
            unsafe { self.start_run(device, flat.offset(row * rows.width), rows.width)? };
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::start`].
    unsafe fn start_run(&self, device: u64, flat: Flat, len: usize) -> Result<()> {
        let stream = self.stream.handle;
        // SAFETY: the caller's promise.
        self.gpu().enter(|driver| unsafe {
            match (self.direction, flat) {
                (Direction::Upload, Flat::Host(from)) => {
                    call!(driver, cuMemcpyHtoDAsync_v2(device, from.cast(), len, stream))
                }
                (Direction::Download, Flat::Host(to)) => {
                    call!(driver, cuMemcpyDtoHAsync_v2(to.cast(), device, len, stream))
                }
                (Direction::Upload, Flat::Device(from)) => {
                    call!(driver, cuMemcpyDtoDAsync_v2(device, from.0, len, stream))
                }
                (Direction::Download, Flat::Device(to)) => {
                    call!(driver, cuMemcpyDtoDAsync_v2(to.0, device, len, stream))
                }
            }
        })
    }

    /// # Safety
    /// As for [`Self::start`].
    unsafe fn start_rectangle(&self, rows: Rows, flat: Flat) -> Result<()> {
        let flat = Side::new(flat, rows.width);
        let strided = Side::new(Flat::Device(rows.start), rows.pitch as usize);
        let (source, destination) = match self.direction {
            Direction::Upload => (flat, strided),
            Direction::Download => (strided, flat),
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
