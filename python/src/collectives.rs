//! Collectives. One that has been dropped writes no more, so a caller's arrays need no loan here.

use pyo3::prelude::*;
use railcast::{Collective, Error, Group, ReduceOp, Result, Tensor};

use crate::{autograd::Fill, error::OrRaise, memory::Received, operation::Operation, view::View};

/// A collective as `_collectives.py` describes it: its name, sources, destinations, operation and label.
#[derive(FromPyObject)]
pub struct Call(String, Vec<View>, Vec<View>, String, String);

pub fn start(py: Python<'_>, group: &Group, call: Call) -> PyResult<Operation> {
    let group = &group.labelled(&call.4);
    let lent = Lent::of(py, call).inspect_err(|error| group.refuse_collective(error.clone()));
    let Lent { name, sources, fills, mut out, op } = lent.or_raise()?;
    let one = |tensor| vec![tensor];
    Ok(match &*name {
        "barrier" => operation(group.barrier(), fills, |()| Vec::new()),
        "all_reduce" => operation(group.all_reduce(out.remove(0), op), fills, one),
        "all_gather" => operation(group.all_gather(&sources[0], out.pop()), fills, one),
        "reduce_scatter" => operation(group.reduce_scatter(&sources[0], out.pop(), op), fills, one),
        _ => {
            operation(group.all_to_all(sources, (!out.is_empty()).then_some(out)), fills, |all| all)
        }
    })
}

struct Lent {
    name: String,
    sources: Vec<Tensor>,
    out: Vec<Tensor>,
    /// Dropping these tells autograd of the writes.
    fills: Vec<Option<Py<Fill>>>,
    op: ReduceOp,
}

impl Lent {
    fn of(py: Python<'_>, Call(name, sources, mut out, op, _): Call) -> Result<Self> {
        let Some(&op) = OPS.iter().find(|(known, _)| *known == op).map(|(_, op)| op) else {
            let known = OPS.map(|(name, _)| name).join(", ");
            return Err(Error::Invalid(format!("{op:?} is not one of the operations {known}")));
        };
        // A gather sends only copies, so NICs need not keep its array pinned.
        let source = if name == "all_gather" { View::source } else { View::cached_source };
        let sources = sources.iter().map(|view| source(view, py)).collect::<Result<_>>()?;
        let fills = out.iter_mut().map(View::take_fill).collect();
        let out = out.iter().map(|view| view.cached_destination(py)).collect::<Result<_>>()?;
        Ok(Self { name, sources, out, fills, op })
    }
}

const OPS: [(&str, ReduceOp); 8] = [
    ("sum", ReduceOp::Sum),
    ("product", ReduceOp::Product),
    ("min", ReduceOp::Min),
    ("max", ReduceOp::Max),
    ("avg", ReduceOp::Avg),
    ("and", ReduceOp::And),
    ("or", ReduceOp::Or),
    ("xor", ReduceOp::Xor),
];

/// Its result is the new arrays, if the caller has brought none.
fn operation<T: Send + 'static>(
    collective: Collective<T>,
    fills: Vec<Option<Py<Fill>>>,
    tensors: fn(T) -> Vec<Tensor>,
) -> Operation {
    let subject = collective.subject().clone();
    // If this is dropped, the collective goes first, and so has no more use for the arrays.
    let lent = (collective, fills);
    let finished = async move {
        let mut lent = lent;
        let tensors = tensors((&mut lent.0).await?);
        Ok(Vec::from_iter(tensors.into_iter().filter(|_| lent.1.is_empty()).map(Received::new)))
    };
    Operation::new(finished).about(subject).going_on(false)
}
