//! One rail's registrations. It does no I/O: the rail takes its requests, and brings the results.
//!
//! A block is registered in windows, each when it is first needed, and they last until the block is
//! freed. So a transfer starts after its first window, and memory that is used again costs nothing.
//! Blocks are known by an id that never recurs, so a freed address is never taken for a new one.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
};

use foldhash::HashMap;

use crate::{
    memory::{Block, BlockId, Memory, Retired, Span, cache::Place},
    protocol::Registration,
};

/// `R` is a registration as the rail has it.
pub(crate) struct Registry<R> {
    window_len: usize,
    /// By where each window starts in its block.
    blocks: HashMap<BlockId, BTreeMap<usize, State<R>>>,
    requests: VecDeque<Window>,
    pending: usize,
    retired: Arc<Retired>,
}

enum State<R> {
    Pending,
    Registered(R),
    /// This is remembered, since trying again can pin much before it fails again.
    Refused,
}

/// Part of a block that is to be registered.
#[derive(Clone)]
pub(crate) struct Window {
    block: BlockId,
    pub memory: Arc<Memory>,
    pub range: Range<usize>,
}

pub(crate) enum Lookup<'a, R> {
    /// The span's first bytes lie at `range` of this region.
    Found {
        region: &'a R,
        range: Range<usize>,
    },
    /// So many of its first bytes are being registered.
    Pending(usize),
    Refused,
}

impl Window {
    pub fn whole(block: &Block) -> Self {
        Self { block: block.id(), memory: block.memory().clone(), range: 0..block.memory().len() }
    }

    pub fn bytes(&self) -> *mut [u8] {
        let start = self.memory.as_ptr().wrapping_add(self.range.start);
        std::ptr::slice_from_raw_parts_mut(start, self.range.len())
    }
}

impl<R> Registry<R> {
    pub fn new(window_len: usize) -> Self {
        Self {
            window_len,
            blocks: HashMap::default(),
            requests: VecDeque::new(),
            pending: 0,
            retired: Arc::default(),
        }
    }

    /// Finds the window in which `span` starts, and requests it if it is new.
    pub fn look_up(&mut self, span: &Span) -> Lookup<'_, R> {
        let Some(Place { block, offset }) = span.place() else { return Lookup::Refused };
        let start = offset - offset % self.window_len;
        let end = block.memory().len().min(start.saturating_add(self.window_len));
        let windows = self.blocks.entry(block.id()).or_insert_with(|| {
            block.watch(&self.retired);
            BTreeMap::new()
        });
        let state = windows.entry(start).or_insert_with(|| {
            let memory = block.memory().clone();
            self.requests.push_back(Window { block: block.id(), memory, range: start..end });
            self.pending += 1;
            State::Pending
        });
        let range = offset - start..end.min(offset + span.len()) - start;
        match state {
            State::Pending => Lookup::Pending(range.len()),
            State::Registered(region) => Lookup::Found { region, range },
            State::Refused => Lookup::Refused,
        }
    }

    /// Whether some window has been requested, and has had no answer.
    pub fn has_pending(&self) -> bool {
        self.pending > 0
    }

    /// Whether the window's block is still in use, as far as the rail has [heard](Self::poll_retired).
    pub fn wants(&self, window: &Window) -> bool {
        self.blocks.contains_key(&window.block)
    }

    pub fn poll_request(&mut self) -> Option<Window> {
        self.requests.pop_front()
    }

    /// Takes the answer to a request. The region comes back if its block has been freed meanwhile.
    pub fn handle_answer(&mut self, window: &Window, region: Option<R>) -> Option<R> {
        self.pending -= 1;
        let Some(windows) = self.blocks.get_mut(&window.block) else { return region };
        windows.insert(window.range.start, region.map_or(State::Refused, State::Registered));
        None
    }

    /// The regions of a block that has been freed, which the rail is to close.
    pub fn poll_retired(&mut self) -> Option<impl Iterator<Item = R> + use<R>> {
        let windows = self.blocks.remove(&self.retired.pop()?).unwrap_or_default();
        Some(windows.into_values().filter_map(|state| match state {
            State::Registered(region) => Some(region),
            State::Pending | State::Refused => None,
        }))
    }
}

impl<R> From<Lookup<'_, R>> for Registration {
    fn from(lookup: Lookup<'_, R>) -> Self {
        match lookup {
            Lookup::Found { range, .. } => Self::Ready(range.len()),
            Lookup::Pending(len) => Self::Pending(len),
            Lookup::Refused => Self::Refused,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Buffer;

    #[test]
    fn each_window_is_requested_once_and_closed_with_its_block() {
        let mut registry = Registry::new(100);
        let buffer = Arc::new(Buffer::whole(Memory::read_only(vec![0; 250])));
        let state = |registry: &mut Registry<_>, range| {
            Registration::from(registry.look_up(&Span::new(buffer.clone(), range)))
        };
        for (range, len) in [(90..250, 10), (0..1, 1), (100..101, 1), (240..250, 10)] {
            assert_eq!(state(&mut registry, range), Registration::Pending(len));
        }
        let [first, second, third] = [(); 3].map(|()| registry.poll_request().unwrap());
        assert!(registry.poll_request().is_none());
        assert_eq!(
            [&first.range, &second.range, &third.range],
            [&(0..100), &(100..200), &(200..250)]
        );

        registry.handle_answer(&first, Some("first"));
        registry.handle_answer(&second, None);
        assert_eq!(state(&mut registry, 90..250), Registration::Ready(10));
        assert_eq!(state(&mut registry, 100..250), Registration::Refused);

        drop(buffer);
        assert_eq!(Vec::from_iter(registry.poll_retired().unwrap()), ["first"]);
        assert_eq!(registry.handle_answer(&third, Some("late")), Some("late"));
        assert!(!registry.has_pending());
    }
}
