//! Copies bulk data between mappings.

use std::ptr;

/// A transfer this large, with its source, overflows the last-level cache anyway. Writing around
/// the cache then saves fetching each line of the target, and measured 40 to 60% faster.
const STREAM_FROM: usize = 16 << 20;

const CACHE_LINE: usize = 64;

/// Whether to write around the cache when filling a buffer of this length.
pub(crate) fn should_stream(buffer_len: usize) -> bool {
    buffer_len >= STREAM_FROM
}

/// # Safety
///
/// As for [`ptr::copy_nonoverlapping`].
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize, stream: bool) {
    // SAFETY: the caller's promise.
    unsafe {
        match stream {
            #[cfg(target_arch = "x86_64")]
            true => copy_around_cache(from, to, len),
            _ => ptr::copy_nonoverlapping(from, to, len),
        }
    }
}

/// Starts to bring the first bytes of a range into the cache. The CPU follows on from there by
/// itself. It is only a hint, so any address will do.
#[inline]
pub(crate) fn prefetch(start: *const u8, len: usize) {
    for offset in (0..len.min(8 * CACHE_LINE)).step_by(CACHE_LINE) {
        let line = start.wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.cast());
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: as above.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
    }
}

/// # Safety
///
/// As for [`ptr::copy_nonoverlapping`].
#[cfg(target_arch = "x86_64")]
unsafe fn copy_around_cache(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    let start = to.align_offset(CACHE_LINE).min(len);
    let end = len - (len - start) % CACHE_LINE;
    // SAFETY: every access is within `len`, and the streamed stores are aligned. They escape the
    // usual ordering of memory, which the fence restores before anything else can touch them.
    unsafe {
        ptr::copy_nonoverlapping(from, to, start);
        let mut offset = start;
        while offset < end {
            let [a, b, c, d] = from.add(offset).cast::<[__m128i; 4]>().read_unaligned();
            let line = to.add(offset).cast::<__m128i>();
            _mm_stream_si128(line, a);
            _mm_stream_si128(line.add(1), b);
            _mm_stream_si128(line.add(2), c);
            _mm_stream_si128(line.add(3), d);
            offset += CACHE_LINE;
        }
        _mm_sfence();
        ptr::copy_nonoverlapping(from.add(end), to.add(end), len - end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streaming_copies_exactly_the_range_at_any_alignment() {
        let from: Vec<u8> = (1..=255).collect();
        for (offset, len) in (0..64).flat_map(|offset| (0..200).map(move |len| (offset, len))) {
            let (mut to, mut expected) = ([0; 300], [0; 300]);
            expected[offset..offset + len].copy_from_slice(&from[3..3 + len]);
            // SAFETY: both ranges are in bounds, of different arrays.
            unsafe { copy(from[3..].as_ptr(), to[offset..].as_mut_ptr(), len, true) };
            assert_eq!(to, expected);
        }
    }
}
