//! Tensors of a set that are the same memory as an earlier one, as tied weights are. Their bytes
//! travel once.

use foldhash::{HashMap, HashMapExt};
use serde::{Deserialize, Serialize};

use super::Tensor;

/// Smaller tensors cost too little to be worth looking for, and the limit keeps the list short.
const SMALLEST: usize = 64 << 10;
const MOST: usize = 1 << 16;

/// The tensor at `place` in a list has the bytes of the one at `of`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Repeat {
    pub place: usize,
    pub of: usize,
}

impl Repeat {
    /// In the order of their places.
    pub fn find(tensors: &[Tensor]) -> Vec<Self> {
        let mut firsts = HashMap::new();
        let large = tensors.iter().enumerate().filter(|(_, tensor)| tensor.byte_len() >= SMALLEST);
        let repeats = large.filter_map(|(place, tensor)| {
            let start = tensor.buffer.address() + tensor.layout.start;
            let of = *firsts.entry((start, tensor.info(), tensor.strides())).or_insert(place);
            (of != place).then_some(Self { place, of })
        });
        repeats.take(MOST).collect()
    }

    /// Whether [`Self::find`] could have found these among tensors of such `lengths`.
    pub fn are_possible(repeats: &[Self], lengths: &[usize]) -> bool {
        let is_streamed = |of| repeats.binary_search_by_key(&of, |repeat| repeat.place).is_err();
        let fits = |&Self { place, of }: &Self| {
            of < place
                && is_streamed(of)
                && lengths.get(place).is_some_and(|&len| len == lengths[of])
        };
        repeats.iter().all(fits) && repeats.is_sorted_by(|a, b| a.place < b.place)
    }
}
