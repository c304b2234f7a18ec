//! Waiting: without the GIL, on the calling thread, and never deaf to signals.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use pyo3::{IntoPyObjectExt, prelude::*};
use railcast::{Subject, foreign::Control};

use crate::{
    bell::Bell,
    error::{self, OrRaise},
};

/// The longest that Ctrl-C goes unnoticed.
pub const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// A result that becomes an object once we have the GIL.
type Value = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
type Outcome = railcast::Result<Value>;
type Running = Pin<Box<dyn Future<Output = (Outcome, Option<Undo>)> + Send>>;

/// Gives a result back to the node, for the next call that asks for it.
pub type Undo = Box<dyn FnOnce(Python<'_>) -> railcast::Result<()> + Send>;

/// A future of the library's. Giving it up drops it, which takes back the arrays that it was lent.
#[pyclass(frozen)]
pub struct Operation {
    /// Takes back the arrays that it sends from.
    control: Option<Control>,
    future: Mutex<Option<Running>>,
    /// Once it has ended. An interrupt can still come before the caller has the result.
    undo: Mutex<Option<Undo>>,
    /// For the message of a timeout.
    subject: Option<Subject>,
    goes_on: bool,
    /// Whether it can be waited for again after it has been given up.
    #[pyo3(get)]
    is_lasting: bool,
    /// Whether its caller waits at once, so that only an interrupt can drop it before that.
    is_blocking: bool,
}

#[derive(FromPyObject)]
pub enum Timeout {
    #[pyo3(annotation = "float")]
    Seconds(f64),
    #[pyo3(annotation = "timedelta")]
    Delta(#[pyo3(from_py_with = total_seconds)] f64),
}

/// How long a wait may take.
pub fn patience(timeout: Option<Timeout>) -> Duration {
    match timeout {
        Some(Timeout::Seconds(seconds) | Timeout::Delta(seconds)) => {
            Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
        }
        None => Duration::MAX,
    }
}

/// For a destructor that takes arrays back, which can copy them or wait for a NIC.
pub fn drop_without_gil(value: impl Send) {
    // Once the interpreter is ending, the closure is dropped unused, and the value with it.
    Python::try_attach(|py| py.detach(|| drop(value)));
}

/// Unlike a `Duration`, this can be negative.
fn total_seconds(delta: &Bound<'_, PyAny>) -> PyResult<f64> {
    delta.call_method0("total_seconds")?.extract()
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

thread_local! {
    static UNPARK: Waker = Arc::new(Unpark(thread::current())).into();
}

impl Operation {
    /// `future` is polled with no runtime, and only while somebody waits.
    pub fn new<T>(future: impl Future<Output = railcast::Result<T>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Self::undoable(async { (future.await, None) })
    }

    /// As [`Self::new`], for a result that would be lost if it did not reach the caller.
    pub fn undoable<T>(
        future: impl Future<Output = (railcast::Result<T>, Option<Undo>)> + Send + 'static,
    ) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let erased = async {
            let (result, undo) = future.await;
            (result.map(|value| Box::new(|py: Python<'_>| value.into_py_any(py)) as Value), undo)
        };
        Self {
            control: None,
            future: Mutex::new(Some(Box::pin(erased))),
            undo: Mutex::default(),
            subject: None,
            goes_on: true,
            is_lasting: false,
            is_blocking: false,
        }
    }

    /// An operation that only sends from a caller's arrays.
    pub fn sending(send: railcast::Operation<railcast::Result<()>>) -> Self {
        let control = Control::of(&send);
        Self::of(send).controlled_by(control).lasting()
    }

    pub fn of(operation: railcast::Operation<railcast::Result<()>>) -> Self {
        let subject = operation.subject().clone();
        Self::new(operation).about(subject)
    }

    pub fn about(mut self, subject: Subject) -> Self {
        self.subject = Some(subject);
        self
    }

    pub fn controlled_by(mut self, control: Option<Control>) -> Self {
        self.control = control;
        self
    }

    /// Says whether giving the operation up leaves it running, as most do.
    pub fn going_on(mut self, goes_on: bool) -> Self {
        self.goes_on = goes_on;
        self
    }

    /// For an operation that only reads arrays: its caller can still learn how it ends.
    pub fn lasting(mut self) -> Self {
        self.is_lasting = true;
        self
    }

    pub fn blocking(mut self, is_blocking: bool) -> Self {
        self.is_blocking = is_blocking;
        self
    }

    fn poll_once(&self, waker: &Waker) -> Option<Outcome> {
        let mut future = self.future.lock();
        let Some(running) = &mut *future else {
            let why = "the operation was given up, or another thread has its result";
            return Some(Err(railcast::Error::Invalid(why.into())));
        };
        let Poll::Ready((outcome, undo)) = running.as_mut().poll(&mut Context::from_waker(waker))
        else {
            return None;
        };
        *future = None;
        *self.undo.lock() = undo;
        Some(outcome)
    }

    fn must_collect(&self) -> bool {
        self.control.as_ref().is_some_and(Control::must_collect)
    }

    fn poll_until(&self, until: Instant) -> Option<Outcome> {
        loop {
            if let Some(outcome) = UNPARK.with(|waker| self.poll_once(waker)) {
                return Some(outcome);
            }
            thread::park_timeout(until.checked_duration_since(Instant::now())?);
        }
    }
}

#[pymethods]
impl Operation {
    fn wait(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Py<PyAny>> {
        let (start, patience) = (Instant::now(), patience(timeout));
        let failure = loop {
            let until = Instant::now() + patience.saturating_sub(start.elapsed()).min(SIGNAL_CHECK);
            if let Some(outcome) = py.detach(|| self.poll_until(until)) {
                crate::autograd::mark_exposed(py);
                return outcome.or_raise()?(py);
            } else if let Err(interrupt) = py.check_signals() {
                break interrupt;
            } else if start.elapsed() >= patience && !py.detach(|| self.must_collect()) {
                break error::timeout(py, patience, self.subject.as_ref(), self.goes_on);
            }
        };
        self.give_up(py);
        Err(failure)
    }

    /// The result in a tuple, if there is one. If not, `ring` names the bell that will tell.
    fn poll(
        &self,
        py: Python<'_>,
        ring: Option<(Bound<'_, Bell>, usize)>,
    ) -> PyResult<Option<(Py<PyAny>,)>> {
        let waker = ring.map(|(bell, token)| bell.get().waker(token));
        let outcome = py.detach(|| self.poll_once(waker.as_ref().unwrap_or(Waker::noop())));
        crate::autograd::mark_exposed(py);
        outcome.map(|outcome| Ok((outcome.or_raise()?(py)?,))).transpose()
    }

    /// Comes just before giving up. If it says so, the caller must have the result instead.
    #[pyo3(name = "must_collect")]
    fn must_collect_without_gil(&self, py: Python<'_>) -> bool {
        py.detach(|| self.future.lock().is_some() && self.must_collect())
    }

    fn give_up(&self, py: Python<'_>) {
        py.detach(|| {
            if let Some(control) = &self.control {
                control.interrupt();
            }
            if !self.is_lasting {
                *self.future.lock() = None;
            }
        });
    }

    /// For a waiter that was interrupted. Gives the operation up, even if it has just ended.
    fn undo(&self, py: Python<'_>) {
        self.give_up(py);
        let undo = self.undo.lock().take();
        if let Some(Err(error)) = undo.map(|undo| undo(py)) {
            tracing::warn!("what an interrupted call had received is dropped: {error}");
        }
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        let future = self.future.get_mut().take();
        let control = self.control.take();
        // A small send has ended as it started, and has no control.
        let has_arrays = future.is_some() && (control.is_some() || !self.is_lasting);
        let ending = Ending { control, _future: future, is_interrupted: self.is_blocking };
        if has_arrays {
            drop_without_gil(ending);
        }
    }
}

/// The parts of an operation that is being dropped, in the order in which they must go.
struct Ending {
    control: Option<Control>,
    _future: Option<Running>,
    is_interrupted: bool,
}

impl Drop for Ending {
    fn drop(&mut self) {
        if self.is_interrupted
            && let Some(control) = &self.control
        {
            control.interrupt();
        }
    }
}
