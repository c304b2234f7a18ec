//! Tensors whose bytes can be recognised, and a watch on those that callers have got back.
//!
//! A caller overwrites its memory the moment that any call returns or fails. So a peer that reads memory too late delivers
//! wrong bytes, and a write that lands too late shows among the caller's own.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, LazyLock},
};

use crate::{DType, Tensor, TensorInfo, memory::Pool, protocol::Returned};

/// In elements: tiny, on either side of the largest small tensor, and of several chunks.
pub const LENGTHS: [usize; 6] = [1, 9, 2000, 4096, 4097, 20_000];
/// How many of the latest tensors to come back are watched.
const WATCHED: usize = 16;

static COUNTING: LazyLock<Vec<u64>> = LazyLock::new(|| (0..1 << 17).collect());
static SCRIBBLE: LazyLock<Vec<u64>> = LazyLock::new(|| vec![u64::MAX; 1 << 17]);

/// Elements that count up from `first`, so that each tells its tensor and its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern {
    pub first: usize,
    pub len: usize,
}

impl Pattern {
    /// The pattern that `tensor` has. Panics if it has none.
    pub fn of(tensor: &Tensor) -> Self {
        Self::of_part(tensor, 0..tensor.shape()[0])
    }

    pub fn of_part(tensor: &Tensor, part: Range<usize>) -> Self {
        let elements = &tensor.as_slice::<u64>().unwrap()[part];
        let (first, len) = (elements[0] as usize, elements.len());
        let expected = COUNTING.get(first..first.saturating_add(len));
        assert!(expected == Some(elements), "wrong bytes were delivered");
        Self { first, len }
    }

    pub fn tensor(self, pool: &Arc<Pool>) -> Tensor {
        filled(pool, &COUNTING[self.first..][..self.len])
    }
}

/// A tensor to receive into.
pub fn blank(pool: &Arc<Pool>, len: usize) -> Tensor {
    filled(pool, &SCRIBBLE[..len])
}

fn filled(pool: &Arc<Pool>, elements: &[u64]) -> Tensor {
    let info = TensorInfo::new(DType::U64, &[elements.len()]).unwrap();
    let mut tensor = Tensor::pooled(pool, info).unwrap();
    tensor.as_mut_slice().unwrap().copy_from_slice(elements);
    tensor
}

#[derive(Default)]
pub struct Memory {
    patterns: usize,
    /// Tensors that may still be shared.
    lent: Vec<Tensor>,
    returned: VecDeque<Tensor>,
}

impl Memory {
    pub fn new_pattern(&mut self, len: usize) -> Pattern {
        self.patterns += 1;
        Pattern { first: self.patterns, len }
    }

    /// Takes a tensor that must be its caller's alone.
    pub fn take_back(&mut self, mut tensor: Tensor) {
        tensor.as_bytes_mut().expect("memory was handed back while still in use").fill(0xff);
        self.returned.push_back(tensor);
        self.watch_only(WATCHED);
    }

    /// Takes what a fetch has returned without a version.
    pub fn take_back_set(&mut self, returned: Returned) {
        if let Returned::Set(set) | Returned::Incomplete(set) = returned {
            set.into_iter().for_each(|(_, tensor)| self.take_back(tensor));
        }
    }

    /// Takes a tensor that may stay shared for now.
    pub fn take_back_when_free(&mut self, tensor: Tensor) {
        // Two references here would keep each other from ever being free.
        if !self.lent.iter().any(|lent| std::ptr::eq(lent.buffer(), tensor.buffer())) {
            self.lent.push(tensor);
        }
    }

    /// Takes back the lent tensors that have come free.
    pub fn sweep(&mut self) {
        let is_free = |tensor: &mut Tensor| tensor.check_writable().is_ok();
        for tensor in Vec::from_iter(self.lent.extract_if(.., is_free)) {
            self.take_back(tensor);
        }
    }

    /// Frees all but the `latest` tensors to come back.
    pub fn watch_only(&mut self, latest: usize) {
        for tensor in self.returned.drain(..self.returned.len().saturating_sub(latest)) {
            let elements = tensor.as_slice::<u64>().unwrap();
            assert!(elements == &SCRIBBLE[..elements.len()], "memory was written after its return");
        }
    }
}
