//! The blocks that two peers have made known to each other.
//!
//! A [`Remote`]'s key is a block's id and one bit. With the bit set, the block is a file that the
//! peer maps, and the address is an offset in it. Otherwise the address is the holder's own.

use std::{
    collections::VecDeque,
    ops::Range,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, Weak},
};

use foldhash::HashMap;

use super::socket::{self, Packet};
use crate::{
    memory::{BlockId, Buffer, Memory, Retired, SharedMap, Span},
    rail::Remote,
};

/// Blocks mapped from one peer. Arenas grow to a gigabyte each, so this is far above real use,
/// and reads from any more come inline.
const MAX_BORROWED: usize = 4096;

fn key(block: BlockId, is_file: bool) -> u64 {
    block.0 << 1 | u64::from(is_file)
}

pub(super) fn is_file(key: u64) -> bool {
    key & 1 == 1
}

/// Bytes of ours that stay mapped while this value lives.
pub(super) struct Mapped {
    memory: Arc<Memory>,
    offset: usize,
}

impl Mapped {
    pub fn as_ptr(&self) -> *const u8 {
        self.memory.as_ptr().wrapping_add(self.offset)
    }
}

/// The `len` bytes at an `offset` that a peer gave, if they lie within the `whole`.
fn within(whole: usize, offset: u64, len: usize) -> Option<Range<usize>> {
    let start = usize::try_from(offset).ok()?;
    Some(start..start.checked_add(len).filter(|&end| end <= whole)?)
}

/// Our blocks that one peer has been told of.
pub(super) struct Lent {
    blocks: HashMap<u64, Weak<Memory>>,
    /// Keys of files whose sharing or retirement has yet to be sent.
    unsent: VecDeque<u64>,
    retired: Arc<Retired>,
}

impl Lent {
    pub fn new(retired: &Arc<Retired>) -> Self {
        Self { blocks: HashMap::default(), unsent: VecDeque::new(), retired: retired.clone() }
    }

    pub fn lend(&mut self, span: &Span) -> Remote {
        let block = span.block();
        let key = key(block.id(), block.memory().shareable_file().is_some());
        self.blocks.entry(key).or_insert_with(|| {
            block.watch(&self.retired);
            if is_file(key) {
                self.unsent.push_back(key);
            }
            Arc::downgrade(block.memory())
        });
        if !is_file(key) {
            block.memory().mark_lent();
        }
        let address = if is_file(key) { span.offset() } else { span.as_ptr().addr() };
        Remote::new(key, address as u64)
    }

    pub fn retire(&mut self, block: BlockId) {
        self.blocks.remove(&key(block, false));
        if self.blocks.remove(&key(block, true)).is_some() {
            self.unsent.push_back(key(block, true));
        }
    }

    /// Finds `len` bytes that the peer asks for, if they lie within a block that it is still lent.
    pub fn find(&self, place: Remote, len: usize) -> Option<Mapped> {
        let memory = self.blocks.get(&place.key)?.upgrade()?;
        // A file is the pool's, which nobody else can unmap.
        if !is_file(place.key) && !memory.is_lent() {
            return None;
        }
        let base = if is_file(place.key) { 0 } else { memory.as_ptr().addr() as u64 };
        let range = within(memory.len(), place.address.checked_sub(base)?, len)?;
        Some(Mapped { memory, offset: range.start })
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Sends as much as the socket will take.
    pub fn flush(&mut self, socket: BorrowedFd<'_>) {
        while let Some(&key) = self.unsent.front() {
            let memory = self.blocks.get(&key).and_then(Weak::upgrade);
            let file = memory.as_deref().and_then(Memory::shareable_file);
            let packet =
                if file.is_some() { Packet::Share { key } } else { Packet::Retire { key } };
            if socket::send(socket, &packet, file).is_err() {
                break;
            }
            self.unsent.pop_front();
        }
    }
}

/// One peer's blocks that we have mapped.
#[derive(Default)]
pub(super) struct PeerBlocks {
    maps: HashMap<u64, Arc<Buffer>>,
}

impl PeerBlocks {
    /// A block that cannot be mapped stays unknown, so reads from it come inline.
    pub fn map(&mut self, key: u64, file: OwnedFd) {
        if self.maps.len() < MAX_BORROWED {
            match SharedMap::new(file.as_fd()) {
                Ok(map) => {
                    self.maps.insert(key, Arc::new(Buffer::whole(Memory::neighbours(map))));
                }
                Err(error) => tracing::warn!("cannot map a peer's memory: {error}"),
            }
        }
    }

    pub fn unmap(&mut self, key: u64) {
        self.maps.remove(&key);
    }

    pub fn find(&self, place: Remote, len: usize) -> Option<Span> {
        let map = self.maps.get(&place.key)?;
        Some(Span::new(map.clone(), within(map.len(), place.address, len)?))
    }
}
