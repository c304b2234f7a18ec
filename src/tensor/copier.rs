//! The one copier: it gathers a box's bytes into flat memory, and scatters flat memory to a box.
//!
//! A copy in host memory ends with its call. One to or from a GPU is only *started*, and must not
//! be made under a node's lock.

use std::ops::Range;

use super::{StridedBox, in_flight::InFlight};
use crate::{Error, Result, memory::Buffer};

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
    to: *mut u8,
    downloads: &mut InFlight,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match buffer.device() {
            None => gather(buffer, from, bytes, to),
            Some(memory) => match &*memory.hold() {
                None => downloads.start(memory, from, bytes, to)?,
                Some(stand_in) => gather(stand_in.as_ref().map_err(Error::clone)?, from, bytes, to),
            },
        }
    }
    Ok(())
}

/// As [`scatter`], for memory of either kind.
///
/// # Safety
/// As there, and `bytes` stay as they are, until the `uploads` have ended.
pub(super) unsafe fn start_scatter(
    bytes: &[u8],
    buffer: &Buffer,
    to: &StridedBox,
    offset: usize,
    uploads: &mut InFlight,
) -> Result<()> {
    let range = offset..offset + bytes.len();
    // SAFETY: the caller's promise. An upload only reads the host's side.
    unsafe {
        match buffer.device() {
            None => scatter(bytes, buffer, to, offset),
            Some(memory) => match &*memory.hold() {
                None => uploads.start(memory, to, range, bytes.as_ptr().cast_mut())?,
                Some(stand_in) => {
                    scatter(bytes, stand_in.as_ref().map_err(Error::clone)?, to, offset);
                }
            },
        }
    }
    Ok(())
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
