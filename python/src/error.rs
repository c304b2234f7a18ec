//! The library's errors as the exceptions of `_errors.py`.

use std::time::Duration;

use pyo3::{IntoPyObjectExt, prelude::*, types::PyDict};
use railcast::{Error, Subject};

/// A result whose error Python can raise.
pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: Into<Error>> OrRaise<T> for Result<T, E> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| Python::attach(|py| raise(exception(py, &error.into()))))
    }
}

pub fn invalid(py: Python<'_>, why: impl Into<String>) -> PyErr {
    raise(exception(py, &Error::Invalid(why.into())))
}

pub fn timeout(py: Python<'_>, after: Duration, subject: Option<&Subject>, goes_on: bool) -> PyErr {
    let during = subject.map_or(String::new(), |subject| format!(" (in {subject})"));
    let but = if goes_on { ", but the operation goes on" } else { "" };
    let exception = new(py, "DeadlineError", format!("timed out after {after:?}{during}{but}"));
    raise(exception.and_then(|exception| exception.setattr("goes_on", goes_on).map(|()| exception)))
}

fn raise(exception: PyResult<Bound<'_, PyAny>>) -> PyErr {
    exception.map_or_else(|failure| failure, PyErr::from_value)
}

fn new<'py>(py: Python<'py>, class: &str, message: String) -> PyResult<Bound<'py, PyAny>> {
    py.import("railcast._errors")?.getattr(class)?.call1((message,))
}

fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    macro_rules! fields {
        ($($name:ident = $value:expr),*) => {
            vec![$((stringify!($name), $value.into_bound_py_any(py)?)),*]
        };
    }
    let (class, fields) = match error {
        Error::Setting { .. }
        | Error::Invalid(_)
        | Error::Limit { .. }
        | Error::BroadcastGivenUp => ("InvalidError", fields!()),
        Error::Unavailable(_) | Error::Join(_) => ("JoinError", fields!()),
        Error::JoinTimeout { missing, .. } => ("JoinTimeoutError", fields!(missing = missing)),
        Error::PeerLost { peer, .. } => ("PeerLostError", fields!(peer = peer)),
        Error::Mismatch(_)
        | Error::Overlap { .. }
        | Error::Disagreement(_)
        | Error::Sharding(_)
        | Error::WrongRoot { .. } => ("MismatchError", fields!()),
        Error::DuplicateRequest | Error::ExpiredRequest => ("RequestError", fields!()),
        Error::StepEnded { step, by, reason, .. } => {
            ("StepEndedError", fields!(step = step, by = by, reason = &**reason))
        }
        Error::Incomplete { failures, .. } => {
            let by_rank = PyDict::new(py);
            for (rank, failure) in failures {
                by_rank.set_item(rank, exception(py, failure)?)?;
            }
            ("IncompleteError", fields!(failures = by_rank))
        }
        Error::StaleHandle { .. } | Error::NoSuchVersion { .. } => ("GoneError", fields!()),
        Error::Closed | Error::Forked => ("ClosedError", fields!()),
        Error::Device(_) => ("DeviceError", fields!()),
        Error::Feed(error) => return crate::feed::exception(py, error),
        _ => ("Error", fields!()),
    };
    let exception = new(py, class, error.to_string())?;
    fields.into_iter().try_for_each(|(name, value)| exception.setattr(name, value))?;
    Ok(exception)
}
