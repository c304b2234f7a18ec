//! Work on a payload's bytes, cut into short steps that any thread can take.

use std::{ops::Range, sync::Arc};

use smallvec::SmallVec;

use super::{OverlapCheck, Payload, Tensor, copier::Slot, in_flight::InFlight, payload::Stream};
use crate::{
    Result,
    memory::{Buffer, Fences, Import, Pool, Span},
};

/// The most bytes that one step of a relocation copies.
const STEP: usize = 1 << 20;

/// A copy, a comparison or a wait that has yet to finish. No step waits for a caller's stream.
pub(crate) struct Task {
    /// Dropping these waits for them, so they come before the memory that they use.
    in_flight: Option<InFlight>,
    /// To be passed first.
    fences: Fences,
    kind: Kind,
}

enum Kind {
    Nothing,
    Gather {
        from: Arc<Stream>,
        start: usize,
        to: Span,
    },
    Scatter {
        from: Origin,
        to: Arc<Stream>,
        range: Range<usize>,
        /// These keep the tensors from counting as their payload's alone, as a rail's spans do.
        _buffers: SmallVec<[Arc<Buffer>; 1]>,
    },
    /// Whole buffers, from the first of a pair to the second. The last pair has `copied` bytes.
    Relocate {
        pairs: Vec<(Arc<Buffer>, Arc<Buffer>)>,
        copied: usize,
    },
    Compare {
        came: Arc<Stream>,
        check: OverlapCheck,
    },
    Steps(Box<dyn FnMut() -> Result<bool> + Send>),
    Blocking(Option<Box<dyn FnOnce() -> Result<()> + Send>>),
}

/// Where bytes that are to be scattered lie.
enum Origin {
    /// A slot of ours that has been read into, or a neighbour's memory.
    Span(Span),
    /// At that offset among a neighbour's slots.
    Neighbour(Arc<Import>, usize),
}

/// The new buffers of some of a payload's tensors, each with that tensor's index.
pub(crate) struct Relocation(Vec<(usize, Arc<Buffer>)>);

impl From<Kind> for Task {
    fn from(kind: Kind) -> Self {
        Self { in_flight: None, fences: Fences::default(), kind }
    }
}

impl Task {
    /// Does nothing but wait.
    pub fn waiting_for(fences: Fences) -> Self {
        Self::from(Kind::Nothing).after(fences)
    }

    /// Calls `step` until that says that it was the last.
    pub(super) fn stepping(step: impl FnMut() -> Result<bool> + Send + 'static) -> Self {
        Self::from(Kind::Steps(Box::new(step)))
    }

    /// One step that may wait for a disk. It must own all the memory that it uses.
    pub(super) fn blocking(step: impl FnOnce() -> Result<()> + Send + 'static) -> Self {
        Self::from(Kind::Blocking(Some(Box::new(step))))
    }

    pub fn is_blocking(&self) -> bool {
        matches!(self.kind, Kind::Blocking(_))
    }

    /// Has it begin only when `fences` have been passed.
    pub fn after(self, fences: Fences) -> Self {
        Self { fences, ..self }
    }

    /// Takes one step, and says whether that was the last.
    pub fn step(&mut self) -> Result<bool> {
        if let Some(in_flight) = &mut self.in_flight {
            return in_flight.poll();
        }
        if !self.fences.poll()? {
            return Ok(false);
        }
        match &mut self.kind {
            Kind::Nothing => Ok(true),
            Kind::Gather { from, start, to } => {
                let (range, slot) = (*start..*start + to.len(), from.prepare(to)?);
                // SAFETY: the slot is new, and no reader is told of it before this task has ended.
                // We keep both sides for longer than the copies.
                self.in_flight.insert(unsafe { from.gather(range, slot)? }).poll()
            }
            Kind::Scatter { from, to, range, .. } => {
                let slot = match from {
                    Origin::Span(span) => {
                        if let Some((slots, _)) = span.in_gpu_slots() {
                            slots.flush()?;
                        }
                        to.prepare(span)?
                    }
                    Origin::Neighbour(import, offset) => {
                        Slot::Gpu(import.gpu, import.address()?.offset(*offset))
                    }
                };
                // SAFETY: the slot has been filled. The tensors were a sink's, and cannot leave it
                // while we hold their buffers, which is for longer than the copies.
                self.in_flight.insert(unsafe { to.scatter(range.clone(), slot)? }).poll()
            }
            Kind::Relocate { pairs, copied } => {
                if let Some((old, new)) = pairs.last() {
                    let range = *copied..old.len().min(*copied + STEP);
                    copy_between(old, new, range.clone());
                    *copied = range.end;
                    if *copied == old.len() {
                        pairs.pop();
                        *copied = 0;
                    }
                }
                Ok(pairs.is_empty())
            }
            Kind::Compare { came, check } => check.advance(|place| came.tensor(place)),
            Kind::Steps(step) => step(),
            Kind::Blocking(step) => step.take().map_or(Ok(()), |step| step()).map(|()| true),
        }
    }
}

impl Stream {
    /// Makes a span ready for copies to or from this stream.
    fn prepare(&self, span: &Span) -> Result<Slot> {
        if let Some((slots, offset)) = span.in_gpu_slots() {
            return Ok(Slot::Gpu(slots.gpu, slots.address().offset(offset)));
        }
        if let Some(device) = self.device {
            span.pin(device)?;
        }
        Ok(Slot::Host(span.as_ptr()))
    }
}

fn copy_between(old: &Buffer, new: &Buffer, range: Range<usize>) {
    let _hold = old.hold();
    new.prepare_to_fill(range.clone());
    // SAFETY: the range is within both buffers, and nothing else uses the new one yet. A late read
    // changes no byte of the old one that we go on to use.
    unsafe { old.pointer(range.clone()).copy_to(new.pointer(range.clone()), range.len()) };
}

impl Payload {
    /// Fills a new `slot` with the bytes from `start` on.
    pub fn gather_task(&self, start: usize, slot: Span) -> Task {
        Task::from(Kind::Gather { from: self.stream.clone(), start, to: slot })
    }

    /// Copies a tensor on a GPU to a new one in the pool, which is whole when the task has ended.
    pub fn download_task(tensor: &Tensor, pool: &Arc<Pool>) -> Result<(Task, Tensor)> {
        let (payload, copy) =
            (Self::source(vec![tensor.clone()]), Tensor::pooled(pool, tensor.info().clone())?);
        let to = Span::new(copy.buffer.clone(), 0..copy.byte_len());
        Ok((payload.gather_task(0, to).after(payload.fences()), copy))
    }

    /// Puts the bytes of a filled `slot` in place, from `start` on.
    pub fn scatter_task(&self, start: usize, slot: Span) -> Task {
        self.scatter_from(start..start + slot.len(), Origin::Span(slot))
    }

    /// Puts the bytes of `range` in place, from `offset` among a neighbour's slots.
    pub fn import_task(&self, range: Range<usize>, slots: Arc<Import>, offset: usize) -> Task {
        self.scatter_from(range, Origin::Neighbour(slots, offset))
    }

    fn scatter_from(&self, range: Range<usize>, from: Origin) -> Task {
        assert!(self.is_sink);
        let mut tensors: SmallVec<[usize; 1]> =
            self.stream.overlapping(&range).map(|part| part.tensor).collect();
        tensors.dedup();
        let buffers = tensors.iter().map(|&index| self.stream.tensors[index].buffer.clone());
        Task::from(Kind::Scatter {
            from,
            to: self.stream.clone(),
            range,
            _buffers: buffers.collect(),
        })
    }

    /// Fails unless destinations that share memory have been sent the same values there.
    pub fn compare_task(&self, check: OverlapCheck) -> Task {
        Task::from(Kind::Compare { came: self.stream.clone(), check })
    }

    /// Copies each tensor of a sink that a rail still holds to new memory. Its late reads must be
    /// of bytes that are missing, and nothing else may write it before [`Self::relocate`].
    pub fn relocation_task(&self, pool: &Arc<Pool>) -> Result<(Task, Relocation)> {
        let (mut pairs, mut buffers) = (Vec::new(), Vec::new());
        for (index, tensor) in self.stream.tensors.iter().enumerate() {
            // No rail ever has a GPU's memory.
            if self.is_sink && !tensor.is_exclusive() && tensor.device().is_none() {
                let new = Arc::new(pool.alloc(tensor.buffer.len())?);
                pairs.push((tensor.buffer.clone(), new.clone()));
                buffers.push((index, new));
            }
        }
        Ok((Task::from(Kind::Relocate { pairs, copied: 0 }), Relocation(buffers)))
    }

    /// Goes on in the memory that a finished [relocation task](Self::relocation_task) has filled.
    pub fn relocate(&mut self, Relocation(buffers): Relocation) {
        let tensors: &mut [Tensor] = &mut Arc::make_mut(&mut self.stream).tensors;
        for (index, buffer) in buffers {
            tensors[index].buffer = buffer;
        }
    }
}
