//! A list of boxes in tensors, as one stream of bytes. That is all that a transfer knows of them.

use std::{ops::Range, sync::Arc};

use cuda::Direction;

use super::{
    DType, Repeat, StridedBox, Tensor, TensorInfo,
    copier::{self, Slot},
    in_flight::InFlight,
};
use crate::{
    Device, Error, Result,
    memory::{Block, Fences, Pool, Span},
};

/// The bytes of some boxes, one after another.
pub(crate) struct Payload {
    /// Shared with the [tasks](super::Task) that are copying some of it.
    pub(super) stream: Arc<Stream>,
    /// Whether the tensors were ours alone to write when we took them. If so they do not leave
    /// until they are again, so nobody can hold a reference to their bytes.
    pub(super) is_sink: bool,
    /// Whether they are memory whose owner keeps using it.
    is_exposed: bool,
}

#[derive(Clone)]
pub(super) struct Stream {
    pub tensors: Vec<Tensor>,
    parts: Vec<Part>,
    /// Tensors that have no bytes in the stream, and get those of another at the end. One that is
    /// missing becomes a clone of that other.
    repeats: Vec<(Repeat, Option<Tensor>)>,
    /// That of some tensor, if any lies on a GPU.
    pub device: Option<Device>,
}

/// A box in the buffer of one of the tensors, and where its bytes are in the stream.
#[derive(Clone)]
pub(super) struct Part {
    pub tensor: usize,
    strided: StridedBox,
    range: Range<usize>,
}

impl Part {
    /// Lines up boxes, each of which comes with the index of its tensor.
    fn list(boxes: impl Iterator<Item = (usize, StridedBox)>) -> Vec<Self> {
        let mut parts = Vec::with_capacity(boxes.size_hint().0);
        let mut start = 0;
        for (tensor, strided) in boxes.filter(|(_, strided)| strided.len() > 0) {
            let range = start..start + strided.len();
            start = range.end;
            parts.push(Self { tensor, strided, range });
        }
        parts
    }

    /// The bytes of the box that lie in `range` of the stream.
    fn cut(&self, range: &Range<usize>) -> Range<usize> {
        let start = self.range.start;
        range.start.max(start) - start..range.end.min(self.range.end) - start
    }
}

impl Stream {
    fn new(tensors: Vec<Tensor>, parts: Vec<Part>) -> Self {
        let device = tensors.iter().find_map(Tensor::device);
        Self { tensors, parts, repeats: Vec::new(), device }
    }

    fn of_tensors(tensors: Vec<Tensor>) -> Self {
        let parts = Part::list(tensors.iter().map(|tensor| tensor.layout.to_box()).enumerate());
        Self::new(tensors, parts)
    }

    fn len(&self) -> usize {
        self.parts.last().map_or(0, |part| part.range.end)
    }

    pub fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = &Part> {
        assert!(range.end <= self.len());
        let first = self.parts.partition_point(|part| part.range.end <= range.start);
        let end = range.end;
        self.parts[first..].iter().take_while(move |part| part.range.start < end)
    }

    /// Starts to copy the bytes of `range` to a slot.
    ///
    /// # Safety
    /// Until the result has ended, the slot is long enough and ours alone, and the tensors live.
    pub unsafe fn gather(&self, range: Range<usize>, mut to: Slot) -> Result<InFlight> {
        let mut downloads = InFlight::new(Direction::Download);
        for part in self.overlapping(&range) {
            let (buffer, bytes) = (&self.tensors[part.tensor].buffer, part.cut(&range));
            let len = bytes.len();
            // SAFETY: the caller's promise, and the parts add up to the range.
            unsafe { copier::start_gather(buffer, &part.strided, bytes, to, &mut downloads)? };
            to = to.offset(len);
        }
        Ok(downloads)
    }

    /// Starts to overwrite the bytes of `range` from a slot.
    ///
    /// # Safety
    /// Until the result has ended, the slot is valid and long enough, the tensors are writable, and
    /// no Rust reference to their bytes exists.
    pub unsafe fn scatter(&self, range: Range<usize>, mut from: Slot) -> Result<InFlight> {
        let mut uploads = InFlight::new(Direction::Upload);
        for part in self.overlapping(&range) {
            let (buffer, bytes) = (&self.tensors[part.tensor].buffer, part.cut(&range));
            let len = bytes.len();
            // SAFETY: the caller's promise, and the parts add up to the range.
            unsafe { copier::start_scatter(from, buffer, &part.strided, bytes, &mut uploads)? };
            from = from.offset(len);
        }
        Ok(uploads)
    }

    /// The tensor at that place in the list that the payload was made of, or the one it repeats.
    pub fn tensor(&self, place: usize) -> &Tensor {
        match self.repeats.binary_search_by_key(&place, |(repeat, _)| repeat.place) {
            Ok(index) => self.tensor(self.repeats[index].0.of),
            Err(repeats_before) => &self.tensors[place - repeats_before],
        }
    }

    /// The tensors, with the repeats back in their places.
    fn into_tensors(self) -> Vec<Tensor> {
        let (mut streamed, mut all) = (self.tensors.into_iter(), Vec::<Tensor>::new());
        for (repeat, tensor) in self.repeats {
            all.extend(streamed.by_ref().take(repeat.place - all.len()));
            all.push(tensor.unwrap_or_else(|| all[repeat.of].clone()));
        }
        all.extend(streamed);
        all
    }
}

impl Payload {
    /// Bytes to be sent.
    pub fn source(tensors: Vec<Tensor>) -> Self {
        Self { stream: Stream::of_tensors(tensors).into(), is_sink: false, is_exposed: false }
    }

    /// Bytes to be received. The tensors must have passed [`Tensor::check_writable`].
    pub fn sink(mut tensors: Vec<Tensor>) -> Self {
        assert!(tensors.iter_mut().all(|tensor| tensor.check_writable().is_ok()));
        Self { is_sink: true, ..Self::source(tensors) }
    }

    /// Boxes in [`Exposed`](super::Exposed) tensors, which sees to it that nobody borrows them.
    /// Each comes with the index of its tensor.
    pub(super) fn of_exposed(
        tensors: Vec<Tensor>,
        boxes: impl Iterator<Item = (usize, StridedBox)>,
        is_sink: bool,
    ) -> Self {
        Self { stream: Stream::new(tensors, Part::list(boxes)).into(), is_sink, is_exposed: true }
    }

    /// Takes the `repeats` out of the stream. Those that are also `tied` need no memory of their own.
    pub fn without(self, repeats: &[Repeat], tied: &[Repeat]) -> Self {
        let is_tied = |place| tied.binary_search_by_key(&place, |repeat| repeat.place).is_ok();
        let (mut next, mut kept, mut taken) = (repeats.iter().peekable(), Vec::new(), Vec::new());
        for (place, tensor) in Arc::unwrap_or_clone(self.stream).tensors.into_iter().enumerate() {
            match next.next_if(|repeat| repeat.place == place) {
                Some(&repeat) => taken.push((repeat, (!is_tied(place)).then_some(tensor))),
                None => kept.push(tensor),
            }
        }
        Self { stream: Stream { repeats: taken, ..Stream::of_tensors(kept) }.into(), ..self }
    }

    pub fn len(&self) -> usize {
        self.stream.len()
    }

    /// The memory from the start of `range`, for as far as it has no gap.
    pub fn first_run(&self, range: &Range<usize>) -> Span {
        let part = self.stream.overlapping(range).next().expect("the range is not empty");
        let run = part.strided.first_run(part.cut(range));
        Span::new(self.stream.tensors[part.tensor].buffer.clone(), run)
    }

    /// The whole length of the run that has this byte.
    pub fn run_len(&self, byte: usize) -> usize {
        self.stream.overlapping(&(byte..byte + 1)).next().map_or(0, |part| part.strided.run())
    }

    /// Where in `range` a run starts that has at least `shortest` bytes, after the first byte.
    pub fn next_long_run(&self, range: &Range<usize>, shortest: usize) -> Option<usize> {
        let long = self.stream.overlapping(range).filter(|part| part.strided.run() >= shortest);
        for part in long {
            let offset = (range.start + 1).saturating_sub(part.range.start);
            let start = part.range.start + offset.next_multiple_of(part.strided.run());
            if start < part.range.end.min(range.end) {
                return Some(start);
            }
        }
        None
    }

    /// Whether some of it lies on a GPU. If so, all copies under a node's lock take a task.
    pub fn has_device_memory(&self) -> bool {
        self.stream.device.is_some()
    }

    /// What must be passed before we touch it.
    pub fn fences(&self) -> Fences {
        if self.has_device_memory() {
            Tensor::fences(&self.stream.tensors)
        } else {
            Fences::default()
        }
    }

    /// Puts our next use of it behind the work that its streams have now.
    pub fn order_after_callers(&self) -> Result<()> {
        Tensor::order_after_callers(&self.stream.tensors)
    }

    /// Appends `range` of host memory to `out`. It is for as many bytes as a frame has.
    pub fn append(&self, range: Range<usize>, out: &mut Vec<u8>) {
        for part in self.stream.overlapping(&range) {
            let buffer = &self.stream.tensors[part.tensor].buffer;
            copier::append(buffer, &part.strided, part.cut(&range), out);
        }
    }

    /// Fills `out` with the bytes from `start` on. It waits for a GPU if it must.
    pub fn read(&self, start: usize, out: &mut [u8]) -> Result<()> {
        self.fences().wait()?;
        // SAFETY: `out` is borrowed uniquely until the copies have ended.
        unsafe { self.stream.gather(start..start + out.len(), Slot::Host(out.as_mut_ptr())) }?
            .wait()
    }

    /// Overwrites the bytes from `start` on. It waits for a GPU if it must.
    pub fn write(&mut self, start: usize, bytes: &[u8]) -> Result<()> {
        assert!(self.is_sink);
        self.fences().wait()?;
        let from = Slot::Host(bytes.as_ptr().cast_mut());
        // SAFETY: a sink's tensors are writable, and nobody holds a reference to their bytes.
        unsafe { self.stream.scatter(start..start + bytes.len(), from) }?.wait()
    }

    /// Keeps the memory mapped for as long as the result lives, but not from being reused.
    pub fn blocks(&self) -> impl Iterator<Item = Arc<Block>> {
        self.stream.tensors.iter().flat_map(|tensor| tensor.buffer.blocks())
    }

    /// The same stream, if it is one to be sent.
    pub fn share(&self) -> Option<Self> {
        (!self.is_sink).then(|| Self { stream: self.stream.clone(), ..*self })
    }

    /// A flat copy of the stream.
    pub fn snapshot(&self, pool: &Arc<Pool>) -> Result<Tensor> {
        let mut copy = Tensor::pooled(pool, TensorInfo::new(DType::U8, &[self.len()])?)?;
        copy.buffer.prepare_to_fill(0..self.len());
        self.read(0, copy.as_bytes_mut()?)?;
        Ok(copy)
    }

    /// Whether a rail or a task still holds memory of a sink.
    pub fn is_quarantined(&self) -> bool {
        self.is_sink && !self.stream.tensors.iter().all(Tensor::is_exclusive)
    }

    /// The tensors, unless the fabric may still write to one.
    pub fn reclaim(self) -> Option<Vec<Tensor>> {
        (!self.is_quarantined()).then(|| Arc::unwrap_or_clone(self.stream).into_tensors())
    }

    /// The tensors of a sink that has all its bytes, with the repeats filled too.
    pub fn into_whole(self) -> Result<Vec<Tensor>> {
        let unfilled = self.stream.repeats.iter().filter(|(_, tensor)| tensor.is_some());
        let repeats = Vec::from_iter(unfilled.map(|(repeat, _)| *repeat));
        let mut tensors = self.reclaim().ok_or(Error::Shared)?;
        for Repeat { place, of } in repeats {
            let (earlier, rest) = tensors.split_at_mut(place);
            rest[0].overwrite_with(&earlier[of])?;
        }
        Ok(tensors)
    }

    pub fn can_move(&self) -> bool {
        !self.is_exposed
    }
}
