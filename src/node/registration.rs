//! Registration that outlasts an operation, for memory that a binding lends call by call. Users see
//! these in [`foreign`](super::foreign).

use std::{
    collections::VecDeque,
    env, fmt, fs, io,
    ops::Range,
    sync::{Arc, LazyLock},
    thread,
    time::{Duration, Instant},
};

use super::{Node, foreign::Lendable};
use crate::{
    DType, Error, Result, Tensor, TensorInfo,
    memory::{Buffer, Memory, Span, cache},
    protocol::Registration as Progress,
    rail::Rails,
};

/// How far ahead a [`Registration`] asks rails to pin. Transfers' own requests wait behind that.
const LEAD: usize = 128 << 20;
/// The most requests in one turn under the node's lock.
const REQUESTS: usize = 256;
/// About as long as one window takes to pin.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// An allocation whose end its owner reports, by dropping this. Until then, what is sent from it
/// as a [`source`] stays registered, unless NICs run short of room.
#[derive(Debug)]
pub struct Tracked {
    _entry: Option<cache::CacheEntry>,
}

impl Tracked {
    /// It registers nothing yet.
    ///
    /// # Safety
    /// The result must be dropped before any of the bytes are freed, moved or mapped anew.
    pub unsafe fn new(bytes: *const [u8]) -> Self {
        if forks_omit_pinned_pages() {
            return Self { _entry: None };
        }
        // SAFETY: the caller's promise.
        Self { _entry: Some(unsafe { cache::CacheEntry::new(bytes, cache::Caching::Automatic) }) }
    }
}

/// Before Linux 5.13, libibverbs makes forks safe by leaving pinned pages out of the child. An array
/// that stayed pinned unasked would then crash any child that used it.
fn forks_omit_pinned_pages() -> bool {
    static IS_OLD_KERNEL: LazyLock<bool> = LazyLock::new(|| {
        fs::read_to_string("/proc/sys/kernel/osrelease").is_ok_and(|it| is_before_5_13(&it))
    });
    let switches = ["FI_EFA_FORK_SAFE", "RDMAV_FORK_SAFE", "IBV_FORK_SAFE"];
    *IS_OLD_KERNEL && switches.iter().any(|name| env::var_os(name).is_some())
}

fn is_before_5_13(release: &str) -> bool {
    let numbers =
        release.split(|c: char| !c.is_ascii_digit()).map_while(|it| it.parse::<u32>().ok());
    numbers.take(2).lt([5, 13])
}

/// Whether a [`source`] over `bytes` would share a registration that lasts.
pub fn is_cached(bytes: *const [u8]) -> bool {
    cache::find(bytes).is_some()
}

/// Whether `bytes` have a [`Registration`] under which NICs fill them in place.
pub fn is_registered(bytes: *const [u8]) -> bool {
    cache::find_writable(bytes).is_some()
}

/// The bytes of `owner` as a tensor of `u8` to send from. If they lie in memory that is
/// [`Tracked`] or has a [`Registration`], they are pinned only once for all such tensors.
pub fn source(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Tensor> {
    cached(Memory::read_only(owner))
}

/// As [`source`], for a fetch or a collective to fill, and for peers to read. That needs no
/// [`Loan`](super::foreign::Loan), since both stop writing when they are dropped.
///
/// # Safety
/// The bytes must be writable, and the caller may take no slice of the tensor.
pub unsafe fn destination(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Tensor> {
    // SAFETY: the caller's promise.
    cached(unsafe { Memory::read_only(owner).assume_writable() })
}

fn cached(memory: Memory) -> Result<Tensor> {
    let place = cache::find(std::ptr::slice_from_raw_parts(memory.as_ptr(), memory.len()));
    let buffer = Buffer::cached(memory, place);
    let info = TensorInfo::new(DType::U8, &[buffer.len()])?;
    Tensor::over(buffer, info)
}

/// Keeps memory registered until it is dropped.
///
/// Meanwhile a [`source`] in that memory is not pinned again, and NICs fill a
/// [`Loan`](super::foreign::Loan) of it in place. Dropping such a loan waits for the reads that are
/// in flight into it. They end when their peer answers, or at the latest when it is lost.
pub struct Registration {
    node: Node,
    entries: Vec<cache::CacheEntry>,
    unpinned: VecDeque<Span>,
}

impl Registration {
    /// A registration with `node`'s NICs, of no memory so far.
    pub fn new(node: &Node) -> Self {
        Self { node: node.clone(), entries: Vec::new(), unpinned: VecDeque::new() }
    }

    /// Adds `bytes`, which NICs may fill if they are writable. [`Self::pin`] pins them.
    ///
    /// # Safety
    /// The bytes must be neither freed, moved nor mapped anew until `self` is dropped.
    pub unsafe fn add(&mut self, bytes: *mut [u8], is_writable: bool) -> Result<()> {
        self.node.driver().check()?;
        if bytes.is_empty() {
            return Ok(());
        }
        super::foreign::prepare_to_expose(bytes)?;
        let caching = cache::Caching::Explicit { is_writable };
        // SAFETY: the caller's promise.
        let entry = unsafe { cache::CacheEntry::new(bytes, caching) };
        let buffer = Buffer::cached(Memory::unowned(bytes, false), entry.place());
        self.entries.push(entry);
        self.unpinned.push_back(Span::new(Arc::new(buffer), 0..bytes.len()));
        Ok(())
    }

    /// Adds `range` of `memory`. Whole pages of that are used through the pool's own mapping, so
    /// this pins the pool's. Other parts are pinned when they are first filled.
    ///
    /// # Safety
    /// `memory` must live until `self` is dropped.
    pub unsafe fn add_pooled(&mut self, memory: &Lendable, range: Range<usize>) -> Result<()> {
        assert!(range.start <= range.end && range.end <= memory.bytes().len());
        let start = memory.bytes().cast::<u8>().wrapping_add(range.start);
        // SAFETY: the caller's promise. When pages leave the pool, the cache is told.
        unsafe { self.add(std::ptr::slice_from_raw_parts_mut(start, range.len()), true)? };
        if let Some(pooled) = memory.pooled_span(range).filter(|span| span.len() > 0) {
            self.unpinned.pop_back();
            self.unpinned.push_back(pooled);
        }
        Ok(())
    }

    /// Has the node's workers pin the memory on every NIC, and waits up to `patience` for that.
    /// It says whether all is pinned, and fails if a NIC refuses some.
    pub fn pin(&mut self, patience: Duration) -> Result<bool> {
        let start = Instant::now();
        loop {
            let is_waiting = self.node.driver().try_call(|engine, rails| {
                if engine.is_closed() {
                    return Err(Error::Closed);
                }
                request(&mut self.unpinned, rails)
            })?;
            if self.unpinned.is_empty() {
                return Ok(true);
            }
            if start.elapsed() >= patience {
                return Ok(false);
            }
            if is_waiting {
                thread::sleep(POLL_INTERVAL);
            }
        }
    }
}

/// Asks for the first of `unpinned`, and removes what has been pinned. Says whether any is pending.
fn request(unpinned: &mut VecDeque<Span>, rails: &mut Rails) -> Result<bool> {
    let (mut requests, mut pending_bytes) = (0, 0);
    let mut index = 0;
    while let Some(span) = unpinned.get_mut(index) {
        let mut rest = span.clone();
        while rest.len() > 0 {
            if requests == REQUESTS || pending_bytes >= LEAD {
                return Ok(pending_bytes > 0);
            }
            requests += 1;
            match rails.register_on_all(&rest) {
                Progress::Ready(len) if rest.len() == span.len() => {
                    span.advance(len);
                    rest.advance(len);
                }
                Progress::Ready(len) => rest.advance(len),
                Progress::Pending(len) => {
                    pending_bytes += len;
                    rest.advance(len);
                }
                Progress::Refused => return Err(refusal(span)),
            }
        }
        if span.len() == 0 {
            unpinned.remove(index);
        } else {
            index += 1;
        }
    }
    Ok(pending_bytes > 0)
}

fn refusal(span: &Span) -> Error {
    let why = "a NIC refused them. They may pass the locked-memory limit (`ulimit -l`), or lie in \
               a mapped file";
    Error::os(format!("register {} bytes", span.buffer_len()), io::Error::other(why))
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.entries.clear();
        self.unpinned.clear();
        // A poll closes the regions. It fails only in a forked child, which has no rails.
        _ = self.node.driver().try_call(|engine, rails| Ok(rails.poll(engine)));
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration").field("node", &self.node).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_releases_compare_by_number() {
        for release in ["4.18.0-553.el8.x86_64\n", "5.4.0-1103-aws", "5.12-rc1"] {
            assert!(is_before_5_13(release), "{release}");
        }
        for release in ["5.13.0", "5.15.0-91-generic\n", "6.1.0"] {
            assert!(!is_before_5_13(release), "{release}");
        }
    }
}
