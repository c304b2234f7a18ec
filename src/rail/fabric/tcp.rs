//! The sizes of reads over tcp, where each costs four system calls and is cut into packets.

use std::sync::LazyLock;

/// Below this, the system calls cost more than copying the bytes together with others.
pub(super) const MIN_READ: usize = 128 << 10;
/// From this many bytes a second, the system calls of each read take a good part of a core.
const FAST: f64 = 500e6;
/// Chunks are then this many times as long. It is as many as a rail gathers into one operation, so
/// one that grows too long to be gathered makes no more operations than before.
const STRETCH: usize = 4;
/// TCP sends a little less than this at a time, so a multiple of it leaves a few bytes over.
const BATCH: usize = 64 << 10;

/// Whether new sockets pace their packets. The holder's are the ones that matter, but the hosts of
/// a job are set up alike.
pub(super) static IS_PACED: LazyLock<bool> = LazyLock::new(|| {
    let name = std::fs::read_to_string("/proc/sys/net/ipv4/tcp_congestion_control");
    name.is_ok_and(|name| name.starts_with("bbr"))
});

/// A pipeline of longer chunks fills later, so only a path that has stayed fast gets them.
pub(super) fn chunk(planned: usize, speed: Option<f64>) -> usize {
    if speed >= Some(FAST) { planned.saturating_mul(STRETCH) } else { planned }
}

/// Shortens a read of `len` bytes that would end its operation on a [`BATCH`], after the `earlier`
/// bytes of that operation. A socket that paces would set a timer for the few bytes left over,
/// which can take a fifth of the sender's time. Any other is a tenth slower for the cut.
pub(super) fn avoid_tiny_packet(earlier: usize, len: usize) -> usize {
    if (earlier + len).is_multiple_of(BATCH) { len - len.min(BATCH) / 2 } else { len }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_path_that_has_stayed_fast_reads_longer_chunks() {
        let after = |speed| [100_000, usize::MAX].map(|planned| chunk(planned, speed));
        assert_eq!(after(Some(1e9)), [400_000, usize::MAX]);
        assert_eq!(after(Some(1e8)), [100_000, usize::MAX], "a slow link");
        assert_eq!(after(None), [100_000, usize::MAX], "a burst");
    }
}
