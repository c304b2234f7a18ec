//! The registrations of tensors' memory: a whole block at a time, when it is first needed.

use std::sync::{Arc, Once};

use foldhash::HashMap;
use ofi::{Access, Domain, Region};

use super::locked::{Locked, Unregistered};
use crate::memory::{Block, BlockId, Memory, Retired};

pub(super) struct Registry {
    domain: Domain,
    /// `None` remembers a failure: trying again can pin gigabytes before it fails again.
    blocks: HashMap<BlockId, Option<Locked<Arc<Memory>>>>,
    retired: Arc<Retired>,
}

impl Registry {
    pub fn new(domain: Domain) -> Self {
        Self { domain, blocks: HashMap::default(), retired: Arc::default() }
    }

    /// The block's region, which stays open while the block is in use.
    pub fn region(&mut self, block: &Block) -> Option<&Region> {
        let entry = self.blocks.entry(block.id()).or_insert_with(|| {
            block.watch(&self.retired);
            let memory = block.memory();
            register(&self.domain, memory).inspect_err(|why| report(memory.len(), why)).ok()
        });
        entry.as_ref().map(|locked| &locked.region)
    }

    /// As [`Self::region`], for a block that it has found.
    pub fn registered(&self, block: &Block) -> &Region {
        &self.blocks[&block.id()].as_ref().expect("the block is registered").region
    }

    pub fn close_retired(&mut self) {
        while let Some(id) = self.retired.pop() {
            self.blocks.remove(&id);
        }
    }
}

fn register(domain: &Domain, memory: &Arc<Memory>) -> Result<Locked<Arc<Memory>>, Unregistered> {
    let access = if memory.is_writable() {
        Access::REMOTE_READ | Access::READ_INTO
    } else {
        Access::REMOTE_READ
    };
    // SAFETY: the region is closed only after the endpoint, or once the block is retired. Whoever
    // starts or exposes a transfer keeps a span, and so the block, until it is over.
    unsafe { Locked::new(domain, memory.clone(), memory.as_ptr(), memory.len(), access) }
}

/// Warns once for each kind of cause, since the same one tends to hit every block.
fn report(bytes: usize, why: &Unregistered) {
    static OVER_LIMIT: Once = Once::new();
    static OTHER: Once = Once::new();
    let once = match why {
        Unregistered::OverLimit { .. } => &OVER_LIMIT,
        _ => &OTHER,
    };
    once.call_once(|| {
        tracing::warn!("copying through messages, slowly: cannot register {bytes} bytes: {why}");
    });
    tracing::debug!(bytes, %why, "block not registered");
}
