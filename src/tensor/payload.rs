//! Tensors as one stream of bytes, which is all that a transfer knows of them.

use std::{ops::Range, sync::Arc};

use super::{Repeat, Tensor};
use crate::{
    Result,
    memory::{Pool, Span},
};

/// The bytes of some tensors, each in row-major order, one after another.
pub(crate) struct Payload {
    tensors: Vec<Tensor>,
    /// Where each tensor ends in the stream.
    ends: Vec<usize>,
    /// Whether the tensors were ours alone to write when we took them. If so they do not leave
    /// until they are again, so nobody can hold a reference to their bytes.
    is_sink: bool,
    /// Whether they are views of memory whose owner keeps using it.
    is_window: bool,
    /// Tensors that copies have replaced. Readers may have been told where these lie.
    displaced: Vec<Tensor>,
    /// Tensors that have no bytes in the stream, and get those of another at the end.
    repeats: Vec<(Repeat, Tensor)>,
}

impl Payload {
    /// Bytes to be sent.
    pub fn source(tensors: Vec<Tensor>) -> Self {
        let ends = tensors.iter().scan(0, |end, tensor| {
            *end += tensor.byte_len();
            Some(*end)
        });
        Self {
            ends: ends.collect(),
            tensors,
            is_sink: false,
            is_window: false,
            displaced: Vec::new(),
            repeats: Vec::new(),
        }
    }

    /// Bytes to be received. The tensors must have passed [`Tensor::check_writable`].
    pub fn sink(mut tensors: Vec<Tensor>) -> Self {
        assert!(tensors.iter_mut().all(|tensor| tensor.check_writable().is_ok()));
        Self { is_sink: true, ..Self::source(tensors) }
    }

    /// Takes the `repeats` out of the stream.
    pub fn without(self, repeats: &[Repeat]) -> Self {
        let (mut next, mut kept, mut taken) = (repeats.iter().peekable(), Vec::new(), Vec::new());
        for (place, tensor) in self.tensors.into_iter().enumerate() {
            match next.next_if(|repeat| repeat.place == place) {
                Some(&repeat) => taken.push((repeat, tensor)),
                None => kept.push(tensor),
            }
        }
        Self { is_sink: self.is_sink, repeats: taken, ..Self::source(kept) }
    }

    /// The tensors, with the repeats back in their places.
    fn into_tensors(self) -> Vec<Tensor> {
        let (mut streamed, mut all) = (self.tensors.into_iter(), Vec::new());
        for (repeat, tensor) in self.repeats {
            all.extend(streamed.by_ref().take(repeat.place - all.len()));
            all.push(tensor);
        }
        all.extend(streamed);
        all
    }

    /// Views of a [`Window`](super::Window), which sees to it that nobody borrows their bytes.
    pub(super) fn of_window(views: Vec<Tensor>, is_sink: bool) -> Self {
        Self { is_sink, is_window: true, ..Self::source(views) }
    }

    pub fn len(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The tensors that overlap `range`, each with its own part of the stream.
    fn overlapping(&self, range: Range<usize>) -> impl Iterator<Item = (&Tensor, Range<usize>)> {
        assert!(range.end <= self.len());
        let first = self.ends.partition_point(|&end| end <= range.start);
        let rest = self.tensors[first..].iter().zip(&self.ends[first..]);
        rest.map(|(tensor, &end)| (tensor, end - tensor.byte_len()..end))
            .take_while(move |(_, extent)| extent.start < range.end)
    }

    /// How `range` divides among the tensors.
    pub fn pieces(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let clip = move |(_, extent): (_, Range<usize>)| {
            extent.start.max(range.start)..extent.end.min(range.end)
        };
        self.overlapping(range.start..range.end).map(clip)
    }

    /// The memory of `range`, if that lies within one contiguous tensor.
    pub fn span(&self, range: Range<usize>) -> Option<Span> {
        let (tensor, extent) = self.overlapping(range.clone()).next()?;
        (range.end <= extent.end && tensor.is_contiguous()).then(|| {
            let start = tensor.layout.start + range.start - extent.start;
            Span::new(tensor.buffer.clone(), start..start + range.len())
        })
    }

    /// Appends `range` to `out`.
    pub fn read(&self, range: Range<usize>, out: &mut Vec<u8>) {
        for (tensor, extent) in self.overlapping(range.clone()) {
            let (start, end) = (range.start.max(extent.start), range.end.min(extent.end));
            tensor.gather(start - extent.start..end - extent.start, out);
        }
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        assert!(self.is_sink);
        let range = offset..offset + bytes.len();
        for (tensor, extent) in self.overlapping(range.clone()) {
            let (start, end) = (range.start.max(extent.start), range.end.min(extent.end));
            // SAFETY: a sink's tensors are writable, and nobody holds a reference to their bytes.
            unsafe { tensor.scatter(start - extent.start, &bytes[start - offset..end - offset]) };
        }
    }

    /// Keeps every buffer as it is, for as long as the result lives.
    pub fn pin(&self) -> impl Iterator<Item = Span> {
        let distinct =
            self.tensors.chunk_by(|a, b| Arc::ptr_eq(&a.buffer, &b.buffer)).map(|run| &run[0]);
        distinct.chain(&self.displaced).map(|tensor| Span::new(tensor.buffer.clone(), 0..0))
    }

    /// The tensors, unless the fabric may still write to one.
    pub fn reclaim(mut self) -> Option<Vec<Tensor>> {
        (!self.is_sink || self.tensors.iter_mut().all(Tensor::is_exclusive))
            .then(|| self.into_tensors())
    }

    /// The tensors of a whole sink, with a copy standing in for each that a lost peer has left in quarantine.
    pub fn reclaim_or_copy(mut self, pool: &Arc<Pool>) -> Result<Vec<Tensor>> {
        self.freeze(pool)?;
        let repeats = Vec::from_iter(self.repeats.iter().map(|(repeat, _)| *repeat));
        let mut tensors = self.into_tensors();
        for Repeat { place, of } in repeats {
            let (earlier, rest) = tensors.split_at_mut(place);
            rest[0].copy_from(&earlier[of])?;
        }
        Ok(tensors)
    }

    /// Turns a whole sink into a source, whose tensors can be shared.
    pub fn freeze(&mut self, pool: &Arc<Pool>) -> Result<&[Tensor]> {
        self.move_from_quarantine(pool)?;
        self.is_sink = false;
        Ok(&self.tensors)
    }

    pub fn can_move(&self) -> bool {
        !self.is_window
    }

    /// Replaces each tensor of a sink that something else refers to with a copy. Until this
    /// returns, late reads must bring only bytes that are missing or the same.
    pub fn move_from_quarantine(&mut self, pool: &Arc<Pool>) -> Result<()> {
        // All or none, since a read that still counts must land in the tensor that we keep.
        let mut moves = Vec::new();
        for tensor in &mut self.tensors {
            if self.is_sink && !tensor.is_exclusive() {
                moves.push((pool.alloc(tensor.buffer.len())?, tensor));
            }
        }
        for (copy, tensor) in moves {
            let (len, hold) = (copy.len(), tensor.buffer.hold());
            copy.prepare_to_fill(0..len);
            // SAFETY: both buffers are `len` long, and the copy is ours alone. A late read changes
            // no byte of the original that we go on to use.
            unsafe { tensor.buffer.pointer(0..len).copy_to(copy.pointer(0..len), len) };
            drop(hold);
            self.displaced.push(tensor.clone());
            tensor.buffer = Arc::new(copy);
        }
        Ok(())
    }
}
