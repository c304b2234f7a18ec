//! Tensors as one stream of bytes, which is all that a transfer knows of them.

use std::{ops::Range, sync::Arc};

use super::{DType, Repeat, Tensor, TensorInfo};
use crate::{
    Error, Result,
    memory::{Block, Pool, Span},
};

/// The bytes of some tensors, each in row-major order, one after another.
pub(crate) struct Payload {
    tensors: Vec<Tensor>,
    /// One for each tensor, or for each page of an exposed one.
    parts: Vec<Part>,
    /// Whether the tensors were ours alone to write when we took them. If so they do not leave
    /// until they are again, so nobody can hold a reference to their bytes.
    is_sink: bool,
    /// Whether they are memory whose owner keeps using it.
    is_exposed: bool,
    /// Tensors that have no bytes in the stream, and get those of another at the end.
    repeats: Vec<(Repeat, Tensor)>,
}

/// Where some of the stream's bytes lie: in which tensor, and from which of its bytes on.
#[derive(Clone)]
struct Part {
    tensor: usize,
    offset: usize,
    stream: Range<usize>,
}

impl Part {
    fn line_up(parts: impl Iterator<Item = (usize, Range<usize>)>) -> Vec<Self> {
        let mut end = 0;
        Vec::from_iter(parts.map(|(tensor, bytes)| {
            end += bytes.len();
            Self { tensor, offset: bytes.start, stream: end - bytes.len()..end }
        }))
    }
}

impl Payload {
    /// Bytes to be sent.
    pub fn source(tensors: Vec<Tensor>) -> Self {
        Self {
            parts: Part::line_up(tensors.iter().map(|tensor| 0..tensor.byte_len()).enumerate()),
            tensors,
            is_sink: false,
            is_exposed: false,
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

    /// Pages of an [`Exposed`](super::Exposed), which sees to it that nobody borrows their bytes.
    pub(super) fn of_exposed(whole: Tensor, pages: &[Range<usize>], is_sink: bool) -> Self {
        let parts = Part::line_up(pages.iter().map(|page| (0, page.clone())));
        Self { parts, is_sink, is_exposed: true, ..Self::source(vec![whole]) }
    }

    pub fn len(&self) -> usize {
        self.parts.last().map_or(0, |part| part.stream.end)
    }

    /// The parts that overlap `range`, cut to it.
    fn overlapping(&self, range: Range<usize>) -> impl Iterator<Item = Part> {
        assert!(range.end <= self.len());
        let first = self.parts.partition_point(|part| part.stream.end <= range.start);
        let parts = self.parts[first..].iter().take_while(move |it| it.stream.start < range.end);
        parts.map(move |&Part { tensor, offset, ref stream }| {
            let cut = stream.start.max(range.start)..stream.end.min(range.end);
            Part { tensor, offset: offset + (cut.start - stream.start), stream: cut }
        })
    }

    /// How `range` divides among the tensors or pages.
    pub fn pieces(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        self.overlapping(range).map(|part| part.stream)
    }

    /// The memory of `range`, if that lies within one contiguous tensor or page.
    pub fn span(&self, range: Range<usize>) -> Option<Span> {
        let Part { tensor, offset, stream } = self.overlapping(range.clone()).next()?;
        let tensor = &self.tensors[tensor];
        (stream == range && tensor.is_contiguous()).then(|| {
            let start = tensor.layout.start + offset;
            Span::new(tensor.buffer.clone(), start..start + range.len())
        })
    }

    /// Appends `range` to `out`.
    pub fn read(&self, range: Range<usize>, out: &mut Vec<u8>) {
        for Part { tensor, offset, stream } in self.overlapping(range) {
            self.tensors[tensor].gather(offset..offset + stream.len(), out);
        }
    }

    pub fn write(&mut self, start: usize, bytes: &[u8]) {
        assert!(self.is_sink);
        for Part { tensor, offset, stream } in self.overlapping(start..start + bytes.len()) {
            let bytes = &bytes[stream.start - start..stream.end - start];
            // SAFETY: a sink's tensors are writable, and nobody holds a reference to their bytes.
            unsafe { self.tensors[tensor].scatter(offset, bytes) };
        }
    }

    /// The tensor at that place in the list that the payload was made of, or the one it repeats.
    pub fn tensor(&self, place: usize) -> &Tensor {
        match self.repeats.binary_search_by_key(&place, |(repeat, _)| repeat.place) {
            Ok(index) => self.tensor(self.repeats[index].0.of),
            Err(repeats_before) => &self.tensors[place - repeats_before],
        }
    }

    /// Keeps the memory mapped for as long as the result lives, but not from being reused.
    pub fn blocks(&self) -> impl Iterator<Item = Arc<Block>> {
        self.tensors.iter().flat_map(|tensor| tensor.buffer.blocks())
    }

    /// The same stream, if it is one to be sent.
    pub fn share(&self) -> Option<Self> {
        (!self.is_sink)
            .then(|| Self { parts: self.parts.clone(), ..Self::source(self.tensors.clone()) })
    }

    /// A flat copy of the stream.
    pub fn snapshot(&self, pool: &Arc<Pool>) -> Result<Tensor> {
        let mut copy = Tensor::pooled(pool, TensorInfo::new(DType::U8, &[self.len()])?)?;
        copy.buffer.prepare_to_fill(0..self.len());
        let mut rest = copy.as_bytes_mut()?;
        for Part { tensor, offset, stream } in &self.parts {
            let into = rest.split_off_mut(..stream.len()).expect("the parts add up to the stream");
            self.tensors[*tensor].gather_into(*offset, into);
        }
        Ok(copy)
    }

    /// Lets go of the tensors, and sends from their [snapshot](Self::snapshot) instead.
    pub fn move_to(&mut self, snapshot: Tensor) {
        assert!(!self.is_sink && snapshot.byte_len() == self.len());
        let parts = Part::line_up(self.parts.iter().map(|part| (0, part.stream.clone())));
        *self = Self { parts, ..Self::source(vec![snapshot]) };
    }

    /// Whether a rail still holds memory of a sink.
    pub fn is_quarantined(&mut self) -> bool {
        self.is_sink && !self.tensors.iter_mut().all(Tensor::is_exclusive)
    }

    /// The tensors, unless the fabric may still write to one.
    pub fn reclaim(mut self) -> Option<Vec<Tensor>> {
        (!self.is_quarantined()).then(|| self.into_tensors())
    }

    /// The tensors of a sink that has all its bytes, with the repeats filled too.
    pub fn into_whole(self) -> Result<Vec<Tensor>> {
        let repeats = Vec::from_iter(self.repeats.iter().map(|(repeat, _)| *repeat));
        let mut tensors = self.reclaim().ok_or(Error::Shared)?;
        for Repeat { place, of } in repeats {
            let (earlier, rest) = tensors.split_at_mut(place);
            rest[0].copy_from(&earlier[of])?;
        }
        Ok(tensors)
    }

    /// Turns a sink that has all its bytes into a source, whose tensors can be shared.
    pub fn freeze(&mut self) -> Result<&[Tensor]> {
        if self.is_quarantined() {
            return Err(Error::Shared);
        }
        self.is_sink = false;
        Ok(&self.tensors)
    }

    pub fn can_move(&self) -> bool {
        !self.is_exposed
    }

    /// Replaces each tensor of a sink that a rail still holds with a copy. Its late reads must be
    /// of bytes that are missing.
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
            tensor.buffer = Arc::new(copy);
        }
        Ok(())
    }
}
