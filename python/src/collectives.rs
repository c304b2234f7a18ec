//! Collectives. They reach a caller's arrays only by copying, while they are polled.

use pyo3::prelude::*;
use railcast::{Collective, Error, Group, ReduceOp, Result, Tensor};

use crate::{
    error::OrRaise,
    memory::Received,
    operation::Operation,
    view::{Sink, View},
};

/// A collective as `_collectives.py` describes it.
#[derive(FromPyObject)]
pub struct Call(String, Vec<View>, Vec<View>, String);

pub fn start(py: Python<'_>, group: &Group, call: Call) -> PyResult<Operation> {
    let lent = Lent::of(py, call).inspect_err(|error| group.refuse_collective(error.clone()));
    let Lent { name, sources, sinks, mut out, op } = lent.or_raise()?;
    let one = |tensor| vec![tensor];
    Ok(match &*name {
        "barrier" => operation(group.barrier(), sinks, |()| Vec::new()),
        "all_reduce" => operation(group.all_reduce(out.remove(0), op), sinks, one),
        "all_gather" => operation(group.all_gather(&sources[0], out.pop()), sinks, one),
        "reduce_scatter" => operation(group.reduce_scatter(&sources[0], out.pop(), op), sinks, one),
        _ => {
            operation(group.all_to_all(sources, (!out.is_empty()).then_some(out)), sinks, |all| all)
        }
    })
}

struct Lent {
    name: String,
    sources: Vec<Tensor>,
    out: Vec<Tensor>,
    sinks: Vec<Sink>,
    op: ReduceOp,
}

impl Lent {
    fn of(py: Python<'_>, Call(name, sources, out, op): Call) -> Result<Self> {
        let Some(&op) = OPS.iter().find(|(known, _)| *known == op).map(|(_, op)| op) else {
            let known = OPS.map(|(name, _)| name).join(", ");
            return Err(Error::Invalid(format!("{op:?} is not one of the operations {known}")));
        };
        let sources =
            sources.iter().map(|view| view.source_by_address(py)).collect::<Result<_>>()?;
        let (sinks, out) = out.into_iter().map(View::batch_sink).collect::<Result<_>>()?;
        Ok(Self { name, sources, out, sinks, op })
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
    sinks: Vec<Sink>,
    tensors: fn(T) -> Vec<Tensor>,
) -> Operation {
    let subject = collective.subject().clone();
    // If this is dropped, the collective goes first, and so has no more use for the arrays.
    let lent = (collective, sinks);
    let finished = async move {
        let mut lent = lent;
        let tensors = tensors((&mut lent.0).await?);
        Ok(Vec::from_iter(tensors.into_iter().filter(|_| lent.1.is_empty()).map(Received::new)))
    };
    Operation::new(finished).about(subject).going_on(false)
}
