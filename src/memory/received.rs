//! Received buffers that lie in a file, and yet behave at a fork as private memory does.
//!
//! A child reads the file. So before its parent next writes such a buffer, the parent's mapping of
//! it becomes copy-on-write too. Nothing is copied at the fork, and a program that never forks
//! keeps the speed of shared memory.
//!
//! The buffer is seen through an [`Alias`]. The pool's own mapping always shows the file, since
//! rails have registered it.

use std::{
    io,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::{Alias, Block, Memory, children::NextFork, inheritance};

/// Each private buffer costs up to two mappings, of which Linux allows 65,530 by default. Past this
/// many, a fork copies the buffers instead.
const MAX_PRIVATE: usize = 8192;
static PRIVATE: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Received {
    /// Of the whole arena.
    alias: Arc<Alias>,
    pages: Range<usize>,
    next_fork: NextFork,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Whether the owner may write at any time. No rail is filling the buffer then.
    is_open: bool,
    is_watched: bool,
    /// What rails must use once the file no longer follows the buffer.
    private: Option<Arc<Block>>,
}

/// Makes the opened buffer at `address` private now, if there is one, so that no fork remaps it.
pub(crate) fn make_private_at(address: usize) -> io::Result<()> {
    match inheritance::watched_at(address) {
        Some(buffer) => buffer.make_private(&mut buffer.state.lock()),
        None => Ok(()),
    }
}

impl Received {
    pub fn new(alias: Arc<Alias>, pages: Range<usize>) -> Arc<Self> {
        Arc::new(Self { alias, pages, next_fork: NextFork::now(), state: Mutex::default() })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.alias.as_ptr().wrapping_add(self.pages.start)
    }

    pub fn len(&self) -> usize {
        self.pages.len()
    }

    pub fn private_block(&self) -> Option<Arc<Block>> {
        self.state.lock().private.clone()
    }

    /// Comes before every write but those through an [open](Self::open) pointer, and ends the use
    /// of that.
    pub fn prepare_to_write(&self) -> io::Result<()> {
        let mut state = self.state.lock();
        state.is_open = false;
        if state.private.is_none()
            && self.next_fork.and_later().is_some_and(inheritance::any_child_alive)
        {
            self.make_private(&mut state)?;
        }
        Ok(())
    }

    /// Notes that the owner has a pointer, and will write through it without telling us.
    pub fn open(self: &Arc<Self>) {
        let mut state = self.state.lock();
        state.is_open = true;
        if !state.is_watched {
            state.is_watched = true;
            inheritance::watch(self.clone());
        }
    }

    /// Makes an open buffer private. If it cannot, it returns a copy for the child.
    pub fn prepare_to_fork(&self) -> Option<Vec<u8>> {
        let mut state = self.state.lock();
        if !state.is_open || state.private.is_some() {
            return None;
        }
        if PRIVATE.load(Relaxed) < MAX_PRIVATE && self.make_private(&mut state).is_ok() {
            return None;
        }
        let mut copy = Vec::with_capacity(self.len());
        // SAFETY: the alias keeps the pages mapped, and the copy has room for them.
        unsafe {
            self.as_ptr().copy_to_nonoverlapping(copy.as_mut_ptr(), self.len());
            copy.set_len(self.len());
        }
        Some(copy)
    }

    /// No rail may be filling the buffer. Those that are reading it go on with the file, which has
    /// the same bytes for as long as the buffer is shared with them.
    fn make_private(&self, state: &mut State) -> io::Result<()> {
        if state.private.is_none() {
            self.alias.copy_on_write(self.pages.clone())?;
            state.private = Some(Block::new(Memory::aliased(&self.alias, self.pages.clone())));
            PRIVATE.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    /// Ends the buffer's life. The pages can be used again unless this fails.
    pub fn free(&self) -> io::Result<()> {
        let mut state = self.state.lock();
        state.is_open = false;
        if state.is_watched {
            inheritance::unwatch(self);
        }
        if state.private.take().is_some() {
            self.alias.share(self.pages.clone())?;
            PRIVATE.fetch_sub(1, Relaxed);
        }
        Ok(())
    }
}
