//! Moves pieces of a caller's tensor: where they lie if that can be done, and else by a copy.
//!
//! Peers may read the tensor. It is filled only under a loan, so a collective that is dropped has
//! stopped writing it.

use std::ops::Range;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{session::Session, transport::Started};
use crate::{Result, Tensor, foreign::Loan};

/// Pieces in flight, so that some are on the wire while another is reduced.
pub(super) const WINDOW: usize = 4;

/// Runs of one length in a tensor's bytes, which travel as one. They may reach past its end.
pub(super) struct Runs {
    pub starts: Vec<usize>,
    pub len: usize,
}

/// A tensor that is being filled, by receives and by copies.
pub(super) struct Sink(Tensor);

/// A receive into a sink.
pub(super) struct Filling<'a> {
    /// Before the loan, since memory that it frees need not be waited for.
    receive: Started<Tensor>,
    loan: Option<Loan>,
    sink: &'a Sink,
    runs: Runs,
    from: usize,
}

/// Calls `run` with consecutive ranges of up to `piece_len` bytes, a few at a time.
pub(super) async fn for_each_piece<F: Future<Output = Result<()>>>(
    len: usize,
    piece_len: usize,
    run: impl Fn(Range<usize>) -> F,
) -> Result<()> {
    let pieces = (0..len).step_by(piece_len).map(move |start| start..len.min(start + piece_len));
    stream::iter(pieces).map(Ok).try_for_each_concurrent(WINDOW, run).await
}

impl From<Range<usize>> for Runs {
    fn from(range: Range<usize>) -> Self {
        Self { starts: vec![range.start], len: range.len() }
    }
}

impl Runs {
    fn byte_len(&self) -> usize {
        self.starts.len() * self.len
    }

    fn view(&self, tensor: &Tensor) -> Option<Tensor> {
        let all = self.starts[0]..self.starts[0] + self.byte_len();
        let are_adjacent = all.clone().step_by(self.len).eq(self.starts.iter().copied());
        if are_adjacent { tensor.byte_view(all) } else { None }
    }

    /// What lies within `tensor` of each.
    fn within(&self, tensor: &Tensor) -> impl Iterator<Item = Range<usize>> {
        let end = tensor.byte_len();
        self.starts.iter().map(move |&start| start.min(end)..end.min(start + self.len))
    }

    /// Those bytes of `tensor`, with zeros past its end.
    pub fn of(&self, tensor: &Tensor, session: &Session) -> Result<Tensor> {
        self.view(tensor).map_or_else(|| self.copy_of(tensor, session), Ok)
    }

    pub fn copy_of(&self, tensor: &Tensor, session: &Session) -> Result<Tensor> {
        let mut copy = session.scratch(self.byte_len())?;
        for (to, run) in copy.as_bytes_mut()?.chunks_mut(self.len).zip(self.within(tensor)) {
            let (bytes, padding) = to.split_at_mut(run.len());
            tensor.read_at(run.start, bytes)?;
            padding.fill(0);
        }
        Ok(copy)
    }
}

impl Sink {
    pub fn new(mut tensor: Tensor) -> Result<Self> {
        tensor.check_writable().map(|()| Self(tensor))
    }

    pub fn tensor(&self) -> &Tensor {
        &self.0
    }

    pub fn into_tensor(self) -> Tensor {
        self.0
    }

    /// # Safety
    /// Nothing else may be using those runs.
    pub unsafe fn write(&self, runs: &Runs, from: &Tensor) -> Result<()> {
        let from = from.as_bytes()?;
        if let Some(view) = runs.view(&self.0)
            && std::ptr::eq(view.as_bytes()?, from)
        {
            return Ok(());
        }
        for (bytes, run) in from.chunks(runs.len).zip(runs.within(&self.0)) {
            // SAFETY: the caller's promise, and the tensor was writable.
            unsafe { self.0.write_shared(run.start, &bytes[..run.len()])? };
        }
        Ok(())
    }

    /// # Safety
    /// Nothing else may use those runs until the result has been finished or dropped.
    pub unsafe fn recv(
        &self,
        session: &Session,
        from: usize,
        key: &str,
        runs: Runs,
    ) -> Result<Filling<'_>> {
        // SAFETY: the caller's promise. The tensor was writable, and the result borrows it.
        let lend = |view| unsafe { Loan::of_view(&view, !session.transport.pins_memory()) };
        let view = runs.view(&self.0);
        let (loan, into) = view.map(lend).transpose()?.unzip();
        Ok(Filling { receive: session.recv(from, key, into)?, loan, sink: self, runs, from })
    }
}

impl Filling<'_> {
    pub async fn finish(mut self, session: &Session) -> Result<()> {
        let came =
            session.check_len(self.from, (&mut self.receive).await?, self.runs.byte_len())?;
        if self.loan.as_ref().is_some_and(|loan| loan.holds(&came)) {
            return Ok(());
        }
        self.loan = None;
        // SAFETY: the promise of whoever started it, and the loan has ended.
        unsafe { self.sink.write(&self.runs, &came) }
    }
}
