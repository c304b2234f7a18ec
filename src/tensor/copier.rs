//! The one copier: it gathers a box's bytes into flat memory, and scatters flat memory to a box.
//!
//! A copy in host memory ends with its call. One to or from a GPU is only *started*, and must not
//! be made under a node's lock.

use std::{ops::Range, slice};

use cuda::{Address, Copies, Direction, Flat, Gpu, Rows};

use super::{StridedBox, in_flight::InFlight};
use crate::{Error, Result, memory::Buffer};

/// Flat memory that boxes are copied to or from.
#[derive(Clone, Copy)]
pub(super) enum Slot {
    Host(*mut u8),
    /// In the context of that GPU.
    Gpu(Gpu, Address),
}

impl Slot {
    pub fn offset(self, bytes: usize) -> Self {
        match self {
            Self::Host(start) => Self::Host(start.wrapping_add(bytes)),
            Self::Gpu(gpu, start) => Self::Gpu(gpu, start.offset(bytes)),
        }
    }

    /// The slot as `gpu` copies it, if that can.
    fn for_gpu(self, gpu: Gpu) -> Option<Flat> {
        match self {
            Self::Host(start) => Some(Flat::Host(start)),
            Self::Gpu(ours, start) => (ours == gpu).then_some(Flat::Device(start)),
        }
    }
}

/// Appends these `bytes` of a box in host memory to `out`.
#[inline]
pub(super) fn append(buffer: &Buffer, from: &StridedBox, bytes: Range<usize>, out: &mut Vec<u8>) {
    let len = bytes.len();
    out.reserve(len);
    // SAFETY: there is room for `len` more bytes, all of which the gather writes.
    unsafe {
        gather(buffer, from, bytes, out.as_mut_ptr().add(out.len()));
        out.set_len(out.len() + len);
    }
}

/// Copies these `bytes` of a box in host memory to `to`.
///
/// # Safety
/// `to` must be valid for as many writes, and lie outside the buffer.
#[inline]
unsafe fn gather(buffer: &Buffer, from: &StridedBox, bytes: Range<usize>, mut to: *mut u8) {
    for_each_run(buffer, from, bytes, |run, len| {
        // SAFETY: the run lies in the buffer, and the runs add up to the room at `to`.
        unsafe {
            copy_run(run, to, len);
            to = to.add(len);
        }
    });
}

/// Overwrites the bytes of a box in host memory, from its byte `offset` on.
///
/// # Safety
/// The buffer must be writable, and no Rust reference to its bytes may exist.
#[inline]
pub(super) unsafe fn scatter(bytes: &[u8], buffer: &Buffer, to: &StridedBox, offset: usize) {
    let mut from = bytes.as_ptr();
    for_each_run(buffer, to, offset..offset + bytes.len(), |run, len| {
        // SAFETY: the run lies in the buffer, which we may write, and the runs add up to `bytes`.
        unsafe {
            copy_run(from, run, len);
            from = from.add(len);
        }
    });
}

/// As [`gather`], for memory of either kind.
///
/// # Safety
/// As there, until the `downloads` have ended.
pub(super) unsafe fn start_gather(
    buffer: &Buffer,
    from: &StridedBox,
    bytes: Range<usize>,
    to: Slot,
    downloads: &mut InFlight,
) -> Result<()> {
    // SAFETY: the caller's promise. Each copy through `detour` has ended before the next begins.
    unsafe {
        if let Some(memory) = buffer.device() {
            let stand_in = memory.hold();
            if let Some(stand_in) = &*stand_in {
                return start_gather(
                    stand_in.as_ref().map_err(Error::clone)?,
                    from,
                    bytes,
                    to,
                    downloads,
                );
            }
            if let Some(to) = to.for_gpu(memory.device.gpu()) {
                return downloads.start(memory, from, bytes, to);
            }
        }
        match to {
            Slot::Host(to) => gather(buffer, from, bytes, to),
            Slot::Gpu(gpu, to) => {
                let mut detour = vec![0; bytes.len()];
                let mut first = InFlight::new(Direction::Download);
                start_gather(buffer, from, bytes, Slot::Host(detour.as_mut_ptr()), &mut first)?;
                first.wait()?;
                copy_and_wait(gpu, Direction::Upload, to, &mut detour)?;
            }
        }
    }
    Ok(())
}

/// As [`scatter`], for memory of either kind: it overwrites these `bytes` of a box.
///
/// # Safety
/// As there, and the slot has as many bytes, until the `uploads` have ended.
pub(super) unsafe fn start_scatter(
    from: Slot,
    buffer: &Buffer,
    to: &StridedBox,
    bytes: Range<usize>,
    uploads: &mut InFlight,
) -> Result<()> {
    // SAFETY: the caller's promise. Each copy through `detour` has ended before the next begins.
    unsafe {
        if let Some(memory) = buffer.device() {
            let stand_in = memory.hold();
            if let Some(stand_in) = &*stand_in {
                return start_scatter(
                    from,
                    stand_in.as_ref().map_err(Error::clone)?,
                    to,
                    bytes,
                    uploads,
                );
            }
            if let Some(from) = from.for_gpu(memory.device.gpu()) {
                return uploads.start(memory, to, bytes, from);
            }
        }
        match from {
            Slot::Host(from) => {
                scatter(slice::from_raw_parts(from, bytes.len()), buffer, to, bytes.start)
            }
            Slot::Gpu(gpu, from) => {
                let mut detour = vec![0; bytes.len()];
                copy_and_wait(gpu, Direction::Download, from, &mut detour)?;
                let mut second = InFlight::new(Direction::Upload);
                start_scatter(Slot::Host(detour.as_mut_ptr()), buffer, to, bytes, &mut second)?;
                second.wait()?;
            }
        }
    }
    Ok(())
}

/// For the few boxes that share a GPU's slot, and are not on that GPU.
///
/// # Safety
/// The slot has as many bytes as `host`, and is the caller's to use.
unsafe fn copy_and_wait(
    gpu: Gpu,
    direction: Direction,
    slot: Address,
    host: &mut [u8],
) -> Result<()> {
    let mut copies = Copies::new(gpu, direction);
    // SAFETY: the caller's promise, and the copy ends before we return, however that is.
    unsafe { copies.start(Rows::one(slot, host.len()), Flat::Host(host.as_mut_ptr()))? };
    Ok(copies.wait()?)
}

/// Calls `visit` with the start and length of each run, which is valid during that call.
#[inline(always)]
fn for_each_run(
    buffer: &Buffer,
    strided: &StridedBox,
    bytes: Range<usize>,
    mut visit: impl FnMut(*mut u8, usize),
) {
    let _hold = buffer.hold();
    if strided.is_contiguous() {
        assert!(bytes.end <= strided.run());
        let start = strided.rest_of_run(bytes.start).start;
        visit(buffer.pointer(start..start + bytes.len()), bytes.len());
    } else {
        for_each_strided_run(buffer, strided, bytes, visit);
    }
}

/// Out of line, since a small message never comes here.
#[inline(never)]
fn for_each_strided_run(
    buffer: &Buffer,
    strided: &StridedBox,
    bytes: Range<usize>,
    mut visit: impl FnMut(*mut u8, usize),
) {
    // One check of the bounds serves all the runs.
    let extent = strided.extent().expect("a box lies within its buffer");
    let base = buffer.pointer(extent.clone()).wrapping_sub(extent.start);
    strided.for_each_run(bytes, |run| visit(base.wrapping_add(run.start), run.len()));
}

/// The runs of a transposed tensor are single elements, for which a call would be most of the cost.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
unsafe fn copy_run(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match len {
            1 => from.copy_to_nonoverlapping(to, 1),
            2 => from.copy_to_nonoverlapping(to, 2),
            4 => from.copy_to_nonoverlapping(to, 4),
            8 => from.copy_to_nonoverlapping(to, 8),
            _ => from.copy_to_nonoverlapping(to, len),
        }
    }
}
