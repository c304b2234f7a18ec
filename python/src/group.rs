//! Groups, and their broadcasts.

use pyo3::prelude::*;
use railcast::{
    Error, Node, Rank, Result, TensorSet,
    foreign::{self, Arrays, BroadcastReceipt, Control, Matching},
};

use crate::{
    collectives,
    error::OrRaise,
    memory::Received,
    operation::{Operation, Undo},
    sinks::{Destination, Settled, Sinks},
    view::{View, cached_sources, sources, with_sinks},
};

#[pyclass(frozen)]
pub struct Group {
    node: Node,
    group: railcast::Group,
    /// Whether it has a third rank, and one beyond this host's shared memory.
    may_relay: bool,
}

/// A call as `_group.py` has checked it.
#[derive(FromPyObject)]
pub struct Call {
    root: Rank,
    step: Option<u64>,
    resume: bool,
    is_blocking: bool,
}

impl Call {
    fn matching(&self) -> Matching {
        match self.step {
            Some(step) => Matching::Step(step),
            None if self.resume => Matching::Resume,
            None => Matching::Next,
        }
    }
}

impl Group {
    pub fn new(node: &Node, group: railcast::Group) -> Self {
        let neighbours = &node.report().neighbours;
        let is_near = |rank: &Rank| *rank == node.rank() || neighbours.contains(rank);
        let may_relay = group.ranks().len() > 2 && !group.ranks().iter().all(is_near);
        Self { node: node.clone(), group, may_relay }
    }

    /// Starts the broadcast. `conclude` makes its result, and a way to get its tensors again.
    fn start<T, F, S>(
        &self,
        call: &Call,
        (tensors, arrays): (Option<TensorSet>, Arrays),
        sinks: S,
        conclude: impl FnOnce(TensorSet, S) -> Result<(T, F)> + Send + 'static,
    ) -> Operation
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
        F: FnOnce(Python<'_>) -> Result<TensorSet> + Send + 'static,
        S: Send + 'static,
    {
        let broadcast =
            foreign::broadcast(&self.group, call.matching(), call.root, tensors, arrays);
        let (control, receipt) = (Control::of(&broadcast), BroadcastReceipt::of(&broadcast));
        let subject = broadcast.subject().clone();
        let lent = with_sinks((broadcast, sinks));
        let operation = Operation::undoable(async {
            let (result, sinks) = lent.await;
            let (value, again) =
                match result.map_err(Error::from).and_then(|set| conclude(set, sinks)) {
                    Ok((value, again)) => (Ok(value), Ok(again)),
                    Err(error) => (Err(error.clone()), Err(error)),
                };
            let undo = receipt.map(|receipt| -> Undo {
                Box::new(|py| {
                    let result = again.and_then(|again| again(py));
                    py.detach(|| receipt.put_back(result))
                })
            });
            (value, undo)
        });
        operation.about(subject).controlled_by(control).blocking(call.is_blocking)
    }

    fn refuse_for(&self, call: &Call, error: &Error) {
        // That fails only in a forked child, which has no turn to take.
        _ = foreign::refuse_broadcast(&self.group, call.matching(), call.root, &error.to_string());
    }
}

#[pymethods]
impl Group {
    #[getter]
    fn ranks(&self) -> Vec<Rank> {
        self.group.ranks().to_vec()
    }

    fn handle(&self) -> PyResult<Vec<u8>> {
        self.group.handle().or_raise()
    }

    /// As the root.
    fn send(&self, py: Python<'_>, call: Call, arrays: Vec<(String, View)>) -> PyResult<Operation> {
        let tensors = cached_sources(py, arrays).inspect_err(|error| self.refuse_for(&call, error));
        let tensors = (Some(tensors.or_raise()?), Arrays::default());
        let node = self.node.clone();
        let conclude = move |sent: TensorSet, ()| {
            foreign::release(&node, sent.into_iter().map(|(_, tensor)| tensor));
            Ok(((), |_: Python<'_>| Ok(TensorSet::new())))
        };
        Ok(self.start(&call, tensors, (), conclude).lasting())
    }

    /// As a receiver of new arrays.
    fn recv(&self, call: Call) -> Operation {
        let conclude =
            |set: TensorSet, ()| Ok((Received::all(set.clone()), |_: Python<'_>| Ok(set)));
        self.start(&call, (None, Arrays::default()), (), conclude)
    }

    fn recv_into(
        &self,
        py: Python<'_>,
        call: Call,
        arrays: Vec<Destination>,
        placeholders: Vec<String>,
    ) -> PyResult<Operation> {
        let lent = Sinks::lend(py, &self.node, arrays, self.may_relay);
        let lent = lent.inspect_err(|error| self.refuse_for(&call, error));
        let (tensors, overlaps, sinks) = lent.or_raise()?;
        let conclude = |set, sinks: Sinks| {
            let Settled { arrays, new } = sinks.settle(set)?;
            let received = Received::all(new.clone());
            Ok((received, |py: Python<'_>| {
                Ok(sources(py, arrays)?.into_iter().chain(new).collect())
            }))
        };
        let arrays = Arrays { overlaps, placeholders: placeholders.into_iter().collect() };
        Ok(self.start(&call, (Some(tensors), arrays), sinks, conclude))
    }

    /// Takes this rank's turn with nothing, so that peers are told and later broadcasts match.
    fn refuse(&self, call: Call, reason: String) {
        self.refuse_for(&call, &Error::Invalid(reason));
    }

    fn collective(&self, py: Python<'_>, call: collectives::Call) -> PyResult<Operation> {
        collectives::start(py, &self.group, call)
    }

    fn refuse_collective(&self, reason: String) {
        self.group.refuse_collective(Error::Invalid(reason));
    }

    fn skip(&self) -> PyResult<bool> {
        self.group.skip_broadcast().or_raise()
    }
}
