//! The one copier: it gathers a box's bytes into flat memory, and scatters flat memory to a box.
//!
//! A copy in host memory ends with its call. One to or from a GPU is only *started*, and must not
//! be made under a node's lock.

use std::ops::Range;

use cuda::{Address, Copies, Direction, Flat, Gpu, Rows};

use super::{StridedBox, in_flight::InFlight, strided_copy};
use crate::{
    Error, Result,
    memory::{Buffer, copy::prefetch},
};

/// Nothing but the list says where the next pages lie, so we fetch those this many bytes ahead.
const PREFETCH_DISTANCE: usize = 4 << 10;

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
        copy(buffer, from, bytes, out.as_mut_ptr().add(out.len()), Direction::Download);
        out.set_len(out.len() + len);
    }
}

/// Overwrites the bytes of a box in host memory, from its byte `offset` on.
///
/// # Safety
/// The buffer must be writable, and no Rust reference to its bytes may exist.
#[inline]
pub(super) unsafe fn scatter(bytes: &[u8], buffer: &Buffer, to: &StridedBox, offset: usize) {
    let from = bytes.as_ptr().cast_mut();
    // SAFETY: the caller's promise, and an upload only reads its flat bytes.
    unsafe { copy(buffer, to, offset..offset + bytes.len(), from, Direction::Upload) };
}

/// Copies these `bytes` of a box, in memory of either kind, to a slot.
///
/// # Safety
/// Until the `downloads` have ended, the slot is valid for as many writes, and outside the buffer.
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
            Slot::Host(to) => copy(buffer, from, bytes, to, Direction::Download),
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
            Slot::Host(from) => copy(buffer, to, bytes, from, Direction::Upload),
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

/// Copies these `bytes` of a box in host memory: a download to `flat`, or an upload from it.
///
/// # Safety
/// As many flat bytes are valid, outside the buffer. The destination is writable, and no Rust
/// reference to its bytes is in use.
#[inline(always)]
unsafe fn copy(
    buffer: &Buffer,
    strided: &StridedBox,
    bytes: Range<usize>,
    flat: *mut u8,
    direction: Direction,
) {
    let _hold = buffer.hold();
    // SAFETY: the caller's promise. `pointer` checks the bounds, and the hold keeps it valid.
    unsafe {
        if strided.is_contiguous() {
            assert!(bytes.end <= strided.run());
            let (start, len) = (strided.rest_of_run(bytes.start).start, bytes.len());
            strided_copy::copy(
                buffer.pointer(start..start + len),
                (len, &[]),
                0..len,
                flat,
                direction,
            );
        } else {
            copy_patterns(buffer, strided, bytes, flat, direction);
        }
    }
}

/// Out of line, since a small message never comes here.
///
/// # Safety
/// As for [`copy`], and the caller holds the buffer.
#[inline(never)]
unsafe fn copy_patterns(
    buffer: &Buffer,
    strided: &StridedBox,
    bytes: Range<usize>,
    mut flat: *mut u8,
    direction: Direction,
) {
    let (pattern, (before, after)) = ((strided.run(), strided.axes()), strided.reach());
    let (origin, ahead) = (buffer.pointer(0..0), PREFETCH_DISTANCE.max(strided.pattern_len()));
    let mut later = strided.patterns(bytes.end.min(bytes.start + ahead)..bytes.end);
    for (start, bytes) in strided.patterns(bytes) {
        if let Some((start, _)) = later.next() {
            prefetch(origin.wrapping_add(start), strided.run());
        }
        // One check of the bounds serves all the pattern's runs.
        let start = buffer.pointer(start - before..start + after).wrapping_add(before);
        let len = bytes.len();
        // SAFETY: the caller's promise, and the patterns' bytes add up to the flat ones.
        unsafe { strided_copy::copy(start, pattern, bytes, flat, direction) };
        flat = flat.wrapping_add(len);
    }
}

/// For a loop that reads several arrays in short blocks: starts to load the fourth after this one.
pub(crate) fn prefetch_after(block: &[u8]) {
    prefetch(block.as_ptr().wrapping_add(4 * block.len()), block.len());
}
