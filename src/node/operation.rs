//! The future of every operation.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use super::Node;
use crate::{
    Error, Failed, OperationKind, Result, Subject, Tensor, TensorSet,
    driver::Wait,
    memory::Fences,
    observe::{Ending, Span},
    protocol::{Handle, OpId, Outcome, Returned},
};

/// An operation that has started. Await it for its result.
///
/// It makes progress whether or not it is polled, and keeps its node open. Each method that
/// starts one says what dropping it does.
#[must_use = "the operation has started, but only awaiting it tells whether it succeeded"]
pub struct Operation<T> {
    pub(super) node: Node,
    state: State,
    subject: Subject,
    /// A tensor that the engine did not take: it refused the operation, or a retry brought it.
    spare: Option<Tensor>,
    extras: Option<Box<Extras>>,
    conclude: Conclude<T>,
}

// A larger value would be moved by calls to `memcpy`, several for each message.
const _: () = assert!(size_of::<Operation<()>>() <= 128);

enum State {
    Running(Wait),
    Refused(Box<Outcome>),
    /// For a receive, with its sender's tag.
    Over {
        tag: u8,
    },
}

/// What most operations do without.
#[derive(Default)]
struct Extras {
    timeout: Option<Timeout>,
    /// To be passed before a receive's outcome is taken, since we may then copy it to a GPU.
    fences: Option<Fences>,
    timing: Option<Timing>,
}

/// For the node's metrics and trace.
struct Timing {
    start: Instant,
    op: Option<OpId>,
    bytes_sent: Option<usize>,
}

struct Timeout {
    after: Duration,
    deadline: Instant,
    /// Set only when the operation has to wait.
    timer: Option<Pin<Box<tokio::time::Sleep>>>,
}

/// Turns an outcome into what the caller was promised. It runs without the node's lock.
type Conclude<T> = fn(Outcome, &Node) -> T;

impl<T> Operation<T> {
    pub(super) fn new(
        node: &Node,
        subject: Subject,
        start: Result<Handle, impl Into<Outcome>>,
        conclude: Conclude<T>,
    ) -> Self {
        let state = match start {
            Ok(handle) => State::Running(handle.into()),
            Err(outcome) => State::Refused(Box::new(outcome.into())),
        };
        let extras = node.driver().is_timing().then(|| Extras::timed(&state));
        Self { node: node.clone(), state, subject, spare: None, extras, conclude }
    }

    #[inline]
    pub(super) fn sending(mut self, tensor: &Tensor) -> Self {
        if let Some(Extras { timing: Some(timing), .. }) = self.extras.as_deref_mut() {
            timing.bytes_sent = Some(tensor.byte_len());
        }
        self
    }

    /// Keeps it out of metrics and traces, as a part of another operation.
    pub(super) fn untimed(mut self) -> Self {
        self.extras = None;
        self
    }

    pub(super) fn with_spare(mut self, spare: Option<Tensor>) -> Self {
        self.spare = spare;
        self
    }

    pub(super) fn after(mut self, fences: Fences) -> Self {
        self.extras.get_or_insert_default().fences = Some(fences);
        self
    }

    pub(super) fn sent_tag(&self) -> u8 {
        if let State::Over { tag } = self.state { tag } else { 0 }
    }

    /// The engine's hold on it, while it runs.
    pub(super) fn handle(&self) -> Option<Handle> {
        if let State::Running(wait) = &self.state { Some(wait.handle) } else { None }
    }

    /// What it is, as its errors name it.
    pub fn subject(&self) -> &Subject {
        &self.subject
    }

    /// Fails with [`Error::Timeout`] unless the operation finishes within `after` from now. The
    /// effect on the operation is that of dropping it.
    ///
    /// Unlike `tokio::time::timeout`, this returns a `recv_into`'s tensor if it is still unused.
    /// Like that, it panics if it has to wait outside a tokio runtime with time enabled.
    pub fn timeout(mut self, after: Duration) -> Self {
        let deadline = Instant::now().checked_add(after);
        let timeout = deadline.map(|deadline| Timeout { after, deadline, timer: None });
        self.extras.get_or_insert_default().timeout = timeout;
        self
    }

    fn poll_outcome(&mut self, cx: &mut Context<'_>) -> Poll<Outcome> {
        let State::Running(wait) = &mut self.state else {
            let State::Refused(outcome) =
                std::mem::replace(&mut self.state, State::Over { tag: 0 })
            else {
                panic!("an operation was polled after it had finished");
            };
            return Poll::Ready(*outcome);
        };
        let driver = self.node.driver();
        let polled = match self.extras.as_ref().and_then(|extras| extras.fences.as_ref()) {
            Some(fences) if must_wait_for(fences, cx) => Poll::Pending,
            _ => driver.poll(wait, cx),
        };
        let timeout = self.extras.as_mut().and_then(|extras| extras.timeout.as_mut());
        let outcome = match (polled, timeout) {
            (Poll::Ready(outcome), _) => outcome,
            (Poll::Pending, None) => return Poll::Pending,
            (Poll::Pending, Some(timeout)) => {
                std::task::ready!(timeout.poll(cx));
                if matches!(driver.tell(|engine| engine.must_collect(wait.handle)), Ok(true)) {
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                let (after, goes_on) = (timeout.after, wait.outlives_caller());
                let error = Error::Timeout { after, goes_on, during: None };
                Outcome::failed(error, driver.give_up(wait))
            }
        };
        self.state = State::Over { tag: outcome.tag() };
        Poll::Ready(outcome)
    }

    /// With no outcome, it has been given up.
    #[cold]
    fn record(&mut self, outcome: Option<&Outcome>) {
        let timing = self.extras.as_mut().and_then(|extras| extras.timing.take());
        let Some(Timing { start, op, bytes_sent }) = timing.filter(|_| self.node.check().is_ok())
        else {
            return;
        };
        let ending = match outcome.map(|outcome| &outcome.result) {
            Some(Ok(())) => Ending::Succeeded,
            Some(Err(error)) => Ending::Failed(error),
            None if op == Some(OpId::succeeded()) => Ending::Succeeded,
            None => Ending::GivenUp,
        };
        let bytes = match outcome.map(|outcome| &outcome.returned) {
            Some(Returned::Tensor(tensor)) if self.subject.operation() == OperationKind::Recv => {
                Some(tensor.byte_len())
            }
            _ => bytes_sent,
        };
        let end = match op.filter(|&op| op != OpId::succeeded()) {
            Some(op) => self.node.driver().finished_at(op).unwrap_or_else(Instant::now).max(start),
            None => start,
        };
        self.node.0.observer.record(&Span { subject: &self.subject, start, end, bytes, ending });
    }
}

impl Extras {
    #[cold]
    fn timed(state: &State) -> Box<Self> {
        let op = if let State::Running(wait) = state { Some(wait.handle.op) } else { None };
        let timing = Some(Timing { start: Instant::now(), op, bytes_sent: None });
        Self { timing, ..Self::default() }.into()
    }
}

/// Nothing tells of a fence being passed, so this has the task polled again.
#[inline(never)]
fn must_wait_for(fences: &Fences, cx: &Context<'_>) -> bool {
    // If the GPU has failed, the copy will say so.
    let is_busy = matches!(fences.poll(), Ok(false));
    if is_busy {
        std::thread::yield_now();
        cx.waker().wake_by_ref();
    }
    is_busy
}

impl Timeout {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if Instant::now() >= self.deadline {
            return Poll::Ready(());
        }
        let deadline = self.deadline.into();
        self.timer
            .get_or_insert_with(|| Box::pin(tokio::time::sleep_until(deadline)))
            .as_mut()
            .poll(cx)
    }
}

impl<T> Future for Operation<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let mut outcome = std::task::ready!(self.poll_outcome(cx));
        if let Err(error) = &mut outcome.result {
            error.note_subject(&self.subject);
        }
        if self.spare.is_some() || matches!(outcome.returned, Returned::Pair(..)) {
            outcome = move_into_place(outcome, self.spare.take());
        }
        if self.extras.is_some() {
            self.record(Some(&outcome));
        }
        Poll::Ready((self.conclude)(outcome, &self.node))
    }
}

/// Copies a tensor that arrived in other memory into the receive's own, without the node's lock.
#[cold]
fn move_into_place(outcome: Outcome, spare: Option<Tensor>) -> Outcome {
    let (result, returned) = outcome.unpack();
    match (returned, spare) {
        (Returned::Pair(came, _) | Returned::Tensor(came), Some(mut into))
        | (Returned::Pair(came, mut into), None) => {
            Outcome::new(result.and_then(|()| into.overwrite_with(&came)), Some(into))
        }
        (_, Some(unused)) => Outcome::new(result, Some(unused)),
        (returned, None) => Outcome::new(result, returned),
    }
}

impl<T> Drop for Operation<T> {
    fn drop(&mut self) {
        if let State::Running(wait) = &self.state {
            self.node.driver().give_up(wait);
        }
        if self.extras.is_some() {
            self.record(None);
        }
    }
}

impl<T> fmt::Debug for Operation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("subject", &self.subject).finish_non_exhaustive()
    }
}

pub(super) fn nothing(outcome: Outcome, _: &Node) -> Result<()> {
    outcome.unpack().0
}

pub(super) fn new_tensor(outcome: Outcome, node: &Node) -> Result<Tensor> {
    // The tensor may be that of an earlier receive that was given up, and so have the wrong tag.
    let tag = outcome.tag();
    let tensor = own_tensor(outcome, node)?.into_pooled(&node.driver().pool)?;
    Ok(if tensor.info().tag() == tag { tensor } else { tensor.with_tag(tag) })
}

pub(super) fn own_tensor(outcome: Outcome, _: &Node) -> Result<Tensor, Failed<Tensor>> {
    match outcome.unpack() {
        (result, Returned::Tensor(tensor)) => hand_back(result, Some(tensor)),
        (result, _) => hand_back(result, None),
    }
}

pub(super) fn own_tensors(outcome: Outcome, _: &Node) -> Result<Vec<Tensor>, Failed<Vec<Tensor>>> {
    match outcome.unpack() {
        (result, Returned::Tensors(tensors)) => hand_back(result, Some(tensors)),
        (result, _) => hand_back(result, None),
    }
}

/// As [`own_tensors`], for an operation that was given one.
pub(super) fn only_tensor(outcome: Outcome, _: &Node) -> Result<Tensor, Failed<Tensor>> {
    match outcome.unpack() {
        (result, Returned::Tensors(mut tensors)) => hand_back(result, tensors.pop()),
        (result, _) => hand_back(result, None),
    }
}

pub(super) fn set(outcome: Outcome, node: &Node) -> Result<TensorSet, Failed<TensorSet>> {
    let (mut result, returned) = outcome.unpack();
    let set = match returned {
        Returned::None | Returned::Version(_) => None,
        Returned::Tensor(_) | Returned::Tensors(_) | Returned::Pair(..) => None,
        Returned::Set(set) | Returned::Incomplete(set) => Some(*set),
        Returned::Filled(filled) if result.is_err() => filled.reclaim(),
        Returned::Filled(filled) => match filled.finish(&node.driver().pool) {
            Ok(set) => Some(set),
            Err(error) => {
                result = Err(error);
                None
            }
        },
    };
    hand_back(result, set)
}

fn hand_back<T>(result: Result<()>, returned: Option<T>) -> Result<T, Failed<T>> {
    match result {
        Ok(()) => Ok(returned.expect("an operation that succeeds returns its memory")),
        Err(error) => Err(Failed { error, returned }),
    }
}
